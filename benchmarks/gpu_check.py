"""`make gpu-check`: the GPU path's results, then its speed. It needs no Ray, no network and no install.

Each part runs in a process of its own, because one CUDA fault spoils all that follows it in a process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Round(NamedTuple):
    """Parts that run side by side, and the seconds that are set aside for them."""

    parts: list[str]
    seconds: int


ROOT = Path(__file__).resolve().parent.parent
RESULTS = [
    "triton_kernels",
    "quantized_kernels",
    "logits",
    "graphs",
    "cut_graphs",
    "two_ranks",
    "nccl_in_a_graph",
]
PATHS = ["fp8_activations", "trials", "faulting_path", "prefill_graphs", "keys_in_parts", "speculation", "all_reduce"]
FLASHINFER = ["kernels", "fp8", "samples"]
SIDE_BY_SIDE = {"results": RESULTS, "paths": PATHS, "flashinfer": FLASHINFER}
# It comes before the clock starts: FlashInfer's modules take far longer to compile than all the rest, once.
BUILD = "flashinfer.build"
BUILD_SECONDS = 4 * 3600
# The results' time goes to compilers, and their models are tiny. A part that takes times needs the GPU to itself.
ROUNDS = [
    Round([f"{module}.{name}" for module, names in SIDE_BY_SIDE.items() for name in names], 210),
    Round(["paths.memory_share"], 20),
    Round(["speed.attention"], 35),
    Round(["speed.products"], 25),
    Round(["speed.v2_lite"], 85),
    Round(["speed.v2_lite_in_4_bits"], 70),
    Round(["speed.v2_lite_in_transformers"], 65),
    Round(["speed.r1_share"], 80),
]
PARTS = [BUILD, *(part for each in ROUNDS for part in each.parts)]
TOTAL_SECONDS = sum(each.seconds for each in ROUNDS)
REHEARSAL_SECONDS = 3600
KILL_SECONDS = 5  # For a part that ignores the request to stop.
MORE_TIME = "name this part to run it alone, or raise --seconds."
PROGRAM = """
import importlib, json, pathlib, sys
module, name = sys.argv[1].split(".")
from gpu_results import Skipped
try:
    result = {"state": "passed", "figures": getattr(importlib.import_module("gpu_" + module), name)(sys.argv[2]) or {}}
except Skipped as reason:
    result = {"state": "skipped", "why": str(reason)}
