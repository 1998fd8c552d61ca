"""DeepSeek V4's attention layers alone, against transformers' on the same inputs."""

import functools
import math
import random

import pytest
import torch
from transformers import DeepseekV4Config, DeepseekV4Model

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import NO_SLOT, Capacity
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor.graphs import padded
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.kv_cache.cache import KvCache
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.kv_cache.spec import STATE_DRAFTS, Store
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import LayerContext, build_mixer
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.mlp.spec import MlpSpec
from latentserve.workers.layers.residual.spec import ResidualSpec
from latentserve.workers.layers.shard import WHOLE, Shard
from latentserve.workers.layers.vocabulary.spec import VocabularySpec
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models import compressed_blocks
from latentserve.workers.models.names import declared_names
from latentserve.workers.models.spec import LayerSpec, ModelSpec
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import Options

HIDDEN = 32
GRAPH = 2 + STATE_DRAFTS
WINDOW, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"


@functools.cache
def oracle(ratio, length):
    """Return the model, its tensors by their declared names, and each layer's input and output for two sequences."""
    torch.manual_seed(ratio)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    config = DeepseekV4Config(
        vocab_size=64, hidden_size=HIDDEN, moe_intermediate_size=8, n_routed_experts=2, num_experts_per_tok=1,
        num_hidden_layers=5, layer_types=[WINDOW, HEAVY, SPARSE, HEAVY, HEAVY], mlp_layer_types=["moe"] * 5,
        num_attention_heads=4, head_dim=24, qk_rope_head_dim=8, q_lora_rank=16, o_groups=2, o_lora_rank=12,
        sliding_window=12, compress_rates={SPARSE: 4, HEAVY: ratio}, index_n_heads=24, index_head_dim=16, index_topk=5,
        max_position_embeddings=512, rope_parameters=yarn,
    )  # fmt: skip
    theirs, seen = DeepseekV4Model(config).eval().requires_grad_(False), []
    for weight in theirs.parameters():
        weight.normal_(std=1.0 if weight.dim() == 1 else 1.5 * weight.shape[-1] ** -0.5)
    for layer in theirs.layers:
        layer.input_layernorm.register_forward_hook(lambda _, __, output: seen.append([output]))
        layer.self_attn.register_forward_hook(lambda _, __, outputs: seen[-1].append(outputs[0]))
    theirs(torch.randint(64, (2, length)), use_cache=False)
    tensors = {declared_names(name, compressed_blocks.RENAMES)[0]: each for name, each in theirs.state_dict().items()}
    mixers = compressed_blocks.mixers(config, compressed_blocks.window(config))
    layers = tuple(LayerSpec(mixer, MlpSpec(hidden=HIDDEN, width=8)) for mixer in mixers)
    outer = {"vocabulary": VocabularySpec(64, HIDDEN, False), "residual": ResidualSpec(HIDDEN, 1e-6)}
    model = ModelSpec(layers=layers, context=512, stored_dtype="float32", **outer)
    return model, Tensors(tensors), *map(torch.stack, zip(*seen, strict=True))


class Tensors(dict):
    def read(self, name, rows=None, columns=None):
        whole = self[name.removeprefix("model.")]
        whole = whole[rows] if rows else whole
        return whole[:, columns] if columns else whole


class Layers:
    """One rank's mixers on a cache full of NaN. A step that is small enough is recorded, as decodes are."""

    def __init__(self, model, tensors, kernels, shard=WHOLE, fp8=False):
        kinds, context = model.mixers, LayerContext(kernels, Collectives(), shard, fp8)
        weights = Weights(tensors, kernels, by_name(model.weights(shard)))
        self.mixers = [build_mixer(each.mixer, context, kinds.index(each.mixer)) for each in model.layers]
        for index, mixer in enumerate(self.mixers):
            mixer.load(weights.under(f"model.layers.{index}.self_attn"))
        self.tables = [kind.rotary.table(model.context) for kind in kinds]
        self.states = [{} for _ in self.mixers]
        for store, count in (Store.PAGES, 2 * pages_for(model.context)), (Store.STATES, 2):
            spec = model.cache_spec(str(kernels.dtype).removeprefix("torch."), fp8, shard, store)
            cache = KvCache(spec, [spec], Collectives(), kernels.device, count)
            for buffer in cache.buffers.values():
                buffer.rows.fill_(math.nan if buffer.rows.is_floating_point() else 255)
            for index, state in cache.layers.items():
                self.states[index] |= state
        self.plans, self.fixed_plans = (
            [mixer.open_plan(False, fixed) for mixer in {each.kind: each for each in self.mixers}.values()]
            for fixed in (None, Capacity(GRAPH, GRAPH * pages_for(model.context)))
        )
        self.x, self.out = torch.zeros(2, len(self.mixers), GRAPH, HIDDEN)
        self.positions = torch.zeros(GRAPH, dtype=torch.int32)
        for plan in self.fixed_plans:
            plan.plan(padded(BatchMetadata.of([]).table, GRAPH))
        self.replay = kernels.record(lambda: self.out.copy_(self.run(self.x, self.positions, self.fixed_plans)))

    def run(self, x, positions, plans):
        batch = Batch(positions, torch.full_like(positions, NO_SLOT), None, plans)
        inputs = zip(self.mixers, x, self.states, strict=True)
        return torch.stack([each.forward(own, batch, self.tables[each.kind][positions], s) for each, own, s in inputs])

    def step(self, metadata, x):
        count = metadata.tokens
        if count > GRAPH:
            for plan in self.plans:
                plan.plan(metadata.table)
            return self.run(x, metadata.positions, self.plans)
        for plan in self.fixed_plans:
            plan.plan(padded(metadata.table, GRAPH))
        self.x[:, :count], self.positions[:count] = x, metadata.positions
        self.replay()
        return self.out[:, :count]


