"""What cannot start says why, in one line."""

import contextlib
import itertools
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from servers import COMMAND, Server, alive, free_port, wait_for

from latentserve.cluster.serve import embedded
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.startup import Options, StartupError


def configure(**changes):
    return lambda folder: tiny.configure(folder, **changes)


def retensor(change):
    return lambda folder: save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
DAMAGE = {
    "cut short": cut_short,
    "no .safetensors files": lambda folder: (folder / "model.safetensors").unlink(),
    "Cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "'gpt2' is not supported": configure(model_type="gpt2"),
    "'hqq' is not supported": configure(quantization_config={"quant_method": "hqq"}),
    "Qwen3-Next .* is not supported": configure(model_type="qwen3_next"),
    "blocks of 128 by 128": configure(quantization_config={"quant_method": "fp8"}),
    "rotary scaling 'longrope'": configure(
        rope_parameters=tiny.LONGROPE | {"long_factor": [2.0] * 4, "original_max_position_embeddings": 64}
    ),
    "sets is_causal to False": configure(is_causal=False),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text(POINTER),
    "is not a GGUF file": lambda folder: (folder / "model.safetensors").rename(folder / "model.gguf"),
    "stored as F8_E4M3": retensor(lambda all: {k: v.to(torch.float8_e4m3fn) for k, v in all.items()}),
    r"has the shape .*config.json implies": configure(kv_lora_rank=48),
    "config.json is not valid": configure(num_experts_per_tok=99),
    "lacks the tensor model.norm.weight": retensor(
        lambda all: {k: v for k, v in all.items() if k != "model.norm.weight"}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_its_cause(checkpoint, tmp_path, message):
    DAMAGE[message](folder := shutil.copytree(checkpoint("v3"), tmp_path / "model"))
    with pytest.raises(StartupError, match=message):
        prepare(Options(str(folder)), weights=True)


def last_words(*arguments, port=None):
    command = [COMMAND, "serve", *map(str, arguments), "--port", str(port or free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 1
    return only_complaint(result.stdout + result.stderr)


def only_complaint(output):
    [line] = [line for line in output.strip().splitlines() if not re.search(r", after \d+ s$", line)]
    assert output.strip().endswith(line)
    return line


def test_a_missing_folder():
    assert "There is no folder /no/[red]such\\x1b" in last_words("/no/[red]such\x1b")


def test_a_logger_that_the_shell_started_outlives_the_command_and_gets_its_last_line():
    script = f'exec "$0" serve /no/such --port {free_port()} 2> >(cat; echo outlived)'
    output = subprocess.run(["bash", "-c", script, COMMAND], capture_output=True, text=True, timeout=60).stdout
    assert "There is no folder" in output and output.endswith("outlived\n")


def test_two_servers_that_start_at_once_choose_different_ports_for_ray():
    with contextlib.ExitStack() as held:
        preferred = free_port()
        assert embedded.free_port(preferred, held) == preferred != embedded.free_port(preferred, held)


@pytest.mark.parametrize("usual", ["METRICS_PORT", "DASHBOARD_PORT"])
def test_ray_leaves_its_usual_port_to_a_server_that_asks_for_it(monkeypatch, usual):
    """llama.cpp's users write --port 8080."""
    for name in ("METRICS_PORT", "DASHBOARD_PORT"):
        monkeypatch.setattr(embedded, name, free_port())
    port = getattr(embedded, usual)
    with contextlib.ExitStack() as held:
        door, metrics_port = embedded.ports_beside(port, None, held)
        with door.listener:
            assert len({port, door.port, metrics_port}) == 3


def test_one_port_for_the_server_and_for_rays_metrics():
    port = free_port()
    assert "must differ from --port" in last_words("--metrics-port", port, port=port)


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in last_words(port=taken.getsockname()[1])


@pytest.mark.slow
@pytest.mark.starts_ray
def test_more_ranks_than_fit(checkpoint):
    assert "lower --tensor-parallel" in last_words(checkpoint("v3"), "--tensor-parallel", 9999)


@pytest.mark.slow
@pytest.mark.starts_ray
def test_no_sigterm_cuts_short_the_clean_up_after_a_failed_start(checkpoint, tmp_path):
    def cleaning_up():
        if not next(polls) % 50:  # This reads all of /proc, and at every poll it would take a core from the start.
            seen.update(psutil.Process(server.process.pid).children(recursive=True))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16) >> (signal.SIGTERM - 1) & 1

    cut_short(folder := shutil.copytree(checkpoint("v3"), tmp_path / "model"))
    seen, polls, server = set(), itertools.count(), Server(folder)
    wait_for(cleaning_up, 180, pause=0.005)
    while server.process.poll() is None:
        server.process.terminate()
        time.sleep(0.02)
    line = only_complaint(server.log)
    assert server.process.returncode == 1 and "cut short" in line
    assert len(seen) > 5 and not any(map(alive, seen))


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_sigterm_while_ray_starts_leaves_nothing(checkpoint):
    server = Server(checkpoint("v3"))
    wait_for(lambda: server.named("gcs_server"), pause=0.02)
    server.stop()
    assert server.process.returncode == 0 and "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.starts_ray
def test_no_process_of_ray_lingers_after_the_command_is_killed(checkpoint):
    server = Server(checkpoint("v3"))
    try:
        wait_for(lambda: server.named("RankActor"), 180)
        processes = server.processes
    finally:
        server.process.kill()
        server.process.wait()
    wait_for(lambda: not any(map(alive, processes)), 30)  # Left to themselves, Ray's agents stay for a minute.


@pytest.mark.slow
@pytest.mark.starts_ray
def test_a_failure_inside_a_rank(checkpoint):
    assert "lower --cache-tokens" in last_words(checkpoint("v3"), "--cache-tokens", 10**12)


def test_listening_beyond_loopback_without_a_key():
    assert "set --api-key, or --insecure-no-api-key" in last_words("--host", "0.0.0.0")
