"""Forks the embedded Ray's Python processes from one that has imported Ray and Serve.

Each would otherwise spend a second on those imports, and hold a copy of them. Ray starts `fork_client.py` in place of
each process, and the two live and die together. A process that cannot be forked starts in the usual way.
"""

import contextlib
import gc
import logging
import marshal
import os
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from latentserve.cluster.serve import fork_client, ray_private
from latentserve.cluster.serve.stopping import STOP_SIGNALS, kill_at_exit
from latentserve.workers.protocol.heap import trim_memory

TITLE = "latentserve: fork server"


@contextlib.contextmanager
def fork_server(parent: Path) -> Iterator[list[str]]:
    """Forks the server, so enter this after the imports and before any thread starts.

    Yields the words to put before a Python command. The socket is in a folder under `parent` that is this user's alone.
    """
    trim_memory()
    gc.freeze()  # A collection writes to every object that it visits, so each process would copy all their pages.
    with tempfile.TemporaryDirectory(prefix="forks-", dir=parent) as folder:
        path = f"{folder}/socket"
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            if (server := os.fork()) == 0:
                serve(listener, TITLE, defaults={})
        kill_at_exit(server)
        yield client_command(path)


def client_command(address: str) -> list[str]:
    return [sys.executable, "-I", "-S", fork_client.__file__, address]


def python_through(address: str) -> str:
    """Returns a shell command that takes Python's arguments, and runs them in a fork of the server at that address."""
    return shlex.join([*client_command(address), sys.executable])


def serve(listener: socket.socket, title: str, defaults: dict[str, str]) -> None:
    """`defaults` are the variables that this process's imports have set. A fork has them unless its client does."""
    with ending_process():
        forget_command(title)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
        while True:
            client, _ = listener.accept()
            with client, contextlib.suppress(OSError):
                fork_client.check_peer(client)
                if os.fork() == 0:
                    listener.close()
                    run_for(client, defaults)


def forget_command(title: str) -> None:
    """Puts this process in the state of a new Python that Ray has started."""
    import setproctitle  # Its import rewrites the command line, so the command must not do it.

    setproctitle.setproctitle(title)
    ray_private.set_titles_with(setproctitle.setproctitle)
    warnings.filterwarnings("ignore", ray_private.SERVES_OWN_WARNING)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    logging.getLogger().handlers.clear()
    logging.captureWarnings(False)
    tempfile.tempdir = None


def run_for(client: socket.socket, defaults: dict[str, str]) -> None:
    """Takes on the client's streams, environment and process group, and runs its script."""
    with ending_process():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _, streams, _, _ = socket.recv_fds(client, 1, len(fork_client.STREAMS))
        with client.makefile("rb") as request:
            command, environment, group = marshal.load(request)
        environment = defaults | environment
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if arguments := ray_private.prepare_fork(command):
            os.setpgid(0, group)
            for own, stream in enumerate(streams):
                os.dup2(stream, own)
                os.close(stream)
            open_streams()
            client.sendall(b"\0")
            threading.Thread(target=end_with, args=(client,), daemon=True).start()
            sys.argv = arguments
            sys.path[0] = os.path.dirname(arguments[0])
            runpy.run_path(arguments[0], run_name="__main__")


def open_streams() -> None:
    """Replaces the command's streams, which may be missing, or may buffer what `os._exit` would then lose."""
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (os.fdopen(own, "w", 1, errors="backslashreplace", closefd=False) for own in (1, 2))


def end_with(client: socket.socket) -> None:
    with ending_process():
        client.recv(1)


@contextlib.contextmanager
def ending_process() -> Iterator[None]:
    """Exits after the block. Returning or raising would run the command's clean-up, further up the stack."""
    try:
        yield
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
