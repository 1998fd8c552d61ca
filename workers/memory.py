"""How many pages of cache fit."""

from pathlib import Path

import psutil
import torch

from latentserve.workers.messages import Options, StartupError
from latentserve.workers.model.decoder import Decoder
from latentserve.workers.pages import PAGE_SIZE, pages_for

HOST_SHARE = 0.5  # Of a host's free memory; the rest is for activations, Ray and other programs.


def cache_pages(decoder: Decoder, options: Options, context: int, neighbours: int) -> int:
    """`neighbours` counts the ranks on this host, this one included."""
    model, device = decoder.model, decoder.kernels.device
    page_bytes = model.layers * PAGE_SIZE * (model.latent + model.rope) * decoder.kernels.dtype.itemsize
    on_gpu = device.type == "cuda"
    room = (torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_memory() // neighbours) // page_bytes
    if not options.cache_tokens:
        return max(1, min(int(room * HOST_SHARE), options.max_num_seqs * pages_for(context)))
    if pages_for(options.cache_tokens) > room:
        raise StartupError(f"Free memory holds {room * PAGE_SIZE:,} tokens of cache; lower --cache-tokens.")
    return pages_for(options.cache_tokens)


def free_host_memory() -> int:
    free, cgroup = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    if (cgroup / "memory.max").exists() and (limit := (cgroup / "memory.max").read_text().strip()) != "max":
        # In a container, the host's figure is not ours. Cached files would give way, so only `anon` counts as used.
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())["anon"]
        return min(free, int(limit) - int(used))
    return free
