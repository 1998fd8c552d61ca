"""The cache as users see it: tensors [parts, layers, tokens, width] in the server's dtype.

Latent attention has one part, [latent | rotary key]. Grouped-query attention has two, the keys and the values. In
sparse attention a row begins with the indexer's key, or with zeros in a layer that has none. Columns are in the
checkpoint's order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.cache_rows import from_stored, to_stored
from latentserve.workers.kv_cache.page_bytes import join_buffers, split_buffers
from latentserve.workers.kv_cache.pages import PAGE_SIZE
from latentserve.workers.kv_cache.spec import CacheSpec
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.layers.sparse.module import key_order


class UserLayout:
    def __init__(self, model: ModelSpec, spec: CacheSpec, dtype: torch.dtype) -> None:
        self.model = model
        self.spec = spec
        self.dtype = dtype
        self.parts = 2 if model.grouped else 1
        self.index_width = model.indexing.width if model.indexing else 0
        self.width = self.index_width + model.groups * (model.latent + model.rope) // self.parts
        self.page_bytes = self.parts * model.layers * PAGE_SIZE * self.width * dtype.itemsize

    def describe(self) -> dict[str, Any]:
        model = self.model
        layout: dict[str, Any] = {"parts": self.parts, "layers": model.layers, "width": self.width}
        layout["dtype"] = str(self.dtype).removeprefix("torch.")
        layout["rotary"] = {"frequencies": model.rotary.waves()[0].tolist(), "interleaved": model.rotary.interleaved}
        if indexing := model.indexing:
            layout["index"] = {"width": indexing.width, "layers": indexing.layers, "interleaved": indexing.interleaved}
        return layout

    def from_pages(self, pages: Tensor) -> Tensor:
        """pages: [pages, page_bytes]."""
        model = self.model
        rows = {name: self._rows(name, stored) for name, stored in split_buffers(self.spec, pages).items()}
        groups = model.rotary.interleave(rows["kv"].unflatten(2, (model.groups, -1, 1)), undo=True).squeeze(4)
        kv = torch.stack(groups.chunk(self.parts, dim=3)[::-1]).flatten(3)
        if not model.indexing:
            return kv
        keys = kv.new_zeros(*kv.shape[:3], self.index_width)
        keys[0, list(model.indexing.layers)] = rows["index"][..., key_order(model.indexing, model.rope).argsort()]
        return torch.cat([keys, kv], dim=3)

    def to_pages(self, kv: Tensor) -> Tensor:
        """The last page is filled up with zeros."""
        model = self.model
        keys, kv = F.pad(kv, (0, 0, 0, -kv.shape[2] % PAGE_SIZE)).tensor_split([self.index_width], dim=3)
        groups = torch.cat(kv.unflatten(3, (model.groups, -1)).unbind()[::-1], dim=3)
        rows = {"kv": model.rotary.interleave(groups[..., None]).flatten(2)}
        if model.indexing:
            rows["index"] = keys[0, list(model.indexing.layers)][..., key_order(model.indexing, model.rope)]
        return join_buffers(self._stored(name, values) for name, values in rows.items())

    def _rows(self, name: str, stored: Tensor) -> Tensor:
        """From a buffer's [pages, *page_shape] to [layers, tokens, values]."""
        buffer = self.spec.buffers[name]
        return from_stored(stored.transpose(0, 1).flatten(1, 2), buffer.latent, buffer.rope, self.dtype)

    def _stored(self, name: str, rows: Tensor) -> Tensor:
        buffer = self.spec.buffers[name]
        stored = to_stored(rows, buffer.latent, buffer.rope, getattr(torch, buffer.dtype))
        return stored.unflatten(1, (-1, PAGE_SIZE)).transpose(0, 1)
