"""The values that cross the kernel interface. Importing them needs no torch, so neither does reading a config."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from latentserve.kernels.formats import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

NO_SLOT = -1  # The write slot of a token that must leave the cache untouched, such as padding.
NO_WINDOW = 1 << 30
RANK_STEP = 4  # The rank of `Factors` is padded to a multiple of this.
HELD_ROWS = 2  # Of `RowsInTurns`: the latest row, and the one before in case a rejected draft finished the latest.


def fp8_group_bytes(values: int) -> int:
    """Return the bytes of one group of a row in an FP8 cache, whose layout is in `cache_rows.py`."""
    return -(-(values + 2) // 16) * 16


class KernelsUnavailable(RuntimeError):
    """A backend cannot run on this machine; the message says why."""


class Gating(IntEnum):
    """How an MLP combines its gate and up projections. The kernels know these by number, where 0 is no gate."""

    SWIGLU = 1  # silu(gate) * up
    CLAMPED_INPUTS = 2  # silu(min(gate, gate_limit)) * clamp(up, -up_limit, up_limit)
    CLAMPED_SILU = 3  # min(silu(gate), gate_limit) * clamp(up, -up_limit, up_limit)
    SITU = 4  # sigmoid(gate) * gate_limit * tanh(gate / gate_limit) * up_limit * tanh(up / up_limit)


class Activation(NamedTuple):
    gating: Gating
    gate_limit: float = 0.0
    up_limit: float = 0.0


SWIGLU = Activation(Gating.SWIGLU)
UNGATED = 0, 0.0, 0.0  # What a kernel gets in place of an `Activation`, for a matrix that has none.


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack of weight matrices, each [outputs, inputs], in the layout that its backend chose."""

    data: Tensor
    count: int
    outputs: int
    inputs: int
    format: WeightFormat | None = None  # None for plain floats.
    parts: dict[str, Tensor] = field(default_factory=dict)  # Scales and the like, unless `data` holds them too.
    halves: bool = False  # If so, a gate-up matrix has all up rows and then all gate rows, not interleaved.
    activation: Activation = SWIGLU  # What follows a gate-up matrix.
    block_scales: Tensor | None = None  # [count, outputs / 128, inputs / 128], if FP8 has square blocks.
    input_scales: tuple[float, ...] = ()  # Each matrix's `Quantized.input_scale`, if the backend may use them.


class Factors(NamedTuple):
    """A low-rank update of `count` matrices for each adapter's slot. They may share a factor, by a stride of 0."""

    a: Tensor  # [slots, count, capacity, inputs]
    b: Tensor  # [slots, count, capacity, outputs]
    ranks: Tensor  # [slots] in int32: how many of the rows are in use. The others are never read.


class Scoring(IntEnum):
    """How a router's logits become scores. The kernels know these by number."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True, slots=True)
class Routing:
    """How a layer picks experts. With one group, the choice is a plain top-k."""

    chosen: int
    groups: int
    groups_chosen: int
    best_per_group: int  # A group ranks by the sum of this many of its best experts: 1 or 2.
    scoring: Scoring
    normalize: bool
    scale: float
    shared: bool = False  # Whether each token also gets the expert after the router's last, with a weight of 1.


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """What stays the same in every call of one rank's attention.

    A cache row is [latent | rope] for each group of heads. The latent is the value. In latent attention there is one
    group, and the whole row is the key. In grouped-query attention, `rope` alone is.
    """

    heads: int
    latent: int
    rope: int
    page_size: int
    scale: float
    groups: int = 1
    latent_in_key: bool = True
    window: int = NO_WINDOW  # A query sees at most this many keys.
    sparse: bool = False  # Whether the pages are a choice of rows, or of pools of rows, that only the device knows.
    fp8: bool = False  # Whether the cache is in FP8.
    rounded: bool = False  # Whether float32 queries and probabilities may be rounded to 16 bits.

    @property
    def width(self) -> int:
        return self.groups * (self.latent + self.rope)


@dataclass(frozen=True, slots=True)
class PrefillShape:
    """The shape of ordinary attention, in which every head has its own expanded keys and values."""

    heads: int
    key: int
    value: int
    scale: float
    rounded: bool = False  # Whether float32 inputs and probabilities may be rounded to 16 bits.


@dataclass(frozen=True, slots=True)
class IndexShape:
    """What stays the same in every call of sparse attention's indexer. A key is a cache row of one group."""

    heads: int
    latent: int  # The part of a key before its rotary part.
    rope: int
    page_size: int
    chosen: int
    rounded: bool = False  # Whether float32 queries may be rounded to 16 bits.
    block: int = 0  # If set, whole blocks of so many keys are chosen. It divides the page size.


@dataclass(frozen=True, slots=True)
class Candidates:
    """The keys that each token chooses from, in int32 on the device."""

    lengths: Tensor  # [tokens]
    page_starts: Tensor  # [tokens], where its sequence begins in `pages`
    pages: Tensor
    longest: int  # An upper bound on `lengths`.


@dataclass(frozen=True, slots=True)
class Capacity:
    """The size of a decode batch whose buffers never move, so that a captured graph can be replayed.

    It always has this many sequences, and as many queries. So for each draft, there is a sequence with no query.
    """

    sequences: int
    pages: int
    queries: int = 1  # The queries to a sequence that attention's tiles are sized for. Any other count is only slower.


@dataclass(frozen=True, slots=True)
class PageTable:
    """Where each sequence's queries and keys are, in int32 on the host. The queries are a sequence's last tokens."""

    query_starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences], the number of keys
    page_starts: Tensor  # [sequences + 1]
    pages: Tensor  # Every sequence's pages, end to end, and no more than its length needs.
    states: Tensor | None = None  # [sequences], the number of each one's fixed state. Padding has NO_SLOT.
    skipped: Tensor | None = None  # [sequences], the leading keys that `lengths` and `pages` leave out.

    def slots(self, sequence: int, page_size: int) -> Tensor:
        """The cache rows of one sequence's keys, in order."""
        pages = self.pages[self.page_starts[sequence] :][: -(-self.lengths[sequence] // page_size)].long()
        return (pages[:, None] * page_size + pages.new_tensor(range(page_size))).flatten()[: self.lengths[sequence]]


class Attention(Protocol):
    """Absorbed latent attention over a paged cache: planned once per step, run once per layer."""

    def plan(self, table: PageTable, causal: bool) -> None: ...

    def run(self, query: Tensor, query_rope: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output [tokens, heads, latent] and the natural-log log-sum-exp [tokens, heads].

        query: [tokens, heads, latent], or 0 wide; query_rope: [tokens, heads, rope]; cache: [pages, page_size, width].
        A query that sees no key gives zeros and -inf.
        """


class PagedAttention(Attention, Protocol):
    """A backend's own paged attention, whose pages can be replaced on the device."""

    def use_pages(self, pages: Tensor) -> None:
        """Replace the planned table's pages until the next plan. The new ones are on the device, and may have gaps."""


class PrefillAttention(Protocol):
    """Attention for several sequences laid end to end: planned once per step, run once per layer."""

    def plan(self, queries: list[int], keys: list[int], causal: bool, with_lse: bool) -> None:
        """Take each sequence's counts of queries and keys. If `causal`, the queries align with the last keys."""

    def run(self, query: Tensor, key: Tensor, key_rope: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """All four and the output are [rows, heads, width]. The log-sum-exp is as `Attention` gives it, if planned.

        A key is `key` followed by `key_rope`.
        """
