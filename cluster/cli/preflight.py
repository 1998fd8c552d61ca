"""What `latentserve serve` checks before it deploys, so that a fault is one line and not a replica's traceback."""

import contextlib
import errno
import gc
import multiprocessing
import signal
import socket
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from latentserve.cluster.errors import ApiError
from latentserve.cluster.serve.stopping import STOP_SIGNALS
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.keys import read_keys
from latentserve.workers.inspection import check_once, check_prefill_split, prepare, quantization_of
from latentserve.workers.protocol.startup import StartupError


def check_listeners(settings: Settings) -> None:
    settings.check_access(settings.host)
    if settings.address:
        return
    check_port(settings.host, settings.port, "--host or --port")
    if settings.metrics_port == settings.port:
        raise StartupError("--metrics-port is Ray's, and must differ from --port, which has a /metrics of its own.")
    if settings.metrics_port:
        check_port("127.0.0.1", settings.metrics_port, "--metrics-port")


def check_port(host: str, port: int, flags: str) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {host} port {port} ({reason}); change {flags}.") from error


def with_keys_checked(settings: Settings) -> Settings:
    """Validates --api-key-file and makes its path absolute, since an ingress runs in another folder."""
    if not settings.api_key_file:
        return settings
    path = Path(settings.api_key_file).expanduser().absolute()
    read_keys(path, settings.api_key)
    return settings.model_copy(update={"api_key_file": str(path)})


@contextlib.contextmanager
def slow_checks(settings: Settings) -> Iterator[Callable[[], dict[str, str | None]]]:
    """Checks the store and the model while the caller starts Ray. Yields a function that waits for the result.

    That function returns each model's quantization, by the model's name. The checks run in a child process, so their
    libraries' memory is freed. The child is forked, so enter this before Ray starts.
    """
    verdicts, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=send_verdict, args=(settings, sender))
    child.start()
    sender.close()

    def wait() -> dict[str, str | None]:
        try:
            verdict = verdicts.recv()
        except EOFError:
            verdict = "The process that checks the model ended without a result."
        child.join()
        if isinstance(verdict, str):
            raise StartupError(verdict)
        return dict(verdict)

    try:
        yield wait
    finally:
        child.kill()


def send_verdict(settings: Settings, sender: Connection) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process.
    gc.disable()  # This process is short-lived, and spends most of its time importing.
    try:
        if settings.database_url or not settings.address:
            check_store(settings)
        for model in settings.served:
            check_model(model, weights=not settings.address)
        sender.send({model.name: quantization_of(model.options) for model in settings.served})
    except StartupError as error:
        sender.send(str(error))
    except OSError as error:
        sender.send(system_fault(error))


def check_model(settings: Settings, weights: bool) -> None:
    from latentserve.cluster.ingress.language import Language

    def check_language() -> None:
        Language(settings, facts)

    facts = prepare(settings.options, weights)
    if settings.prefill_groups:
        check_prefill_split(settings.options, settings.for_prefill.options)
    check_once(check_language, facts, Language.depends_on(settings))


def system_fault(error: OSError) -> str:
    """Describes an OS error in one line, with the remedy if one is known."""
    remedies = {
        errno.EACCES: "give this user the right to it, or name another place",
        errno.EROFS: "name a place that can be written",
        errno.ENOSPC: "free some space, or name another place",
        errno.EMFILE: "raise the limit of open files (`ulimit -n`)",
        errno.EAGAIN: "raise the limit of processes (`ulimit -u`, TasksMax or --pids-limit)",
    }
    remedy = remedies.get(error.errno or 0)
    return f"The server cannot start ({' '.join(str(error).split())}){f'; {remedy}' if remedy else ''}."


def check_store(settings: Settings) -> None:
    from latentserve.cluster.store.database import Store

    store = Store(settings)
    try:
        store.transact(bool)
    except ApiError as error:
        place = "--database-url" if settings.database_url else f"--data-dir {settings.data_folder}"
        raise StartupError(f"{error} It is at {place}.") from error
    store.engine.dispose()
