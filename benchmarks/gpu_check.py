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
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Seconds for each part, at the most. FlashInfer compiles in the first that uses it.
PARTS = {
    "results.triton_kernels": 90, "results.flashinfer_kernels": 200, "results.logits": 90, "results.graphs": 60,
    "results.two_ranks": 90, "results.nccl_in_a_graph": 60, "speed.attention": 60, "speed.v2_lite": 150,
    "speed.v2_lite_in_transformers": 120, "speed.r1_share": 120,
}  # fmt: skip
TOTAL_SECONDS = 470
PROGRAM = """
import importlib, json, sys
module, name = sys.argv[1].split(".")
from gpu_results import Skipped
try:
    result = {"state": "passed", "figures": getattr(importlib.import_module("gpu_" + module), name)(sys.argv[2]) or {}}
except Skipped as reason:
    result = {"state": "skipped", "why": str(reason)}
print(json.dumps(result))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Only these, of: {', '.join(PARTS)}")
    parser.add_argument("--device", default="cuda", help="`cpu` rehearses the check in Triton's interpreter.")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    results, deadline = {}, time.monotonic() + TOTAL_SECONDS
    for part in arguments.parts or PARTS:
        show(
            part,
            results.setdefault(part, run(part, arguments.device, min(PARTS[part], int(deadline - time.monotonic())))),
        )
        arguments.json.write_text(json.dumps(results, indent=1))
    if ratios := against_targets(results):
        show("targets", results.setdefault("targets", {"state": "measured", "figures": ratios}))
        arguments.json.write_text(json.dumps(results, indent=1))
    states = {result["state"] for result in results.values()}
    return int("failed" in states or "passed" not in states)


def run(part: str, device: str, seconds: int) -> dict:
    if seconds < 5:
        return {"state": "skipped", "why": "The check's time ran out; name this part to run it alone."}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "latentserve").symlink_to(ROOT)
        path = [folder, str(ROOT / "tests"), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TRITON_INTERPRET": str(int(device == "cpu"))}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        # `timeout` ends the part's children with it.
        command = ["timeout", "-k5", str(seconds), sys.executable, "-c", PROGRAM, part, device]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        why = f"It took over {seconds} s." if done.returncode == 124 else done.stderr.strip()[-2000:]
        result = {"state": "failed", "why": why}
    else:
        result = json.loads(done.stdout.splitlines()[-1])
    return result | {"seconds": round(time.monotonic() - start)}


def against_targets(results: dict) -> dict[str, float]:
    figures = {name: value for result in results.values() for name, value in result.get("figures", {}).items()}
    default = "flashinfer" if "flashinfer GB/s" in figures else "triton"
    quotients = {
        "attention / copy (target 0.8)": (f"{default} GB/s", "copy GB/s"),
        "triton's time / flashinfer's (target 1.25 or less)": ("flashinfer GB/s", "triton GB/s"),
        "V2-Lite, one stream / copy (target 0.5)": ("V2-Lite GB/s", "copy GB/s"),
        "a rank of R1, one stream / copy (target 0.5)": ("R1 rank GB/s", "copy GB/s"),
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
