"""Run as `python fork_client.py SOCKET COMMAND…`, this stands in for a command that the fork server runs instead.

It must start in milliseconds, so it imports nothing of ours.
"""

import contextlib
import marshal
import os
import socket
import sys

STREAMS = [0, 1, 2]


def main(path: str, *command: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(path)
        socket.send_fds(server, [b"\0"], STREAMS)
        server.sendall(marshal.dumps((command, dict(os.environ), os.getpgrp())))
        if server.recv(1):
            os.dup2(server.fileno(), 0)
            os.execvp("cat", ["cat"])  # It holds almost no memory, and ends when the forked process does.
    os.execv(command[0], command)  # The server has declined, or is gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
