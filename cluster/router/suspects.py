"""Finds a request that crashes its group, while all the others keep running.

A request resumes where it was, so a crash that it causes recurs at once. A few more tokens therefore clear it.
"""

import math
from collections.abc import Collection

from latentserve.cluster.router.replicas import Replica, Request

CLEARED_AFTER = 4  # Tokens. The first comes from prefill, and a fault may be in decode, which runs a step ahead.
SUSPECT_AFTER = 2  # Crashes, without being cleared between them.
GUILTY_AFTER = 3  # Strikes. One crash could be the work of a newcomer, or of chance.
GUILTY = "This request has brought down its group again and again, as the only suspect."


def blame(replica: Replica) -> None:
    """Notes a crash against every request in the group. A sole suspect gets a strike, or two if it ran alone."""
    present = replica.requests.values()
    repeaters = [request for request in present if request.crashes]
    if len({request.name for request in repeaters}) == 1:
        for request in repeaters:
            if is_suspect(request) or not replica.waiting:  # Otherwise it may not have run. A trial runs first.
                request.strikes += 2 if len(repeaters) == len(present) else 1
    for request in present:
        request.crashes += 1
        request.cleared_at = len(request.generated) + CLEARED_AFTER


def is_suspect(request: Request) -> bool:
    return request.crashes >= SUSPECT_AFTER


def is_guilty(request: Request) -> bool:
    return request.strikes >= GUILTY_AFTER


def is_clear(replica: Replica) -> bool:
    """Whether the group has no request under suspicion, so that a crash there would implicate a new trial."""
    return not any(request.crashes for request in replica.requests.values())


def next_trial(suspects: Collection[Request]) -> list[Request]:
    """Returns half of the suspects with the fewest crashes. A prompt's choices stay together."""
    fewest = min(request.crashes for request in suspects)
    names = list(dict.fromkeys(request.name for request in suspects if request.crashes == fewest))
    half = set(names[: math.ceil(len(names) / 2)])
    return [request for request in suspects if request.name in half]
