"""Outside the cache, a page is a flat array of bytes, with each buffer's part in turn."""

from collections.abc import Iterable

import torch
from torch import Tensor

from latentserve.workers.kv_cache.spec import CacheSpec


def join_buffers(buffers: Iterable[Tensor]) -> Tensor:
    """Join each buffer's [..., *page_shape] into [..., page_bytes]."""
    parts = [rows.contiguous().flatten(-3).view(torch.uint8) for rows in buffers]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def split_buffers(spec: CacheSpec, pages: Tensor) -> dict[str, Tensor]:
    """Split [..., page_bytes] into views [..., *page_shape], by the buffer's name."""
    parts = pages.split([buffer.page_bytes for buffer in spec.buffers.values()], dim=-1)
    return {
        name: part.view(getattr(torch, buffer.dtype)).unflatten(-1, buffer.page_shape)
        for (name, buffer), part in zip(spec.buffers.items(), parts, strict=True)
    }


def stage_buffers(stage: CacheSpec, whole: CacheSpec, pages: Tensor) -> dict[str, Tensor]:
    """Return views of one stage's layers in each buffer, given the whole model's [pages, page_bytes]."""
    buffers = split_buffers(whole, pages)
    return {
        name: buffers[name].narrow(1, whole.buffers[name].layers.index(own.layers[0]), len(own.layers))
        for name, own in stage.buffers.items()
    }
