"""One path for each route, whichever base URL a client was given."""

import functools
import itertools

from fastapi import FastAPI
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

# What the base URLs of OpenAI, DeepSeek and Moonshot end in. A client may add a /v1 of its own.
BASES = {"v1", "beta", "anthropic"}
SENT_PATH = "latentserve.sent_path"  # A key in the ASGI scope.
REMEMBERED_PATHS = 256


class CanonicalPaths:
    """Rewrites each path to its route's own, with no prefix, so that the key check and the router cannot disagree."""

    def __init__(self, app: ASGIApp, api: FastAPI, root_path: str) -> None:
        self.app = app
        self.api = api
        self.root_path = root_path
        self.canonical = functools.lru_cache(REMEMBERED_PATHS)(self._canonical)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        mount = scope.get("root_path", "")  # Serve's `route_prefix`.
        path = self.canonical(scope["path"].removeprefix(mount))
        # FastAPI tells the schema's readers of the prefix that it finds in the scope.
        prefix = self.root_path + mount if path == self.api.openapi_url else ""
        await self.app({**scope, "path": prefix + path, "root_path": prefix, SENT_PATH: scope["path"]}, receive, send)

    def _canonical(self, path: str) -> str:
        sent = segments(path)
        root = segments(self.root_path)
        # A proxy may have stripped the root, and what is left may begin with the same word.
        readings = [sent[len(root) :], sent] if root and sent[: len(root)] == root else [sent]
        candidates = [candidate for reading in readings for candidate in self._candidates(reading)]
        return next(filter(self._has_route, candidates), candidates[0])

    def _candidates(self, reading: list[str]) -> list[str]:
        rest = list(itertools.dropwhile(BASES.__contains__, reading))
        if not rest:  # Clients probe the base URL itself, with no key.
            return ["/health"]
        bare = "/" + "/".join(rest)
        return [f"/v1{bare}", bare]

    def _has_route(self, path: str) -> bool:
        """Whether any route matches the path, with any method."""
        scope = {"type": "http", "method": "GET", "path": path, "root_path": "", "headers": []}
        return any(route.matches(scope)[0] is not Match.NONE for route in self.api.routes)


def segments(path: str) -> list[str]:
    return [segment for segment in path.split("/") if segment]
