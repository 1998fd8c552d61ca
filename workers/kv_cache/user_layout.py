"""The cache as users see it: tensors [parts, layers, tokens, width] in the server's dtype.

Latent attention has one part, [latent | rotary key]. Grouped-query attention has two, the keys and the values. Any
other state, such as an indexer's key, comes before those in the row, with zeros in a layer that lacks it. Columns are
in the checkpoint's order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cache_rows import from_stored, to_stored
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import BufferSpec, CacheSpec, PagedState


class UserLayout:
    def __init__(self, spec: CacheSpec, layers: int) -> None:
        self.spec = spec
        self.layers = layers
        self.dtype = getattr(torch, spec.dtype)
        self.parts = paged(spec.buffers["kv"]).parts
        states = {name: buffer.state for name, buffer in reversed(spec.buffers.items())}
        self.widths = {name: each.groups * each.values // self.parts for name, each in states.items()}
        self.width = sum(self.widths.values())
        self.page_bytes = self.parts * layers * PAGE_SIZE * self.width * self.dtype.itemsize

    def describe(self) -> dict[str, Any]:
        others = {
            name: {"width": self.widths[name], "layers": buffer.layers, "interleaved": paged(buffer).interleaved}
            for name, buffer in self.spec.buffers.items()
            if name != "kv"
        }
        return {"parts": self.parts, "layers": self.layers, "width": self.width, "dtype": self.spec.dtype} | others

    def from_pages(self, pages: Tensor) -> Tensor:
        """Convert pages [pages, page_bytes] to the users' layout."""
        kv = torch.zeros(self.parts, self.layers, len(pages) * PAGE_SIZE, self.width, dtype=self.dtype)
        views = self._by_buffer(kv)
        for name, stored in split_buffers(self.spec, pages).items():
            buffer = self.spec.buffers[name]
            views[name][:, list(buffer.layers)] = self._from_buffer(buffer, stored)
        return kv

    def to_pages(self, kv: Tensor) -> Tensor:
        """Convert from the users' layout to pages. The last page is padded with zeros."""
        views = self._by_buffer(F.pad(kv, (0, 0, 0, -kv.shape[2] % PAGE_SIZE)))
        buffers = self.spec.buffers.items()
        return join_buffers(self._to_buffer(buffer, views[name][:, list(buffer.layers)]) for name, buffer in buffers)

    def _by_buffer(self, kv: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.widths, kv.split(list(self.widths.values()), dim=3), strict=True))

    def _from_buffer(self, buffer: BufferSpec, stored: Tensor) -> Tensor:
        """Convert [pages, *page_shape] to [parts, layers, tokens, width]."""
        state = paged(buffer)
        rows = from_stored(stored.transpose(0, 1).flatten(1, 2), state.latent, state.rope, self.dtype)
        groups = rows.unflatten(2, (state.groups, -1))[..., torch.tensor(state.checkpoint_columns).argsort()]
        return torch.stack(groups.chunk(self.parts, dim=3)[::-1]).flatten(3)

    def _to_buffer(self, buffer: BufferSpec, kv: Tensor) -> Tensor:
        state = paged(buffer)
        groups = torch.cat(kv.unflatten(3, (state.groups, -1)).unbind()[::-1], dim=3)[..., state.checkpoint_columns]
        stored = to_stored(groups.flatten(2), state.latent, state.rope, getattr(torch, buffer.dtype))
        return stored.unflatten(1, (-1, PAGE_SIZE)).transpose(0, 1)


def paged(buffer: BufferSpec) -> PagedState:
    assert isinstance(buffer.state, PagedState)
    return buffer.state
