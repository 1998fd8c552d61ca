"""Triton's attention in the interpreter, on the paths that only some chips and dtypes take."""

import re

import pytest
import torch

from latentserve.kernels.cache_rows import to_stored
from latentserve.kernels.cuda.attention import TritonAttention
from latentserve.kernels.cuda.cache_rows import MOVE_FOUR
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.types import AttentionShape, Capacity
from latentserve.workers.check.kernel_checks import REFERENCE, page_table
from latentserve.workers.executor.graphs import padded

CPU = torch.device("cpu")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_an_fp8_cache_keeps_the_range_of_bfloat16_though_it_is_multiplied_in_float16(capability, size):
    torch.manual_seed(0)
    shape, table = AttentionShape(5, 44, 10, 16, 0.2, fp8=True), page_table([(1, 150), (2, 20)])
    rows = torch.randn(15, 16, 54) * torch.logspace(-6, 0, 16)[:, None] * size
    rows[:, 3] = 0
    cache, query = to_stored(rows, 44, 10, torch.uint8), (torch.randn(3, 5, 54) / size).bfloat16()
    own = TritonAttention(shape, CPU, torch.bfloat16, Chip(2, 163 << 10, capability), None)
    results = []
    for attention, asked in [(own, query), (REFERENCE.attention(shape), query.float())]:
        attention.plan(table, causal=True)
        results.append(attention.run(*asked.split(44, 2), cache))
    (out, lse), (expected, expected_lse) = results
    assert relative_error(out.float() / size, expected / size) < 0.02
    torch.testing.assert_close(lse, expected_lse, atol=1e-3, rtol=0)


def test_the_assembly_for_ampere_gives_every_code_its_value_over_256():
    """The interpreter runs no assembly, so this follows the PTX manual's definitions of the three instructions."""
    codes = torch.randperm(256).to(torch.uint8)
    registers = {"$2": codes.view(torch.int32).long() & 0xFFFFFFFF}
    for name, operands in re.findall(r"(prmt|shl|and)\.b32 ([^;]+);", MOVE_FOUR.value):
        target, source, *_, constant = operands.split(", ")
        value, constant = registers[source], int(constant, 0)
        if name == "prmt":
            selectors = [constant >> 4 * place & 15 for place in range(4)]
            picked = [value >> 8 * (selector & 7) & 255 for selector in selectors]
            picked = [(byte >> 7) * 255 if at & 8 else byte for byte, at in zip(picked, selectors, strict=True)]
            registers[target] = sum(byte << 8 * place for place, byte in enumerate(picked))
        else:
            registers[target] = value << constant & 0xFFFFFFFF if name == "shl" else value & constant
    found = torch.stack([registers["$0"], registers["$1"]], 1).int().view(torch.float16).flatten().float() * 256
    expected = codes.view(torch.float8_e4m3fn).float()
    assert torch.equal(found[~expected.isnan()], expected[~expected.isnan()])


def test_in_a_graph_one_tile_holds_a_decode_and_its_drafts():
    torch.manual_seed(0)
    shape, table = AttentionShape(16, 32, 16, 16, 0.2), padded(page_table([(4, 150), (3, 40)]), 8)
    own = TritonAttention(shape, CPU, torch.float32, Chip(2, 227 << 10, 90), Capacity(8, 80, queries=4))
    query, cache, results = torch.randn(8, 16, 48), torch.randn(20, 16, 48), []
    for attention in (own, REFERENCE.attention(shape)):
        attention.plan(table, causal=True)
        results.append(attention.run(*query.split(32, 2), cache))
    torch.testing.assert_close(*results)
    assert own.table[0].tolist()[:3] == [0, 1, 2]  # The sequence of each tile.
