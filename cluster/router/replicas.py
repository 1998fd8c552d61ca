"""What the router knows of each ready group and each request."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.router.affinity import Marks, Prefixes
from latentserve.workers.protocol.messages import BACKGROUND, URGENT, Abort, Key, Load, Output, Prefix, Scope, Submit
from latentserve.workers.protocol.tasks import Mailbox

OVERLOAD = 4  # A group is skipped if it has 1.5 times the lower quartile's load, plus this many sequences.
Inbox = Mailbox[Output]  # The outputs for one ingress.


class Backlog:
    """The tokens that a group has yet to prefill, as far as the router can tell."""

    def __init__(self) -> None:
        self.prompts: dict[Key, float] = {}  # The tokens to compute for each attempt that has yet to yield one.
        self.total = 0.0
        self.done = 0.0  # The part of the total that the group has reported as computed.

    @property
    def tokens(self) -> float:
        return self.total - self.done

    def add(self, key: Key, tokens: float) -> None:
        self.prompts[key] = tokens
        self.total += tokens

    def advance(self, tokens: int) -> None:
        self.done = min(self.total, self.done + tokens)

    def end(self, key: Key) -> bool:
        """Takes the attempt out, and returns whether it was in."""
        if key not in self.prompts:
            return False
        tokens = self.prompts.pop(key)
        self.total = self.total - tokens if self.prompts else 0.0
        self.done = min(self.total, max(0.0, self.done - tokens))
        return True


@dataclass(eq=False, slots=True)
class Replica:
    """A group that is ready."""

    longest: int  # The most tokens in one sequence.
    slots: int  # Sequences that it runs at once.
    prefixes: Prefixes = field(default_factory=Prefixes)
    leader: Any = None  # The actor of its rank 0.
    name: str = ""
    ranks: int = 1
    incarnation: str = ""  # Tells these ranks from any that had, or will have, the group's name.
    commands: Mailbox[Submit | Abort] = field(default_factory=Mailbox)
    requests: dict[Key, "Request"] = field(default_factory=dict)  # By the keys that the group knows them by.
    background: dict[Key, "Request"] = field(default_factory=dict)  # The requests that are batch rows.
    waiting: int = 0  # How many of its requests the group last reported as not running.
    report: Load = field(default_factory=Load)  # The latest.
    backlog: Backlog = field(default_factory=Backlog)

    @property
    def load(self) -> int:
        return len(self.requests)

    @property
    def has_room(self) -> bool:
        return self.load < self.slots


class Request:
    """One choice of one request. Its tokens are kept here too, so that it can move without its ingress's help."""

    def __init__(self, submit: Submit, marks: Marks, inbox: Inbox, number: int) -> None:
        self.submit = submit
        self.marks = marks
        self.inbox = inbox
        self.priority = submit.priority
        self.tenant = submit.tenant
        self.arrival = (submit.arrived, number)
        self.generated = list(submit.generated)
        self.weights = submit.weights
        self.group = submit.group  # The name of the last group that gave it tokens.
        self.replica: Replica | None = None
        self.attempt = submit.key  # The key that its replica knows it by.
        self.epoch = ""  # The epoch of the cache when it was placed there.
        self.recompute = False  # Whether that replica is to skip the tiers.
        self.expected = 0, 0  # The tokens that it should find in its own cache, and then in the tiers.
        self.lacking: set[Replica] = set()  # The replicas that do not hold its edited cache.
        self.crashes = 0  # The crashes that it was present at since it was last cleared.
        self.cleared_at = 0  # How many generated tokens will clear it.
        self.strikes = 0  # Earned in crashes at which no other request was under suspicion.

    @property
    def name(self) -> str:
        """The request's name, which the choices of one prompt share."""
        return self.submit.key.request

    @property
    def is_background(self) -> bool:
        return self.priority == BACKGROUND

    @property
    def length(self) -> int:
        return len(self.submit.prompt) + len(self.generated)

    def held_by(self, cache: Prefixes) -> int:
        """How many of its tokens the cache probably holds. A reply that has begun is wherever its whole prompt is."""
        depth = cache.depth(self.marks)
        if self.generated and depth == len(self.marks.hashes):
            return self.length
        return self.marks.positions[depth - 1] if depth else 0

    def resumed(self, first: bool) -> Submit:
        """Returns a `Submit` that resumes the request. With `first`, it goes to the head of its group's queue."""
        return dataclasses.replace(
            self.submit,
            key=self.attempt,
            generated=self.generated.copy(),
            priority=URGENT if first else self.priority,
            scope=in_epoch(self.submit.scope, self.epoch),
            weights=self.weights,
            recompute=self.recompute,
        )

    def pass_on(self, output: Output, group: str, version: str = "") -> None:
        self.generated += output.tokens
        if len(self.generated) >= self.cleared_at:
            self.crashes = 0
            self.strikes = 0
        if output.opening:
            self.weights = output.opening.weights
        news = "" if group == self.group else group
        self.group = group
        self.inbox.put([output._replace(key=self.submit.key, group=news, version=version)])


def in_epoch(scope: Scope, epoch: str) -> Scope:
    return scope._replace(salt=epoch + scope.salt) if epoch else scope


def not_overloaded(replicas: list[Replica]) -> list[Replica]:
    # The very lightest of many groups is often so because it is busy with a long prompt.
    light = sorted(replica.load for replica in replicas)[len(replicas) // 4]
    return [replica for replica in replicas if replica.load < 1.5 * light + OVERLOAD]


def holder(replicas: list[Replica], marks: Marks) -> Replica:
    """Returns the group with the longest cached prefix, or else the least loaded."""
    return max(replicas, key=lambda replica: (replica.prefixes.depth(marks), -replica.load))


def choose(replicas: list[Replica], prefix: Prefix) -> Replica:
    """Picks the group for a call on the cache's editor, and notes that it will have the prefix."""
    marks = Marks(prefix)
    best = holder(replicas, marks)
    best.prefixes.note(marks)
    return best


def movable(replica: Replica, longest_running: float) -> list[Request]:
    """Returns the requests that are cheap to move: all that wait, and running ones up to `longest_running` tokens."""
    last_first = sorted(replica.requests.values(), key=lambda request: (request.priority, request.arrival))[::-1]
    waiting = last_first[: replica.waiting]  # A guess, which is wrong only where tenants have taken turns.
    short = [request for request in last_first[replica.waiting :] if request.length <= longest_running]
    return [request for request in waiting + short if not request.crashes and not request.submit.scope.edited]
