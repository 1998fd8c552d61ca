"""The versions and the hardware, as a bug report needs them. Nothing here identifies the machine or its user."""

import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

import torch

from latentserve.kernels.cuda import needs
from latentserve.workers.check.supervisor import CORES
from latentserve.workers.executor.autotuning.results import LIBRARIES, version_of

# The instruction sets by which the CPU kernels differ.
INSTRUCTIONS = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_bf16 amx_int8 asimd asimddp"


def describe(device: str) -> dict[str, str]:
    facts = {name: version_of(name) for name in ("latentserve", *LIBRARIES, "transformers", "ray")}
    facts |= {"Python": platform.python_version(), "system": platform.platform()}
    facts["C compiler"] = line_of([*shlex.split(os.environ.get("CC", "cc")), "--version"], r".+")
    return facts | processor() | gpus()


def processor() -> dict[str, str]:
    details = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", details)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "CPU": f"{model[1] if model else platform.machine()}, {CORES} cores, {memory / 2**30:.0f} GiB",
        "instructions": " ".join(name for name in INSTRUCTIONS.split() if re.search(rf"\b{name}\b", details)),
    }


def gpus() -> dict[str, str]:
    try:
        needs.check_cuda()
    except needs.GpuNotReady as error:
        return {"GPU": f"none: {str(error).replace(', or add --device cpu', '')}"}
    facts = {
        "driver": line_of(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], r"\d[\d.]+"),
        "torch's CUDA": str(torch.version.cuda),
        "nvcc": line_of([needs.find_nvcc() or "nvcc", "--version"], r"release .*"),
    }
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(number)
        facts[f"GPU {number}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return facts


def line_of(command: list[str], pattern: str) -> str:
    try:
        found = re.search(pattern, subprocess.run(command, capture_output=True, text=True, timeout=10).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return "none"
    return found[0] if found else "none"
