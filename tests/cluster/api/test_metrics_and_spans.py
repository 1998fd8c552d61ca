import json
import logging
import secrets
import subprocess
import sys

import pytest
from collector import Collector, attributes
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from paths import ROOT
from scrapes import total
from servers import wait_for

from latentserve.cluster.observability.records import RequestRecord
from latentserve.cluster.observability.tracing import Tracer
from latentserve.cluster.settings import Settings

CHAT = "/v1/chat/completions"
HELLO = {"model": "watched", "messages": [{"role": "user", "content": "zanzibar"}]}
PARENT = "00f067aa0ba902b7"
WITHOUT_ENDPOINT = """
import json, sys
from starlette.testclient import TestClient
from latentserve.cluster.api.middleware.stack import Api
from latentserve.cluster.settings import Settings

with TestClient(Api(Settings()), "http://127.0.0.1") as client:
    assert client.get("/openapi.json").status_code == 200
print(json.dumps([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "opentelemetry.exporter"))]))
"""


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def scripted(scripted_with, collector):
    return scripted_with(served_model_name="watched", api_key="the-key", otlp_endpoint=collector.url)


@pytest.fixture
def trace():
    return secrets.token_hex(16)


def child_of(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def test_metrics_need_a_key_and_count_what_the_replies_said_under_their_model(scripted):
    def rise(name, **labels):
        return total(after, name, model="watched", **labels) - total(before, name, model="watched", **labels)

    assert scripted.http.get("/metrics", headers={"Authorization": ""}).status_code == 401
    before = scripted.http.get("/metrics").text
    scripted.say("No.", "word " * 40, RuntimeError("Down."))
    usage = scripted.http.post(CHAT, json=HELLO | {"n": 2, "max_tokens": 20}).json()["usage"]
    scripted.http.post(CHAT, json=HELLO)
    scripted.http.post(CHAT, json=HELLO | {"n": -1})
    after = scripted.http.get("/metrics").text
    assert [rise("finish_reasons_total", reason=each) for each in ("stop", "length", "error", "abort")] == [1, 1, 1, 0]
    assert [rise("errors_total", status=each) for each in ("400", "503")] == [1, 1]
    assert rise("tokens_total", kind="generated") == rise("request_generated_tokens_sum") == usage["completion_tokens"]
    assert rise("request_prompt_tokens_sum") == usage["prompt_tokens"]
    assert [rise(f"request_{stage}_seconds_count") for stage in ("queue", "prefill", "decode", "duration")] == [1] * 4


def test_a_span_is_its_traceparents_child_with_sizes_and_times_and_no_text(scripted, collector, trace):
    scripted.say("Zanzibar.")
    usage = scripted.http.post(f"{CHAT}?zanzibar", json=HELLO, headers=child_of(trace)).json()["usage"]
    [span] = collector.of_trace(trace)
    assert (span.name, span.kind, span.parent_span_id.hex()) == (f"POST {CHAT}", Span.SPAN_KIND_SERVER, PARENT)
    expected = {
        "http.response.status_code": 200,
        "gen_ai.request.model": "watched",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
    }
    assert attributes(span).items() >= expected.items()
    assert {f"gen_ai.latency.time_in_{stage}" for stage in ("queue", "model_prefill", "model_decode")} < {
        *attributes(span)
    }
    assert b"anzibar" not in span.SerializeToString()


def test_a_failure_is_an_error_and_a_refusal_is_not(scripted, collector, trace):
    scripted.say(RuntimeError("Down."))
    scripted.http.post(CHAT, json=HELLO | {"stream": True}, headers=child_of(trace))
    scripted.http.post(CHAT, json=HELLO | {"model": "other"}, headers=child_of(trace))
    found = {attributes(span)["error.type"]: span.status.code for span in collector.of_trace(trace, 2)}
    assert found == {"unavailable": Status.STATUS_CODE_ERROR, "model_not_found": Status.STATUS_CODE_UNSET}


def test_generation_in_the_background_is_a_child_of_its_requests_span(scripted, collector, trace):
    scripted.say("word " * 3000)
    response = scripted.http.post("/v1/responses", json={"input": "a", "background": True}, headers=child_of(trace))
    scripted.client.responses.cancel(response.json()["id"])
    request, generation = collector.of_trace(trace, 2)
    assert (generation.name, generation.parent_span_id) == ("generation", request.span_id)


def test_a_trace_that_is_not_sampled_sends_nothing_and_a_bad_header_begins_one(scripted, collector, trace, caplog):
    caplog.set_level(logging.INFO, "latentserve")
    scripted.http.get("/v1/models", headers=child_of(trace, flags="00"))
    scripted.http.get("/v1/models", headers=child_of("0" * 32))
    logged = wait_for(
        lambda: [record.fields["trace_id"] for record in caplog.records if "/v1/models" in record.message][1:]
    )
    [span] = collector.of_trace(logged[0])
    assert not span.parent_span_id and trace in caplog.text
    assert collector.of_trace(trace, 0) == []


def test_spans_go_over_grpc_too(collector, trace):
    record = RequestRecord("a", "GET", child_of(trace)["traceparent"], route="/v1/models", status=200)
    Tracer(Settings(otlp_endpoint=collector.open_grpc()).otlp_endpoint).trace(record)
    assert [span.name for span in collector.of_trace(trace)] == ["GET /v1/models"]


def test_without_an_endpoint_no_variable_loads_an_exporter_or_sends_anything(monkeypatch):
    with Collector() as collector:
        monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
        loaded = subprocess.check_output([sys.executable, "-c", WITHOUT_ENDPOINT], cwd=ROOT / "tests")
    assert (json.loads(loaded), collector.paths) == ([], [])


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("http://localhost:4318", "http://localhost:4318/v1/traces"),
        ("HTTPS://localhost/otlp/v1/traces/", "https://localhost/otlp/v1/traces"),
        ("grpc://localhost:4317", "grpc://localhost:4317"),
        ("http://localhost:4317/", "grpc://localhost:4317"),
        ("https://localhost:4317", "grpcs://localhost:4317"),
    ],
)
def test_an_endpoint_is_read_as_its_users_write_it(given, used):
    assert Settings(otlp_endpoint=given).otlp_endpoint == Settings(otlp_endpoint=used).otlp_endpoint == used


@pytest.mark.parametrize("given", ["localhost", "ftp://localhost", "grpc://localhost/v1/traces", "http://"])
def test_any_other_endpoint_is_refused(given):
    with pytest.raises(ValueError, match="must be a URL"):
        Settings(otlp_endpoint=given)
