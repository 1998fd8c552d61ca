"""Every ingress and the leading router offer their metrics on a socket, and list its address in Ray's store."""

import asyncio
import contextlib
import secrets

import msgspec
import ray
from prometheus_client import CollectorRegistry

from latentserve.cluster.observability.exposition import Family, families_of
from latentserve.cluster.serve.ray_private import KeyValueStore
from latentserve.workers.protocol.connection import Connection, Listener, dial
from latentserve.workers.protocol.messages import VERSION, Address

LISTED = f"metrics/{VERSION}/"
ANSWER_SECONDS = 3  # Prometheus's own timeout is 10 s.
RELIST_SECONDS = 5  # A peer that was too slow to answer is removed from the list, like a dead one.


class MetricsPeer:
    def __init__(self, store: KeyValueStore, role: str, registry: CollectorRegistry) -> None:
        self.store = store
        self.name = f"{role}-{secrets.token_hex(4)}"
        self.registry = registry
        self.others: dict[str, Address] = {}  # By their keys in the store.

    async def offer(self) -> None:
        """Serves this process's metrics and keeps its address listed, until the task is cancelled."""
        listener = Listener(self._answer)
        address = msgspec.msgpack.encode(await listener.open(ray.util.get_node_ip_address()))
        with contextlib.closing(listener):
            while True:
                with contextlib.suppress(Exception):  # The head may be away for a while.
                    await asyncio.to_thread(self.store.put, LISTED + self.name, address)
                await asyncio.sleep(RELIST_SECONDS)

    async def gather(self) -> list[Family]:
        """Returns this process's metrics, and those of every other process that answers."""
        with contextlib.suppress(Exception):  # While the head is down, the last list is used.
            self.others = await asyncio.wait_for(asyncio.to_thread(self._read_list), ANSWER_SECONDS)
        answers = await asyncio.gather(*(self._ask(key, address) for key, address in self.others.items()))
        return families_of(self.registry, self.name) + [family for answer in answers for family in answer]

    def _read_list(self) -> dict[str, Address]:
        entries = {key: self.store.get(key) for key in self.store.keys(LISTED) if key != LISTED + self.name}
        return {key: msgspec.msgpack.decode(entry, type=Address) for key, entry in entries.items() if entry}

    async def _ask(self, key: str, address: Address) -> list[Family]:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(ANSWER_SECONDS), dial(address, ANSWER_SECONDS) as connection:
                return await connection.receive(list[Family])
        with contextlib.suppress(Exception):
            await asyncio.wait_for(asyncio.to_thread(self.store.delete, key), ANSWER_SECONDS)
        return []

    async def _answer(self, connection: Connection) -> None:
        await connection.send(families_of(self.registry, self.name))
