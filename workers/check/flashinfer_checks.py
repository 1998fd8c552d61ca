"""Each of FlashInfer's kernels against the float32 reference. The tests, the build and the GPU check share these."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from latentserve.kernels.cuda.backend import FP8_EXPERTS_ERROR, FP8_MATMUL_ERROR, TritonKernels
from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.quantized import alternate
from latentserve.kernels.sparse import chosen_table
from latentserve.kernels.types import NO_SLOT, AttentionShape, Capacity, PageTable, PrefillShape
from latentserve.workers.check import kernel_checks
from latentserve.workers.check.kernel_checks import REFERENCE, close, fp8_weights, on, page_table, values
from latentserve.workers.executor.graphs import padded

SHAPE = AttentionShape(16, 512, 64, 16, 0.05)
ROWS = dataclasses.replace(SHAPE, page_size=1, sparse=True)
FP8 = "flashinfer in FP8"


@contextlib.contextmanager
def serving(kernels: TritonKernels, name: str = "flashinfer") -> Iterator[None]:
    """With no trial, and with no plain kernel to fall back on unseen."""

    def refuse(*_: Any) -> None:
        raise AssertionError(f"No kernel of {name} takes these operands.")

    selection = kernels.selection
    kinds = {kind: dataclasses.replace(each, plain=refuse) for kind, each in selection.kinds.items()}
    with mock.patch.multiple(selection, trusted=name, kinds=kinds):
        yield


def paged_attention(kernels: TritonKernels) -> None:
    with serving(kernels):
        kernel_checks.paged_attention(kernels, SHAPE)


def paged_attention_with_no_rotary_part(kernels: TritonKernels) -> None:
    with serving(kernels):
        kernel_checks.paged_attention(kernels, dataclasses.replace(SHAPE, rope=0), [[(1, 70), (3, 20)]])


def paged_attention_in_fixed_buffers(kernels: TritonKernels) -> None:
    with serving(kernels):
        fixed = kernels.attention(SHAPE, Capacity(4, 4 * 20))
    tables = [padded(page_table([(1, length) for length in each]), 4) for each in ([300, 17, 1, 16], [5, 64])]
    tables += [padded(page_table(each), 4) for each in ([(4, 290)], [(2, 17), (1, 40)])]  # With drafts.
    one_plan_after_another(kernels, fixed, SHAPE, [(table, None) for table in tables])


def sparse_attention(
    kernels: TritonKernels,
    fixed: Capacity | None = None,
    steps: Sequence[list[int]] = ([70, 1, 33], [5], [2, 900, 64, 63, 7]),
    shape: AttentionShape = ROWS,
) -> None:
    with serving(kernels):
        attention = kernels.attention(shape, fixed)
    plans = []
    for lengths in map(torch.tensor, steps):
        firsts = torch.arange(0, 64, shape.page_size)
        rows = torch.randint(50 * 16 // shape.page_size, (len(lengths), len(firsts)), dtype=torch.int32)
        rows.masked_fill_(firsts >= lengths[:, None], NO_SLOT)
        plans.append((chosen_table(lengths.clamp(max=64).numpy(), len(firsts)), rows.flatten()))
    one_plan_after_another(kernels, attention, shape, plans)


def sparse_attention_to_pools(kernels: TritonKernels) -> None:
    """As in GLM-5.3-Flash: pools of four rows, which have no rotary part."""
    shape = dataclasses.replace(ROWS, rope=0, page_size=4)
    sparse_attention(kernels, Capacity(3, 0), ([1, 1, 1], [70, 1, 33], [2, 64, 9]), shape)


def sparse_attention_in_fixed_buffers(kernels: TritonKernels) -> None:
    sparse_attention(kernels, Capacity(3, 0), ([1, 1, 1], [70, 1, 33], [2, 64, 9]))


def one_plan_after_another(
    kernels: TritonKernels,
    attention: Any,
    shape: AttentionShape,
    plans: Sequence[tuple[PageTable, torch.Tensor | None]],
) -> None:
    reference = REFERENCE.attention(shape)
    cache, same_cache = values(kernels, 50, 16, shape.width)
    for table, rows in plans:
        query, same = values(kernels, len(table.lengths), shape.heads, shape.width)
        attention.plan(table, causal=rows is None)
        reference.plan(table, causal=rows is None)
        if rows is not None:
            attention.use_pages(*on(kernels, rows))
            reference.use_pages(rows)
        found = attention.run(query[..., : shape.latent], query[..., shape.latent :], cache)
        expected = reference.run(same[..., : shape.latent], same[..., shape.latent :], same_cache)
        for pair in zip(found, expected, strict=True):
            close(kernels, *pair)


def prefill_attention(kernels: TritonKernels, key: int = 192, value: int = 128) -> None:
    with serving(kernels):
        kernel_checks.prefill_attention(kernels, PrefillShape(3, key, value, 0.1))


def filters(kernels: TritonKernels) -> None:
    """Whole numbers, so that many logits tie, and no mass is near the edge between two of them."""
    logits = (3 * torch.randn(5, 3000)).round()
    logits[:, ::3] = -math.inf
    possible = logits > -math.inf
    for name, column in {"top_k": [1, 40, 2500, 3000, 2**31 - 1], "top_p": [0, 0.3, 0.5, 0.9, 0.99]}.items():
        settings = torch.tensor(column, dtype=torch.float32)[:, None]
        with serving(kernels):
            found = getattr(kernels, name)(*on(kernels, logits, settings))
        assert torch.equal(found.cpu() & possible, getattr(REFERENCE, name)(logits, settings) & possible), name


def fp8_products(kernels: TritonKernels) -> None:
    """The inputs are cut from wider rows, and the last block of outputs is half of one."""
    own, plain = fp8_weights(kernels, 1, 320, 384)
    for tokens in (1, 70):
        x, same = values(kernels, tokens, 512)
        with serving(kernels, FP8):
            found = kernels.linear(x[:, 128:], own)
        assert relative_error(found.cpu(), REFERENCE.linear(same[:, 128:], plain)) < FP8_MATMUL_ERROR


def fp8_experts(kernels: TritonKernels) -> None:
    """Some picks are other ranks' experts, and in the last step all are."""
    gate, up = (kernel_checks.fp8_rows(4, 256, 384) for _ in range(2))
    pairs = list(map(alternate, gate, up))
    gate_up = kernels.arrange_gated(kernels.pack(pairs, 4, 512, 384, gate[0].format))
    plain_gate_up = REFERENCE.pack(pairs, 4, 512, 384)
    down, plain_down = fp8_weights(kernels, 4, 384, 256)
    for picks in (torch.rand(40, 6).topk(3).indices.int() - 1, torch.tensor([[-1, 4, 9]], dtype=torch.int32)):
        x, same = values(kernels, len(picks), 384)
        shares = torch.rand(picks.shape) + 0.5
        with serving(kernels, FP8):
            found = kernels.moe(x, *on(kernels, picks, shares), gate_up, down)
        expected = REFERENCE.moe(same, picks, shares, plain_gate_up, plain_down)
        assert relative_error(found.cpu(), expected) < FP8_EXPERTS_ERROR


CHECKS = [
    paged_attention,
    paged_attention_with_no_rotary_part,
    paged_attention_in_fixed_buffers,
    sparse_attention,
    sparse_attention_in_fixed_buffers,
    sparse_attention_to_pools,
    prefill_attention,
    filters,
]
HOPPER_CHECKS = [fp8_products, fp8_experts]
