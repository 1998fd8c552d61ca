"""The kernel interface, written in plain torch. Every other backend overrides it and is tested against it.

Inputs may be views, as long as their last dimension is dense.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from latentserve.kernels import hyper, pooling, stacks
from latentserve.kernels.cache_rows import from_stored, to_stored
from latentserve.kernels.fast_paths import Operation
from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.hyper import HyperConnection
from latentserve.kernels.kda import Kda, KdaShape, ReferenceKda
from latentserve.kernels.prefill import PlainPrefill
from latentserve.kernels.quantized import Weight, alternate, dequantize, format_of
from latentserve.kernels.types import (
    NO_SLOT,
    Activation,
    AttentionShape,
    Candidates,
    Capacity,
    Factors,
    Gating,
    IndexShape,
    Matrices,
    PagedAttention,
    PageTable,
    PrefillAttention,
    PrefillShape,
    Routing,
    Scoring,
)

# Not cuDNN's attention, which makes a plan for every new length of prompt.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The methods that compute. The others prepare weights, or combine these.
OPERATIONS = (
    "lookup", "linear", "head_linear", "norm", "mlp", "route", "moe", "rotate_and_store", "plain_attention",
    "prefill_attention", "choose_rows", "pool_rows", "read_streams", "attend_over_depth", "norm_and_rotate",
    "copy_rows", "merge_heads", "kda", "threshold", "draw", "add_low_rank", "activate", "expert_linear", "mix_experts",
)  # fmt: skip
Partial = tuple[Tensor, Tensor]  # The output of an `Attention` and its log-sum-exp.


class Kernels:
    name = "reference"
    graph_sizes: tuple[int, ...] = ()  # The decode batch sizes that get a graph. Others are padded up to one.
    prefill_graph_sizes: tuple[int, ...] = ()  # The token counts that get a prefill graph.
    max_expanded_keys = 1 << 30  # Latent attention expands a longer context in parts.
    deterministic = False  # Whether a token's results are the same bits in any batch and any chunk.
    joins_shared_expert = False  # Whether a shared expert is faster as one more routed expert. See `Routing.shared`.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # The dtype of the weights and the cache.
        self.activations = dtype
        self.has_fixed_layouts = False

    def fix_layouts(self) -> None:
        """Let no layout depend on the weights' values or change after loading, so that new weights fit in place."""
        self.has_fixed_layouts = True

    def record(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Return a faster way to repeat `forward`, whose inputs and outputs must never move."""
        return forward

    def idle_memory(self) -> list[Tensor]:
        """Return the memory that is kept only so that the next step need not allocate it. Its contents may be lost."""
        return []

    def operations(self, most_tokens: int) -> list[Operation]:
        """Return the operations that have run so far and that may have several kernels."""
        return []

    def fallbacks(self) -> list[str]:
        """The operations for which this backend has no kernel of its own, and so uses the reference's."""
        own = type(self)
        return [name for name in OPERATIONS if own is not Kernels and getattr(own, name) is getattr(Kernels, name)]

    # Linear layers and embeddings.

    def pack_into(self, weights: Iterable[Tensor]) -> None:
        """Let the next calls of `pack` and `new_table` reuse these tensors, by repeating those that made them."""

    def new_table(self, rows: int, width: int) -> Tensor:
        """Allocate weights that are not packed."""
        return torch.empty(rows, width, dtype=self.dtype, device=self.device)

    def pack_pairs(self, pairs: Iterable[tuple[Weight, Weight]], count: int, first: Weight) -> Matrices:
        """Pack matrices whose rows come from a pair in alternation. `first` is the first pair's first."""
        outputs, inputs = first.shape
        return self.pack(itertools.starmap(alternate, pairs), count, 2 * outputs, inputs, format_of(first))

    def pack(
        self, matrices: Iterable[Weight], count: int, outputs: int, inputs: int, format: WeightFormat | None = None
    ) -> Matrices:
        """Take weights, all of that format, one at a time, so that loading never holds a second copy of the stack."""
        if format:
            return stacks.pack(matrices, count, outputs, inputs, format, self.device)
        data = torch.empty(count, outputs, inputs, dtype=self.dtype, device=self.device)
        for number, matrix in enumerate(matrices):
            data[number].copy_(dequantize(matrix))
        return Matrices(data, count, outputs, inputs)

    def lookup(self, rows: Tensor, table: Matrices) -> Tensor:
        """Look up rows [tokens] of a matrix that is quantized, though not to FP8. A row out of range gives zeros."""
        if not table.outputs:
            return torch.zeros(len(rows), table.inputs, dtype=self.activations, device=self.device)
        inside = rows.clamp(0, table.outputs - 1)
        found = stacks.dequantize(table, 0, inside)
        return (found * (inside == rows)[:, None]).to(self.activations)

    def linear(self, x: Tensor, weight: Matrices) -> Tensor:
        """Map x [tokens, inputs] to [tokens, outputs]."""
        return matmul(x, weight, 0)

    def head_linear(self, x: Tensor, weights: Matrices) -> Tensor:
        """Map x [tokens, heads, inputs] to [tokens, heads, outputs], each head through its own matrix."""
        if weights.format:
            return torch.stack([matmul(x[:, head], weights, head) for head in range(weights.count)], dim=1)
        out = x.new_empty(len(x), weights.count, weights.outputs)
        torch.bmm(x.transpose(0, 1), weights.data.mT, out=out.transpose(0, 1))
        return out

    def sigmoid(self, x: Tensor) -> Tensor:
        """Return the sigmoid of each element. The result may reuse `x`."""
        return x.sigmoid_()

    # The residual stream.

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None) -> Tensor:
        """RMS norm of [tokens, width] by a float32 weight. `add` is first added to `x`, in place."""
        if add is not None:
            x += add
        return F.rms_norm(x.float(), weight.shape, weight, epsilon).to(x.dtype)

    def read_streams(
        self, rows: Tensor, connection: HyperConnection, update: Tensor | None, pending: Tensor | None,
        lagging: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """See `hyper.read`. An `update` is first written to the dense `rows`, by its `pending` coefficients."""
        if update is not None and pending is not None:
            hyper.write(rows, update, pending)
        return hyper.read(rows, connection, lagging)

    def attend_over_depth(
        self, sums: Tensor, query: Tensor, weight: Tensor, epsilon: float, add: Tensor | None = None
    ) -> Tensor:
        """Mix each token's sums by a softmax of query . rms_norm(sum), and return the mix's `norm` by `weight`.

        sums: [tokens, count, width], dense within a token. `add` is first added to each token's first sum, in place.
        """
        if add is not None:
            sums[:, 0] += add
        wide = sums.float()
        shares = (F.rms_norm(wide, query.shape, None, epsilon) @ query).softmax(-1)
        return F.rms_norm((shares[..., None] * wide).sum(1), weight.shape, weight, epsilon).to(sums.dtype)

    # MLPs and experts.

    def arrange_gated(self, gate_up: Matrices) -> Matrices:
        """Prepare gate and up matrices for use by `mlp` or `moe` only. This may reorder the rows in place."""
        return gate_up

    def mlp(self, x: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        """A gated MLP. Gate and up rows alternate in `gate_up`."""
        return self.linear(activate(self.linear(x, gate_up), gate_up.activation), down)

    def pack_gate(self, gate: Tensor) -> Tensor:
        """A router's float32 matrix, as `route` takes it."""
        return gate

    def route(
        self, x: Tensor, gate: Tensor, bias: Tensor, routing: Routing, given: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Return each token's experts (int32) and their weights (float32), both [tokens, chosen].

        gate: [experts, hidden], from `pack_gate`; bias: [experts] in float32. If the experts are `given`, as the
        result has them, they are only weighed. `offsets` [tokens, experts], in float32, are added to the logits.
        """
        logits = F.linear(x.float(), gate) + (0 if offsets is None else offsets)
        if routing.scoring == Scoring.SQRT_SOFTPLUS:
            scores = F.softplus(logits).sqrt()
        else:
            scores = logits.sigmoid() if routing.scoring == Scoring.SIGMOID else logits.softmax(-1)
        merit = scores + bias  # The bias picks the experts; it must not weigh them.
        if routing.groups_chosen < routing.groups:
            grouped = merit.unflatten(1, (routing.groups, -1))
            ranks = grouped.topk(routing.best_per_group).values.sum(-1)
            shut = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(routing.groups_chosen)[1], False)
            merit = grouped.masked_fill(shut[..., None], -math.inf).flatten(1)
        experts = merit.topk(routing.chosen).indices if given is None else given.long()
        weights = scores.gather(1, experts)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if routing.shared:
            return F.pad(experts.int(), (0, 1), value=len(gate)), F.pad(weights * routing.scale, (0, 1), value=1.0)
        return experts.int(), weights * routing.scale

    def moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        """Return the weighted sum of each token's experts. An expert outside the stack is another rank's: it adds 0."""
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            if 0 <= expert < gate_up.count:
                tokens, places = torch.where(experts == expert)
                hidden = activate(matmul(x[tokens], gate_up, expert), gate_up.activation)
                out.index_add_(0, tokens, matmul(hidden, down, expert) * weights[tokens, places, None])
        return out.to(x.dtype)

    def plain_moe(self, x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
        """`moe` with no fast path, for stacks whose contents change. A fast path may keep a layout of its own."""
        return self.moe(x, experts, weights, gate_up, down)

    # Adapters, and the parts of `mlp` and `moe` between which their updates are added.

    def add_low_rank(self, y: Tensor, x: Tensor, factors: Factors, slots: Tensor, picks: Tensor | None = None) -> None:
        """Add each token's own update of x [tokens, members, inputs] to y [tokens, members, outputs].

        slots: [at least tokens], with `NO_SLOT` for no adapter. A member is a head, and uses the matrix of its number,
        unless the dense `picks` [tokens, members] name its matrix. A pick out of range adds nothing. Both are in int32.
        """
        picks = torch.arange(y.shape[1], device=y.device).expand(y.shape[:2]) if picks is None else picks
        for slot, rank in enumerate(factors.ranks.tolist()):
            for pick in picks[slots[: len(y)] == slot].unique().tolist():
                if 0 <= pick < factors.a.shape[1]:
                    rows = (slots[: len(y), None] == slot) & (picks == pick)
                    y[rows] += F.linear(x[rows], factors.a[slot, pick, :rank]) @ factors.b[slot, pick, :rank]

    def activate(self, x: Tensor, activation: Activation, halves: bool = False) -> Tensor:
        """Combine the gate and up columns of the dense x [rows, 2 * width]. `halves` is as `Matrices` has it."""
        return activate(x, activation)

    def expert_linear(self, x: Tensor, experts: Tensor, matrices: Matrices) -> Tensor:
        """Map the dense x [tokens, 1 or chosen, inputs] to [tokens, chosen, outputs], each pick through its expert.

        Gate and up columns alternate. The row of an expert outside the stack is undefined.
        """
        out = x.new_zeros(*experts.shape, matrices.outputs)
        for expert in experts.unique().tolist():
            if 0 <= expert < matrices.count:
                out[experts == expert] = matmul(x.expand(*experts.shape, -1)[experts == expert], matrices, expert)
        return out

    def mix_experts(self, results: Tensor, experts: Tensor, weights: Tensor, count: int) -> Tensor:
        """Return each token's weighted sum of the dense `results` [tokens, chosen, width] of the stack's experts."""
        is_own = (experts >= 0) & (experts < count)
        return (results * weights[..., None]).where(is_own[..., None], 0).sum(1).to(results.dtype)

    # Latent and grouped-query attention.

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
        """Rotate the queries in place, and write [normed latent | rotated key] to each token's slot.

        rows: [tokens, groups * (latent + rope)]; cos_sin: [tokens, rope / 2, (cos, sin)] in float32; slots: [tokens] in
        int32. With no `weight`, nothing is normed. With one, there is one group.
        """
        query_rope.copy_(rotate(query_rope, cos_sin[:, None]))
        rope = query_rope.shape[2]
        latent, key = rows.unflatten(1, (groups, -1)).tensor_split([rows.shape[1] // groups - rope], dim=2)
        latent = latent if weight is None else self.norm(latent, weight, epsilon)
        rows = torch.cat([latent, rotate(key, cos_sin[:, None])], dim=2).flatten(1)
        live = slots != NO_SLOT
        cache.flatten(0, 1)[slots[live]] = to_stored(rows[live], latent.shape[2], rope, cache.dtype)

    def store(self, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Write rows that have no rotary part to their slots."""
        self.rotate_and_store(rows[:, None, :0], rows, None, 0.0, rows[:, :0, None].expand(-1, 0, 2), slots, cache)

    def attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        return self.plain_attention(shape, fixed)

    def plain_attention(self, shape: AttentionShape, fixed: Capacity | None = None) -> PagedAttention:
        """Return the backend's own paged attention, even if there is a fast path."""
        return ReferenceAttention(shape)

    def prefill_attention(self, shape: PrefillShape) -> PrefillAttention:
        return PlainPrefill(self, shape)

    def expansion_cost(self, shape: PrefillShape) -> float:
        """How long the arithmetic that expands keys takes, relative to as much arithmetic saved in attention."""
        return 1.0

    def expanded_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Ordinary causal attention of one sequence's last tokens. All three are [tokens, heads, width]."""
        from torch.nn.attention.bias import causal_lower_right  # This import is slow, and most backends never need it.

        mask = causal_lower_right(len(query), len(key))
        query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
        with sdpa_kernel(SDPA_BACKENDS):
            return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)[0].transpose(0, 1)

    # Sparse attention.

    def choose_rows(
        self, query: Tensor, weights: Tensor, keys: Tensor, candidates: Candidates, shape: IndexShape
    ) -> Tensor:
        """The slots of each token's best keys, in their order: [tokens, chosen] in int32, then `NO_SLOT` if too few.

        A key's score is the sum over the heads of weight * relu(query . key). Of equal scores, the earlier key wins.
        query: [tokens, heads, latent + rope]; weights: [tokens, heads]; keys: [pages, page_size, width].
        With a `shape.block`, the choice is of blocks of keys, each numbered by its slots // block. A block scores as
        its best key, and the last is always chosen.
        """
        slots = torch.full((len(query), shape.chosen), NO_SLOT, dtype=torch.int32, device=query.device)
        starts = candidates.page_starts.tolist()
        for token, length in enumerate(candidates.lengths.tolist()):
            positions = torch.arange(length, device=query.device)
            own = candidates.pages[starts[token] + positions // shape.page_size] * shape.page_size
            own += positions % shape.page_size
            rows = from_stored(keys.flatten(0, 1)[own], shape.latent, shape.rope, torch.float32)
            scores = (rows @ query[token].float().T).relu() @ weights[token].float()
            if shape.block and length:
                scores = F.pad(scores, (0, -length % shape.block), value=-math.inf).view(-1, shape.block).amax(1)
                scores[-1] = math.inf
                own = own[:: shape.block] // shape.block
            best = scores.argsort(descending=True, stable=True)[: shape.chosen]
            slots[token, : len(best)] = own[best.sort().values]
        return slots

    def pool_rows(
        self, rows: Tensor, slots: Tensor, rings: Tensor, members: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each pool's row [pools, width], and its slot, which is that of its last token divided by its size.

        rows: [tokens, 2 * width]; slots: [tokens]; rings: [states, ring, 2 * width] in float32; members: [pools, size],
        as `pooling.FIRST_KEPT` says; bias: [size, width] in float32, which is added to the gates.
        """
        return pooling.pool_rows(rows, slots, rings, members, bias)

    # Compressed attention.

    def norm_and_rotate(self, x: Tensor, weight: Tensor | None, epsilon: float, cos_sin: Tensor) -> None:
        """In place, norm each head of x [tokens, heads, width] if there is a `weight`, and rotate its last columns."""
        rope = 2 * cos_sin.shape[1]
        normed = x if weight is None else F.rms_norm(x.float(), weight.shape, weight, epsilon)
        x.copy_(torch.cat([normed[..., :-rope], rotate(normed[..., -rope:], cos_sin[:, None])], dim=2))

    def copy_rows(self, source: Tensor, source_slots: Tensor, target: Tensor, target_slots: Tensor) -> None:
        """Copy rows between two caches, as they are stored. A source of `NO_SLOT` gives zeros. Slots are in int32."""
        live = target_slots != NO_SLOT
        slots = source_slots[live]
        target.flatten(0, 1)[target_slots[live]] = source.flatten(0, 1)[slots].where(slots[:, None] != NO_SLOT, 0)

    def merge_heads(self, first: Partial, second: Partial | None, sinks: Tensor, cos_sin: Tensor) -> Tensor:
        """Put one softmax over one or two attentions and each head's sink, and rotate the output's last columns back.

        sinks: [heads] in float32, each the score of a key whose value is zero. The result may overwrite `first`.
        """
        parts = [first, second] if second else [first]
        shares = torch.stack([*(lse for _, lse in parts), sinks.expand_as(first[1])]).softmax(0)
        merged = torch.stack([out * share[..., None] for (out, _), share in zip(parts, shares, strict=False)]).sum(0)
        backwards = torch.stack([cos_sin[..., 0], -cos_sin[..., 1]], dim=-1)
        Kernels.norm_and_rotate(self, merged, None, 0.0, backwards)
        return merged.to(first[0].dtype)

    # Kimi Delta Attention.

    def kda(self, shape: KdaShape, fixed: Capacity | None = None) -> Kda:
        return ReferenceKda(shape)

    # Sampling.

    def top_k(self, logits: Tensor, count: Tensor) -> Tensor:
        """Return a mask of the top `count` tokens, with ties. logits: [rows, vocabulary]; count: [rows, 1]; float32."""
        return logits >= self.threshold(logits, torch.ones_like(logits), count)

    def top_p(self, logits: Tensor, mass: Tensor) -> Tensor:
        """Return a mask of the likeliest tokens that together have `mass` of the probability, with ties."""
        return logits >= self.threshold(logits, logits.softmax(-1), mass)

    def threshold(self, merit: Tensor, weights: Tensor, mass: Tensor) -> Tensor:
        """For each row, the highest merit such that the tokens with at least that much weigh `mass` together.

        merit and weights: [rows, vocabulary]; mass and the result: [rows, 1]. All are float32.
        """
        merit, order = merit.sort(descending=True)
        short = (weights.gather(1, order).cumsum(-1) < mass).sum(-1, keepdim=True)
        return merit.gather(1, short.clamp_(max=merit.shape[1] - 1))

    def draw(self, logits: Tensor, keys: Tensor) -> Tensor:
        """Draw one token per row of float32 logits. The noise is a function of the row's key and the token alone.

        keys: [rows, 2], two 32-bit words in int64. Each token gets an exponential waiting time, shortened by its
        probability, and the first to arrive wins. Unlike a search of cumulative sums, this lets rounding in the
        logits change the result only in a near tie.
        """
        tokens = torch.arange(logits.shape[1], device=logits.device)
        bits = scramble(scramble(tokens ^ keys[:, :1]) ^ keys[:, 1:])
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
        return (logits - (-(-uniform).log1p()).log()).argmax(-1)


class ReferenceAttention:
    def __init__(self, shape: AttentionShape) -> None:
        self.shape = shape

    def plan(self, table: PageTable, causal: bool) -> None:
        self.causal = causal
        self.table = table
        self.starts = table.query_starts.tolist()
        self.use_pages(table.pages)

    def use_pages(self, pages: Tensor) -> None:
        table = dataclasses.replace(self.table, pages=pages)
        self.slots = [table.slots(sequence, self.shape.page_size) for sequence in range(len(table.lengths))]

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.shape
        whole = torch.cat([query, query_rope], dim=-1).float()
        out = query.new_empty(*query.shape[:2], shape.latent)
        lse = whole.new_empty(query.shape[:2])
        for start, end, slots in zip(self.starts, self.starts[1:], self.slots, strict=False):
            rows = from_stored(cache.flatten(0, 1)[slots], shape.latent, shape.rope, torch.float32)
            rows = rows.unflatten(1, (shape.groups, -1))
            asked = whole[start:end].unflatten(1, (shape.groups, -1))
            scores = torch.einsum("tghw,kgw->tghk", asked, rows[..., -whole.shape[2] :]) * shape.scale
            last = len(rows) - 1 - torch.arange(end - start - 1, -1, -1, device=rows.device) * self.causal
            age = (last[:, None] - torch.arange(len(rows), device=rows.device))[:, None, None]
            scores = scores.masked_fill((age < 0) | (age >= shape.window), -math.inf)
            lse[start:end] = scores.logsumexp(-1).flatten(1)
            mixed = torch.einsum("tghk,kgw->tghw", scores.softmax(-1).nan_to_num(), rows[..., : shape.latent])
            out[start:end] = mixed.flatten(1, 2)
        return out, lse


def matmul(x: Tensor, weights: Matrices, number: int) -> Tensor:
    matrix = stacks.dequantize(weights, number).to(x.dtype) if weights.format else weights.data[number]
    return F.linear(x[:, weights.parts["order"][number]] if "order" in weights.parts else x, matrix)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Combine the gate and up columns, which alternate."""
    gate, up = x[:, 0::2], x[:, 1::2]
    gate_limit, up_limit = activation.gate_limit, activation.up_limit
    match activation.gating:
        case Gating.SWIGLU:
            return F.silu(gate) * up
        case Gating.CLAMPED_INPUTS:
            return F.silu(gate.clamp(max=gate_limit)) * up.clamp(-up_limit, up_limit)
        case Gating.CLAMPED_SILU:
            return F.silu(gate).clamp(max=gate_limit) * up.clamp(-up_limit, up_limit)
        case Gating.SITU:
            gate, up = gate.float(), up.float()
            return (gate.sigmoid() * gate_limit * (gate / gate_limit).tanh() * up_limit * (up / up_limit).tanh()).to(x)


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate each pair of neighbours in the last dimension."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], cos_sin[..., 0], cos_sin[..., 1]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2).to(x.dtype)


def scramble(bits: Tensor) -> Tensor:
    """A 32-bit integer hash. The multipliers are under 2^31, so int64 holds the products."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    bits = (bits ^ (bits >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return bits ^ (bits >> 15)
