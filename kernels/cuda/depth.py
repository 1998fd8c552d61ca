"""Attention over depth, a token to a program. An online softmax lets it read each sum once."""

import triton
import triton.language as tl

from latentserve.kernels.cuda.rows import normalized


@triton.jit(do_not_specialize=["count"])
def attend_over_depth(
    sums: tl.tensor, stride: int, count: int, add: tl.tensor, query: tl.tensor, weight: tl.tensor, out: tl.tensor,
    width: int, epsilon: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    first = sums + token * stride + column
    running = tl.load(first, inside, 0.0)
    if add is not None:
        running += tl.load(add + token * width + column, inside, 0.0)
        tl.store(first, running, inside)
    asked = tl.load(query + column, inside, 0.0)
    mixed = running.to(tl.float32)
    best, total = tl.sum(normalized(mixed, asked, width, epsilon)), 1.0
    for number in range(1, count):
        banked = tl.load(first + number * width, inside, 0.0).to(tl.float32)
        score = tl.sum(normalized(banked, asked, width, epsilon))
        highest = tl.maximum(best, score)
        kept, share = tl.exp(best - highest), tl.exp(score - highest)
        mixed, total, best = mixed * kept + banked * share, total * kept + share, highest
    result = normalized(mixed / total, tl.load(weight + column, inside, 0.0), width, epsilon)
    tl.store(out + token * width + column, result, inside)
