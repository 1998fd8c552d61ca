"""Attention to a window and to compressed rows, for one rank's heads. One softmax covers both, and each head's sink."""

import dataclasses
import functools
from typing import TypeVar

import torch
from torch import Tensor

from latentserve.kernels.compressed import CompressedRows, RowsInTurns
from latentserve.kernels.reference import Partial
from latentserve.kernels.tokens import Tokens
from latentserve.kernels.types import AttentionShape, Capacity, IndexShape, PageTable
from latentserve.kernels.window import Window
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext, Mixer, Plan
from latentserve.workers.layers.compressed.compressor import Compressor, RotaryPools
from latentserve.workers.layers.compressed.spec import CompressedSpec, WindowSpec
from latentserve.workers.layers.linear import Linear, adapt
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites

Spec = TypeVar("Spec", bound=WindowSpec)


class WindowPlan(Plan):
    def __init__(self, window: Window) -> None:
        self.window = window

    def plan(self, table: PageTable) -> None:
        self.window.plan(Tokens(table))


class CompressedPlan(WindowPlan):
    def __init__(self, window: Window, pools: RotaryPools, rows: CompressedRows | RowsInTurns) -> None:
        super().__init__(window)
        self.pools = pools
        self.rows = rows

    def plan(self, table: PageTable) -> None:
        tokens = Tokens(table)
        self.pools.plan(tokens)
        self.rows.plan(tokens, self.window)


class WindowAttention(Mixer[Spec]):
    def __init__(self, spec: Spec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        self.shape = AttentionShape(self.heads, spec.width, 0, 1, spec.width**-0.5, sparse=True, fp8=context.fp8_cache)
        self.groups = len(spec.own_groups(context.shard))
        self.down = Linear(self.kernels, "wq_a", "wkv", arrange=lambda *rows: torch.cat(rows))
        self.query_up = Linear(self.kernels, "wq_b")
        self.out = Linear(self.kernels, "wo_b")

    def load(self, weights: Weights) -> None:
        for linear in self.down, self.query_up, self.out:
            linear.load(weights)
        self.query_norm = weights.exact("q_norm")
        self.row_norm = weights.exact("kv_norm")
        self.head_norm = torch.ones_like(self.row_norm) if self.spec.normed_heads else None
        self.sinks = weights.exact("attn_sink", kind="")
        grouped, latent = weights.read("wo_a"), self.spec.output_latent
        by_group = (grouped[first : first + latent] for first in range(0, len(grouped), latent))
        self.group_down = weights.pack_stack(by_group, self.groups)
        # Quantized weights lose far more than attention in 16 bits does.
        self.shape = dataclasses.replace(self.shape, rounded=self.out.is_quantized)

    def adapt(self, sites: Sites) -> None:
        adapt(sites, self.down, self.query_up, self.out)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> WindowPlan:
        return WindowPlan(Window(self.kernels, self.shape, self.spec.window, self.spec.ring, fixed))

    def forward(self, x: Tensor, batch: Batch, cos_sin: Tensor, state: LayerState) -> Tensor:
        spec, kernels = self.spec, self.kernels
        query_latent, rows = self.down(x).tensor_split([spec.query_latent], dim=1)
        query_latent = kernels.norm(query_latent, self.query_norm, spec.epsilon)
        query = self.query_up(query_latent).view(len(x), self.heads, spec.width)
        kernels.norm_and_rotate(query, self.head_norm, spec.epsilon, cos_sin)
        kernels.norm_and_rotate(rows[:, None], self.row_norm, spec.epsilon, cos_sin)
        inputs = cos_sin, query, rows, *self.project_more(x, query_latent, cos_sin)
        mixed = batch.attend(functools.partial(self.attend, state), self.heads * spec.width, *inputs)
        return self.out(kernels.head_linear(mixed.view(len(x), self.groups, -1), self.group_down).flatten(1))

    def project_more(self, x: Tensor, query_latent: Tensor, cos_sin: Tensor) -> list[Tensor]:
        """Return what `attend_beyond` needs of each token."""
        return []

    def attend(
        self, state: LayerState, batch: Batch, cos_sin: Tensor, query: Tensor, rows: Tensor, *more: Tensor
    ) -> Tensor:
        plan = batch.plans[self.kind]
        recent = plan.window.gather(rows, state["window"])
        beyond = self.attend_beyond(state, plan, query, recent, *more)
        within = plan.window.attention.run(query, query[..., :0], recent)
        return self.kernels.merge_heads(within, beyond, self.sinks, cos_sin).flatten(1)

    def attend_beyond(
        self, state: LayerState, plan: CompressedPlan, query: Tensor, recent: Tensor, *more: Tensor
    ) -> Partial | None:
        """Attend to what lies outside the window."""
        return None


class CompressedAttention(WindowAttention[CompressedSpec]):
    def __init__(self, spec: CompressedSpec, context: LayerContext, kind: int) -> None:
        super().__init__(spec, context, kind)
        self.compressor = Compressor(spec, self.kernels)
        self.index_query = Linear(self.kernels, "indexer.wq_b")
        self.head_weights = Linear(self.kernels, "indexer.weights_proj")

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self.compressor.load(weights)
        if self.spec.indexer:
            self.index_query.load(weights)
            self.head_weights.load(weights)

    def adapt(self, sites: Sites) -> None:
        super().adapt(sites)
        adapt(sites, self.compressor.project, self.index_query, self.head_weights)

    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> CompressedPlan:
        spec, indexer = self.spec, self.spec.indexer
        window = super().open_plan(sharded_cache, fixed).window
        pools = RotaryPools(self.kernels, spec, fixed)
        if spec.turns > 1:
            return CompressedPlan(window, pools, RowsInTurns(self.kernels, self.shape, pools, spec.turns, fixed))
        page_rows = spec.state(self.context.shard)[0].rows
        shape = dataclasses.replace(self.shape, page_size=page_rows)
        index = None
        if indexer:
            index = IndexShape(indexer.heads, indexer.width, 0, page_rows, indexer.top_k, shape.rounded)
        return CompressedPlan(window, pools, CompressedRows(self.kernels, shape, pools, index, fixed))

    def project_more(self, x: Tensor, query_latent: Tensor, cos_sin: Tensor) -> list[Tensor]:
        """The model also scales the indexer's scores, by constants that change no choice."""
        unpooled = self.compressor.project(x)
        if not self.spec.indexer:
            return [unpooled]
        index_query = self.index_query(query_latent).view(len(x), self.spec.indexer.heads, -1)
        self.kernels.norm_and_rotate(index_query, None, 0.0, cos_sin)
        return [unpooled, index_query, self.head_weights(x)]

    def attend_beyond(
        self, state: LayerState, plan: CompressedPlan, query: Tensor, recent: Tensor, *more: Tensor
    ) -> Partial:
        unpooled, *scoring = more
        rows, *keys = self.compressor.pool(unpooled, plan.pools, state["unpooled"])
        if isinstance(plan.rows, RowsInTurns):
            plan.rows.take_turn(self.spec.turn, rows, recent, state["held"], state["kv"])
        else:
            plan.rows.store(rows, state["kv"])
            if scoring:
                plan.rows.store(keys[0], state["index"])
                plan.rows.choose(scoring[0], scoring[1], state["index"])
        return plan.rows.attention.run(query, query[..., :0], state["kv"])
