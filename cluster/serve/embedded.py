"""A Ray of the server's own: on loopback, contacting nothing, and gone when the server is."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.stopping import ignore_signals
from latentserve.workers.protocol.startup import StartupError

OBJECT_STORE_BYTES = 512 << 20  # Ray would take a third of the memory, and only messages pass through it.
DASHBOARD_PORT = 8265
METRICS_PORT = 8080
MAX_FOLDER_BYTES = 107 - len("/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")  # For AF_UNIX.


@contextlib.contextmanager
def embedded_ray(metrics_port: int | None, variables: dict[str, str]) -> Iterator[None]:
    """Its processes last until `stopping.leave`. Its actors get `variables`."""
    import ray

    home = Path.home()
    with tempfile.TemporaryDirectory(prefix="latentserve-") as private, contextlib.ExitStack() as held:
        # Without this file in its home, Ray's dashboard asks the cloud metadata addresses where it is.
        Path(private, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(ensure_token(home / ".ray" / "auth_token")))
        os.environ["RAY_TMPDIR"] = str(private_folder())
        os.environ["HOME"] = private
        try:
            ray.init(
                address="local",
                namespace="latentserve",
                dashboard_host="127.0.0.1",
                dashboard_port=free_port(DASHBOARD_PORT, held),
                object_store_memory=OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": str(home), **variables}},
                logging_level=logging.WARNING,
                **ray_private.metrics_on(metrics_port or free_port(METRICS_PORT, held)),
            )
            os.environ["HOME"] = str(home)
            yield
        except SystemExit as error:  # While it starts, Ray answers SIGTERM with a handler of its own.
            raise KeyboardInterrupt(signal.SIGTERM) from error
        finally:
            ignore_signals()
            os.environ["HOME"] = str(home)


def private_folder() -> Path:
    """For Ray's logs and sockets. Each of its workers opens Ray's own folders to every user, but not their parent."""
    name = f"ray-{os.getuid()}"
    folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), name).absolute()
    if len(bytes(folder)) > MAX_FOLDER_BYTES:
        folder = Path("/tmp", name)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise StartupError(f"{folder} is not a folder of this user's; remove it, or set RAY_TMPDIR to another place.")
    folder.chmod(0o700)
    return folder


def ensure_token(path: Path) -> Path:
    """Ray's token stays in the user's home, where `ray get-auth-token` finds it for the dashboard."""
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.link(draft.name, path)
    return path


def free_port(preferred: int, held: contextlib.ExitStack) -> int:
    """Ray binds it seconds later. Meanwhile an abstract socket of that name keeps our other servers off it."""
    with socket.socket() as probe:
        try:
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0latentserve-port-{preferred}")
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
