"""Which LoRA adapters the scheduler may put in a step. When more are wanted than a step can have, they take turns."""

import itertools
import threading
from collections.abc import Iterable
from weakref import WeakSet

from latentserve.workers.engine.sequence import Sequence

TURN_STEPS = 16  # An adapter keeps its slot for this many steps, because filling a slot copies its weights.
GONE = "The request's adapter has been unloaded or replaced, and a reply cannot go on with other weights."


class AdapterTurns:
    def __init__(self, slots: int = 0) -> None:
        self.slots = slots
        self.numbers: dict[str, int] = {}  # The number by which the ranks know each adapter, by its digest.
        self.users: WeakSet[Sequence] = WeakSet()
        self.lock = threading.Lock()  # Adapters come and go in other threads than the engine's.
        self.step = 0
        self.seated: dict[int, int] = {}  # The step at which each adapter's turn began, earliest first.
        self.line: list[int] = []

    def assign(self, sequence: Sequence) -> bool:
        """Give the sequence its adapter's number. Return False if the ranks do not have that adapter."""
        with self.lock:
            sequence.adapter = self.numbers.get(sequence.scope.adapter, 0)
            self.users.add(sequence)
        return bool(sequence.adapter)

    def withdraw(self, digest: str) -> int | None:
        """Stop offering an adapter, and return its number. Return None while a sequence or a step still needs it."""
        with self.lock:
            number = self.numbers.get(digest)
            if any(each.adapter == number and (each.steps_in_flight or not each.finished) for each in self.users):
                return None
            return self.numbers.pop(digest, None)

    def begin_step(self, sequences: Iterable[Sequence]) -> None:
        """Seat the adapters of the running sequences, in the order in which they have waited."""
        self.step += 1
        wanted = dict.fromkeys(sequence.adapter for sequence in sequences if sequence.adapter)
        seated = self.seated = {number: began for number, began in self.seated.items() if number in wanted}
        in_order = dict.fromkeys(itertools.chain(self.line, wanted))
        line = self.line = [number for number in in_order if number in wanted and number not in seated]
        while line:
            if len(seated) >= self.slots:
                earliest = next(iter(seated))
                if self.step - seated[earliest] < TURN_STEPS:
                    return
                del seated[earliest]
                line.append(earliest)
            seated[line.pop(0)] = self.step

    def may_run(self, sequence: Sequence) -> bool:
        """Whether the sequence may be in this step. Its adapter takes a free slot if it has none."""
        if sequence.adapter and len(self.seated) < self.slots:
            self.seated.setdefault(sequence.adapter, self.step)
        return not sequence.adapter or sequence.adapter in self.seated
