"""Quantized weights as a GPU holds them, and the reference and the Triton kernels that read them."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from device_watch import watched
from triton.runtime import interpreter

from latentserve.kernels import stacks
from latentserve.kernels.choose import choose
from latentserve.kernels.cuda import split_k
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.reference import Kernels
from latentserve.workers.check.kernel_checks import QUANTIZED_CHECKS, quantized_heads, quantized_layers
from latentserve.workers.check.random_weights import FORMATS, random_quantized

CPU = torch.device("cpu")
META = torch.device("meta")
# A cut between ranks makes smaller blocks, whose steps end inside a byte.
ODD_BLOCKS = {
    f"{name} in blocks of {block}": replace(FORMATS[name], block=block)
    for name, block in [("Q4_K", 96), ("Q3_K", 32), ("IQ4_XS", 160), ("AWQ", 224)]
}
ALL_FORMATS = FORMATS | ODD_BLOCKS | {"4-bit steps alone": replace(FORMATS["Q2_K"], has_offsets=False)}
# The interpreter is slow, and only the widening differs between formats. These reach it with each tile, in a stack.
WIDENING = [quantized_layers, quantized_heads]
CASES = [
    *product(["reference float32"], FORMATS, QUANTIZED_CHECKS),
    *product(["triton float32"], ["Q3_K"], QUANTIZED_CHECKS),
    *product(["triton float16"], ["Q4_K"], QUANTIZED_CHECKS),
    *product(["triton float32"], ["Q8_0", "AWQ"], WIDENING),
    *product(["triton float16"], ["Q5_1", "NVFP4"], WIDENING),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_a_stack_loses_no_bit_and_is_no_larger_than_planned(name, monkeypatch):
    monkeypatch.setattr(stacks, "WEIGHTS_AT_ONCE", 1000)
    for block in (32, 96, 160, 256):
        format = replace(ALL_FORMATS[name], block=block)
        for inputs in (1, block, 2 * block + 17):
            matrices = [random_quantized(format, 5, inputs) for _ in range(2)]
            held = stacks.pack(matrices, 2, 5, inputs, format, CPU)
            assert sum(part.nbytes for part in (held.data, *held.parts.values())) <= 10 * format.row_bytes(inputs)
            torch.testing.assert_close(stacks.unpack(held, 1).parts, matrices[1].parts, atol=0, rtol=0)


@pytest.mark.parametrize("name", ALL_FORMATS)
def test_triton_widens_every_weight_exactly_in_float32(name):
    format = ALL_FORMATS[name]
    kernels = choose("triton", CPU, torch.float32, 1)
    matrix = random_quantized(format, 19, 290)
    chosen = [*range(32), *range(32, 290, 9)]  # Every place in a chunk, and every group.
    found = kernels.linear(torch.eye(290)[chosen], kernels.pack([matrix], 1, 19, 290, format))
    assert torch.equal(found, matrix.dequantize().T[chosen])


@pytest.mark.parametrize(("backend", "name", "check"), CASES)
def test_a_backend_matches_the_widened_weights_in(backend, name, check):
    kernels, dtype = backend.split()
    check(choose(kernels, CPU, getattr(torch, dtype), 1), FORMATS[name])


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_rank_may_have_no_rows_of_the_vocabulary(backend, name):
    kernels = choose(backend, CPU, torch.float32, 1)
    table = kernels.pack([random_quantized(FORMATS[name], 0, 70)], 1, 0, 70, FORMATS[name])
    assert torch.equal(kernels.lookup(torch.tensor([0, 5]), table), torch.zeros(2, 70))
    assert kernels.linear(torch.ones(2, 70), table).shape == (2, 0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lookup_neither_waits_for_the_device_nor_copies_to_it(name):
    kernels = Kernels(META, torch.bfloat16)
    table = kernels.pack([random_quantized(FORMATS[name], 9, 70)], 1, 9, 70, FORMATS[name])
    with watched(), torch.inference_mode():
        assert kernels.lookup(torch.arange(3, device=META), table).shape == (3, 70)


@pytest.mark.parametrize(("programs", "inputs", "count"), [(64, 7168, 8), (4, 1024, 4), (4, 300, 1), (300, 7168, 1)])
def test_a_matmul_is_split_only_when_it_has_too_few_tiles_for_the_chip(programs, inputs, count):
    tiles = {"ROWS": 16, "OUTPUTS": 64}
    assert split_k.plan(torch.empty(0, device=META), programs, inputs, tiles, Chip(132, 227 << 10, 90))[1] == count


def test_a_split_matmul_is_one_launch_whose_bits_do_not_depend_on_which_program_ends_last(monkeypatch):
    kernels = TritonKernels(CPU, torch.float32, Chip(132, 227 << 10, 90))
    matrix, x = random_quantized(FORMATS["Q4_0"], 70, 1100), torch.randn(3, 1100)
    weight = kernels.pack([matrix], 1, 70, 1100, matrix.format)
    in_order = kernels.linear(x, weight)
    torch.testing.assert_close(in_order, x @ matrix.dequantize().T, atol=1e-5 * in_order.abs().max(), rtol=0)
    builder = type(interpreter.interpreter_builder)
    place = builder.set_grid_idx
    for order in ([2, 1, 0], [0, 2, 1]):
        monkeypatch.setattr(builder, "set_grid_idx", lambda self, x, y, z, order=order: place(self, x, y, order[z]))
        assert torch.equal(kernels.linear(x, weight), in_order)
