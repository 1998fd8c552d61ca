"""Rotary positions, from transformers' own frequency tables."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from latentserve.workers.messages import StartupError


@dataclass(frozen=True, slots=True)
class Rotary:
    frequencies: Tensor  # [rope / 2]
    amplitude: float
    softmax_factor: float
    interleaved: bool  # Whether the checkpoint pairs neighbours, as the kernels do, or the two halves.

    @classmethod
    def of(cls, config: Any, width: int, interleaved: bool, sharpens: bool) -> "Rotary":
        parameters = config.rope_parameters
        kind = parameters["rope_type"]
        if parameters.get("partial_rotary_factor") not in (None, 1):
            raise StartupError("A partial_rotary_factor other than 1 is not supported.")
        if kind == "default":
            return cls(1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0, 1.0, interleaved)
        steady = kind == "longrope" and (
            parameters["short_factor"] == parameters["long_factor"]
            or parameters["original_max_position_embeddings"] >= config.max_position_embeddings
        )
        if kind not in ("linear", "llama3", "yarn") and not steady:
            # Frequencies that change with the length would outdate the keys already in the cache.
            raise StartupError(f"The rotary scaling {kind!r} is not supported; it must not depend on the length.")
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
        # DeepSeek's YaRN also sharpens the softmax, the part of the key without position included.
        growth = 1 + 0.1 * (parameters.get("mscale_all_dim") or 0) * math.log(max(1, parameters.get("factor") or 1))
        return cls(frequencies, amplitude, growth**2 if sharpens else 1.0, interleaved)

    def table(self, context: int) -> Tensor:
        """[context, rope / 2, (cos, sin)] in float32."""
        angles = torch.arange(context).float()[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1) * self.amplitude

    def interleave(self, weight: Tensor, undo: bool = False) -> Tensor:
        """Reorder a projection [..., outputs, inputs], whose last outputs are rotary, so that pairs are neighbours."""
        if self.interleaved:
            return weight
        rest, halves = weight.tensor_split([-2 * len(self.frequencies)], dim=-2)
        return torch.cat(
            [rest, halves.unflatten(-2, (-1, 2) if undo else (2, -1)).transpose(-3, -2).flatten(-3, -2)], dim=-2
        )
