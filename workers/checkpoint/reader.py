"""A checkpoint's weights, read a slice at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.quantized import Quantized, Weight, dequantize
from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.checkpoint.manifest import Manifest
from latentserve.workers.checkpoint.mapped import READ_AHEAD_THREADS, SafetensorsFile
from latentserve.workers.checkpoint.schemes.readers import StoredMatrix, as_slice
from latentserve.workers.layers.loading import Table
from latentserve.workers.layers.lora import Basis
from latentserve.workers.layers.weight_spec import WeightSpec
from latentserve.workers.models.registry import family_of


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest(folder)
        self.model = self.manifest.model
        self.renames = family_of(self.manifest.config).renames
        paths = {header.path for header in self.manifest.found.values()}
        self.files = {path: SafetensorsFile(path) for path in paths}
        self.readers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")
        self.usual: dict[str, bool] = {}  # The answers of `_has_usual_groups`, by declared name.
        self.sorters = find_sorters(self.manifest)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        """A sortable matrix whose columns were reordered is read sorted, and so are the rows that feed it."""
        if not (sorter := self._sorter(name)):
            return self._read(name, rows, columns)
        if sorter != name:
            return self._read(name, None, columns)[self._order(sorter)[as_slice(rows)]]
        whole = self._read(name, rows, None)
        assert isinstance(whole, Quantized)
        in_place = replace(whole, format=replace(whole.format, reordered=False), order=None)
        return in_place if columns is None else in_place.columns(columns)

    def basis(self, name: str) -> Basis:
        if not (sorter := self._sorter(name)):
            return Basis()
        return Basis(column_order=self._order(sorter)) if sorter == name else Basis(row_order=self._order(sorter))

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.readers.submit(self._prefetch, name, rows)

    def table(self, name: str) -> Table:
        headers = (self.manifest.found[tensor] for tensor in self.manifest.tensors(name))
        values, *scales = (self.files[header.path].table(header.name) for header in headers)
        return (lambda rows: scaled_rows(values(rows), scales[0](rows))) if scales else values

    def tokenizer_file(self) -> Path:
        return self.manifest.folder / "tokenizer.json"

    def has_mtp_layer(self) -> bool:
        return bool(self.manifest.check(self.manifest.mtp))

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        hashes_tokens = self.model.mapped_bytes and self.tokenizer_file().exists()
        files = [*self.manifest.files, self.tokenizer_file()] if hashes_tokens else self.manifest.files
        return fingerprint(self.manifest.config, files, thorough, progress)

    def _sorter(self, name: str) -> str | None:
        sorter = self.sorters.get(name)
        return sorter if sorter and self._has_usual_groups(self.manifest.weights[sorter]) else None

    def _order(self, sorter: str) -> Tensor:
        return self._matrix(sorter).column_groups.argsort(stable=True)

    def _read(self, name: str, rows: range | None, columns: range | None) -> Weight:
        encoding = self.manifest.encoding(name)
        if encoding is None:
            values = self._tensor(name)[as_slice(rows)]
            values = values if columns is None else values[:, as_slice(columns)]
            return values.float() if values.dtype == torch.float64 else values
        spec = self.manifest.weights[name]
        outputs, inputs = spec.shape
        matrix = self._matrix(name)
        weight = matrix.read(range(outputs) if rows is None else rows, range(inputs) if columns is None else columns)
        stays_quantized = self.model.format_of(spec) and (not encoding.reordered or self._has_usual_groups(spec))
        return weight if stays_quantized else dequantize(weight)

    def _has_usual_groups(self, spec: WeightSpec) -> bool:
        """Whether a reordered stack is as quantizers leave it: with full groups, which fused matrices share."""
        if spec.name not in self.usual:
            names = spec.name, spec.fused_with or spec.name
            pairs = ([self._matrix(name.format(expert)) for name in names] for expert in range(spec.stack or 1))
            self.usual[spec.name] = all(
                own.has_full_groups() and torch.equal(own.column_groups, other.column_groups) for own, other in pairs
            )
        return self.usual[spec.name]

    def _prefetch(self, name: str, rows: range | None) -> None:
        encoding = self.manifest.encoding(name)
        is_transposed = encoding is not None and encoding.transposed
        for tensor, stored in self.manifest.tensors(name).items():
            has_the_rows = stored.shape[:1] == self.manifest.weights[name].shape[:1] and not is_transposed
            if not stored.optional:
                header = self.manifest.found[tensor]
                self.files[header.path].prefetch(header.name, rows if has_the_rows else None, header.piece)

    def _matrix(self, name: str) -> StoredMatrix:
        module = name.removesuffix(".weight")
        encoding = self.manifest.encodings[module]
        optional = [tensor for tensor, stored in self.manifest.tensors(name).items() if stored.optional]
        extras = frozenset(tensor.rpartition(".")[2] for tensor in optional if tensor in self.manifest.found)
        return StoredMatrix(module, encoding, lambda suffix: self._tensor(f"{module}.{suffix}"), extras)

    def _tensor(self, name: str) -> Tensor:
        header = self.manifest.found[name]
        return self.files[header.path].tensor(header.name, header.piece)


def scaled_rows(codes: Tensor, scales: Tensor) -> Tensor:
    """Dequantize FP8 rows that have a scale for each group. A scale that is stored as a byte is an exponent."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return codes.float().unflatten(1, (scales.shape[1], -1)).mul_(scales.float()[..., None]).flatten(1)


def find_sorters(manifest: Manifest) -> dict[str, str]:
    """Map each sortable matrix that was reordered, and the two that feed it, to that matrix."""
    sorters: dict[str, str] = {}
    for name, spec in manifest.weights.items():
        encoding = manifest.encoding(name)
        if spec.sortable and spec.reads and encoding and encoding.reordered and manifest.model.format_of(spec):
            feeder = manifest.weights[spec.reads.format(spec.expert)]
            feeders = (each.format(spec.expert) for each in (feeder.name, feeder.fused_with or feeder.name))
            sorters |= dict.fromkeys([name, *feeders], name)
    return sorters
