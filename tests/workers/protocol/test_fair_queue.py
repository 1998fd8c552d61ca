import itertools
import random
from dataclasses import dataclass

from latentserve.workers.protocol.fair_queue import MAX_OVERTAKES, FairQueue

NUMBERS = itertools.count()


@dataclass(eq=False)
class Waiter:
    priority: int
    tenant: str
    arrival: tuple


def join(queue, priority=0, tenant="", arrived=0.0):
    queue.add(waiter := Waiter(priority, tenant, (arrived, next(NUMBERS))))
    return waiter


def test_one_tenants_requests_leave_by_priority_and_then_by_age():
    rng = random.Random(0)
    for _ in range(200):
        queue = FairQueue()
        waiters = [join(queue, rng.randint(-2, 2), arrived=rng.randint(0, 4)) for _ in range(MAX_OVERTAKES)]
        for gone in rng.sample(waiters, 3):
            queue.discard(gone)
            queue.discard(gone)
            waiters.remove(gone)
        expected = sorted(waiters, key=lambda waiter: (waiter.priority, waiter.arrival))
        assert [queue.pop() for _ in waiters] == expected and not queue


def test_a_backlog_delays_another_tenants_request_by_one():
    queue = FairQueue()
    for _ in range(500):
        join(queue, tenant="red")
    for _ in range(20):
        queue.pop()
        late = join(queue, tenant="blue", arrived=9)
        assert late in (queue.pop(), queue.pop())


def test_under_an_endless_stream_of_urgent_requests_every_other_still_starts():
    queue = FairQueue()
    patient = [join(queue, priority, tenant) for priority in (5, 1, 2**63) for tenant in "ab"]
    started = []
    for step in range((MAX_OVERTAKES + 1) * len(patient)):
        while queue.count(-step) < 2:  # Each is more urgent than any before.
            join(queue, -step, arrived=1 + step)
        started.append(queue.pop())
    assert [waiter for waiter in started if waiter in patient] == patient


def test_nothing_is_promoted_while_the_least_urgent_get_their_turns():
    queue = FairQueue()
    rows = [join(queue, 9) for _ in range(100)]
    for row in rows[:50]:
        urgent = join(queue, 0)
        assert (queue.pop(), queue.pop()) == (urgent, row)
    assert queue.count(9) == 50
