"""What a model keeps for each token. Everything that sizes or shapes the cache reads it here; it needs no torch."""

from dataclasses import dataclass, field

from latentserve.kernels.types import fp8_group_bytes
from latentserve.workers.kv_cache.pages import PAGE_SIZE

FP8 = "uint8"  # An FP8 cache is stored as bytes: codes and their scales.
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, FP8: 1}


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

    @property
    def checkpoint_columns(self) -> list[int]:
        """For each column of a group in the cache, its place in the checkpoint's order."""
        latent_start, rope_start = (self.rope, 0) if self.rope_first else (0, self.latent)
        rotary = [each if self.interleaved else each // 2 + each % 2 * self.rope // 2 for each in range(self.rope)]
        return [*range(latent_start, latent_start + self.latent), *(rope_start + each for each in rotary)]


@dataclass(frozen=True, slots=True)
class BufferSpec:
    """The held rows of one state, in all the layers that have it."""

    state: PagedState
    layers: tuple[int, ...]
    dtype: str  # torch's name for it.

    @property
    def group_width(self) -> int:
        """The width of one group, in elements of the dtype."""
        values = self.state.latent + self.state.rope
        return fp8_group_bytes(values) if self.dtype == FP8 else values

    @property
    def width(self) -> int:
        return len(self.state.held) * self.group_width

    @property
    def columns(self) -> slice:
        """Where the held groups lie in a whole row."""
        return slice(self.state.held.start * self.group_width, self.state.held.stop * self.group_width)

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return len(self.layers), PAGE_SIZE, self.width

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self.width * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """The buffers of some layers, by name. Each page has a slot in every buffer."""

    buffers: dict[str, BufferSpec]
    dtype: str  # The dtype in which rows are computed.

    @property
    def token_bytes(self) -> int:
        return sum(buffer.token_bytes for buffer in self.buffers.values())

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self.token_bytes
