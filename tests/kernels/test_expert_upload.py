"""Experts that a device converts from the host's panels are, bit for bit, those that it would have loaded."""

from dataclasses import replace

import pytest
import torch
from device_watch import watched

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.formats import FP8
from latentserve.kernels.quantized import Quantized
from latentserve.kernels.reference import Kernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.checkpoint.gguf.types import LATTICES, lattice_format
from latentserve.workers.layers.offload import upload

CPU, META = torch.device("cpu"), torch.device("meta")
KINDS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "FP8": FP8, **FORMATS}
KINDS |= {name: lattice_format(name) for name in LATTICES}
KINDS |= {"Q4_K cut": replace(FORMATS["Q4_K"], block=96), "reordered": replace(FORMATS["AWQ"], reordered=True)}
COUNT = 5
SHAPES = [(70, 616), (37, 40)]  # Neither fills its last panel or its last chunk. The first has several slabs.


def random_matrix(kind, outputs, inputs):
    if isinstance(kind, torch.dtype):
        return torch.randn(outputs, inputs).to(kind)
    if kind == FP8:
        codes = torch.randint(256, (outputs, inputs), dtype=torch.uint8)
        return Quantized(FP8, codes, torch.rand(outputs, FP8.blocks(inputs)))
    matrix = random_quantized(kind, outputs, inputs)
    return replace(matrix, order=torch.randperm(inputs).int()) if kind.reordered else matrix


@pytest.mark.parametrize("name", KINDS)
def test_uploaded_experts_are_those_that_the_device_packs_from_the_checkpoint(name, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(upload, "PIECE_WEIGHTS", 2 * 70 * 616)
    kind = KINDS[name]
    dtype, format = (kind, None) if isinstance(kind, torch.dtype) else (torch.float32, kind)
    host, device = CpuKernels(dtype, 1), Kernels(CPU, dtype)
    matrices = {shape: [random_matrix(kind, *shape) for _ in range(COUNT)] for shape in SHAPES}
    layer = tuple(host.pack(own, COUNT, *shape, format) for shape, own in matrices.items())

    uploader = upload.Uploader(host, CPU, [layer])
    found = uploader.new_stacks(layer, 4, lambda shape, dtype: torch.zeros(shape, dtype=dtype))
    uploader.copy(layer, range(2, 5), found, 1, Fence(CPU))
    uploader.copy(layer, range(1, 2), found, 0, Fence(CPU))
    held = 0
    for stack, (shape, own) in zip(found, matrices.items(), strict=True):
        expected = device.pack(own[1:], 4, *shape, format)
        torch.testing.assert_close((stack.data, stack.parts), (expected.data, expected.parts), atol=0, rtol=0)
        held += expected.data.nbytes + sum(part.nbytes for key, part in expected.parts.items() if key != "codebook")
    assert 4 * uploader.expert_bytes(layer) == held


@pytest.mark.parametrize("name", ["FP8", "Q3_K", "IQ3_S", "reordered"])
def test_a_conversion_never_makes_the_host_wait(name):
    host, format = CpuKernels(torch.float32, 1), KINDS[name]
    layer = (host.pack([random_matrix(format, 32, 256)], 1, 32, 256, format),) * 2
    uploader = upload.Uploader(host, META, [layer])
    targets = uploader.new_stacks(layer, 1, lambda shape, dtype: torch.empty(shape, dtype=dtype, device=META))
    with watched():  # It fails at a copy that blocks, and at any read of the device.
        uploader.copy(layer, range(1), targets, 0, Fence(META))
