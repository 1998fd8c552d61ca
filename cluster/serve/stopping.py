"""How `latentserve serve` ends. The first signal raises KeyboardInterrupt, and none cuts a clean-up short."""

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KILL_SECONDS = 5
ECHO_SECONDS = 1  # A wrapper such as `uv run` passes on a Ctrl-C that the terminal has already sent to its child.


def interrupt_on_signals() -> None:
    """Makes the first stop signal raise KeyboardInterrupt, with the signal's number as its argument."""

    def interrupt(number: int, frame: object) -> None:
        ignore_signals()
        raise KeyboardInterrupt(number)

    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, interrupt)


def shield_children() -> None:
    """Processes that are forked from now on, and all of theirs, never see a stop signal. `leave` kills them.

    systemd and a closing terminal signal every process at once, which would end Ray under the streams. The signals are
    blocked, since Ray's processes install handlers of their own over one that is ignored.
    """
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS))


def kill_at_exit(pid: int) -> None:
    """Has the kernel kill that process when this one ends, even if this one ends by SIGKILL.

    When either end of a pipe closes, the kernel signals the owner of the other end. Both stay open until the exit.
    """
    with contextlib.suppress(OSError):  # The process has ended, or a sandbox does not support these signals.
        for end in os.pipe():
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


@contextlib.contextmanager
def until_ctrl_c() -> Iterator[None]:
    """Within a clean-up, let Ctrl-C end this block early."""
    began = time.monotonic()

    def interrupt(number: int, frame: object) -> None:
        if time.monotonic() - began > ECHO_SECONDS:
            ignore_signals()
            raise KeyboardInterrupt(number)

    with contextlib.suppress(KeyboardInterrupt):
        try:
            signal.signal(signal.SIGINT, interrupt)
            yield
        finally:
            ignore_signals()


def ignore_signals() -> None:
    """Ignores stop signals. Every clean-up begins with this, whether a signal or an error caused it."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def leave(status: int, inherited: list[psutil.Process], clean_up: Callable[[], None] = lambda: None) -> NoReturn:
    """End every process that this one started, and exit. Children that it `inherited`, as from `2> >(logger)`, stay.

    `ray.shutdown` would let SIGTERM kill this process halfway, and leaves a stopped or busy worker behind.
    """
    ignore_signals()
    for stream in (sys.stdout, sys.stderr):  # Ray would report each death.
        with contextlib.suppress(OSError):
            stream.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    processes = set(psutil.Process().children(recursive=True))
    for child in inherited:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes -= {child, *child.children(recursive=True)}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + KILL_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    try:
        clean_up()
    finally:
        os._exit(status)


def is_alive(process: psutil.Process) -> bool:
    """Whether the process runs. A zombie does not count, since in a container init may never reap an orphan."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
