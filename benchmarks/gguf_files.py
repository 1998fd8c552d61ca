"""The same GGUF files in latentserve and in its peers, over HTTP.

GGUF lists the files. GGUF_PEERS has a command on each line, as NAME=COMMAND, with {model} and {port} in it. A peer
that divides its cache evenly between its slots can take their count from {slots}.
"""

import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

from servers import Server
from speed import WORKLOADS, named, over_http, peer_server

CACHE_TOKENS = 16384  # As the peers' is.


def against_peers() -> dict[str, float]:
    rows: dict[str, float] = {}
    for file in shlex.split(os.environ.get("GGUF", "")):
        rows |= named(Path(file).stem, one_file(Path(file)))
    return rows


def one_file(file: Path) -> dict[str, float]:
    with Server(file, "--cache-tokens", CACHE_TOKENS) as server:
        memory = memory_of(server.group()["ranks"][0]["pid"], file)
        ours = over_http(server.url, list(WORKLOADS))
    rows = ours | memory
    for line in os.environ.get("GGUF_PEERS", "").strip().splitlines():
        peer, _, command = line.strip().partition("=")
        theirs = in_peer(command.replace("{model}", shlex.quote(str(file))))
        rows |= named(peer, theirs)
        rows |= named(f"ratio to {peer}", {name: ours[name] / theirs[name] for name in WORKLOADS})
    return rows


def in_peer(command: str) -> dict[str, float]:
    starts = defaultdict(list)
    for name, workload in WORKLOADS.items():
        starts[command.replace("{slots}", str(workload.requests))].append(name)
    speeds: dict[str, float] = {}
    for start, names in starts.items():
        with peer_server(start) as url:
            speeds |= over_http(url, names)
    return speeds


def memory_of(pid: int, file: Path) -> dict[str, float]:
    """Of a rank that has just loaded, and so has touched none of its cache."""
    status = Path(f"/proc/{pid}/status").read_text()
    fields = {"held": "VmRSS", "held, but for libraries' shared code": "RssAnon", "at the peak of loading": "VmHWM"}
    sizes = {name: int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 for name, field in fields.items()}
    return named("memory / file", {name: size / file.stat().st_size for name, size in sizes.items()})
