"""Keeps a new rank from loading while the process of the rank that it replaces still holds its memory.

Ray hands out a removed group's GPUs at once, but gives a process that does not answer some seconds before it kills it.
"""

import errno
import hashlib
import logging
import socket
import time

POLL_SECONDS = 0.05
log = logging.getLogger(__name__)


def take_over(place: str) -> socket.socket:
    """Wait until no other process holds `place`, and hold it for as long as the result lives.

    The lock is a name in Linux's abstract namespace, which leaves no file and is freed however its process ends.
    Nothing listens on it.
    """
    lock = socket.socket(socket.AF_UNIX)
    name = f"\0latentserve-{hashlib.sha256(place.encode()).hexdigest()}"
    if not binds(lock, name):
        log.info("Waiting for the process of the previous rank to end.")
        while not binds(lock, name):
            time.sleep(POLL_SECONDS)
    return lock


def binds(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
