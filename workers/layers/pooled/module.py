"""Sparse attention by pools: the indexer scores one key for every few tokens, and each token attends to whole pools."""

import functools

import torch
from torch import Tensor

from latentserve.kernels.pools import Pools
from latentserve.kernels.tokens import Tokens
from latentserve.kernels.types import Capacity, PageTable
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.mla.expansion import MlaPlan
from latentserve.workers.layers.pooled.spec import GATE, GATE_BIAS, PooledSpec, ring_rows
from latentserve.workers.layers.sparse.module import SparseLatentAttention


class PooledPlan(MlaPlan):
    def __init__(self, plain: MlaPlan, pools: Pools) -> None:
        super().__init__(plain.attention, plain.expansion)
        self.pools = pools

    def plan(self, table: PageTable) -> None:
        self.pools.plan(Tokens(table))
        super().plan(table)


class PooledLatentAttention(SparseLatentAttention):
    spec: PooledSpec

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if self.indexer:
            self.pool_gate = weights.pack(weights.read("indexer", GATE))
            self.pool_bias = weights.exact("indexer", GATE_BIAS)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> PooledPlan:
        pools = Pools(self.kernels, self.spec.pool, ring_rows(self.spec.pool), fixed)
        return PooledPlan(super().open_plan(sharded_cache, fixed), pools)

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        if not self.indexer:
            return super().forward(x, batch, cos_sin, state)
        query, query_latent = self.project_and_store(x, batch, cos_sin, state)
        index_query, key, head_weights = self.indexer.project(x, query_latent)
        rows = torch.cat([key, self.kernels.linear(x, self.pool_gate)], dim=1)
        work = functools.partial(self.pool_and_attend, state)
        mixed = batch.attend(work, self.heads * self.spec.value, rows, query, index_query, head_weights)
        return self.project_out(x, mixed)

    def pool_and_attend(self, state: LayerState, batch: Batch, rows: Tensor, *queries: Tensor) -> Tensor:
        keys, slots = batch.plans[self.kind].pools.run(rows, batch.slots, state["unpooled"], self.pool_bias)
        self.kernels.store(keys, slots, state["index"])
        return self.choose_and_attend(state, batch, *queries)
