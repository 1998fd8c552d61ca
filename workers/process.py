"""A rank as a plain process, for an engine that runs without Ray. The process ends when its stdin is closed.

It reads a `RankLaunch` from stdin, and then adapters. It answers each with a `RankNews`, and sends one if it fails.
"""

import asyncio
import dataclasses
import functools
import logging
import os
import threading
from typing import Any

from latentserve.workers.checkpoint.adapter_files import AdapterFiles
from latentserve.workers.executor.cgroups import usable_cores
from latentserve.workers.protocol.connection import Listener
from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.imports import importing
from latentserve.workers.protocol.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, start_logging
from latentserve.workers.protocol.parent import Parent, RankLaunch, RankNews
from latentserve.workers.protocol.session import RouterSession
from latentserve.workers.protocol.startup import STACK_BYTES, StartupError

log = logging.getLogger(__name__)


async def main() -> None:
    parent = Parent()
    launch = parent.receive(RankLaunch)
    start_logging(f"rank{launch.rank}", os.environ[LEVEL_VARIABLE], os.environ[FORMAT_VARIABLE])
    threading.stack_size(STACK_BYTES)
    try:
        await asyncio.to_thread(run, launch, parent, asyncio.get_running_loop())
    except StartupError as error:
        parent.send(RankNews(error=str(error)))
    except Exception as error:
        log.exception("Rank %d stopped.", launch.rank)
        parent.send(RankNews(error=f"{type(error).__name__}: {' '.join(str(error).split())}"))
    os._exit(1)  # The group's own threads may be waiting for ranks that are gone.


def run(launch: RankLaunch, parent: Parent, loop: asyncio.AbstractEventLoop) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # torch's threads would spin on the kernels' cores.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "=lo")
    with importing():
        import torch

        from latentserve.workers.distributed.sockets import START_TIMEOUT
        from latentserve.workers.rank import Rank, RankContext

    options = launch.options
    if options.device == "auto":
        on_gpu = torch.cuda.is_available() and options.kernels != "cpu"
        options = dataclasses.replace(options, device="cuda" if on_gpu else "cpu")
    if options.device == "cuda" and (gpus := torch.cuda.device_count()) < options.ranks:
        raise StartupError(f"The model's ranks need {options.ranks} GPUs, and this process sees {gpus}.")
    device = f"cuda:{launch.rank}" if options.device == "cuda" else "cpu"
    store = torch.distributed.FileStore(launch.rendezvous)
    store.set_timeout(START_TIMEOUT)
    context = RankContext(
        store, launch.rank, options.ranks, device=device, cores=usable_cores(), deadline=options.step_timeout
    )
    rank = Rank.load(context, options)
    trim_memory()  # Frees what loading took.
    session = RouterSession(rank.engine.inbox.put)
    address = None
    if rank.leads:
        address = asyncio.run_coroutine_threadsafe(Listener(session.serve).open(context.host), loop).result()
    parent.send(RankNews(rank.facts, address))
    threading.Thread(target=add_adapters, args=(rank.adapter_loader, parent), daemon=True).start()
    rank.serve(functools.partial(session.report, loop))


def add_adapters(loader: Any, parent: Parent) -> None:
    """Every rank is sent each adapter, and no request names one before all of them have answered."""
    while True:
        files = parent.receive(AdapterFiles)
        number = loader.new_number()
        try:
            refusal = loader.add(number, files)
        except Exception as error:
            log.exception("An adapter could not be added.")
            refusal = f"{type(error).__name__}: {error}"
        if not refusal:
            loader.offer(files.digest, number)
        parent.send(RankNews(refusal=refusal))


if __name__ == "__main__":
    asyncio.run(main())
