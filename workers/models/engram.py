"""Each layer's Engram, from a config or from a GGUF file's metadata."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from latentserve.workers.layers.engram.spec import GGUF_TABLE, EngramSpec, TokenClasses
from latentserve.workers.layers.weight_spec import TABLE_GROUP
from latentserve.workers.models.gguf.metadata import GgufHeader, Metadata
from latentserve.workers.models.gguf.rotary import Config
from latentserve.workers.protocol.startup import StartupError

STATED = "gguf_engram"  # A key of our own in the config, for the hashes' constants that a GGUF file states.
SEED_PER_LAYER = 10007


def engrams(config: Any) -> dict[int, EngramSpec]:
    """Return the specs by layer."""
    layers = config.engram_layer_ids
    if not layers:
        return {}
    longest, width, classes = config.engram_max_ngram_size, config.engram_head_dim, config.engram_compressed_vocab_size
    heads = (longest - 1) * config.engram_n_heads
    if min(longest - 1, heads, width, classes) < 1 or width % TABLE_GROUP or config.engram_pad_token_id < 0:
        raise ValueError(f"Engram needs n-grams of 2 or more tokens, heads, and a multiple of {TABLE_GROUP} in a row.")
    if len(set(layers)) < len(layers) or not set(layers) <= set(range(config.num_hidden_layers)):
        raise ValueError("engram_layer_ids must name different layers of the model.")
    stated = getattr(config, STATED, {})
    common = {
        "hidden": config.hidden_size,
        "streams": config.hc_mult,
        "epsilon": config.rms_norm_eps,
        "classes": TokenClasses(
            config.vocab_size, classes, config.engram_pad_token_id, tuple(stated.get("classes", ()))
        ),
        "width": width,
        "row_bytes": stated.get("row_bytes", width + width // TABLE_GROUP),
        "in_gguf": bool(stated),
    }
    sizes = iter(stated["sizes"]) if stated else primes_from(config.engram_vocab_size)
    found = {}
    for place, (layer, rows) in enumerate(zip(layers, config.engram_num_embeddings, strict=True)):
        own = list(itertools.islice(sizes, heads))
        starts = stated["starts"][place * heads :] if stated else itertools.accumulate(own, initial=0)
        buckets = tuple(range(start, start + size) for start, size in zip(starts, own, strict=False))
        if not all(each and each.stop <= rows for each in buckets):
            raise ValueError(f"the hashes of layer {layer}'s Engram do not fit its table of {rows:,} rows.")
        factors = stated["multipliers"][place * longest :][:longest] if stated else multipliers(layer, longest, classes)
        found[layer] = EngramSpec(**common, multipliers=tuple(factors), buckets=buckets, table_rows=rows)
    return found


def primes_from(least: int) -> Iterator[int]:
    """Each head of each layer hashes modulo the next of these."""
    return (n for n in itertools.count(max(2, least)) if all(n % each for each in range(2, math.isqrt(n) + 1)))


def multipliers(layer: int, count: int, classes: int) -> list[int]:
    """Draw odd numbers as DeepSeek does, from NumPy's PCG64. Their products with a class fit in an int64."""
    import numpy as np

    bound = max(1, (2**63 - 1) // classes // 2)
    random = np.random.Generator(np.random.PCG64(SEED_PER_LAYER * layer))
    return [2 * int(each) + 1 for each in random.integers(0, bound, count, np.int64)]


def from_gguf(header: GgufHeader, keys: Metadata) -> Config:
    layers = keys.integers("ple.layers")
    if not layers:
        return {}
    if GGUF_TABLE not in header.tensors:
        raise StartupError(f"{keys.file} lacks the tensor {GGUF_TABLE}.")
    table = header.tensors[GGUF_TABLE]
    longest = keys.integer("ple.ngram_size", least=2)
    per_length = keys.integer("ple.heads_per_ngram")
    heads = len(layers) * (longest - 1) * per_length
    classes = keys.integers("engram.token_map")
    stated: dict[str, Any] = {"classes": classes, "row_bytes": table.row_bytes}
    lists = {
        "sizes": ("ple.head_vocab_sizes", heads),
        "starts": ("ple.head_offsets", heads),
        "multipliers": ("ple.layer_multipliers", len(layers) * longest),
    }
    for name, (key, count) in lists.items():
        stated[name] = keys.integers(key)
        if len(stated[name]) != count or not classes or max(stated[name]) * max(classes) >= 2**63:
            raise StartupError(f"{keys.file} lacks a valid {keys.prefix}{key}, or the token map that it goes with.")
    return {
        STATED: stated,
        "engram_layer_ids": layers,
        "engram_num_embeddings": [table.shape[0]] * len(layers),
        "engram_max_ngram_size": longest,
        "engram_n_heads": per_length,
        "engram_head_dim": keys.integer("embedding_length_per_layer_input"),
        "engram_pad_token_id": keys.integer("engram.pad_token_id", least=0),
        "engram_compressed_vocab_size": max(classes) + 1,
    }
