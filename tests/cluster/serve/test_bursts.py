"""The proxy's server under a burst of connections, and memory after one."""

import asyncio
import contextlib
import inspect
import socket
import weakref

import uvicorn
import uvloop
from starlette.responses import PlainTextResponse

from latentserve.cluster.serve import memory, ray_private
from latentserve.cluster.serve.accepting import ProxyServer


def test_a_burst_of_connections_is_accepted_in_a_few_passes_of_the_loop_and_each_is_served():
    async def scenario(clients):
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        server = ProxyServer(uvicorn.Config(PlainTextResponse("served"), lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            await asyncio.sleep(0.001)
        burst = [clients.enter_context(socket.create_connection(address, 30)) for _ in range(100)]
        for _ in range(10):
            await asyncio.sleep(0)
        sockets = [each.transport.get_extra_info("socket") for each in server.server_state.connections]
        assert [bool(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)) for each in sockets] == [True] * 100
        for client in burst:
            client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        replies = await asyncio.to_thread(lambda: [client.makefile("rb").read() for client in burst])
        server.should_exit = True
        await serving
        return replies

    with contextlib.ExitStack() as clients:
        assert [reply[-6:] for reply in uvloop.run(scenario(clients))] == [b"served"] * 100


def test_serve_starts_our_server(monkeypatch):
    from ray.serve._private import http_util

    monkeypatch.setattr(uvicorn, "Server", None)
    ray_private.set_proxy_server(ProxyServer)
    assert "server = uvicorn.Server(" in inspect.getsource(http_util.start_asgi_http_server)
    assert http_util.uvicorn.Server is ProxyServer


def test_what_a_burst_leaves_in_cycles_is_freed_once_it_has_subsided_and_not_before(monkeypatch):
    class Cycle:
        def __init__(self):
            self.itself = self

    async def app(scope, receive, send):
        cycle = Cycle()
        alive.add(cycle)
        await scope["may_end"].wait()

    async def scenario():
        trimming = memory.TrimAfterBursts(app)
        scopes = [{"may_end": asyncio.Event()} for _ in range(100)]
        requests = [asyncio.create_task(trimming(scope, None, None)) for scope in scopes]
        await asyncio.sleep(0)
        found = []
        for ending in (slice(0, 50), slice(50, 100)):
            for scope in scopes[ending]:
                scope["may_end"].set()
            await asyncio.gather(*requests[ending])
            await asyncio.sleep(0.01)
            found.append(len(trims))
        return found

    alive = weakref.WeakSet()
    trims = []
    trim = memory.trim_memory
    monkeypatch.setattr(memory, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(memory, "trim_memory", lambda: trims.append(trim()))
    assert asyncio.run(scenario()) == [0, 1] and not alive
