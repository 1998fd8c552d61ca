"""A drafter's passes on one rank: the same on all of them."""

import torch
from torch import Tensor

from latentserve.kernels.transfer import upload
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.executor.runner import Runner
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.models.mtp import MtpDecoder
from latentserve.workers.protocol.startup import Options

DEFERRED_ROWS = 256  # States that may gather before a prediction layer must read them.


class DraftRunner(Runner):
    """For a prediction layer, it also keeps the latest last states in a ring. A state's name counts all before it."""

    def __init__(self, decoder: Decoder, pages: int, sharded: bool, max_tokens: int) -> None:
        super().__init__(decoder, pages, sharded)
        self.max_tokens = max_tokens
        self.written = 0
        self.latest = 0  # The name of the first state of the latest step or pass.
        self.ring: Tensor | None = None
        if isinstance(decoder, MtpDecoder):
            # With overlap, a state waits for its next token through the step after its own.
            self.ring = decoder.given.new_zeros(2 * max_tokens + DEFERRED_ROWS, decoder.model.hidden)

    def places(self, states: list[int], tokens: int) -> list[int]:
        """For `BatchMetadata.draft_states`."""
        return [0] * tokens if self.ring is None else [state % len(self.ring) for state in states]

    def keep(self, states: Tensor) -> None:
        assert self.ring is not None
        places = torch.arange(self.written, self.written + len(states)) % len(self.ring)
        self.ring[upload(places, self.ring.device)] = states
        self.latest = self.written
        self.written += len(states)

    @torch.inference_mode()
    def run(self, layout: BatchMetadata, ids: Tensor | None = None) -> Tensor | None:
        decoder = self.decoder
        if not isinstance(decoder, MtpDecoder):
            return self.compute(layout, ids)
        assert self.ring is not None and decoder.states is not None
        if len(layout.draft_states):  # A warm-up has none.
            decoder.given[: layout.tokens] = self.ring[upload(layout.draft_states, self.ring.device)]
        logits = self.compute(layout, ids)
        if len(layout.logit_rows) == layout.tokens:
            self.keep(decoder.states[: layout.tokens])
        return logits


def open_runner(decoder: Decoder, drafter: Decoder | None, pages: int, options: Options) -> Runner:
    """`pages` counts this rank's. The drafter's cache has a page for each of the served model's."""
    runner = Runner(decoder, pages, options.shard_cache)
    if drafter:
        dealt = deals_pages(drafter, options)
        own_pages = pages if dealt else runner.cache.pages
        runner.drafter = DraftRunner(drafter, own_pages, dealt and options.shard_cache, options.step_tokens)
    return runner


def deals_pages(drafter: Decoder, options: Options) -> bool:
    """Whether each of its pages is on one rank alone. A draft model may be of a kind that cannot be sharded."""
    return drafter.model.data_parallel or (options.shard_cache and isinstance(drafter, MtpDecoder))
