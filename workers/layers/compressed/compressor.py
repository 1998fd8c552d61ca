"""The compressor, which pools tokens into rows and index keys. Every rank computes all of it."""

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.pools import Pools
from latentserve.kernels.reference import Kernels
from latentserve.kernels.tokens import Indices, Tokens
from latentserve.kernels.types import Capacity
from latentserve.workers.layers.compressed.spec import CompressedSpec
from latentserve.workers.layers.linear import Linear
from latentserve.workers.layers.loading import Weights


class RotaryPools(Pools):
    """Pools whose rows are rotated as their first tokens are."""

    cos_sin: Tensor  # [pools, rope / 2, 2]

    def __init__(self, kernels: Kernels, spec: CompressedSpec, fixed: Capacity | None) -> None:
        super().__init__(kernels, spec.ratio, spec.pool_ring, fixed, spec.overlaps)
        frequencies, self.amplitude = spec.rotary.waves()
        self.frequencies = frequencies.numpy()
        self.bits = Indices(kernels.device, self.is_fixed)

    def plan(self, tokens: Tokens) -> None:
        super().plan(tokens)
        positions = self.padded(tokens.position[self.last_tokens(tokens)] + 1 - self.size, tokens)
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        cos_sin = np.stack([np.cos(angles), np.sin(angles)], axis=-1) * np.float32(self.amplitude)
        self.cos_sin = self.bits.upload(cos_sin.view(np.int32))[0].view(torch.float32)


class Compressor:
    """Attention's compressor and the indexer's, as one: each column of a pool has a softmax of its own."""

    def __init__(self, spec: CompressedSpec, kernels: Kernels) -> None:
        self.spec = spec
        self.kernels = kernels
        self.names = ["compressor", "indexer.compressor"] if spec.indexer else ["compressor"]
        matrices = (f"{name}.{part}" for part in ("wkv", "wgate") for name in self.names)
        self.project = Linear(kernels, *matrices, arrange=self._by_series)

    def load(self, weights: Weights) -> None:
        self.project.load(weights)
        self.norms = [weights.exact(f"{name}.norm") for name in self.names]
        biases = (weights.exact(f"{name}.ape", kind="").chunk(self.spec.series, dim=1) for name in self.names)
        self.bias = torch.cat([torch.cat(series) for series in biases], dim=1)

    def pool(self, projected: Tensor, pools: RotaryPools, rings: Tensor) -> list[Tensor]:
        """Return a row for each of the step's pools, and an index key if there is an indexer."""
        rows = projected.view(-1, 2 * self.spec.pooled_width)
        pooled, _ = pools.run(rows, pools.ring_slots, rings, self.bias)
        parts = pooled.split([len(norm) for norm in self.norms], dim=1)
        for part, norm in zip(parts, self.norms, strict=True):
            self.kernels.norm_and_rotate(part[:, None], norm, self.spec.epsilon, pools.cos_sin)
        return list(parts)

    def _by_series(self, *matrices: Tensor) -> Tensor:
        """Make a token's projection [values | gates] for each of the pools that it goes into."""
        return torch.cat([rows.unflatten(0, (self.spec.series, -1)) for rows in matrices], dim=1).flatten(0, 1)
