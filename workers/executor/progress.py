"""Signs of life from a rank that is compiling, so that a slow start is not taken for a stalled one."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from latentserve.workers.protocol.polling import polling

INTERVAL = 1.0  # The seconds between two reports.


def watching_compilers(report: Callable[[float], object]) -> contextlib.AbstractContextManager[None]:
    """Report `compiler_seconds` from another thread while the block runs."""
    return polling(lambda: report(compiler_seconds()), INTERVAL)


def compiler_seconds() -> float:
    """Return the CPU time of this process's children: cc, Triton's ptxas, and FlashInfer's ninja and nvcc.

    The process's own time would not do, because a rank that waits in a collective spins.
    """
    children = defaultdict(list)
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):  # The process may have ended meanwhile.
            # After the name come the state and the parent, and later four CPU times. See proc_pid_stat(5).
            fields = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()
            children[int(fields[1])].append((int(process), sum(map(int, fields[11:15]))))

    def ticks_below(parent: int) -> int:
        return sum(ticks + ticks_below(child) for child, ticks in children.pop(parent, []))

    ended = os.times()
    return round(ended.children_user + ended.children_system + ticks_below(os.getpid()) / os.sysconf("SC_CLK_TCK"), 1)
