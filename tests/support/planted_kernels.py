"""Run by test_compiled_kernels.py: print what the checks of compiled kernels say of launches with planted faults."""

import json

import torch
import triton
import triton.language as tl
from compiled_code import CHIPS, code_faults, launches_of
from launch_arguments import StubDriver, grid_faults


@triton.jit
def scale(tensors, bias, stride: int, factor: float):
    at = tl.program_id(1) * stride + tl.arange(0, 128)
    tl.store(tensors[2] + at, tl.load(tensors[0] + at) * factor)


@triton.jit
def iterate(x, turns: int, SIZE: tl.constexpr, SINES: tl.constexpr):
    values = tl.load(x + tl.arange(0, SIZE))
    for _ in range(turns):
        for _ in tl.static_range(SINES):
            values = tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    tl.store(x + tl.arange(0, SIZE), values)


def launch_of(kernel, grid, *arguments, **options):
    return launches_of(lambda: kernel[grid](*arguments, **options), CHIPS[90])[0]


def with_swapping_launcher(launch, driver):
    """The launcher packs a tuple's members in the wrong order."""
    send = launch.compile().run.launch
    launch.compile().run.launch = lambda *head: send(*head[:-1], (head[-1][0][::-1], *head[-1][1:]))
    return driver.faults_of(launch)


if __name__ == "__main__":
    driver, x = StubDriver(), torch.empty(128, device="meta")
    sound = launch_of(scale, (1, 65535), (x, None, x), None, 2**31 - 16, 0.1)
    loops = [launch_of(iterate, (1,), x, 7, 1024, sines, num_warps=1).code().loop for sines in (1, 3)]
    report = {
        "sound": driver.faults_of(sound) + grid_faults(sound) + code_faults(sound, at_decode=True),
        "wide integer": driver.faults_of(launch_of(scale, (1,), (x, None, x), None, 2**31, 0.1)),
        "swapped tuple": with_swapping_launcher(sound, driver),
        "tall grid": grid_faults(launch_of(scale, (1, 65536), (x, None, x), None, 16, 0.1)),
        "spill": code_faults(launch_of(iterate, (1,), x, 7, 2048, 1, num_warps=1, maxnreg=32), at_decode=True),
        "sines": [loop["MUFU"] for loop in loops],
    }
    print(json.dumps(report))
