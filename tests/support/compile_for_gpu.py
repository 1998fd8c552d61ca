"""Run by test_compiled_kernels.py: compile the kernels that a rank would launch on a GPU, and print their faults.

The real decoder runs on tensors that hold no data, and its launches are noted. Arguments name the models, if not all.
"""

import json
import sys
from dataclasses import dataclass

import shapes
import tiny_k3
import tiny_v41
import torch
from compiled_code import CHIPS, code_faults, distinct, launches_of
from hot_loops import attention_instructions, matmul_instructions
from kernel_list import name_of
from launch_arguments import StubDriver, grid_faults, largest_integer

from latentserve.kernels import transfer
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.workers.check.random_weights import FORMATS
from latentserve.workers.checkpoint.gguf.types import lattice_format
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import warm_up
from latentserve.workers.layers.lora import Sites
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.adapter_slots import AdapterSlots

META = torch.device("meta")
# A dense layer and a sparse one, and the ranks that would hold the model.
TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "max_position_embeddings": 20000}
# The last layer computes only the rows that are sampled, so it takes a third for the experts to see a prefill.
THREE_LAYERS = TWO_LAYERS | {"num_hidden_layers": 3}
# Between them: steps, offsets, two planes of bits, a table and a codebook.
MIXED = {"down_proj": FORMATS["NVFP4"], "o_proj": lattice_format("IQ2_XS")} | shapes.FOUR_BITS
POOLED = TWO_LAYERS | {"model_type": "glm5_next_text", "index_kpool": 4, "layer_types": ["indexed_attention"] * 2}
# K3's residual stream and its KDA at their real widths, beside small layers.
DEPTH = tiny_k3.K3 | {"hidden_size": 7168, "max_position_embeddings": 20000, "num_hidden_layers": 3}
DELTA = {"kda_layers": [1], "full_attn_layers": [2, 3], "num_heads": 16, "head_dim": 128}
DEPTH |= {"first_k_dense_replace": 3, "linear_attn_config": DEPTH["linear_attn_config"] | DELTA}
# V4.1-Flash's sizes, with a layer that pools, one that picks blocks, and one that chooses within them.
TWO_LEVELS = tiny_v41.TEXT | {
    "hidden_size": 5120, "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1280,
    "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_head_dim": 128, "index_topk": 512,
    "candidate_topk_blocks": 2048, "candidate_block_size": 8, "moe_intermediate_size": 2304, "n_routed_experts": 16,
    "num_experts_per_tok": 6, "hc_sinkhorn_iters": 20, "num_hidden_layers": 3, "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": 1,
    "engram_layer_ids": [], "vocab_size": 129280, "max_position_embeddings": 20000,
}  # fmt: skip
MODELS = {
    "v3": (shapes.V3 | THREE_LAYERS, 8),
    "v3-adapters": (shapes.V3 | THREE_LAYERS, 8, None, False, True),
    "v3-fp8": (shapes.V3 | shapes.FP8 | THREE_LAYERS, 16),
    "v32": (shapes.V32 | TWO_LAYERS, 8),
    "v32-rounded-cache": (shapes.V32 | TWO_LAYERS, 8, None, True),
    "qwen3": (shapes.QWEN3 | {"num_hidden_layers": 2}, 2),
    "v2-lite": (shapes.V2_LITE | TWO_LAYERS, 1),
    "v2-lite-4-bit": (shapes.V2_LITE | THREE_LAYERS | {"n_routed_experts": 16}, 1, MIXED),
    "hybrid": (shapes.KIMI_LINEAR | {"max_position_embeddings": 20000}, 2),
    "pooled": (POOLED, 8),
    "depth": (DEPTH, 1),
    "v4": (shapes.V4, 1),
    "v4-rounded-cache": (shapes.V4 | {"n_routed_experts": 16}, 4, None, True),
    "v41": (tiny_v41.CONFIG | {"text_config": TWO_LEVELS}, 4),
    "demo": (shapes.DEMO | {"num_hidden_layers": 2}, 1),
}
ON_EVERY_CHIP = {"v3-fp8", "v4", "v4-rounded-cache", "v41"}
DECODE_STEPS = [[(5000, 1)], [(5000, 1)] * 256, [(5000, 4)] * 8]  # The last verifies drafts.
LATER_STEPS = [[(9, 1)] * 3, [(5000, 1)] * 17, [(700, 1), (40, 33)], [(3000, 1)] * 5 + [(6000, 777)], [(7, 7)]]


