"""A checkpoint's weights, read a slice at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.formats import FP8
from latentserve.kernels.quantised import Quantised, Weight, widen
from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.checkpoint.manifest import SCALES, Manifest, module
from latentserve.workers.checkpoint.mapped import MappedFile

READ_AHEAD_THREADS = 4


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest(folder)
        self.model = self.manifest.model
        self.files = {path: MappedFile(path) for path in sorted(set(self.manifest.files.values()))}
        self.readers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        if name not in self.manifest.fp8:
            values = self._tensor(name)[as_slice(rows)]
            return values if columns is None else values[:, as_slice(columns)]
        own_rows = self._fp8_rows(name, rows)
        weight = own_rows if columns is None else own_rows.columns(columns)
        return widen(weight) if module(name) in self.manifest.wide else weight

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.readers.submit(self._file(name).prefetch, name, rows)

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        return fingerprint(self.manifest.config, list(self.files), thorough, progress)

    def _fp8_rows(self, name: str, rows: range | None) -> Quantised:
        """The file has a scale for each square block, and each row gets a copy of its own."""
        codes = self._tensor(name).view(torch.uint8)
        rows = range(len(codes)) if rows is None else rows
        scales = self._tensor(name + SCALES)[torch.arange(rows.start, rows.stop) // FP8.block]
        return Quantised(FP8, codes[as_slice(rows)], scales.float())

    def _tensor(self, name: str) -> Tensor:
        return self._file(name).tensor(name)

    def _file(self, name: str) -> MappedFile:
        return self.files[self.manifest.files[name]]


def as_slice(cut: range | None) -> slice:
    return slice(None) if cut is None else slice(cut.start, cut.stop)
