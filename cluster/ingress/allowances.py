"""Enforces each named API key's rate limits: requests in flight, and tokens a minute."""

import math
import time
from collections import defaultdict, deque
from typing import NamedTuple

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import Caller
from latentserve.cluster.ingress.reply import Reply

WINDOW_SECONDS = 60


class Use(NamedTuple):
    requests: int = 0  # In flight.
    tokens: int = 0  # Within the window.


class Meter:
    """One key's usage on this replica. A prompt's tokens count from its admission, and a reply's from its end."""

    def __init__(self) -> None:
        self.replies: set[Reply] = set()
        self.charges: deque[tuple[float, int]] = deque()  # Each is a time and a number of tokens.
        self.charged = 0

    def add(self, reply: Reply) -> None:
        self.replies.add(reply)
        self._charge(reply.usage.prompt)

    def settle(self, reply: Reply) -> None:
        self.replies.remove(reply)
        self._charge(reply.usage.generated)

    def use(self) -> Use:
        """Returns the current usage. A reply that has ended is not in flight, even if its last bytes are unsent."""
        self._forget_old()
        requests = sum(not (reply.finished or reply.closed) for reply in self.replies)
        return Use(requests, self.charged + sum(reply.usage.generated for reply in self.replies))

    def seconds_to_free(self, tokens: int) -> int:
        for when, count in self.charges:
            tokens -= count
            if tokens <= 0:
                return max(1, math.ceil(when + WINDOW_SECONDS - time.monotonic()))
        return WINDOW_SECONDS

    def _charge(self, tokens: int) -> None:
        self._forget_old()
        self.charges.append((time.monotonic(), tokens))
        self.charged += tokens

    def _forget_old(self) -> None:
        while self.charges and self.charges[0][0] < time.monotonic() - WINDOW_SECONDS:
            self.charged -= self.charges.popleft()[1]


class Allowances:
    def __init__(self) -> None:
        self.meters: defaultdict[str, Meter] = defaultdict(Meter)  # By the key's name.
        self.elsewhere: list[dict[str, Use]] = []  # What each other replica last reported.

    def admit(self, caller: Caller) -> None:
        if not has_limits(caller):
            return
        meter = self.meters[caller.name]
        uses = [meter.use(), *(report.get(caller.name, Use()) for report in self.elsewhere)]
        if caller.max_requests and sum(use.requests for use in uses) >= caller.max_requests:
            raise over_limit(caller, f"{caller.max_requests} requests in flight", retry_after=1)
        tokens = sum(use.tokens for use in uses)
        if caller.tokens_per_minute and tokens >= caller.tokens_per_minute:
            seconds = meter.seconds_to_free(tokens - caller.tokens_per_minute + 1)
            raise over_limit(caller, f"{caller.tokens_per_minute} tokens a minute", seconds)

    def track(self, reply: Reply) -> None:
        context = reply.context
        if has_limits(context.caller):
            meter = self.meters[context.caller.name]
            meter.add(reply)
            context.cleanup.callback(meter.settle, reply)

    def report(self) -> dict[str, Use]:
        return {name: meter.use() for name, meter in self.meters.items()}


def has_limits(caller: Caller) -> bool:
    return bool(caller.max_requests or caller.tokens_per_minute)


def over_limit(caller: Caller, limit: str, retry_after: int) -> ApiError:
    error = ApiError(f"The key {caller.name!r} is at its limit of {limit}.", None, 429, "rate_limit_exceeded")
    error.retry_after = retry_after
    return error
