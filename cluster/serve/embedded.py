"""A Ray of the server's own: on loopback, contacting nothing, and gone when the server is."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.dashboard_door import DashboardDoor
from latentserve.cluster.serve.fork_server import fork_server
from latentserve.cluster.serve.ray_private import object_store_in, waiting_for_node
from latentserve.cluster.serve.stopping import ignore_signals, is_alive, kill_at_exit, shield_children
from latentserve.workers.protocol.startup import StartupError

OBJECT_STORE_BYTES = 512 << 20  # Ray would take a third of the memory, and only messages pass through it.
DASHBOARD_PORT = 8265
METRICS_PORT = 8080
LONGEST_SOCKET = "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/dash_TaskEventsHead"
SPARE_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
MAX_FOLDER_BYTES = 107 - len(LONGEST_SOCKET)  # AF_UNIX limits a socket's path to 107 bytes.


class EmbeddedRay:
    """Once started, it runs until `stopping.leave`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        """Create this before any thread starts. Ray's processes share what has been imported by then."""
        self.stack = stack
        self.folder = private_folder()
        self.home = stack.enter_context(tempfile.TemporaryDirectory(prefix="home-", dir=self.folder))
        furnish_home(self.home)
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        if not os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_path(self.folder))
        os.environ["RAY_TMPDIR"] = str(self.folder)
        shield_children()
        self.launcher = stack.enter_context(fork_server(self.folder))
        stack.callback(ignore_signals)

    def start(self, port: int, metrics_port: int | None, variables: dict[str, str], patience: float) -> None:
        """Starts Ray within `patience` seconds, and leaves `port` for the server. Its actors get `variables`."""
        import ray

        def start_dashboard() -> None:
            furnish_home(self.home)  # The first visit may come weeks later, when a cleaner of /tmp has been at work.
            release_dashboard()

        own_folders = {"HOME": str(Path.home()), "TMPDIR": tempfile.gettempdir()}
        deadline = time.monotonic() + patience
        door, metrics_port = ports_beside(port, metrics_port, self.stack)
        os.environ.update(HOME=self.home, TMPDIR=self.home)  # The dashboard has a socket in TMPDIR, which may be long.
        try:
            with (
                failing_in_one_line(self.folder),
                waiting_for_node(lambda: time.monotonic() < deadline and has_raylet()),
                ray_private.launching_with(self.launcher, door.port) as release_dashboard,
            ):
                ray.init(
                    address="local",
                    namespace="latentserve",
                    dashboard_host="127.0.0.1",
                    dashboard_port=0,
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": own_folders | variables},
                    logging_level=logging.WARNING,
                    **ray_private.metrics_on(metrics_port),
                    **({} if has_shared_memory() else object_store_in(str(self.folder))),
                )
            tie_agents_to_command()
            door.open(start_dashboard, ray_private.listed_dashboard_port)
        except SystemExit as error:  # While it starts, Ray answers SIGTERM with a handler of its own.
            raise KeyboardInterrupt(signal.SIGTERM) from error
        finally:
            os.environ.update(own_folders)


def furnish_home(home: str) -> None:
    """Without this file in its home, Ray's dashboard asks the cloud metadata addresses where it is."""
    if not (config := Path(home, "ray_bootstrap_config.yaml")).exists():
        config.parent.mkdir(0o700, exist_ok=True)
        config.write_text("provider: {type: local}\n")


@contextlib.contextmanager
def failing_in_one_line(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray has no one type for a process of its own that did not start.
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"Ray did not start ({reason}); see its logs in {folder}/ray/session_latest.") from error


def has_raylet() -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(child.name() == "raylet" and is_alive(child) for child in psutil.Process().children())
    return True  # Another child has just ended.


def tie_agents_to_command() -> None:
    """Ray's other processes die with the command. Its agents would spend a minute reporting the raylet's death."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "raylet":
                for agent in child.children():
                    kill_at_exit(agent.pid)


def has_shared_memory() -> bool:
    """Whether /dev/shm fits the object store. Docker's is 64 MB, but a file does as well, as only messages pass."""
    return os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free >= OBJECT_STORE_BYTES


def private_folder() -> Path:
    """Returns a private parent for Ray's logs and sockets, since Ray's workers open its own folders to every user."""
    for parent in (os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), *SPARE_FOLDERS):
        folder = Path(parent, f"ray-{os.getuid()}").absolute()
        if len(bytes(folder)) <= MAX_FOLDER_BYTES and claim_folder(folder):
            return folder
    longest = MAX_FOLDER_BYTES - len(f"/ray-{os.getuid()}")
    raise StartupError(f"Ray's sockets need a writable folder with a path of up to {longest} bytes; set RAY_TMPDIR.")


def claim_folder(folder: Path) -> bool:
    """Creates the folder or makes it private. Returns False if it cannot be written."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            raise StartupError(f"{folder} is not a folder of this user's; remove it, or set RAY_TMPDIR elsewhere.")
        folder.chmod(0o700)
    except OSError:
        return False
    return True


def usual_token_path() -> Path:
    """Where `ray get-auth-token` looks."""
    return Path.home() / ".ray" / "auth_token"


def token_path(spare_folder: Path) -> Path:
    try:
        return ensure_token(usual_token_path())
    except OSError:
        return ensure_token(spare_folder / "auth_token")


def ensure_token(path: Path) -> Path:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(secrets.token_hex(32))
            draft.flush()
            os.link(draft.name, path)
    path.read_bytes()  # This raises if the token is another user's.
    return path


def ports_beside(port: int, metrics_port: int | None, held: contextlib.ExitStack) -> tuple[DashboardDoor, int]:
    """Ray's dashboard and metrics give up their usual ports to the user's, which nothing has bound yet."""
    door = DashboardDoor(0 if DASHBOARD_PORT in (port, metrics_port) else DASHBOARD_PORT)
    return door, metrics_port or free_port(0 if port == METRICS_PORT else METRICS_PORT, held)


def free_port(preferred: int, held: contextlib.ExitStack) -> int:
    """Picks a port for Ray to bind seconds later. Meanwhile an abstract socket keeps our other servers off it."""
    with socket.socket() as probe:
        try:
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0latentserve-port-{preferred}")
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
