"""The `latentserve` command and its terminal output. Installed console scripts import `main` from here."""

from latentserve.cluster.cli.process_title import take_arguments


def main() -> None:
    arguments = take_arguments()  # Before the imports, which are slow enough for `ps` to catch a key.
    from latentserve.cluster.cli.commands import run

    run(arguments)
