"""What a request has from its arrival on, whatever its protocol."""

import dataclasses
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from latentserve.cluster.observability.records import RequestRecord


@dataclass(frozen=True, slots=True)
class Caller:
    """Whose key a request came with. The defaults are those of a plain --api-key, and of a server with no keys."""

    name: str = ""  # Its tenant: what it stores and caches is kept under this.
    admin: bool = True
    max_requests: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True, slots=True)
class RequestContext:
    id: str
    cleanup: ExitStack  # Its owner closes it, and that aborts whatever the request still generates.
    caller: Caller = field(default_factory=Caller)
    in_batch: bool = False  # A batch's row has the lowest priority, and counts against no limit.
    arrived: float = field(default_factory=time.monotonic)
    record: RequestRecord | None = None  # Of the HTTP request that it came with, if any did.

    def owned_by(self, cleanup: ExitStack) -> "RequestContext":
        """For work that may outlive the HTTP request."""
        return dataclasses.replace(self, cleanup=cleanup)
