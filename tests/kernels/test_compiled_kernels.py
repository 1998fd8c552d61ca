"""The Triton kernels as five GPUs would get them: their machine code, and the arguments that reach the driver."""

import pytest
from compiled_code import CHIPS, printed_by
from kernel_list import every_kernel
from paths import SUPPORT

pytestmark = pytest.mark.slow

EVERYWHERE = {"attend", "norm", "rotate_and_store", "draw"}
FOR_GLM = {"write_and_project", "finish_token", "pool_columns"}
FOR_KDA = {"recur", "activate_rows", "solve_chunks", "carry_matrix", "gate_rows"}
FOR_V4 = {"norm_and_rotate_heads", "copy_slots", "merge_with_sinks"}


@pytest.fixture(scope="module")
def reports():
    """One process for all chips, since imports and models take seconds. Triton keeps what it built."""
    return printed_by(SUPPORT / "compile_for_gpu.py")


@pytest.fixture(params=CHIPS)
def arch(request):
    return request.param


@pytest.fixture
def report(reports, arch):
    return reports[str(arch)]


def test_every_kernel_is_compiled(report, arch):
    """A new kernel fails this until a model in compile_for_gpu.py launches it."""
    assert every_kernel() - set(report["compiled"]) == ({"fp8.quantize_rows"} if arch == 80 else set())


def test_each_model_launches_its_own_kernels_and_none_compiles_after_the_warm_up(report):
    assert report["late"] == []
    for model, launched in report["launched"].items():
        names, is_v4 = set(launched), model.startswith("v4")
        assert names >= EVERYWHERE
        assert (names >= {"product", "grouped_matmul"}) == ("v" in model)
        assert (names >= {"score_keys", "select_keys"}) == ("v32" in model or model == "pooled" or is_v4)
        assert (names >= FOR_GLM) == (model == "pooled" or is_v4)
        assert (names >= FOR_KDA) == (model in ("hybrid", "depth"))
        assert (names >= FOR_V4) == is_v4
        assert ("attend_over_depth" in names) == (model == "depth")


def test_every_kernel_fits_in_shared_memory_and_none_spills_at_decode(report):
    assert report["code"] == []


def test_the_hot_loops_of_decode_stay_short_on_an_h100(reports):
    assert reports["loops"]["FP8 cache over bf16"] <= 1.3
    assert max(reports["loops"]["for each weight"]) <= 4


def test_the_driver_gets_each_argument_where_the_ptx_reads_it_and_a_grid_that_cuda_takes(report):
    assert report["arguments"] == report["grids"] == []


def test_the_checks_catch_planted_faults():
    found = printed_by(SUPPORT / "planted_kernels.py")
    assert found["sound"] == []
    assert found["wide integer"] == ["scale: stride is 2147483648 and arrives as -2147483648"]
    assert [fault.split()[1] for fault in found["swapped tuple"]] == ["tensors[0]", "tensors[2]"]
    assert found["tall grid"] == ["scale: CUDA refuses the grid (1, 65536)"]
    assert [fault.split()[:2] for fault in found["spill"]] == [["iterate", "spills"]]
    assert found["sines"] == [32, 96]  # A thread has 32 of the 1,024 values, and takes one or three sines of each.


def test_with_deterministic_no_launch_follows_the_batch():
    for report in printed_by(SUPPORT / "deterministic_launches.py").values():
        assert all(each == report["tilings"][0] for each in report["tilings"])
        assert report["splits"] == [1]
        assert not {"merge", "solve_chunks"} & set(report["kernels"])
        assert not {"mm", "bmm", "addmm", "linear", "matmul"} & set(report["torch"])
        assert report["code"] == []
