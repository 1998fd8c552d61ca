"""A whole group in this process, with a thread for each rank."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from engines import PLAIN

from latentserve.workers import rank as ranks
from latentserve.workers.distributed.broadcast import GroupError
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.distributed.connect import connect
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.protocol.startup import Options

DEADLINE = 60
CREATING = threading.RLock()


def create_attributes_once(kind):
    """torch makes an operator's object at its first use, and its C++ keeps a bare pointer to it.

    If two threads record tapes and both make one, the first is freed and the process crashes.
    """
    create = kind.__getattr__

    def find_or_create(self, name):
        with CREATING:
            return vars(self)[name] if name in vars(self) else create(self, name)

    kind.__getattr__ = find_or_create


create_attributes_once(torch._ops._OpNamespace)
create_attributes_once(torch._ops.OpOverloadPacket)


class AmongThreads(Collectives):
    """In place of gloo, of which a process can have only one rank. test_parity.py has the real one."""

    capturable = False
    scatters = True

    def __init__(self, rank, size, barrier, slots):
        super().__init__(rank, size)
        self.barrier, self.slots = barrier, slots

    def all_gather(self, x):
        self.slots[self.rank] = x
        self.barrier.wait(DEADLINE)
        every = torch.stack([self.slots[rank] for rank in range(self.size)])
        self.barrier.wait(DEADLINE)
        return every

    def all_reduce(self, x):
        return self.all_gather(x).sum(0)

    def gather(self, x):
        every = self.all_gather(x)
        return None if self.rank else every


def follow(rank):
    with contextlib.suppress(GroupError):
        rank.serve(print)


def load_ranks(folder, size, hosts=None, page_store=None, **options):
    """If a rank fails, those that wait for it give up, and its error is raised."""
    store, meetings, errors, failed = dist.HashStore(), {}, [], threading.Event()

    def all_gather(rendezvous, topic, value, timeout=None, gather=Rendezvous.all_gather):
        rendezvous.store.set(f"{topic}/{rendezvous.rank}", str(value))
        keys = [f"{topic}/{peer}" for peer in range(rendezvous.size)]
        while not rendezvous.store.check(keys):
            if failed.wait(0.002) and not rendezvous.store.check(keys):
                raise threading.BrokenBarrierError
        return gather(rendezvous, topic, value)

    def connect_threads(members, kernels, deadline, host):
        if members.size == 1 or kernels.name == "cpu":
            return connect(members, kernels, deadline, host)
        meeting = meetings.setdefault(members.first, (threading.Barrier(members.size), {}))
        return AmongThreads(members.rank, members.size, *meeting)

    def load(number):
        host = hosts[number] if hosts else "127.0.0.1"
        seat = ranks.RankContext(store, number, size, host, deadline=DEADLINE, page_store=page_store)
        try:
            return ranks.Rank.load(seat, Options(model=str(folder), **PLAIN | options))
        except Exception as error:
            errors.append(error)
            failed.set()
            for barrier, _ in list(meetings.values()):
                barrier.abort()

    with (
        mock.patch.object(ranks, "connect", connect_threads),
        mock.patch.object(Rendezvous, "all_gather", all_gather),
        ThreadPoolExecutor(size) as threads,
    ):
        group = list(threads.map(load, range(size)))
    if errors:
        raise errors[0]
    return group


@contextlib.contextmanager
def open_group(folder, size, **options):
    """Gives all the ranks. Those after the first are serving."""
    group = load_ranks(folder, size, **options)
    with ThreadPoolExecutor(size) as threads:
        followers = [threads.submit(follow, rank) for rank in group[1:]]
        try:
            yield group
        finally:
            group[0].close()
            for follower in followers:
                follower.result(DEADLINE)
