"""The router's side of --training-api, over groups whose weights are a few numbers."""

import asyncio
import contextlib
import itertools
import random
from types import SimpleNamespace

import msgspec
import pytest

from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.replicas import Replica
from latentserve.cluster.router.training import NO_WEIGHTS, Training
from latentserve.cluster.serve.fleet_record import PoolRecord
from latentserve.cluster.serve.training_record import TrainingRecord
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.messages import BACKGROUND, Key, Load, Output, Refusal, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox

NAMES = ["a", "b", "c"]


class Ranks:
    def __init__(self, cluster):
        self.cluster = cluster
        self.incarnation = str(next(cluster.numbers))
        self.weights = dict(cluster.folders[None])
        self.staged = {}
        self.is_asleep = False
        self.has_joined = False
        self.fault = None  # How the next write ends.
        self.train = SimpleNamespace(remote=self.call)

    async def call(self, router, method, *arguments):
        await asyncio.sleep(0)
        if method == "begin":
            self.staged = {}
        elif method == "receive":
            self.staged |= dict.fromkeys(arguments[0], self.cluster.value)
        elif method in ("join", "leave"):
            self.has_joined = method == "join"
        elif method == "sleep" and self.cluster.refuses_sleep:
            return Refusal("It cannot sleep.", "invalid")
        elif method in ("sleep", "wake"):
            self.is_asleep = method == "sleep"
        elif method in ("finish", "load"):
            new = self.staged if method == "finish" else self.cluster.folders[arguments[0]]
            fault, self.fault = self.fault, None
            if fault != "invalid":
                self.weights |= dict(itertools.islice(new.items(), 1 if fault else None))
            await asyncio.sleep(0)
            return Refusal("It broke.", fault) if fault else ("samples that miss every change", list(new.values()))


class Cluster:
    """Two decode groups and a prefill group. It notes the weights of each version as the router commits it."""

    def __init__(self, **settings):
        self.settings = Settings(training_api=True, **settings)
        self.numbers = itertools.count(1)
        self.refuses_sleep = False
        self.folders = {None: dict.fromkeys(NAMES, 0)}
        self.versions = {"default": self.folders[None]}
        self.ranks = {name: Ranks(self) for name in ("first", "second", "prefill")}
        self.saved = msgspec.json.encode(TrainingRecord())
        self.inbox = Mailbox()
        self.start_router()

    def start_router(self):
        record = msgspec.json.decode(self.saved, type=TrainingRecord)
        self.pool = Pool(PoolRecord("key", self.settings, True, training=record))
        self.dispatcher = self.pool.dispatcher
        self.dispatcher.prefill.enlist("prefill")
        self.training = Training(self.pool, "router", self.save)
        self.call = self.training.call
        for name in self.ranks:
            self.connect(name)

    def connect(self, name):
        ranks = self.ranks[name]
        self.dispatcher.add(Replica(100, 4, leader=ranks, name=name, incarnation=ranks.incarnation))

    def rebuild(self, name):
        self.dispatcher.remove(next(each for each in self.dispatcher.connected if each.name == name), crashed=False)
        self.ranks[name] = Ranks(self)
        self.connect(name)

    async def save(self):
        await asyncio.sleep(0)
        self.saved = msgspec.json.encode(self.pool.training)

    async def begin(self, names=NAMES):
        self.value = next(self.numbers)
        self.versions[str(self.value)] = self.versions[self.pool.training.label] | dict.fromkeys(names, self.value)
        await self.call("join", {"rank_offset": 1, "world_size": 4})
        await self.call("start")
        await self.call("receive", names, [], [])

    async def stream(self, names=NAMES):
        await self.begin(names)
        await self.call("finish", str(self.value))

    async def load(self):
        label = str(next(self.numbers))
        self.versions[label] = self.folders[label] = dict.fromkeys(NAMES, int(label))
        await self.call("load", label, label)

    async def settle(self):
        for _ in range(2):
            self.training.look_after()
            await asyncio.gather(*self.training.restoring)

    @property
    def serving(self):
        return sorted(each.name for each in self.dispatcher.connected if each not in self.dispatcher.stale)

    def submit(self, name, **fields):
        self.dispatcher.handle(self.inbox, [Submit(Key(name, 0, 0), [1, 2], Sampling(0, 9), **fields)])
        return self.dispatcher.requests[Key(name, 0, 0)]

    def answer(self, request, token, finish=None):
        output = Output(request.attempt, len(request.generated), [token], finish)
        self.dispatcher.deliver(request.replica, [output], Load())


