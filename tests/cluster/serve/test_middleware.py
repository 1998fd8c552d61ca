import asyncio

import pytest
from ray.exceptions import TaskCancelledError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from latentserve.cluster.serve import draining, health
from latentserve.cluster.serve.disconnects import QuietDisconnects


async def statuses(app, path, method="GET", receive=None, headers=()):
    heard = []

    async def send(message):
        heard.append(message.get("status"))

    await app({"type": "http", "method": method, "path": path, "headers": headers}, receive, send)
    return [status for status in heard if status]


def test_health_is_fresh_from_a_quick_ingress_and_recent_from_a_busy_one_but_never_old(monkeypatch):
    async def scenario():
        status, free = 200, asyncio.Event()

        async def ingress(scope, receive, send):
            await free.wait()
            await Response(status_code=status)(scope, receive, send)

        app = health.RecentHealth(ingress)
        free.set()
        found = await statuses(app, "/health")
        status = 503
        found += await statuses(app, "/health")
        status = 200
        free.clear()
        found += await statuses(app, "/health")
        app.answered -= health.MAX_AGE_SECONDS
        asyncio.get_running_loop().call_later(4 * health.WAIT_SECONDS, free.set)
        return found + await statuses(app, "/health")

    monkeypatch.setattr(health, "WAIT_SECONDS", 0.05)
    assert asyncio.run(scenario()) == [200, 503, 503, 200]


def test_one_ingress_that_hangs_does_not_keep_health_from_another(monkeypatch):
    delays = iter([600, 0, 0])

    async def ingress(scope, receive, send):
        await asyncio.sleep(next(delays))
        await Response()(scope, receive, send)

    monkeypatch.setattr(health, "REPEAT_SECONDS", 0)
    assert asyncio.run(asyncio.wait_for(statuses(health.RecentHealth(ingress), "/health"), 20)) == [200]


@pytest.mark.parametrize(("path", "expected"), [("/body", []), ("/stream", [200])])
def test_a_client_that_leaves_raises_nothing(path, expected):
    async def body(request):
        return Response(await request.body())

    async def endless():
        while True:
            yield await asyncio.sleep(0.01, "a")

    async def cancelled():
        await asyncio.sleep(0.02)
        raise TaskCancelledError

    app = Starlette(routes=[Route("/body", body), Route("/stream", lambda _: StreamingResponse(endless()))])
    app.add_middleware(QuietDisconnects)
    assert asyncio.run(statuses(app, path, receive=cancelled)) == expected


def test_a_busy_ingress_does_not_hold_up_head_and_no_answer_to_a_page_is_repeated(monkeypatch):
    async def ingress(scope, receive, send):
        asked.append(scope["method"])
        await asyncio.sleep(600 if len(asked) > 2 else 0)
        await Response(status_code=202 if scope["headers"] else 200)(scope, receive, send)

    async def scenario():
        app = health.RecentHealth(ingress)
        found = await statuses(app, "/health", "HEAD")
        found += await statuses(app, "/health", headers=[(b"origin", b"https://app.example")])
        return found + await asyncio.wait_for(statuses(app, "/health", "HEAD"), 20)

    asked = []
    monkeypatch.setattr(health, "WAIT_SECONDS", 0.05)
    assert asyncio.run(scenario()) == [200, 202, 200]
    assert asked == ["GET"] * 3


@pytest.mark.parametrize(
    ("apps", "expected"),
    [
        ({"/": "ours"}, [503, 503, 503, 200]),
        ({"/": "ours", "/other": "theirs"}, [503, 200, 200, 200]),
        ({"/": "theirs"}, [200, 200, 200, 200]),
    ],
)
def test_a_drain_fails_the_health_routes_that_speak_for_us_whatever_the_ingress_last_said(apps, expected):
    async def scenario():
        store = {}
        app = draining.FailWhileDraining(health.RecentHealth(JSONResponse(apps)), store, "ours")
        before = [await statuses(app, path) for path in paths]
        store[draining.MARK] = b"1"
        return before, [status for path in paths for status in await statuses(app, path)]

    paths = ["/health", "/-/healthz", "/-/routes", "/v1/cluster"]
    assert asyncio.run(scenario()) == ([[200]] * 4, expected)
