"""A node's spare process. It has imported what a rank needs, and Ray's workers for new ranks are forked from it.

Ray fixes an actor's GPUs as it creates the actor, so a spare cannot be an actor that later becomes a rank. A fork gets
the variables that Ray chose for it before anything has touched a GPU, and one spare serves all of a node's ranks.
"""

import importlib
import os
import secrets
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from latentserve.workers.protocol.heap import trim_memory
from latentserve.workers.protocol.imports import importing

# None of these may ask CUDA anything as it is imported, or no fork could use a GPU. FlashInfer would.
MODULES = ("latentserve.workers.actor", "latentserve.workers.rank", "latentserve.cluster.serve.fork_server")
LOWEST_PRIORITY = 19


def main() -> None:
    """Prints the command that stands in for Python once it is ready, and then serves until it is killed."""
    before = dict(os.environ)
    with importing(), ThreadPoolExecutor(1) as thread:
        thread.submit(import_at_low_priority).result()
    from latentserve.cluster.serve import fork_server

    trim_memory()
    sys.path.insert(0, "")  # A fork replaces this with its script's folder.
    address = f"@latentserve-spare-{secrets.token_hex(16)}"  # An abstract socket leaves no file behind.
    listener = socket.create_server(address.replace("@", "\0"), family=socket.AF_UNIX)
    print(fork_server.python_through(address), flush=True)
    fork_server.serve(listener, "latentserve: spare", defaults=dict(os.environ.items() - before.items()))


def import_at_low_priority() -> None:
    """Lowers the priority of this thread alone, since a fork could not raise its own again."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), LOWEST_PRIORITY)
    for name in MODULES:
        importlib.import_module(name)


if __name__ == "__main__":
    main()
