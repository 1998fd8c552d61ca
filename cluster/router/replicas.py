"""What the router knows of each ready group and each request, and which group suits a request."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.router.affinity import Prefixes, marks
from latentserve.workers.protocol.messages import BACKGROUND, URGENT, Abort, Key, Output, Prefix, Submit
from latentserve.workers.protocol.outbox import Outbox
from latentserve.workers.protocol.tasks import Mailbox

OVERLOAD = 4  # With this many more sequences than the least loaded, and half as many again, a group is passed over.
Inbox = Mailbox[Output]  # One ingress's.


@dataclass(eq=False, slots=True)
class Replica:
    """A group that is ready."""

    longest: int  # Tokens in one sequence.
    slots: int  # Sequences that it runs at once.
    prefixes: Prefixes = field(default_factory=Prefixes)
    leader: Any = None  # Its rank 0.
    name: str = ""
    commands: Outbox[Submit | Abort] = field(default_factory=Outbox)
    requests: dict[Key, "Request"] = field(default_factory=dict)  # By the keys that it knows them by.
    background: dict[Key, "Request"] = field(default_factory=dict)  # Those that are a batch's rows.
    waiting: int = 0  # Of them all, how many it last reported as not running.

    @property
    def load(self) -> int:
        return len(self.requests)

    @property
    def has_room(self) -> bool:
        return self.load < self.slots


class Request:
    """One choice of one request. Its tokens are kept here too, so that it can move without its ingress's help."""

    def __init__(self, submit: Submit, inbox: Inbox, number: int) -> None:
        self.submit = submit
        self.inbox = inbox
        self.priority = submit.priority
        self.tenant = submit.tenant
        self.arrival = (submit.arrived, number)
        self.generated = list(submit.generated)
        self.weights = submit.weights
        self.group = submit.group  # The name of the last that gave it tokens.
        self.replica: Replica | None = None
        self.attempt = submit.key  # What its replica knows it by.
        self.lacking: set[Replica] = set()  # Those that do not hold its edited cache.
        self.crashes = 0  # That it was present at since it was last cleared.
        self.cleared_at = 0  # How many generated tokens will clear it.
        self.strikes = 0  # For those at which no other request was under suspicion.

    @property
    def name(self) -> str:
        """It is the same for the choices of one prompt."""
        return self.submit.key.request

    @property
    def is_background(self) -> bool:
        return self.priority == BACKGROUND

    @property
    def length(self) -> int:
        return len(self.submit.prompt) + len(self.generated)

    def resumed(self, first: bool) -> Submit:
        """With `first`, it goes to the head of its group's queue."""
        return dataclasses.replace(
            self.submit,
            key=self.attempt,
            generated=self.generated.copy(),
            priority=URGENT if first else self.priority,
            weights=self.weights,
        )

    def pass_on(self, output: Output, group: str) -> None:
        self.generated += output.tokens
        if len(self.generated) >= self.cleared_at:
            self.crashes = 0
            self.strikes = 0
        if output.opening:
            self.weights = output.opening.weights
        news = "" if group == self.group else group
        self.group = group
        self.inbox.put([output._replace(key=self.submit.key, group=news)])


def choose(replicas: list[Replica], prefix: Prefix) -> Replica:
    """The group with the longest prefix, unless it is overloaded. No other could compute an edited one."""
    wanted = marks(prefix)
    if not prefix.scope.edited:
        least = min(replica.load for replica in replicas)
        replicas = [replica for replica in replicas if replica.load < 1.5 * least + OVERLOAD]
    best = max(replicas, key=lambda replica: (replica.prefixes.depth(wanted), -replica.load))
    best.prefixes.note(wanted)
    return best


def movable(replica: Replica, longest_running: int) -> list[Request]:
    """Those that another group could take at little cost: all that wait, and any others up to that length."""
    last_first = sorted(replica.requests.values(), key=lambda request: (request.priority, request.arrival))[::-1]
    waiting = last_first[: replica.waiting]  # A guess, which is wrong only where tenants have taken turns.
    short = [request for request in last_first[replica.waiting :] if request.length <= longest_running]
    return [request for request in waiting + short if not request.crashes and not request.submit.scope.edited]
