"""The kernel interface over the C kernels: bf16 or float32 weights and cache, float32 activations and sums."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cpu import build
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import Attention, AttentionShape, Capacity, Matrices, PageTable


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activations = torch.float32
        self.bf16 = dtype == torch.bfloat16
        self.native = build.load()
        self.pool = self.native.pool_open(threads)
        weakref.finalize(self, self.native.pool_close, self.pool).atexit = False
        self.scratch = torch.empty(0)

    def pack(self, matrices: Iterable[Tensor], count: int, outputs: int, inputs: int) -> Matrices:
        width = self.native.panel_width()
        panels = -(-outputs // width)
        # A bf16 panel keeps each even column beside its odd one; a float32 panel has all the even ones first.
        pairs, order = ((width // 2, 2), (0, 3, 1, 2)) if self.bf16 else ((2, width // 2), (0, 3, 2, 1))
        data = huge_empty((count, panels, inputs, *pairs), self.dtype)
        for target, matrix in zip(data, matrices, strict=True):
            padded = F.pad(matrix, (0, 0, 0, -outputs % width)) if outputs % width else matrix
            target.copy_(padded.reshape(panels, width // 2, 2, inputs).permute(order))
        return Matrices(data, count, outputs, inputs)

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self._multiply(x, 0, weight, torch.empty(x.shape[0], weight.outputs))

    def head_linear(self, x: Tensor, weights: Matrices) -> Tensor:
        return self._multiply(x, x.stride(1), weights, torch.empty(x.shape[0], weights.count, weights.outputs))

    def mlp(self, x: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        return self.linear(self._multiply(x, 0, gate_up, torch.empty(x.shape[0], down.inputs), gated=True), down)

    def _multiply(self, x: Tensor, head_stride: int, weights: Matrices, out: Tensor, gated: bool = False) -> Tensor:
        self.native.linear(
            self.pool, weights.data.data_ptr(), self.bf16, weights.count, weights.outputs, weights.inputs, gated,
            x.data_ptr(), x.shape[0], x.stride(0), head_stride, out.data_ptr(),
        )  # fmt: skip
        return out

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        x, experts, weights, out = x.contiguous(), experts.contiguous(), weights.contiguous(), torch.empty(x.shape)
        needed = experts.numel() * (down.outputs + down.inputs)
        if self.scratch.numel() < needed:
            self.scratch = huge_empty((needed,), torch.float32)
        self.native.moe(
            self.pool, gate_up.data.data_ptr(), down.data.data_ptr(), self.bf16, down.count, down.outputs, down.inputs,
            x.data_ptr(), x.shape[0], experts.data_ptr(), weights.data_ptr(), experts.shape[1],
            self.scratch.data_ptr(), out.data_ptr(),
        )  # fmt: skip
        return out

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        out, add = torch.empty(x.shape), None if add is None else add.contiguous()
        self.native.norm(
            x.data_ptr(), x.shape[0], x.stride(0), x.shape[1], None if add is None else add.data_ptr(),
            weight.data_ptr(), epsilon, out.data_ptr(),
        )  # fmt: skip
        return out

    def rotate_and_store(
        self,
        query_rope: Tensor,
        rows: Tensor,
        weight: Tensor,
        epsilon: float,
        turns: Tensor,
        slots: Tensor,
        cache: Tensor,
    ) -> None:
        tokens, heads, rope = query_rope.shape
        self.native.rotate_and_store(
            query_rope.data_ptr(), tokens, heads, query_rope.stride(0), query_rope.stride(1),
            rows.data_ptr(), rows.stride(0), weight.shape[0], rope, weight.data_ptr(), epsilon,
            turns.data_ptr(), slots.data_ptr(), cache.data_ptr(), self.bf16,
        )  # fmt: skip

    def attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> Attention:
        return CpuAttention(self, shape)

    def expanded_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # The whole sequence is one page, whose rows are [key | value] for each head.
        parts = [0, len(query)], [len(key)], [0, 1], [0]
        table = PageTable(*(torch.tensor(part, dtype=torch.int32) for part in parts))
        cache = torch.cat([key, value], dim=-1)[None]
        return self.attend(query, query[..., :0], cache, key.shape[2], value.shape[2], table, True, scale)[0]

    def attend(
        self, query: Tensor, rest: Tensor, cache: Tensor, value_offset: int, value_width: int,
        table: PageTable, causal: bool, scale: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """cache: [pages, page_size, key-value heads, width]; the query is `query` and `rest` side by side."""
        tokens, heads, _ = query.shape
        out, lse = torch.empty(tokens, heads, value_width), torch.empty(tokens, heads)
        self.native.attend(
            self.pool, query.data_ptr(), *query.stride()[:2], query.shape[2],
            rest.data_ptr(), *rest.stride()[:2], rest.shape[2], heads,
            cache.data_ptr(), cache.dtype == torch.bfloat16, *cache.shape[1:], value_offset, value_width,
            table.lengths.shape[0], table.query_starts.data_ptr(), table.lengths.data_ptr(),
            table.page_starts.data_ptr(), table.pages.data_ptr(), causal, scale, out.data_ptr(), lse.data_ptr(),
        )  # fmt: skip
        return out, lse

    def threshold(self, merit: Tensor, weights: Tensor, mass: Tensor) -> Tensor:
        merit, weights, found = merit.contiguous(), weights.contiguous(), mass.clone()
        self.native.threshold(self.pool, merit.data_ptr(), weights.data_ptr(), *merit.shape, found.data_ptr())
        return found

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        logits, keys, drawn = logits.contiguous(), keys.contiguous(), torch.empty(len(logits), dtype=torch.int64)
        self.native.draw(self.pool, logits.data_ptr(), *logits.shape, keys.data_ptr(), drawn.data_ptr())
        return drawn


class CpuAttention:
    def __init__(self, kernels: CpuKernels, shape: AttentionShape) -> None:
        self.kernels, self.shape = kernels, shape

    def plan(self, table: PageTable, causal: bool) -> None:
        self.table, self.causal = table, causal

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.shape
        return self.kernels.attend(
            query, query_rope, cache.unsqueeze(2), 0, shape.latent, self.table, self.causal, shape.scale
        )


def huge_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Ask for huge pages where the system has them: streaming weights through small ones thrashes the TLB."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
