"""DSpark's attention. Every token of a block sees the whole block, and the window that ends just before it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.tokens import Indices
from latentserve.kernels.types import NO_SLOT, Capacity, PageTable
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.compressed.module import WindowAttention, WindowPlan
from latentserve.workers.layers.compressed.spec import DraftBlockSpec


class DraftBlockPlan(WindowPlan):
    slots: Tensor  # [blocks, window]: the rows of the sequences' rings that each block sees, or `NO_SLOT`.

    def __init__(self, spec: DraftBlockSpec, indices: Indices) -> None:
        self.spec = spec
        self.indices = indices

    def plan(self, table: PageTable) -> None:
        """Each sequence is one block. Only padding and warm-up have other lengths, and they have no state."""
        assert table.states is not None
        spec, starts = self.spec, table.query_starts.numpy()
        blocks = -(-int(starts[-1]) // spec.block)
        states = np.resize(table.states.numpy(), blocks)[:, None]
        firsts = np.resize(table.lengths.numpy() - np.diff(starts), blocks)[:, None]
        positions = firsts + np.arange(-spec.window, 0)
        is_held = (positions >= 0) & (states != NO_SLOT)
        [self.slots] = self.indices.upload(np.where(is_held, states * spec.ring + positions % spec.ring, NO_SLOT))


class DraftBlockAttention(WindowAttention[DraftBlockSpec]):
    def open_plan(self, sharded_cache: bool, fixed: Capacity | None) -> DraftBlockPlan:
        return DraftBlockPlan(self.spec, Indices(self.kernels.device, fixed is not None))

    def window_rows(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        """Make the window's rows, from DSpark's projection of the served model's hidden states."""
        rows = self.down(x)[:, self.spec.query_latent :]
        self.kernels.norm_and_rotate(rows[:, None], self.row_norm, self.spec.epsilon, cos_sin)
        return rows

    def attend(
        self, state: LayerState, batch: Batch, cos_sin: Tensor, query: Tensor, rows: Tensor, *more: Tensor
    ) -> Tensor:
        slots = batch.plans[self.kind].slots
        is_absent = slots == NO_SLOT
        window = state["window"].flatten(0, 1)[slots].masked_fill_(is_absent[..., None], 0)
        keys = torch.cat([window, self._in_blocks(rows)], dim=1)
        scores = (self._in_blocks(query) @ keys.mT).mul_(self.spec.width**-0.5)
        scores[..., : self.spec.window].masked_fill_(is_absent[:, None], -torch.inf)
        out = (scores.softmax(-1) @ keys).view(-1, *query.shape[1:])[: len(query)]
        lse = scores.logsumexp(-1).view(-1, self.heads)[: len(query)]
        return self.kernels.merge_heads((out.to(query.dtype), lse), None, self.sinks, cos_sin).flatten(1)

    def _in_blocks(self, x: Tensor) -> Tensor:
        """[tokens, ..., width] becomes [blocks, a block's vectors, width], in float32."""
        padded = F.pad(x.flatten(1).float(), (0, 0, 0, -len(x) % self.spec.block))
        return padded.reshape(len(padded) // self.spec.block, -1, self.spec.width)
