"""A server's cache as tensors [parts, layers, tokens, width]."""

import json
import operator
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlencode

import torch
from safetensors.torch import load, save
from torch import Tensor

from latentserve.cluster.client import Client, ClientError


class Tensors:
    def __init__(self, client: Client, model: str | None = None) -> None:
        self.client = client
        self.chosen: dict[str, Any] = {"model": model} if model else {}
        self.layout = client.json(self._path("/cache"))

    def retrieve(self, tokens: Iterable[int], cache_salt: str = "") -> Tensor | None:
        """Returns the KV cache of the longest cached prefix of these tokens, or None."""
        tokens, kv, done = integers(tokens, "tokens"), None, 0
        while done < len(tokens):
            body = {"tokens": tokens, "cache_salt": cache_salt, "start": done}
            with self.client.open(self._path("/cache/retrieve"), body) as reply:
                found = load(reply.read())
            if (piece := found.get("kv")) is None or not piece.numel():
                break  # The rest was evicted meanwhile.
            del tokens[int(found["length"]) :]
            if kv is None:
                kv = piece.new_empty(*piece.shape[:2], len(tokens), piece.shape[3])
            kv[:, :, done : done + piece.shape[2]] = piece
            done += piece.shape[2]
        return None if kv is None else kv[:, :, :done]

    def store(self, kv: Tensor, tokens: Iterable[int]) -> str:
        """Upload a cache, and return the handle that a request gives as its `cache_salt`."""
        ids, handle, size = torch.tensor(integers(tokens, "tokens")), "", self.layout["piece_tokens"]
        self._check(kv)
        if kv.shape[2] != len(ids) or not len(ids):
            raise ClientError(f"`kv` has {kv.shape[2]:,} tokens and `tokens` {len(ids):,}; give the same, and some.")
        for start in range(0, len(ids), size):
            body = save({"kv": kv[:, :, start : start + size].detach().cpu().contiguous(), "tokens": ids})
            path = self._path("/cache/store", length=len(ids), start=start)
            with self.client.open(path, body, headers={"X-Cache-Handle": handle}) as reply:
                handle = json.load(reply)["handle"]
        return handle

    def keep(self, kv: Tensor, positions: Iterable[int]) -> Tensor:
        """Returns the cache at these positions, in this order, with RoPE re-rotated to positions 0, 1, 2 and so on."""
        self._check(kv)
        old = torch.tensor(integers(positions, "positions"), dtype=torch.int64)
        if len(old) and not 0 <= old.min() <= old.max() < kv.shape[2]:
            raise ClientError(f"Positions must be from 0 to {kv.shape[2] - 1:,}.")
        if not (rotary := self.layout["rotary"]):
            raise ClientError("This model's layers have different rotary tables or keys, so those cannot be moved.")
        kept = kv.cpu()[:, :, old]
        frequencies = torch.tensor(rotary["frequencies"], dtype=torch.float64)
        angles, rope = (torch.arange(len(old)) - old)[:, None, None] * frequencies, 2 * len(frequencies)
        cos, sin = angles.cos().float(), angles.sin().float()
        for keys in kept[0]:
            heads = keys.unflatten(1, (-1, rope)) if len(kept) == 2 else keys[:, None, -rope:]
            turn(heads, rotary["interleaved"], cos, sin)
            if index := self.layout.get("index"):  # An indexer's key begins the row, with its rotary part.
                turn(keys[:, None, :rope], index["interleaved"], cos, sin)
        return kept

    def _path(self, route: str, **query: int) -> str:
        return f"{route}?{urlencode(self.chosen | query)}"

    def _check(self, kv: Tensor) -> None:
        wanted = [self.layout[name] for name in ("parts", "layers", "width")]
        if not isinstance(kv, Tensor) or kv.ndim != 4 or [*kv.shape[:2], kv.shape[3]] != wanted:
            found = list(kv.shape) if isinstance(kv, Tensor) else type(kv).__name__
            raise ClientError("`kv` must be a tensor [{}, {}, tokens, {}], not {}.".format(*wanted, found))


def turn(heads: Tensor, interleaved: bool, cos: Tensor, sin: Tensor) -> None:
    """Applies a RoPE rotation in place. heads: [tokens, heads, rope]."""
    x, y = (heads[..., 0::2], heads[..., 1::2]) if interleaved else heads.tensor_split(2, dim=2)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin


def integers(values: Any, name: str) -> list[int]:
    """Converts a list, a range, an array or a tensor to a list of integers. A boolean mask is refused."""
    try:
        values = list(values.tolist() if hasattr(values, "tolist") else values)
        if not any(isinstance(value, bool) or abs(operator.index(value)) >= 2**31 for value in values):
            return list(map(operator.index, values))
    except TypeError:
        pass
    raise ClientError(f"`{name}` must be a sequence of integers.")
