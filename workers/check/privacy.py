"""Keeps secrets, and the names of the user, the host and their folders, out of a report that will be published."""

import contextlib
import os
import pwd
import re
import socket
from collections.abc import Mapping
from typing import Any

SECRET = re.compile(r"^LATENTSERVE_|TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH|PROXY|_URL|_DSN", re.IGNORECASE)
FOLDERS = re.compile(r"(?:(?<![\w.)\]])|(?<=-[IL]))/(?:[^\s/\"']+/)+")
OUR_FOLDERS = re.compile(r".*/(?:(?:site|dist)-packages/|(?=(?:kernels|workers)/))")


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """A process cannot print a secret that it was never given."""
    return {name: value for name, value in environment.items() if not SECRET.search(name)}


def anonymous(value: Any) -> Any:
    """A path keeps only its file's name, or its place within a Python package."""
    if isinstance(value, dict):
        return {key: each if key in ("state", "cases") else anonymous(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        value = re.sub(rf"{re.escape(home)}\b", "/.../~", value)  # It may have spaces, which end any other path.
    value = FOLDERS.sub(within_package, value)
    for name in sorted(own_names(), key=len, reverse=True):
        value = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "...", value)
    return value


def within_package(folders: re.Match[str]) -> str:
    outside = OUR_FOLDERS.match(folders[0])
    return ".../" + (folders[0][outside.end() :] if outside else "")


def own_names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], *(os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER"))}
    with contextlib.suppress(KeyError):  # A container's user may have no name.
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}
