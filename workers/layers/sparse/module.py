"""Sparse attention's indexer, which chooses the rows that each token attends to. Every rank computes all of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.quantised import map_rows
from latentserve.workers.models.spec import Indexing
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.linear import Projection
from latentserve.workers.layers.loading import Weights

KEY_EPSILON = 1e-6


class Indexer:
    def __init__(self, indexing: Indexing, rope: int, weights: Weights) -> None:
        self.indexing = indexing
        self.rope = rope
        self.kernels = weights.kernels
        order = key_order(indexing, rope)

        def reordered(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (-1, indexing.width))[:, order.to(rows.device)].flatten(0, 1)

        self.query = weights.pack(map_rows(reordered, weights.read("wq_b")))
        key = map_rows(reordered, weights.read("wk"))
        self.down = Projection(weights, lambda *parts: torch.cat(parts), key, weights.read("weights_proj"))
        self.key_norm = reordered(weights.exact("k_norm"))
        self.key_bias = reordered(weights.exact("k_norm", "bias"))

    def __call__(
        self, x: Tensor, query_latent: Tensor, turns: Tensor, batch: Batch, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store every token's key, and return the queries and the heads' weights that `SparseAttention` chooses by.

        The model also scales its scores, by constants that change no choice.
        """
        heads = self.indexing.heads
        key, head_weights = self.down(x).tensor_split([-heads], dim=1)
        key = F.layer_norm(key.float(), key.shape[1:], self.key_norm, self.key_bias, KEY_EPSILON).to(x.dtype)
        query = self.kernels.linear(query_latent, self.query).view(len(x), heads, -1)
        self.kernels.rotate_and_store(query[..., -self.rope :], key, None, 0.0, turns, batch.slots, keys)
        return query, head_weights


def key_order(indexing: Indexing, rope: int) -> Tensor:
    """A checkpoint's key begins with its rotary part. The kernels want that last, with pairs as neighbours."""
    rotary = torch.arange(rope)
    if not indexing.interleaved:
        rotary = rotary.view(2, -1).T.flatten()
    return torch.cat([torch.arange(rope, indexing.width), rotary])
