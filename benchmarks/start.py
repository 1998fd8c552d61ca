"""From the command to the first token, and the memory of all the server's processes then.

GGUF names files to serve beside the demo. OTHER_COMMAND names another `latentserve`, such as an earlier release's.
"""

import contextlib
import os
import shlex
import statistics
import time
from pathlib import Path

import psutil
from servers import COMMAND, Server

ROUNDS = int(os.environ.get("ROUNDS", 3))
SETTLE_SECONDS = 1


def first_token() -> dict[str, float]:
    cases: dict[str, list[object]] = {"demo, 2 ranks": ["--tensor-parallel", 2]}
    for file in shlex.split(os.environ.get("GGUF", "")):
        cases[Path(file).stem] = [file, "--tensor-parallel", 1]
    commands = {"ours": COMMAND} | ({"other": other} if (other := os.environ.get("OTHER_COMMAND")) else {})
    return {f"{case}: {row}": value for case, flags in cases.items() for row, value in compare(commands, flags).items()}


def compare(commands: dict[str, str], flags: list[object]) -> dict[str, float]:
    """The commands take turns. The first round fills the caches, as any earlier start would have, and is left out."""
    rounds = [{name: once(command, flags) for name, command in commands.items()} for _ in range(1 + ROUNDS)][1:]
    rows = {}
    for figure in rounds[0]["ours"]:
        medians = {name: statistics.median(each[name][figure] for each in rounds) for name in commands}
        rows |= {f"{figure}, {name}": median for name, median in medians.items()}
        if "other" in medians:
            rows[f"{figure}, ours / other"] = medians["ours"] / medians["other"]
    return rows


def once(command: str, flags: list[object]) -> dict[str, float]:
    began = time.perf_counter()
    with Server(*flags, command=command) as server:
        server.complete("Hello", max_tokens=1)
        seconds = time.perf_counter() - began
        time.sleep(SETTLE_SECONDS)
        return {"seconds": seconds, "GB": sum(map(proportional_bytes, server.processes)) / 1e9}


def proportional_bytes(process: psutil.Process) -> int:
    """A page that several processes share is divided between them."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.memory_full_info().pss
    return 0
