"""Blackwell's FP4 paths through FlashInfer's real wrappers on a CPU, and the trial that chooses the weights' layout."""

import dataclasses
import itertools

import pytest
import tiny
import torch
import torch.distributed as dist
from engines import open_rank, scored

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.quantized import alternate
from latentserve.kernels.reference import OPERATIONS, Kernels
from latentserve.kernels.types import SWIGLU, Activation, Gating
from latentserve.workers import rank
from latentserve.workers.check import fp4_checks as checks
from latentserve.workers.check.fp4_checks import mxfp4, nvfp4, packed
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.autotuning import autotuner
from latentserve.workers.executor.autotuning.results import TrialResults

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer.")
stand_ins = pytest.importorskip("blackwell_stand_ins")
PICKS = torch.tensor([[0, 1]], dtype=torch.int32)


@pytest.fixture(autouse=True)
def quick_baseline(monkeypatch):
    """The reference reads the baseline's layout too, and is far quicker than Triton's interpreter."""
    monkeypatch.setattr(TritonKernels, "plain_linear", Kernels.linear)
    monkeypatch.setattr(TritonKernels, "plain_moe", lambda self, *arguments: Kernels.moe(checks.REFERENCE, *arguments))


def offers(kernels):
    return [each.name for each in kernels.operations(16) if checks.NAME in [path.kernel for path in each.paths]]


def expert_stacks(kernels, matrix=nvfp4, hidden=512, width=128, activation=SWIGLU, up=None):
    gate_up = packed(kernels, [alternate(matrix(width, hidden), (up or matrix)(width, hidden)) for _ in range(2)])
    return dataclasses.replace(gate_up, activation=activation), packed(kernels, [matrix(hidden, width)] * 2)


def run_experts(kernels, gate_up, down):
    x = torch.linspace(-2, 2, gate_up.inputs, dtype=kernels.dtype)[None]
    return kernels.moe(x, PICKS, torch.ones(1, 2), gate_up, down)


def tune(kernels, folder, monkeypatch, seconds=(2, 1)):
    """Run the real trial, in which the baseline and then the fast path take these times."""
    times = itertools.cycle(seconds)
    monkeypatch.setattr(autotuner, "timed", lambda run, *_: (run(), next(times)))
    tuner = autotuner.Autotuner(Rendezvous(dist.HashStore(), 0, 1), kernels.device, TrialResults(folder, "a machine"))
    tuner.choose(kernels.operations(64))
    return tuner.choices


@pytest.mark.parametrize("capability, check", [(chip, each) for chip in (100, 120) for each in checks.CHECKS[chip]])
def test_each_kernel_gives_the_references_results(capability, check):
    with stand_ins.blackwell_on_a_cpu(capability) as kernels:
        check(kernels)


def test_conversion_changes_no_weight_and_keeps_the_codes_memory():
    matrix = nvfp4(160, 128, largest_input=6.0)
    with stand_ins.blackwell_on_a_cpu() as kernels:
        weight = packed(kernels, [matrix])
        x = 6 * torch.eye(128, dtype=torch.bfloat16)  # NVFP4 holds these exactly.
        kernels.linear(x, weight)
        before = weight.data.clone()
        checks.adopt_layouts(kernels)
        found = kernels.linear(x, weight)
    torch.testing.assert_close(found.float(), 6 * matrix.dequantize().T, rtol=2**-8, atol=0)
    assert not torch.equal(weight.data, before) and not weight.parts


@pytest.mark.parametrize("capability, matrix", [(100, nvfp4), (120, nvfp4), (100, mxfp4)])
def test_a_trial_on_one_layer_converts_every_layer(capability, matrix, tmp_path, monkeypatch):
    with stand_ins.blackwell_on_a_cpu(capability) as kernels:
        layers = [expert_stacks(kernels, matrix, activation=checks.CLAMPED) for _ in range(3)]
        before = [run_experts(kernels, *layer) for layer in layers]
        [choice] = tune(kernels, tmp_path, monkeypatch)
        assert choice.kernel == checks.NAME, choice
        for layer, expected in zip(layers, before, strict=True):
            assert 0 < relative_error(run_experts(kernels, *layer), expected) < (0.3 if matrix is nvfp4 else 0.02)
            assert not layer[0].parts and not layer[1].parts