@pytest.mark.parametrize("seed", range(10))
def test_whatever_fails_only_the_whole_of_the_latest_version_is_served(seed):
    async def sleep_and_wake(cluster):
        await cluster.call("sleep", 2, "keep")
        await cluster.call("wake", [])

    async def scenario(cluster, choose):
        served = set()
        for _ in range(100):
            if choose.random() < 0.15:
                cluster.rebuild(choose.choice(list(cluster.ranks)))
            if choose.random() < 0.2:
                choose.choice(list(cluster.ranks.values())).fault = choose.choice(["failed", "invalid"])
            some = choose.sample(NAMES, choose.randint(1, 3))
            actions = [cluster.stream, cluster.load, cluster.settle, lambda some=some: cluster.stream(some)]
            actions += [cluster.begin, lambda: sleep_and_wake(cluster), lambda: cluster.call("wake", [])]
            task = asyncio.create_task(choose.choice(actions)())
            while not task.done():
                await asyncio.sleep(0)
                if choose.random() < 0.01:  # The router dies.
                    for each in (task, *cluster.training.restoring):
                        each.cancel()
                    cluster.start_router()
                for name in () if cluster.dispatcher.is_paused else cluster.serving:
                    assert cluster.ranks[name].weights == cluster.versions[cluster.dispatcher.version]
                    assert not cluster.ranks[name].is_asleep
                    served.add(cluster.dispatcher.version)
            with contextlib.suppress(Refusal, asyncio.CancelledError):
                task.result()
        assert len(served) > 10

    asyncio.run(scenario(Cluster(), random.Random(seed)))


def test_a_rebuilt_group_loads_the_latest_folder_but_waits_for_a_trainer_to_send_all_its_tensors_again():
    async def scenario(cluster):
        await cluster.load()
        cluster.rebuild("first")
        assert cluster.serving == ["prefill", "second"]
        await cluster.settle()
        assert cluster.serving == ["first", "prefill", "second"]

        await cluster.stream(["a", "b"])
        for name in cluster.ranks:
            cluster.rebuild(name)
        with pytest.raises(Refusal, match="init_weight_transfer_engine"):
            await cluster.call("start")
        cluster.submit("refused")
        await cluster.settle()
        assert [output.error for output in cluster.inbox.items] == [NO_WEIGHTS]
        assert cluster.pool.delivery(cluster.inbox, [], False).longest  # A trainer waits for /health.
        with pytest.raises(Refusal, match="must hold all"):
            await cluster.stream(["a"])
        await cluster.stream(["a", "b"])
        assert cluster.serving == ["first", "prefill", "second"]

    asyncio.run(scenario(Cluster()))


def test_an_update_that_fails_in_one_group_is_undone_in_all_and_an_abandoned_one_is_dropped():
    async def scenario(cluster):
        cluster.ranks["second"].fault = "failed"
        with pytest.raises(Refusal, match="It broke"):
            await cluster.stream()
        assert cluster.serving == []
        await cluster.settle()
        await cluster.begin()
        await cluster.settle()
        with pytest.raises(Refusal, match="silent"):
            await cluster.call("finish", None)
        assert cluster.submit("served").replica and len(cluster.serving) == 3
        assert all(ranks.weights == cluster.folders[None] for ranks in cluster.ranks.values())

    asyncio.run(scenario(Cluster(step_timeout=1e-9)))


