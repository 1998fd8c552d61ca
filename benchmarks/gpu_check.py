"""`make gpu-check`: the parts of `latentserve check`, and longer ones. It needs no Ray, no network and no install."""

import argparse
import atexit
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The checkout is imported as `latentserve`, whatever its folder's name, and before any installed copy.
LINKS = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, LINKS)
(LINKS / "latentserve").symlink_to(ROOT)
sys.path.insert(0, str(LINKS))

from latentserve.workers.check import command  # noqa: E402
from latentserve.workers.check.report import Report  # noqa: E402
from latentserve.workers.check.supervisor import Part, Round, run_parts, run_rounds  # noqa: E402


def parts(group: str, *names: str) -> list[Part]:
    return [Part(f"{group}.{name}", f"gpu_{group}:{name}") for name in names]


SIDE_BY_SIDE = [
    command.TRITON_KERNELS,
    command.QUANTIZED_KERNELS,
    command.LOGITS._replace(function="gpu_results:logits"),
    *parts("results", "graphs", "cut_graphs", "expert_copies", "two_ranks", "nccl_in_a_graph"),
    *parts("paths", "fp8_activations", "trials", "faulting_path", "prefill_graphs", "keys_in_parts", "speculation"),
    *parts("paths", "all_reduce"),
    *parts("flashinfer", "kernels", "fp8", "samples"),
    command.FLASHINFER_FP4,
]
# The clock stops for it: FlashInfer's modules take far longer to compile than all the rest, once.
BUILD = Round(parts("flashinfer", "build"), 4 * 3600)
# The results' time goes to compilers, and their models are tiny. A part that takes times needs the GPU to itself.
ROUNDS = [
    Round(SIDE_BY_SIDE, 210),
    Round(parts("paths", "memory_share"), 20),
    Round([command.ATTENTION], 20),
    Round([command.FLASHINFER_ATTENTION._replace(builds=False)], 15),
    Round([command.PRODUCTS], 40),
    Round(parts("speed", "v2_lite"), 75),
    Round(parts("speed", "v2_lite_in_4_bits"), 60),
    Round(parts("speed", "v2_lite_in_transformers"), 45),
    Round(parts("speed", "r1_share"), 70),
    Round(parts("speed", "cpu_experts"), 35),
]
PARTS = [command.MACHINE.name, *command.names_in([BUILD, *ROUNDS])]
TOTAL_SECONDS = sum(each.seconds for each in ROUNDS)
REHEARSAL_SECONDS = 3600


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the child processes are stopped too.
    device, names, report = arguments.device, arguments.parts or PARTS, Report(arguments.json)
    path = [LINKS, ROOT / "tests" / "support", ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path)), "TRITON_INTERPRET": str(int(device == "cpu"))}
    deadline = time.monotonic() + arguments.seconds
    report.expect(command.narrowed([BUILD, *ROUNDS], names))
    if command.MACHINE.name in names:
        command.describe_machine(report, command.MACHINE_SECONDS, environment)
    if command.narrowed([BUILD], names):
        print("If FlashInfer is installed, its kernels are compiled first. The first time, that can take an hour.")
        report.add(built := list(run_parts(BUILD.parts, device, BUILD.seconds, environment)))
        deadline += sum(result["seconds"] for _, result in built if result["state"] != "skipped")
    report.add(run_rounds(command.narrowed(ROUNDS, names), device, deadline - time.monotonic(), environment))
    if ratios := against_targets(report.results):
        report.add([("targets", {"state": "measured", "figures": ratios})])
    return report.conclude()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Only these, of: {', '.join(PARTS)}")
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="`cpu` rehearses the check in Triton's interpreter."
    )
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=int, help=f"For all the parts but the build. On a GPU, {TOTAL_SECONDS}.")
    arguments = parser.parse_args()
    if arguments.seconds is None:
        arguments.seconds = REHEARSAL_SECONDS if arguments.device == "cpu" else TOTAL_SECONDS
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    return arguments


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
        "CPU experts, prefill streamed / on the CPU": ("streamed prefill tokens/s", "CPU prefill tokens/s"),
        "CPU experts, decode with a cache / without": ("cached decode steps/s", "CPU decode steps/s"),
        "V2-Lite / transformers, batch 1 (target 5)": ("tokens/s, batch 1", "transformers tokens/s, batch 1"),
        "V2-Lite / transformers, batch 64 (target 5)": ("tokens/s, batch 64", "transformers tokens/s, batch 64"),
    }
    return {name: figures[a] / figures[b] for name, (a, b) in quotients.items() if a in figures and b in figures}


if __name__ == "__main__":
    raise SystemExit(main())
