"""Signs of life from a rank that is compiling, so that a slow start is not taken for a stalled one."""

import contextlib
from collections.abc import Callable

import psutil

from latentserve.workers.protocol.polling import polling

INTERVAL = 1.0  # The seconds between two reports.


def watching_compilers(report: Callable[[float], object]) -> contextlib.AbstractContextManager[None]:
    """Report `compiler_seconds` from another thread while the block runs."""
    return polling(lambda: report(compiler_seconds()), INTERVAL)


def compiler_seconds() -> float:
    """Return the CPU time of this process's children: cc, Triton's ptxas, and FlashInfer's ninja and nvcc.

    The process's own time would not do, because a rank that waits in a collective spins.
    """
    own = psutil.Process()
    times = own.cpu_times()
    seconds = times.children_user + times.children_system
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):  # The child may have ended meanwhile.
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return round(seconds, 1)
