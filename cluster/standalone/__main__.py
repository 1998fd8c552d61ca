"""The engine's process. It takes its settings on stdin, and answers on stdout with its port or with why it stopped."""

import asyncio
import logging
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import uvicorn
from fastapi import Response
from pydantic import SecretStr
from starlette.requests import ClientDisconnect

from latentserve.cluster.api.routes import create_api
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.threads import THREADS
from latentserve.cluster.serve.pinning import pinned
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.sources import gather
from latentserve.cluster.settings.spellings import spelling_of
from latentserve.cluster.standalone.adapters import Adapters
from latentserve.cluster.standalone.link import DirectClient, Ranks
from latentserve.cluster.standalone.routes import offline_routes
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.imports import import_transformers_without_torch
from latentserve.workers.protocol.logs import log_variables, start_logging
from latentserve.workers.protocol.parent import Parent
from latentserve.workers.protocol.startup import STACK_BYTES, StartupError
from latentserve.workers.protocol.tasks import together

NEED_A_SERVER = (
    "models", "address", "nodes", "groups", "max_groups", "prefill_groups", "cache_api", "training_api",
    "profiler_config",
)  # fmt: skip
UNLIMITED = 1 << 30
BACKLOG = 4096
log = logging.getLogger("latentserve.standalone")


async def main() -> None:
    parent = Parent()
    launch = parent.receive(dict)
    parent.on_end = lambda: shutil.rmtree(launch["folder"], ignore_errors=True)  # A killed owner cannot remove it.
    try:
        await serve(settings_of(**launch), Path(launch["folder"]), parent)
    except StartupError as error:
        parent.send({"error": str(error)})
    except Exception as error:
        log.exception("The engine stopped.")
        parent.send({"error": f"{type(error).__name__}: {error}"})
    os._exit(1)  # The ranks end with this process.


def settings_of(flags: dict[str, Any], config: str | None, folder: str, key: str) -> Settings:
    """Reads the settings as `serve` does, and replaces those about clients, since there is only one."""
    settings = gather(flags, Path(config) if config else None)
    for name, field in Settings.model_fields.items():
        if name in NEED_A_SERVER and getattr(settings, name) != field.default:
            raise StartupError(f"{spelling_of(name)} needs `latentserve serve`; leave it out to run with no server.")
    private = {
        "api_key": (SecretStr(key),), "api_key_file": None, "root_path": "",
        "data_dir": folder, "database_url": None, "max_waiting": UNLIMITED, "host_cache_gb": 0,
        "log_level": settings.log_level if "log_level" in settings.model_fields_set else "error",
    }  # fmt: skip
    return settings.model_copy(update=private)


async def serve(settings: Settings, folder: Path, parent: Parent) -> None:
    start_logging("ingress", settings.log_level, settings.log_format)
    os.environ.update(log_variables(settings.log_level, settings.log_format))
    threading.stack_size(STACK_BYTES)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    import_transformers_without_torch()
    settings = pinned(settings)
    ranks = Ranks()
    await ranks.start(settings.options, folder)
    await together(ranks.watch(), run_ingress(settings, ranks, parent))


async def run_ingress(settings: Settings, ranks: Ranks, parent: Parent) -> None:
    language = await asyncio.to_thread(lambda: Language(settings, prepare(settings.options, weights=True)))
    leader, *_ = await ranks.next_answers()
    router = DirectClient(cast(Any, None), settings)  # There is no router to find in a directory.
    models = Models(settings, [Generator(settings, language, router)])
    adapters = Adapters(models, ranks)
    for module in settings.lora_modules:
        await adapters.send(module)

    api = create_api(models)
    api.include_router(offline_routes(models, adapters))
    api.add_exception_handler(ClientDisconnect, lambda *_: Response())  # An aborted call leaves bodies half read.
    listener = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(api, lifespan="off", log_config=None, backlog=BACKLOG, timeout_keep_alive=UNLIMITED)
    assert leader.facts
    port = listener.getsockname()[1]
    parent.send({"port": port, "sequences": leader.facts.sequences, "tokenizer": language.model.folder})
    await together(router.exchange(leader), uvicorn.Server(config).serve([listener]))


if __name__ == "__main__":
    asyncio.run(main())
