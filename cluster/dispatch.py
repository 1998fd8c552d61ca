"""Which group gets a request, and who hears of its tokens. Plain Python: no Ray and no clock."""

from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.affinity import Prefixes, marks
from latentserve.workers.messages import Abort, Command, Key, Mailbox, Output, Prefix, Submit

SUSPECT_AFTER = 2  # Crashes that a request must have been present at before it is tried alone.
OVERLOAD = 4  # With this many more sequences than the least loaded, and half as many again, a group is passed over.
TRIAL_TOKENS = 8  # What it must then generate. It resumes where the crashes were, so a fault of its own shows at once.


@dataclass(frozen=True, slots=True)
class Returned:
    """A request that no group holds any longer. Its ingress submits it again."""

    key: Key
    crashes: int


Inbox = Mailbox[Output | Returned]  # One ingress replica's.


@dataclass(eq=False, slots=True)
class Lane:
    """A group that is ready."""

    longest: int  # Tokens in one sequence.
    prefixes: Prefixes = field(default_factory=Prefixes)
    leader: Any = None  # Its rank 0.
    commands: Mailbox[Command] = field(default_factory=Mailbox)
    keys: set[Key] = field(default_factory=set)
    trial: Key | None = None  # A suspect that has the group to itself.


@dataclass(slots=True)
class Request:
    submit: Submit
    inbox: Inbox
    lane: Lane | None = None
    tried: tuple[Lane, ...] = ()  # The groups that lack its edited cache.


class Dispatcher:
    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.inboxes: set[Inbox] = set()
        self.requests: dict[Key, Request] = {}
        self.unplaced: dict[Key, Request] = {}

    def add(self, lane: Lane) -> None:
        self.lanes.append(lane)
        self._place()
        self.announce()

    def remove(self, lane: Lane, crashed: bool) -> None:
        self.lanes.remove(lane)
        for key in list(lane.keys):
            if crashed and key == lane.trial:
                self._fail(key, "This request brought down its group three times, the last time alone.")
            else:
                self._hand_back(key, self.requests[key].submit.crashes + crashed)
        self._place()
        self.announce()

    def obey(self, inbox: Inbox, commands: list[Submit | Abort]) -> None:
        for command in commands:
            if isinstance(command, Submit):
                self.requests[command.key] = self.unplaced[command.key] = Request(command, inbox)
            elif command.key in self.requests:
                self._forget(command.key)
        self._place()

    def close(self, inbox: Inbox) -> None:
        self.inboxes.discard(inbox)
        self.obey(inbox, [Abort(key) for key, request in self.requests.items() if request.inbox is inbox])

    def fail_all(self, reason: str) -> None:
        for key in list(self.requests):
            self._fail(key, reason)

    def deliver(self, lane: Lane, outputs: list[Output]) -> None:
        for output in outputs:
            if output.key not in lane.keys:
                continue
            request = self.requests[output.key]
            if output.finish == "missing" and self._try_another(request, lane, output):
                continue
            request.inbox.put([output])
            if output.finish:
                self._forget(output.key, abort=False)
            elif output.key == lane.trial and output.position >= len(request.submit.generated) + TRIAL_TOKENS:
                self._hand_back(output.key, crashes=0)
        if not lane.trial:
            self._place()

    def _try_another(self, request: Request, lane: Lane, output: Output) -> bool:
        """A new router does not know which group holds an edit."""
        submit, tried = request.submit, (*request.tried, lane)
        lane.prefixes.forget(marks(prefix := Prefix(submit.salt, submit.prompt, submit.base)))
        others = [other for other in self.lanes if other not in tried and not other.trial]
        if found := bool(others) and output.position == len(submit.generated):
            self._forget(submit.key, abort=False)
            self.requests[submit.key] = self.unplaced[submit.key] = Request(submit, request.inbox, tried=tried)
            self._assign(submit.key, choose(others, prefix))
        return found

    def _place(self) -> None:
        suspect = next((key for key, request in self.unplaced.items() if request.submit.crashes >= SUSPECT_AFTER), None)
        if suspect and self.lanes and not any(lane.trial for lane in self.lanes):
            lane = min(self.lanes, key=lambda lane: len(lane.keys))
            for key in list(lane.keys):
                self._hand_back(key, self.requests[key].submit.crashes)
            lane.trial = suspect
            self._assign(suspect, lane)
        lanes = [lane for lane in self.lanes if not lane.trial]
        chosen: dict[str, Lane] = {}  # A request's choices stay together, where they can share its prompt.
        for key, request in list(self.unplaced.items()) if lanes else []:
            if request.submit.crashes < SUSPECT_AFTER:
                if key.request not in chosen:
                    submit = request.submit
                    chosen[key.request] = choose(lanes, Prefix(submit.salt, submit.prompt, submit.base))
                self._assign(key, chosen[key.request])

    def _assign(self, key: Key, lane: Lane) -> None:
        request = self.unplaced.pop(key)
        request.lane = lane
        lane.keys.add(key)
        lane.commands.put([request.submit])

    def _fail(self, key: Key, reason: str) -> None:
        self._forget(key).inbox.put([Output(key, 0, [], "error", reason)])

    def _hand_back(self, key: Key, crashes: int) -> None:
        self._forget(key).inbox.put([Returned(key, crashes)])

    def _forget(self, key: Key, abort: bool = True) -> Request:
        request = self.requests.pop(key)
        self.unplaced.pop(key, None)
        if lane := request.lane:
            lane.keys.remove(key)
            lane.trial = None if lane.trial == key else lane.trial
            if abort:
                lane.commands.put([Abort(key)])
        return request

    def announce(self) -> None:
        for inbox in self.inboxes:
            inbox.put()


def choose(lanes: list[Lane], prefix: Prefix) -> Lane:
    """The group with the longest prefix, unless it is overloaded. No other could compute an edited one."""
    wanted, least = marks(prefix), min(len(lane.keys) for lane in lanes)
    fit = [lane for lane in lanes if prefix.base or len(lane.keys) < 1.5 * least + OVERLOAD]
    lane = max(fit, key=lambda lane: (lane.prefixes.depth(wanted), -len(lane.keys)))
    lane.prefixes.note(wanted)
    return lane
