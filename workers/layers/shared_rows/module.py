"""Attention to a window and to compressed rows, which this layer or an earlier one made and chose among."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.compressed import CompressedRows
from latentserve.kernels.reference import Partial
from latentserve.kernels.tokens import Indices, Tokens
from latentserve.kernels.types import Candidates, Capacity, PageTable
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.block import LayerContext
from latentserve.workers.layers.compressed.module import CompressedAttention, CompressedPlan, WindowAttention
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites
from latentserve.workers.layers.shared_rows.spec import Blocks, SharedRowsSpec


class TwoLevelPlan(CompressedPlan):
    """One layer picks blocks of rows. To the indexers after it, those are a token's pages."""

    rows: CompressedRows

    def __init__(self, plain: CompressedPlan, blocks: Blocks, fixed: Capacity | None) -> None:
        super().__init__(plain.window, plain.pools, plain.rows)
        assert self.rows.index
        self.kernels = self.rows.kernels
        self.blocks = blocks
        self.first_level = dataclasses.replace(self.rows.index, chosen=blocks.chosen, block=blocks.size)
        self.second_level = dataclasses.replace(self.rows.index, page_size=blocks.size)
        self.indices = Indices(self.kernels.device, fixed is not None)

    def plan(self, table: PageTable) -> None:
        """The last block is always picked, so the host knows how many rows the blocks hold."""
        super().plan(table)
        size, count = self.blocks
        rows = (Tokens(table).position + 1) // self.pools.size
        left_out = (-(-rows // size) - count).clip(min=0)
        self.lengths, self.starts = self.indices.upload(rows - left_out * size, np.arange(len(rows)) * count)

    def pick_blocks(self, query: Tensor, weights: Tensor, keys: Tensor) -> None:
        picked = self.kernels.choose_rows(query, weights, keys, self.rows.candidates, self.first_level)
        longest = min(self.rows.candidates.longest, self.blocks.size * self.blocks.chosen)
        self.candidates = Candidates(self.lengths, self.starts, picked.flatten(), longest)

    def choose_within_blocks(self, query: Tensor, weights: Tensor, keys: Tensor) -> None:
        slots = self.kernels.choose_rows(query, weights, keys, self.candidates, self.second_level)
        self.rows.attention.use_pages(slots.flatten())


class SharedRowsAttention(CompressedAttention):
    spec: SharedRowsSpec

    def __init__(self, spec: SharedRowsSpec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        matrices = ["compressor.wkv", "compressor.wgate"] if spec.pools else ["compressor.wkv"]
        self.unpooled = Linear(self.kernels, *matrices, arrange=lambda *rows: torch.cat(rows))
        self.index_key = Linear(self.kernels, "indexer.wk")

    def load(self, weights: Weights) -> None:
        WindowAttention.load(self, weights)
        spec = self.spec
        if spec.owner is None:
            self.unpooled.load(weights)
            self.index_key.load(weights)
            self.pooled_norm = weights.exact("compressor.norm")
            self.key_norm = weights.exact("indexer.k_norm")
            self.no_bias = self.pooled_norm.new_zeros(spec.ratio, spec.width)
        if spec.chooses:
            self.index_query.load(weights)
            self.head_weights.load(weights)

    def adapt(self, sites: Sites) -> None:
        """`index_key` is left out, since its rows are pools and not tokens."""
        WindowAttention.adapt(self, sites)
        adapt(sites, self.unpooled, self.index_query, self.head_weights)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> CompressedPlan:
        plain = super().open_plan(sharded_cache, fixed)
        return TwoLevelPlan(plain, self.spec.blocks, fixed) if self.spec.blocks else plain

    def project_more(self, x: Tensor, query_latent: Tensor, cos_sin: Tensor) -> list[Tensor]:
        scoring = []
        if self.spec.chooses:
            index_query = self.index_query(query_latent).view(len(x), self.spec.indexer.heads, -1)
            self.kernels.norm_and_rotate(index_query, None, 0.0, cos_sin)
            scoring = [index_query, self.head_weights(x)]
        return [*scoring, self.unpooled(x)] if self.spec.owner is None else scoring

    def attend_beyond(
        self, state: LayerState, plan: CompressedPlan, query: Tensor, recent: Tensor, *more: Tensor
    ) -> Partial:
        """A layer that does not choose finds the latest choice in the plan."""
        if self.spec.owner is None:
            self._store(state, plan, more[-1])
        if self.spec.chooses:
            self._choose(plan, more[0], more[1], state["index"])
        return plan.rows.attention.run(query, query[..., :0], state["kv"])

    def _store(self, state: LayerState, plan: CompressedPlan, rows: Tensor) -> None:
        """Write a row and its index key for each of the step's pools. The key comes from the row before it turns."""
        spec, kernels, pools = self.spec, self.kernels, plan.pools
        assert isinstance(plan.rows, CompressedRows)
        if spec.pools:
            rows, _ = pools.run(rows, pools.ring_slots, state["unpooled"], self.no_bias)
        if not len(rows):
            return
        rows = kernels.norm(rows, self.pooled_norm, spec.epsilon)
        keys = self.index_key(rows)
        kernels.norm_and_rotate(keys[:, None], self.key_norm, spec.epsilon, pools.cos_sin)
        kernels.norm_and_rotate(rows[:, None], None, 0.0, pools.cos_sin)
        plan.rows.store(rows, state["kv"])
        plan.rows.store(keys, state["index"])

    def _choose(self, plan: CompressedPlan, *scoring: Tensor) -> None:
        assert isinstance(plan.rows, CompressedRows)
        if isinstance(plan, TwoLevelPlan) and self.spec.within_blocks:
            plan.choose_within_blocks(*scoring)
            return
        plan.rows.choose(*scoring)
        if isinstance(plan, TwoLevelPlan) and self.spec.picks_blocks:
            plan.pick_blocks(*scoring)
