import asyncio

import ray
from prometheus_client import CollectorRegistry
from scrapes import samples

from latentserve.cluster.observability.exposition import Page
from latentserve.cluster.observability.instruments import Counter
from latentserve.cluster.observability.peers import MetricsPeer


class Store(dict):
    put = dict.__setitem__
    delete = dict.__delitem__

    def keys(self, start):
        return [key for key in self.copy() if key.startswith(start)]


def test_a_scrape_has_a_series_for_each_process_that_lives_and_strikes_off_the_dead(monkeypatch):
    def peer_with(count):
        registry = CollectorRegistry()
        Counter(registry, "requests", "Requests.").of('a "model"').inc(count)
        return MetricsPeer(store, "ingress", registry)

    async def scrape(peer):
        page = Page(await peer.gather()).render().decode()
        assert page.count("# TYPE") == 1
        return sorted(sample.value for sample in samples(page, "requests_total", model='a "model"'))

    async def scenario():
        peers = [peer_with(count) for count in (1, 2, 3)]
        offers = [asyncio.create_task(peer.offer()) for peer in peers]
        while len(store) < 3:
            await asyncio.sleep(0.01)
        before = await scrape(peers[0])
        offers[1].cancel()
        await asyncio.wait([offers[1]])
        return before, await scrape(peers[2])

    store = Store()
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == ([1, 2, 3], [1, 3])
    assert len(store) == 2
