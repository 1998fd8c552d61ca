"""The decoder: one rank's share of its stage's layers."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.reference import Kernels
from latentserve.kernels.tokens import Tokens
from latentserve.kernels.types import Capacity, PageTable
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.distributed.gather_scatter import GatherScatter
from latentserve.workers.kv_cache.cache import LayerState
from latentserve.workers.kv_cache.spec import CacheSpec, Store
from latentserve.workers.layers.batch import Batch
from latentserve.workers.layers.block import FeedForward, LayerContext, Plan, build_mixer
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.layers.engram.module import Engram
from latentserve.workers.layers.loading import Weights
from latentserve.workers.layers.lora import Sites, Update
from latentserve.workers.layers.moe.module import Experts
from latentserve.workers.layers.residual.module import Residual, Stream
from latentserve.workers.layers.rotary import Rotary
from latentserve.workers.layers.shard import WHOLE, Shard
from latentserve.workers.layers.vocabulary.module import Embedding, Head
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.adapter_slots import AdapterSlots
from latentserve.workers.models.source import Source
from latentserve.workers.models.spec import LayerSpec, ModelSpec

ID_PADDING = 8  # Input IDs are gathered in multiples of this.
# Copies what a drafter needs of a stream's rows. A `GatherScatter` is given if they are only this rank's.
Tap = Callable[[Tensor, GatherScatter | None], None]


class Layer:
    def __init__(self, spec: LayerSpec, residual: Residual, context: LayerContext, kind: int) -> None:
        self.residual = residual
        self.mixer = build_mixer(spec.mixer, context, kind)
        self.mlp: FeedForward = pkgutil.resolve_name(spec.mlp.module)(spec.mlp, context)
        self.engram = Engram(spec.engram, context) if spec.engram else None

    def load(self, weights: Weights, index: int) -> None:
        self.before_mixer, self.before_mlp = self.residual.load_layer(weights, index)
        self.mixer.load(weights.under("self_attn"))
        self.mlp.load(weights.under("mlp"))
        if self.engram:
            self.engram.load(weights.under("engram"))

    def mix(
        self, stream: Stream, batch: Batch, cos_sin: list[Tensor], state: LayerState, wanted: Tensor | None = None
    ) -> None:
        if self.engram:
            self.engram(self.residual.streams(stream))
        x = self.residual.read(stream, self.before_mixer)
        self.residual.write(stream, self.mixer(x, batch, cos_sin[self.mixer.kind], state, wanted), self.mixer.ranks)

    def feed_forward(self, stream: Stream, data_parallel: GatherScatter | None) -> None:
        x = self.residual.read(stream, self.before_mlp)
        if data_parallel:
            terms = self.mlp.forward(data_parallel.all_gather(x), stream.ids)
            self.residual.write(stream, data_parallel.reduce_scatter(terms))
        else:
            self.residual.write(stream, self.mlp.forward(x, stream.ids), self.mlp.ranks)


class Decoder:
    def __init__(
        self, model: ModelSpec, kernels: Kernels, ranks: Collectives, context: int,
        cpu_experts: CpuExperts | None = None, fp8_cache: bool = False,
    ) -> None:  # fmt: skip
        """Build the layers. They have no weights until `load` is called."""
        self.model = model
        self.kernels = kernels
        self.ranks = ranks
        self.context = context
        self.cpu_experts = cpu_experts
        self.fp8_cache = fp8_cache
        self.shard = model.shard(ranks.rank, ranks.size)
        where = LayerContext(kernels, ranks, self.shard, fp8_cache)
        self.embedding = Embedding(model.vocabulary, where)
        self.head = Head(model.vocabulary, where)
        self.residual: Residual = pkgutil.resolve_name(model.residual.module)(model.residual, kernels)
        kinds = model.mixers
        self.layers: dict[int, Layer] = {}
        for index in model.own_layers:
            spec = model.layers[index]
            own = replace(where, cpu_experts=cpu_experts) if self.has_cpu_experts(index) else where
            self.layers[index] = Layer(spec, self.residual, own, kinds.index(spec.mixer.standalone))
        self.reads_token_ids = model.reads_token_ids
        self.engrams = {index: layer.engram for index, layer in self.layers.items() if layer.engram}
        self.received: Tensor | None = None  # The buffer for the hidden states from the previous stage.
        self.states: Tensor | None = None  # The buffer for its final hidden states, for the next stage or an MTP layer.
        self.keeps_every_state = False  # Otherwise only the states of tokens that need logits are kept.
        self.picks: Tensor | None = None  # The latest step's routed experts: [tokens, layers, experts for each token].
        self.taps: dict[int, Tap] = {}  # As `MtpSpec.taps` numbers them.
        self.adapters: AdapterSlots | None = None
        self.embedding_update: Update | None = None
        self.head_update: Update | None = None

    def has_cpu_experts(self, layer: int) -> bool:
        return bool(self.cpu_experts and layer in self.cpu_experts.layers)

    def mlps_with_cpu_experts(self) -> list[Experts]:
        return [layer.mlp for layer in self.layers.values() if isinstance(layer.mlp, Experts) and layer.mlp.cpu]

    def load(self, source: Source, progress: Callable[[float], object] = bool) -> None:
        model = self.model
        weights = Weights(source, self.kernels, by_name(model.weights(self.shard)))
        tables = {each: self._rotary_table(each, weights) for each in {mixer.rotary for mixer in model.mixers}}
        self.rotary_tables = [tables[mixer.rotary] for mixer in model.mixers]
        weights.under(f"model.layers.{model.own_layers.start}").prefetch()
        if model.is_last_stage:
            self.head.linear.load(weights)
            self.norm = self.residual.load_final(weights, model.vocabulary.logit_scale)
        if model.is_first_stage:
            self.embedding.load(weights, self.head if model.is_last_stage else None)
        for count, (index, layer) in enumerate(self.layers.items(), 1):
            weights.under(f"model.layers.{index + 1}").prefetch()
            layer.load(weights.under(f"model.layers.{index}"), index)
            progress(count / len(self.layers))

    def adapt(self, sites: Sites, adapters: AdapterSlots) -> None:
        """Let every loaded matrix that can take adapters do so."""
        self.adapters = adapters
        if self.model.is_first_stage:
            self.embedding_update = self.embedding.open_update(sites)
        if self.model.is_last_stage:
            self.head_update = sites.under("", adapters.logits).matrix("lm_head")
        for index, layer in self.layers.items():
            is_last = index == self.model.own_layers[-1]
            layer.mixer.adapt(sites.under(f"model.layers.{index}.self_attn", adapters.mixers))
            layer.mlp.adapt(sites.under(f"model.layers.{index}.mlp", adapters.last_mlp if is_last else adapters.step))

    def cache_spec(self, shard: Shard = WHOLE, store: Store = Store.PAGES) -> CacheSpec:
        return self.model.cache_spec(str(self.kernels.dtype).removeprefix("torch."), self.fp8_cache, shard, store)

    def open_plans(self, sharded_cache: bool, fixed: Capacity | None = None) -> list[Plan | None]:
        """Make one plan for each kind of mixer, for `Batch.plans`."""
        mixers = {layer.mixer.kind: layer.mixer for layer in self.layers.values()}
        return [mixer.open_plan(sharded_cache, fixed) for mixer in mixers.values()]

    def new_rows(self, tokens: int, width: int) -> Tensor:
        """Allocate `received` or `states`. A captured graph needs them at fixed addresses."""
        return torch.zeros(tokens, width, dtype=self.kernels.activations, device=self.kernels.device)

    def join_pipeline(self, max_tokens: int) -> None:
        width = self.model.residual.width
        if not self.model.is_first_stage:
            self.received = self.new_rows(max_tokens, width).normal_()  # Zeros would pass any fast path's check.
        if not self.model.is_last_stage:
            self.states = self.new_rows(max_tokens, width)
            self.keeps_every_state = True

    def record_experts(self, max_tokens: int) -> None:
        """Have each step leave its routed experts in `picks`. As in vLLM, a dense layer's are zeros."""
        sparse = {index: layer.mlp for index, layer in self.layers.items() if isinstance(layer.mlp, Experts)}
        shape = max_tokens, len(self.model.layers), max(mlp.spec.routing.chosen for mlp in sparse.values())
        dtype = torch.uint8 if self.model.experts <= 256 else torch.int16
        self.picks = torch.zeros(shape, dtype=dtype, device=self.kernels.device)
        for index, mlp in sparse.items():
            mlp.picks = self.picks[:, index, : mlp.spec.routing.chosen]
        self.keeps_every_state = True  # Otherwise the last layer would route only the tokens that need logits.

    def reserve_lookups(self, max_tokens: int) -> None:
        for engram in self.engrams.values():
            engram.reserve(max_tokens)

    def look_up(self, ids: Tensor, is_own: np.ndarray | None, table: PageTable, cache: dict[int, LayerState]) -> None:
        """Bring Engram's rows to the device. With data-parallel attention, `is_own` marks the tokens of `table`."""
        all_ids = self.agree_on(ids).cpu().numpy()
        own_ids = all_ids if is_own is None else all_ids[is_own]
        if len(own_ids):
            tokens = Tokens(table)
            for index, engram in self.engrams.items():
                engram.look_up(own_ids, tokens, cache[index]["ngram"])

    def __call__(self, ids: Tensor, batch: Batch, cache: dict[int, LayerState]) -> Tensor | None:
        """ids: [tokens]. The last stage's rank 0 gets float32 logits, if any."""
        if self.keeps_every_state:
            return self.finish(self.last_states(ids, batch, cache, None), batch.logit_rows)
        return self.finish(self.last_states(ids, batch, cache, batch.logit_rows), None)

    def finish(self, x: Tensor, rows: Tensor | None) -> Tensor | None:
        """Compute the logits of the final hidden states in `rows`, or of all of them."""
        wanted = x if rows is None else x[rows]
        if self.states is not None:
            kept = x if self.keeps_every_state else wanted
            self.states[: len(kept)] = kept
        return self.head(wanted, self.head_update) if len(wanted) and self.model.is_last_stage else None

    def last_states(self, ids: Tensor, batch: Batch, cache: dict[int, LayerState], rows: Tensor | None) -> Tensor:
        """Run the layers, and return the final hidden states of the tokens in `rows`, or of all tokens."""
        stream = self._first_stream(ids, batch)
        cos_sin = [table[batch.positions] for table in self.rotary_tables]
        *others, (last_index, last) = self.layers.items()
        for index, layer in others:
            layer.mix(stream, batch, cos_sin, cache[index])
            self._tap(index, stream, batch.data_parallel)
            layer.feed_forward(stream, batch.data_parallel)

        # Once the last mixer has stored its state, only the tokens in `rows` matter.
        last.mix(stream, batch, cos_sin, cache[last_index], None if batch.data_parallel else rows)
        self._tap(last_index, stream, batch.data_parallel)
        if batch.data_parallel:
            stream = Stream(batch.data_parallel.all_gather(self.residual.settle(stream)), ids=stream.ids)
        if rows is not None:
            stream.keep(rows)
            if not len(rows):
                return stream.rows
        if self.adapters:
            self.adapters.enter_last_mlp(only_logit_rows=rows is not None)
        last.feed_forward(stream, None)
        if not self.model.is_last_stage:
            return self.residual.settle(stream)
        x = self.residual.collapse(stream, self.norm)
        self._tap(last_index + 1, stream, None)
        return x

    def embed(self, ids: Tensor, batch: Batch) -> Stream:
        return self.residual.expand(self.embedding(ids, self.embedding_update, batch.images))

    def real_tokens(self, count: int, in_graph: bool = True) -> AbstractContextManager[None]:
        """Mark the tokens after the first `count` as padding, so that experts on the CPU can skip them."""
        return self.cpu_experts.only_first(count, may_stream=not in_graph) if self.cpu_experts else nullcontext()

    def agree_on(self, ids: Tensor) -> Tensor:
        """Return rank 0's token IDs on every rank, by an all-gather of padded rows."""
        return self.ranks.all_gather(F.pad(ids, (0, -len(ids) % ID_PADDING)))[0, : len(ids)]

    def _tap(self, index: int, stream: Stream, data_parallel: GatherScatter | None) -> None:
        """Call it once the layer has read the stream. Until the next read, the rows are that layer's whole input."""
        if index in self.taps:
            self.taps[index](stream.rows, data_parallel)

    def _rotary_table(self, rotary: Rotary, weights: Weights) -> Tensor:
        learned = weights.exact(rotary.learned.name, kind="") if rotary.learned else None
        return rotary.table(self.context, learned).to(self.kernels.device)

    def _first_stream(self, ids: Tensor, batch: Batch) -> Stream:
        if self.received is None or self.reads_token_ids:
            ids = self.agree_on(ids)
        if self.received is None:
            stream = self.embed(ids, batch)
        else:
            stream = Stream(self.ranks.broadcast(self.received[: len(ids)].clone()))
        if batch.data_parallel:
            stream = Stream(batch.data_parallel.own_rows(stream.rows))
        stream.ids = ids if self.reads_token_ids else None
        return stream
