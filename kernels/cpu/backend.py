"""The kernel interface over the C kernels, with float32 activations and sums.

Except in float32, a matmul rounds its activations: to 8 bits for quantized weights, and to bf16 for FP8 weights
if the processor multiplies bf16.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from latentserve.kernels.cpu import TAPED_BATCHES, build, codecs, panels
from latentserve.kernels.cpu.attention import CACHE_TYPES, CpuAttention, CpuPrefill, part
from latentserve.kernels.cpu.kda import CpuKda
from latentserve.kernels.cpu.panels import huge_empty
from latentserve.kernels.cpu.results import Results
from latentserve.kernels.cpu.tape import Tape
from latentserve.kernels.cpu.tuning import Tuner
from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.kernels.hyper import HyperConnection
from latentserve.kernels.kda import Kda, KdaShape
from latentserve.kernels.quantized import Quantized, Weight
from latentserve.kernels.reference import Kernels, Partial
from latentserve.kernels.stacks import empty_order
from latentserve.kernels.types import (
    UNGATED,
    Activation,
    AttentionShape,
    Candidates,
    Capacity,
    Factors,
    IndexShape,
    Matrices,
    PagedAttention,
    PrefillAttention,
    PrefillShape,
    Routing,
)


class CpuKernels(Kernels):
    name = "cpu"
    graph_sizes = TAPED_BATCHES
    max_expanded_keys = 2048  # Larger parts would be fresh memory each time, and fault on every page.

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activations = torch.float32
        self.bf16 = dtype == torch.bfloat16
        self.native = build.load()
        self.bf16_attention = self.bf16 and bool(self.native.attends_in_bf16())
        self.pool = self.native.pool_open(threads)
        weakref.finalize(self, self.native.pool_close, self.pool).atexit = False
        self.tuner = Tuner(self.native, self.pool, threads)
        self.packer = panels.Packer(self.native, self.pool)
        self.scratch = torch.empty(0)
        self.results = Results()
        self.codecs: dict[WeightFormat, int] = {}

    def record(self, forward: Callable[[], None]) -> Callable[[], None]:
        return Tape(self.native, forward).replay

    def idle_memory(self) -> list[Tensor]:
        return [self.scratch, *(torch.frombuffer(block, dtype=torch.uint8) for block in self.results.free)]

    def pack_into(self, weights: Iterable[Tensor]) -> None:
        self.packer.reuse(weights)

    def new_table(self, rows: int, width: int) -> Tensor:
        return self.packer.empty((rows, width), self.dtype)

    def pack_pairs(self, pairs: Iterable[tuple[Weight, Weight]], count: int, first: Weight) -> Matrices:
        width, (rows, inputs) = self.native.panel_width(), first.shape
        if isinstance(first, Quantized) or count == 1 or 2 * rows % width or inputs % panels.CHUNK:
            return super().pack_pairs(pairs, count, first)
        data = self.packer.pack_pairs(pairs, (count, 2 * rows // width, inputs, width), self.dtype)
        return Matrices(data, count, 2 * rows, inputs)

    def pack(
        self, matrices: Iterable[Weight], count: int, outputs: int, inputs: int, format: WeightFormat | None = None
    ) -> Matrices:
        width = self.native.panel_width()
        if format is None or format == FP8:
            data = self.packer.pack(matrices, count, outputs, inputs, format or self.dtype, not self.has_fixed_layouts)
            return Matrices(data, count, outputs, inputs, format)
        if format not in self.codecs:
            self.codecs[format] = codecs.load(format)
        codec = self.codecs[format]
        data = self.packer.empty((count, -(-outputs // width), self.native.packed_bytes(codec, inputs)), torch.uint8)
        order = empty_order(format, count, inputs, self.device)
        for number, (target, matrix) in enumerate(zip(data, matrices, strict=True)):
            assert isinstance(matrix, Quantized) and matrix.format == format and matrix.shape == (outputs, inputs)
            parts = codecs.dense_parts(matrix)
            addresses = [None if each is None else each.data_ptr() for each in parts]
            self.native.pack(self.pool, codec, *addresses, outputs, inputs, target.data_ptr())
            if matrix.order is not None:
                order["order"][number] = matrix.order
        if self.bf16:
            self.tuner.note_weights(codec, data.nbytes)
        return Matrices(data, count, outputs, inputs, format, order)

    def _stored(self, weights: Matrices) -> tuple[int, int, int | None]:
        """Return a stack's address, its layout as vector.h numbers it, and its codec."""
        if weights.format in self.codecs:
            layout = codecs.ROUNDED if self.bf16 else codecs.WIDENED
            return weights.data.data_ptr(), layout, self.codecs[weights.format]
        if weights.format == FP8 and self.bf16:
            return weights.data.data_ptr(), panels.FP8_AS_BF16, None
        return weights.data.data_ptr(), panels.LAYOUTS[weights.format or weights.data.dtype], None

    def lookup(self, rows: Tensor, table: Matrices) -> Tensor:
        rows = rows.long().contiguous()
        out = torch.empty(len(rows), table.inputs)
        data, _, codec = self._stored(table)
        self.native.lookup(
            self.pool, codec, data, table.outputs, table.inputs, rows.data_ptr(), len(rows), out.data_ptr()
        )
        return out

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self._multiply(x, 0, weight, self.results.new(x.shape[0], weight.outputs))

    def head_linear(self, x: Tensor, weights: Matrices) -> Tensor:
        return self._multiply(x, x.stride(1), weights, self.results.new(x.shape[0], weights.count, weights.outputs))

    def mlp(self, x: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        between = self._scratch(x.shape[0] * down.inputs).view(x.shape[0], down.inputs)
        return self.linear(self._multiply(x, 0, gate_up, between, gated=True), down)

    def _scratch(self, size: int) -> Tensor:
        """Return memory that the next kernel uses again. A new tensor this large would fault on every page."""
        if self.scratch.numel() < size:
            self.scratch = huge_empty((size,), torch.float32)
        return self.scratch[:size]  # A tape keeps this view alive, though a larger step replaces the whole.

    def _multiply(self, x: Tensor, head_stride: int, weights: Matrices, out: Tensor, gated: bool = False) -> Tensor:
        if "order" in weights.parts:
            x, head_stride = self._reorder(x, head_stride, weights), weights.inputs
        self.native.linear(
            self.pool, *self._stored(weights), weights.count, weights.outputs, weights.inputs,
            *(weights.activation if gated else UNGATED),
            x.data_ptr(), x.shape[0], x.stride(0), head_stride, out.data_ptr(),
        )  # fmt: skip
        return out

    def _reorder(self, x: Tensor, head_stride: int, weights: Matrices, picks: Tensor | None = None) -> Tensor:
        """Return [tokens, matrices, inputs]: a row for each of the matrices that a token picks, or for all of them."""
        out = torch.empty(len(x), weights.count if picks is None else picks.shape[1], weights.inputs)
        self.native.reorder(
            self.pool, x.data_ptr(), len(x), x.stride(0), head_stride, out.shape[1],
            None if picks is None else picks.data_ptr(), weights.parts["order"].data_ptr(), weights.count,
            weights.inputs, out.data_ptr(),
        )  # fmt: skip
        return out

    def route(
        self, x: Tensor, gate: Tensor, bias: Tensor, routing: Routing, given: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        experts, weights = torch.empty(len(x), routing.chosen, dtype=torch.int32), torch.empty(len(x), routing.chosen)
        self.native.route(
            self.pool, x.data_ptr(), len(x), x.stride(0), gate.data_ptr(), bias.data_ptr(), *gate.shape,
            routing.chosen, routing.groups, routing.groups_chosen, routing.best_per_group, routing.scoring,
            routing.normalize, routing.scale, None if given is None else given.data_ptr(),
            None if offsets is None else offsets.data_ptr(), experts.data_ptr(), weights.data_ptr(),
        )  # fmt: skip
        return experts, weights

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        if "order" not in gate_up.parts:
            return self._moe(x, experts, weights, gate_up, down)
        # Each expert has its own order of inputs, so each of a token's picks is run as a token.
        rows = self._reorder(x, 0, gate_up, experts.contiguous()).flatten(0, 1)
        results = self._moe(rows, experts.reshape(-1, 1), weights.reshape(-1, 1), gate_up, down)
        return results.unflatten(0, experts.shape).sum(1)

    def _moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        x, experts, weights, out = x.contiguous(), experts.contiguous(), weights.contiguous(), torch.empty(x.shape)
        scratch = self._scratch(experts.numel() * (down.outputs + down.inputs))
        self.native.moe(
            self.pool, *self._stored(gate_up), *self._stored(down),
            down.count, down.outputs, down.inputs, *gate_up.activation, x.data_ptr(), x.shape[0],
            experts.data_ptr(), weights.data_ptr(), experts.shape[1], scratch.data_ptr(), out.data_ptr(),
        )  # fmt: skip
        return out

    def add_low_rank(self, y: Tensor, x: Tensor, factors: Factors, slots: Tensor, picks: Tensor | None = None) -> None:
        strided = (word for each in (y, x, factors.a, factors.b) for word in (each.data_ptr(), *each.stride()[:2]))
        self.native.add_low_rank(
            self.pool, *strided, factors.ranks.data_ptr(), slots.data_ptr(),
            None if picks is None else picks.data_ptr(), *y.shape[:2], *factors.a.shape[1:], y.shape[2], self.bf16,
        )  # fmt: skip

    def activate(self, x: Tensor, activation: Activation, halves: bool = False) -> Tensor:
        out = self.results.new(len(x), x.shape[1] // 2)
        self.native.activate_rows(self.pool, *activation, x.data_ptr(), *out.shape, out.data_ptr())
        return out

    def expert_linear(self, x: Tensor, experts: Tensor, matrices: Matrices) -> Tensor:
        if "order" in matrices.parts:
            x = self._reorder(x, x.stride(1) if x.shape[1] > 1 else 0, matrices, experts)
        out = self.results.new(*experts.shape, matrices.outputs)
        self.native.expert_linear(
            self.pool, *self._stored(matrices), matrices.count, matrices.outputs, matrices.inputs,
            x.data_ptr(), len(x) * x.shape[1], experts.shape[1] // x.shape[1], experts.data_ptr(), experts.numel(),
            out.data_ptr(),
        )  # fmt: skip
        return out

    def mix_experts(self, results: Tensor, experts: Tensor, weights: Tensor, count: int) -> Tensor:
        out = torch.empty(len(results), results.shape[2])
        addresses = (each.data_ptr() for each in (experts, weights, results))
        self.native.mix_experts(self.pool, *addresses, *results.shape, count, out.data_ptr())
        return out

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape)
        add = None if add is None else add.contiguous()
        self.native.norm(
            self.pool, x.data_ptr(), x.shape[0], x.stride(0), x.shape[1], None if add is None else add.data_ptr(),
            weight.data_ptr(), epsilon, out.data_ptr(),
        )  # fmt: skip
        return out

    def read_streams(
        self, rows: Tensor, connection: HyperConnection, update: Tensor | None, pending: Tensor | None,
        lagging: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        streams, hidden = connection.streams, len(connection.norm)
        x, coefficients = torch.empty(len(rows), hidden), torch.empty(len(rows), streams * (streams + 1))
        update = None if update is None else update.contiguous()
        inputs = update, pending, lagging, connection.projection, connection.bias, connection.norm
        self.native.read_streams(
            self.pool, rows.data_ptr(), len(rows), streams, hidden,
            *(None if each is None else each.data_ptr() for each in inputs),
            connection.norm_epsilon, connection.epsilon, connection.rounds, x.data_ptr(), coefficients.data_ptr(),
        )  # fmt: skip
        return x, coefficients

    def attend_over_depth(
        self, sums: Tensor, query: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None
    ) -> Tensor:
        tokens, count, width = sums.shape
        out, add = torch.empty(tokens, width), None if add is None else add.contiguous()
        self.native.attend_over_depth(
            self.pool, sums.data_ptr(), tokens, sums.stride(0), count, width, None if add is None else add.data_ptr(),
            query.data_ptr(), weight.data_ptr(), epsilon, out.data_ptr(),
        )  # fmt: skip
        return out

    def rotate_and_store(
        self,
        query_rope: Tensor,
        rows: Tensor,
        weight: Tensor | None,
        epsilon: float,
        cos_sin: Tensor,
        slots: Tensor,
        cache: Tensor,
        groups: int = 1,
    ) -> None:
        tokens, heads, rope = query_rope.shape
        self.native.rotate_and_store(
            self.pool, query_rope.data_ptr(), tokens, heads, query_rope.stride(0), query_rope.stride(1),
            rows.data_ptr(), rows.stride(0), rows.shape[1] // groups, rope,
            None if weight is None else weight.data_ptr(), epsilon,
            cos_sin.data_ptr(), slots.data_ptr(), cache.data_ptr(), CACHE_TYPES[cache.dtype], groups,
        )  # fmt: skip

    def plain_attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        return CpuAttention(self.native, self.pool, self.bf16_attention, shape, fixed, self.deterministic, self.results)

    def prefill_attention(self, shape: PrefillShape) -> PrefillAttention:
        return CpuPrefill(self.native, self.pool, self.bf16_attention, shape)

    def expansion_cost(self, shape: PrefillShape) -> float:
        return 1.75 if self.bf16_attention and shape.rounded else 1.0  # As timed on DeepSeek-V2-Lite's shape.

    def choose_rows(
        self, query: Tensor, weights: Tensor, keys: Tensor, candidates: Candidates, shape: IndexShape
    ) -> Tensor:
        slots = torch.empty(len(query), shape.chosen, dtype=torch.int32)
        self.native.choose_rows(
            self.pool, query.data_ptr(), len(query), *query.stride()[:2], weights.data_ptr(), weights.stride(0),
            shape.heads, shape.latent, shape.latent + shape.rope, shape.chosen, shape.block,
            keys.data_ptr(), CACHE_TYPES[keys.dtype], shape.page_size,
            candidates.lengths.data_ptr(), candidates.page_starts.data_ptr(), candidates.pages.data_ptr(),
            self.bf16_attention and shape.rounded, slots.data_ptr(),
        )  # fmt: skip
        return slots

    def kda(self, shape: KdaShape, fixed: Capacity | None = None) -> Kda:
        return CpuKda(self.native, self.pool, shape, fixed)

    def pool_rows(
        self, rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        pooled, pooled_slots = torch.empty(len(members), bias.shape[1]), slots.new_empty(len(members))
        self.native.pool_rows(
            self.pool, rows.data_ptr(), rows.stride(0), bias.shape[1], slots.data_ptr(), rings.data_ptr(),
            members.data_ptr(), *members.shape, bias.data_ptr(), pooled.data_ptr(), pooled_slots.data_ptr(),
        )  # fmt: skip
        return pooled, pooled_slots

    def norm_and_rotate(self, x: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor) -> None:
        self.native.norm_and_rotate(
            self.pool, *part(x), *x.shape[:2], None if weight is None else weight.data_ptr(), epsilon,
            cos_sin.data_ptr(), 2 * cos_sin.shape[1],
        )  # fmt: skip

    def copy_rows(self, source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
        addresses = (each.data_ptr() for each in (source, source_slots, target, target_slots))
        self.native.copy_rows(self.pool, *addresses, len(target_slots), target.shape[2] * target.itemsize)

    def merge_heads(self, first: Partial, second: Partial | None, sinks: Tensor, cos_sin: Tensor) -> Tensor:
        inputs = *first, *(second or (None, None)), sinks, cos_sin
        addresses = (None if each is None else each.data_ptr() for each in inputs)
        self.native.merge_heads(self.pool, *addresses, *first[0].shape, 2 * cos_sin.shape[1])
        return first[0]

    def threshold(self, merit: Tensor, weights: Tensor, mass: Tensor) -> Tensor:
        merit, weights, found = merit.contiguous(), weights.contiguous(), mass.clone()
        self.native.threshold(self.pool, merit.data_ptr(), weights.data_ptr(), *merit.shape, found.data_ptr())
        return found

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        logits, keys, drawn = logits.contiguous(), keys.contiguous(), torch.empty(len(logits), dtype=torch.int64)
        self.native.draw(self.pool, logits.data_ptr(), *logits.shape, keys.data_ptr(), drawn.data_ptr())
        return drawn
