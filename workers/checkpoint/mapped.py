"""One .safetensors file, opened once.

The library checks the file. It does not say where a tensor lies, which reading ahead and letting pages go both need.
"""

import json
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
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
        self.memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)
        self.data_start = 8 + int.from_bytes(self.memory[:8], "little")
        self.entries = json.loads(self.memory[8 : self.data_start])

    def tensor(self, name: str) -> Tensor:
        """A view of the file, so that only the slice that is used is ever read. It must not be written to."""
        start, end = self._span(name)
        data = np.frombuffer(self.memory, np.uint8, end - start, start)
        # Its pages leave with its last view. They would count against the rank until all the weights had loaded.
        first_page = start - start % mmap.PAGESIZE
        weakref.finalize(data, self.memory.madvise, mmap.MADV_DONTNEED, first_page, end - first_page)
        entry = self.entries[name]
        return torch.frombuffer(data, dtype=DTYPES[entry["dtype"]]).view(entry["shape"])

    def prefetch(self, name: str, rows: range | None) -> None:
        """Bring these rows into the page cache. Advising the kernel would fetch only their first megabyte or so."""
        start, end = self._span(name, rows)
        with open(os.devnull, "wb") as nowhere:
            while start < end and (sent := os.sendfile(nowhere.fileno(), self.descriptor, start, end - start)):
                start += sent

    def _span(self, name: str, rows: range | None = None) -> tuple[int, int]:
        entry = self.entries[name]
        start, end = (self.data_start + offset for offset in entry["data_offsets"])
        if rows is None:
            return start, end
        row_bytes = (end - start) // entry["shape"][0]
        return start + rows.start * row_bytes, start + rows.stop * row_bytes
