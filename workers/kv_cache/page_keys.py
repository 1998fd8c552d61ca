"""The keys under which the tiers keep pages. A key covers the weights and the dtypes, as well as the page's hash."""

import hashlib

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from latentserve.workers.kv_cache.page_bytes import join_buffers
from latentserve.workers.kv_cache.spec import CacheSpec, Store

VERSION = 1  # Raise this when the same tokens give a page other bytes.
STORED_NAMES = {"kv": "rows"}  # In a file of the spill's first format, any other buffer has its own name.


class PageKeys:
    def __init__(self, weights: str, spec: CacheSpec) -> None:
        self.spec = spec
        layouts = " ".join(f"torch.{buffer.dtype} {buffer.page_shape}" for buffer in spec.buffers.values())
        if any(buffer.dtype != spec.dtype for buffer in spec.buffers.values()):
            layouts += f" from {spec.dtype}"
        layouts += "".join(f" {buffer.readers}" for buffer in spec.buffers.values() if buffer.readers)
        self.identity = f"{VERSION} {weights} {layouts}".encode()

    def key(self, page_hash: bytes) -> bytes:
        return hashlib.blake2b(self.identity + page_hash, digest_size=20).digest()

    def decode(self, page_hash: bytes, value: memoryview) -> Tensor | None:
        """Return a stored value as the page's bytes, or None if it is not that page. They may share their memory."""
        if len(value) == self.spec.page_bytes:
            return torch.frombuffer(bytearray(value) if value.readonly else value, dtype=torch.uint8)
        return self._decode_first_format(page_hash, bytes(value))

    def _decode_first_format(self, page_hash: bytes, file: bytes) -> Tensor | None:
        """The spill's first format has a safetensors file for each page, with its buffers and a checksum."""
        try:
            tensors = load(file)
            rows = join_buffers(tensors[STORED_NAMES.get(name, name)] for name in self.spec.buffers)
            checksum = list(hashlib.sha256(self.identity + page_hash + rows.numpy().tobytes()).digest())
            return rows if rows.shape == (self.spec.page_bytes,) and tensors["check"].tolist() == checksum else None
        except (SafetensorError, KeyError, ValueError, IndexError, RuntimeError):
            return None


def page_keys(weights: str, specs: dict[Store, CacheSpec]) -> dict[Store, PageKeys]:
    keys = {Store.PAGES: PageKeys(weights, specs[Store.PAGES])}
    if specs[Store.STATES].buffers:  # A snapshot depends on how the pages before it were rounded.
        keys[Store.STATES] = PageKeys(keys[Store.PAGES].identity.decode(), specs[Store.STATES])
    return keys
