"""What a request has from its arrival on, whatever its protocol."""

import dataclasses
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from latentserve.cluster.observability.records import RequestRecord


@dataclass(frozen=True, slots=True)
class Caller:
    """The holder of a request's API key. The defaults are for a plain --api-key, and for a server with no keys."""

    name: str = ""  # The tenant, under which its objects are stored and its prefixes cached.
    admin: bool = True
    max_requests: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True)
class RequestContext:
    id: str
    cleanup: ExitStack  # Closing this aborts whatever the request is still generating.
    caller: Caller = field(default_factory=Caller)
    in_batch: bool = False  # A batch's row has the lowest priority, and counts against no limit.
    arrived: float = field(default_factory=time.monotonic)
    record: RequestRecord | None = None  # The record of the HTTP request, if there is one.

    def owned_by(self, cleanup: ExitStack) -> "RequestContext":
        """Returns a copy with another `cleanup`, for work that may outlive the HTTP request."""
        return dataclasses.replace(self, cleanup=cleanup)
