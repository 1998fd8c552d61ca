"""The nodes' caches, over real sockets."""

import contextlib
import random
import socket
import threading

import pytest
from servers import wait_for

from latentserve.workers.protocol.connection import NUMBER
from latentserve.workers.protocol.messages import VERSION, Address
from latentserve.workers.tiers import client, node_cache, server
from latentserve.workers.tiers.client import ClusterCache
from latentserve.workers.tiers.disk import DiskTier
from latentserve.workers.tiers.host import ENTRY_BYTES, HostTier
from latentserve.workers.tiers.node_cache import NodeCache
from latentserve.workers.tiers.server import CacheServer
from latentserve.workers.tiers.store import Sealed
from latentserve.workers.tiers.wire import HEADER, RECORD, Kind

PAGE = 5000


def pages(seed, count, size=PAGE):
    draw = random.Random(seed)
    return [(draw.randbytes(20), draw.randbytes(size)) for _ in range(count)]


def keys_of(items):
    return [key for key, _ in items]


def fetched(store, items):
    """The tier of each hit, which must have the bytes that were stored."""
    hits = store.get(keys_of(items))
    assert all(hit.value == value for hit, (_, value) in zip(hits, items, strict=True) if hit)
    return [hit and hit.tier for hit in hits]


def node(room=10_000, disk=None):
    return CacheServer(NodeCache(HostTier(room * (PAGE + ENTRY_BYTES)), disk), "127.0.0.1")


@pytest.fixture
def rank_on():
    stores = []

    def rank_on(own, **nodes):
        stores.append(ClusterCache(own))
        stores[-1].use({name: getattr(each, "address", each) for name, each in nodes.items()})
        return stores[-1]

    yield rank_on
    for link in (link for store in stores for link in store.links.values()):
        link.close()


@pytest.fixture
def impatient(monkeypatch):
    for module, name in (client, "PATIENCE"), (client, "DISK_SECONDS"), (client, "REDIAL_SECONDS"):
        monkeypatch.setattr(module, name, 0.2)


def test_a_rank_fetches_from_every_tier_and_learns_which_served(rank_on, tmp_path):
    in_memory, on_disk, elsewhere, nowhere = (pages(seed, 3) for seed in range(4))
    disk = DiskTier(tmp_path, 10**7)
    disk.put(on_disk)
    nodes = {"a": node(disk=disk), "b": node(), "c": node()}
    rank_on("c", **nodes).put(elsewhere)
    store = rank_on("a", **nodes)
    store.put(in_memory)
    everything = in_memory + on_disk + elsewhere + nowhere
    assert store.contains(keys_of(everything)) == [True] * 9 + [False] * 3
    assert fetched(store, everything) == ["host"] * 3 + ["disk"] * 3 + ["remote"] * 3 + [None] * 3
    assert fetched(store, on_disk) == ["host"] * 3
    assert store.mark_used([keys_of(everything)]) == keys_of(nowhere)
    assert all(disk.contains(keys_of(in_memory)))


@pytest.mark.parametrize(("count", "size"), [(2500, 13), (2, 9_000_001)])
def test_many_small_values_and_large_ones_arrive_whole(rank_on, count, size):
    store, items = rank_on("a", a=node()), pages(0, count, size)
    store.put(items)
    assert fetched(store, items) == ["host"] * count


def test_a_running_requests_pages_outlive_their_node_and_transient_ones_reach_no_disk(rank_on, tmp_path):
    disk = DiskTier(tmp_path, 10**7)
    nodes = {"a": node(), "b": node(), "c": node(disk=disk)}
    running, ended, snapshot = pages(0, 2), pages(1, 2), pages(2, 1)
    store = rank_on("c", **nodes)
    store.put(snapshot, replicate=True, transient=True)
    store.put(running, replicate=True)
    store.put(ended)
    survivor = rank_on("b", a=nodes["a"], b=nodes["b"])
    assert fetched(survivor, running + snapshot + ended) == ["remote"] * 3 + [None] * 2
    wait_for(lambda: all(disk.contains(keys_of(ended))))
    store.discard(keys_of(snapshot))
    assert fetched(store, snapshot) == [None]


def test_a_full_cache_keeps_the_start_of_a_prefix_and_a_conversation_that_will_return(rank_on):
    store = rank_on("a", a=node(room=6))
    agent, one_off, long = pages(0, 2), pages(1, 2), pages(2, 4)
    store.put(agent, returns=True)
    store.put(one_off)
    store.put(long)
    assert store.contains(keys_of(agent + one_off + long)) == [True] * 2 + [False] * 2 + [True] * 4
    store.put(pages(3, 1))
    assert store.contains(keys_of(long)) == [True] * 3 + [False]
    store.put(pages(4, 6))
    assert not any(store.contains(keys_of(agent)))


def test_the_host_tier_stays_within_its_size_whatever_is_done_to_it():
    draw, host = random.Random(0), HostTier(50_000)
    for _ in range(2000):
        key = bytes([draw.randrange(40)]) * 20
        host.put([(key, Sealed(bytes(draw.choice([1, 900, 9000, 60_000])), 0))], returns=draw.random() < 0.5)
        if draw.random() < 0.1:
            host.resize(draw.randrange(50_000))
            host.discard([key])
        assert host.held == sum(len(each.value) + ENTRY_BYTES for each in host.entries.values()) <= host.size
        assert host.second_chances <= host.entries.keys()


