"""Run by test_compiled_kernels.py: what steps of many sizes would launch on an H100 with --deterministic."""

import json

import shapes
import torch
from compile_for_gpu import DECODE_STEPS, LATER_STEPS, META, MODELS, run_steps
from compiled_code import CHIPS, code_faults, distinct, launches_of
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.cuda.deterministic import DeterministicTritonKernels
from latentserve.workers.executor.runner import Runner

CHIP = CHIPS[90]
SPLIT_AXES = {"product": 2, "grouped_matmul": 2, "attend": 1}
TILING = ("ROWS", "OUTPUTS", "DEPTH", "KEYS", "num_warps")


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


def report_on(config, size, formats=None, fp8_cache=False):
    source, kernels = (
        shapes.RandomWeights(config, META, formats),
        DeterministicTritonKernels(META, torch.bfloat16, CHIP),
    )
    decoder = shapes.loaded_decoder(
        source, kernels, shapes.OneOfMany(0, size), source.model.context, fp8_cache=fp8_cache
    )
    runner = Runner(decoder, pages=1)
    with TorchCalls() as calls:
        steps = [launches_of(lambda: run_steps(runner, [step]), CHIP) for step in DECODE_STEPS + LATER_STEPS]  # noqa: B023
    tiled = [[launch for launch in step if launch.name in SPLIT_AXES] for step in steps]
    return {
        "tilings": [sorted({str([each.name, *map(each.named.get, TILING)]) for each in step}) for step in tiled],
        "splits": sorted({launch.grid[SPLIT_AXES[launch.name]] for step in tiled for launch in step}),
        "kernels": sorted({launch.name for step in steps for launch in step}),
        "torch": sorted(calls.names),
        "code": [fault for launch in distinct(tiled[0]) for fault in code_faults(launch, at_decode=False)],
    }


if __name__ == "__main__":
    print(json.dumps({name: report_on(*MODELS[name]) for name in ("v3-fp8", "v2-lite-4-bit", "hybrid")}))
