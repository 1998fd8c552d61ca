"""Start one rank. This needs only a torch.distributed store, so it runs under torchrun as it does under Ray."""

import dataclasses
import functools
import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.reference import Kernels
from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.checkpoint.draft_model import drafter_options, find_draft_model
from latentserve.workers.checkpoint.inventory import Inventory
from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.distributed.collectives import Collectives, time_all_reduce
from latentserve.workers.distributed.connect import connect
from latentserve.workers.engine.adapter_loader import AdapterLoader
from latentserve.workers.engine.editing import open_editor
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.speculation.loading import (
    DraftModel,
    check_drafter_fits,
    load_drafter,
    open_speculator,
    settle,
)
from latentserve.workers.executor.adapters import open_adapters
from latentserve.workers.executor.context import (
    RankContext,
    building_codecs,
    check_memory,
    open_cpu_experts,
    open_kernels,
    place_experts,
    settle_cpu_experts,
    share_host,
)
from latentserve.workers.executor.executor import Executor, LocalExecutor
from latentserve.workers.executor.memory import memory_for
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.network import check_network
from latentserve.workers.executor.pipeline import PipelineExecutor
from latentserve.workers.executor.progress import watching_compilers
from latentserve.workers.executor.ring import Ring
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.startup import device_features, warm_runner
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.kv_cache.page_keys import page_keys
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.source import Source
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.footprint import dtype_name, sequences_at_once
from latentserve.workers.planning.layout import group_features
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.features import OVERLAP, REPRODUCIBLE, STATEFUL_DRAFTER, resolve
from latentserve.workers.protocol.messages import EngineFacts, KernelChoice, Report
from latentserve.workers.protocol.startup import Options, StartupError, Vision
from latentserve.workers.protocol.text_files import TextFiles
from latentserve.workers.sampling.grammars import Grammars
from latentserve.workers.tiers.disk import DiskTier
from latentserve.workers.tiers.host import HostTier
from latentserve.workers.tiers.node_cache import NodeCache
from latentserve.workers.tiers.store import PageStore
from latentserve.workers.updates.calls import TrainerCalls
from latentserve.workers.updates.in_place import InPlace
from latentserve.workers.updates.updater import Updater

if TYPE_CHECKING:
    from latentserve.workers.vision.tower import Tower

log = logging.getLogger(__name__)
SetStatus = Callable[..., None]  # Takes fields of `RankStatus`.


def ignore(**fields: object) -> None:
    pass


