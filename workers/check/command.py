"""The parts of `latentserve check`, and their order. Only the child processes import torch."""

import time
from collections.abc import Collection, Mapping, Sequence

from latentserve.workers.check.report import Report
from latentserve.workers.check.supervisor import Part, Round, run_parts, run_rounds

HERE = "latentserve.workers.check"
SECONDS = 285
MACHINE = Part("machine", f"{HERE}.machine:describe")
MACHINE_SECONDS = 120  # Importing torch from a network's disk can take a minute.
TRITON_KERNELS = Part("results.triton_kernels", f"{HERE}.results:kernels", processes=4)
CPU_KERNELS = Part("results.cpu_kernels", f"{HERE}.results:kernels")
QUANTIZED_KERNELS = Part("results.quantized_kernels", f"{HERE}.results:quantized_kernels", processes=3)
LOGITS = Part("results.logits", f"{HERE}.results:logits", processes=4)
ATTENTION = Part("speed.attention", f"{HERE}.speeds:attention")
PRODUCTS = Part("speed.products", f"{HERE}.speeds:products")
FLASHINFER_KERNELS = Part("flashinfer.kernels", f"{HERE}.results:flashinfer_kernels", builds=True)
FLASHINFER_ATTENTION = Part("flashinfer.speed", f"{HERE}.speeds:flashinfer_attention", builds=True)
FLASHINFER_FP4 = Part("flashinfer.fp4", f"{HERE}.results:fp4_kernels", builds=True)
# A part that is timed needs the device to itself. FlashInfer comes last, because its compiler takes every core.
ROUNDS = {
    "cuda": [
        Round([TRITON_KERNELS, QUANTIZED_KERNELS, LOGITS], 210),
        Round([ATTENTION], 20),
        Round([PRODUCTS], 40),
        Round([FLASHINFER_KERNELS], 0),
        Round([FLASHINFER_ATTENTION], 0),
        Round([FLASHINFER_FP4], 0),
    ],
    "cpu": [Round([CPU_KERNELS, QUANTIZED_KERNELS, LOGITS], 210), Round([ATTENTION], 25), Round([PRODUCTS], 40)],
}


def check(report: Report, device: str, names: Collection[str], seconds: int) -> int:
    """Run the named parts, or all of them, and return the exit status. `device` may be `auto`."""
    start = time.monotonic()
    has_gpu = describe_machine(report, min(seconds, MACHINE_SECONDS), {})
    if device == "auto":
        device = "cuda" if has_gpu else "cpu"
    print(f"\nChecking the {'GPU' if device == 'cuda' else 'CPU'}. This takes up to {seconds} s.\n", flush=True)
    rounds = narrowed(ROUNDS[device], names)
    report.expect(rounds)
    elsewhere = sorted(set(names) - set(names_in(rounds)))
    report.add((name, {"state": "skipped", "why": f"It does not run on the device {device}."}) for name in elsewhere)
    report.add(run_rounds(rounds, device, seconds - (time.monotonic() - start), {"FLASHINFER_NO_DOWNLOAD": "1"}))
    return report.conclude()


def describe_machine(report: Report, seconds: float, environment: Mapping[str, str]) -> bool:
    """Add the versions and the hardware to the report. Return whether there is a GPU that works."""
    [(name, result)] = run_parts([MACHINE], "cpu", seconds, environment)
    report.add([(name, result | {"state": "measured"} if result["state"] == "passed" else result)])
    return "GPU 0" in result.get("figures", {})


def narrowed(rounds: Sequence[Round], names: Collection[str]) -> list[Round]:
    """The rounds with only the named parts. No names mean all parts."""
    kept = (Round([part for part in each.parts if not names or part.name in names], each.seconds) for each in rounds)
    return [each for each in kept if each.parts]


def names_in(rounds: Sequence[Round]) -> list[str]:
    return list(dict.fromkeys(part.name for each in rounds for part in each.parts))
