"""A GGUF model's weights, read a slice at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.quantized import Quantized, Weight, dequantize
from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.checkpoint.gguf.blocks import unpack
from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.files import part_names
from latentserve.workers.checkpoint.gguf.header import Entry
from latentserve.workers.checkpoint.gguf.manifest import Manifest, Place
from latentserve.workers.checkpoint.gguf.overrides import parse_overrides
from latentserve.workers.checkpoint.gguf.types import PLAIN
from latentserve.workers.checkpoint.mapped import READ_AHEAD_THREADS, MappedFile
from latentserve.workers.layers.loading import Table
from latentserve.workers.layers.lora import Basis
from latentserve.workers.models.gguf.config import CHANGES
from latentserve.workers.models.registry import family_of


class GgufCheckpoint:
    def __init__(self, path: Path, override_kv: tuple[str, ...] = ()) -> None:
        self.manifest = Manifest(read_contents(path, override_kv))
        self.overrides = parse_overrides(override_kv)
        self.model = self.manifest.model
        self.renames = family_of(self.manifest.config).renames
        self.paths = [path.with_name(name) for name in part_names(path.name)]
        self.files = {str(path): MappedFile(path) for path in self.paths}
        self.readers = ThreadPoolExecutor(READ_AHEAD_THREADS, "read-ahead")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        place = self.manifest.place(name)
        rows = own_rows(place, rows)
        if len(place.entry.shape) == 1:
            values = self._vector(place.entry)[rows.start : rows.stop]
            return values.float().abs().log() if self.manifest.weights[name].gguf_exponentiated else values
        weight = self._matrix(place.entry, rows, columns)
        if multipliers := self.manifest.multipliers(place):
            scaled = weight.scales if isinstance(weight, Quantized) else weight  # Some slices are dequantized.
            scaled.mul_(self._vector(multipliers)[place.expert])
        format = self.model.format_of(self.manifest.weights[name])
        if not format or not isinstance(weight, Quantized):
            return dequantize(weight)
        return weight if format.codebook else weight.without_codebook()

    def basis(self, name: str) -> Basis:
        """llama.cpp's converter interleaves the two halves of each of a Llama's queries and keys."""
        is_rotated = name.endswith((".q_proj.weight", ".k_proj.weight"))
        if not (is_rotated and "rotary_interleaved" in self.manifest.config.get(CHANGES, ())):
            return Basis()
        half = self.model.layers[0].mixer.rotary.width // 2
        return Basis(row_order=torch.arange(self.manifest.weights[name].shape[0]).view(-1, 2, half).mT.flatten())

    def prefetch(self, name: str, rows: range | None = None) -> None:
        place = self.manifest.place(name)
        if len(place.entry.shape) > 1:
            self.readers.submit(self.files[place.entry.file].fetch, span(place.entry, own_rows(place, rows)))

    def table(self, name: str) -> Table:
        entry = self.manifest.place(name).entry
        kind = entry.type
        stored = self.files[entry.file].scattered(span(entry, range(entry.shape[0])), entry.shape[0])
        if kind.format:
            return lambda rows: dequantize(unpack(kind, stored.take(rows, axis=0)))
        return lambda rows: torch.from_numpy(stored.take(rows, axis=0)).view(getattr(torch, PLAIN[kind.name]))

    def tokenizer_file(self) -> Path:
        return self.paths[0]

    def has_mtp_layer(self) -> bool:
        if self.manifest.mtp_fault:
            raise self.manifest.mtp_fault
        return self.model.has_mtp

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        overrides = {"override_kv": self.overrides} if self.overrides else {}
        config = {key: value for key, value in self.manifest.config.items() if key != CHANGES}  # The file implies them.
        return fingerprint(config | overrides, self.paths, thorough, progress)

    def _vector(self, entry: Entry) -> Tensor:
        return dequantize(self._matrix(entry, range(1), None))[0]

    def _matrix(self, entry: Entry, rows: range, columns: range | None) -> Weight:
        """Read a slice of a matrix, touching only the blocks that hold these columns."""
        kind = entry.type
        columns = range(entry.shape[-1]) if columns is None else columns
        data = self.files[entry.file].view(span(entry, rows)).reshape(len(rows), entry.row_bytes)
        if not kind.format:
            return torch.from_numpy(data).view(getattr(torch, PLAIN[kind.name]))[:, columns.start : columns.stop]
        first = columns.start - columns.start % kind.format.block
        blocks = range(first // kind.block, -(-columns.stop // kind.block))
        weight = unpack(kind, data[:, blocks.start * kind.block_bytes : blocks.stop * kind.block_bytes])
        return weight.columns(range(columns.start - first, columns.stop - first))


def own_rows(place: Place, rows: range | None) -> range:
    return place.rows if rows is None else place.rows[rows.start : rows.stop]


def span(entry: Entry, rows: range) -> range:
    return range(entry.start + rows.start * entry.row_bytes, entry.start + rows.stop * entry.row_bytes)
