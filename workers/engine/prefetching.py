"""Fetches a prompt's pages while another group is still computing them, for a hand-over."""

from latentserve.workers.engine.fetching import Fetch, Source
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, pool_for
from latentserve.workers.protocol.messages import Output, Prefix, Submit

POLL_SECONDS = 0.02
# A prompt may queue long for its prefill group, and each look takes the GIL from the decodes here. So looks grow rarer.
BACKOFF = 1.1
MAX_POLL_SECONDS = 0.5
SMALL_PIECE = 4 << 20  # In bytes. Streams are decoding here, and wait for each import.
SNAPSHOT_PAGES = 4  # The snapshot that it waits for lies in this many of the prompt's last pages.


class Prefetch(Fetch):
    def __init__(self, source: Source, submit: Submit) -> None:
        tokens = submit.prompt + submit.generated
        chain = HashChain(Prefix(submit.scope, tokens, submit.images))
        hashes = chain.reusable(max(len(tokens) - 1, submit.scope.edited))
        super().__init__(source, pool_for(source.transfers.pools, hashes), hashes, SMALL_PIECE)
        self.key = submit.key
        self.earliest_snapshot = max(0, len(submit.prompt) // PAGE_SIZE - SNAPSHOT_PAGES)
        self.reported = 0  # In tokens.
        self.held = 0

    def follow(self) -> None:
        """Go on until it has everything, is cancelled or finds no room."""
        pause = POLL_SECONDS
        while not self.cancelled.is_set():
            has_grown = self.load_pieces(1)
            pages = self.pages_held
            self.held = pages * PAGE_SIZE
            if pages == len(self.hashes) and (not self.earliest_snapshot or self.load_snapshot(self.earliest_snapshot)):
                return
            pause = POLL_SECONDS if has_grown else min(BACKOFF * pause, MAX_POLL_SECONDS)
            if not has_grown:
                self.cancelled.wait(pause)

    def news(self) -> Output | None:
        """Return an output whose position is the count of tokens that are here, if that has changed or is final."""
        is_done, held = self.is_done, self.held
        if held == self.reported and not is_done:
            return None
        self.reported = held
        return Output(self.key, held, [], "stop" if is_done else None)
