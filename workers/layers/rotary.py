"""Rotary positions.

The ingress reads configs too, so torch is imported only where a tensor is made.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentserve.workers.layers.weight_spec import WeightSpec
from latentserve.workers.protocol.startup import StartupError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """As in Llama 4, queries grow with their position, so that attention stays sharp over a long context."""

    beta: float
    period: int

    def factors(self, positions: Tensor) -> Tensor:
        """Return the queries' factors [tokens], in float32."""
        return (positions // self.period).float().log1p_().mul_(self.beta).add_(1)


@dataclass(frozen=True, slots=True, eq=False)
class Rotary:
    """A rotary embedding. Layers that rotate alike share one instance."""

    parameters: dict[str, Any]  # transformers' `rope_parameters`, with the config's `max_position_embeddings`.
    width: int
    softmax_factor: float
    interleaved: bool  # Whether the checkpoint pairs neighbours, as the kernels do, or the two halves.
    learned: WeightSpec | None = None  # A tensor [width / 2] with the logarithm of a factor for each frequency.
    divisors: tuple[float, ...] = (1.0,)  # A GGUF file's header has these in place of that tensor.

    def waves(self) -> tuple[Tensor, float]:
        """The frequencies [rope / 2], and the amplitude. They leave out what is `learned`."""
        from latentserve.workers.layers.rotary_scaling import scaled_waves

        try:
            frequencies, amplitude = scaled_waves(self.parameters, self.width)
            return frequencies / frequencies.new_tensor(self.divisors), amplitude
        except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise StartupError(f"The rotary parameters of config.json are not valid: {error!r}.") from error

    def table(self, context: int, learned: Tensor | None = None) -> Tensor:
        """Return the table [context, rope / 2, (cos, sin)], in float32."""
        import torch

        frequencies, amplitude = self.waves()
        if learned is not None:
            frequencies *= learned.cpu().exp()
        angles = torch.arange(context).float()[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=-1) * amplitude

    def interleave(self, weight: Tensor) -> Tensor:
        """Reorder a projection [..., outputs, inputs], whose last outputs are rotary, so that pairs are neighbours."""
        import torch

        if self.interleaved:
            return weight
        rest, halves = weight.tensor_split([-self.width], dim=-2)
        return torch.cat([rest, halves.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2)], dim=-2)


@functools.cache
def unrotated(width: int) -> Rotary:
    """For a layer that carries no positions: the `width` columns that others rotate, if any, turn by an angle of 0."""
    return Rotary({"rope_type": "none", "rope_theta": 1.0}, width, 1.0, interleaved=True)
