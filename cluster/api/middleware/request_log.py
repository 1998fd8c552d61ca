"""The outermost layer. However a request ends, it leaves one log line, and a span if there is a collector."""

import asyncio
import functools
import math
import re
import secrets
import time
from http import HTTPMethod

from fastapi import FastAPI
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.ingress.metrics import ingress_metrics
from latentserve.cluster.observability.records import CLIENT_LEFT, REASONS, RECORD, Failure, RequestRecord
from latentserve.cluster.observability.request_lines import log_request

PROBES = ("/health", "/metrics", "/page/{name}")
POLL = ("GET", "/v1/cluster", 200)  # An open page sends one every second.
NO_RESPONSE = 499  # nginx's status for a client that disconnected before the response began.
TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")


class RequestLog:
    def __init__(self, app: ASGIApp, collector: str | None) -> None:
        self.app = app
        self.tracer = None
        if collector:
            from latentserve.cluster.observability.tracing import Tracer

            self.tracer = Tracer(collector)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        record = new_record(scope)
        unsent = math.inf  # Bytes left to send. A client hangs up once it has the Content-Length.

        async def send_and_note(message: Message) -> None:
            nonlocal unsent
            if "status" in message:
                record.status = message["status"]
                unsent = float(dict(message.get("headers", ())).get(b"content-length", math.inf))
            elif message.get("more_body"):
                unsent -= len(message.get("body", b""))
            else:
                unsent = 0
            await send(message)

        try:
            await self.app({**scope, RECORD: record}, receive, send_and_note)
        except (asyncio.CancelledError, ClientDisconnect):
            raise
        except Exception as error:
            record.fail(Failure.of(error))
            raise
        finally:
            conclude(record, is_sent=unsent == 0)
            self._report(record)

    def _report(self, record: RequestRecord) -> None:
        is_probe = record.route in PROBES or (record.method, record.route, record.status) == POLL
        if record.status >= 400 and record.status != NO_RESPONSE and record.route != "/health":
            status = 503 if record.status == 529 else record.status  # Anthropic's number for the same thing.
            ingress_metrics().errors.of(record.model).inc(tags={"status": str(status)})
        if self.tracer and not is_probe:
            self.tracer.trace(record)
        log_request(record, is_probe)


class NamedRoutes:
    """Records a request's route template before the key check can refuse it. The path itself may hold a user's text."""

    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self.app = app
        self.routes: list[RouteContext] = list(iter_route_contexts(api.routes))
        self.template = functools.lru_cache(256)(self._template)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope[RECORD].route = self.template(scope["method"], scope["path"].removeprefix(scope["root_path"]))
        await self.app(scope, receive, send)

    def _template(self, method: str, path: str) -> str:
        matching = [route for route in self.routes if route.path_regex.match(path)]
        allowing = [route for route in matching if method in (route.methods or ())]
        return next((route.path_format or "" for route in allowing + matching), "")


def new_record(scope: Scope) -> RequestRecord:
    headers = Headers(scope=scope)
    method = scope.get("method", "GET")  # A WebSocket handshake has no method.
    request_id = headers.get("x-request-id") or secrets.token_hex(16)  # Serve's proxy always sets the header.
    record = RequestRecord(request_id, method if method in HTTPMethod.__members__ else "OTHER")
    record.path = scope["path"]
    if parent := TRACEPARENT.fullmatch(headers.get("traceparent", "").strip()):
        record.traceparent = parent[0]
        record.trace_id = parent[1]
    return record


def conclude(record: RequestRecord, is_sent: bool) -> None:
    record.seconds = time.monotonic() - record.arrived
    generation = record.generation
    if generation and generation.failure:
        record.fail(generation.failure)
    # Clients hang up on a stream's last event, a moment before its end is sent.
    has_all = is_sent or (record.status and generation and generation.outcome == "finished")
    if not has_all:
        record.fail(CLIENT_LEFT)
    if record.status >= 400:
        record.fail(Failure(REASONS.get(record.status, "failed")))
    if not record.status or (record.failure == CLIENT_LEFT and record.status >= 400):
        record.status = NO_RESPONSE
