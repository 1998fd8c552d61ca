"""Run by test_gpu_path.py: compile every kernel that a rank would launch on a GPU, and print what each needs.

The real decoder runs on tensors that hold no data, and a launch only compiles. Arguments name the models, if not all.
"""

import json
import sys
import types

import shapes
import tiny_k3
import tiny_v41
import torch
import triton
from random_weights import FORMATS
from triton.backends.compiler import GPUTarget

from latentserve.kernels import transfer
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.workers.checkpoint.gguf.types import lattice_format
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import warm_up

META = torch.device("meta")
# A100, RTX 4090, H100 and RTX 5090.
CHIPS = {80: Chip(108, 163 << 10, 80), 89: Chip(128, 99 << 10, 89)}
CHIPS |= {90: Chip(132, 227 << 10, 90), 120: Chip(170, 99 << 10, 120)}
ON_EVERY_CHIP = {"v4", "v4-rounded-cache", "v41"}  # The others are compiled for sm_80 and sm_90.
# A dense layer and a sparse one, and the ranks that would hold the model.
TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "max_position_embeddings": 20000}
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
    "v3": (shapes.V3 | TWO_LAYERS, 8),
    "v3-fp8": (shapes.V3 | shapes.FP8 | TWO_LAYERS, 16),
    "v32": (shapes.V32 | TWO_LAYERS, 8),
    "v32-rounded-cache": (shapes.V32 | TWO_LAYERS, 8, None, True),
    "qwen3": (shapes.QWEN3 | {"num_hidden_layers": 2}, 2),
    "v2-lite": (shapes.V2_LITE | TWO_LAYERS, 1),
    "v2-lite-4-bit": (shapes.V2_LITE | TWO_LAYERS | {"n_routed_experts": 16}, 1, MIXED),
    "hybrid": (shapes.KIMI_LINEAR | {"max_position_embeddings": 20000}, 2),
    "pooled": (POOLED, 8),
    "depth": (DEPTH, 1),
    "v4": (shapes.V4, 1),
    "v4-rounded-cache": (shapes.V4 | {"n_routed_experts": 16}, 4, None, True),
    "v41": (tiny_v41.CONFIG | {"text_config": TWO_LEVELS}, 4),
    "demo": (shapes.DEMO | {"num_hidden_layers": 2}, 1),
}
LATER_STEPS = [[(9, 1)] * 3, [(5000, 1)] * 17, [(700, 1), (40, 33)], [(3000, 1)] * 5 + [(6000, 777)], [(7, 7)]]


def compile_only(compiled):
    run = triton.JITFunction.run

    def launch(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = [kernel.name, kernel.metadata.shared]

    triton.JITFunction.run = launch


def aim_at(capability):
    """Triton keeps its kernels by device, so each chip gets a number of its own."""
    target = GPUTarget("cuda", capability, 32)
    driver = {"get_current_device": capability, "get_current_stream": 0, "get_current_target": target}
    triton.runtime.driver.set_active(types.SimpleNamespace(**{k: lambda *_, v=v: v for k, v in driver.items()}))


def load(config, size, formats=None, fp8_cache=False):
    source, kernels = shapes.RandomWeights(config, META, formats), TritonKernels(META, torch.bfloat16, CHIPS[90])
    kernels.expanded_attention = lambda query, key, value, scale: value[: len(query)]  # torch's own, not Triton's.
    return shapes.loaded_decoder(source, kernels, shapes.OneOfMany(0, size), source.model.context, fp8_cache=fp8_cache)


def needs_on(chip, decoder, compiled):
    aim_at(chip.capability)
    decoder.kernels.chip = chip
    decoder.kernels.selection.trusted = "triton in FP8" if chip.capability >= 89 else None
    compiled.clear()
    warm_up(runner := Runner(decoder, pages=1), 256, 8192)
    runner.capture(24)
    warmed = set(compiled)
    for step in LATER_STEPS:
        layout = BatchMetadata.of([Span([0] * 400, end - length, length) for end, length in step])
        with torch.inference_mode():
            runner.run(layout, transfer.upload(torch.zeros(layout.tokens, dtype=torch.int64), META))
    late = [kernel for key, (kernel, _) in compiled.items() if key not in warmed]
    return {"kernels": list(compiled.values()), "late": late, "limit": chip.shared_memory}


if __name__ == "__main__":
    compiled = {}
    compile_only(compiled)
    decoders = {name: load(*MODELS[name]) for name in sys.argv[1:] or MODELS}
    report = {arch: {} for arch in CHIPS}
    for name, decoder in decoders.items():
        for arch in CHIPS if name in ON_EVERY_CHIP else (80, 90):
            report[arch][name] = needs_on(CHIPS[arch], decoder, compiled)
    print(json.dumps(report))
