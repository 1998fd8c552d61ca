"""The measured choices of the CPU's matmuls: they change no result, and are measured once."""

import time

import pytest
import torch

from latentserve.kernels.cpu import tuning
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.check.random_weights import FORMATS, random_quantized


@pytest.fixture
def kernels():
    return CpuKernels(torch.bfloat16, 2)


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "bf16"])
def test_a_row_gets_the_same_bits_under_every_choice_and_in_every_batch(kernels, name):
    torch.manual_seed(0)
    format = FORMATS.get(name)
    matrix = random_quantized(format, 200, 2080) if format else torch.randn(200, 2080).bfloat16()
    packed = kernels.pack([matrix], 1, 200, 2080, format)
    x = torch.randn(400, 2080)
    alone = torch.cat([kernels.linear(row[None], packed) for row in x])
    for turn in range(max(map(len, tuning.CANDIDATES.values()))):
        kernels.tuner.apply({field: values[turn % len(values)] for field, values in tuning.CANDIDATES.items()})
        for tokens in (1, 2, 5, 7, 13, 400):
            assert torch.equal(kernels.linear(x[:tokens], packed), alone[:tokens])


@pytest.mark.parametrize(("seconds", "winner"), [((2, 3, 1), 16384), ((2, 1.99, 3), 8192)])
def test_a_choice_wins_only_by_a_clear_lead(kernels, monkeypatch, seconds, winner):
    costs = dict(zip((8192, 4096, 16384), seconds, strict=True))
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    choices = [{"lead": lead} for lead in costs]
    assert kernels.tuner.fastest(choices, lambda: spent.append(costs[kernels.tuner.tuning.lead])) == {"lead": winner}


def test_only_a_large_model_is_tuned_and_the_next_start_reads_the_result(kernels, monkeypatch, tmp_path):
    matrix = random_quantized(FORMATS["Q4_K"], 512, 2048)
    later = CpuKernels(torch.bfloat16, 2)
    for each in (kernels, later):
        each.pack([matrix], 1, 512, 2048, matrix.format)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "STREAMED_BYTES", 3 * 512 * matrix.format.row_bytes(2048))
    monkeypatch.setattr(tuning, "TRIAL_SECONDS", 0)
    kernels.pack([matrix], 1, 512, 2048, matrix.format)
    assert not list(tmp_path.glob("*/tuning-*"))
    kernels.pack([matrix], 1, 512, 2048, matrix.format)
    assert len(list(tmp_path.glob("*/tuning-*"))) == 1
    monkeypatch.delattr(tuning.Tuner, "measure")
    later.pack([matrix] * 2, 2, 512, 2048, matrix.format)
    assert bytes(later.tuner.tuning) == bytes(kernels.tuner.tuning)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"lead": 8192}', str(tuning.PREFERRED | {"tile_rows": 0}).replace("'", '"')]
)
def test_a_damaged_file_is_measured_again(monkeypatch, tmp_path, text):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "latentserve").mkdir()
    (tmp_path / "latentserve/saved").write_text(text)
    assert tuning.cached("saved", lambda: tuning.UNTUNED) == tuning.UNTUNED
    assert tuning.cached("saved", pytest.fail) == tuning.UNTUNED


def test_a_cache_folder_that_cannot_be_written_does_not_stop_the_start(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert tuning.cached("saved", lambda: tuning.UNTUNED) == tuning.UNTUNED
