"""Both ends of the relay on one loop, of the kind that Ray runs."""

import asyncio
import random

import pytest
import uvloop
from relays import StandInProxy
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from latentserve.cluster.api.transport import EventStream
from latentserve.cluster.observability.records import RECORD, RequestRecord
from latentserve.cluster.serve.relay import ingress
from latentserve.cluster.serve.relay import proxy as proxy_end

MIB = 1 << 20


class Client:
    """One request, as the proxy's server would pass it on."""

    def __init__(self, proxy, path="/", body=(b"",)):
        self.unsent = list(body)
        self.heard = []
        self.reading = asyncio.Event()
        self.reading.set()
        self.left = asyncio.Event()
        scope = {"type": "http", "method": "POST", "scheme": "http", "path": path, "query_string": b"", "headers": []}
        self.task = asyncio.create_task(proxy.client(scope, self.receive, self.send))

    async def receive(self):
        if self.unsent:
            return {"type": "http.request", "body": self.unsent.pop(0), "more_body": bool(self.unsent)}
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.heard.append(message)
        await self.reading.wait()

    @property
    def has_whole(self):
        return any("body" in message and not message.get("more_body") for message in self.heard)

    async def body(self):
        await self.task
        assert self.has_whole
        return b"".join(message.get("body", b"") for message in self.heard)


def run(scenario):
    return uvloop.run(asyncio.wait_for(scenario(), 60))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def streaming(events_of):
    """An app that streams `events_of(path)`."""

    async def app(scope, receive, send):
        stream = EventStream(events_of(scope["path"]), lambda error: error.code)
        await stream({**scope, RECORD: RequestRecord("id", "POST")}, receive, send)

    return app


async def each_of(texts):
    for text in texts:
        yield text
        await asyncio.sleep(0.001)


class Endless:
    """An app whose streams never end."""

    def __init__(self, text="a"):
        self.text = text
        self.open = 0
        self.app = streaming(self.events)

    async def events(self, path):
        self.open += 1
        try:
            while path == "/":
                yield await asyncio.sleep(0.001, self.text)
            yield "quick"
        finally:
            self.open -= 1


def reset(proxy):
    for connection in proxy.ingresses[0].listener.connections:
        connection.close()


@pytest.mark.parametrize("texts", [[], ["é\n\n"], ["x" * (20 * MIB), "y" * (20 * MIB), "[DONE]"]], ids=len)
def test_a_quick_client_gets_every_byte_however_large_an_event_is(texts):
    async def scenario():
        return await Client(await StandInProxy.in_front_of(streaming(lambda _: each_of(texts)))).body()

    assert run(scenario) == "".join(texts).encode()


@pytest.mark.parametrize("size", [1, 100_000])
def test_no_byte_of_a_request_or_a_response_is_lost_or_repeated_when_the_connection_is_reset(size):
    rng = random.Random(size)
    bodies = [[rng.randbytes(size) for _ in range(20)] for _ in range(8)]
    calls = []

    async def echo(scope, receive, send):
        async def chunks():
            async for chunk in Request(scope, receive).stream():
                for part in (chunk[:1], chunk[1:2], chunk[2:]):
                    yield await asyncio.sleep(0.001, part)
                    if len(calls) == 8 and scope["path"] == "/0":
                        reset(proxy)

        calls.append(scope["path"])
        await StreamingResponse(chunks()).stream_response(send)

    async def scenario():
        nonlocal proxy
        proxy = await StandInProxy.in_front_of(echo)
        found = await asyncio.gather(*(Client(proxy, f"/{index}", body).body() for index, body in enumerate(bodies)))
        [session] = proxy.ingresses[0].sessions.values()
        await until(lambda: not session.requests)
        return found

    proxy = None
    assert run(scenario) == [b"".join(body) for body in bodies]
    assert len(calls) == 8


def test_a_client_that_stops_reading_is_cut_off_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(ingress, "GRACE_SECONDS", 0.05)

    async def scenario():
        endless = Endless("x" * MIB)
        proxy = await StandInProxy.in_front_of(endless.app)
        slow = Client(proxy)
        slow.reading.clear()
        await until(lambda: endless.open)
        await until(lambda: not endless.open)
        assert await Client(proxy, "/quick").body() == b"quick"
        slow.reading.set()
        return await slow.body()

    assert run(scenario) == b"x" * (9 * MIB) + b"slow_reader"


def test_a_download_waits_for_its_client():
    made = []

    async def pieces():
        for number in range(30):
            made.append(number)
            yield bytes([number]) * MIB

    async def scenario():
        client = Client(await StandInProxy.in_front_of(StreamingResponse(pieces())))
        client.reading.clear()
        await until(lambda: len(made) >= 10)
        await asyncio.sleep(0.05)
        assert len(made) == 10  # The backlog, one piece over it, and one that waits.
        client.reading.set()
        return await client.body()

    assert run(scenario) == b"".join(bytes([number]) * MIB for number in range(30))


