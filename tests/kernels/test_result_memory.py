"""The CPU kernels' large results share memory, but never while they are in use."""

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cpu.results import MAPPED_BYTES, Results
from latentserve.kernels.cpu.tape import Tape

LARGE = MAPPED_BYTES // 4


def test_a_block_is_used_again_only_when_its_last_view_is_gone():
    results = Results()
    view = results.new(2, LARGE)[0, :8]
    address = view.data_ptr()
    other = results.new(LARGE)
    assert other.data_ptr() != address
    del view
    assert results.new(LARGE).data_ptr() == address


def test_a_block_that_is_too_small_is_replaced():
    results = Results()
    for rows in range(1, 5):
        assert results.new(rows, LARGE).shape == (rows, LARGE)
    assert [len(block) for block in results.free] == [4 * MAPPED_BYTES]


def test_one_large_result_in_each_step_does_not_make_every_block_large():
    results = Results()
    for _ in range(4):
        step = [results.new(LARGE) for _ in range(3)]
        while step:
            del step[0]
        results.new(8, LARGE)
    assert sorted(len(block) // MAPPED_BYTES for block in results.free) == [1, 1, 8]


def test_a_replay_does_not_write_to_a_later_result():
    kernels = CpuKernels(torch.float32, 1)
    tape = Tape(kernels.native, lambda: kernels.results.new(LARGE).fill_(1))
    later = kernels.results.new(LARGE).fill_(2)
    tape.replay()
    assert later.eq(2).all()
