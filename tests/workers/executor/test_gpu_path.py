"""As much of the GPU path as a CPU can check."""

import json
import runpy
import subprocess
import sys

import pytest
import tiny
import torch
from engines import generate, open_rank
from paths import ROOT

from latentserve.workers.executor.memory import memory_for
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError


def test_padded_decode_in_fixed_buffers_equals_transformers_and_eager():
    runpy.run_path(ROOT / "benchmarks" / "gpu_results.py")["graphs"]("cpu")


@pytest.mark.slow
def test_the_gpu_check_runs_its_parts_and_names_its_skips(tmp_path):
    script, parts = ROOT / "benchmarks" / "gpu_check.py", ["speed.attention", "results.graphs"]
    subprocess.run([sys.executable, script, "--device=cpu", f"--json={tmp_path}/check.json", *parts], check=True)
    skipped, passed = map(json.loads((tmp_path / "check.json").read_text()).get, parts)
    assert (skipped["state"], skipped["why"], passed["state"]) == ("skipped", "There is no GPU.", "passed")


@pytest.mark.parametrize(
    ("model", "prompt"),
    [("v3", [9, 8, 7] * 7), ("glm5", list(range(27))), pytest.param("ling", [9, 8, 7], marks=pytest.mark.slow)],
)
def test_the_triton_kernels_serve_a_model_in_the_interpreter(checkpoint, model, prompt):
    rank = open_rank(checkpoint(model), kernels="triton", max_num_seqs=1)
    [found] = generate(rank.engine, [Submit(Key("a", 0, 0), prompt, Sampling(0, 4, temperature=0))])
    assert rank.facts.kernels == "triton"
    assert found == tiny.greedy(tiny.oracle(checkpoint(model)), prompt, 4)


def test_running_out_of_gpu_memory_names_the_flag():
    with pytest.raises(StartupError, match="for a step; lower --flag"), memory_for("a step", "lower --flag"):
        raise torch.OutOfMemoryError
