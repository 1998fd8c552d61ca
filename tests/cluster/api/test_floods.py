"""One key's burst, and another's request behind it. Each test looks at the order of events, and at no clock."""

import asyncio
import collections
import json
import secrets
import threading

import pytest
from relays import StandInProxy
from scripted import ScriptedRouter, api_of

from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import GRAMMAR_THREADS
from latentserve.cluster.ingress.threads import THREADS_PER_TENANT, FairThreads, working_for

BURST = 200
HI = {"model": "model", "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1}
REQUESTS = {
    "chat stream": ("/v1/chat/completions", HI | {"stream": True}),
    "text": ("/v1/completions", {"prompt": "Hi.", "max_tokens": 1}),
    "messages": ("/v1/messages", HI),
    "responses": ("/v1/responses", {"input": "Hi.", "store": False, "stream": True}),
}


@pytest.fixture
def server(scripted_with, tmp_path_factory):
    keys = tmp_path_factory.getbasetemp() / "flood-keys.yaml"
    named = [{"name": name, "key": name} for name in ("flood", "other")]
    keys.write_text(json.dumps([*named, {"name": "limited", "key": "limited", "max-requests": 4}]))
    return scripted_with(api_key_file=str(keys))


async def ask(app, key, path, body=None):
    messages = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    heard = []

    async def send(message):
        heard.append(message)

    headers = [(b"x-api-key", key.encode()), (b"host", b"localhost")]
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "headers": headers}
    await app(scope | {"scheme": "http", "root_path": "", "query_string": b""}, messages.get, send)
    return heard[0]["status"]


def overtaken(server, burst, last, replicas=1):
    """The status of a request that follows a burst, how many of the burst ended after it, and their statuses."""

    async def scenario():
        asyncio.get_running_loop().set_default_executor(FairThreads())
        apis = [api_of(Generator(server.settings, server.language, router)) for _ in range(replicas)]
        proxy = await StandInProxy.in_front_of(*apis)
        await ask(proxy.client, *last)
        flood = [asyncio.create_task(ask(proxy.client, *request)) for request in burst]
        status = await asyncio.create_task(ask(proxy.client, *last))
        later = sum(not request.done() for request in flood)
        return status, later, collections.Counter(await asyncio.gather(*flood))

    router = ScriptedRouter(server.language)
    router._send = lambda outputs, sink: asyncio.sleep(0, sink.put(outputs))  # No timer decides the order.
    return asyncio.run(asyncio.wait_for(scenario(), 120))


@pytest.mark.parametrize("kind", REQUESTS)
def test_another_keys_request_overtakes_most_of_a_burst(server, kind):
    status, later, statuses = overtaken(server, [("flood", *REQUESTS[kind])] * BURST, ("other", *REQUESTS[kind]))
    assert (status, statuses) == (200, {200: BURST})
    assert later > BURST / 2


def test_it_does_so_with_several_replicas(server):
    request = REQUESTS["text"]
    status, later, _ = overtaken(server, [("flood", *request)] * 2 * BURST, ("other", *request), replicas=2)
    assert status == 200 and later > BURST


@pytest.mark.parametrize("key", [secrets.token_hex, str], ids=["wrong keys", "no key"])
@pytest.mark.parametrize("last", [("other", "/v1/models"), ("", "/health"), ("", "/v1/")])
def test_a_burst_without_a_valid_key_delays_neither_a_key_nor_a_probe(server, key, last):
    status, later, statuses = overtaken(server, [(key(), *REQUESTS["text"]) for _ in range(BURST)], last)
    assert (status, statuses) == (200, {401: BURST})
    assert later > BURST / 2


def test_a_limited_keys_burst_is_refused_without_being_tokenized(server, monkeypatch):
    async def scenario():
        router = ScriptedRouter(server.language)
        router._send = lambda outputs, sink: asyncio.Event().wait()
        api = api_of(Generator(server.settings, server.language, router))
        running = [asyncio.create_task(ask(api, "limited", *REQUESTS["text"])) for _ in range(4)]
        while len(router.submits) < len(running):
            await asyncio.sleep(0.001)
        monkeypatch.setattr(server.language, "prepare", None)
        return await asyncio.gather(*(ask(api, "limited", *request) for request in REQUESTS.values()))

    assert asyncio.run(scenario()) == [429] * len(REQUESTS)


@pytest.mark.parametrize(("has_grammar", "threads"), [(False, THREADS_PER_TENANT), (True, GRAMMAR_THREADS)])
def test_one_keys_slow_prompts_or_grammars_do_not_queue_ahead_of_anothers(server, has_grammar, threads):
    may_end = threading.Semaphore(0)
    started = []

    def work(tenant):
        started.append(tenant)
        assert tenant == "other" or may_end.acquire(timeout=60)

    async def prepare(tenant):
        with working_for(tenant):
            await language.prepare(work, tenant, has_grammar=has_grammar)

    async def scenario():
        asyncio.get_running_loop().set_default_executor(FairThreads())
        flood = [asyncio.create_task(prepare("flood")) for _ in range(100)]
        while len(started) < threads:
            await asyncio.sleep(0.001)
        other = asyncio.create_task(prepare("other"))
        await asyncio.sleep(0)
        if has_grammar:  # All keys share the threads for grammars, so it takes the first that is free.
            may_end.release()
        await other
        may_end.release(100)
        await asyncio.gather(*flood)

    language = type(server.language)(server.settings, model=server.language.model)
    asyncio.run(scenario())
    assert started.index("other") == threads and len(started) == 101
