"""Checks whether a grammar compiles within the limits. trial.py compiles it in a separate process."""

import contextlib
import functools
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.departure import check_client
from latentserve.workers.protocol.grammar_limits import too_complex

MAX_TRIALS = 8  # The most compilations that run at once.
REMEMBERED = 256
POLL_SECONDS = 0.05


class GrammarChecker:
    def __init__(self, tokenizer: Path) -> None:
        self.tokenizer = tokenizer
        self.fault_of: Callable[[str], str] = functools.lru_cache(REMEMBERED)(self._try)
        self.places = threading.Semaphore(MAX_TRIALS)
        self.starting = threading.Lock()
        self.helper: Helper | None = None

    def _try(self, grammar: str) -> str:
        """Returns the grammar's compile error, or "" if it has none. This blocks, so call it in a thread."""
        with self._place(), self._connect() as trial:
            if read_line(trial) is None:
                raise ApiError("The grammar could not be checked; try again shortly.", status=503)
            trial.settimeout(None)
            with contextlib.suppress(ConnectionError):
                trial.sendall(f"{grammar}\n".encode())
            fault = read_line(trial)
        return too_complex("compiling it ran out of time or stack") if fault is None else fault

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        while not self.places.acquire(timeout=POLL_SECONDS):
            check_client()
        try:
            yield
        finally:
            self.places.release()

    def _connect(self) -> socket.socket:
        """Returns a socket to a new trial. If the helper process fails, the socket's other end is closed."""
        ours, theirs = socket.socketpair()
        with theirs, self.starting, contextlib.suppress(OSError):
            if not self.helper or self.helper.process.poll() is not None:
                self.helper = Helper(self.tokenizer)
            socket.send_fds(self.helper.socket, [b"."], [theirs.fileno()])
        return ours


class Helper:
    """The subprocess that runs trial.py. It exits when its socket is closed."""

    def __init__(self, tokenizer: Path) -> None:
        self.socket, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", f"{__package__}.trial", str(tokenizer)]
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno())
        weakref.finalize(self, stop, self.socket, self.process)


def stop(connection: socket.socket, process: subprocess.Popen[bytes]) -> None:
    connection.close()
    process.wait()


def read_line(trial: socket.socket) -> str | None:
    """Returns the trial's next line, or None if the trial exits first."""
    trial.settimeout(POLL_SECONDS)
    line = b""
    while not line.endswith(b"\n"):
        check_client()
        try:
            received = trial.recv(4096)
        except TimeoutError:
            continue
        except ConnectionError:
            return None
        if not received:
            return None
        line += received
    return line.decode().strip()
