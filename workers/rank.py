"""Start one rank. This needs only a torch.distributed store, so it runs under torchrun as it does under Ray."""

import dataclasses
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import torch

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.workers.kv_cache.cache import Cache
from latentserve.workers.engine.editing import Editor
from latentserve.workers.executor.memory import LESS_PER_STEP, MemoryShare, cache_pages, memory_for
from latentserve.workers.kv_cache.pages import PAGE_SIZE, PagePool
from latentserve.workers.kv_cache.spill import Spill
from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.checkpoint.inventory import Inventory
from latentserve.workers.checkpoint.load import open_weights, read_architecture
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.distributed.collectives import time_all_reduce
from latentserve.workers.distributed.connect import connect
from latentserve.workers.executor.network import check_network
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.executor.drafting import open_runner
from latentserve.workers.executor.progress import watching_compilers
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.context import (
    RankContext,
    building_codecs,
    check_memory,
    open_host,
    open_kernels,
    settle_cpu_experts,
    share_host,
)
from latentserve.workers.executor.warmup import meet_every_operation
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.layers.loading import Source
from latentserve.workers.executor.pipeline import PipelineEngine
from latentserve.workers.executor.ring import Ring
from latentserve.workers.pipeline.scheduler import PipelineScheduler
from latentserve.workers.executor.stage import Stage
from latentserve.workers.planning.capacity import check_layout
from latentserve.workers.planning.footprint import dtype_name
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.messages import EngineFacts, KernelChoice, Report
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.protocol.text_files import TextFiles
from latentserve.workers.executor.autotuning.autotuner import Autotuner
from latentserve.workers.executor.autotuning.prefill_graphs import try_prefill_graphs
from latentserve.workers.executor.autotuning.results import verdicts_for
from latentserve.workers.sampling.grammars import Grammars
from latentserve.workers.checkpoint.draft_model import drafter_options, find_draft_model
from latentserve.workers.engine.speculation.loading import (
    DraftModel,
    check_drafter_fits,
    load_drafter,
    open_speculator,
    settle,
)

SetStatus = Callable[..., None]  # Takes fields of `RankStatus`.


def ignore(**fields: object) -> None:
    pass


