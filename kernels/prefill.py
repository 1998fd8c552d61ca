"""Attention over expanded keys on any backend, and joining the results for several runs of keys."""

import itertools
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.types import AttentionShape, PagedAttention, PageTable, PrefillShape


class Backend(Protocol):
    def plain_attention(self, shape: AttentionShape) -> PagedAttention: ...

    def expanded_attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


class PlainPrefill:
    """Makes one call for each sequence. Only paged attention gives a log-sum-exp, so for that each row is a page."""

    def __init__(self, kernels: Backend, shape: PrefillShape) -> None:
        self.kernels = kernels
        self.shape = shape

    def plan(self, queries: list[int], keys: list[int], causal: bool, with_lse: bool) -> None:
        shape = self.shape
        self.queries = queries
        self.keys = keys
        self.paged = None
        if with_lse or not causal:
            parts = starts_of(queries), keys, starts_of(keys), np.arange(sum(keys))
            grouped = AttentionShape(shape.heads, shape.value, shape.key, 1, shape.scale, shape.heads, False)
            self.paged = self.kernels.plain_attention(grouped)
            self.paged.plan(PageTable(*(torch.tensor(part, dtype=torch.int32) for part in parts)), causal)

    def run(self, query: Tensor, key: Tensor, key_rope: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        key = torch.cat([key, key_rope], dim=2)
        if self.paged:
            return self.paged.run(query[..., :0], query, torch.cat([value, key], dim=2).flatten(1)[:, None])
        sequences = zip(query.split(self.queries), key.split(self.keys), value.split(self.keys), strict=True)
        outs = [self.kernels.expanded_attention(*sequence, self.shape.scale) for sequence in sequences]
        return torch.cat(outs) if len(outs) > 1 else outs[0], None


def starts_of(counts: list[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def merge(one: tuple[Tensor, Tensor | None], other: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """Merge two (output, log-sum-exp) pairs into the attention over the keys of both, in float32."""
    assert one[1] is not None and other[1] is not None
    lse = torch.logaddexp(one[1], other[1])
    return one[0].float().lerp_(other[0].float(), (other[1] - lse).exp_()[..., None]), lse
