"""A file of weights, opened once and mapped a piece at a time."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from latentserve.workers.checkpoint.headers import Extent

READ_AHEAD_THREADS = 4
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def view(self, span: range) -> np.ndarray:
        """Map these bytes, which are read from disk only as they are used. They must not be written to.

        Each view has its own mapping, so its pages leave with it and do not count against the rank. And torch wants
        a writable one, which Linux would refuse for a whole file that is larger than the machine's memory.
        """
        if not span:
            return np.empty(0, np.uint8)
        skipped = span.start % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(self.descriptor, skipped + len(span), access=mmap.ACCESS_COPY, offset=span.start - skipped)
        return np.frombuffer(memory, np.uint8, offset=skipped)

    def scattered(self, span: range, rows: int) -> np.ndarray:
        """Map these bytes as rows to be read at random. The mapping is read-only, so it may exceed the memory."""
        skipped = span.start % mmap.ALLOCATIONGRANULARITY
        memory = mmap.mmap(self.descriptor, skipped + len(span), access=mmap.ACCESS_READ, offset=span.start - skipped)
        memory.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(memory, np.uint8, offset=skipped).reshape(rows, -1)

    def fetch(self, span: range) -> None:
        """Bring these bytes into the page cache. Advising the kernel would fetch only their first megabyte or so."""
        with open(os.devnull, "wb") as nowhere:
            while span and (sent := os.sendfile(nowhere.fileno(), self.descriptor, span.start, len(span))):
                span = span[sent:]


class SafetensorsFile(MappedFile):
    """A file that the safetensors library has checked. The library gives no offsets, so the header is parsed here."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        header_bytes = int.from_bytes(os.pread(self.descriptor, 8, 0), "little")
        self.entries = json.loads(os.pread(self.descriptor, header_bytes, 8))
        self.data_start = 8 + header_bytes

    def tensor(self, name: str, piece: Extent | None = None) -> Tensor:
        entry = self.entries[name]
        values = torch.frombuffer(self.view(self._span(name, piece)), dtype=DTYPES[entry["dtype"]])
        return values.view(piece.shape if piece else entry["shape"])

    def table(self, name: str) -> Callable[[np.ndarray], Tensor]:
        """Return a function that copies rows of a matrix, by their numbers."""
        entry = self.entries[name]
        stored = self.scattered(self._span(name, None), entry["shape"][0])
        return lambda rows: torch.from_numpy(stored.take(rows, axis=0)).view(DTYPES[entry["dtype"]])

    def prefetch(self, name: str, rows: range | None, piece: Extent | None = None) -> None:
        self.fetch(self._span(name, piece, rows))

    def _span(self, name: str, piece: Extent | None, rows: range | None = None) -> range:
        entry = self.entries[name]
        first, shape = piece or Extent(0, entry["shape"])
        itemsize = DTYPES[entry["dtype"]].itemsize
        start = self.data_start + entry["data_offsets"][0] + first * itemsize
        if rows is None:
            return range(start, start + math.prod(shape) * itemsize)
        row_bytes = math.prod(shape[1:]) * itemsize
        return range(start + rows.start * row_bytes, start + rows.stop * row_bytes)
