"""Programmatic dependent launch: from sm_90, a kernel may be set up while the one before it is still ending.

Such a kernel has the parameter `launch_pdl`, which Triton also reads as the launch's option, and begins with
`wait_for_inputs`. It touches no memory before that, so it sees just what it would in the stream's order.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from latentserve.kernels.cuda.chip import Chip


def has_pdl(chip: Chip) -> bool:
    return chip.capability >= 90 and not triton.knobs.runtime.interpret


@triton.jit
def wait_for_inputs(launch_pdl: tl.constexpr) -> None:
    if launch_pdl:
        gdc_wait()
