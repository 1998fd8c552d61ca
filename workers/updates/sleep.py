"""Gives a rank's memory back while it sleeps."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.executor.runner import Runner


class Released:
    """Tensors that are without memory until `restore`. They then hold zeros, unless their contents were kept."""

    def __init__(self, tensors: Iterable[Tensor], keep: bool) -> None:
        """Host memory keeps its addresses, and with `keep` it stays as it is. A device's memory will be elsewhere."""
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}.values()
        self.on_host = [storage for storage in storages if not is_on_device(storage)]
        self.moved = [
            (storage, storage.nbytes(), as_bytes(storage).to("cpu", copy=True) if keep else None)
            for storage in filter(is_on_device, storages)
        ]
        for storage, _, _ in self.moved:  # The host has had room for every copy by now.
            storage.resize_(0)
        torch.cuda.empty_cache()
        if not keep:
            self.discard()

    def discard(self) -> None:
        """Give up the contents too."""
        self.moved = [(storage, size, None) for storage, size, _ in self.moved]
        for storage in self.on_host:
            discard(storage)

    def restore(self) -> None:
        """If the device has no room yet, this raises, and can be called again."""
        while self.moved:
            storage, size, contents = self.moved[-1]
            storage.resize_(size)
            if contents is None:
                as_bytes(storage).zero_()
            else:
                as_bytes(storage).copy_(contents)
            self.moved.pop()


class FreedGraphs:
    """Graphs hold addresses and memory of the device, so they are captured again after a sleep."""

    def __init__(self, runners: list[Runner]) -> None:
        self.decodes = [(each, each.graphs.max_sequences, each.graphs.queries) for each in runners if each.graphs]
        self.prefills = [(each, each.prefill_graphs.sizes[-1]) for each in runners if each.prefill_graphs]
        for runner in runners:
            runner.free_graphs()

    def restore(self) -> None:
        for runner, sequences, queries in self.decodes:
            runner.capture(sequences, queries)
        for runner, tokens in self.prefills:
            runner.prefill_graphs = PrefillGraphs(runner.decoder, runner.cache, tokens)
            runner.prefill_graphs.capture()


def cache_tensors(runners: list[Runner]) -> list[Tensor]:
    return [buffer.rows for each in runners for store in each.stores.values() for buffer in store.buffers.values()]


def is_on_device(storage: UntypedStorage) -> bool:
    return storage.device.type != "cpu"


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def discard(storage: UntypedStorage) -> None:
    """Return the whole pages of this memory to the system."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
