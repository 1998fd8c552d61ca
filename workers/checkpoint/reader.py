"""A checkpoint's weights, read a slice at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.quantized import Weight, dequantize
from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.checkpoint.manifest import Manifest
from latentserve.workers.checkpoint.mapped import READ_AHEAD_THREADS, SafetensorsFile
from latentserve.workers.checkpoint.schemes.encodings import Encoding
from latentserve.workers.checkpoint.schemes.readers import StoredMatrix, as_slice


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest(folder)
        self.model = self.manifest.model
        paths = {header.path for header in self.manifest.found.values()}
        self.files = {path: SafetensorsFile(path) for path in paths}
        self.readers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        encoding = self.manifest.encoding(name)
        if encoding is None:
            values = self._tensor(name)[as_slice(rows)]
            values = values if columns is None else values[:, as_slice(columns)]
            return values.float() if values.dtype == torch.float64 else values
        spec = self.manifest.weights[name]
        outputs, inputs = spec.shape
        matrix = self._matrix(name, encoding)
        weight = matrix.read(range(outputs) if rows is None else rows, range(inputs) if columns is None else columns)
        return weight if self.model.format_of(spec) else dequantize(weight)

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.readers.submit(self._prefetch, name, rows)

    def has_mtp_layer(self) -> bool:
        return bool(self.manifest.check(self.manifest.mtp))

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        return fingerprint(self.manifest.config, self.manifest.files, thorough, progress)

    def _prefetch(self, name: str, rows: range | None) -> None:
        encoding = self.manifest.encoding(name)
        is_transposed = encoding is not None and encoding.transposed
        for tensor, stored in self.manifest.tensors(name).items():
            has_the_rows = stored.shape[:1] == self.manifest.weights[name].shape[:1] and not is_transposed
            if not stored.optional:
                header = self.manifest.found[tensor]
                self.files[header.path].prefetch(header.name, rows if has_the_rows else None, header.piece)

    def _matrix(self, name: str, encoding: Encoding) -> StoredMatrix:
        module = name.removesuffix(".weight")
        optional = [tensor for tensor, stored in self.manifest.tensors(name).items() if stored.optional]
        extras = frozenset(tensor.rpartition(".")[2] for tensor in optional if tensor in self.manifest.found)
        return StoredMatrix(module, encoding, lambda suffix: self._tensor(f"{module}.{suffix}"), extras)

    def _tensor(self, name: str) -> Tensor:
        header = self.manifest.found[name]
        return self.files[header.path].tensor(header.name, header.piece)
