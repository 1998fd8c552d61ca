"""Resolves --speculate to a method, and loads its drafter on one rank."""

import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from latentserve.workers.checkpoint.draft_model import NO_MTP_LAYER, drafter_options
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.speculation.drafter import Drafter
from latentserve.workers.engine.speculation.dspark import DSparkDrafter
from latentserve.workers.engine.speculation.mtp import MtpDrafter
from latentserve.workers.engine.speculation.speculator import Speculator
from latentserve.workers.executor.drafting import DraftRunner, DSparkRunner, MtpRunner, SpeculativeRunner
from latentserve.workers.executor.executor import LocalExecutor
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.source import Source
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.capacity import GIB, Room, mtp_fits, tokens_that_fit
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.protocol.startup import Options, StartupError

log = logging.getLogger(__name__)

DRAFTERS = {DraftRunner: Drafter, MtpRunner: MtpDrafter, DSparkRunner: DSparkDrafter}


@dataclass(frozen=True, slots=True)
class DraftModel:
    model: ModelSpec
    fetch: Callable[[], Source]

    def split_like(self, served: ModelSpec) -> "DraftModel":
        """Split the draft model so that its cache rows are on the ranks that have the served model's pages."""
        return DraftModel(replace(self.model, data_parallel=served.data_parallel), self.fetch)


def check_drafter_fits(
    model: ModelSpec, draft: DraftModel | None, options: Options, ranks: Rendezvous, room: Room
) -> None:
    """Refuse a drafter that was asked for by name and does not fit. With `auto`, n-grams are used instead."""
    if draft:
        added = Footprint.of(draft.model, drafter_options(options), ranks.rank, ranks.size)
    elif options.speculate == "mtp":
        added = Footprint.of_mtp_layer(model, options, ranks.rank, ranks.size)
    else:
        return
    if tokens_that_fit([Footprint.of(model, options, ranks.rank, ranks.size).with_drafter(added)], room.device) < 1:
        raise StartupError(
            f"--speculate {options.speculate} needs {added.weight_bytes / GIB:,.1f} GiB more on a rank, "
            "which leaves no room for a cache; use ngram, or raise --tensor-parallel."
        )


def settle(model: ModelSpec, source: Source, options: Options, ranks: Rendezvous, room: Room) -> str:
    """Resolve `auto` to a method, the same on every rank, and check that a requested MTP layer exists."""
    if options.speculate not in ("auto", "mtp"):
        return options.speculate
    title = model.mtp_kind.title
    try:
        found = source.has_mtp_layer()
        if found and any(tap < model.own_layers.start for tap in model.mtp_kind.taps):
            raise StartupError("It reads layers that the last stage lacks, because --pipeline-parallel is too high.")
    except StartupError as error:
        problem = f"The checkpoint's {title} cannot be used. {error}"
        if options.speculate == "mtp":
            raise StartupError(f"{problem} Use --speculate ngram.") from error
        return without_mtp(problem, ranks)
    if options.speculate == "mtp":
        if not found:
            raise StartupError(NO_MTP_LAYER)
        return "mtp"
    if not found:
        return "ngram"
    fits = mtp_fits(model, options, ranks.rank, ranks.size, room)
    if str(False) in ranks.all_gather("prediction fits", fits):
        return without_mtp(f"The checkpoint's {title} would leave too little room for a cache.", ranks)
    return "mtp"


def without_mtp(problem: str, ranks: Rendezvous) -> str:
    if ranks.rank == 0:
        log.warning("%s Drafting with n-grams.", problem)
    return "ngram"


def load_drafter(main: Decoder, source: Source, draft: DraftModel | None, options: Options) -> Decoder | None:
    """Load the MTP layer or the draft model, if there is one. `options.speculate` must not be `auto` any more."""
    drafter: Decoder
    if options.speculate == "mtp":
        drafter = pkgutil.resolve_name(main.model.mtp_kind.module)(main, max(options.step_tokens, options.decode_rows))
    elif draft:
        source = draft.fetch()
        model = draft.model.with_tied_head(source.model.vocabulary.tied)
        drafter = Decoder(model, main.kernels, main.ranks, main.context, fp8_cache=options.fp8_cache)
    else:
        return None
    drafter.load(source)
    return drafter


def open_speculator(scheduler: Scheduler, stage: LocalExecutor, options: Options) -> Speculator | None:
    if options.speculate == "off":
        return None
    drafter = None
    if isinstance(stage.runner, SpeculativeRunner):
        runner = stage.runner.drafter
        drafter = DRAFTERS[type(runner)](runner, stage, scheduler.pools)
    if isinstance(drafter, MtpDrafter) and scheduler.state_pools:
        scheduler.before_release = drafter.complete
    return Speculator(scheduler, drafter, min(options.decode_rows, options.step_tokens), stage.runner.kernels.device)
