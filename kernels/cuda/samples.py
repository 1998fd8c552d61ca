"""Random inputs at a model's own shapes, on which a fast path is compared with the plain kernel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cache_rows import to_stored
from latentserve.kernels.cuda.delta_rule import Packing, TokenRows
from latentserve.kernels.cuda.selection import Kernel, Sample
from latentserve.kernels.fast_paths import Run
from latentserve.kernels.kda import KdaShape
from latentserve.kernels.types import AttentionShape, Capacity, Matrices, PageTable, PrefillShape

CACHE_PAGES = 8192
PAGE_ROWS = 16
# For each sequence, its queries and its keys.
DECODES = [[(1, 3001)], [(1, 1), (1, 16), *[(1, 1500 + 17 * number) for number in range(62)]]]
WITH_DRAFTS = [(5, 3000), (1, 700), *[(0, 1)] * 4]
CHUNKS = [(1, 700), (33, 33), (47, 2000)]
PROMPTS = [[(2048, 2048)], [(64 + 9 * number, 64 + 40 * number) for number in range(12)]]


@dataclass(frozen=True)
class Samples:
    device: torch.device
    dtype: torch.dtype

    def linear(self, tokens: int, weight: Matrices) -> Iterator[Sample]:
        x = self._normal(tokens, weight.inputs)
        yield lambda kernel: functools.partial(kernel, x, weight)

    def experts(self, tokens: int, chosen: int, gate_up: Matrices, down: Matrices) -> Iterator[Sample]:
        """Sample routings in which some picks, but never all of a token's, are other ranks' experts."""
        x = self._normal(tokens, gate_up.inputs)
        merit = torch.rand(tokens, down.count + 2 * chosen, device=self.device)
        merit[:, chosen : chosen + down.count] += 0.02
        merit.scatter_(1, torch.randint(chosen, chosen + down.count, (tokens, 1), device=self.device), 2.0)
        experts = merit.topk(chosen).indices.int() - chosen
        weights = torch.rand(tokens, chosen, device=self.device) + 0.5
        yield lambda kernel: functools.partial(kernel, x, experts, weights, gate_up, down)

    def attention(self, tokens: int, shape: AttentionShape) -> Iterator[Sample]:
        """Sample decodes and drafts in graph buffers, prefill chunks, and the keyless sequences of --shard-cache."""
        cache = self._cache(shape)
        for counts in DECODES:
            yield functools.partial(self._attend, shape, cache, page_table(counts), True, True)
        yield functools.partial(self._attend, shape, cache, page_table(WITH_DRAFTS), True, True)
        yield functools.partial(self._attend, shape, cache, page_table(CHUNKS), True, False)
        yield functools.partial(self._attend, shape, cache, page_table([(1, 0), (1, 900)]), False, True)

    def sparse_attention(self, tokens: int, shape: AttentionShape) -> Iterator[Sample]:
        """Each token is a sequence, whose pages only the device knows."""
        cache = self._cache(shape)
        firsts = torch.arange(0, 2048, shape.page_size, device=self.device)
        for lengths, fixed in [([2048], True), ([5, *[2048] * 31], True), ([1, 700, *[2048] * 254], False)]:
            starts = np.arange(len(lengths) + 1)
            table = PageTable(*map(as_int32, [starts, lengths, starts * len(firsts), []]))
            pages = CACHE_PAGES * PAGE_ROWS // shape.page_size
            rows = torch.randint(pages, (len(lengths), len(firsts)), device=self.device, dtype=torch.int32)
            rows.masked_fill_(firsts >= table.lengths.to(self.device)[:, None], -1)
            yield functools.partial(self._attend, shape, cache, table, False, fixed, rows=rows.flatten())

    def prefill_attention(self, tokens: int, shape: PrefillShape) -> Iterator[Sample]:
        for counts in PROMPTS:
            yield functools.partial(self._prefill, shape, counts, True, False)
        for causal in (True, False):
            yield functools.partial(self._prefill, shape, [(700, 4096)], causal, True)

    def delta_rule(self, tokens: int, shape: KdaShape) -> Iterator[Sample]:
        for lengths in [[tokens]] if tokens else [[queries for queries, _ in counts] for counts in PROMPTS]:
            yield functools.partial(self._delta_rule, shape, lengths)

    def top_k(self, tokens: int, vocabulary: int) -> Iterator[Sample]:
        return self._filter(tokens, vocabulary, [40, 1, 1000, vocabulary + 5])

    def top_p(self, tokens: int, vocabulary: int) -> Iterator[Sample]:
        return self._filter(tokens, vocabulary, [0.95, 0.0, 0.5, 0.999])

    def _filter(self, rows: int, vocabulary: int, values: list[float]) -> Iterator[Sample]:
        """Rounding may decide whether a token at the threshold stays, so each token is weighted by its probability."""
        for count in (1, 64):
            logits = 3 * torch.randn(count, vocabulary, device=self.device)
            logits[:, ::7] = -torch.inf
            column = torch.tensor([values[row % len(values)] for row in range(count)], dtype=torch.float32)
            inputs = logits, column.to(self.device)[:, None], logits.softmax(-1)
            yield lambda kernel, inputs=inputs: lambda: kernel(*inputs[:2]) * inputs[2]  # type: ignore[misc]

    def _attend(
        self, shape: AttentionShape, cache: Tensor, table: PageTable, causal: bool, fixed: bool, kernel: Kernel,
        rows: Tensor | None = None,
    ) -> Run:  # fmt: skip
        latent = shape.latent * shape.latent_in_key
        query = self._normal(int(table.query_starts[-1]), shape.heads, latent + shape.rope, seed=1)
        sequences, pages, queries = len(table.lengths), table.page_starts.diff().max(), table.query_starts.diff().max()
        attention = kernel(shape, Capacity(sequences, sequences * int(pages), int(queries)) if fixed else None)
        attention.plan(table, causal)

        def run() -> Tensor:
            if rows is not None:
                attention.use_pages(rows)
            return with_lse(*attention.run(query[..., :latent], query[..., latent:], cache))

        return run

    def _prefill(
        self, shape: PrefillShape, counts: list[tuple[int, int]], causal: bool, wants_lse: bool, kernel: Kernel
    ) -> Run:
        queries, keys = map(list, zip(*counts, strict=True))
        query = self._normal(sum(queries), shape.heads, shape.key, seed=1)
        key = self._normal(sum(keys), shape.heads, shape.key, seed=2)
        value = self._normal(sum(keys), shape.heads, shape.value, seed=3)
        attention = kernel(shape)
        attention.plan(queries, keys, causal, wants_lse)

        def run() -> Tensor:
            out, lse = attention.run(query, key, key[..., :0], value)
            return with_lse(out, lse) if wants_lse else out

        return run

    def _delta_rule(self, shape: KdaShape, lengths: list[int], kernel: Kernel) -> Run:
        """Some channels forget at once, and others remember for thousands of tokens."""
        query, key, value, decay = self._normal(4, sum(lengths), shape.heads, shape.width)
        rates = torch.logspace(-3, 0.7, shape.width, device=self.device)
        gates = decay.float().sigmoid()
        rows = TokenRows(
            F.normalize(query, dim=2), F.normalize(key, dim=2), value, -rates * gates, gates[..., 0].contiguous()
        )
        matrices = self._normal(len(lengths), shape.heads, shape.width, shape.width, seed=1).float() / 4
        packing = Packing.of(lengths, self.device)

        def run() -> Tensor:
            reads, final = kernel(rows, matrices, packing)
            return torch.cat([reads.flatten(1), final.transpose(1, 2).flatten(0, 1).flatten(1)])

        return run

    def _cache(self, shape: AttentionShape) -> Tensor:
        rows = self._normal(CACHE_PAGES, PAGE_ROWS, shape.width)
        return to_stored(rows, shape.latent, shape.rope, torch.uint8 if shape.fp8 else self.dtype)

    def _normal(self, *shape: int, seed: int = 0) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device, dtype=self.dtype)


def with_lse(out: Tensor, lse: Tensor) -> Tensor:
    """Replace each head's first value with its log-sum-exp, so that one tensor shows a fault in either."""
    out[:, :, 0] = lse.clamp(min=-1) / 16
    return out


def page_table(counts: list[tuple[int, int]]) -> PageTable:
    queries, lengths = map(np.array, zip(*counts, strict=True))
    used = -(-lengths // PAGE_ROWS)
    pages = np.random.default_rng(0).permutation(CACHE_PAGES)[: used.sum()]
    return PageTable(*map(as_int32, [[0, *queries.cumsum()], lengths, [0, *used.cumsum()], pages]))


def as_int32(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))
