"""The check of bounds, which every interpreted launch in the tests is under, catches faults that are planted here."""

import sys

import pytest
import torch
import triton
import triton.language as tl
from kernel_list import kernels_in
from triton.runtime.errors import InterpreterError
from triton_bounds import watching


@triton.jit
def copy(tensors, read_from, write_at, count):
    at = first_eight()
    tl.store(tensors[1] + write_at + at, tl.load(tensors[0] + read_from + at, at < count, 0.0), at < count)


@triton.jit
def count_at(counts, place):
    tl.atomic_add(counts + place, 1)


@triton.jit
def first_eight():
    return tl.arange(0, 8)


@pytest.mark.parametrize(
    ("read_from", "write_at", "count", "byte"),
    [(0, 0, 6, 20), (-1, 0, 5, -4), (0, 1, 5, 20), (5, 0, 5, 20)],
    ids=["a wide mask", "a read before the start", "a write past the end", "a read of the other argument"],
)
def test_an_access_outside_its_tensor_is_refused_even_where_the_memory_is_valid(read_from, write_at, count, byte):
    memory = torch.arange(20.0)
    tensors = memory[5:10], memory[10:15]
    copy[(1,)](tensors, 0, 0, 5)
    assert tensors[1].tolist() == [5, 6, 7, 8, 9]
    with pytest.raises(InterpreterError, match=f"Byte {byte} is outside"):
        copy[(1,)](tensors, read_from, write_at, count)


def test_a_write_between_the_rows_of_a_view_is_refused():
    tensors = torch.ones(8), torch.zeros(3, 8)[:, :5]
    copy[(1,)](tensors, 0, 16, 5)
    with pytest.raises(InterpreterError, match="Byte 52 is outside"):
        copy[(1,)](tensors, 0, 8, 6)


@pytest.mark.parametrize("size", [0, 3])
def test_an_atomic_past_the_end_is_refused(size):
    with pytest.raises(InterpreterError, match="is outside"):
        count_at[(1,)](torch.zeros(size, dtype=torch.int32), size)


def test_what_a_kernel_leaves_unwritten_is_nan_and_a_kernel_that_never_ran_is_noticed():
    with watching() as launched:
        out = torch.empty(8)
        copy[(1,)]((torch.ones(8), out), 0, 0, 7)
    assert out.isnan().tolist() == [False] * 7 + [True]
    assert kernels_in([sys.modules[__name__]]) - launched == {"test_triton_bounds.count_at"}
