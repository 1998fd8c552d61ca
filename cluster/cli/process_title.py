"""Keeps secrets out of the command line, which every user can read and Ray shows as its job's entrypoint."""

import itertools
import os
import re
import sys

# This matches a flag whose value is a secret, however it is spelt, or a URL with a password or a query.
SECRET = re.compile(r"(?i)api.?key(?!.?file)|hf.?token|database.?url|://.*[@?]")


def take_arguments() -> list[str]:
    """Return the command's arguments, and cut the process's command line before the first that may be a secret."""
    arguments = sys.argv[1:]
    public = list(itertools.takewhile(lambda word: not SECRET.search(word), arguments))
    if public != arguments:
        os.environ["SPT_NOENV"] = "1"  # The new title is shorter, so it need not overwrite the environment.
        from setproctitle import setproctitle

        sys.argv[1:] = public
        setproctitle(" ".join([*sys.argv, "..."]))
    return arguments
