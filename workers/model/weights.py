"""The tensors that a checkpoint holds, and their way from it into the kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Matrices
from latentserve.workers.model.architecture import Architecture


class Source(Protocol):
    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor: ...

    def fingerprint(self, thorough: bool) -> str: ...


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors under one prefix."""

    source: Source
    kernels: Kernels
    prefix: str = ""

    def under(self, name: str) -> "Weights":
        return Weights(self.source, self.kernels, f"{self.prefix}{name}.")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        return self.source.read(f"{self.prefix}{name}.weight", rows, columns)

    def exact(self, name: str) -> Tensor:
        """A small tensor, by its full name, that stays in float32 whatever the dtype."""
        return self.source.read(self.prefix + name).to(self.kernels.device, torch.float32, copy=True)

    def pack(self, weight: Tensor) -> Matrices:
        """One matrix, or a stack of them."""
        stack = weight if weight.ndim == 3 else weight[None]
        return self.kernels.pack(stack, *stack.shape)


def tensor_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Every tensor that the decoder reads, under its published name."""
    shapes = {"model.embed_tokens.weight": (model.vocabulary, model.hidden), "model.norm.weight": (model.hidden,)}
    if not model.tied:
        shapes["lm_head.weight"] = (model.vocabulary, model.hidden)
    for layer in range(model.layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes(model, layer)}
    return shapes


def layer_shapes(model: Architecture, layer: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, queries = model.hidden, model.heads * (model.nope + model.rope)
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    if model.query_latent:
        yield "self_attn.q_a_proj.weight", (model.query_latent, hidden)
        yield "self_attn.q_a_layernorm.weight", (model.query_latent,)
        yield "self_attn.q_b_proj.weight", (queries, model.query_latent)
    else:
        yield "self_attn.q_proj.weight", (queries, hidden)
    yield "self_attn.kv_a_proj_with_mqa.weight", (model.latent + model.rope, hidden)
    yield "self_attn.kv_a_layernorm.weight", (model.latent,)
    yield "self_attn.kv_b_proj.weight", (model.heads * (model.nope + model.value), model.latent)
    yield "self_attn.o_proj.weight", (hidden, model.heads * model.value)

    blocks = {"mlp": model.mlp_width}
    if layer >= model.dense_layers:
        yield "mlp.gate.weight", (model.experts, hidden)
        if model.routing.sigmoid:
            yield "mlp.gate.e_score_correction_bias", (model.experts,)
        blocks = {f"mlp.experts.{expert}": model.expert_width for expert in range(model.experts)}
        blocks |= {"mlp.shared_experts": model.shared_width} if model.shared_width else {}
    for name, width in blocks.items():
        yield f"{name}.gate_proj.weight", (width, hidden)
        yield f"{name}.up_proj.weight", (width, hidden)
        yield f"{name}.down_proj.weight", (hidden, width)
