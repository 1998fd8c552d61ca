"""What is kept of a request for its log line and its span. None of it is the request's text."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import PurePath

from latentserve.cluster.errors import ApiError

RECORD = "latentserve.record"  # A key in the ASGI scope.
REASONS = {
    400: "invalid_request",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    415: "unsupported_encoding",
    426: "no_websockets",
    503: "unavailable",
}
# Messages with these statuses describe the server's state. Any other message may quote the request.
QUOTABLE = (429, 503)


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str  # One of a fixed set of words.
    detail: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if not isinstance(error, ApiError):
            return cls("internal_error", f"{type(error).__name__} {origin_of(error)}".rstrip())
        reason = error.code or REASONS.get(error.status, "failed")
        return cls(reason, str(error)[:300] if error.status in QUOTABLE else origin_of(error))


CLIENT_LEFT = Failure("client_disconnected")


@dataclass(frozen=True, slots=True)
class Generation:
    """A reply that has ended. Times are in seconds."""

    outcome: str  # finished, failed or aborted.
    model: str
    groups: list[str]  # The groups that worked on the reply, in order.
    finish_reasons: list[str]  # One for each choice.
    tokenise: float
    queue: float
    prefill: float
    decode: float
    whole: float
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    failure: Failure | None


@dataclass(slots=True)
class RequestRecord:
    """The record of one HTTP request. Each layer fills in what it learns."""

    id: str
    method: str
    traceparent: str = ""
    path: str = ""  # The path as it was sent. It is logged only if no route matches.
    route: str = ""  # The route's template, or empty if no route matches.
    status: int = 0
    key: str = ""  # The API key's name.
    model: str = ""
    failure: Failure | None = None
    generation: Generation | None = None
    trace_id: str = ""
    arrived: float = field(default_factory=time.monotonic)
    seconds: float | None = None  # Set once the request has ended.
    trace_later: Callable[[Generation], None] | None = None  # Traces generation that outlives the request.

    def fail(self, failure: Failure) -> None:
        """Records a failure. Only the first is kept, since it is the cause of any others."""
        self.failure = self.failure or failure


def origin_of(error: BaseException) -> str:
    """Names the function that raised the error, which says nearly as much as its message would."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return f"in {PurePath(frames[-1].f_code.co_filename).stem}.{frames[-1].f_code.co_name}" if frames else ""