class Rank:
    def __init__(
        self, seat: RankContext, options: Options, model: ModelSpec, fetch: Callable[[], Source],
        set_status: SetStatus = ignore, grammars: Grammars | None = None, draft: DraftModel | None = None,
    ) -> None:  # fmt: skip
        """`fetch` is called once the ranks have shown that they can reach each other."""
        set_status(stage="connecting")
        stage = seat.in_stage(options.pipeline_parallel)
        check_layout(model, options, stage.size)
        options = settle_cpu_experts(model, options)
        stages = split_model(model, options, stage.size)
        model = stages[-1 - seat.rank // stage.size]
        self.share = share_host(seat, options)  # Before any thread starts, and before any weight is touched.
        set_status(stage="compiling")
        with watching_compilers(lambda seconds: set_status(compiled=seconds)):
            kernels = open_kernels(seat, options, model, self.share.threads)
            host = open_host(model, options, kernels, self.share.threads)
        seat.rendezvous.barrier("kernels")  # The handshakes below have deadlines, and a build has none.
        set_status(stage="connecting")
        names = range(stage.first, stage.first + stage.size)
        self.broadcast = StepBroadcast(stage.store, stage.rank, stage.size, seat.host, seat.deadline, names)
        ring = Ring(seat, stage.size) if len(stages) > 1 and stage.rank == 0 else None
        ranks = connect(stage.rendezvous, kernels, seat.deadline, seat.host)
        memory, room = check_memory(seat, options, model, kernels.device, self.share)
        if model.is_last_stage:
            draft = draft and draft.split_like(model)
            check_drafter_fits(model, draft, options, stage.rendezvous, room)
        all_reduce_ms = time_all_reduce(ranks, kernels.device) if stage.size > 1 else 0.0
        advice = check_network(seat, options, model, ranks, kernels.device, room, all_reduce_ms)

        set_status(stage="downloading", collectives=ranks.name, all_reduce_ms=all_reduce_ms)
        source = fetch()
        if model.is_last_stage:
            options = dataclasses.replace(options, speculate=settle(model, source, options, stage.rendezvous, room))
        context = model.context_under(options.max_context)

        set_status(stage="loading")
        hashing = ThreadPoolExecutor(1)  # Beside the load, so that the two share their reads of the disk.
        fingerprint = hashing.submit(source.fingerprint, True, lambda count: set_status(hashed=count))
        hashing.shutdown(wait=False)
        remedy = "raise --tensor-parallel or --cpu-experts" if model.routing else "raise --tensor-parallel"
        with memory_for("the weights", remedy), building_codecs():
            decoder = Decoder(
                model, source, kernels, ranks, context, lambda share: set_status(loaded=share), host, options.fp8_cache
            )
            decoder.join_pipeline(max(options.step_tokens, options.decode_rows))
            drafter = load_drafter(decoder, source, draft, options) if model.is_last_stage else None
        if host or isinstance(kernels, CpuKernels):
            torch.set_num_threads(1)  # From here torch's threads would only compete with the kernels' own.
        weights = fingerprint.result()
        seat.rendezvous.barrier("loaded")  # Free memory means little while a neighbour is still loading.

        set_status(stage="warming")
        with watching_compilers(lambda seconds: set_status(compiled=seconds)), ranks.without_deadline():
            self.runner, choices = warm_runner(seat, options, decoder, drafter, memory)

        self.stage = Stage(ring, self.runner, self.broadcast) if ring else None
        self.leads = seat.rank == 0
        spill = open_spill(options, self.runner.cache, weights) if self.leads else None
        self.engine = open_engine(options, self.runner, self.broadcast, self.stage, grammars, spill, weights)
        if self.leads:  # A stored background response may name its weights by their samples.
            self.engine.resumable.add(source.fingerprint(False, bool))
        self.inventories: list[Inventory] = []  # Of the model and any draft model, if `load` found them.
        self.text_files: TextFiles | None = None  # On rank 0.
        longest = self.engine.scheduler.capacity
        self.editor = Editor(model.whole, self.engine.transfers, longest)
        tokens = self.runner.cache.pages * PAGE_SIZE
        layers = tuple((each.own_layers[0], each.own_layers[-1]) for each in stages)
        self.facts = EngineFacts(
            kernels.name, dtype_name(model, options), tokens, longest, weights, options.speculate, tuple(choices),
            layers, advice,
        )  # fmt: skip

    @classmethod
    def load(cls, seat: RankContext, options: Options, set_status: SetStatus = ignore) -> "Rank":
        inventories = [Inventory(options)]
        folder = inventories[0].path
        text_files = None if seat.rank else TextFiles.read(describe(folder, options))
        grammars = Grammars(text_files.facts) if text_files else None
        model = read_architecture(folder, options)
        draft = None
        if options.draft_model:
            find_draft_model(options, describe(folder, options))
            own = drafter_options(options)
            inventories.append(Inventory(own))
            draft = DraftModel(read_architecture(inventories[1].path, own), lambda: fetch_weights(inventories[1]))
        rank = cls(seat, options, model, lambda: fetch_weights(inventories[0]), set_status, grammars, draft)
        check_same_files(seat, rank.facts.weights, inventories, lambda count: set_status(hashed=count))
        rank.inventories = inventories
        rank.text_files = text_files
        rank.facts = dataclasses.replace(rank.facts, text=text_files.digest if text_files else "")
        return rank

    def serve(self, send: Callable[[Report], None]) -> NoReturn:
        """Lead or follow until something fails, and then tell the other ranks why."""
        gc.collect()
        gc.freeze()  # Or each full collection would go through all of torch's objects, and stall a step for 0.1 s.
        try:
            if self.leads:
                self.engine.serve(send)
            if self.stage:
                self.stage.serve()
            while True:
                self.runner.run(self.broadcast.receive())
        except Exception as error:
            self._hang_up(str(error))
            # The process group stays: destroying it waits for peers that may be dead, and the error must get out.
            self.runner.free_graphs()
            raise

    def close(self) -> None:
        """Leave the group in good order. Every rank calls this, and no step may follow."""
        self._hang_up("It was closed.")
        device = self.runner.kernels.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        self.runner.free_graphs()  # NCCL waits for ever to destroy a communicator that a live graph has captured.
        self.runner.decoder.ranks.close()

    def _hang_up(self, reason: str) -> None:
        self.broadcast.close(reason)
        if isinstance(self.engine, PipelineEngine):
            self.engine.close(reason)


def fetch_weights(inventory: Inventory) -> Source:
    """Those of the commit whose config was read, though its branch may have moved since."""
    options = inventory.options
    pinned = dataclasses.replace(options, revision=inventory.commit)
    return open_weights(locate(pinned) if inventory.commit else inventory.path, options)


def check_same_files(seat: RankContext, weights: str, inventories: list[Inventory], progress: Callable[[int], object]) -> None:
    """Every rank raises, unless all of them have read one version of the model from start to end."""
    is_whole = all(inventory.complete(progress) for inventory in inventories)
    own = " ".join([weights, *(draft.content for draft in inventories[1:])]) if is_whole else "changed"
    versions = seat.rendezvous.all_gather("version", own)
    if "changed" in versions:
        raise StartupError("The model's files changed while they were being loaded; start again once they are whole.")
    if others := [rank for rank, version in enumerate(versions) if version != versions[0]]:
        raise StartupError(f"Ranks 0 and {others[0]} have read different model files; give every node the same ones.")


def open_engine(
    options: Options, runner: Runner, broadcast: StepBroadcast, stage: Stage | None, grammars: Grammars | None,
    spill: Spill | None, weights: str,
) -> Engine:  # fmt: skip
    decoder = runner.decoder
    count = decoder.ranks.size if decoder.model.data_parallel else 1
    pools = [PagePool(runner.cache.pages // count, rank, count, options.enable_prefix_caching) for rank in range(count)]
    limits = decoder.context, options.max_num_seqs, options.step_tokens, decoder.model.window, options.mixed_prefill
    if stage:
        staged = PipelineScheduler(options.pipeline_parallel, pools, *limits)
        speculator = open_speculator(staged, runner, broadcast, options)
        return PipelineEngine(staged, stage, grammars, spill, weights, speculator)
    scheduler = Scheduler(pools, *limits)
    # With experts on the host a launch lasts as long as its step, so overlap would only hold each token back.
    overlap = runner.kernels.device.type == "cuda" and not decoder.host
    speculator = open_speculator(scheduler, runner, broadcast, options)
    return Engine(scheduler, runner, broadcast, grammars, spill, weights, overlap, speculator)


def open_spill(options: Options, cache: Cache, weights: str) -> Spill | None:
    if not options.spill_dir:
        return None
    folder = Path(options.spill_dir).expanduser()
    return Spill(folder, int(options.spill_gb * 1e9), weights, cache.whole_spec)


def warm_runner(
    seat: RankContext, options: Options, decoder: Decoder, drafter: Decoder | None, memory: MemoryShare
) -> tuple[Runner, list[KernelChoice]]:
    """Choose the kernels, size the cache and record the graphs. It returns once every rank has done so."""
    device = decoder.kernels.device
    stage = seat.in_stage(options.pipeline_parallel)
    judge = Autotuner(stage.rendezvous, device, verdicts_for(device))
    if device.type == "cuda":
        choose_kernels(judge, options, decoder, drafter)
    room = cache_pages(decoder, drafter, options, memory)
    pages = min(map(int, seat.rendezvous.all_gather("pages", room)))
    with memory_for("the cache and the decode graphs", "lower --cache-tokens or --max-num-seqs"):
        runner = open_runner(decoder, drafter, pages, options)
        if not options.enforce_eager:
            runner.capture(options.decode_rows)
    if device.type == "cuda" and not options.enforce_eager:
        try_prefill_graphs(judge, runner, options.step_tokens)
    seat.rendezvous.barrier("warm")
    return runner, judge.choices


def choose_kernels(judge: Autotuner, options: Options, decoder: Decoder, drafter: Decoder | None) -> None:
    with memory_for("a step", LESS_PER_STEP):
        runner = open_runner(decoder, drafter, 1, options)
        for each in filter(None, [runner, runner.drafter]):
            meet_every_operation(each, options.step_tokens)
    kernels = decoder.kernels
    collectives = decoder.ranks.operations(decoder.model.hidden, kernels.activations, kernels.device)
    judge.choose(kernels.operations(options.step_tokens) + collectives)
