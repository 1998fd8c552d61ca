"""Takes a trainer's tensors into host memory. The weights that serve are not touched until the update is finished."""

from typing import Any

import torch
from torch import Tensor

from latentserve.workers.executor.context import RankContext
from latentserve.workers.layers.weight_spec import Role, WeightSpec
from latentserve.workers.models.multimodal import is_vision
from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.protocol.weight_group import BACKENDS, WeightGroup
from latentserve.workers.updates.versions import EMBEDDING, Received, Version


class Receiver:
    def __init__(self, context: RankContext, specs: dict[str, WeightSpec], keeps_all: bool, has_tower: bool) -> None:
        """`specs` has this rank's slices. Quantizing also reads outside them, and so needs `keeps_all`."""
        self.context = context
        self.specs = specs
        self.keeps_all = keeps_all
        self.has_tower = has_tower
        self.group: WeightGroup | None = None
        self.tensors: dict[str, Received] = {}
        self.of_tower: dict[str, Tensor] = {}
        self.is_broken = False  # Whether a part of this update was refused or lost.

    def join(self, info: dict[str, Any]) -> None:
        backend, context = info.get("backend"), self.context
        if backend not in BACKENDS or info.get("packed"):
            raise StartupError(
                'vLLM\'s own NCCL transport and packed tensors are not served; send "backend": "gloo" or "nccl".'
            )
        if backend == "nccl" and context.device == "cpu":
            raise StartupError("NCCL needs a server on GPUs; use gloo.")
        self.leave()
        place = info["master_address"], info["master_port"], info["rank_offset"] + context.rank, info["world_size"]
        self.group = WeightGroup(*place, backend, context.deadline, context.host)

    def leave(self) -> None:
        group, self.group = self.group, None
        if group:
            group.close()

    def begin(self) -> None:
        self.tensors, self.of_tower = {}, {}
        self.is_broken = False

    def receive(self, version: Version | None, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        """Every broadcast is taken, even after a refusal, because the trainer waits for each."""
        refusal = None
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            tensor = self._next(dtype, shape)
            try:
                if version and not refusal:
                    self._keep(version, name, tensor)
            except StartupError as error:
                refusal = error
        if refusal:
            raise refusal

    def _next(self, dtype_name: str, shape: list[int]) -> Tensor:
        if not self.group:
            raise StartupError("No trainer has joined; call /init_weight_transfer_engine first.")
        try:
            tensor = torch.empty(
                shape, dtype=getattr(torch, dtype_name.removeprefix("torch.")), device=self.group.device
            )
            self.group.broadcast(tensor)
        except Exception:
            self.leave()  # The two sides are out of step for good.
            raise
        return tensor

    def _keep(self, version: Version, name: str, tensor: Tensor) -> None:
        if self.has_tower and is_vision(name):
            self.of_tower[name] = tensor.cpu()
        for own, values in version.declared(name, tensor):
            spec = version.manifest.weights[own]
            if self.keeps_all or spec.role is Role.VOCABULARY or own in version.manifest.mtp:
                received = Received.of(values, None)
            elif own in self.specs:
                received = Received.of(values, self.specs[own])
            else:
                continue
            is_twin = own == EMBEDDING and own in self.tensors and version.model.vocabulary.tied
            if is_twin and not torch.equal(self.tensors[own].values, received.values):
                raise StartupError(
                    "The served model ties its head to its embedding, but the two that were sent differ."
                )
            self.tensors[own] = received
