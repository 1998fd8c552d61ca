"""The scaler, second by second, before groups that take a minute to start."""

import itertools
import random

from latentserve.cluster.router.scaling import Demand, Scaler
from latentserve.cluster.settings import Settings

SLOTS = 10
START_SECONDS = 60


def sizes(loads, fewest=0, caches=0.0):
    """The number of groups in each second, for that many sequences."""
    settings = Settings(min_groups=fewest, max_groups=6, max_num_seqs=SLOTS)
    scaler, births, found = Scaler(), [-START_SECONDS] * fewest, []
    for now, load in enumerate(loads):
        ready = sum(now >= birth + START_SECONDS for birth in births)
        demand = Demand(load, max(0, load - SLOTS * ready), caches, ready < len(births), SLOTS)
        size = scaler.size(settings, len(births), demand, now)
        births = (births + [now] * size)[:size]
        found.append(size)
    return found


def changes(found):
    return [size for size, _ in itertools.groupby(found)]


def test_it_wakes_at_once_grows_to_the_queue_in_one_step_and_leaves_after_the_delay():
    found = sizes([0] * 5 + [1] * 100 + [35] * 200 + [0] * 400)
    assert changes(found) == [0, 1, 4, 0]
    assert (found[5], found[108], found[604], found[605]) == (1, 4, 4, 0)


def test_it_keeps_within_its_range():
    assert changes(sizes([1000] * 200 + [0] * 400, fewest=2)) == [2, 6, 2]


def test_a_short_burst_adds_nothing():
    assert changes(sizes(([3] * 20 + [50] * 2) * 30, fewest=1)) == [1]


def test_a_burst_wakes_one_group_and_only_a_queue_that_outlasts_its_start_adds_more():
    assert changes(sizes([50] * (START_SECONDS + 2) + [3] * 100)) == [1]
    assert changes(sizes([50] * 200)) == [1, 5]


def test_a_load_that_wavers_around_what_the_groups_hold_does_not_make_them_flap():
    rng = random.Random(0)
    for middle in range(4, 50, 3):
        loads = [load for _ in range(400) for load in [max(0, middle + rng.randint(-4, 4))] * 10]
        found = changes(sizes(loads))
        assert found == sorted(found), middle


def test_few_sequences_that_fill_the_caches_keep_their_groups():
    loads = [30] * 100 + [2] * 700
    assert (sizes(loads)[-1], sizes(loads, caches=2.0)[-1]) == (1, 3)