@pytest.mark.parametrize("damage", ["flip", "last byte", "swap blocks", "another key's"])
def test_damaged_memory_is_a_miss_or_comes_from_the_second_copy(rank_on, damage):
    nodes, items = {"a": node(), "b": node()}, pages(0, 2, 3 * 4096 + 3)
    store = rank_on("a", **nodes)
    store.put(items, replicate=True)
    for each, expected in (nodes["a"], "remote"), (nodes["b"], None):
        entries = each.cache.host.entries
        value = entries[items[0][0]].value
        if damage == "another key's":
            entries[items[0][0]] = entries[items[1][0]]
        elif damage == "swap blocks":
            value[:8192] = bytes(value[4096:8192]) + bytes(value[:4096])
        else:
            value[777 if damage == "flip" else -1] ^= 4
        assert fetched(store, items) == [expected, "host"]
    store.put(items)
    assert fetched(store, items) == ["host", "host"]


def test_only_a_caller_with_the_secret_and_the_version_is_served(rank_on):
    own, items = node(), pages(0, 1)
    rank_on("a", a=own).put(items)
    request = HEADER.pack(Kind.GET, False, 1) + RECORD.pack(items[0][0], 0, 0, 0)
    for secret, version in (bytes(32), VERSION), (own.address.secret, VERSION + 1):
        with socket.create_connection(own.address[:2], 5) as caller, contextlib.suppress(ConnectionResetError):
            caller.sendall(secret + NUMBER.pack(version) + request)
            assert len(caller.recv(1000, socket.MSG_WAITALL)) <= NUMBER.size and not caller.recv(1000)


def test_callers_that_never_greet_are_dropped_and_keep_no_rank_out(rank_on, monkeypatch):
    monkeypatch.setattr(server, "MAX_STRANGERS", 4)
    own, items = node(), pages(0, 1)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(own.address[:2], 5)) for _ in range(8)]
        store = rank_on("a", a=own)
        store.put(items)
        assert fetched(store, items) == ["host"] and silent[0].recv(1) == b""


@pytest.mark.parametrize("fault", ["dead", "stopped", "trickles", "garbles"])
def test_a_failed_node_costs_one_wait_and_the_others_still_serve(rank_on, impatient, fault):
    done = threading.Event()

    def misbehave():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(NUMBER.pack(VERSION) + HEADER.pack(200 if fault == "garbles" else 0, False, 1000))
            while not done.wait(0.05):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if fault in ("trickles", "garbles"):
            threading.Thread(target=misbehave, daemon=True).start()
        failed = Address(*(closed if fault == "dead" else listener).getsockname(), bytes(32))
        good, items = node(), pages(0, 2)
        store = rank_on("a", a=failed, b=good)
        store.put(items[:1], replicate=True)
        assert not store.links["a"].is_up
        assert fetched(store, items) == ["remote", None]
        store.use({"a": node().address, "b": good.address})
        store.put(items)
        assert fetched(store, items) == ["host", "host"]
        done.set()


def test_a_connection_that_broke_while_it_was_idle_costs_no_hit(rank_on):
    store, items = rank_on("a", a=node()), pages(0, 1)
    store.put(items)
    store.links["a"].idle[0].socket.shutdown(socket.SHUT_RDWR)
    assert fetched(store, items) == ["host"]


def test_a_node_that_was_only_slow_is_used_again(rank_on, impatient):
    own, items = node(), pages(0, 1)
    store = rank_on("a", a=own)
    store.put(items)
    with own.cache.host.lock:
        assert fetched(store, items) == [None]
    wait_for(lambda: fetched(store, items) == ["host"], 10)


def test_a_stuck_disk_costs_only_its_own_hits_and_a_bounded_backlog(rank_on, tmp_path, monkeypatch):
    for name, value in ("LOOKUP_SECONDS", 0.1), ("DISK_SECONDS", 0.1), ("BACKLOG_BYTES", 3 * PAGE):
        monkeypatch.setattr(node_cache, name, value)
    disk, moving = DiskTier(tmp_path, 10**7), threading.Event()
    old, new = pages(0, 1), pages(1, 8)
    disk.put(old)
    for name in "get", "put", "contains":
        call = getattr(disk, name)
        monkeypatch.setattr(disk, name, lambda items, call=call: moving.wait(60) and call(items))
    own = node(disk=disk)
    store = rank_on("a", a=own)
    try:
        for page in new:
            store.put([page])
        assert fetched(store, new + old) == ["host"] * 8 + [None]
        assert store.contains(keys_of(new + old)) == [True] * 8 + [False]
        assert own.cache.writer.backlog <= 3 * PAGE
    finally:
        moving.set()
    wait_for(lambda: not own.cache.writer.backlog and fetched(store, old)[0], 10)
    assert store.mark_used([keys_of(new)]) == []
    wait_for(lambda: all(disk.contains(keys_of(new))), 10)  # What was dropped is written from memory.
