"""The actor's care of memory, in this process. tests/ray_up/test_node_caches.py has its life on a real Ray."""

import asyncio
from unittest import mock

import psutil

from latentserve.workers import cache_actor
from latentserve.workers.tiers.client import ClusterCache

MB = 10**6


def test_it_takes_memory_as_it_fills_gives_it_back_when_the_node_runs_short_and_ends_with_its_lease(monkeypatch):
    ray, free = mock.Mock(), mock.Mock(return_value=1000 * MB)
    ray.util.get_node_ip_address.return_value = "127.0.0.1"
    replacements = {"ray": ray, "start_logging": mock.Mock(), "free_host_memory": free, "TICK_SECONDS": 0.01}
    for name, value in (replacements | {"total_host_memory": lambda: 400 * MB}).items():
        monkeypatch.setattr(cache_actor, name, value)

    async def scenario():
        actor, store = cache_actor.CacheActor(None, lease=60), ClusterCache("a")
        store.start_with(await actor.listen(None, 1))
        assert (await actor.report_status()).held_bytes == 0
        for number in range(120):
            store.put([(bytes([number]) * 20, bytes(MB))])
        store.links["a"].close()
        assert 98 * MB < (await actor.report_status()).held_bytes <= 100 * MB
        full = psutil.Process().memory_info().rss
        free.side_effect = lambda keep_mapped: (40 if keep_mapped else 900) * MB - actor.host.held  # Mapped files grow.
        await asyncio.sleep(0.05)
        assert 18 * MB < (await actor.report_status()).held_bytes <= 20 * MB
        assert psutil.Process().memory_info().rss < full - 60 * MB
        ray.kill.assert_not_called()
        actor.lease = 0.05
        await asyncio.wait_for(actor.tending, 10)
        ray.kill.assert_called_once()

    asyncio.run(scenario())
