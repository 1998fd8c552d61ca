"""Sparse attention: an indexer scores the context, and each token attends to its best rows alone."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.sparse import SparseAttention
from latentserve.kernels.types import Attention, Capacity, IndexShape
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites
from latentserve.workers.layers.mla.module import LatentAttention
from latentserve.workers.layers.sparse.spec import SparseSpec


class SparseLatentAttention(LatentAttention[SparseSpec]):
    def __init__(self, spec: SparseSpec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        self.indexer = Indexer(spec, self.kernels) if spec.has_indexer else None

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if self.indexer:
            self.indexer.load(weights.under("indexer"))

    def adapt(self, sites: Sites) -> None:
        super().adapt(sites)
        if self.indexer:
            adapt(sites.under("indexer"), self.indexer.query, self.indexer.down)

    def open_attention(self, sharded_cache: bool, fixed: Capacity | None) -> Attention:
        spec = self.spec
        keys = spec.index_state(range(1))
        index = IndexShape(spec.index_heads, keys.latent, keys.rope, keys.rows, spec.top_k // keys.tokens_per_row)
        return SparseAttention(self.kernels, self.shape, index, fixed)

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        query, query_latent = self.project_and_store(x, batch, cos_sin, state)
        scoring = self.indexer(x, query_latent, cos_sin, batch.slots, state["index"]) if self.indexer else ()
        work = functools.partial(self.choose_and_attend, state)
        return self.project_out(x, batch.attend(work, self.heads * self.spec.value, query, *scoring))

    def choose_and_attend(self, state: LayerState, batch: Batch, query: Tensor, *scoring: Tensor) -> Tensor:
        """`scoring` is the indexer's queries and heads' weights. Without them, the latest indexer's choice serves."""
        plan = batch.plans[self.kind]
        if plan.absorbed and scoring:
            batch.shared["rows"] = plan.attention.choose(*(each[: plan.absorbed] for each in scoring), state["index"])
        elif plan.absorbed:
            plan.attention.use(batch.shared["rows"])
        return self.attend(state, batch, query)


class Indexer:
    """The indexer, which is replicated: every rank computes all of it."""

    def __init__(self, spec: SparseSpec, kernels: Kernels) -> None:
        self.spec = spec
        self.kernels = kernels
        self.query = Linear(kernels, "wq_b", arrange=self._reordered)
        self.down = Linear(kernels, "wk", "weights_proj", arrange=self._arrange_down)

    def load(self, weights: Weights) -> None:
        self.query.load(weights)
        self.down.load(weights)
        self.key_norm = self._reordered(weights.exact("k_norm"))
        self.key_bias = self._reordered(weights.exact("k_norm", "bias"))

    def __call__(
        self, x: Tensor, query_latent: Tensor, cos_sin: Tensor, slots: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store every token's key, and return the queries and the heads' weights that `SparseAttention` chooses by.

        The model also scales its scores, by constants that change no choice.
        """
        query, key, head_weights = self.project(x, query_latent)
        query_rope = query[..., self.spec.index_width - self.spec.rope :]
        self.kernels.rotate_and_store(query_rope, key, None, 0.0, cos_sin, slots, keys)
        return query, head_weights

    def project(self, x: Tensor, query_latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, the keys and the heads' weights, before any rotation."""
        heads = self.spec.index_heads
        key, head_weights = self.down(x).tensor_split([-heads], dim=1)
        epsilon = self.spec.index_epsilon
        key = F.layer_norm(key.float(), key.shape[1:], self.key_norm, self.key_bias, epsilon).to(x.dtype)
        return self.query(query_latent).view(len(x), heads, -1), key, head_weights

    def _arrange_down(self, key: Tensor, head_weights: Tensor) -> Tensor:
        return torch.cat([self._reordered(key), head_weights])

    def _reordered(self, rows: Tensor) -> Tensor:
        """Put the rows of each key or query in the order of the cache's columns."""
        order = torch.tensor(self.spec.index_state(range(1)).checkpoint_columns, device=rows.device)
        return rows.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
