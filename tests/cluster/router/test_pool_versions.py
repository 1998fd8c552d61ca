"""The real router, supervisors and ingress catalogue, over ranks that only note which files were on their disk."""

import asyncio
import contextlib
import functools
import json
import shutil
import types

import pytest
from ray.exceptions import RayActorError

from latentserve.cluster.ingress.catalogue import Catalogue
from latentserve.cluster.router import fleet, rollout, server, supervisor
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import Change
from latentserve.cluster.settings import Settings
from latentserve.workers.actor import signature
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.messages import OTHER_MODEL, EngineFacts, Key, RankStatus, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox
from latentserve.workers.protocol.text_files import TextFiles

TICK = 0.01
SUBMIT = Submit(Key("stream", 0, 0), [1], Sampling(0, 9))


class Store(dict):
    put = dict.__setitem__
    delete = dict.pop

    def add(self, key, value):
        return self.setdefault(key, value) is value

    def keys(self, start):
        return [key for key in list(self) if key.startswith(start)]


class Rank:
    """As Ray's handle to one."""

    def __init__(self, world, number, options):
        self.read_disk = lambda: (world.weights_on.get(number, world.weights), world.text_files)
        self.weights, self.text = self.read_disk()
        self.is_dead = False
        facts = EngineFacts("cpu", "float32", 160, 100, self.weights, text=self.text.digest, sequences=256)
        status = RankStatus(0, 1, "node", 0, "ready", facts=facts, error="It is damaged." * (self.weights == "bad"))
        answers = {
            "claim": lambda: signature(options),
            "watch": lambda: status,
            "listen": lambda: None,
            "text_files": lambda: self.text,
            "is_outdated": lambda: self.read_disk() != (self.weights, self.text),
        }
        for name, answer in answers.items():
            setattr(self, name, types.SimpleNamespace(remote=functools.partial(self._answer, answer)))

    async def _answer(self, answer, *arguments):
        await asyncio.sleep(TICK)
        if self.is_dead:
            raise RayActorError
        return answer()


class Placement:
    has_no_room = False
    rank_names = ("rank0",)

    def __init__(self, world, app, number, settings, crowd):
        self.world, self.number, self.name, self.settings = world, number, f"group{number}", settings

    def find(self):
        return [self.world.ranks[self.number]] if self.number in self.world.ranks else []

    async def create(self, restarts):
        self.world.ranks[self.number] = Rank(self.world, self.number, self.settings.options)
        return self.find()

    async def keep_spares(self):
        pass

    def release_spares(self):
        pass

    def remove(self):
        self.world.ranks.pop(self.number, None)


class EngineClient(supervisor.EngineClient):
    async def run(self):
        self.dispatcher.add(self.replica)
        try:
            assert len({replica.leader.weights for replica in self.dispatcher.replicas}) == 1
            await asyncio.Event().wait()
        finally:
            self.dispatcher.remove(self.replica, crashed=False)


class World:
    def __init__(self, folder, **settings):
        self.folder = folder
        self.settings = Settings(model=str(folder), tensor_parallel=1, device="cpu", **settings)
        self.text_files = self.read_text_files()
        self.weights, self.weights_on = "old", {}  # On every node's disk, and on those of some groups.
        self.directory = Directory(Store(), self.settings)
        self.ranks = {}
        self.router = None

    def read_text_files(self):
        return TextFiles.read(prepare(self.settings.options, weights=False))

    def rename_a_token(self):
        config = self.folder / "tokenizer_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "e"}))
        self.text_files = self.read_text_files()

    async def start_router(self, deployment="first"):
        if self.router:
            self.router.listener.close()
            await self.router.let_go()
        self.router = server.RouterServer(self.settings, "app", deployment, self.directory, self._leads)
        await self.directory.take_over(await self.directory.leader(), await self.router.listener.open("127.0.0.1"))
        await self.router.start()
        await self.start_ingress()

    async def start_ingress(self):
        for connection in self.ingress.connections.values() if hasattr(self, "ingress") else []:
            connection.cancel()
        self.ingress = Catalogue(self.settings, self.router.fleet.deployment, self.directory)
        await self.ingress.refresh()

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await self.router.look_after_groups()
                await self.ingress.refresh()
                await asyncio.sleep(TICK)

    async def serve_again(self):
        change = Change("first", str(len(self.router.fleet.change.id) * 10), (self.settings,))
        self.directory.set_change(change)
        await self.until(lambda: self.router.fleet.change.id == change.id and not self.router.fleet.change.fallback)

    def groups(self):
        """The state and the weights of each."""
        groups = self.router.fleet.groups
        return [(group.describe()["state"], group.ranks and group.ranks[0].weights) for group in groups]

    async def reach(self, *groups):
        await self.until(lambda: self.groups() == list(groups))

    @property
    def generator(self):
        return self.ingress.models.generators[0]

    async def begin_stream(self):
        await self.until(lambda: self.generator.router.can_generate)
        self.generator.router.submit(SUBMIT, sink := Mailbox())
        await self.until(lambda: self.router.fleet.pools[0].dispatcher.requests or sink.items)
        return sink

    async def _leads(self):
        return True


