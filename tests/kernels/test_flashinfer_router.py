"""FlashInfer's router through its real wrappers on a CPU, with stand-ins for its compiled modules."""

import dataclasses
from unittest import mock

import pytest
import torch
from flashinfer_decode_stand_ins import routers
from flashinfer_stand_ins import kernels_on_a_cpu

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.types import Routing, Scoring
from latentserve.workers.check.kernel_checks import REFERENCE

pytest.importorskip("flashinfer", reason="`make test` installs FlashInfer.")

V3 = Routing(8, 8, 4, 2, Scoring.SIGMOID, True, 2.5)


def reference(kernels, x, gate, *rest):
    """The interpreter cannot multiply bfloat16, so this takes the place of Triton's router."""
    return REFERENCE.route(x, gate.float(), *rest)


@pytest.mark.parametrize(
    ("change", "parts"),
    [({}, ["logits", "picks"]), ({"shared": True}, ["logits"]), ({"normalize": False}, ["logits"])],
    ids=str,
)
def test_it_gives_the_references_experts_and_serves_only_small_batches(change, parts):
    routing = dataclasses.replace(V3, **change)
    with mock.patch.object(TritonKernels, "route", reference), kernels_on_a_cpu() as kernels, routers() as served:
        x, gate, bias = torch.randn(17, 7168).bfloat16(), (torch.randn(256, 7168) / 60).bfloat16(), torch.rand(256) / 5
        kernels.route(x[:1], gate, bias, routing)
        [operation] = kernels.operations(512)
        [path] = operation.paths
        case = next(iter(path.cases()))
        assert relative_error(case.fast(), case.plain()) < 1e-5
        path.adopt()
        served.clear()
        for tokens in (2, 17):
            kernels.route(x[:tokens], gate, bias, routing)
    assert served == parts
