"""Paths, HEAD, CORS and encoded bodies, as clients send them."""

import asyncio
import gzip
import json
import zlib

import httpx2
import pytest
from fastapi.responses import StreamingResponse

from latentserve.cluster.api.middleware.stack import Api
from latentserve.cluster.client import Client
from latentserve.cluster.settings import Settings

ORIGIN = "https://app.example"
FOLDER = "/models//tiny/"
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
BODY = json.dumps(CHAT).encode()
BASES = ["", "/v1", "/v1/v1", "/v1/", "//v1", "/beta", "/beta/v1", "/anthropic/v1", "/llm", "/llm/v1", "/llm//v1/v1"]


@pytest.fixture
def server(scripted_with):
    return scripted_with(api_key="key-4c1d", allowed_origins=ORIGIN, root_path="/llm", served_model_name=FOLDER)


def send(server, method, path, **options):
    """A whole URL, since the client would tidy a path that it joins to its base."""
    return server.http.request(method, server.url + path, **options)


def without_key(server, method, path, **options):
    request = server.http.build_request(method, server.url + path, **options)
    del request.headers["authorization"]
    return server.http.send(request)


def ask(api, method, path, root_path="", **options):
    async def request():
        transport = httpx2.ASGITransport(api, raise_app_exceptions=False, root_path=root_path)
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, **options)

    return asyncio.run(request())


@pytest.mark.parametrize("base", BASES)
def test_every_base_url_reaches_the_routes_with_no_redirect(server, base):
    reply = send(server, "POST", f"{base}/chat/completions/", json=CHAT)
    assert reply.json()["choices"][0]["message"]["content"] == "Yes."
    assert send(server, "POST", f"{base}/tokenize", json={"prompt": "a"}).json()["count"] == 1
    assert send(server, "GET", f"{base}/models/").json()["object"] == "list"


def test_no_spelling_of_any_route_gets_past_the_key(server):
    paths = set(server.http.get("/openapi.json").json()["paths"]) - {"/health"}
    spellings = [base + path for path in paths for base in ("", "/anthropic/", "/llm", "/health")]
    spellings += ["/v1/models/health", "/v1/models/%2E%2E/%2E%2E/health", "/health%3F/models", "/llm/openapi.json"]
    assert len(paths) > 20
    assert [path for path in spellings if without_key(server, "HEAD", path).status_code != 401] == []


@pytest.mark.parametrize("path", ["/", "/v1", "/anthropic/", "/llm", "/health/", "/v1/health", "/llm/health"])
def test_a_probe_of_the_base_url_or_of_health_needs_no_key(server, path):
    assert without_key(server, "GET", path).json()["status"] == "ok"
    assert without_key(server, "HEAD", path).status_code == 200


@pytest.mark.parametrize("path", [f"/v1/models/{FOLDER}", "/models/%2Fmodels%2F%2Ftiny%2F", "/v1/models/models/tiny"])
def test_a_model_that_is_named_by_its_folder_is_found(server, path):
    assert send(server, "GET", path).json()["id"] == FOLDER


@pytest.mark.parametrize(("path", "status"), [("/llm/beta//embeddings/", 404), ("/completions", 405)])
def test_a_refusal_names_the_path_as_it_was_sent(server, path, status):
    reply = send(server, "GET", path)
    assert reply.status_code == status and f"GET {path}:" in reply.json()["error"]["message"]


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_schema_and_our_client_work_whether_or_not_a_proxy_strips_the_root(server, prefix):
    schema = send(server, "GET", f"{prefix}/openapi.json").json()
    assert schema["servers"] == [{"url": "/llm"}] and "/v1/models" in schema["paths"]
    assert Client(f"{server.url}{prefix}/", server.key).json("/models")["data"][0]["id"] == FOLDER


@pytest.mark.parametrize(
    ("root", "mount", "path"),
    [("/chat", "", "/chat/rooms"), ("/chat", "", "/chat/v1/chat/rooms"), ("/a/b", "/app", "/app/chat/rooms")],
)
def test_a_root_may_be_a_routes_first_word_or_stand_before_serves_own_prefix(root, mount, path):
    api = Api(Settings(root_path=root))
    api.get("/v1/chat/rooms")(lambda: "found")
    assert ask(api, "GET", path, mount).json() == "found"
    assert ask(api, "GET", f"{mount}/openapi.json", mount).json()["servers"] == [{"url": root + mount}]


