"""The real fleet and rollout, over groups that only pretend to load, on a cluster with room for a few."""

import asyncio
import pickle
import types

import pytest

from latentserve.cluster.router import fleet as fleet_module
from latentserve.cluster.router.fleet import Fleet
from latentserve.cluster.router.metrics import GroupMetrics
from latentserve.cluster.router.replicas import Replica
from latentserve.cluster.router.rollout import Rollout
from latentserve.cluster.serve.fleet_record import Change
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox

LOAD_TICKS = 5


def model(weights, groups=1, name="chat", **more):
    return Settings(model=weights, served_model_name=name, groups=groups, **more)


class Group:
    def __init__(self, cluster, placement, pool):
        self.cluster, self.placement, self.pool = cluster, placement, pool
        self.replica = Replica(100, 4, name=placement.name)
        self.has_served = self.is_ready = self.is_held = False
        self.error = None
        placement.remove = lambda: cluster.seats.pop(placement.name, None)

    def tick(self):
        name, seats = self.placement.name, self.cluster.seats
        self.placement.has_no_room = name not in seats and len(seats) >= self.cluster.room
        if self.placement.has_no_room or self.is_ready:
            return
        weights, ticks = seats.get(name, (self.pool.settings.model, 0))
        assert weights == self.pool.settings.model
        seats[name] = weights, ticks + 1
        if ticks < LOAD_TICKS:
            return
        if weights == "bad" or (weights == "bad later" and self.pool.dispatcher.replicas):
            self.error = "It does not fit."
        else:
            self.has_served = self.is_ready = True
            self.pool.dispatcher.add(self.replica)

    async def let_go(self):
        if self.is_ready:
            self.pool.dispatcher.remove(self.replica, crashed=False)


class Cluster:
    """It is its own directory."""

    def __init__(self, room):
        self.room, self.seats, self.now, self.record = room, {}, 0, None
        self.inbox = Mailbox()
        self.history = []  # For each tick, the ready groups' weights by name, in pools that take requests.

    def fleet(self):
        return self.record and pickle.loads(self.record)

    def set_fleet(self, record):
        self.record = pickle.dumps(record)

    async def start_router(self, *models, deployment="first"):
        self.pools = Fleet("app", deployment, self, lambda placement, pool: Group(self, placement, pool))
        self.rollout = Rollout(self.pools, lambda: self.now)
        await self.pools.start(Settings(models=models))
        self.let_groups_work()

    def let_groups_work(self):
        for group in self.pools.groups:
            group.tick()
        for pool in self.pools.pools:
            pool.dispatcher.inboxes = set() if pool.state == "closed" else {self.inbox}

    async def tick(self, count=1):
        for _ in range(count):
            self.now += 1
            await self.rollout.step()
            self.let_groups_work()
            self.history.append(self.serving())

    def serving(self):
        pools = [pool for pool in self.pools.pools if pool.state != "closed"]
        return sorted((pool.settings.name, pool.settings.model) for pool in pools for _ in pool.dispatcher.replicas)

    async def begin(self, *models):
        await self.rollout.begin(Change("first", str(self.now), models))
        self.history = []

    async def finish(self):
        await self.tick(150)
        assert not self.pools.change.fallback and {pool.state for pool in self.pools.pools} == {"serving"}
        assert len(self.seats) == len(self.pools.groups)

    def fewest(self, name="chat"):
        return min(sum(each == name for each, _ in serving) for serving in self.history)


@pytest.fixture
def run(monkeypatch):
    """Runs a scenario on a cluster that serves those models."""
    monkeypatch.setattr(fleet_module, "groups_per_node", lambda settings, count: 1)
    monkeypatch.setattr(fleet_module, "HEARTBEAT", 0)
    monkeypatch.setattr(fleet_module.asyncio, "to_thread", lambda call, *values: asyncio.sleep(0, call(*values)))

    def run(scenario, room, *models):
        async def whole():
            await cluster.start_router(*models)
            await cluster.tick(LOAD_TICKS)
            await scenario(cluster)
            await cluster.finish()

        def placement(app, number, settings, crowd):
            return types.SimpleNamespace(
                name=number, settings=settings, has_no_room=False, remove=lambda: cluster.seats.pop(number)
            )

        cluster = Cluster(room)
        monkeypatch.setattr(fleet_module, "Placement", placement)
        asyncio.run(whole())
        return cluster

    return run


@pytest.mark.parametrize(("groups", "room", "fewest"), [(1, 2, 1), (2, 2, 1), (4, 4, 3), (4, 8, 4), (1, 1, 0)])
def test_groups_are_replaced_one_at_a_time(run, groups, room, fewest):
    cluster = run(lambda cluster: cluster.begin(model("new", groups)), room, model("old", groups))
    assert cluster.serving() == [("chat", "new")] * groups and cluster.pools.change.error is None
    assert cluster.fewest() == fewest and max(map(len, cluster.history)) <= groups + 1


@pytest.mark.parametrize("weights", ["bad", "bad later"])
@pytest.mark.parametrize("room", [3, 4])
def test_when_a_new_group_fails_the_old_ones_are_back_and_never_were_all_gone(run, weights, room):
    cluster = run(lambda cluster: cluster.begin(model(weights, 3)), room, model("old", 3))
    assert cluster.serving() == [("chat", "old")] * 3 and cluster.fewest() >= 2
    assert cluster.fleet().change.error == "It does not fit."


def test_an_only_group_that_made_room_for_a_bad_one_is_started_again(run):
    assert run(lambda cluster: cluster.begin(model("bad")), 1, model("old")).serving() == [("chat", "old")]


