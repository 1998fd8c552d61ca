"""Split-K in one launch. If a matmul has too few tiles to fill the GPU, several programs share each tile's inputs.

Each program writes its sums and counts its arrival, and the last to arrive adds them up. No program waits for another.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.cuda.chip import Chip

PROGRAMS_PER_PROCESSOR = 4  # While one program waits for memory, the others dequantize.
LEAST_SPLIT = 256  # The fewest inputs in a split. Fewer would not repay writing and rereading their sums.
MOST_ROWS = 512  # One program rereads the rows of all splits, while the others have ended.
MOST_PROGRAMS = 2048
UNIT = tl.constexpr(128)  # A split is made of these many inputs at a time, which every tile's depth divides.


class Splits(NamedTuple):
    """One argument of a kernel. Triton specializes a tuple's integers, so the count of splits is left to the grid."""

    sums: Any  # [tiles, splits, rows, columns], in float32
    arrivals: Any  # [tiles]


def plan(x: Tensor, programs: int, inputs: int, tiles: dict[str, Any], chip: Chip) -> tuple[Splits, int]:
    """Return the workspace and the count of splits, which must be the grid's third dimension."""
    wanted = min(PROGRAMS_PER_PROCESSOR * chip.processors, MOST_PROGRAMS) // max(1, programs)
    most = 1 if chip.deterministic else min(inputs // LEAST_SPLIT, MOST_ROWS // tiles["ROWS"])
    units = triton.cdiv(inputs, UNIT.value)
    count = triton.cdiv(units, triton.cdiv(units, max(1, min(wanted, most))))
    sums = x.new_empty(programs if count > 1 else 0, count, tiles["ROWS"], tiles["OUTPUTS"], dtype=torch.float32)
    return Splits(sums, arrivals_on(x.device)), count


@functools.cache
def arrivals_on(device: torch.device) -> Tensor:
    """Every launch leaves these counters at zero, so a device's matmuls share them, and must share a stream too."""
    return torch.zeros(MOST_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit
def own_inputs(inputs: int) -> tuple[tl.tensor, tl.tensor]:
    """Return where this program's inputs start and stop."""
    length = tl.cdiv(tl.cdiv(inputs, UNIT), tl.num_programs(2)) * UNIT
    start = tl.program_id(2) * length
    return start, tl.minimum(start + length, inputs)


@triton.jit
def add_splits(sums: tl.tensor, live: tl.tensor, splits: Splits) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile's whole sums, and whether this program has them. The order of arrival changes no bit."""
    SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
    count = tl.num_programs(2)
    last = count == 1
    if count > 1:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        place = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
        at = splits.sums + tile * count * SIZE + place
        tl.store(at + tl.program_id(2) * SIZE, sums, live[:, None])
        tl.debug_barrier()  # One thread counts the arrival, so the others' stores must come before it.
        last = tl.atomic_add(splits.arrivals + tile, 1, sem="acq_rel", scope="gpu") == count - 1
        if last:
            tl.store(splits.arrivals + tile, 0)
            sums = tl.zeros_like(sums)
            for split in tl.range(count, loop_unroll_factor=4 if SIZE <= 2048 else 1):
                sums += tl.load(at + split * SIZE, live[:, None], 0.0, cache_modifier=".cg")
    return sums, last
