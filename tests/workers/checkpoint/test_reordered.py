"""Checkpoints whose columns were reordered stay quantized. test_parity.py runs one on several ranks."""

import pytest
import torch
from engines import generate, open_rank
from shapes import weights_of
from test_schemes import rewritten

from latentserve.kernels.choose import choose
from latentserve.kernels.quantized import Quantized, alternate, dequantize
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.planning.footprint import tensor_bytes
from latentserve.workers.protocol.messages import Key, Sampling, Submit

EXPERT = "model.layers.1.mlp.experts.{}.{}_proj"


def swiglu(source, expert, x):
    gate, up, down = (
        dequantize(source.read(f"{EXPERT.format(expert, name)}.weight")) for name in ("gate", "up", "down")
    )
    return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_matrix_stays_quantized_in_about_the_bytes_that_plan_counts(checkpoint, ranks):
    source = Checkpoint(checkpoint("v3-desc-act"))
    for name, spec in weights_of(source.model, ranks - 1, ranks).items():
        if "_proj" in name:
            weight = source.read(name, spec.rows, spec.columns)
            assert isinstance(weight, Quantized)
            held = len(weight) * weight.format.row_bytes(weight.shape[1])
            planned, _ = tensor_bytes(source.model, spec._replace(copied=0), 2)
            assert held == pytest.approx(planned, rel=0.3 if "o_proj" in name and ranks > 1 else 0)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_each_expert_reads_its_input_in_its_own_order(checkpoint, backend):
    """One pick is another rank's expert."""
    source = Checkpoint(checkpoint("v3-desc-act"))
    kernels = choose(backend, torch.device("cpu"), torch.float32, 1)
    gates, ups, downs = (
        [source.read(f"{EXPERT.format(expert, name)}.weight") for expert in range(3)] for name in ("gate", "up", "down")
    )
    stacks = [
        kernels.pack(each, 3, *each[0].shape, each[0].format) for each in (list(map(alternate, gates, ups)), downs)
    ]
    x = torch.randn(2, 128)
    found = kernels.moe(x, torch.tensor([[2, 0], [3, 1]], dtype=torch.int32), torch.ones(2, 2), *stacks)
    expected = torch.stack([swiglu(source, 2, x[0]) + swiglu(source, 0, x[0]), swiglu(source, 1, x[1])])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_replayed_decode_gives_the_reference_s_tokens(checkpoint):
    submit = Submit(Key("a", 0, 0), [5, 6, 7], Sampling(0, 8, temperature=0))
    ranks = (open_rank(checkpoint("v3-desc-act"), kernels=name, cache_tokens=256) for name in ("cpu", "reference"))
    found, expected = (generate(rank.engine, [submit]) for rank in ranks)
    assert found == expected


def test_groups_that_no_quantizer_would_choose_are_dequantized(checkpoint, tmp_path):
    """One expert's gate and up differ in their groups, and another's down has a group that is too large."""

    def change(tensors):
        tensors[f"{EXPERT.format(1, 'up')}.g_idx"] = tensors[f"{EXPERT.format(1, 'up')}.g_idx"].flip(0)
        tensors[f"{EXPERT.format(2, 'down')}.g_idx"][:20] = 0

    usual = Checkpoint(checkpoint("v3-desc-act"))
    unusual = Checkpoint(rewritten(checkpoint("v3-desc-act"), tmp_path, change))
    for name in ("gate", "up", "down"):
        assert not isinstance(unusual.read(f"{EXPERT.format(0, name)}.weight"), Quantized)
    x = torch.randn(3, 128)
    torch.testing.assert_close(swiglu(unusual, 0, x), swiglu(usual, 0, x), atol=1e-4, rtol=1e-4)
