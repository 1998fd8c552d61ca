"""Compile launches for a GPU that is not here, and read the machine code. TRITON_INTERPRET must be unset.

for launch in launches_of(lambda: attention.run(query, rope, cache), CHIPS[90]):  # Tensors on `meta` will do.
    print(launch.code())
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import types
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import networkx
import triton
from triton.backends.compiler import GPUTarget

from latentserve.kernels.cuda.chip import Chip

# A100, RTX 4090, H100, B200 and RTX 5090.
CHIPS = {80: Chip(108, 163 << 10, 80), 89: Chip(128, 99 << 10, 89), 90: Chip(132, 227 << 10, 90)}
CHIPS |= {100: Chip(148, 227 << 10, 100), 120: Chip(170, 99 << 10, 120)}
# A label, or an instruction's predicate, opcode and operands.
SASS_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([A-Z0-9_]+)(.*);", re.MULTILINE)
FIRST_ACCESS = re.compile(r"\b(ACQBULK|LDG|STG|ATOMG|REDG)")  # The first is the wait of a programmatic dependent.


@dataclass(frozen=True)
class Code:
    name: str
    registers: int
    spilled: int  # Bytes of each thread's stack.
    shared: int
    threads: int
    cubin: bytes = field(repr=False)

    @functools.cached_property
    def sass(self):
        return read_with(triton.knobs.nvidia.nvdisasm, "-c", self.cubin)

    @functools.cached_property
    def loop(self):
        """The opcodes of the hot loop, counted: the longest loop that uses tensor cores, or else the longest."""
        return max(loops_in(self.sass), key=lambda loop: (any("MMA" in op for op in loop), loop.total()), default=None)

    def __str__(self):
        loop = f"{self.loop.total()} instructions in its loop" if self.loop else "no loop"
        return f"{self.name}: {self.registers} registers, {self.spilled} bytes spilled, {self.shared} shared, {loop}"


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. Nothing is compiled until it is asked for."""

    kernel: triton.JITFunction
    grid: tuple
    arguments: tuple
    options: dict
    chip: Chip

    @property
    def name(self):
        return self.kernel.__name__

    @property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.options

    @functools.cached_property
    def variant(self):
        """Launches with the same variant share their machine code."""
        aim_at(self.chip)
        bind = self.kernel.device_caches[self.chip.capability][-1]
        _, specialization, options = bind(*self.arguments, **self.options)
        return self.kernel.fn, self.chip.capability, *specialization, *sorted(options.items())

    def compile(self):
        aim_at(self.chip)
        return self.kernel.run(*self.arguments, grid=self.grid, warmup=True, **self.options)

    def code(self):
        kernel = self.compile()
        usage = read_with(triton.knobs.nvidia.cuobjdump, "-res-usage", kernel.kernel)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return Code(self.name, registers, stack, kernel.metadata.shared, 32 * kernel.metadata.num_warps, kernel.kernel)


def launches_of(work, chip):
    """The launches that `work()` makes, in order. None of them runs."""
    launches = []

    def note(kernel, *arguments, grid, warmup, **options):
        launches.append(Launch(kernel, grid, arguments, options, chip))

    with mock.patch.object(triton.JITFunction, "run", note):
        work()
    return launches


def code_faults(launch, at_decode):
    code, limit = launch.code(), launch.chip.shared_memory
    faults = [f"needs {code.shared} bytes of shared memory, of {limit}"] * (code.shared > limit)
    faults += [f"spills {code.spilled} bytes"] * (at_decode and code.spilled > 0)
    if launch.named.get("launch_pdl") and FIRST_ACCESS.search(code.sass)[1] != "ACQBULK":
        faults.append("touches memory before it waits for its inputs")
    return [f"{code.name} {fault}, with {launch.options}" for fault in faults]


def distinct(launches):
    """One launch of each variant."""
    return list({launch.variant: launch for launch in launches}.values())


def printed_by(script):
    """Run a script in a process where Triton compiles and does not interpret, and return the JSON that it prints."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # It only costs time.
    done = subprocess.run([sys.executable, script], env=env, stdout=subprocess.PIPE, check=True, timeout=3600)
    return json.loads(done.stdout)


def aim_at(chip, **launching):
    """Triton keeps its kernels by device, so each chip gets a number of its own."""
    target = GPUTarget("cuda", chip.capability, 32)
    driver = {"get_current_device": chip.capability, "get_current_stream": 0, "get_current_target": target}
    methods = {name: lambda *_, value=value: value for name, value in driver.items()}
    triton.runtime.driver.set_active(types.SimpleNamespace(**methods, **launching))


def read_with(tool, option, cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool.path, option, file.name], capture_output=True, text=True, check=True).stdout


def loops_in(sass):
    """Each outermost loop's opcodes. A loop's rare paths lie outside its addresses, so this follows the branches."""
    lines, flow = SASS_LINE.findall(sass), networkx.DiGraph()
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    for at, (_, predicate, opcode, operands) in enumerate(lines):
        if opcode == "BRA":
            flow.add_edge(at, labels[re.search(r"\.L_x_\d+", operands)[0]])
        if predicate or "," in operands or opcode not in ("BRA", "EXIT", "RET"):
            flow.add_edge(at, at + 1)
    reached = flow.subgraph(networkx.descendants(flow, 0))
    loops = [loop for loop in networkx.strongly_connected_components(reached) if len(loop) > 1]
    return [Counter(lines[at][2] for at in loop if lines[at][2]) for loop in loops]