def test_a_group_that_was_out_of_reach_at_the_waking_is_woken_before_it_serves():
    async def scenario(cluster):
        await cluster.call("sleep", 1, "abort")
        cluster.dispatcher.remove(cluster.dispatcher.replicas[0], crashed=False)
        await cluster.call("wake", [])
        cluster.connect("first")
        assert "first" not in cluster.serving
        await cluster.settle()
        assert "first" in cluster.serving and not cluster.ranks["first"].is_asleep

    asyncio.run(scenario(Cluster()))


@pytest.mark.parametrize("mtime", [1000, -1000])
def test_a_rebuilt_group_does_not_serve_a_folder_that_was_replaced_even_if_its_samples_are_the_same(mtime):
    async def scenario(cluster):
        await cluster.load()
        cluster.folders[cluster.pool.training.folder] = dict.fromkeys(NAMES, mtime)
        cluster.rebuild("first")
        await cluster.settle()
        assert cluster.serving == ["prefill", "second"]

    asyncio.run(scenario(Cluster()))


def test_a_refused_sleep_leaves_the_server_awake_and_waking_the_scheduler_wakes_no_weights():
    async def scenario(cluster):
        cluster.refuses_sleep = True
        with pytest.raises(Refusal, match="cannot sleep"):
            await cluster.call("sleep", 2, "keep")
        assert cluster.submit("served").replica
        cluster.refuses_sleep = False
        await cluster.call("sleep", 2, "keep")
        assert not await cluster.call("wake", ["scheduling"])
        assert all(ranks.is_asleep for ranks in cluster.ranks.values())

    asyncio.run(scenario(Cluster()))


def test_the_ranks_hang_up_on_a_trainer_that_sends_to_a_dropped_update():
    async def scenario(cluster):
        await cluster.begin()
        await cluster.settle()
        with pytest.raises(Refusal, match="silent"):
            await cluster.call("receive", NAMES, [], [])
        assert not any(ranks.has_joined for ranks in cluster.ranks.values())

    asyncio.run(scenario(Cluster(step_timeout=1e-9)))


def test_a_kept_request_goes_on_under_the_new_version_and_can_reach_no_older_page():
    async def scenario(cluster):
        request = cluster.submit("kept")
        cluster.answer(request, 7)
        before = request.resumed(first=False)
        await cluster.call("pause", "keep", False)
        await cluster.stream()
        assert not request.replica and not cluster.submit("new").replica
        assert cluster.pool.delivery(cluster.inbox, [], False).longest  # The ingress does not give up on them.
        await cluster.call("resume")
        after = request.replica.commands.items[-1]
        assert after.generated == [7] and after.scope != before.scope
        cluster.answer(request, 8)
        assert [output.version for output in cluster.inbox.items] == ["default", str(cluster.value)]

    asyncio.run(scenario(Cluster()))


def test_a_pause_waits_or_aborts_and_outlives_the_router_but_spares_batch_rows():
    async def scenario(cluster):
        request = cluster.submit("awaited")
        pausing = asyncio.create_task(cluster.call("pause", "wait", True))
        await asyncio.sleep(0.05)
        assert not pausing.done()
        cluster.answer(request, 7, "stop")
        await pausing
        await cluster.call("resume")

        row = cluster.submit("row", priority=BACKGROUND)
        cluster.submit("named", request_id="id")
        cluster.submit("other")
        assert await cluster.call("abort", ["id"]) == 1
        await cluster.call("pause", "abort", True)
        endings = [(output.key.request, output.finish) for output in cluster.inbox.items]
        assert endings == [("awaited", "stop"), ("named", "abort"), ("other", "abort")]
        assert list(cluster.dispatcher.requests.values()) == [row] and not row.replica
        cluster.start_router()
        assert not cluster.submit("waits").replica

    asyncio.run(scenario(Cluster()))