pathlib.Path("result.json").write_text(json.dumps(result))
"""


def main() -> int:
    arguments = parse_arguments()
    wanted = arguments.parts or PARTS
    # So that the file tells the truth if this process is itself cut off.
    results = {part: {"state": "failed", "why": "The check was stopped before this part ended."} for part in wanted}
    arguments.json.write_text(json.dumps(results, indent=1))
    for part, result in run_rounds(wanted, arguments.device, arguments.seconds):
        results[part] = result
        show(part, result)
        arguments.json.write_text(json.dumps(results, indent=1))
    if ratios := against_targets(results):
        show("targets", results.setdefault("targets", {"state": "measured", "figures": ratios}))
        arguments.json.write_text(json.dumps(results, indent=1))
    states = {result["state"] for result in results.values()}
    return int("failed" in states or "passed" not in states)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Only these, of: {', '.join(PARTS)}")
    parser.add_argument("--device", default="cuda", help="`cpu` rehearses the check in Triton's interpreter.")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=int, help=f"For all the parts but the build. On a GPU, {TOTAL_SECONDS}.")
    arguments = parser.parse_args()
    if arguments.seconds is None:
        arguments.seconds = REHEARSAL_SECONDS if arguments.device == "cpu" else TOTAL_SECONDS
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    return arguments


def run_rounds(wanted: list[str], device: str, total: int) -> Iterator[tuple[str, dict]]:
    """A round gets its own time, and whatever the later rounds have no claim to."""
    if BUILD in wanted:
        print("If FlashInfer is installed, its kernels are compiled first. The first time, that can take an hour.")
        yield BUILD, run(BUILD, device, BUILD_SECONDS)
    deadline = time.monotonic() + total
    narrowed = (Round([part for part in each.parts if part in wanted], each.seconds) for each in ROUNDS)
    rounds = [each for each in narrowed if each.parts]
    while rounds:
        parts, own = rounds.pop(0)
        left = round(deadline - time.monotonic())
        seconds = max(min(own, left), left - sum(later.seconds for later in rounds))
        with ThreadPoolExecutor(len(parts)) as pool:
            running = {part: pool.submit(run, part, device, seconds) for part in parts}
            yield from ((part, result.result()) for part, result in running.items())


def run(part: str, device: str, seconds: int) -> dict:
    if seconds < 1:
        return {"state": "failed", "why": f"The check's time ran out before it began; {MORE_TIME}"}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        status = launch(part, device, seconds, folder)
        elapsed = time.monotonic() - start
        if not status:
            result = json.loads((folder / "result.json").read_text())
        elif elapsed >= seconds:
            result = {"state": "failed", "why": f"It was cut off after {seconds} s; {MORE_TIME}"}
        else:
            last_words = (folder / "output").read_text(errors="replace").strip()[-2000:]
            result = {"state": "failed", "why": last_words or f"It ended with status {status}."}
    return result | {"seconds": round(elapsed)}


def launch(part: str, device: str, seconds: int, folder: Path) -> int:
    (folder / "latentserve").symlink_to(ROOT)
    path = [folder, ROOT / "tests" / "support", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "TRITON_INTERPRET": str(int(device == "cpu"))}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    # A verdict from a shared GPU, or a part that is cut off, must bind no server.
    env["XDG_CACHE_HOME"] = str(folder / "cache")
    # `timeout` ends the part's children with it. One that lingered would hold a pipe open, so the output is a file.
    command = ["timeout", f"-k{KILL_SECONDS}", str(seconds), sys.executable, "-c", PROGRAM, part, device]
    with (folder / "output").open("w") as output:
        return subprocess.run(command, env=env, cwd=folder, stdout=output, stderr=output).returncode


def against_targets(results: dict) -> dict[str, float]:
    figures = {name: value for result in results.values() for name, value in result.get("figures", {}).items()}
    default = "flashinfer" if "flashinfer GB/s" in figures else "triton"
    quotients = {
        "attention / copy (target 0.85)": (f"{default} GB/s", "copy GB/s"),
        "triton's time / flashinfer's (target 1.25 or less)": ("flashinfer GB/s", "triton GB/s"),
        "V2-Lite, one stream / copy (target 0.65)": ("V2-Lite GB/s", "copy GB/s"),
        "a 4-bit product, one token / copy (target 0.5)": ("Q4_K product GB/s", "copy GB/s"),
        "V2-Lite in 4 bits / in bf16, batch 1 (target 1.5)": ("4-bit tokens/s, batch 1", "tokens/s, batch 1"),
        "a rank of R1, one stream / copy (target 0.5)": ("R1 rank GB/s", "copy GB/s"),
        "a rank of R1, prefill / FP8 peak (target 0.45)": ("R1 rank prefill TFLOP/s", "an H100's FP8 TFLOP/s"),
        "V2-Lite / transformers, batch 1 (target 5)": ("tokens/s, batch 1", "transformers tokens/s, batch 1"),
        "V2-Lite / transformers, batch 64 (target 5)": ("tokens/s, batch 64", "transformers tokens/s, batch 64"),
    }
    return {name: figures[a] / figures[b] for name, (a, b) in quotients.items() if a in figures and b in figures}


def show(part: str, result: dict) -> None:
    print(f"{part:34}{result['state']:9}{result.get('seconds', 0):4} s  {result.get('why', '')}")
    for name, value in result.get("figures", {}).items():
        print(f"    {name:56}{value:12.4g}")
    sys.stdout.flush()


if __name__ == "__main__":
    raise SystemExit(main())
