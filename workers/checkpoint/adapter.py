"""Reads a LoRA adapter's tensors, as peft saves them, into a delta for each of the model's declared matrices."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from latentserve.workers.checkpoint.adapter_config import MERGE, read_config, scale_of
from latentserve.workers.checkpoint.adapter_files import WEIGHTS
from latentserve.workers.checkpoint.headers import renamed
from latentserve.workers.layers.lora import Delta, Deltas
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.models.names import Renames
from latentserve.workers.protocol.startup import AdapterError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# If peft adapts several parameters of one module, it wraps each around the last, as its "base_layer".
FACTOR = re.compile(r"(?P<wrapper>.+)\.lora_(embedding_)?(?P<factor>[AB])(\.default)?(\.weight)?")
EXPERTS_UPRIGHT_SINCE = (0, 19, 1)  # Earlier releases of peft exchanged the inputs and outputs of stacked experts.
WRONG_BASE = "it was probably trained on another model"


@dataclass
class Adapter:
    deltas: Deltas = field(default_factory=dict)
    tables: dict[str, Tensor] = field(default_factory=dict)  # The embedding and the head, if peft saved them whole.


@dataclass(frozen=True)
class AdapterReader:
    shapes: dict[str, tuple[int, ...]]  # Of all the model's matrices, by their declared names.
    renames: Renames
    experts: int
    max_rank: int
    takes_images: bool = False

    def read(self, folder: Path) -> Adapter:
        config = read_config(folder)
        adapter = Adapter()
        factors: dict[str, dict[str, Tensor]] = {}
        for stored, tensor in read_tensors(folder).items():
            name = stored.removeprefix("base_model.model.")
            if is_vision(name):
                self._check_tower(name, tensor)
                continue
            if found := FACTOR.fullmatch(name):
                factors.setdefault(found["wrapper"], {})[found["factor"]] = tensor.float()
            elif (table := renamed(name.replace(".base_layer", ""), self.renames)[0]) in (EMBEDDING, HEAD):
                adapter.tables[table] = tensor
            else:
                raise AdapterError(
                    f"The adapter's tensor {name!r} is not a LoRA factor, and cannot be applied; {MERGE}."
                )
        for wrapper, own in factors.items():
            adapter.deltas |= self._deltas(config, wrapper.replace(".base_layer", ""), checked(wrapper, own))
        if not adapter.deltas:
            raise AdapterError(f"The adapter in {folder} has no LoRA factors for the text model.")
        return adapter

    def _check_tower(self, name: str, tensor: Tensor) -> None:
        """A tower's factors are skipped if they change nothing. Training on text alone leaves each B at zero."""
        found = FACTOR.fullmatch(name)
        if self.takes_images and (not found or (found["factor"] == "B" and tensor.any())):
            raise AdapterError(
                f"The adapter changes the vision tower ({name}), which takes no adapters; {MERGE}, "
                "or start with --language-model-only."
            )

    def _deltas(self, config: dict[str, Any], module: str, delta: Delta) -> Iterator[tuple[str, Delta]]:
        names = renamed(f"{module}.weight", self.renames)
        block = names[0].removesuffix(".weight")
        if f"{block}.0.down_proj.weight" in self.shapes:
            yield from self._experts_deltas(config, module, block, delta)
            return
        if names == [EMBEDDING]:  # peft takes its rows for the inputs.
            delta = Delta(delta.b.T, delta.a.T)
        if any(name not in self.shapes for name in names):
            raise AdapterError(f"The adapter changes {module!r}, which is no matrix of this model; {WRONG_BASE}.")
        shape = sum(self.shapes[name][0] for name in names), self.shapes[names[0]][1]
        if (found := (len(delta.b), delta.a.shape[1])) != shape:
            raise AdapterError(f"The adapter's {module} is {list(found)}, and the model's {list(shape)}; {WRONG_BASE}.")
        self._check_rank(module, len(delta.a), 1)
        is_parameter = any(f".{module}.weight".endswith(f".{each}") for each in config.get("target_parameters") or ())
        b = delta.b * scale_of(config, f"{module}.weight" if is_parameter else module, len(delta.a))
        yield from ((name, Delta(delta.a, rows)) for name, rows in zip(names, b.chunk(len(names)), strict=True))

    def _experts_deltas(
        self, config: dict[str, Any], module: str, block: str, delta: Delta
    ) -> Iterator[tuple[str, Delta]]:
        """Unstack the delta of `gate_up_proj` or `down_proj`. Only its shape says which of the two it is."""
        hidden, width = self.shapes[f"{block}.0.down_proj.weight"]
        found, rank = (len(delta.b), delta.a.shape[1]), len(delta.a) // self.experts
        is_down = sorted(found) == sorted((hidden, width))
        parameter, shape = ("down_proj", (hidden, width)) if is_down else ("gate_up_proj", (2 * width, hidden))
        if sorted(found) != sorted(shape) or len(delta.a) % self.experts:
            raise AdapterError(f"The adapter's {module} does not fit the model's experts; {WRONG_BASE}.")
        matrices = ["down_proj"] if is_down else ["gate_proj", "up_proj"]
        self._check_rank(f"{module}.{parameter}", rank, len(matrices))  # peft doubles the rank of the fused matrix.
        a = delta.a.unflatten(0, (self.experts, rank))
        b = delta.b.unflatten(1, (rank, self.experts)).permute(2, 0, 1)
        if found != shape or (shape[0] == shape[1] and peft_release(config) < EXPERTS_UPRIGHT_SINCE):
            a, b = b.mT, a.mT
        b = b * scale_of(config, f"{module}.{parameter}", rank)
        for expert in range(self.experts):
            for matrix, rows in zip(matrices, b[expert].chunk(len(matrices)), strict=True):
                yield f"{block}.{expert}.{matrix}.weight", Delta(a[expert], rows)

    def _check_rank(self, module: str, rank: int, matrices: int) -> None:
        if rank > matrices * self.max_rank:
            needed = -(-rank // matrices)
            raise AdapterError(f"The adapter's {module} needs --max-lora-rank {needed}, and it is {self.max_rank}.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors are copies, so the file may be deleted or written again once this returns."""
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None:
        raise AdapterError(f"{folder} has no {WEIGHTS[0]}.")
    try:
        if path.suffix == ".safetensors":  # `load` would hold the GIL for the whole file, and stop the heartbeats.
            return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The two libraries raise many unrelated types.
        raise AdapterError(f"{path} is cut short or damaged ({str(error).partition(chr(10))[0]}).") from error


def checked(wrapper: str, factors: dict[str, Tensor]) -> Delta:
    a, b = factors.get("A"), factors.get("B")
    if a is None or b is None or (a.ndim, b.ndim) != (2, 2) or not 0 < len(a) == b.shape[1]:
        raise AdapterError(f"The adapter's {wrapper!r} does not have two matrices, lora_A and lora_B, of one rank.")
    if not (a.isfinite().all() and b.isfinite().all()):
        raise AdapterError(f"The adapter's {wrapper!r} has values that are not finite.")
    return Delta(a, b)


def peft_release(config: dict[str, Any]) -> tuple[int, ...]:
    """The release that saved an adapter. It is empty for those that did not yet record it."""
    return tuple(map(int, re.findall(r"\d+", str(config.get("peft_version") or ""))[:3]))
