"""Keeps a spare process on each node of a group, so that the group is rebuilt without importing torch again.

Groups share a node's spare. The router owns the spares, so they end with it. A node without one starts ranks as usual.
"""

import asyncio
import contextlib
import os
import sys
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from latentserve.cluster.serve import spare
from latentserve.cluster.serve.stopping import kill_at_exit

RETRY_SECONDS = 5.0


class SpareKeeper:
    """The actor that runs a spare. It cannot be the spare itself, because Ray's threads do not survive a fork."""

    async def __init__(self, variables: dict[str, str]) -> None:  # type: ignore[misc]
        self.process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", spare.__name__, stdout=asyncio.subprocess.PIPE, env=variables | os.environ
        )
        kill_at_exit(self.process.pid)
        assert self.process.stdout
        self.command = os.fsdecode(await self.process.stdout.readline()).strip()

    async def python(self) -> str:
        """Returns the command that forks a Python from the spare. It is empty if the spare has failed."""
        return self.command

    async def wait(self) -> None:
        await self.process.wait()


class Spares:
    """One group's hold on its nodes' spares."""

    def __init__(self, app: str, variables: dict[str, str]) -> None:
        """`variables` are the defaults that a rank sets before it imports torch."""
        self.name = "/".join([app, "spare", *variables])
        self.variables = variables
        self.pythons: dict[str, str] = {}  # By node, for each spare that is ready.
        self.tasks: dict[str, asyncio.Task[None]] = {}

    def keep_on(self, nodes: set[str]) -> None:
        """Keeps a spare on these nodes and on no other, since Ray's autoscaler removes no node that has an actor."""
        for node in self.tasks.keys() - nodes:
            self.tasks.pop(node).cancel()
        for node in nodes - self.tasks.keys():
            self.tasks[node] = asyncio.create_task(self._keep(node))

    def runtime_env(self, node: str) -> dict[str, str]:
        """Returns what makes an actor on that node a fork of its spare."""
        return {"py_executable": python} if (python := self.pythons.get(node)) else {}

    async def _keep(self, node: str) -> None:
        """Replaces the spare whenever it ends, as it also does when another group lets go of it."""
        while True:
            with contextlib.suppress(RayError):
                keeper = await asyncio.to_thread(self._find_or_create, node)
                try:
                    self.pythons[node] = await keeper.python.remote()
                    await keeper.wait.remote()
                finally:
                    self.pythons.pop(node, None)
                    await asyncio.to_thread(ray.kill, keeper)
            await asyncio.sleep(RETRY_SECONDS)

    def _find_or_create(self, node: str) -> Any:
        actor = ray.remote(SpareKeeper).options(
            name=f"{self.name}/{node}",
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )
        return actor.remote(self.variables)
