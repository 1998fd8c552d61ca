"""What a model keeps for each token and for each sequence. All that shapes the cache reads it here, without torch."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from latentserve.kernels.types import fp8_group_bytes
from latentserve.workers.kv_cache.pages import PAGE_SIZE

FP8 = "uint8"  # An FP8 cache is stored as bytes: codes and their scales.
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, FP8: 1}
# A `FixedState` must be able to take back this many tokens, so a model that has one verifies no more drafts at once.
STATE_DRAFTS = 5


class Store(IntEnum):
    """A runner has a `KvCache` of each kind. In that of the fixed states, a page is one sequence's state."""

    PAGES = 0
    STATES = 1


@dataclass(frozen=True, slots=True)
class PagedState:
    """A row for each token, as a layer declares it. A row holds groups side by side, each [latent | rotary part]."""

    name: str  # The layer finds its pages under this name. Layers that declare equal states share a buffer.
    groups: int
    held: range  # The groups on this rank.
    latent: int
    rope: int
    interleaved: bool  # Whether the checkpoint pairs neighbouring rotary columns, as the cache does.
    # If set, a token reads only this many of the latest rows. Layers with different windows can share a buffer.
    window: int | None = field(default=None, compare=False)
    parts: int = 1  # Users see a group as one vector, or as two: its key and its value.
    rope_first: bool = False  # Whether the rotary part comes first in the checkpoint.
    tokens_per_row: int = 1  # A divisor of the page size. A row that pools several tokens is written with the last.
    # If set, the layer has no rows of its own. It reads those of this earlier layer, which declares an equal state.
    owner: int | None = field(default=None, compare=False)
    turns: int = 1  # So many successive layers of a stage share their rows, and take turns in the pages.

    @property
    def rows(self) -> int:
        return PAGE_SIZE // self.tokens_per_row

    @property
    def values(self) -> int:
        return self.latent + self.rope

    @property
    def checkpoint_columns(self) -> list[int]:
        """For each column of a group in the cache, its place in the checkpoint's order."""
        latent_start, rope_start = (self.rope, 0) if self.rope_first else (0, self.latent)
        rotary = [each if self.interleaved else each // 2 + each % 2 * self.rope // 2 for each in range(self.rope)]
        return [*range(latent_start, latent_start + self.latent), *(rope_start + each for each in rotary)]


@dataclass(frozen=True, slots=True)
class FixedState:
    """Some rows for each sequence, however long it is: a recurrent matrix, or a ring of the latest tokens' rows.

    A step's tokens after its first may be drafts, and the next step then starts up to `STATE_DRAFTS` positions before
    this one's end. A sequence at position 0 must not read its state, which is whatever an earlier sequence left.
    """

    name: str
    groups: int
    held: range
    values: int  # In one group of a row.
    rows: int = 1
    float32: bool = True  # Otherwise it is stored as pages are.


State = PagedState | FixedState


@dataclass(frozen=True, slots=True)
class BufferSpec:
    """The held rows of one state, in all the layers that have it. One sequence's fixed state counts as a page."""

    state: State
    layers: tuple[int, ...]
    dtype: str  # torch's name for it.
    readers: tuple[tuple[int, int], ...] = ()  # Each layer that uses another's rows, with their owner.

    @property
    def group_width(self) -> int:
        """The width of one group, in elements of the dtype."""
        return fp8_group_bytes(self.state.values) if self.dtype == FP8 else self.state.values

    @property
    def width(self) -> int:
        return len(self.state.held) * self.group_width

    @property
    def columns(self) -> slice:
        """Where the held groups lie in a whole row."""
        return slice(self.state.held.start * self.group_width, self.state.held.stop * self.group_width)

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return len(self.layers), self.state.rows, self.width

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """The buffers of some layers, by name. Each page has a slot in every buffer."""

    buffers: dict[str, BufferSpec]
    dtype: str  # The dtype in which rows are computed.

    @property
    def token_bytes(self) -> int:
        return self.page_bytes // PAGE_SIZE

    @property
    def page_bytes(self) -> int:
        return sum(buffer.page_bytes for buffer in self.buffers.values())