def test_a_new_model_with_no_room_is_given_up_and_takes_no_kept_models_group(run):
    wanted = model("old"), model("new", name="other", stall_timeout=20)
    cluster = run(lambda cluster: cluster.begin(*wanted), 1, model("old"))
    assert cluster.fewest() == 1 and "no room" in cluster.pools.change.error


def test_the_last_old_group_stays_for_as_long_as_its_stream(run):
    async def scenario(cluster):
        [old] = cluster.pools.pools
        old.dispatcher.handle(cluster.inbox, [submit := Submit(Key("long", 0, 0), [1], Sampling(0, 9))])
        await cluster.begin(model("new"))
        await cluster.tick(200)
        assert (old.state, old.dispatcher.replicas[0].load, cluster.inbox.items) == ("closed", 1, [])
        old.dispatcher.handle(cluster.inbox, [Abort(submit.key)])

    assert run(scenario, 2, model("old")).serving() == [("chat", "new")]


def test_resumed_sequences_are_counted_once_under_their_model_even_if_it_is_dropped(run):
    async def scenario(cluster):
        for pool, count in zip(cluster.pools.pools, (1, 2), strict=True):
            submits = [Submit(Key("a", choice, 0), [1], Sampling(0, 9)) for choice in range(count)]
            pool.dispatcher.handle(cluster.inbox, submits)
            [replica] = pool.dispatcher.replicas
            pool.dispatcher.remove(replica, crashed=False)
            pool.dispatcher.add(replica)
        await cluster.pools.drop(cluster.pools.pools[1], "It is gone.")

    cluster = run(scenario, 2, model("a"), model("b", name="other"))
    metrics = GroupMetrics()
    for _ in range(2):
        metrics.publish([], [], cluster.pools.take_resumed())
    name = "ray_latentserve_resumed_requests_total"
    assert [metrics.registry.get_sample_value(name, {"model": each}) for each in ("chat", "other")] == [1, 2]


def test_a_model_that_is_unchanged_or_only_renamed_keeps_its_groups(run):
    async def scenario(cluster):
        kept.extend(cluster.pools.pools[1].groups.values())
        await cluster.begin(model("new", 2), model("same", name="renamed"))

    kept = []
    cluster = run(scenario, 3, model("old", 2), model("same", name="other"))
    assert list(cluster.pools.pools[1].groups.values()) == kept
    assert (cluster.fewest(), cluster.fewest("renamed")) == (1, 1)


def test_with_no_room_a_model_with_two_groups_gives_one_up_before_a_model_with_one(run):
    def models(version):
        return model(f"a{version}"), model(f"b{version}", 2, "other")

    cluster = run(lambda cluster: cluster.begin(*models(2)), 3, *models(1))
    assert (cluster.fewest(), cluster.fewest("other")) == (1, 1)


@pytest.mark.parametrize("ticks", range(0, 40, 3))
def test_a_new_router_or_a_newer_change_goes_on_from_any_point(run, ticks):
    async def lose_router(cluster):
        await cluster.begin(model("new", 2))
        await cluster.tick(ticks)
        await cluster.start_router(model("old", 2))

    async def think_again(cluster):
        await cluster.begin(model("new", 2))
        await cluster.tick(ticks)
        await cluster.rollout.begin(Change("first", "later", (model("newer", 2),)))

    for scenario, weights in [(lose_router, "new"), (think_again, "newer")]:
        cluster = run(scenario, 2, model("old", 2))
        assert cluster.serving() == [("chat", weights)] * 2 and cluster.fewest() == 1


def test_a_new_deployment_keeps_the_groups_that_it_can_use_and_removes_the_rest(run):
    async def scenario(cluster):
        await cluster.start_router(model("b"), model("c", name="other"), deployment="second")
        assert cluster.serving() == [("chat", "b")]

    cluster = run(scenario, 2, model("a"), model("b", name="other"))
    assert cluster.serving() == [("chat", "b"), ("other", "c")]


def splits(cluster):
    """Each group's role and stages."""
    [pool] = cluster.pools.pools
    groups = pool.groups.items()
    return sorted((number in pool.prefill_groups, each.placement.settings.pipeline_parallel) for number, each in groups)


@pytest.mark.parametrize(("weights", "room"), [("new", 3), ("new", 6), ("bad", 3), ("bad", 4)])
def test_prefill_groups_are_rolled_out_and_back_with_the_others(run, weights, room):
    wanted = model(weights, 2, prefill_groups=1, prefill_pipeline_parallel=2)
    cluster = run(lambda cluster: cluster.begin(wanted), room, model("old", 2, prefill_groups=1))
    assert cluster.serving() == [("chat", "new" if weights == "new" else "old")] * 2 and cluster.fewest() >= 1
    assert splits(cluster) == [(False, 1), (False, 1), (True, 2 if weights == "new" else 1)]


def test_a_new_count_of_prefill_groups_restarts_no_group_and_a_new_router_keeps_their_roles(run):
    async def scenario(cluster):
        [decode] = cluster.pools.groups
        await cluster.begin(model("old", prefill_groups=2))
        await cluster.finish()
        assert decode in cluster.pools.groups
        await cluster.pools.resize(cluster.pools.pools[0], 2)
        await cluster.start_router(model("old"))
        assert (cluster.pools.pools[0].decode_groups, cluster.pools.pools[0].prefill_groups) == ([0, 3], {1, 2})

    assert run(scenario, 4, model("old")).serving() == [("chat", "old")] * 2


def test_prefill_groups_scale_to_zero_and_back_with_their_model(run):
    async def scenario(cluster):
        for size, prefill in [(3, 1), (1, 1), (0, 0), (1, 1)]:
            await cluster.pools.resize(cluster.pools.pools[0], size)
            assert splits(cluster) == [(False, 1)] * size + [(True, 1)] * prefill

    run(scenario, 4, model("old", min_groups=0, max_groups=3, prefill_groups=1))
