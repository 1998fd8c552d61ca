"""API keys: who a request comes from, and whether they may change the cluster."""

import hashlib
import logging
import math
import time
from pathlib import Path

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from latentserve.cluster.api.refusals import error_response
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import Caller
from latentserve.cluster.observability.events import log_event
from latentserve.cluster.observability.records import RECORD, Failure
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.keys import is_stable, read_keys
from latentserve.workers.protocol.startup import StartupError

REFUSAL = ApiError(
    "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`.", None, 401, "invalid_api_key"
)
RECHECK_SECONDS = 1.0
STABLE_CHECKS = 2  # A changed file is read once it has stayed the same for this many checks.


class Keys:
    """The server's API keys. They are looked up by digest, so the time of a lookup reveals nothing about them."""

    def __init__(self, settings: Settings) -> None:
        self.plain_keys = settings.api_key
        self.plain = {digest_of(key): Caller() for key in settings.api_key}
        self.named: dict[bytes, Caller] = {}
        self.path = Path(settings.api_key_file).expanduser() if settings.api_key_file else None
        self.version: object = None  # The file's version when it was last read.
        self.checked = -math.inf

    def caller_of(self, headers: Headers) -> Caller | None:
        """Accepts a key in either header. Anthropic's clients may send both, with another service's key in one."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token] if scheme.lower() == "bearer" else []
        keys += headers.getlist("x-api-key")[:1]
        return next(filter(None, (self.find(key.encode("latin-1")) for key in keys)), None)

    def find(self, key: bytes) -> Caller | None:
        if self.path and time.monotonic() - self.checked > RECHECK_SECONDS:
            self.checked = time.monotonic()
            self._read_if_changed(self.path)
        digest = hashlib.sha256(key.strip()).digest()
        return self.plain.get(digest) or self.named.get(digest)

    def _read_if_changed(self, path: Path) -> None:
        version = version_of(path)
        if version == self.version or not is_stable(path, STABLE_CHECKS * RECHECK_SECONDS, wait=self.version is None):
            return
        self.version = version
        try:
            keys = read_keys(path, self.plain_keys)
        except StartupError as error:
            log_event("keys", f"The named keys stay as they were. {error}", logging.ERROR)
            return
        if version_of(path) != version:  # The file changed during the read. The next check reads it again.
            return
        self.named = {digest_of(key.key): Caller(**key.model_dump(exclude={"key"})) for key in keys}
        log_event("keys", f"Read {len(keys)} named keys from {path}.", keys=len(keys))


class KeyCheck:
    """Checks the API key in plain ASGI, since Starlette's HTTP middleware would hide disconnects from the routes."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self.app = app
        self.keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_health_check(scope):
            return await self.app(scope, receive, send)
        request = HTTPConnection(scope)
        if caller := self.keys.caller_of(request.headers):
            request.state.caller = caller
            return await self.app(scope, receive, send)
        await turned_away(scope, REFUSAL, {"WWW-Authenticate": "Bearer"})(scope, receive, send)


def turned_away(scope: Scope, refusal: ApiError, headers: dict[str, str]) -> ASGIApp:
    """The response to a request that may not reach any route."""
    scope[RECORD].fail(Failure.of(refusal))
    return error_response(HTTPConnection(scope), refusal, headers)


def require_admin(caller: Caller) -> None:
    if not caller.admin:
        raise ApiError(f"The key {caller.name!r} is not an admin's.", None, 403, "permission_denied")


def is_health_check(scope: Scope) -> bool:
    return scope["path"] == f"{scope.get('root_path', '')}/health"


def digest_of(key: SecretStr) -> bytes:
    return hashlib.sha256(key.get_secret_value().strip().encode()).digest()


def version_of(path: Path) -> object:
    """Returns a value that changes with the file. It follows links, which is how Kubernetes updates a secret."""
    try:
        status = path.stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
