"""One version of the weights: a checkpoint's files, with the tensors that a trainer has sent since in their place."""

import copy
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.quantized import Weight
from latentserve.workers.checkpoint.headers import Header, by_declared_name
from latentserve.workers.checkpoint.manifest import UNUSED
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.checkpoint.schemes.readers import as_slice
from latentserve.workers.checkpoint.validation import unexpected_tensors
from latentserve.workers.layers.rotary import Rotary
from latentserve.workers.layers.weight_spec import Role, WeightSpec
from latentserve.workers.protocol.startup import StartupError

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Received(NamedTuple):
    """A tensor in host memory. Kernels hold fused and rounded weights, from which it could not be had again."""

    values: Tensor
    is_whole: bool  # Otherwise it is the slice that this rank's spec declares.

    @classmethod
    def of(cls, whole: Tensor, spec: WeightSpec | None) -> "Received":
        values = cut(whole, spec.rows, spec.columns) if spec else whole
        dtype = torch.float32 if values.dtype == torch.float64 else values.dtype
        return cls(values.to("cpu", dtype, copy=values.numel() < whole.numel()), spec is None)


class Version(Checkpoint):
    """It holds its files open, so their folder may be deleted or replaced."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.received: dict[str, Received] = {}
        self.tower_saved: dict[str, Tensor] = {}  # Only a rank that serves a vision tower keeps these two.
        self.tower_received: dict[str, Tensor] = {}
        self.stamps = self._stamps()

    def with_tensors(self, received: Mapping[str, Received], of_tower: Mapping[str, Tensor]) -> "Version":
        version = copy.copy(self)
        version.received = {**self.received, **received}
        version.tower_received = {**self.tower_received, **of_tower} if of_tower else self.tower_received
        return version

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        if name not in self.received:
            return super().read(name, rows, columns)
        values, is_whole = self.received[name]
        return cut(values, rows, columns) if is_whole else values

    def prefetch(self, name: str, rows: range | None = None) -> None:
        if name not in self.received:
            super().prefetch(name, rows)

    def check_files(self) -> None:
        if self._stamps() != self.stamps:
            raise StartupError(
                f"The files in {self.manifest.folder} have been written to since they were opened; "
                "load a folder, or send every tensor."
            )

    def check_same_model(self, served: "Version") -> None:
        """Refuse a checkpoint that needs other layers, formats or buffers than those that serve."""
        new, old = self.model, served.model
        for name, title in (
            ("layers", "layers"),
            ("residual", "norms"),
            ("vocabulary", "vocabulary, or tying of the head"),
        ):
            if comparable(getattr(new, name)) != comparable(getattr(old, name)):
                raise StartupError(f"{self.manifest.folder} differs from the served model in its {title}.")
        for weight in old.weights():
            if new.format_of(weight) != old.format_of(weight):
                raise StartupError(f"{self.manifest.folder} has {weight.name} in another format than the served model.")

    def declared(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights that one of transformers' tensors holds, under the names that the layers declare."""
        model, weights = self.model, self.manifest.weights
        header = Header(Path(), name, tuple(tensor.shape), "")
        for own, part in by_declared_name([header], model.experts, self.renames).items():
            own = EMBEDDING if own == HEAD and model.vocabulary.tied else own
            if own in weights:
                self._check(own, part.shape, tensor.dtype)
                first = part.piece.first if part.piece else 0
                values = tensor.view(-1)[first : first + math.prod(weights[own].shape)]
                yield own, values.view(weights[own].shape)
            elif not self._is_unused(own):
                raise StartupError(f"The model has no tensor {name}.")

    def _check(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        spec = self.manifest.weights[name]
        if self.manifest.encoding(name) or spec.role is Role.MAPPED:
            how = "stays in its file" if spec.role is Role.MAPPED else "is quantized in the checkpoint"
            raise StartupError(f"The tensor {name} {how}, so only a folder can update it.")
        if not spec.fits(shape):
            raise StartupError(f"The tensor {name} has the shape {list(shape)}, not {list(spec.shape)}.")
        if dtype not in ((torch.int32, torch.int64) if spec.role is Role.INDICES else FLOATS):
            raise StartupError(f"The tensor {name} cannot be sent as {dtype}.")

    def _is_unused(self, name: str) -> bool:
        modules = (weight.name.rpartition(".")[0] for weight in self.model.unused_weights())
        is_in_mtp_layer = not unexpected_tensors([name], (), len(self.model.layers))
        return bool(
            (is_in_mtp_layer and self.model.has_mtp) or UNUSED.search(name) or name.rpartition(".")[0] in modules
        )

    def _stamps(self) -> list[tuple[int, int]]:
        stats = (os.fstat(file.descriptor) for file in self.files.values())
        return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def comparable(spec: Any) -> object:
    """A rotary embedding is compared by its effect, since each saver spells its parameters in its own way."""
    if isinstance(spec, Rotary):
        frequencies, amplitude = spec.waves()
        return frequencies.tolist(), amplitude, spec.softmax_factor, spec.interleaved, spec.learned
    if dataclasses.is_dataclass(spec):
        return type(spec), [comparable(getattr(spec, field.name)) for field in dataclasses.fields(spec)]
    return list(map(comparable, spec)) if isinstance(spec, tuple) else spec


def cut(values: Tensor, rows: range | None, columns: range | None) -> Tensor:
    values = values[as_slice(rows)]
    return values if columns is None else values[:, as_slice(columns)]
