"""The instructions in decode's hot loops, for one of 8 ranks of R1."""

import shapes
import torch
from compiled_code import launches_of

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.types import AttentionShape, PageTable, fp8_group_bytes
from latentserve.workers.check.random_weights import FORMATS, random_quantized

META = torch.device("meta")
FOUR_BITS = [name for name, format in FORMATS.items() if format.bits == 4]
HIDDEN, EXPERT_WIDTH = shapes.V3["hidden_size"], shapes.V3["moe_intermediate_size"]


def attention_instructions(chip, fp8_cache, heads=16):
    """For each key, summed over a block's warps."""
    attention = TritonKernels(META, torch.bfloat16, chip).attention(
        AttentionShape(heads, 512, 64, 16, 0.1, fp8=fp8_cache)
    )
    parts = [0, 1], [4096], [0, 256], range(256), [0]
    attention.plan(PageTable(*(torch.tensor(part, dtype=torch.int32) for part in parts)), causal=True)
    cache = empty(256, 16, fp8_group_bytes(576), dtype=torch.uint8) if fp8_cache else empty(256, 16, 576)
    launch = launch_with("KEYS", lambda: attention.run(empty(1, heads, 512), empty(1, heads, 64), cache), chip)
    code = launch.code()
    return code.loop.total() * code.threads / 32 / launch.named["KEYS"]


def matmul_instructions(chip, format_name, experts):
    """For each weight, summed over a block's threads, at one token: in the experts' first matmul, or a dense one."""
    kernels, format, count = TritonKernels(META, torch.bfloat16, chip), FORMATS[format_name], 8 if experts else 1

    def packed(outputs, inputs):
        with META:
            return kernels.pack([random_quantized(format, outputs, inputs)] * count, count, outputs, inputs, format)

    x, gate_up = empty(1, HIDDEN), packed(2 * EXPERT_WIDTH, HIDDEN)
    routed = empty(1, 8, dtype=torch.int32), empty(1, 8, dtype=torch.float32)
    matrices = kernels.arrange_gated(gate_up), packed(HIDDEN, EXPERT_WIDTH)
    launch = launch_with(
        "DEPTH", lambda: kernels.moe(x, *routed, *matrices) if experts else kernels.linear(x, gate_up), chip
    )
    code = launch.code()
    return code.loop.total() * code.threads / (launch.named["OUTPUTS"] * launch.named["DEPTH"])


def launch_with(parameter, work, chip):
    return next(launch for launch in launches_of(work, chip) if parameter in launch.named)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)
