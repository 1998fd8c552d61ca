"""Fails the proxy's health checks during a drain. It reads a mark in Ray's store, so it needs no ingress."""

import asyncio
import json

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.serve.health import WAIT_SECONDS, answer_of, is_probe
from latentserve.cluster.serve.ray_private import PROXYS_OWN_PATHS, KeyValueStore
from latentserve.workers.protocol.messages import SHUTTING_DOWN

MARK = "draining"  # An ingress sets it. A router that takes the lead is not draining, and deletes it.
REFUSAL = {"error": {"message": SHUTTING_DOWN, "type": "server_error", "param": None, "code": None}}


class FailWhileDraining:
    """Fails health checks while draining. Serve's own routes cover every app, so they fail only if ours is alone."""

    def __init__(self, app: ASGIApp, store: KeyValueStore, app_name: str) -> None:
        self.app = app
        self.store = store
        self.app_name = app_name
        self.reading: asyncio.Task[None] | None = None
        self.draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fails = is_health_route(scope) and await self._is_draining() and await self._speaks_for_us(scope)
        await (JSONResponse(REFUSAL, 503, {"Retry-After": "1"}) if fails else self.app)(scope, receive, send)

    async def _is_draining(self) -> bool:
        """Reads the drain mark. While the head is slow or down, the last value is used."""
        if not self.reading or self.reading.done():
            self.reading = asyncio.create_task(self._read_mark())
        await asyncio.wait([self.reading], timeout=WAIT_SECONDS)
        return self.draining

    async def _read_mark(self) -> None:
        self.draining = bool(await asyncio.to_thread(self.store.get, MARK))

    async def _speaks_for_us(self, scope: Scope) -> bool:
        start, *pieces = await answer_of(self.app, {**scope, "path": "/-/routes"})
        if start["status"] != 200:
            return False  # Serve is failing them itself.
        apps = json.loads(b"".join(piece.get("body", b"") for piece in pieces))  # Apps by route prefix.
        if scope["path"] in PROXYS_OWN_PATHS:
            return set(apps.values()) == {self.app_name}
        return bool(apps.get("/") == self.app_name)


def is_health_route(scope: Scope) -> bool:
    """Whether the proxy may answer this route itself. Other spellings of /health reach an ingress, which knows."""
    return scope["type"] == "http" and (scope["path"] in PROXYS_OWN_PATHS or is_probe(scope))