@pytest.fixture
def world(monkeypatch, checkpoint, tmp_path):
    """Use it as `async with world(**settings)`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fleet, "groups_per_node", lambda settings, count: 1)
    monkeypatch.setattr(fleet, "check_room", lambda wanted: None)
    monkeypatch.setattr(supervisor, "EngineClient", EngineClient)
    for module, name in [
        (fleet, "HEARTBEAT"), (supervisor, "HEARTBEAT"), (supervisor, "FILE_CHECK_SECONDS"),
        (supervisor, "MAX_BACK_OFF"), (rollout, "QUIET_SECONDS"), (server, "ADOPTION_SECONDS"),
    ]:  # fmt: skip
        monkeypatch.setattr(module, name, TICK)

    @contextlib.asynccontextmanager
    async def start(**settings):
        made = World(shutil.copytree(checkpoint("v3"), tmp_path / "model"), **settings)
        monkeypatch.setattr(fleet, "Placement", functools.partial(Placement, made))
        await made.start_router()
        ready = [("ready", "old")] * made.settings.first_groups
        # A pool that may scale to zero can do so before its group is seen to be ready.
        await made.until(lambda: made.groups() == ready or (settings.get("min_groups") == 0 and not made.groups()))
        yield made
        await made.router.let_go()

    return start


def scenario(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@scenario
async def test_serving_again_is_a_rollout_only_if_the_files_have_changed(world):
    async with world(groups=2) as world:
        before = dict(world.ranks)
        await world.serve_again()
        assert world.ranks == before
        world.weights = "new"
        await world.serve_again()
        assert world.groups() == [("ready", "new")] * 2 and not world.router.fleet.change.error
        before = dict(world.ranks)
        await world.serve_again()
        await world.start_router("second")
        await world.reach(("ready", "new"), ("ready", "new"))
        assert world.ranks == before


@scenario
async def test_a_group_with_other_weights_gets_no_request_even_from_the_next_router(world):
    async with world() as world:
        sink = await world.begin_stream()
        world.weights = "new"
        await world.router.resize(2, None)
        await world.reach(("ready", "old"), ("held", "new"))
        assert "run `latentserve serve` again" in world.router.fleet.describe_groups()[1]["error"]
        assert (world.router.fleet.pools[0].dispatcher.replicas[0].load, sink.items) == (1, [])
        await world.start_router()
        await world.reach(("ready", "old"), ("held", "new"))
        world.weights = "old"
        await world.reach(("ready", "old"), ("ready", "old"))


@scenario
async def test_new_files_are_taken_up_only_once_no_group_can_have_the_old(world, caplog):
    async with world(groups=2) as world:
        world.weights_on[1] = "new"
        world.ranks[1].is_dead = True
        await world.reach(("ready", "old"), ("held", "new"))
        (dead := world.ranks[0]).is_dead = True
        await world.until(lambda: world.ranks.get(0, dead) is not dead)
        await world.reach(("ready", "old"), ("held", "new"))
        world.weights = "new"
        world.ranks[0].is_dead = True
        await world.reach(("ready", "new"), ("ready", "new"))
        assert "no group has the old ones" in caplog.text


@scenario
async def test_a_rollout_to_damaged_or_unequal_files_is_undone_and_ends(world):
    async with world(groups=2) as world:
        world.weights = "bad"
        await world.serve_again()
        assert world.groups() == [("ready", "old")] * 2 and world.router.fleet.change.error == "It is damaged."
        world.weights, world.weights_on[2] = "newer", "new"
        await world.serve_again()
        assert "other files" in world.router.fleet.change.error
        await world.reach(("ready", "old"), ("held", "newer"))


@scenario
async def test_a_new_deployment_adopts_no_ranks_whose_files_have_changed(world):
    async with world() as world:
        world.weights = "new"
        await world.start_router("second")
        await world.reach(("ready", "new"))


@scenario
async def test_an_ingress_that_restarts_uses_the_tokenizer_of_the_groups_whatever_is_on_disk(world):
    async with world() as world:
        world.rename_a_token()
        await world.start_ingress()
        assert world.generator.tokenizer.wrapped.pad_token != "e"
        assert not (await world.begin_stream()).items
        world.generator.router.abort(SUBMIT.key)
        await world.serve_again()
        assert world.generator.tokenizer.wrapped.pad_token == "e"


@scenario
async def test_tokens_from_an_old_tokenizer_never_reach_a_group_with_a_new_one(world):
    async with world() as world:
        sink = await world.begin_stream()
        world.rename_a_token()
        world.ranks[0].is_dead = True
        await world.until(lambda: sink.items and world.generator.tokenizer.wrapped.pad_token == "e")
        assert [output.error for output in sink.items] == [OTHER_MODEL]
        assert not (await world.begin_stream()).items


@scenario
async def test_a_model_with_no_groups_gets_its_new_tokenizer_when_it_is_served_again(world):
    async with world(groups=1, min_groups=0, max_groups=1, scale_down_delay=TICK) as world:
        await world.reach()
        world.weights = "new"
        world.rename_a_token()
        await world.serve_again()
        sink = await world.begin_stream()
        await world.reach(("ready", "new"))
        assert world.generator.tokenizer.wrapped.pad_token == "e" and not sink.items
