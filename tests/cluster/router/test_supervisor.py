import asyncio
import time
import types

import pytest
from ray.exceptions import RaySystemError

from latentserve.cluster.router import supervisor
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.election import outlive
from latentserve.cluster.settings import Settings
from latentserve.workers import actor
from latentserve.workers.protocol.connection import Listener
from latentserve.workers.protocol.messages import Answer, Call

SETTINGS = Settings(tensor_parallel=1, device="cpu")


class Placement:
    """It finds one rank with the given answer to a claim, and can neither create nor remove any."""

    name = "app/group0"

    def __init__(self, answer):
        self.answer = answer
        self.outcomes = asyncio.Queue()

    def find(self):
        methods = {"claim": self.claim, "watch": self.watch}
        return [types.SimpleNamespace(**{name: types.SimpleNamespace(remote=each) for name, each in methods.items()})]

    async def claim(self, router):
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    async def watch(self, router):
        self.outcomes.put_nowait("adopted")
        await asyncio.Event().wait()

    async def create(self, restarts):
        self.outcomes.put_nowait("rebuilt")
        raise RuntimeError("no room")

    def release_spares(self):
        pass

    def remove(self):
        raise RuntimeError("the head is busy")


def supervise(placement, leads):
    return supervisor.Supervisor(
        placement, SETTINGS, "router", Dispatcher(100), lambda: asyncio.sleep(0, leads), None, needs_current_files=False
    )


def outcomes(answer, count=1):
    async def watch():
        placement = Placement(answer)
        group = supervise(placement, leads=True)
        found = [await asyncio.wait_for(placement.outcomes.get(), 20) for _ in range(count)]
        await group.let_go()
        return found

    return asyncio.run(watch())


def test_ranks_are_adopted_only_with_the_routers_version_and_settings(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(actor, "VERSION", actor.VERSION + 1)
        other_version = actor.signature(SETTINGS.options)
    other_settings = actor.signature(Settings(tensor_parallel=1, device="cpu", max_num_seqs=3).options)
    assert outcomes(actor.signature(SETTINGS.options)) == ["adopted"]
    assert outcomes(other_version) == outcomes(other_settings) == ["rebuilt"]


@pytest.mark.parametrize("answer", [None, RaySystemError("No module named ..."), TypeError("too many arguments")])
def test_ranks_that_never_started_or_that_this_release_cannot_call_are_rebuilt(answer):
    assert outcomes(answer) == ["rebuilt"]


def test_a_failure_to_remove_a_group_does_not_end_its_supervisor(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_BACK_OFF", 0)
    assert outcomes(None, count=3) == ["rebuilt"] * 3


def test_a_router_that_no_longer_leads_touches_no_group():
    async def scenario():
        placement = Placement(None)
        await supervise(placement, leads=False).task
        return placement.outcomes.empty()

    assert asyncio.run(scenario())


def test_a_standby_that_was_stopped_leaves_a_healthy_leader_alone_and_follows_a_dead_one():
    async def scenario():
        greetings = asyncio.Queue()

        async def lead(connection):
            greetings.put_nowait(await connection.receive(Call))
            while True:
                await connection.send(Answer())
                await asyncio.sleep(0.05)

        listener = Listener(lead)
        standing_by = asyncio.create_task(outlive(await listener.open("127.0.0.1"), timeout=0.3))
        await greetings.get()
        await asyncio.sleep(0.01)
        time.sleep(0.4)
        await asyncio.wait_for(greetings.get(), 10)
        assert not standing_by.done()
        listener.close()
        await asyncio.wait_for(standing_by, 10)

    asyncio.run(scenario())


def test_a_router_that_was_stopped_for_longer_than_its_timeout_blames_no_rank():
    async def wake():
        asyncio.get_running_loop().call_later(0.05, time.sleep, 2.2)

        async def reply():
            await asyncio.sleep(0.1)
            return await asyncio.sleep(0.1, "alive")

        return await supervisor.call(0, reply(), timeout=2)

    assert asyncio.run(wake()) == "alive"
