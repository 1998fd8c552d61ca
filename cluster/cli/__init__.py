"""The `latentserve` command and its terminal output. Installed console scripts import `main` from here."""

import os
import signal

from latentserve.cluster.cli.process_title import take_arguments


def main() -> None:
    arguments = take_arguments()  # This precedes the imports, which are slow enough for `ps` to catch a key.
    if os.getpid() == 1:  # A container's first process does not get a signal for which it has no handler.
        signal.signal(signal.SIGTERM, lambda number, frame: os._exit(0 if "serve" in arguments[:1] else 128 + number))
    from latentserve.cluster.cli.commands import run

    run(arguments)
