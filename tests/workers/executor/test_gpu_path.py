"""As much of the GPU path as a CPU can check."""

import json
import os
import runpy
import subprocess
import sys

import pytest
import tiny
import torch
from engines import generate, open_rank
from paths import ROOT, SUPPORT

from latentserve.workers.executor.memory import memory_for
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

EVERYWHERE = {"attend", "merge", "norm", "activate", "rotate_and_store", "draw"}
FOR_EXPERTS = {"pick", "sort_pairs", "grouped_matmul", "mix"}
FOR_GLM = {"write_and_project", "finish_token", "pool_columns"}
FOR_KDA = {"recur", "activate_rows", "solve_chunks", "carry_matrix", "gate_rows"}
FOR_V4 = {"norm_and_rotate_heads", "copy_slots", "merge_with_sinks"}


@pytest.fixture(scope="module")
def reports():
    """One process for all chips, since imports and models cost as much as compiling. Triton keeps what it built."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SUPPORT / "compile_for_gpu.py"]
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # It only costs time.
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=1800).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["80", "89", "90", "120"])
def test_every_kernel_compiles_within_shared_memory_and_none_after_the_warm_up(reports, arch):
    report = reports[arch]
    assert set(report) >= {"v4", "v41"} | (
        {"v3", "v2-lite", "v2-lite-4-bit", "demo"} if arch in ("80", "90") else set()
    )
    for model, found in report.items():
        names, is_v4 = {name for name, _ in found["kernels"]}, model.startswith("v4")
        assert names >= EVERYWHERE | (FOR_EXPERTS if "v" in model else set())
        assert ("product" in names) == ("v" in model)
        assert ("quantize_rows" in names) == (arch != "80" and ("fp8" in model or model in ("v4", "v4-rounded-cache")))
        assert ({"score_keys", "select_keys"} <= names) == ("v32" in model or model == "pooled" or is_v4)
        assert (names >= FOR_GLM) == (model == "pooled" or is_v4)
        assert (names >= FOR_KDA) == (model in ("hybrid", "depth"))
        assert (names >= FOR_V4) == is_v4
        assert ("attend_over_depth" in names) == (model == "depth")
        assert [kernel for kernel in found["kernels"] if kernel[1] > found["limit"]] == [], model
        assert found["late"] == [], model


def test_padded_decode_in_fixed_buffers_equals_transformers_and_eager():
    runpy.run_path(ROOT / "benchmarks" / "gpu_results.py")["graphs"]("cpu")


@pytest.mark.slow
def test_the_gpu_check_runs_its_parts_and_names_its_skips(tmp_path):
    script, parts = ROOT / "benchmarks" / "gpu_check.py", ["speed.attention", "results.graphs"]
    subprocess.run([sys.executable, script, "--device=cpu", f"--json={tmp_path}/check.json", *parts], check=True)
    skipped, passed = json.loads((tmp_path / "check.json").read_text()).values()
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
