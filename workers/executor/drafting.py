"""Runs a drafter's passes on one rank. Every rank runs the same code."""

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.runner import Runner
from latentserve.workers.kv_cache.cache import Operation, PageOp
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.dspark import DSparkDecoder
from latentserve.workers.models.mtp import BundledDecoder, MtpDecoder
from latentserve.workers.protocol.startup import Options

DEFERRED_ROWS = 256  # The hidden states that may pile up before an MTP layer must read them.


class DraftRunner(Runner):
    """Runs a draft model, whose cache rows depend only on tokens."""

    latest = 0  # See `MtpRunner`.

    def places(self, states: list[int], tokens: int) -> list[int]:
        """Make a pass's `BatchMetadata.draft_states`."""
        return [0] * tokens

    def follow_operations(self, operations: list[Operation]) -> None:
        """Call it with the operations on the served model's pages and states."""

    def follow_step(self, metadata: BatchMetadata) -> None:
        """Call it once the served model has computed a step."""


class BundledRunner(DraftRunner):
    """Runs a checkpoint's own drafter. Unlike a draft model, it cannot compute a hit's rows again."""

    def follow_operations(self, operations: list[Operation]) -> None:
        self.apply([each for each in operations if each.kind == PageOp.COPY])
        # A state from the disk has no part for the drafter, which must not read what another sequence left.
        if imported := [each.target for each in operations if (each.kind, each.store) == (PageOp.IMPORT, Store.STATES)]:
            for buffer in self.stores[Store.STATES].buffers.values():
                buffer.clear(imported)


class DSparkRunner(BundledRunner):
    """Keeps DSpark's window in step with the served model's, so that a snapshot always has both."""

    decoder: DSparkDecoder

    def follow_step(self, metadata: BatchMetadata) -> None:
        self.decoder.remember(metadata.table, self.cache.layers)


class MtpRunner(BundledRunner):
    """Runs an MTP layer, and keeps recent hidden states in a ring. States are numbered in the order of writing."""

    decoder: MtpDecoder

    def __init__(self, decoder: MtpDecoder, pages: int, sharded: bool, states: int, max_tokens: int) -> None:
        super().__init__(decoder, pages, sharded, states)
        self.max_tokens = max_tokens
        self.written = 0
        self.latest = 0  # The number of the first state of the latest step or pass.
        # With overlap, a state waits for its next token through the step after its own.
        self.ring = decoder.new_rows(2 * max_tokens + DEFERRED_ROWS, decoder.given.shape[1])

    def places(self, states: list[int], tokens: int) -> list[int]:
        return [state % len(self.ring) for state in states]

    def follow_step(self, metadata: BatchMetadata) -> None:
        self.keep(self.decoder.served_states[: metadata.tokens])

    def keep(self, states: Tensor) -> None:
        places = torch.arange(self.written, self.written + len(states)) % len(self.ring)
        self.ring[upload(places, self.ring.device)] = states
        self.latest = self.written
        self.written += len(states)

    @torch.inference_mode()
    def run(self, metadata: BatchMetadata, ids: Tensor | None = None) -> Tensor | None:
        if len(metadata.draft_states):  # A warm-up pass has no states.
            self.decoder.given[: metadata.tokens] = self.ring[upload(metadata.draft_states, self.ring.device)]
        logits = super().run(metadata, ids)
        if len(metadata.logit_rows) == metadata.tokens:
            self.keep(self.decoder.own_states[: metadata.tokens])
        return logits


class SpeculativeRunner(Runner):
    """The served model's runner, with a drafter beside it. The drafter's cache has the same page numbers."""

    def __init__(self, decoder: Decoder, drafter: Decoder, pages: int, states: int, options: Options) -> None:
        super().__init__(decoder, pages, options.shard_cache, states)
        self.drafter: DraftRunner
        if isinstance(drafter, MtpDecoder):
            self.drafter = MtpRunner(drafter, pages, options.shard_cache, states, options.step_tokens)
        elif isinstance(drafter, DSparkDecoder):
            self.drafter = DSparkRunner(drafter, pages, options.shard_cache, states)
        else:
            self.drafter = DraftRunner(drafter, pages if deals_pages(drafter, options) else self.cache.pages)

    @property
    def runners(self) -> list[Runner]:
        return [self, self.drafter]

    @torch.inference_mode()
    def run(self, metadata: BatchMetadata, ids: Tensor | None = None) -> Tensor | None:
        if len(metadata.draft_states):
            return self.drafter.run(metadata, ids)
        logits = super().run(metadata, ids)
        if metadata.tokens:
            self.drafter.follow_step(metadata)
        return logits

    def apply(self, operations: list[Operation], given: Tensor | None = None) -> Tensor | None:
        self.drafter.follow_operations(operations)
        return super().apply(operations, given)


def open_runner(decoder: Decoder, drafter: Decoder | None, pages: int, options: Options, states: int = 1) -> Runner:
    """Create the runner. `pages` and `states` count this rank's own."""
    if drafter:
        return SpeculativeRunner(decoder, drafter, pages, states, options)
    return Runner(decoder, pages, options.shard_cache, states)


def deals_pages(drafter: Decoder, options: Options) -> bool:
    """Whether each of the drafter's pages is on only one rank. A draft model may be of a kind that is not sharded."""
    return drafter.model.data_parallel or (options.shard_cache and isinstance(drafter, BundledDecoder))
