"""Rank 0's door to the tiers beneath its own memory: a `PageStore`, in terms of hashes and tensors."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.transfer import host_empty
from latentserve.workers.kv_cache.page_keys import PageKeys
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.tiers.store import PageStore


class Loaded(NamedTuple):
    rows: Tensor  # [pages, page_bytes], ready to be uploaded.
    tiers: list[str]  # Where each page was found.


class KvConnector:
    """Every call may block, so the engine's thread makes none. A lost page is a cache miss, never an error."""

    def __init__(self, tiers: PageStore, keys: dict[Store, PageKeys], device: torch.device) -> None:
        self.tiers = tiers
        self.keys = keys
        self.device = device

    def contains(self, store: Store, hashes: list[bytes]) -> list[bool]:
        return self.tiers.contains(self._keys(store, hashes))

    def load(self, store: Store, hashes: list[bytes]) -> Loaded | None:
        """Load these pages, up to the first that is absent or damaged."""
        pages: list[Tensor] = []
        tiers: list[str] = []
        for page_hash, found in zip(hashes, self.tiers.get(self._keys(store, hashes)), strict=True):
            if found is None or (page := self.keys[store].decode(page_hash, found.value)) is None:
                break
            pages.append(page)
            tiers.append(found.tier)
        if not pages:
            return None
        return Loaded(torch.stack(pages, out=host_empty((len(pages), len(pages[0])), self.device)), tiers)

    def save(
        self, store: Store, hashes: list[bytes], rows: Tensor, replicate: bool = False, transient: bool = False
    ) -> None:
        """rows: [hashes, page_bytes], on the host. The options are those of `PageStore.put`."""
        pages = zip(self._keys(store, hashes), rows.contiguous().numpy(), strict=True)
        self.tiers.put([(key, page.data) for key, page in pages], replicate=replicate, transient=transient)

    def discard(self, store: Store, hashes: list[bytes]) -> None:
        self.tiers.discard(self._keys(store, hashes))

    def mark_used(self, store: Store, prefixes: list[list[bytes]], returns: bool) -> list[bytes]:
        """Mark these pages as lately used, and return those that are gone and worth saving again."""
        keys = {page_hash: self.keys[store].key(page_hash) for page_hash in dict.fromkeys(itertools.chain(*prefixes))}
        lost = set(self.tiers.mark_used([[keys[page_hash] for page_hash in prefix] for prefix in prefixes], returns))
        return [page_hash for page_hash, key in keys.items() if key in lost]

    def _keys(self, store: Store, hashes: list[bytes]) -> list[bytes]:
        return list(map(self.keys[store].key, hashes))
