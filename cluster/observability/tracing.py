"""Spans for an OpenTelemetry collector. This file is imported only with --otlp-endpoint.

A span is made from its request's record once that has ended, so tracing costs a stream's steps nothing.
"""

import functools
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from latentserve.cluster.loopback import exempt_loopback_from_proxies
from latentserve.cluster.observability.records import CLIENT_LEFT, Failure, Generation, RequestRecord
from latentserve.cluster.observability.request_lines import MAX_ID

EXPORT_MILLISECONDS = 250  # A server exits half a second after its drain, and unsent spans are lost.


class Tracer:
    """Sends spans through a provider that is not the global one, so that no library's own spans go out with them."""

    def __init__(self, endpoint: str) -> None:
        exempt_loopback_from_proxies()  # On an existing Ray, the command has not set this process up.
        resource = Resource.create({"service.name": "latentserve"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        processor = BatchSpanProcessor(exporter_for(endpoint), schedule_delay_millis=EXPORT_MILLISECONDS)
        provider.add_span_processor(processor)
        self.tracer = provider.get_tracer("latentserve")
        self.propagator = TraceContextTextMapPropagator()

    def trace(self, record: RequestRecord) -> None:
        """Send the request's span, and note its trace in the record."""
        parent = self.propagator.extract({"traceparent": record.traceparent}, Context())
        attributes = {
            "http.request.method": record.method,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "gen_ai.request.id": record.id[:MAX_ID],
            "gen_ai.request.model": record.model,
            "latentserve.key": record.key,
        }
        if record.generation:
            attributes |= attributes_of(record.generation)
        # To OpenTelemetry, a refusal or a client's disconnect is not a server error.
        is_error = not 400 <= record.status < 500 and record.failure not in (None, CLIENT_LEFT)
        name = f"{record.method} {record.route}".rstrip()
        span = self._send(name, SpanKind.SERVER, parent, record.seconds or 0, attributes, record.failure, is_error)
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        record.trace_later = functools.partial(self._trace_generation, set_span_in_context(span, Context()))

    def _trace_generation(self, parent: Context, generation: Generation) -> None:
        seconds = generation.whole - generation.tokenise
        failure = generation.failure
        self._send("generation", SpanKind.INTERNAL, parent, seconds, attributes_of(generation), failure, bool(failure))

    def _send(
        self,
        name: str,
        kind: SpanKind,
        parent: Context,
        seconds: float,
        attributes: dict[str, Any],
        failure: Failure | None,
        is_error: bool,
    ) -> Span:
        """Sends a span that ends now."""
        known = {key: value for key, value in attributes.items() if value != ""}
        now = time.time_ns()
        span = self.tracer.start_span(name, parent, kind, known, start_time=now - int(1e9 * seconds))
        if failure:
            span.set_attribute("error.type", failure.reason)
        if is_error:
            span.set_status(StatusCode.ERROR)
        span.end(now)
        return span


def attributes_of(generation: Generation) -> dict[str, Any]:
    """Returns span attributes with OpenTelemetry's names where it has them, and vLLM's for the latencies."""
    return {
        "gen_ai.request.model": generation.model,
        "gen_ai.response.model": generation.model,
        "gen_ai.request.choice.count": len(generation.finish_reasons),
        "gen_ai.response.finish_reasons": generation.finish_reasons,
        "gen_ai.usage.input_tokens": generation.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": generation.cached_tokens,
        "gen_ai.usage.output_tokens": generation.generated_tokens,
        "gen_ai.latency.time_in_queue": generation.queue,
        "gen_ai.latency.time_in_model_prefill": generation.prefill,
        "gen_ai.latency.time_in_model_decode": generation.decode,
        "gen_ai.latency.e2e": generation.whole,
        "latentserve.group": "+".join(generation.groups),
    }


def exporter_for(endpoint: str) -> SpanExporter:
    """Returns a gRPC or HTTP exporter for an endpoint that `collector_url` has normalized."""
    url = urlsplit(endpoint)
    if url.scheme.startswith("grpc"):
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme == "grpc")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint)
