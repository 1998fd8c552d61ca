"""Manifold-constrained hyper-connections (mHC), in plain torch. The residual is several streams side by side.

From all streams, a block derives weights with which to read them, weights with which to write its result, and a matrix
that mixes them. The last two are the token's `coefficients`: [streams + streams * streams] in float32.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class HyperConnection:
    """How one block reads and writes the streams. The tensors are in float32."""

    projection: Tensor  # [streams * (2 + streams), streams * hidden]: the logits for reading, writing and mixing.
    bias: Tensor
    norm: Tensor  # [hidden], the RMS norm of the block's input.
    norm_epsilon: float
    rounds: int  # Of Sinkhorn's normalisation.
    epsilon: float  # This keeps weights and Sinkhorn's sums above zero.

    @property
    def streams(self) -> int:
        return self.projection.shape[1] // len(self.norm)


def read(rows: Tensor, connection: HyperConnection, lagging: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a block's input [tokens, hidden], and the coefficients for its result.

    Given `lagging` [tokens, streams] in float32, the block reads by those weights, and leaves its own there instead.
    """
    count = connection.streams
    epsilon = connection.epsilon
    normed = F.rms_norm(rows.float(), rows.shape[1:], eps=connection.norm_epsilon)
    logits = F.linear(normed, connection.projection, connection.bias)
    reading, writing, mixing = logits.split([count, count, count * count], dim=1)

    mix = mixing.unflatten(1, (count, count)).softmax(2) + epsilon
    for number in range(connection.rounds):
        if number:
            mix = mix / (mix.sum(2, keepdim=True) + epsilon)
        mix = mix / (mix.sum(1, keepdim=True) + epsilon)

    reading = reading.sigmoid() + epsilon
    x = ((reading if lagging is None else lagging)[..., None] * rows.unflatten(1, (count, -1))).sum(1)
    if lagging is not None:
        lagging.copy_(reading)
    x = F.rms_norm(x, x.shape[1:], connection.norm, connection.norm_epsilon)
    return x.to(rows.dtype), torch.cat([2 * writing.sigmoid(), mix.flatten(1)], dim=1)


def write(rows: Tensor, update: Tensor, coefficients: Tensor) -> None:
    """Mix the streams in `rows` and add a block's result [tokens, hidden] to each, in place."""
    streams = rows.unflatten(1, (-1, update.shape[1]))
    weights = coefficients.unflatten(1, (-1, streams.shape[1]))  # A row for the update, and one for each old stream.
    streams.copy_(weights.mT @ torch.cat([update[:, None], streams], dim=1).float())
