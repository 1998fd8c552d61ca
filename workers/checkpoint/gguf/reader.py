"""A GGUF model's weights, read a slice at a time."""

import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.quantised import Quantised, Weight, widen
from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.checkpoint.gguf.blocks import unpack
from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.files import part_names
from latentserve.workers.checkpoint.gguf.header import Entry
from latentserve.workers.checkpoint.gguf.manifest import Manifest, Place
from latentserve.workers.checkpoint.gguf.types import FLOATS

READ_AHEAD_THREADS = 4
HUGE_PAGE = 2 << 20  # Touching a byte of a file may map all of this around it.


class GgufCheckpoint:
    def __init__(self, path: Path) -> None:
        self.manifest = Manifest(read_contents(path))
        self.model = self.manifest.model
        self.paths = [path.with_name(name) for name in part_names(path.name)]
        self.files = {str(path): MappedBytes(path) for path in self.paths}
        self.readers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        place = self.manifest.place(name)
        rows = own_rows(place, rows)
        if len(place.entry.shape) == 1:
            return self._vector(place.entry)[rows.start : rows.stop]
        weight = self._matrix(place.entry, rows, columns)
        if multipliers := self.manifest.multipliers(place):
            assert isinstance(weight, Quantised)
            weight.scales.mul_(self._vector(multipliers)[place.expert])
        return weight if self.model.format_of(name) else widen(weight)

    def prefetch(self, name: str, rows: range | None = None) -> None:
        place = self.manifest.place(name)
        if len(place.entry.shape) > 1:
            self.readers.submit(self.files[place.entry.file].prefetch, span(place.entry, own_rows(place, rows)))

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        return fingerprint(self.manifest.config, self.paths, thorough, progress)

    def _vector(self, entry: Entry) -> Tensor:
        return widen(self._matrix(entry, range(1), None))[0]

    def _matrix(self, entry: Entry, rows: range, columns: range | None) -> Weight:
        """Only the blocks that hold these columns are touched."""
        kind = entry.type
        columns = range(entry.shape[-1]) if columns is None else columns
        data = self.files[entry.file].view(span(entry, rows)).reshape(len(rows), -1)
        if not kind.format:
            return torch.from_numpy(data).view(getattr(torch, FLOATS[kind.name]))[:, columns.start : columns.stop]
        first = columns.start - columns.start % kind.format.block
        blocks = range(first // kind.block, -(-columns.stop // kind.block))
        weight = unpack(kind, data[:, blocks.start * kind.block_bytes : blocks.stop * kind.block_bytes])
        return weight.columns(range(columns.start - first, columns.stop - first))


def own_rows(place: Place, rows: range | None) -> range:
    return place.rows if rows is None else place.rows[rows.start : rows.stop]


def span(entry: Entry, rows: range) -> range:
    return range(entry.start + rows.start * entry.row_bytes, entry.start + rows.stop * entry.row_bytes)


class MappedBytes:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)

    def view(self, span: range) -> np.ndarray:
        """It must not be written to. Its pages leave with its last view, or they would count against the rank."""
        data = np.frombuffer(self.memory, np.uint8, len(span), span.start)
        first = span.start - span.start % HUGE_PAGE
        end = span.stop + -span.stop % HUGE_PAGE
        weakref.finalize(data, self.memory.madvise, mmap.MADV_DONTNEED, first, end - first)
        return data

    def prefetch(self, span: range) -> None:
        """Bring these bytes into the page cache. Advising the kernel would fetch only their first megabyte or so."""
        with open(os.devnull, "wb") as nowhere:
            while span and (sent := os.sendfile(nowhere.fileno(), self.descriptor, span.start, len(span))):
                span = span[sent:]
