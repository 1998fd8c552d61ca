"""A step under data-parallel attention. Every rank gets the whole step, and takes the sequences of its own pages."""

import numpy as np
import torch

from latentserve.kernels.transfer import beside, upload
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.distributed.gather_scatter import GatherScatter, exchange_words
from latentserve.workers.executor.graphs import Graphs
from latentserve.workers.executor.metadata import BatchMetadata, Span, pack
from latentserve.workers.kv_cache.cache import KvCache, own_slots
from latentserve.workers.models.decoder import Decoder

IDLE = Span([0], 0, 1, edited=1)  # A dummy span for an idle rank. It writes nothing, and its result is unused.


class DataParallelGraphs(Graphs):
    """Decode graphs whose size counts the tokens of the busiest rank."""

    def __init__(self, decoder: Decoder, cache: KvCache, max_sequences: int, queries: int = 1) -> None:
        self.ranks = decoder.ranks
        self.words: dict[int, torch.Tensor] = {}
        super().__init__(decoder, cache, max_sequences, queries)

    def _size_needed(self, metadata: BatchMetadata) -> int:
        return most_tokens(token_owners(metadata, self.ranks))

    def _tokens(self, size: int) -> int:
        return min(size * self.ranks.size, self.max_sequences)

    def _gather_scatter(self, size: int) -> GatherScatter:
        words = exchange_words(np.zeros(0, np.int64), self.ranks, size, self._tokens(size))
        self.words[size] = torch.from_numpy(words).to(self.device)
        return GatherScatter(self.ranks, self.words[size], size, size)

    def _load(self, metadata: BatchMetadata, size: int) -> None:
        words = exchange_words(token_owners(metadata, self.ranks), self.ranks, size, self._tokens(size))
        self.words[size].copy_(beside(self.words[size], words))
        super()._load(own_metadata(metadata, self.ranks), size)


def split_step(
    metadata: BatchMetadata, ranks: Collectives, device: torch.device
) -> tuple[BatchMetadata, GatherScatter]:
    """Return this rank's part of a step that runs eagerly, and its gather and scatter."""
    own = own_metadata(metadata, ranks)
    if not own.tokens:
        own = BatchMetadata.of([IDLE])
    owners = token_owners(metadata, ranks)
    padded = most_tokens(owners)
    words = torch.from_numpy(exchange_words(owners, ranks, padded, metadata.tokens))
    return own, GatherScatter(ranks, upload(words, device), padded, own.tokens)


def own_metadata(metadata: BatchMetadata, ranks: Collectives) -> BatchMetadata:
    """Return the metadata of this rank's sequences, with local page numbers."""
    table = metadata.table
    is_own = sequence_owners(metadata, ranks) == ranks.rank
    queries = np.diff(table.query_starts.numpy())
    page_counts = np.diff(table.page_starts.numpy())
    pages = table.pages.numpy()[is_own.repeat(page_counts)] // ranks.size
    tokens = is_own.repeat(queries)
    slots = own_slots(metadata.slots, ranks.rank, ranks.size).numpy()[tokens]
    assert table.states is not None and table.skipped is not None
    states = table.states.numpy()[is_own] // ranks.size  # NO_SLOT stays as it is.
    lengths = table.lengths.numpy()[is_own]
    own_table = [starts_of(queries[is_own]), lengths, starts_of(page_counts[is_own]), pages, states]
    nothing = pages[:0]
    parts = [*own_table, metadata.positions.numpy()[tokens], slots, *[nothing] * 5, table.skipped.numpy()[is_own]]
    return BatchMetadata(pack(np.asarray(part, np.int32).tobytes() for part in parts))


def starts_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], counts.cumsum()])


def sequence_owners(metadata: BatchMetadata, ranks: Collectives) -> np.ndarray:
    return metadata.table.pages.numpy()[metadata.table.page_starts.numpy()[:-1]] % ranks.size


def token_owners(metadata: BatchMetadata, ranks: Collectives) -> np.ndarray:
    return sequence_owners(metadata, ranks).repeat(np.diff(metadata.table.query_starts.numpy()))


def most_tokens(owners: np.ndarray) -> int:
    return int(np.bincount(owners).max())