@pytest.mark.parametrize("path", ["/v1/models", "/v1/assistants", "/openapi.json", "/v1/responses/resp_x", "/tokenize"])
def test_head_has_the_status_and_the_length_of_get(server, path):
    head = server.http.head(path)
    get = server.http.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert int(head.headers["content-length"]) == len(get.content)


def test_head_does_not_wait_for_a_stream_to_end():
    async def endless():
        while True:
            yield await asyncio.sleep(0.01, "a")

    api = Api(Settings())
    api.get("/v1/events")(lambda: StreamingResponse(endless()))
    assert ask(api, "HEAD", "/v1/events").status_code == 200


def preflight(server, origin, headers="authorization"):
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": headers}
    return without_key(server, "OPTIONS", "/v1/chat/completions", headers=asked)


def test_a_preflight_from_an_allowed_origin_needs_no_key_and_allows_the_sdks_headers(server):
    wanted = "anthropic-beta,anthropic-version,authorization,content-type,x-api-key,x-stainless-retry-count"
    reply = preflight(server, ORIGIN, wanted)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, ORIGIN)
    assert reply.headers["access-control-allow-headers"] == wanted


@pytest.mark.parametrize("origin", ["http://app.example", "https://app.example.org", f"{ORIGIN}:8443", "null"])
def test_no_other_origin_is_allowed(server, origin):
    replies = [preflight(server, origin), server.http.get("/v1/models", headers={"Origin": origin})]
    assert [reply.headers.get("access-control-allow-origin") for reply in replies] == [None, None]


def test_by_default_no_origin_is_allowed(scripted):
    assert "access-control-allow-origin" not in preflight(scripted, ORIGIN).headers


def test_a_page_can_read_refusals_failures_and_streams(server):
    page = {"Origin": ORIGIN}
    broken = Api(server.settings)
    broken.get("/v1/fault")(lambda: 1 / 0)
    replies = [
        without_key(server, "GET", "/v1/models", headers=page),
        server.http.post("/v1/chat/completions", json={}, headers=page),
        server.http.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers=page),
        ask(broken, "GET", "/v1/fault", headers=page),
    ]
    assert [reply.status_code for reply in replies] == [401, 400, 200, 500]
    assert [reply.headers["access-control-allow-origin"] for reply in replies] == [ORIGIN] * 4
    assert "x-request-id" in replies[0].headers["access-control-expose-headers"].lower()


def post_encoded(server, encoding, body):
    return server.http.post("/v1/chat/completions", content=body, headers={"Content-Encoding": encoding})


STREAMED = json.dumps(CHAT | {"stream": True}).encode()
ENCODED = {
    "gzip": gzip.compress(STREAMED),
    "GZip, identity": gzip.compress(STREAMED),
    "deflate": zlib.compress(STREAMED),
    "identity": STREAMED,
    "UTF-8": STREAMED,
}


@pytest.mark.parametrize("encoding", ENCODED)
def test_an_encoded_body_is_served_as_the_plain_one_is(server, encoding):
    assert post_encoded(server, encoding, ENCODED[encoding]).text.endswith("data: [DONE]\n\n")
    assert "user\nHello" in server.prompt


@pytest.mark.parametrize(
    ("encoding", "body", "status", "cause"),
    [
        ("zstd", b"\x28\xb5\x2f\xfd", 415, "'zstd'"),
        ("gzip, br", BODY, 415, "'gzip, br'"),
        ("gzip", BODY, 400, "not gzip"),
        ("gzip", gzip.compress(BODY, mtime=0) * 2, 400, "one stream"),
        ("deflate", zlib.compress(BODY)[:-4], 400, "cut short"),
    ],
)
def test_a_body_that_cannot_be_decoded_is_told_why(server, encoding, body, status, cause):
    reply = post_encoded(server, encoding, body)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_the_body_limit_counts_decoded_bytes(server, encoding, compress):
    reply = post_encoded(server, encoding, compress(BODY + b" " * (33 << 20), 1))
    assert reply.status_code == 413 and "32 MiB" in reply.text
