"""The kernel interface over the Triton kernels. Dense matmuls stay with cuBLAS, unless they are quantized."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from latentserve.kernels.cuda import compressed, depth, hyper, indexer, low_rank, matmul, pooling
from latentserve.kernels.cuda import experts as grouped
from latentserve.kernels.cuda import rows as by_row
from latentserve.kernels.cuda.attention import TritonAttention
from latentserve.kernels.cuda.chip import Chip, block
from latentserve.kernels.cuda.delta_rule import delta_rule, fla_delta_rule
from latentserve.kernels.cuda.kda import TritonKda
from latentserve.kernels.cuda.pdl import has_pdl
from latentserve.kernels.cuda.samples import Samples
from latentserve.kernels.cuda.selection import BY_TOKENS, Candidate, Kind, Selection
from latentserve.kernels.fast_paths import Operation
from latentserve.kernels.formats import FP8
from latentserve.kernels.hyper import HyperConnection
from latentserve.kernels.kda import Kda, KdaShape
from latentserve.kernels.reference import Kernels, Partial
from latentserve.kernels.types import (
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

# The kinds of operation that may have fast paths.
MATMULS = "products"
EXPERTS = "experts"
ATTENTION = "paged attention"
SPARSE_ATTENTION = "sparse attention"
PREFILL_ATTENTION = "expanded prefill"
DELTA_RULE = "chunked delta rule"
TOP_K = "top-k"
TOP_P = "top-p"
# FP8 quantization changes an input by 2.7% on average. An expert quantizes twice, and SwiGLU multiplies two results.
FP8_MATMUL_ERROR = 0.04
FP8_EXPERTS_ERROR = 0.08


class TritonKernels(Kernels):
    name = "triton"
    graph_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 384, 512)
    # Above the largest size, launching a step takes less time than running it.
    prefill_graph_sizes = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, 1536, 1792, 2048, 2304)
    joins_shared_expert = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None, fp8_activations: bool = True
    ) -> None:
        """`fp8_activations` lets fast paths quantize activations to FP8 where the weights are FP8."""
        super().__init__(device, dtype)
        self.chip = chip or Chip.of(device)
        self.graph_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.fp8_activations = fp8_activations and self.chip.capability >= 89 and dtype.itemsize == 2
        self.selection = Selection(self._kinds())
        if self.fp8_activations:
            self._offer_fp8_matmuls()
        if importlib.util.find_spec("fla") and dtype.itemsize == 2:
            self._offer_fla()

    def operations(self, most_tokens: int) -> list[Operation]:
        return self.selection.operations(most_tokens)

    def prove(self) -> None:
        """Launch one kernel, so that Triton builds its launcher now and not after the weights have loaded."""
        if self.device.type == "cuda":
            x = torch.ones(1, 16, dtype=self.dtype, device=self.device)
            self.norm(x, x[0].float(), 1e-6)

    def record(self, forward: Callable[[], None]) -> Callable[[], None]:
        if self.graph_pool is None:
            return forward
        forward()  # Compiling kernels and opening NCCL's connections cannot be captured.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and Ray have threads of their own, whose CUDA calls must not spoil the capture.
        with torch.cuda.graph(graph, self.graph_pool, capture_error_mode="thread_local"):
            forward()
        return graph.replay

    def arrange_gated(self, gate_up: Matrices) -> Matrices:
        """Put up and gate rows in two halves, as FlashInfer needs. Our kernels read that too, so either can serve."""
        if matmul.is_packed(gate_up.format):
            return gate_up
        rows = torch.arange(gate_up.outputs, device=self.device).view(-1, 2).T.flip(0).flatten()
        for matrix in gate_up.data:
            matrix.copy_(matrix[rows])
        parts = {name: part[..., rows] for name, part in gate_up.parts.items()}
        return dataclasses.replace(gate_up, parts=parts, halves=True)

    def pack_gate(self, gate: Tensor) -> Tensor:
        """Keep the router in 16 bits if that loses nothing, as in nearly every checkpoint. Sums stay in float32."""
        if self.has_fixed_layouts:
            return gate
        narrow = gate.to(self.dtype)
        return narrow if gate.is_meta or torch.equal(narrow.float(), gate) else gate

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        shape = weight.outputs, weight.inputs, weight.format, weight.block_scales is None
        return self.selection.kernel(MATMULS, variant_of(weight), shape, len(x), weight)(x, weight)

    def plain_linear(self, x: Tensor, weight: Matrices) -> Tensor:
        return self.head_linear(x[:, None], weight)[:, 0] if weight.format else super().linear(x, weight)

    def head_linear(self, x: Tensor, weights: Matrices) -> Tensor:
        return matmul.head_linear(x, weights, self.chip) if weights.format else super().head_linear(x, weights)

    def mlp(self, x: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        return self.linear(self.activate(self.linear(x, gate_up), gate_up.activation, gate_up.halves), down)

    def activate(self, x: Tensor, activation: Activation, halves: bool = False) -> Tensor:
        width, (gating, *limits) = x.shape[1] // 2, activation
        out = x.new_empty(len(x), width)
        by_row.activate[len(x), triton.cdiv(width, 1024)](x, out, width, 1024, halves, int(gating), *limits)
        return out

    def add_low_rank(self, y: Tensor, x: Tensor, factors: Factors, slots: Tensor, picks: Tensor | None = None) -> None:
        low_rank.add_low_rank(y, x, factors, slots, picks)

    def expert_linear(self, x: Tensor, experts: Tensor, matrices: Matrices) -> Tensor:
        out = grouped.Pairs(experts, matrices.count).multiply(x.flatten(0, 1), matrices, self.chip)
        return out.unflatten(0, experts.shape)

    def mix_experts(self, results: Tensor, experts: Tensor, weights: Tensor, count: int) -> Tensor:
        return grouped.mix_experts(results, experts, weights, count)

    def route(
        self, x: Tensor, gate: Tensor, bias: Tensor, routing: Routing, given: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        x = x.to(gate.dtype)
        if gate.dtype == torch.float32 and not self.deterministic:
            logits = F.linear(x, gate)
        else:
            logits = matmul.head_linear(x[:, None], Matrices(gate, 1, *gate.shape), self.chip, torch.float32)[:, 0]
        return grouped.route(logits if offsets is None else logits.add_(offsets), bias, routing, given)

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        operands = experts.shape[1], gate_up, down
        shape = experts.shape[1], down.count, down.outputs, down.inputs, gate_up.format, down.format
        kernel = self.selection.kernel(EXPERTS, variant_of(gate_up), (*shape, gate_up.activation), len(x), *operands)
        return kernel(x, experts, weights, gate_up, down)

    def plain_moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        return grouped.moe(x, experts, weights, gate_up, down, self.chip)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        out, width, add = x.new_empty(x.shape), x.shape[1], None if add is None else add.contiguous()
        by_row.norm[(len(x),)](
            x, x.stride(0), add, weight, out, width, epsilon, block(width), launch_pdl=has_pdl(self.chip), num_warps=8
        )
        return out

    def read_streams(
        self, rows: Tensor, connection: HyperConnection, update: Tensor | None, pending: Tensor | None,
        lagging: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        return hyper.read_streams(rows, connection, None if update is None else update.contiguous(), pending, lagging)

    def attend_over_depth(
        self, sums: Tensor, query: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None
    ) -> Tensor:
        tokens, count, width = sums.shape
        out, add = sums.new_empty(tokens, width), None if add is None else add.contiguous()
        depth.attend_over_depth[(tokens,)](
            sums, sums.stride(0), count, add, query, weight, out, width, epsilon, block(width), num_warps=16
        )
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
        latent = rows.shape[1] // groups - rope
        by_row.rotate_and_store[(tokens,)](
            query_rope, *query_rope.stride()[:2], heads, rows, rows.stride(0), weight, epsilon, cos_sin, slots, cache,
            latent, block(latent), rope, block(rope), groups, launch_pdl=has_pdl(self.chip),
        )  # fmt: skip

    def attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        kind = SPARSE_ATTENTION if shape.sparse else ATTENTION
        return self.selection.kernel(kind, "", shape, 0, shape)(shape, fixed)

    def plain_attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        return TritonAttention(shape, self.device, self.dtype, self.chip, fixed)

    def prefill_attention(self, shape: PrefillShape) -> PrefillAttention:
        return self.selection.kernel(PREFILL_ATTENTION, "", shape, 0, shape)(shape)

    def kda(self, shape: KdaShape, fixed: Capacity | None = None) -> Kda:
        return TritonKda(shape, self.device, fixed, lambda: self.selection.kernel(DELTA_RULE, "", shape, 0, shape))

    def top_k(self, logits: Tensor, count: Tensor) -> Tensor:
        return self.selection.kernel(TOP_K, "", logits.shape[1], 0, logits.shape[1])(logits, count)

    def top_p(self, logits: Tensor, mass: Tensor) -> Tensor:
        return self.selection.kernel(TOP_P, "", logits.shape[1], 0, logits.shape[1])(logits, mass)

    def choose_rows(
        self, query: Tensor, weights: Tensor, keys: Tensor, candidates: Candidates, shape: IndexShape
    ) -> Tensor:
        return indexer.choose_rows(query, weights, keys, candidates, shape, self.chip)

    def pool_rows(
        self, rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        return pooling.pool_rows(rows, slots, rings, members, bias)

    def norm_and_rotate(self, x: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor) -> None:
        compressed.norm_and_rotate(x, weight, epsilon, cos_sin)

    def copy_rows(self, source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
        compressed.copy_rows(source, source_slots, target, target_slots)

    def merge_heads(self, first: Partial, second: Partial | None, sinks: Tensor, cos_sin: Tensor) -> Tensor:
        return compressed.merge_heads(first, second, sinks, cos_sin)

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        drawn = logits.new_empty(len(logits), dtype=torch.int64)
        by_row.draw[(len(logits),)](logits.contiguous(), keys.contiguous(), drawn, logits.shape[1], 4096, num_warps=16)
        return drawn

    def _kinds(self) -> list[Kind]:
        samples = Samples(self.device, self.dtype)
        return [
            Kind(MATMULS, "triton or cuBLAS", self.plain_linear, samples.linear, BY_TOKENS),
            Kind(EXPERTS, "triton", self.plain_moe, samples.experts, BY_TOKENS),
            Kind(ATTENTION, "triton", self.plain_attention, samples.attention),
            Kind(SPARSE_ATTENTION, "triton", self.plain_attention, samples.sparse_attention),
            Kind(PREFILL_ATTENTION, "torch", super().prefill_attention, samples.prefill_attention),
            Kind(DELTA_RULE, "triton", delta_rule, samples.delta_rule),
            Kind(TOP_K, "torch", super().top_k, samples.top_k),
            Kind(TOP_P, "torch", super().top_p, samples.top_p),
        ]

    def _offer_fla(self) -> None:
        def compiles_anew(tokens: int) -> bool:
            return tokens.bit_count() == 1  # It fuses fewer of its kernels as the count of chunks doubles.

        fla = Candidate("flash-linear-attention", fla_delta_rule, lambda _: True, compiles_anew=compiles_anew)
        self.selection.candidates[DELTA_RULE].append(fla)

    def _offer_fp8_matmuls(self) -> None:
        def takes_matmul(weight: Matrices) -> bool:
            return weight.format == FP8 and repays_rounding(weight)

        def takes_experts(chosen: int, gate_up: Matrices, down: Matrices) -> bool:
            return gate_up.format == down.format == FP8

        linear = functools.partial(matmul.fp8_linear, chip=self.chip)
        moe = functools.partial(grouped.moe, chip=self.chip, fp8_activations=True)
        candidates = self.selection.candidates
        candidates[MATMULS].append(Candidate("triton in FP8", linear, takes_matmul, FP8_MATMUL_ERROR))
        candidates[EXPERTS].append(Candidate("triton in FP8", moe, takes_experts, FP8_EXPERTS_ERROR))


def repays_rounding(weight: Matrices) -> bool:
    """With one output tile, quantizing the inputs reads as much as the matmul, and a row's error varies most."""
    return weight.outputs > 128


def variant_of(weights: Matrices) -> str:
    format = weights.format
    return "floats" if format is None else "FP8" if format.e4m3 else f"{format.bits} bits"
