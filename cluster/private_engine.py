"""A private engine: child processes that load one model, and end when their owner does."""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.client import Client, ClientError

ENGINE_STOPPED = "engine_stopped"  # The code of an error after which no request can succeed.
EXIT_SECONDS = 2.0  # How long after a broken connection the engine may take to end.


class PrivateEngine(Client):
    """A client of an engine that it starts itself. Only it knows the engine's port on loopback, and its key."""

    def __init__(self, flags: dict[str, Any], config: str | os.PathLike[str] | None = None) -> None:
        """Returns once the model has loaded. `flags` and `config` are as for `latentserve serve`."""
        key = secrets.token_hex(16)
        folder = tempfile.mkdtemp(prefix="latentserve-")
        command = [sys.executable, "-P", "-m", "latentserve.cluster.standalone"]
        # In its own session, the engine survives a Ctrl-C that only interrupts a call.
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.close = weakref.finalize(self, end, self.process, folder, os.getpid())
        self.reason = ""
        try:
            launch = {"flags": flags, "config": config, "folder": folder, "key": key}
            assert self.process.stdin
            self.process.stdin.write(json.dumps(launch, default=os.fspath).encode() + b"\n")
            self.process.stdin.flush()
            ready = self._next_news()
            if "error" in ready:
                raise ClientError(ready["error"], ENGINE_STOPPED)
        except BaseException:
            self.close()
            raise
        super().__init__(f"127.0.0.1:{ready['port']}", key)
        self.sequences: int = ready["sequences"]  # The most that the engine runs at once.
        self.tokenizer_folder: str = ready["tokenizer"]

    @contextlib.contextmanager
    def open(self, *arguments: Any, **options: Any) -> Iterator[http.client.HTTPResponse]:
        self.check_running()
        try:
            with super().open(*arguments, **options) as reply:
                yield reply
        except ClientError as error:
            self.check_running(0 if error.status else EXIT_SECONDS)
            raise

    def check_running(self, patience: float = 0) -> None:
        """Raises with the cause if the engine has stopped, or stops within `patience` seconds."""
        if not self.close.alive:
            raise ClientError("The engine has been closed.", ENGINE_STOPPED)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
            self.reason = self.reason or self._next_news()["error"]
            raise ClientError(f"The engine has stopped. {self.reason}", ENGINE_STOPPED)

    def _next_news(self) -> dict[str, Any]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        return json.loads(line) if line else {"error": f"Its process has ended with the status {self.process.wait()}."}


def end(process: subprocess.Popen[bytes], folder: str, owner: int) -> None:
    if os.getpid() != owner:  # A forked child, such as a data loader's worker, does not own the engine.
        return
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), process:  # This closes its pipes, and waits for it.
        pass
    shutil.rmtree(folder, ignore_errors=True)
