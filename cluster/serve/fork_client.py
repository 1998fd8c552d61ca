"""Run as `python fork_client.py SOCKET COMMAND…`, this stands in for a command that the fork server runs instead.

It must start in milliseconds, so it imports nothing of ours. A SOCKET that begins with @ is an abstract one.
"""

import contextlib
import marshal
import os
import socket
import struct
import sys

STREAMS = [0, 1, 2]


def main(path: str, *command: str) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect("\0" + path[1:] if path.startswith("@") else path)
        check_peer(server)
        socket.send_fds(server, [b"\0"], STREAMS)
        server.sendall(marshal.dumps((command, dict(os.environ), os.getpgrp())))
        if server.recv(1):
            os.dup2(server.fileno(), 0)
            os.execvp("cat", ["cat"])  # It holds almost no memory, and ends when the forked process does.
    os.execv(command[0], command)  # The server has declined, or is gone.


def check_peer(connection: socket.socket) -> None:
    """Raises unless the other end is this user's. An abstract socket has no permissions to see to that."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError


if __name__ == "__main__":
    main(*sys.argv[1:])
