"""What decode's Triton kernels compile to on five chips. It needs no GPU, and takes minutes the first time."""

import json

from compile_for_gpu import MODELS, Trace
from compiled_code import CHIPS, distinct, printed_by
from hot_loops import FOUR_BITS, attention_instructions, matmul_instructions


def of_decode() -> dict[str, float]:
    return printed_by(__file__)


def spills() -> dict[str, float]:
    rows = {}
    for arch, chip in CHIPS.items():
        launches = distinct(launch for model in MODELS for launch in Trace.of(model, chip).decode)
        codes = [launch.code() for launch in launches]
        spilling = sorted((code for code in codes if code.spilled), key=lambda code: code.spilled)
        rows[f"sm_{arch}: decode kernels that spill, of {len(codes)} variants (target 0)"] = len(spilling)
        rows |= {f"sm_{arch}: most bytes that {code.name} spills": code.spilled for code in spilling}
    return rows


def loops() -> dict[str, float]:
    rows = {}
    for arch, chip in CHIPS.items():
        for heads in (16, 128):  # With data-parallel attention, a rank has all heads.
            plain, fp8 = (attention_instructions(chip, fp8_cache, heads) for fp8_cache in (False, True))
            rows[f"sm_{arch}: {heads} heads, a warp's instructions for each key in bf16"] = plain
            rows[f"sm_{arch}: {heads} heads, an FP8 cache's instructions over bf16's (target 1.3)"] = fp8 / plain
        for name in FOUR_BITS:
            for kind, experts in [("dense", False), ("experts", True)]:
                found = matmul_instructions(chip, name, experts)
                rows[f"sm_{arch}: {name}, {kind}, instructions for each weight (target 4)"] = found
    return rows


if __name__ == "__main__":
    print(json.dumps(spills() | loops()))
