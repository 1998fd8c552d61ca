"""Every kind of layout, and seeded matrices in any of them."""

import torch
import torch.nn.functional as F

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantized import Quantized

E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
WIDE_TABLE = (-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127)
# Named after a file format that is held so, or nearly.
FORMATS = {
    "Q4_0": WeightFormat(bits=4, zero=8),
    "Q5_1": WeightFormat(bits=5, has_offsets=True),
    "Q8_0": WeightFormat(bits=8, zero=128),
    "Q2_K": WeightFormat(bits=2, block=256, has_offsets=True, group=16, step_bits=4),
    "Q3_K": WeightFormat(bits=3, zero=4, block=256, group=16, step_bits=6, step_zero=32),
    "Q4_K": WeightFormat(bits=4, block=256, has_offsets=True, step_bits=6),
    "Q6_K": WeightFormat(bits=6, zero=32, block=256, group=16, step_bits=8, step_zero=128),
    "IQ4_XS": WeightFormat(bits=4, table=WIDE_TABLE, block=256, step_bits=6, step_zero=32),
    "MXFP4": WeightFormat(bits=4, table=E2M1, scale_dtype="bfloat16"),
    "NVFP4": WeightFormat(bits=4, table=E2M1, block=256, scale_dtype="float32", group=16, step_bits=8, e4m3_steps=True),
    "AWQ": WeightFormat(bits=4, block=128, has_zeros=True),
    "GPTQ-8": WeightFormat(bits=8, block=64, scale_dtype="bfloat16", has_zeros=True),
}


def code_bits(format: WeightFormat) -> int:
    return format.codebook.key_bits if format.codebook else format.bits


def random_quantized(format: WeightFormat, outputs: int, inputs: int) -> Quantized:
    """Its products with values near 1 are near 1. Many float16 scales are subnormal, as in real files."""

    def codes(limit: int, width: int) -> torch.Tensor:
        return torch.randint(limit, (outputs, width), dtype=torch.uint8)

    blocks, groups = format.blocks(inputs), format.groups(inputs)
    largest_level = max(map(abs, format.table)) if format.table else 2**format.bits
    largest_step = 100 if format.e4m3_steps else 2**format.step_bits / (format.step_divisor or 1)
    size = 3 * inputs**-0.5 / largest_step
    dtype = getattr(torch, format.scale_dtype)
    parts = {"scales": (torch.randn(outputs, blocks) * size / largest_level).to(dtype)}
    if format.has_zeros:
        parts["zeros"] = codes(2**format.bits, blocks)
    if format.has_offsets:
        parts["offsets"] = (torch.randn(outputs, blocks) * size / 2).to(dtype)
    if format.step_bits:
        parts["steps"] = codes(127 if format.e4m3_steps else 2**format.step_bits, groups)
    if format.step_bits and format.has_offsets:
        parts["offset_steps"] = codes(2**format.step_bits, groups)
    if format.codebook:
        keys = torch.randint(2 ** code_bits(format), (outputs, inputs // format.run), dtype=torch.int32)
        return Quantized(format, keys, **parts)
    return Quantized(format, codes(2**format.bits, inputs), **parts)


def fp8_blocks(
    weight: torch.Tensor, scale_format: str | None = None, block: int = 128
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """e4m3 values, and a scale for each square block."""
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % block, 0, -rows % block))
    blocks = padded.unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    if scale_format == "ue8m0":
        scales = scales.log2().ceil().exp2()
    values = (blocks / scales).to(torch.float8_e4m3fn)
    values, meant = (
        each.view(padded.shape)[:rows, :columns].contiguous() for each in (values, values.float() * scales)
    )
    return {"weight": values, "weight_scale_inv": scales[:, 0, :, 0].contiguous()}, meant