class Rank:
    def __init__(
        self, context: RankContext, options: Options, model: ModelSpec, fetch: Callable[[], Source],
        set_status: SetStatus = ignore, grammars: Grammars | None = None, draft: DraftModel | None = None,
        fetch_tower: "Callable[[Kernels, int], Tower] | None" = None,
    ) -> None:  # fmt: skip
        """`fetch` is called once the ranks have shown that they can reach each other."""
        set_status(stage="connecting")
        self.leads = context.rank == 0
        self.inventories: list[Inventory] = []  # The files of the model and any draft model, if `load` found them.
        self.text_files: TextFiles | None = None  # Only rank 0 has these.
        self.trainer: TrainerCalls | None = None  # `load` sets it, for --training-api.
        stage = context.in_stage(options.pipeline_parallel)
        options, notice = place_experts(context, options, model, draft.model if draft else None)
        features = group_features(model, options, stage.size)
        features |= {STATEFUL_DRAFTER} if draft and draft.model.has_fixed_state else set()
        resolve(features)  # This refuses a pair that cannot work, before anything is built.
        options = settle_cpu_experts(model, options)
        stages = split_model(model, options, stage.size)
        model = stages[-1 - context.rank // stage.size]
        self.share = share_host(context, options)  # This must precede any thread's start and any weight's load.
        kernels, cpu_experts = build_kernels(context, options, model, self.share.threads, set_status)

        set_status(stage="connecting")
        ranks = self._connect(context, stage, kernels)
        memory, room = check_memory(context, options, model, kernels.device, self.share)
        if model.is_last_stage:
            draft = draft and draft.split_like(model)
            check_drafter_fits(model, draft, options, stage.rendezvous, room)
        all_reduce_ms = time_all_reduce(ranks, kernels.device) if stage.size > 1 else 0.0
        advice = check_network(context, options, model, ranks, kernels.device, room, all_reduce_ms)
        advice = " ".join(filter(None, [notice, advice])) or None

        set_status(stage="downloading", collectives=ranks.name, all_reduce_ms=all_reduce_ms)
        source = fetch()
        if model.is_last_stage:
            options = dataclasses.replace(options, speculate=settle(model, source, options, stage.rendezvous, room))
        model = model.with_tied_head(source.model.vocabulary.tied)

        set_status(stage="loading")
        max_context = model.context_under(options.max_context)
        decoder = Decoder(model, kernels, ranks, max_context, cpu_experts, options.fp8_cache)
        drafter, weights = load_weights(decoder, source, draft, options, set_status)
        self.tower = fetch_tower(kernels, self.share.threads) if fetch_tower else None
        self.adapters = open_adapters(decoder, source, options)
        self.in_place = InPlace(decoder, drafter, options) if options.training_api else None
        context.rendezvous.barrier("loaded")  # Free memory means little while a neighbour is still loading.

        set_status(stage="warming")
        features |= {REPRODUCIBLE} if options.deterministic is None and not options.all_on_gpu else set()
        features, turned_off = settle_features(features | device_features(decoder), self.leads)
        with watching_compilers(lambda seconds: set_status(compiled=seconds)), ranks.without_deadline():
            self.runner, options, choices = warm_runner(context, options, features, decoder, drafter, memory)
        self._open_engine(options, context.page_store, grammars, source, weights, overlap=OVERLAP in features)
        self.facts = EngineFacts(
            kernels.name, dtype_name(model, options), self.runner.cache.pages * PAGE_SIZE,
            self.engine.scheduler.capacity, weights, options.speculate, (*choices, *turned_off),
            tuple((each.own_layers[0], each.own_layers[-1]) for each in stages), advice,
            sequences=self.engine.scheduler.max_sequences,
        )  # fmt: skip

    @classmethod
    def load(cls, context: RankContext, options: Options, set_status: SetStatus = ignore) -> "Rank":
        inventories = [Inventory(options)]
        folder = inventories[0].path
        text_files = None if context.rank else TextFiles.read(describe(folder, options))
        grammars = Grammars(text_files.facts) if text_files else None
        model = read_model_spec(folder, options)
        draft = None
        if options.draft_model:
            find_draft_model(options, describe(folder, options))
            own = drafter_options(options)
            inventories.append(Inventory(own))
            draft = DraftModel(read_model_spec(inventories[1].path, own), lambda: fetch_weights(inventories[1]))
        vision = text_files.facts.vision if text_files else None
        tower = functools.partial(open_tower, inventories[0], vision) if vision else None
        rank = cls(context, options, model, lambda: fetch_weights(inventories[0]), set_status, grammars, draft, tower)
        if rank.in_place:
            path = weights_path(inventories[0])
            parts = rank.runner, rank.in_place, path, rank.share.threads
            updater = Updater(context, options, *parts, rank._rebase, tower=rank.tower)
            rank.trainer = TrainerCalls(context.store, rank.engine, updater)
        check_same_files(context, rank.facts.weights, inventories, lambda count: set_status(hashed=count))
        rank.inventories = inventories
        rank.text_files = text_files
        rank.facts = dataclasses.replace(rank.facts, text=text_files.digest if text_files else "")
        return rank

    def serve(self, send: Callable[[Report], None]) -> NoReturn:
        """Lead or follow until something fails, and then tell the other ranks why."""
        tune_collector()
        try:
            if self.leads:
                self.engine.serve(send)
            if isinstance(self.executor, PipelineExecutor):
                self.executor.pass_on(self._answer)
            while True:
                metadata = BatchMetadata(self.broadcast.receive())
                if metadata.tokens or metadata.operations:
                    self.runner.run(metadata)
                else:
                    self._answer()
        except Exception as error:
            self.executor.close(str(error))
            # The process group stays: destroying it waits for peers that may be dead, and the error must get out.
            self._free_graphs()
            raise

    def close(self) -> None:
        """Leave the group in good order. Every rank calls this, and no step may follow."""
        self.executor.close("It was closed.")
        device = self.runner.kernels.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self._free_graphs()  # NCCL waits for ever to destroy a communicator that a live graph has captured.
        self.runner.decoder.ranks.close()

    def _answer(self) -> None:
        assert self.trainer
        self.trainer.follow()

    def _rebase(self, source: Source) -> None:
        """Bring what depends on the weights in line with new ones."""
        if self.adapters:
            self.adapters.rebase(source)

    def _connect(self, context: RankContext, stage: RankContext, kernels: Kernels) -> Collectives:
        names = range(stage.first, stage.first + stage.size)
        self.broadcast = StepBroadcast(stage.store, stage.rank, stage.size, context.host, context.deadline, names)
        self.ring = Ring(context, stage.size) if stage.size < context.size and stage.rank == 0 else None
        return connect(stage.rendezvous, kernels, context.deadline, context.host)

    def _open_engine(
        self, options: Options, tiers: PageStore | None, grammars: Grammars | None, source: Source, weights: str,
        overlap: bool,
    ) -> None:  # fmt: skip
        local = LocalExecutor(self.runner, self.broadcast)
        self.executor: Executor = PipelineExecutor(self.ring, local) if self.ring else local
        connector = open_connector(tiers, options, self.runner, weights) if self.leads else None
        scheduler = open_scheduler(options, local)
        if self.leads and scheduler.max_sequences < options.max_num_seqs:
            log.warning("Lowering --max-num-seqs to %d, the sequences whose states fit.", scheduler.max_sequences)
        speculator = open_speculator(scheduler, local, options)
        self.engine = Engine(scheduler, self.executor, grammars, connector, weights, overlap, speculator, self.tower)
        if self.leads:  # A stored background response may name its weights by their samples.
            self.engine.resumable.add(source.fingerprint(False, bool))
        self.editor = open_editor(
            self.runner.decoder.model.whole, self.engine.transfers, self.engine.tiers, scheduler.capacity
        )
        scheduler.adapters.slots = options.max_loras
        self.adapter_loader = AdapterLoader(self.adapters, scheduler.adapters) if self.adapters else None

    def _free_graphs(self) -> None:
        for runner in self.runner.runners:
            runner.free_graphs()


def build_kernels(
    context: RankContext, options: Options, model: ModelSpec, threads: int, set_status: SetStatus
) -> tuple[Kernels, CpuExperts | None]:
    set_status(stage="compiling")
    with watching_compilers(lambda seconds: set_status(compiled=seconds)):
        kernels = open_kernels(context, options, model, threads)
        cpu_experts = open_cpu_experts(model, options, kernels, threads)
    if options.training_api:
        kernels.fix_layouts()
    context.rendezvous.barrier("kernels")  # The handshakes that follow have deadlines, and a build has none.
    return kernels, cpu_experts


def load_weights(
    decoder: Decoder, source: Source, draft: DraftModel | None, options: Options, set_status: SetStatus
) -> tuple[Decoder | None, str]:
    """Load the decoder and any drafter. Return that drafter, and the fingerprint of the weights."""
    hashing = ThreadPoolExecutor(1)  # Hashing runs during the load, so that the two share their disk reads.
    fingerprint = hashing.submit(source.fingerprint, True, lambda count: set_status(hashed=count))
    hashing.shutdown(wait=False)
    remedy = "raise --tensor-parallel or --cpu-experts" if decoder.model.experts else "raise --tensor-parallel"
    with memory_for("the weights", remedy), building_codecs():
        decoder.load(source, lambda share: set_status(loaded=share))
        max_tokens = max(options.step_tokens, options.decode_rows)
        decoder.join_pipeline(max_tokens)
        decoder.reserve_lookups(max_tokens)
        if options.enable_return_routed_experts:
            decoder.record_experts(max_tokens)
        drafter = load_drafter(decoder, source, draft, options) if decoder.model.is_last_stage else None
    if decoder.cpu_experts or isinstance(decoder.kernels, CpuKernels):
        torch.set_num_threads(1)  # From here torch's threads would only compete with the kernels' own.
    return drafter, fingerprint.result()


def settle_features(features: set[str], leads: bool) -> tuple[set[str], list[KernelChoice]]:
    """Return the features that stay on, and a report of those turned off. Turning off a flag logs a warning."""
    turned_off = resolve(features)
    for feature, reason in turned_off.items() if leads else ():
        log.log(logging.WARNING if feature.startswith("--") else logging.INFO, "Turning off %s %s.", feature, reason)
    report = [KernelChoice(feature, "off", reason) for feature, reason in turned_off.items()]
    return features - turned_off.keys(), report


def fetch_weights(inventory: Inventory) -> Source:
    return open_weights(weights_path(inventory), inventory.options)


def open_tower(inventory: Inventory, vision: Vision, kernels: Kernels, threads: int) -> "Tower":
    from latentserve.workers.vision.tower import load_tower  # It imports transformers, which a text model does without.

    with memory_for("the vision tower", "use --language-model-only"):
        return load_tower(weights_path(inventory), vision, kernels.dtype, kernels.device, threads)


def weights_path(inventory: Inventory) -> Path:
    """Find the weights of the commit whose config was read, even if its branch has moved since."""
    pinned = dataclasses.replace(inventory.options, revision=inventory.commit)
    return locate(pinned) if inventory.commit else inventory.path


def check_same_files(
    context: RankContext, weights: str, inventories: list[Inventory], progress: Callable[[int], object]
) -> None:
    """Raise on every rank, unless all of them have read one version of the model from start to end."""
    is_whole = all(inventory.complete(progress) for inventory in inventories)
    own = " ".join([weights, *(draft.content for draft in inventories[1:])]) if is_whole else "changed"
    versions = context.rendezvous.all_gather("version", own)
    if "changed" in versions:
        raise StartupError("The model's files changed while they were being loaded; start again once they are whole.")
    if others := [rank for rank, version in enumerate(versions) if version != versions[0]]:
        raise StartupError(f"Ranks 0 and {others[0]} have read different model files; give every node the same ones.")


def open_scheduler(options: Options, stage: LocalExecutor) -> Scheduler:
    decoder = stage.runner.decoder
    count = decoder.ranks.size if decoder.model.data_parallel else 1
    pools, state_pools = (
        [PagePool(cache.pages // count, rank, count, options.enable_prefix_caching) for rank in range(count)]
        for cache in stage.runner.stores.values()
    )
    sequences = sequences_at_once(options, stage.runner.stores[Store.STATES].pages)
    # A GPU's kernels count their blocks of keys from the first page that is held, so releasing one would shift them.
    window = None if options.deterministic and not options.on_cpu_kernels else decoder.model.window
    limits = sequences, options.step_tokens, window, options.mixed_prefill
    state_pools = state_pools if decoder.model.has_fixed_state else []
    return Scheduler(pools, decoder.context, *limits, stages=options.pipeline_parallel, state_pools=state_pools)


def open_connector(tiers: PageStore | None, options: Options, runner: Runner, weights: str) -> KvConnector | None:
    """With no cache process, as under torchrun, rank 0 opens the disk tier itself."""
    if options.spill_dir and not tiers:
        tiers = NodeCache(HostTier(0), DiskTier(Path(options.spill_dir).expanduser(), int(options.spill_gb * 1e9)))
    if not (tiers and options.enable_prefix_caching):
        return None
    return KvConnector(tiers, page_keys(weights, runner.whole_specs), runner.kernels.device)


def tune_collector() -> None:
    """Keep Python's garbage collector out of the steps."""
    gc.collect()
    gc.freeze()  # Otherwise each full collection would scan all of torch's objects, and stall a step for 0.1 s.
    gc.set_threshold(4000)  # A step of 256 decodes makes more short-lived objects than the default of 700.
