"""Which group gets a request, and who hears of its tokens. Plain Python: no Ray and no clock.

Requests that no group has room for wait here, where any group can take them. One waits in a full group only if that
is quicker than to bring its prefix to a group with room.
"""

import dataclasses
import itertools
from collections.abc import Callable

from latentserve.cluster.router import suspects
from latentserve.cluster.router.affinity import Marks, Prefixes
from latentserve.cluster.router.conversations import Conversations
from latentserve.cluster.router.costs import Costs
from latentserve.cluster.router.prefill import PrefillGroups
from latentserve.cluster.router.replicas import Inbox, Replica, Request, holder, movable
from latentserve.workers.protocol.fair_queue import FairQueue
from latentserve.workers.protocol.messages import BACKGROUND, Abort, Key, Load, Output, Submit


class Dispatcher:
    def __init__(self, step_tokens: int, first_attempt: int = 0) -> None:
        """Attempts are numbered from `first_attempt`, so an output for an earlier router is not taken for a new one."""
        self.step_tokens = step_tokens
        self.attempts = itertools.count(first_attempt)
        self.replicas: list[Replica] = []  # The ready groups that decode.
        self.inboxes: set[Inbox] = set()
        self.numbers = itertools.count()
        self.queue: FairQueue[Request] = FairQueue()
        self.costs = Costs()
        self.conversations = Conversations()
        self.prefill = PrefillGroups(self.costs, self.attempts)
        # These two dicts use the ingress's keys.
        self.requests: dict[Key, Request] = {}
        self.suspects: dict[Key, Request] = {}  # The requests that wait for a trial (see suspects.py).
        self.resumed = 0  # Sequences resubmitted since the reader last reset this.
        self.peak = 0  # The most requests held at once since the reader last reset this.
        # `steer` sets these, for trainers.
        self.is_current: Callable[[Replica], bool] = lambda replica: True
        self.stale: list[Replica] = []  # The ready groups that take no requests, as they lack the latest weights.
        self.is_paused = False
        self.version = ""
        self.epoch = ""

    @property
    def connected(self) -> list[Replica]:
        """Every ready group, whatever its role and its weights."""
        return list(dict.fromkeys(self.replicas + self.prefill.replicas + self.stale))

    @property
    def unplaced(self) -> int:
        return len(self.queue) + len(self.suspects)

    @property
    def waiting_in_foreground(self) -> int:
        """The number of waiting requests that are not batch rows. In a group, batch rows are the first to wait."""
        in_groups = sum(max(0, replica.waiting - len(replica.background)) for replica in self.replicas)
        return self.unplaced - self.queue.count(BACKGROUND) + in_groups

    @property
    def has_foreground(self) -> bool:
        return not all(request.is_background for request in self.requests.values())

    def handle(self, inbox: Inbox, commands: list[Submit | Abort]) -> None:
        """Applies the submits and aborts that an ingress has sent."""
        prompts: dict[str, tuple[Marks, float | None]] = {}  # A prompt is read once for all its choices.
        for command in commands:
            if isinstance(command, Submit):
                if command.key.request not in prompts:
                    marks = Marks(command.prefix)
                    prompts[command.key.request] = marks, self.conversations.place(command, marks)
                self._admit(command, inbox, *prompts[command.key.request])
            elif command.key in self.requests:
                self._abort(self.requests[command.key])
        self.peak = max(self.peak, len(self.requests))
        self._place()

    def deliver(self, replica: Replica, outputs: list[Output], load: Load) -> None:
        """Forwards a group's outputs to their ingresses, and fills the slots that came free."""
        self.costs.read_report(replica, load)
        for output in outputs:
            request = replica.requests.get(output.key)
            if not request:
                self.prefill.read_progress(replica, output)
                continue
            if request.replica is not replica:
                output = self.prefill.amend(request, replica, output)
            if output.finish == "missing" and self._try_another(request, replica):
                continue
            self.costs.read_output(request, replica, output)
            request.pass_on(output, replica.name, self.version)
            if output.finish:
                self._detach(request)
                del self.requests[request.submit.key]
        self.prefill.advance(outputs)
        self._place()

    def add(self, replica: Replica) -> None:
        serving = self.prefill.replicas if replica.name in self.prefill.tallies else self.replicas
        (serving if self.is_current(replica) else self.stale).append(replica)
        self._choose_decoders()
        self._place()
        if replica in self.replicas and not self.is_paused:
            self._even_out(replica, longest_running=self.step_tokens / self.costs.moving_cost)
        self.announce()

    def remove(self, replica: Replica, crashed: bool) -> None:
        for ready in (self.replicas, self.prefill.replicas, self.stale):
            if replica in ready:
                ready.remove(replica)
        if crashed:
            suspects.blame(replica)
        for request in list(replica.requests.values()):
            self._detach(request)
            self._requeue(request)
        self._choose_decoders()
        self._place()
        self.announce()

    def steer(self, is_paused: bool, version: str, epoch: str) -> None:
        """Applies a trainer's changes, and asks `is_current` again. A pause holds back only what is not yet placed."""
        self.is_paused = True
        if epoch != self.epoch:
            for replica in self.connected:
                replica.prefixes = Prefixes(replica.prefixes.cache_tokens)
        self.version, self.epoch = version, epoch
        for replica in self.connected:
            if self.is_current(replica) == (replica in self.stale):
                self.recall(replica)
                self.remove(replica, crashed=False)
                self.add(replica)
        self.is_paused = is_paused
        self._place()

    def recall(self, only: Replica | None = None) -> None:
        """Takes the requests back from every group, or from one. They keep their tokens, and wait in the queue."""
        for request in list((only.requests if only else self.requests).values()):
            if request.replica:
                self._withdraw(request)
                self.queue.add(request)

    def cut_short(self, requests: list[Request]) -> None:
        """Ends requests with the tokens that they have. One that still owes its prompt's scores has no such ending."""
        for request in requests:
            if request.submit.sampling.score_prompt and not request.generated:
                self._fail(request, "An admin has aborted the request.")
            else:
                self._abort(request)
                request.inbox.put([Output(request.submit.key, len(request.generated), [], "abort")])
        self._place()

    def close(self, inbox: Inbox) -> None:
        self.inboxes.discard(inbox)
        self.handle(inbox, [Abort(key) for key, request in self.requests.items() if request.inbox is inbox])

    def fail_all(self, reason: str, only: Inbox | None = None) -> None:
        """Fails every request, or with `only` the requests of one ingress."""
        for request in list(self.requests.values()):
            if only is None or request.inbox is only:
                self._fail(request, reason)

    def announce(self) -> None:
        """Wake every ingress's connection, so that it hears which groups are ready."""
        for inbox in self.inboxes:
            inbox.put()

    def _admit(self, submit: Submit, inbox: Inbox, marks: Marks, place: float | None) -> None:
        if place is not None:
            submit = dataclasses.replace(submit, arrived=place, returns=True)
        self.requests[submit.key] = Request(submit, marks, inbox, next(self.numbers))
        self.queue.add(self.requests[submit.key])

    def _choose_decoders(self) -> None:
        """Lets prefill groups stand in for the decode groups, or takes their requests back when those return."""
        before, self.replicas = self.replicas, self.prefill.decoders(self.replicas)
        for stand_in in [replica for replica in before if replica not in self.replicas]:
            for request in list(stand_in.requests.values()):
                self._withdraw(request)
                self._requeue(request)

    def _place(self) -> None:
        if self.is_paused:
            return
        self._place_queue()
        if self.suspects:
            self._start_trials()
        if any(replica.waiting for replica in self.replicas):  # They lack cache, or wait behind long prompts.
            for idle in [replica for replica in self.replicas if not replica.load]:
                self._even_out(idle, longest_running=0)

    def _place_queue(self) -> None:
        chosen: dict[str, Replica] = {}  # A request's choices stay together, where they can share its prompt.
        while self.queue:
            with_room = self._with_room_for(self.queue.peek())
            if not with_room:
                return
            request = self.queue.pop()
            if last := [replica for replica in with_room if request.group and replica.name == request.group]:
                chosen[request.name] = last[0]
            elif chosen.get(request.name) not in with_room:
                chosen[request.name] = self._choose(request, with_room)
            self._displace_background(chosen[request.name], request)
            self._assign(request, chosen[request.name])

    def _choose(self, request: Request, with_room: list[Replica]) -> Replica:
        if request.submit.scope.edited:
            return holder(self.replicas, request.marks)
        if len(with_room) < len(self.replicas) and not request.is_background:
            best = holder(self.replicas, request.marks)
            if request.held_by(best.prefixes) > request.held_by(holder(with_room, request.marks).prefixes):
                return self.costs.cheapest([*with_room, best], request)
        return self.costs.cheapest(with_room, request)

    def _with_room_for(self, request: Request) -> list[Replica]:
        with_room = [replica for replica in self.replicas if replica.has_room]
        if with_room or request.is_background:
            return with_room
        return [replica for replica in self.replicas if replica.background]

    def _displace_background(self, replica: Replica, newcomer: Request) -> None:
        """Makes room by returning the newest batch row to the queue. The row's pages stay cached."""
        if replica.background and not (replica.has_room or newcomer.is_background):
            row = next(reversed(replica.background.values()))
            self._withdraw(row)
            self.queue.add(row)

    def _start_trials(self) -> None:
        """Starts trials of suspect requests. They run beside other requests, so that nothing waits for a trial."""
        for replica in sorted(self.replicas, key=lambda replica: replica.load):
            if self.suspects and suspects.is_clear(replica):
                for request in suspects.next_trial(self.suspects.values()):
                    del self.suspects[request.submit.key]
                    self._assign(request, replica)

    def _even_out(self, target: Replica, longest_running: float) -> None:
        """Move requests to `target` from groups that hold more."""
        others = [each for each in self.replicas if each is not target and (longest_running or each.waiting)]
        sources = {replica: movable(replica, longest_running) for replica in others}
        while target.has_room and any(sources.values()):
            busiest = max((replica for replica in sources if sources[replica]), key=lambda replica: replica.load)
            if busiest.load <= target.load + 1:
                return
            request = sources[busiest].pop(0)
            busiest.waiting = max(0, busiest.waiting - 1)
            self._withdraw(request)
            self._assign(request, target)
            self.resumed += 1

    def _try_another(self, request: Request, lacking: Replica) -> bool:
        """Tries an edited-cache request on another group, since a new router does not know which holds the edit."""
        lacking.prefixes.forget(request.marks)
        request.lacking.add(lacking)
        others = [replica for replica in self.replicas if replica not in request.lacking]
        if others:
            self._detach(request)
            self._assign(request, holder(others, request.marks))
        return bool(others)

    def _requeue(self, request: Request) -> None:
        if suspects.is_guilty(request):
            self._fail(request, suspects.GUILTY)
            return
        if suspects.is_suspect(request):
            self.suspects[request.submit.key] = request
        else:
            self.queue.add(request)
        self.resumed += 1

    def _assign(self, request: Request, replica: Replica) -> None:
        request.attempt = request.attempt._replace(attempt=next(self.attempts))
        request.replica = replica
        request.epoch = self.epoch
        replica.requests[request.attempt] = request
        if request.is_background:
            replica.background[request.attempt] = request
        if not self.prefill.take(request, replica):
            self.costs.start(request, replica, self.costs.estimate(request, replica))
            replica.commands.put([request.resumed(first=suspects.is_suspect(request))])

    def _fail(self, request: Request, reason: str) -> None:
        self._abort(request)
        request.inbox.put([Output(request.submit.key, len(request.generated), [], "error", reason)])

    def _abort(self, request: Request) -> None:
        key = request.submit.key
        del self.requests[key]
        self.queue.discard(request)
        self.suspects.pop(key, None)
        self._withdraw(request)

    def _withdraw(self, request: Request) -> None:
        """Aborts the request in its group, and detaches it from that group."""
        if request.replica:
            request.replica.commands.put([Abort(request.attempt)])
            self._detach(request)

    def _detach(self, request: Request) -> None:
        assert request.replica
        self.prefill.release(request)
        del request.replica.requests[request.attempt]
        request.replica.background.pop(request.attempt, None)
        request.replica.backlog.end(request.attempt)
        request.replica = None
