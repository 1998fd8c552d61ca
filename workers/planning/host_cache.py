"""How much of a node's memory its cache takes."""

from latentserve.workers.protocol.startup import Options

NODE_SHARE = 0.25  # The default size, as a share of the node's memory.
# The most that the cache takes of the memory that nothing else uses.
DEFAULT_FREE_SHARE = 0.5
CHOSEN_FREE_SHARE = 0.9


def host_cache_size(gigabytes: float | None, total: float, unused: float) -> int:
    """`gigabytes` is --host-cache-gb. `unused` is the free bytes, and those that the cache holds already."""
    if gigabytes is None:
        return int(min(NODE_SHARE * total, DEFAULT_FREE_SHARE * unused))
    return int(min(gigabytes * 1e9, CHOSEN_FREE_SHARE * unused))


def host_cache_to_come(options: Options, held: int = 0) -> int:
    """The free bytes that ranks leave to a cache that holds this many. One of the default size gives way to them."""
    chosen = options.has_tiers and options.host_cache_gb
    return int((chosen or 0) * 1e9 / CHOSEN_FREE_SHARE) - held
