"""Gives long prompts to prefill groups, and hands each to its decode group. Plain Python: no Ray and no clock.

A request is placed on a decode group as usual, and holds a slot there. If its prompt is long, a prefill group runs it
first, while the decode group fetches the pages as they are written. The prefill group streams tokens until those have
arrived, so neither the first token nor the next ones wait for the transfer.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from latentserve.cluster.router import suspects
from latentserve.cluster.router.affinity import STRIDE, Marks
from latentserve.cluster.router.costs import Costs
from latentserve.cluster.router.replicas import Replica, Request
from latentserve.workers.protocol.messages import Abort, Key, Output

PATIENCE_SECONDS = 2.0  # A transfer has failed if no page arrives while the prefill group decodes for this long.


@dataclass(slots=True)
class Tally:
    """The sequences that one prefill group has handed over."""

    hand_overs: int = 0
    failed_hand_overs: int = 0  # Those whose pages had not all arrived.


@dataclass(eq=False, slots=True)
class HandOver:
    """One prompt on its way to a decode group. A request's choices share it."""

    source: Replica
    target: Replica
    prefetch: Key  # The key under which the target fetches the pages.
    requests: set[Request] = field(default_factory=set)
    started: list[Request] = field(default_factory=list)  # Those that have had a token from the source.
    fetched: int = 0  # The tokens whose pages the target holds.
    has_ended: bool = False  # Whether the target has fetched all that it can.
    progressed: float = 0.0  # The source's busy time at the first token, or at any later piece.


class PrefillGroups:
    def __init__(self, costs: Costs, attempts: Iterator[int]) -> None:
        self.costs = costs
        self.attempts = attempts
        self.threshold = 0  # A prompt is long if its decode group would have to compute this many tokens.
        self.tallies: dict[str, Tally] = {}  # It has the name of every prefill group, ready or not.
        self.replicas: list[Replica] = []  # Those that are ready.
        self.hand_overs: dict[tuple[str, Replica], HandOver] = {}  # By the request's name and the target.
        self.decode_longest = 0  # The longest sequence that the last decode group could take.

    def enlist(self, name: str) -> None:
        """Makes the group of this name a prefill group. Call it before the group is ready."""
        self.tallies[name] = Tally()

    def decoders(self, ready: list[Replica]) -> list[Replica]:
        """Returns the groups that decode. While no decode group is ready, prefill groups that can stand in for them."""
        if own := [replica for replica in ready if replica not in self.replicas]:
            self.decode_longest = min(replica.longest for replica in own)
            return own
        return [replica for replica in self.replicas if replica.longest >= self.decode_longest]

    def take(self, request: Request, target: Replica) -> bool:
        """Starts a request that has just been placed on a prefill group instead, if its prompt is long."""
        sources = [replica for replica in self.replicas if request.length < replica.longest]
        if not sources or target in self.replicas or not self._is_long(request, target):
            return False
        hand_over = self.hand_overs.get((request.name, target))
        hand_over = hand_over or self._begin(request, self.costs.cheapest(sources, request), target)
        hand_over.requests.add(request)
        source = hand_over.source
        source.requests[request.attempt] = request
        self.costs.start(request, source, self.costs.estimate(request, source))
        source.commands.put([request.resumed(first=False)])
        return True

    def amend(self, request: Request, source: Replica, output: Output) -> Output:
        """Reads an output of a prefill group. A reply does not end merely because that group's cache is smaller."""
        hand_over = self._hand_over_of(request)
        assert hand_over
        if request not in hand_over.started:
            hand_over.started.append(request)
            hand_over.progressed = source.report.busy_seconds
        has_more = output.position + len(output.tokens) < request.submit.sampling.max_tokens
        is_cut = output.finish == "length" and has_more and source.longest < hand_over.target.longest
        return output._replace(finish=None) if is_cut else output

    def read_progress(self, target: Replica, output: Output) -> None:
        """Reads an output that belongs to no request, and so may be a prefetch's."""
        hand_over = self.hand_overs.get((output.key.request, target))
        if hand_over and hand_over.prefetch == output.key:
            hand_over.fetched = output.position
            hand_over.has_ended = bool(output.finish)
            hand_over.progressed = hand_over.source.report.busy_seconds

    def advance(self, outputs: list[Output]) -> None:
        """Hands over the requests that these outputs have made ready."""
        names = {output.key.request for output in outputs}
        for hand_over in [each for (name, _), each in self.hand_overs.items() if name in names]:
            is_overdue = hand_over.source.report.busy_seconds - hand_over.progressed > PATIENCE_SECONDS
            for request in hand_over.started.copy():
                if hand_over.has_ended or is_overdue or request.length >= hand_over.source.longest:
                    self._move(request, hand_over)

    def release(self, request: Request) -> None:
        """Call this before a request leaves its decode group, for whatever reason."""
        if hand_over := self._hand_over_of(request):
            self._leave(request, hand_over)
        elif self.replicas and request.replica and len(request.generated) >= STRIDE:
            # The reply is cached too, and must not make the conversation's next turn seem long.
            tokens = request.submit.prompt + request.generated
            request.replica.prefixes.note(Marks(request.submit.prefix._replace(tokens=tokens)))

    def _is_long(self, request: Request, target: Replica) -> bool:
        if request.submit.scope.edited or suspects.is_suspect(request) or not self.costs.fetching_pays:
            return False
        reuses_nothing = request.submit.sampling.score_prompt and not request.generated
        return (request.length if reuses_nothing else self.costs.estimate(request, target).computed) >= self.threshold

    def _hand_over_of(self, request: Request) -> HandOver | None:
        hand_over = self.hand_overs.get((request.name, request.replica)) if request.replica else None
        return hand_over if hand_over and request in hand_over.requests else None

    def _begin(self, request: Request, source: Replica, target: Replica) -> HandOver:
        key = request.attempt._replace(attempt=next(self.attempts))
        submit = request.resumed(first=False)
        target.commands.put([dataclasses.replace(submit, key=key, prefetch=True, recompute=False)])
        self.hand_overs[request.name, target] = HandOver(source, target, key)
        return self.hand_overs[request.name, target]

    def _move(self, request: Request, hand_over: HandOver) -> None:
        tally = self.tallies[hand_over.source.name]
        tally.hand_overs += 1
        tally.failed_hand_overs += not hand_over.has_ended or hand_over.fetched + STRIDE < len(request.submit.prompt)
        self._leave(request, hand_over)
        request.recompute = False
        hand_over.target.prefixes.note(request.marks)
        hand_over.target.commands.put([request.resumed(first=False)])

    def _leave(self, request: Request, hand_over: HandOver) -> None:
        source = hand_over.source
        del source.requests[request.attempt]
        source.backlog.end(request.attempt)
        source.commands.put([Abort(request.attempt)])
        hand_over.requests.remove(request)
        if request in hand_over.started:
            hand_over.started.remove(request)
        if not hand_over.requests:
            del self.hand_overs[request.name, hand_over.target]
            hand_over.target.commands.put([Abort(hand_over.prefetch)])
