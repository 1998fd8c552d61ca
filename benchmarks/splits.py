"""Pipeline stages between two hosts, and data-parallel attention."""

import json
import os
import random
import secrets
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models import lite4
from paths import ROOT
from servers import Server, wait_for
from speed import REPEATS, named, over_http

from latentserve.kernels.folders import cache_folder

HEAD, WORKER = "10.99.0.10", "10.99.0.11"
LINK = "tbf rate 1gbit burst 128kb latency 50ms"
NAMESPACES = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]  # Their processes end with them.
RAY = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=1", "--object-store-memory=200000000"]
WORKLOADS = ["single", "batch", "prefill"]
STREAMS, CONTEXT, TOKENS_OUT = 16, 2048, 48


def across_hosts() -> dict[str, float]:
    """Each host is a network namespace with one core. It needs iproute2."""
    lite4()
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home, Ray's dashboard asks the cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        env = os.environ | {"HOME": home, "RAY_TMPDIR": home, "XDG_CACHE_HOME": str(cache_folder().parent)}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        as_a_node = ["sh", "-c", f'. {shlex.quote(str(ROOT / "deploy" / "node.sh"))} && exec "$0" "$@"']
        command = ["unshare", "--map-root-user", *NAMESPACES, *as_a_node, sys.executable, __file__]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        found = json.loads(Path(home, "found.json").read_text())
    rows: dict[str, float] = {}
    for split, speeds in found.items():
        rows |= named(split, speeds)
    for split in ("two stages", "tensor-parallel"):
        rows |= named(f"{split} / one host", {name: found[split][name] / found["one host"][name] for name in WORKLOADS})
    return rows


def on_the_head() -> dict[str, dict[str, float]]:
    own_core, other_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own_core])
    shell("mount -t tmpfs none /dev/shm && ip link add eth0 type veth peer name eth1")
    shell(f"{plug_in('eth0', HEAD)} && ip route add default via {WORKER}")
    join = shlex.join(["taskset", "-c", str(other_core), *RAY, f"--address={HEAD}:6379", "--block"])
    boot = f"mount -t tmpfs none /dev/shm; echo; read _; {plug_in('eth1', WORKER)}; ip route add default via {HEAD}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    worker = subprocess.Popen(["unshare", *NAMESPACES, "sh", "-ec", f"{boot}; read _; {join} >/dev/null"], **pipes)
    worker.stdout.readline()
    shell(f"ip link set eth1 netns {worker.pid}")
    worker.stdin.write(b"\n")
    subprocess.run([*RAY, "--head", f"--node-ip-address={HEAD}"], check=True)
    found = {"one host": speeds_of("--tensor-parallel", 1)}
    worker.stdin.write(b"\n")
    found["two stages"] = speeds_of("--nodes", 2, "--pipeline-parallel", 2)
    found["tensor-parallel"] = speeds_of("--nodes", 2)
    return found


def speeds_of(*flags: object) -> dict[str, float]:
    with Server(lite4(), "--address", f"{HEAD}:6379", *flags) as server:
        nodes = {rank["node"] for rank in server.group()["ranks"]}
        assert len(nodes) == len(server.group()["ranks"]), nodes
        return over_http(server.url, WORKLOADS) | {"ms for an all-reduce of 1 MiB": server.group()["all_reduce_ms"]}


def plug_in(device: str, address: str) -> str:
    steps = ["ip link set lo up", f"ip address add {address}/24 dev {device}", f"ip link set {device} up"]
    return " && ".join([*steps, f"tc qdisc add dev {device} root {LINK}"])


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


def data_parallel() -> dict[str, float]:
    """Each server sizes its cache from the same free memory. The prompts are cached before anything is timed."""
    prompts = [random.choices(range(300, 30000), k=CONTEXT) for _ in range(STREAMS)]
    found = {}
    for name, flags in {"tensor-parallel": [], "data-parallel": ["--data-parallel-attention"]}.items():
        with Server(lite4(), "--tensor-parallel", 2, "--max-num-seqs", 4096, *flags) as server:
            rates = {"prefill": STREAMS * CONTEXT / seconds_for(server, prompts, 1)}
            rates["decode"] = statistics.median(decode_rate(server, prompts) for _ in range(2 * REPEATS))
            found[name] = rates | {"tokens that fit": server.group()["cache_tokens_total"]}
    ratios = {name: value / found["tensor-parallel"][name] for name, value in found["data-parallel"].items()}
    rows = named("data-parallel / tensor-parallel", ratios)
    for name, figures in found.items():
        rows |= named(name, figures)
    return rows


def decode_rate(server: Server, prompts: list[list[int]]) -> float:
    """Less the time to the first tokens, for which each stream computes its last page again."""
    seconds = seconds_for(server, prompts, 1 + TOKENS_OUT) - seconds_for(server, prompts, 1)
    return len(prompts) * TOKENS_OUT / seconds


def seconds_for(server: Server, prompts: list[list[int]], tokens: int) -> float:
    wait_for(server.idle)
    client = server.client.with_options(timeout=900)

    def complete(prompt: list[int]) -> None:
        client.completions.create(model=server.model, prompt=prompt, max_tokens=tokens, extra_body={"ignore_eos": True})

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        list(threads.map(complete, prompts))
    return time.perf_counter() - start


if __name__ == "__main__":
    Path("~/found.json").expanduser().write_text(json.dumps(on_the_head()))
