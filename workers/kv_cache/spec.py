"""What a model keeps for each token. Everything that sizes or shapes the cache reads it here; it needs no torch."""

import dataclasses
from dataclasses import dataclass

from latentserve.kernels.types import fp8_group_bytes
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.models.spec import ModelSpec

FP8 = "uint8"  # Codes and their scales.
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, FP8: 1}


@dataclass(frozen=True, slots=True)
class BufferSpec:
    """A row for each token in each layer. A row holds groups side by side, and a rank holds whole groups."""

    layers: int
    groups: int
    latent: int  # A group's values before its rotary part.
    rope: int
    dtype: str  # torch's name for it.

    @property
    def group_width(self) -> int:
        """In elements of the dtype."""
        values = self.latent + self.rope
        return fp8_group_bytes(values) if self.dtype == FP8 else values

    @property
    def width(self) -> int:
        return self.groups * self.group_width

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.layers, PAGE_SIZE, self.width

    @property
    def token_bytes(self) -> int:
        return self.layers * self.width * DTYPE_BYTES[self.dtype]

    def columns(self, groups: range) -> slice:
        """Where these groups lie in a row."""
        return slice(groups.start * self.group_width, groups.stop * self.group_width)


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """A model's buffers, by name. A page has its place in each of them.

    `kv`: a group is [latent | rotary key], or in grouped-query attention [value | key].
    `index`: in sparse attention, the keys of the layers that have an indexer.
    """

    buffers: dict[str, BufferSpec]
    dtype: str  # That the rows are computed in.

    @classmethod
    def of(cls, model: ModelSpec, dtype: str, fp8: bool = False) -> "CacheSpec":
        """Of its own layers."""
        stored = FP8 if fp8 else dtype
        buffers = {"kv": BufferSpec(len(model.own_layers), model.groups, model.latent, model.rope, stored)}
        if indexing := model.indexing:
            buffers["index"] = BufferSpec(len(model.indexed_layers), 1, indexing.width - model.rope, model.rope, stored)
        return cls(buffers, dtype)

    def on_rank(self, groups: range) -> "CacheSpec":
        """The part that a rank with these groups holds."""
        buffers = {name: dataclasses.replace(each, groups=len(groups)) for name, each in self.buffers.items()}
        return CacheSpec(buffers, self.dtype)

    @property
    def token_bytes(self) -> int:
        return sum(buffer.token_bytes for buffer in self.buffers.values())

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self.token_bytes
