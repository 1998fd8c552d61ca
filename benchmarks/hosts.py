"""Two hosts on one machine. Each is a network namespace with one core, and they need iproute2."""

import importlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from paths import ROOT

from latentserve.kernels.folders import cache_folder

HEAD, WORKER = "10.99.0.10", "10.99.0.11"
RAY_ADDRESS = f"{HEAD}:6379"
ONE_RANK_ON_EACH = ["--address", RAY_ADDRESS, "--tensor-parallel", 1, "--rank-cpus", 0.6]
LINK = "tbf rate 1gbit burst 128kb latency 50ms"
NAMESPACES = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]  # Their processes end with them.
RAY = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=1", "--object-store-memory=200000000"]


class Worker:
    """The second host, as the head sees it."""

    def __init__(self, core: int) -> None:
        join = shlex.join(["taskset", "-c", str(core), *RAY, f"--address={RAY_ADDRESS}"])
        boot = f"mount -t tmpfs none /dev/shm; echo; read _; {plug_in('eth1', WORKER)}; ip route add default via {HEAD}"
        script = f"{boot}; read _; {join} >/dev/null; echo; read _; ip link set eth1 down"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.shell = subprocess.Popen(["unshare", *NAMESPACES, "sh", "-ec", script], **pipes)
        self.shell.stdout.readline()
        self.network = os.open(f"/proc/{self.shell.pid}/ns/net", os.O_RDONLY)  # Or the head's eth0 would end with it.
        shell(f"ip link set eth1 netns {self.shell.pid}")
        self.shell.stdin.write(b"\n")

    def join(self) -> None:
        self.shell.stdin.write(b"\n")
        self.shell.stdout.readline()

    def lose(self) -> None:
        """Its link goes down before its processes die, so that the head hears nothing, as after a power cut."""
        self.shell.stdin.write(b"\n")
        self.shell.wait()


def on_two_hosts(trial: Callable[[Worker], dict[str, float]]) -> dict[str, float]:
    """Runs a module's function on the head, once Ray has started there."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home, Ray's dashboard asks the cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        env = os.environ | {"HOME": home, "RAY_TMPDIR": home, "XDG_CACHE_HOME": str(cache_folder().parent)}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        as_a_node = ["sh", "-c", f'. {shlex.quote(str(ROOT / "deploy" / "node.sh"))} && exec "$0" "$@"']
        command = ["unshare", "--map-root-user", *NAMESPACES, *as_a_node, sys.executable, __file__]
        subprocess.run([*command, trial.__module__, trial.__name__], env=env, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(home, "found.json").read_text())


def become_the_head() -> Worker:
    own_core, other_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own_core])
    shell("mount -t tmpfs none /dev/shm && ip link add eth0 type veth peer name eth1")
    shell(f"{plug_in('eth0', HEAD)} && ip route add default via {WORKER}")
    worker = Worker(other_core)
    subprocess.run([*RAY, "--head", f"--node-ip-address={HEAD}"], check=True)
    return worker


def plug_in(device: str, address: str) -> str:
    steps = ["ip link set lo up", f"ip address add {address}/24 dev {device}", f"ip link set {device} up"]
    return " && ".join([*steps, f"tc qdisc add dev {device} root {LINK}"])


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


if __name__ == "__main__":
    module, name = sys.argv[1:]
    trial = getattr(importlib.import_module(module), name)
    Path("~/found.json").expanduser().write_text(json.dumps(trial(become_the_head())))
