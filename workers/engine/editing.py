"""Reading and editing the cache, a piece at a time. These calls run outside the engine's thread."""

from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from latentserve.workers.engine.tiers import Tiers
from latentserve.workers.engine.transfers import PIECE_BYTES, Transfers
from latentserve.workers.executor.executor import Transferred
from latentserve.workers.kv_cache.pages import PAGE_SIZE, HashChain, PagePool, pool_for
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.kv_cache.user_layout import UserLayout
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.messages import Prefix, Refusal

HAS_FIXED_STATE = (
    "This model's cache cannot be read or edited: its layers keep a state for each sequence, "
    "which the rows of its tokens do not describe."
)


class RefusingEditor:
    """Stands in for the `Editor` of a model that has a fixed state."""

    def layout(self, *_: object) -> NoReturn:
        raise Refusal(HAS_FIXED_STATE, "invalid")

    measure = retrieve = store = layout


def open_editor(model: ModelSpec, transfers: Transfers, tiers: Tiers | None, longest: int) -> "Editor | RefusingEditor":
    return RefusingEditor() if model.has_fixed_state else Editor(model, transfers, tiers, longest)


class Editor:
    def __init__(self, model: ModelSpec, transfers: Transfers, tiers: Tiers | None, longest: int) -> None:
        self.model = model
        self.transfers = transfers
        self.tiers = tiers
        self.pools = transfers.pools
        self.longest = min(longest, self.pools[0].count * PAGE_SIZE)
        spec = transfers.executor.runner.whole_specs[Store.PAGES]
        self.view = UserLayout(spec, len(model.layers))
        self.piece_pages = max(1, PIECE_BYTES // self.view.page_bytes)  # Users get an FP8 cache dequantized.

    def layout(self, _: Prefix) -> dict[str, Any]:
        """Describe the tensors for the SDK. `rotary` is None unless all keys have one shape and one fixed rotation."""
        rotaries = [mixer.rotary for mixer in self.model.mixers]
        kinds = [{"frequencies": each.waves()[0].tolist(), "interleaved": each.interleaved} for each in rotaries]
        is_known = all(kind == kinds[0] for kind in kinds) and not any(each.learned for each in rotaries)
        positions = kinds[0] if is_known and "kv.1" not in self.view.widths else None
        return self.view.describe() | {"rotary": positions, "piece_tokens": self.piece_pages * PAGE_SIZE}

    def measure(self, prefix: Prefix) -> int:
        """Return how many of the prefix's tokens are cached."""
        chain = self._restored(prefix)
        _, length = self.transfers.call_between_steps(lambda: self._find(chain))
        return length

    def retrieve(self, prefix: Prefix, start: int) -> bytes:
        """Return safetensors with `kv` from the token `start` on, and the whole prefix's `length`."""
        chain = self._restored(prefix)
        first = start // PAGE_SIZE

        def export() -> tuple[int, Transferred | None]:
            pages, length = self._find(chain)
            piece = pages[first : first + self.piece_pages]
            return length, self.transfers.export_pages(piece) if piece else None

        length, pages = self.transfers.call_between_steps(export)
        found = {"length": torch.tensor(length)}
        if pages:
            kv = self.view.from_pages(pages.wait())
            found["kv"] = kv[:, :, start % PAGE_SIZE : length - first * PAGE_SIZE].contiguous()
        return save(found)

    def store(self, prefix: Prefix, body: bytes, start: int) -> bool:
        """The body is safetensors: `kv` from the token `start` on, and all the `tokens` of the edit."""
        kv, tokens = self._parse(body, prefix.scope.edited, start)
        hashes = HashChain(Prefix(prefix.scope, tokens)).covering(prefix.scope.edited)
        first = start // PAGE_SIZE
        pages = self.view.to_pages(kv)
        piece = hashes[first : first + len(pages)]

        def add_pages() -> str | None:
            pool = pool_for(self.pools, hashes)
            if len(pool.find(hashes[:first])) < first:
                return "The pieces before this one are not held; start again."
            if not self.transfers.import_pages(pool, hashes, piece, pages):
                return "Running requests leave no room in the cache; try again."
            return None

        if reason := self.transfers.call_between_steps(add_pages):
            raise Refusal(reason, "missing")
        if self.tiers:  # No step can compute these rows again, so they are safe from a dead rank before this answers.
            self.tiers.connector.save(Store.PAGES, piece, pages, replicate=True)
        return True

    def _restored(self, prefix: Prefix) -> HashChain:
        chain = HashChain(prefix)
        if self.tiers:
            self.tiers.restore(chain)
        return chain

    def _find(self, chain: HashChain) -> tuple[list[int], int]:
        return max((find_in(pool, chain) for pool in self.pools), key=lambda found: found[1])

    def _parse(self, body: bytes, length: int, start: int) -> tuple[Tensor, list[int]]:
        try:
            tensors = load(body)
            kv = tensors["kv"]
            tokens = tensors["tokens"]
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise Refusal(f"The body must be safetensors with `kv` and `tokens` ({error}).", "invalid") from error
        wanted = [self.view.parts, self.view.layers, self.view.width]
        if length >= self.longest:
            reason = f"{length:,} tokens leave no room in this server's context or cache of {self.longest:,}."
        elif tokens.dtype not in (torch.int32, torch.int64) or tokens.shape != (length,):
            reason = f"`tokens` must be {length:,} integers, not {list(tokens.shape)} of {tokens.dtype}."
        elif tokens.min() < 0 or tokens.max() >= self.model.vocabulary.size:
            reason = f"A token ID is outside the vocabulary of {self.model.vocabulary.size:,}."
        elif kv.ndim != 4 or [*kv.shape[:2], kv.shape[3]] != wanted or kv.dtype != self.view.dtype:
            shape = "[{}, {}, tokens, {}]".format(*wanted)
            reason = f"`kv` must be {shape} of {self.view.dtype}, not {list(kv.shape)} of {kv.dtype}."
        elif not is_piece(start, start + kv.shape[2], length):
            end = start + kv.shape[2]
            reason = f"Tokens {start:,} to {end:,} are no piece of {length:,}: cut them at multiples of {PAGE_SIZE}."
        elif not kv.isfinite().all():
            reason = "`kv` holds a value that is not finite."
        else:
            return kv, tokens.tolist()
        raise Refusal(reason, "invalid")


def find_in(pool: PagePool, chain: HashChain) -> tuple[list[int], int]:
    """Return the pages that hold the chain's first tokens, and the count of those tokens."""
    pages = pool.find(chain.whole(0, len(chain.tokens) // PAGE_SIZE))
    if len(pages) * PAGE_SIZE < chain.edited <= len(chain.tokens):
        pages = pool.find(chain.covering(chain.edited))
        return pages, min(chain.edited, len(pages) * PAGE_SIZE)
    return pages, len(pages) * PAGE_SIZE


def is_piece(start: int, end: int, length: int) -> bool:
    """Whether these tokens of an edit are whole pages, but for the edit's last."""
    ends_well = end == length or end % PAGE_SIZE == 0
    return start < end <= length and start % PAGE_SIZE == 0 and ends_well
