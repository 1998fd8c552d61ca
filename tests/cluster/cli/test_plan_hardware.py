"""What `plan` finds and assumes. The GPUs are mocks."""

import json

import pytest
import shapes
import torch
from typer.testing import CliRunner

from latentserve.cluster.cli.commands import cli
from latentserve.workers import inspection
from latentserve.workers.executor import survey
from latentserve.workers.protocol.machine import Machine, Memory

GIB = 2**30
R1 = shapes.V3 | shapes.FP8
CARD = Memory("RTX 4090", 24 * GIB, 23 * GIB, 900e9)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def run(config, flags="", host=768, gpus=()):
        machine = Machine(Memory("host", 1024 * GIB, host * GIB, 100e9), 1, tuple(gpus))
        monkeypatch.setattr(inspection, "survey", lambda: machine)
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = CliRunner().invoke(cli, ["plan", *([str(tmp_path)] if config else []), *flags.split()])
        return {line[:24].strip(): line[24:] for line in result.stdout.splitlines()}, str(result.exception or "")

    return run


def test_the_survey_reads_each_gpu_and_leaves_most_of_its_memory_alone(monkeypatch):
    sizes, ones = [], torch.ones
    monkeypatch.setattr(torch, "ones", lambda count, device: sizes.append((str(device), 4 * count)) or ones(8))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    answers = {"is_available": True, "device_count": 2, "mem_get_info": (GIB, 24 * GIB), "get_device_name": "A"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert [(gpu.name, gpu.total, gpu.free) for gpu in survey.survey().gpus] == [("A", 24 * GIB, GIB)] * 2
    assert sizes[1:] == [("cuda:0", GIB // 4), ("cuda:1", GIB // 4)]


def test_with_no_model_only_the_machine_is_described(plan):
    rows, problem = plan(None, gpus=[CARD, CARD])
    assert not problem and list(rows) == ["this machine", "this machine's GPUs"]
    assert rows["this machine's GPUs"] == "2 x RTX 4090; 23.0 of 24.0 GiB free, read at 900 GB/s"


def test_a_machine_without_gpus_is_planned_as_one_and_promises_no_speed_for_what_does_not_fit(plan):
    rows, problem = plan(shapes.V2_LITE, host=64)
    assert not problem and rows["ranks"] == "1, on the CPU" and "GPU of a rank" not in rows
    assert float(rows["decode limit"].split()[0]) == pytest.approx(100e9 / (2 * 2.45e9), rel=0.03)
    assert int(rows["tokens that fit"].replace(",", "")) == pytest.approx((64 - 29.3) / 2 * GIB / 31_104, rel=0.01)
    rows, problem = plan(R1, host=256)
    assert "GGUF of about 22" in problem and "decode limit" not in rows


def test_experts_go_to_the_host_that_the_gpus_ranks_share(plan):
    rows, problem = plan(R1, gpus=[CARD, Memory("A100", 80 * GIB, 79 * GIB, 1800e9)])
    assert not problem and rows["ranks"] == "2, on a GPU each"
    assert rows["GPU of a rank"] == "23.0 GiB (free now), read at 900 GB/s (measured)"
    assert rows["host of a rank"] == "384.0 GiB (free now), read at 50 GB/s (measured)"
    assert rows["experts on the host"].startswith("--cpu-experts 58")
    assert "GiB of the GPU for streaming" in rows["experts' copies"]
    assert "do not fit" in plan(R1, "--cpu-experts 0", gpus=[CARD])[1]


@pytest.mark.parametrize(
    ("flags", "gpus", "told"),
    [
        ("--gpu-memory 80 -tp 16", [CARD], "80.0 GiB (given), read at 3,350 GB/s (assumed: an H100's)"),
        ("-tp 16", [], "80.0 GiB (assumed: an H100's), read at 3,350 GB/s (assumed: an H100's)"),
        ("--nodes 2 --bandwidth 4800", [CARD], "80.0 GiB (assumed: an H100's), read at 4,800 GB/s (given)"),
        ("-tp 2", [CARD], "23.0 GiB (assumed for 2 GPUs like the 1 found), read at 900 GB/s (measured)"),
    ],
)
def test_hardware_that_is_not_here_is_called_assumed(plan, flags, gpus, told):
    rows, problem = plan(R1, flags, gpus=gpus)
    assert (rows["GPU of a rank"], problem) == (told, "")


@pytest.mark.parametrize("split", ["", "-tp 2 --data-parallel-attention"])
def test_a_context_that_does_not_fit_fails_the_plan(plan, split):
    """At 31,104 bytes a token, 160,000 take 4.6 GiB."""
    memory = 20 if split else 36
    assert not plan(shapes.V2_LITE, f"--gpu-memory {memory} {split} --max-context 32k")[1]
    problem = plan(shapes.V2_LITE, f"--gpu-memory {memory} {split} --max-context 160k")[1]
    assert "--max-context is 160,000, but" in problem and "--quantization int8 would fit" in problem


def test_adapter_slots_are_counted_and_move_no_experts(plan):
    flags = "--gpu-memory 141 --host-memory 200 -tp 8 --enable-lora"
    assert "--lora-target-modules" in plan(R1, flags)[1]
    assert not plan(R1, f"{flags} --lora-target-modules self_attn")[1]
