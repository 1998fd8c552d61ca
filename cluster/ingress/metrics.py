"""Prometheus metrics about requests."""

import functools

from prometheus_client import CollectorRegistry

from latentserve.cluster.observability.instruments import Counter, Histogram
from latentserve.cluster.observability.records import Generation

SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300]
LONG_SECONDS = [*SECONDS[3:-1], 120, 300, 600, 1800]
TOKENS = [1, 4, *(2**power for power in range(4, 19))]
OUTCOMES = ("finished", "failed", "aborted")
FINISH_REASONS = ("stop", "length", "tool_calls", "error", "abort")


class IngressMetrics:
    """An ingress replica's metrics, for all its models."""

    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.first_token = Histogram(registry, "time_to_first_token_seconds", "Time to first token.", SECONDS)
        self.between_tokens = Histogram(registry, "time_between_tokens_seconds", "Inter-token latency.", SECONDS)
        self.queue = Histogram(registry, "request_queue_seconds", "Time until a request's first step.", SECONDS)
        self.prefill = Histogram(registry, "request_prefill_seconds", "Time that a request spent in prefill.", SECONDS)
        self.decode = Histogram(registry, "request_decode_seconds", "Time from first to last token.", LONG_SECONDS)
        self.whole = Histogram(registry, "request_duration_seconds", "End-to-end request latency.", LONG_SECONDS)
        self.prompt_size = Histogram(registry, "request_prompt_tokens", "Tokens in a request's prompts.", TOKENS)
        self.reply_size = Histogram(registry, "request_generated_tokens", "Tokens in a request's choices.", TOKENS)
        self.tokens = Counter(registry, "tokens", "Tokens of requests that have ended.", "kind")
        self.requests = Counter(registry, "requests", "Requests that reached the engine.", "outcome")
        self.finishes = Counter(registry, "finish_reasons", "Choices that have ended.", "reason")
        self.errors = Counter(registry, "errors", "Refusals and failures.", "status")
        self.resumed = Counter(registry, "resumed_requests", "Sequences that were submitted again.")
        self.models: dict[str, RequestMetrics] = {}

    def of(self, model: str) -> "RequestMetrics":
        if model not in self.models:
            self.models[model] = RequestMetrics(self, model)
        return self.models[model]


@functools.cache
def ingress_metrics() -> IngressMetrics:
    """Returns the process's metrics. They are global, since a count must outlast the model version that made it."""
    return IngressMetrics()


class RequestMetrics:
    """The request metrics of one model."""

    def __init__(self, shared: IngressMetrics, model: str) -> None:
        self.model = model
        self.first_token = shared.first_token.of(model)
        self.between_tokens = shared.between_tokens.of(model)
        self.queue = shared.queue.of(model)
        self.prefill = shared.prefill.of(model)
        self.decode = shared.decode.of(model)
        self.whole = shared.whole.of(model)
        self.prompt_size = shared.prompt_size.of(model)
        self.reply_size = shared.reply_size.of(model)
        self.tokens = shared.tokens.of(model)
        self.requests = shared.requests.of(model)
        self.finishes = shared.finishes.of(model)
        self.errors = shared.errors.of(model)
        self.resumed = shared.resumed.of(model)
        self.resumed.inc(0)
        for outcome in OUTCOMES:
            self.requests.inc(0, {"outcome": outcome})
        for reason in FINISH_REASONS:
            self.finishes.inc(0, {"reason": reason})


def count(metrics: RequestMetrics, generation: Generation, in_batch: bool) -> None:
    """Records a finished generation. Batch rows are meant to wait, so their latencies are left out."""
    metrics.requests.inc(tags={"outcome": generation.outcome})
    metrics.tokens.inc(generation.prompt_tokens, {"kind": "prompt"})
    metrics.tokens.inc(generation.cached_tokens, {"kind": "cached"})
    metrics.tokens.inc(generation.generated_tokens, {"kind": "generated"})
    for reason in set(generation.finish_reasons):
        metrics.finishes.inc(generation.finish_reasons.count(reason), {"reason": reason})
    if generation.outcome != "finished":
        return
    metrics.prompt_size.observe(generation.prompt_tokens)
    metrics.reply_size.observe(generation.generated_tokens)
    if not in_batch:
        metrics.queue.observe(generation.queue)
        metrics.prefill.observe(generation.prefill)
        metrics.decode.observe(generation.decode)
        metrics.whole.observe(generation.whole)