def test_a_body_that_the_ingress_does_not_read_stays_with_its_client():
    async def scenario():
        client = Client(await StandInProxy.in_front_of(Response(status_code=401)), body=[b"x" * 100_000] * 100)
        await client.body()
        return client.heard[0]["status"], len(client.unsent)

    assert run(scenario) == (401, 99)


def test_a_client_that_leaves_or_times_out_cancels_its_handler():
    handlers = []

    async def silent(scope, receive, send):
        handlers.append(asyncio.current_task())
        await asyncio.Event().wait()

    async def scenario():
        proxy = await StandInProxy.in_front_of(silent)
        leaving = Client(proxy)
        leaving.left.set()
        await leaving.task
        proxy.timeout = 0.01
        await Client(proxy).body()
        await until(lambda: [handler.cancelled() for handler in handlers] == [True, True])
        return proxy.statuses

    assert run(scenario) == [499, 408]


@pytest.mark.parametrize("fault", ["dies", "is cut off", "forgets the proxy", "garbles a frame", "fails"])
def test_a_stream_that_loses_its_ingress_never_looks_finished(monkeypatch, fault):
    monkeypatch.setattr(proxy_end, "DIAL_SECONDS", 0.05 if fault == "is cut off" else 10)

    async def scenario():
        endless = Endless()
        proxy = await StandInProxy.in_front_of(endless.app)
        client = Client(proxy)
        await until(lambda: len(client.heard) > 3)
        listener = proxy.ingresses[0].listener
        if fault == "dies":
            listener.close()
        elif fault == "is cut off":
            listener.serve = lambda connection: asyncio.sleep(60)
            proxy.running.clear()
        elif fault == "forgets the proxy":
            proxy.ingresses[0].sessions.clear()
        elif fault == "garbles a frame":  # It would be sent again on every new connection.
            [session] = proxy.ingresses[0].sessions.values()
            session.channel.outbox.put(["no frame"])
        else:
            endless.text = None
        reset(proxy)
        with pytest.raises(ConnectionResetError, match="ingress is gone"):
            await client.task
        return client

    assert not run(scenario).has_whole


def test_the_requests_of_a_proxy_that_is_gone_are_aborted(monkeypatch):
    monkeypatch.setattr(ingress, "REDIAL_SECONDS", 0.01)

    async def scenario():
        endless = Endless()
        proxy = await StandInProxy.in_front_of(endless.app)
        Client(proxy)
        await until(lambda: endless.open)
        proxy.client.upstreams["0"].task.cancel()
        await until(lambda: not endless.open)
        return proxy.ingresses[0].sessions

    assert run(scenario) == {}


def test_replicas_share_the_requests_and_one_that_is_stopping_only_finishes_its_own():
    async def scenario():
        apps = [Endless(), Endless()]
        proxy = await StandInProxy.in_front_of(*(each.app for each in apps))
        await Client(proxy, "/quick").body()
        await until(lambda: all(upstream.is_connected for upstream in proxy.client.upstreams.values()))
        clients = [Client(proxy) for _ in range(6)]
        await until(lambda: sum(each.open for each in apps) == 6)
        proxy.running.remove("0")
        clients += [Client(proxy) for _ in range(2)]
        await until(lambda: sum(each.open for each in apps) == 8)
        assert not any(client.task.done() for client in clients)
        return [each.open for each in apps]

    assert run(scenario) == [3, 5]


def test_a_replica_that_has_fallen_silent_gets_no_new_request():
    async def scenario():
        proxy = await StandInProxy.in_front_of(Response("silent"), Response("well"))
        await Client(proxy).body()
        upstreams = proxy.client.upstreams
        await until(lambda: not any(upstream.is_stalled for upstream in upstreams.values()))
        found = set()
        for _ in range(20):
            upstreams["0"].channel.heard_at -= 2 * proxy_end.STALLED_SECONDS
            upstreams["1"].channel.heard_at += proxy_end.STALLED_SECONDS
            found.add(await proxy.client._choose(proxy))
        return found == {upstreams["1"]}

    assert run(scenario)


def test_a_request_goes_through_serve_when_no_replica_is_running_or_none_has_the_relay():
    async def scenario():
        proxy = await StandInProxy.in_front_of()
        first = await Client(proxy).body()
        proxy.running.append("another app's")
        return first, await Client(proxy).body()

    assert run(scenario) == (b"through Serve",) * 2