@pytest.mark.skipif("v3-nvfp4" in tiny.UNWRITABLE, reason="compressed-tensors writes the checkpoint.")
def test_a_modelopt_checkpoint_is_served_in_the_winning_layouts(tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    folder = tiny.write("v3-nvfp4", tmp_path / "model", **sizes)
    for name in {*OPERATIONS, "pack_gate", "graph_sizes"} - {"linear", "moe"}:  # The interpreter cannot multiply bf16.
        monkeypatch.setattr(TritonKernels, name, getattr(Kernels, name))
    with stand_ins.blackwell_on_a_cpu() as kernels:
        monkeypatch.setattr(rank, "open_kernels", lambda *_: kernels)
        engine = open_rank(folder, dtype="bfloat16", enable_prefix_caching=False, max_num_batched_tokens=32).engine
        before = torch.tensor(scored(engine, list(range(5, 25)))[1][0])
        won = [choice.operation for choice in tune(kernels, tmp_path, monkeypatch) if choice.kernel == checks.NAME]
        after = torch.tensor(scored(engine, list(range(5, 25)))[1][0])
    assert {name.partition(",")[0] for name in won} == {"products (NVFP4", "experts (NVFP4"}
    assert 0.9 < torch.corrcoef(torch.stack([before, after]))[0, 1] < 0.9999


def test_the_trial_does_not_depend_on_the_range_that_the_checkpoint_was_calibrated_for(tmp_path, monkeypatch):
    with stand_ins.blackwell_on_a_cpu() as kernels:
        kernels.linear(torch.ones(1, 512, dtype=torch.bfloat16), packed(kernels, [nvfp4(128, 512, largest_input=0.01)]))
        run_experts(kernels, *expert_stacks(kernels, lambda *shape: nvfp4(*shape, gain=30, largest_input=0.01)))
        assert [choice.kernel for choice in tune(kernels, tmp_path, monkeypatch)] == [checks.NAME] * 2


@pytest.mark.parametrize("fault", ["it failed", "its results differ", "it takes 2.00"])
def test_a_path_that_loses_its_trial_leaves_the_baseline_serving(fault, tmp_path, monkeypatch):
    if fault == "it failed":
        monkeypatch.setattr(stand_ins.TrtllmExperts, "__init__", lambda self: 1 / 0)
    if fault == "its results differ":  # The kernel ignores a clamp that real activations seldom reach.
        monkeypatch.setattr(stand_ins, "gated", lambda up, gate, *_: (up, gate))
    with stand_ins.blackwell_on_a_cpu() as kernels:
        layer = expert_stacks(kernels, activation=Activation(Gating.CLAMPED_INPUTS, 10.0, 10.0))
        before = run_experts(kernels, *layer)
        [choice] = tune(kernels, tmp_path, monkeypatch, (1, 2) if "takes" in fault else (2, 1))
        assert choice.kernel == "triton" and fault in choice.why
        assert torch.equal(run_experts(kernels, *layer), before)


def in_other_scales(*shape):
    matrix = mxfp4(*shape)
    return dataclasses.replace(matrix, scales=matrix.scales * 1.5)


DECLINED = {
    "an uneven share": ({}, {"width": 96}),
    "a narrow model": ({}, {"hidden": 384}),
    "no input scales": ({}, {"matrix": lambda *shape: nvfp4(*shape, largest_input=0)}),
    "another activation": ({}, {"activation": Activation(Gating.CLAMPED_SILU, 7.0, 7.0)}),
    "a clamp on unlike scales": ({}, {"activation": checks.CLAMPED, "up": lambda *shape: nvfp4(*shape, gain=2)}),
    "scales that are no exponents": ({}, {"matrix": in_other_scales}),
    "MXFP4 on a workstation": ({"capability": 120}, {"matrix": mxfp4}),
    "the flag": ({"fp8_activations": False}, {}),
    "Hopper": ({"capability": 90}, {}),
    "float16": ({"dtype": torch.float16}, {}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_experts_that_the_kernels_cannot_take_stay_with_triton(reason):
    settings, shapes = DECLINED[reason]
    with stand_ins.blackwell_on_a_cpu(**settings) as kernels:
        run_experts(kernels, *expert_stacks(kernels, **shapes))
        assert offers(kernels) == []


def test_the_flag_keeps_mxfp4_whose_activations_stay_in_bf16():
    with stand_ins.blackwell_on_a_cpu(fp8_activations=False) as kernels:
        kernels.linear(torch.ones(1, 128, dtype=torch.bfloat16), packed(kernels, [nvfp4(128, 128)]))
        run_experts(kernels, *expert_stacks(kernels, mxfp4))
        assert offers(kernels) == ["experts (MXFP4, 2x2x512x128)"]


def test_a_head_that_is_the_embedding_too_keeps_its_layout():
    with stand_ins.blackwell_on_a_cpu() as kernels:
        table = packed(kernels, [nvfp4(128, 128)])
        kernels.linear(kernels.lookup(torch.tensor([3]), table), table)
        assert offers(kernels) == []