def load(chip, config, size, formats=None, fp8_cache=False, adapters=False):
    source, kernels = shapes.RandomWeights(config, META, formats), TritonKernels(META, torch.bfloat16, chip)
    kernels.expanded_attention = lambda query, key, value, scale: value[: len(query)]  # torch's own, not Triton's.
    ranks = shapes.OneOfMany(0, size)
    decoder = shapes.loaded_decoder(source, kernels, ranks, source.model.context, fp8_cache=fp8_cache)
    if adapters:
        slots, specs = AdapterSlots(8, 8192, META), by_name(source.model.weights(decoder.shard))
        decoder.adapt(Sites(kernels, specs, 8, 16, (), slots.step), slots)
    return decoder


def run_steps(runner, steps):
    """A step has each sequence's length and its count of new tokens."""
    for step in steps:
        layout = BatchMetadata.of([Span([0] * 400, end - length, length) for end, length in step])
        with torch.inference_mode():
            runner.run(layout, transfer.upload(torch.zeros(layout.tokens, dtype=torch.int64), META))


@dataclass(frozen=True)
class Trace:
    """A rank's launches on one chip."""

    start: list
    decode: list
    later: list

    @classmethod
    def of(cls, model, chip):
        """A trial at the start may choose either FP8 or 16-bit activations, so both are traced."""
        trace, decoder = cls([], [], []), load(chip, *MODELS[model])
        for choice in [None, "triton in FP8"] if chip.capability >= 89 else [None]:
            decoder.kernels.selection.trusted = choice
            trace.add(Runner(decoder, pages=1), chip)
        return trace

    def add(self, runner, chip):
        warming = launches_of(lambda: warm_up(runner, 256, 8192), chip)
        self.decode.extend(launches_of(lambda: run_steps(runner, DECODE_STEPS), chip))
        captured = launches_of(lambda: runner.capture(24), chip)
        self.start.extend(warming + captured)
        self.decode.extend(captured + [launch for launch in warming if launch.name == "draw"])
        self.later.extend(launches_of(lambda: run_steps(runner, LATER_STEPS), chip))


def covering(traces, chip):
    """What to compile for a chip: all launches of some models, and a launch of each kernel that those leave out."""
    models = traces if chip.capability in (80, 90) else ON_EVERY_CHIP & set(traces)
    chosen = distinct(launch for model in models for launch in traces[model].start)
    others = {launch.kernel: launch for trace in reversed(traces.values()) for launch in trace.start}
    return chosen + [launch for kernel, launch in others.items() if all(own.kernel is not kernel for own in chosen)]


def report_on(chip, models, driver):
    traces = {name: Trace.of(name, chip) for name in models}
    decodes = {launch.variant for trace in traces.values() for launch in trace.decode}
    launches = [launch for trace in traces.values() for launch in trace.start + trace.decode + trace.later]
    compiled = covering(traces, chip)
    variants = {launch.variant for launch in compiled}
    # A variant's launches differ in their integers, so the one with the largest goes to the driver.
    sent = distinct(sorted((launch for launch in launches if launch.variant in variants), key=largest_integer))
    return {
        "launched": {name: sorted({launch.name for launch in trace.start}) for name, trace in traces.items()},
        "late": [f"{name}: {launch.name}" for name, trace in traces.items() for launch in late_in(trace)],
        "compiled": sorted({name_of(launch.kernel.fn) for launch in compiled}),
        "code": [fault for launch in compiled for fault in code_faults(launch, launch.variant in decodes)],
        "arguments": [fault for launch in sent for fault in driver.faults_of(launch)],
        "grids": [fault for launch in launches for fault in grid_faults(launch)],
    }


def loops_on(chip):
    return {
        "FP8 cache over bf16": attention_instructions(chip, True) / attention_instructions(chip, False),
        "for each weight": [matmul_instructions(chip, name, experts=True) for name in ("NVFP4", "Q4_K")],
    }


def late_in(trace):
    warmed = {launch.variant for launch in trace.start}
    return [launch for launch in distinct(trace.decode + trace.later) if launch.variant not in warmed]


if __name__ == "__main__":
    models, driver = sys.argv[1:] or MODELS, StubDriver()
    reports = {arch: report_on(chip, models, driver) for arch, chip in CHIPS.items()}
    print(json.dumps(reports | {"loops": loops_on(CHIPS[90])}))
