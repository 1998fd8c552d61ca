"""Whether a request should wait for the group that has its prefix, fetch the prefix elsewhere, or compute it again.

Every rate is measured from the groups' reports, so the router needs no clock and knows nothing of the tiers' sizes or
health. A tier that is off, full or dead shows as a low hit rate, and a slow one as a long time for each fetched token.
"""

import itertools
from typing import NamedTuple

from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.replicas import Replica, Request, not_overloaded
from latentserve.workers.protocol.messages import Load, Output

TIER_TOKENS = 1 << 25  # About how many tokens the router remembers having been written to the tiers.
REPLY_TOKENS = 256  # A typical reply. Sharing a group with a sequence costs about the prefill of that many tokens.
TIMED_FETCH = 512  # Tokens. A shorter fetch takes a step or so, which says nothing of the tiers' speed.
PROBE_EVERY = 8  # While fetching is the slower way, one request in this many still does, to see if that has changed.


class Rate:
    """A ratio of two sums, in which a sample fades as the divisor grows by `memory`."""

    def __init__(self, guess: float, weight: float, memory: float) -> None:
        """It starts at `guess`, which counts as a sample whose divisor is `weight`."""
        self.value = guess
        self.weight = weight
        self.memory = memory

    def add(self, amount: float, per: float) -> None:
        kept = self.weight * self.memory / (self.memory + per)
        self.weight = kept + per
        self.value = (self.value * kept + amount) / self.weight


class Estimate(NamedTuple):
    """Where a request's tokens would come from in one group."""

    own: int  # The group's own cache has these.
    stored: int  # These follow, and have been written to the tiers.
    fetched: float  # The part of `stored` that it can expect to fetch.
    computed: float


class Costs:
    """The rates of one model's groups. They are shared, so a new group is judged like its peers."""

    def __init__(self) -> None:
        self.prefill = Rate(1e-3, weight=16, memory=1 << 15)  # Seconds for each token.
        self.fetch = Rate(0.0, weight=4096, memory=1 << 15)  # Likewise. A few slow fetches do not condemn the tiers.
        self.hits = Rate(0.0, weight=64, memory=1 << 17)  # The share of stored tokens that the tiers still had.
        self.stay = Rate(10.0, weight=1, memory=256)  # The seconds for which a sequence holds its slot.
        self.stored = Prefixes(TIER_TOKENS // 2)
        self.slow_fetches = itertools.count(1)

    @property
    def fetching_pays(self) -> bool:
        return self.fetch.value < self.prefill.value

    @property
    def moving_cost(self) -> float:
        """The time that a running request takes to move, as a share of the time to compute it again."""
        saving = self.hits.value * (1 - self.fetch.value / self.prefill.value) if self.fetching_pays else 0.0
        return max(0.01, 1 - saving)

    def cheapest(self, replicas: list[Replica], request: Request) -> Replica:
        """Returns the group in which the request costs least. Full groups count the wait for room."""
        written = request.held_by(self.stored)
        sharing = min(request.submit.sampling.max_tokens, REPLY_TOKENS)

        def seconds(replica: Replica) -> float:
            estimate = self._estimate(request, replica, written)
            tokens = replica.backlog.tokens + estimate.computed + sharing * replica.load
            return self._wait(request, replica) + tokens * self.prefill.value + estimate.fetched * self.fetch.value

        return min(not_overloaded(replicas), key=seconds)

    def estimate(self, request: Request, replica: Replica) -> Estimate:
        return self._estimate(request, replica, request.held_by(self.stored))

    def start(self, request: Request, replica: Replica, estimate: Estimate) -> None:
        """Notes that the group is to prefill the request, and decides whether it may fetch."""
        replica.prefixes.note(request.marks)
        replica.backlog.add(request.attempt, estimate.computed)
        request.recompute = not (
            self.fetching_pays or request.submit.scope.edited or next(self.slow_fetches) % PROBE_EVERY == 0
        )
        request.expected = estimate.own, 0 if request.recompute else estimate.stored

    def read_report(self, replica: Replica, load: Load) -> None:
        last, replica.report = replica.report, load
        replica.waiting = load.waiting
        self.stay.add(last.running * (load.busy_seconds - last.busy_seconds), per=0)
        if prefilled := load.prefill_tokens - last.prefill_tokens:
            self.prefill.add(load.prefill_seconds - last.prefill_seconds, per=prefilled)
            replica.backlog.advance(prefilled)
        if (fetched := load.fetched_tokens - last.fetched_tokens) >= TIMED_FETCH:
            self.fetch.add(load.fetch_seconds - last.fetch_seconds, per=fetched)

    def read_output(self, request: Request, replica: Replica, output: Output) -> None:
        if output.tokens and replica.backlog.end(output.key):
            self.stored.note(request.marks)  # Only now, or a burst with one new prefix would seem free to scatter.
            own, stored = request.expected
            if output.opening and stored and not request.submit.sampling.score_prompt:
                self.hits.add(min(stored, max(0, output.opening.cached - own)), per=stored)
        if output.finish:
            self.stay.add(0, per=1)

    def _estimate(self, request: Request, replica: Replica, written: int) -> Estimate:
        own = request.held_by(replica.prefixes)
        stored = max(0, written - own)
        fetched = stored * self.hits.value if self.fetching_pays else 0.0
        return Estimate(own, stored, fetched, request.length - own - fetched)

    def _wait(self, request: Request, replica: Replica) -> float:
        """The seconds until enough sequences have ended to leave the request a slot, and room in the cache."""
        ahead = replica.load if request.is_background else replica.load - len(replica.background)
        free_tokens = replica.prefixes.cache_tokens - replica.report.cache_tokens_in_use
        places = min(replica.slots, max(1, replica.report.running + free_tokens // max(1, request.length)))
        return max(0, ahead + 1 - places) * self.stay.value / places
