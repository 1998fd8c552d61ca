"""Both halves of the relay on one loop, of the kind that Ray runs."""

import asyncio

import pytest
import uvloop

from latentserve.cluster.serve import relay
from latentserve.cluster.serve.proxy import RELAY, RelayMiddleware
from latentserve.workers.protocol.connection import Listener

END_OF_BODY = {"type": "http.response.body"}


class Path:
    """An ingress behind a proxy. A request's scope holds the events of its stream."""

    def __init__(self):
        self.relay = relay.Relay()
        self.proxy = RelayMiddleware(self.ingress, "127.0.0.1")
        self.connections = []
        serve = self.proxy._serve
        self.proxy._serve = lambda connection: self.connections.append(connection) or serve(connection)

    async def ingress(self, scope, receive, send):
        start = {"type": "http.response.start", RELAY: True}
        await self.relay.stream(scope["events"], lambda: "too slow", scope[RELAY], start, send)

    async def read(self, events, heard=None, reading=None):
        heard = [] if heard is None else heard

        async def client(message):
            heard.append(message)
            if reading and message.get("body"):
                await reading.wait()

        await self.proxy({"events": events}, None, client)
        assert heard[-1] == END_OF_BODY
        return b"".join(message.get("body", b"") for message in heard)


def run(scenario):
    return uvloop.run(asyncio.wait_for(scenario, 60))


async def each_of(texts, after=lambda number: None):
    for number, text in enumerate(texts):
        yield text
        await asyncio.sleep(0.001)
        after(number)


@pytest.mark.parametrize("texts", [[], ["é\n\n"], ["x" * (20 << 20), "y" * (20 << 20), "[DONE]"]], ids=len)
def test_a_quick_client_gets_every_byte_however_large_an_event_is(texts):
    assert run(Path().read(each_of(texts))) == "".join(texts).encode()


@pytest.mark.parametrize("size", [1, 30_000])
def test_streams_share_one_connection_and_lose_no_byte_when_it_is_reset(size):
    path = Path()
    texts = [[f"{stream}.{number} " * size for number in range(20)] for stream in range(8)]

    async def with_resets():
        for text in texts[0]:
            yield text
            while not path.connections or path.connections[-1].writer.is_closing():
                await asyncio.sleep(0.001)
            if text in (texts[0][3], texts[0][19]):
                path.connections[-1].close()

    async def scenario():
        return await asyncio.gather(path.read(with_resets()), *(path.read(each_of(each)) for each in texts[1:]))

    assert run(scenario()) == ["".join(each).encode() for each in texts]
    assert len(path.connections) == 3


def test_a_client_that_stops_reading_is_cut_off_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(relay, "GRACE_SECONDS", 0.05)

    async def scenario():
        path, reading, closed = Path(), asyncio.Event(), asyncio.Event()

        async def endless():
            try:
                while True:
                    yield "x" * (1 << 20)
            finally:
                closed.set()

        slow = asyncio.create_task(path.read(endless(), reading=reading))
        await closed.wait()
        assert await path.read(each_of(["quick"])) == b"quick"
        reading.set()
        return await slow

    assert run(scenario()) == b"x" * (9 << 20) + b"too slow"


def test_a_connection_that_breaks_for_good_never_looks_like_a_finished_stream(monkeypatch):
    monkeypatch.setattr(relay, "GIVE_UP_SECONDS", 0.3)
    path, heard, listeners = Path(), [], []
    opening = Listener.open
    monkeypatch.setattr(Listener, "open", lambda self, host: listeners.append(self) or opening(self, host))
    events = each_of(map(str, range(20)), after=lambda number: number == 10 and listeners[0].close())
    with pytest.raises(ConnectionResetError, match="ingress is gone"):
        run(path.read(events, heard))
    assert END_OF_BODY not in heard
