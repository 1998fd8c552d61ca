"""How a GPU's spare memory is shared between the KV cache and copies of the experts that are in host memory."""

from typing import NamedTuple

from latentserve.workers.protocol.startup import Options

RESERVED_TOKENS = 32768
STREAMING_ROOM = 3 << 30  # A server that chooses --cpu-experts leaves this much spare, for buffers and larger steps.
STREAMING_SHARE = 1 / 3
CACHE_SHARE = 0.5
CACHE_SHARE_BESIDE_FIXED_KV = 0.9  # With --cache-tokens, the KV cache has no use for the rest.


class ExpertMemory(NamedTuple):
    streaming: int  # The bytes of both buffers.
    cache: int


def reserved_tokens(options: Options, context: int) -> int:
    """The tokens of KV cache that come first. Only what they leave is spare."""
    return options.cache_tokens or (context if options.max_context else min(context, RESERVED_TOKENS))


def expert_memory(options: Options, host_bytes: float, layers: int, spare: float) -> ExpertMemory:
    """Return the most that a rank takes of `spare` bytes, if its host holds `host_bytes` of experts in these layers."""
    if options.deterministic or not layers:
        return ExpertMemory(0, 0)
    spare = max(0, spare)
    streaming = min(2 * host_bytes / layers, STREAMING_SHARE * spare) if options.streams_experts else 0
    share = CACHE_SHARE_BESIDE_FIXED_KV if options.cache_tokens else CACHE_SHARE
    cache = share * (spare - streaming) if options.expert_cache_gb is None else options.expert_cache_gb * 1e9
    return ExpertMemory(int(streaming), int(min(cache, host_bytes)) if options.caches_experts else 0)
