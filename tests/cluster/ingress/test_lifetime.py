"""A request is submitted as it is admitted, and generates no longer than its owner lasts."""

import asyncio
import contextlib
import json
from unittest import mock

import pytest
from scripted import api_of

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.parameters import Parameters
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.records import Records
from latentserve.workers.protocol.messages import Output

HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": HELLO}),
    "completion": ("/v1/completions", {"prompt": "Hello"}),
    "response": ("/v1/responses", {"input": "Hello"}),
    "unstored response": ("/v1/responses", {"input": "Hello", "store": False}),
}


class SilentRouter:
    """It has room for two sequences, and ends none by itself."""

    longest = 1000

    def __init__(self):
        self.metrics = mock.Mock()
        self.submitted = 0
        self.generating = {}

    def admit(self, tenant):
        if len(self.generating) >= 2:
            raise ApiError("The queue is full.", status=429)

    def submit(self, submit, sink):
        self.submitted += 1
        self.generating[submit.key] = sink

    def abort(self, key):
        self.generating.pop(key, None)


@pytest.fixture(scope="module")
def language(checkpoint):
    return Language(Settings(model=str(checkpoint("v3"))))


@pytest.fixture
def router():
    return SilentRouter()


@pytest.fixture
def generator(language, router, tmp_path):
    return Generator(Settings(data_dir=str(tmp_path)), language, router)


async def post(api, path, body, send=None):
    """Returns the status and the body's bytes, unless `send` takes them."""
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await api(scope, incoming.get, send or sent.put)
    start, *rest = [sent.get_nowait() for _ in range(sent.qsize())]
    return start["status"], b"".join(message["body"] for message in rest)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_reply_is_submitted_before_it_is_read_and_aborted_once_by_its_owner(generator, router):
    with pytest.raises(ZeroDivisionError), contextlib.ExitStack() as cleanup:
        reply = generator.reply(Job([[5, 6]], "prompt"), Parameters(n=2), RequestContext("a", cleanup))
        assert len(router.generating) == 2
        raise ZeroDivisionError
    assert not router.generating
    reply.close()
    router.metrics.requests.inc.assert_called_once_with(tags={"outcome": "aborted"})


def test_one_bad_prompt_keeps_all_from_being_submitted(generator, router):
    with pytest.raises(ApiError, match="empty"):
        generator.reply(Job([[5], []], "prompt"), Parameters(), RequestContext("a", contextlib.ExitStack()))
    assert router.submitted == 0


@pytest.mark.parametrize("name", REQUESTS)
def test_a_burst_of_streams_that_have_not_begun_does_not_get_past_the_queues_limit(generator, router, name):
    path, body = REQUESTS[name]
    statuses = []

    async def stall(message):
        statuses.append(message["status"])
        await asyncio.Event().wait()

    async def scenario():
        api = api_of(generator)
        requests = [asyncio.create_task(post(api, path, body | {"stream": True}, stall)) for _ in range(5)]
        await until(lambda: len(statuses) == len(requests))

    asyncio.run(scenario())
    assert sorted(statuses) == [200, 200, 429, 429, 429]
    assert router.submitted == 2


@pytest.mark.parametrize("name", REQUESTS)
def test_a_client_that_leaves_before_its_stream_begins_stops_generating(generator, router, name):
    path, body = REQUESTS[name]

    async def gone(message):
        raise ConnectionResetError

    async def scenario():
        with pytest.raises(ConnectionResetError):
            await post(api_of(generator), path, body | {"stream": True}, gone)
        assert router.submitted == 1
        await until(lambda: not router.generating)

    asyncio.run(scenario())


@pytest.mark.parametrize("name", REQUESTS)
def test_a_cancelled_request_stops_generating(generator, router, name):
    async def scenario():
        request = asyncio.create_task(post(api_of(generator), *REQUESTS[name]))
        await until(lambda: router.generating)
        request.cancel()
        await until(lambda: not router.generating)

    asyncio.run(scenario())


def test_a_response_that_cannot_be_stored_stops_generating(generator, router, monkeypatch):
    monkeypatch.setattr(Records, "add", mock.Mock(side_effect=OSError("The disk is full")))

    async def scenario():
        status, _ = await post(api_of(generator), "/v1/responses", {"input": "Hello", "background": True})
        assert (status, router.submitted, router.generating) == (503, 1, {})

    asyncio.run(scenario())


def test_a_background_response_outlives_its_request(generator, router):
    async def scenario():
        api = api_of(generator)
        _, response = await post(api, "/v1/responses", {"input": "Hello", "background": True})
        [(key, sink)] = router.generating.items()
        sink.put([Output(key, 0, [1], "stop")])
        await until(lambda: not router.generating)
        _, response = await post(api, f"/v1/responses/{json.loads(response)['id']}/cancel", {})
        assert json.loads(response)["status"] == "completed"

    asyncio.run(scenario())


def test_a_run_outlives_its_request_until_it_is_cancelled(generator, router):
    async def scenario():
        api = api_of(generator)
        _, assistant = await post(api, "/v1/assistants", {})
        body = {"assistant_id": json.loads(assistant)["id"], "thread": {"messages": HELLO}}
        run = json.loads((await post(api, "/v1/threads/runs", body))[1])
        await until(lambda: router.generating)
        await post(api, f"/v1/threads/{run['thread_id']}/runs/{run['id']}/cancel", {})
        await until(lambda: not router.generating)

    asyncio.run(scenario())