def results(ranks, inputs, chunks):
    """Run two sequences in uneven steps. Each step's tokens are followed by wrong drafts, which the next takes back."""
    draw, length = random.Random(0), inputs.shape[2]
    pages = draw.sample(range(2 * pages_for(length + STATE_DRAFTS)), 2 * pages_for(length + STATE_DRAFTS))
    found, done = torch.zeros_like(inputs), [0, 0]
    while min(done) < length:
        spans, parts, counts = [], [], []
        for number in (each for each in range(2) if done[each] < length):
            count = min(draw.choice(chunks), length - done[number])
            drafts = draw.choice([0, 1, STATE_DRAFTS]) if count == 1 else 0
            spans.append(Span(pages[number::2], done[number], count + drafts, state=number))
            parts += [inputs[:, number, done[number] :][:, :count], 3 * torch.randn(len(inputs), drafts, HIDDEN)]
            counts += [count, drafts]
        out = sum(rank.step(BatchMetadata.of(spans), torch.cat(parts, dim=1)) for rank in ranks)
        for span, own in zip(spans, out.split(counts, dim=1)[::2], strict=True):
            done[span.state] += own.shape[1]
            found[:, span.state, span.start : done[span.state]] = own
    return found


@pytest.mark.parametrize(
    ("backend", "ranks", "ratio", "length", "chunks"),
    [
        ("reference", 1, 32, 107, [1, 1, 3, 18, 70]),
        ("reference", 2, 8, 43, [43]),
        ("cpu", 1, 128, 403, [1] * 12 + [2, 3, 29]),
        ("cpu", 1, 32, 139, [1]),
        ("cpu", 3, 32, 139, [1, 1, 9, 100]),
        ("cpu", 1, 8, 43, [1, 1, 2, 11]),
    ],
)
@torch.inference_mode()
def test_chunks_and_decodes_with_rejected_drafts_match_one_pass(backend, ranks, ratio, length, chunks):
    model, tensors, inputs, expected = oracle(ratio, length)
    kernels = CpuKernels(torch.float32, 1) if backend == "cpu" else Kernels(torch.device("cpu"), torch.float32)
    layers = [Layers(model, tensors, kernels, Shard(rank, ranks)) for rank in range(ranks)]
    torch.testing.assert_close(results(layers, inputs, chunks), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_each_stage_has_its_own_rows_in_which_no_two_layers_have_the_same_turn(count):
    model = oracle(32, 139)[0]
    stages = split_model(model, Options(model="tiny", pipeline_parallel=count), 1)
    parts = [buffer for stage in stages if (buffer := stage.cache_spec("float32").buffers.get("kv"))]
    whole = stages[-1].whole.cache_spec("float32").buffers["kv"]
    assert whole.layers == tuple(layer for part in parts for layer in part.layers)
    hosts = {layer: layer for layer in whole.layers} | dict(whole.readers)
    assert len({(host, model.layers[layer].mixer.turn) for layer, host in hosts.items()}) == 3


@pytest.mark.parametrize(("fp8", "bound"), [(False, 0.05), (True, 0.2)])
@torch.inference_mode()
def test_a_narrow_cache_stays_close(fp8, bound):
    """Rounding changes a few of the indexer's choices, so the bound is on each layer's mean error."""
    model, tensors, inputs, expected = oracle(32, 139)
    found = results([Layers(model, tensors, CpuKernels(torch.bfloat16, 1), fp8=fp8)], inputs, [1, 1, 1, 40])
    assert ((found - expected).abs().mean((1, 2, 3)) < bound * expected.abs().mean((1, 2, 3))).all()
