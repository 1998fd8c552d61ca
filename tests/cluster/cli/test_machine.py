"""A locked-down machine, and one behind a proxy. tests/end_to_end/locked_server starts a server on such a machine."""

import http.server
import json
import os
import resource
import subprocess
import threading
import urllib.request
from pathlib import Path

import pytest
from servers import COMMAND, free_port

from latentserve.cluster.cli import machine
from latentserve.cluster.client import Client, ClientError
from latentserve.cluster.loopback import exempt_loopback_from_proxies
from latentserve.cluster.serve import embedded
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.startup import StartupError


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Its home is a file, under which not even root can write."""
    (tmp_path / "home").touch()
    variables = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(machine, "private_folder", lambda: tmp_path / "spare")
    return variables


def test_a_store_that_cannot_be_kept_is_refused_with_its_flag(environment):
    with pytest.raises(StartupError, match="--data-dir"):
        machine.prepare_machine(Settings())


def test_a_cache_that_cannot_be_written_moves_and_so_do_the_gpus_compilers(environment, tmp_path):
    [note] = machine.prepare_machine(Settings(data_dir=str(tmp_path / "data")))
    assert "XDG_CACHE_HOME" in note and "HF_HOME" not in environment
    for name in ("XDG_CACHE_HOME", "TRITON_HOME", "FLASHINFER_WORKSPACE_BASE"):
        assert Path(environment[name]).is_relative_to(tmp_path / "spare")


def test_the_hubs_models_stay_in_use_when_a_noexec_cache_moves(environment, tmp_path, monkeypatch):
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")
    assert machine.settle_cache() == []
    monkeypatch.setattr(machine, "can_execute", lambda folder: "spare" in folder.parts)
    assert "noexec" in machine.settle_cache()[0]
    assert environment["HF_HOME"] == str(tmp_path / "cache" / "huggingface")


def test_rays_token_stays_the_same_with_no_home(environment, tmp_path):
    assert embedded.token_path(tmp_path).read_text() == embedded.token_path(tmp_path).read_text() != ""


def test_too_few_open_files_end_in_one_line():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    result = subprocess.run([COMMAND, "serve"], capture_output=True, text=True, preexec_fn=limit)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "ulimit -n" in line


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.path).encode())


@pytest.fixture
def port():
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_loopback_is_reached_past_a_dead_proxy(environment, port, host):
    environment |= {"HTTP_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "example.com"}
    assert Client(f"{host}:{port}").json("/cluster") == "/v1/cluster"
    exempt_loopback_from_proxies()
    assert urllib.request.proxy_bypass(f"{host}:{port}") and urllib.request.proxy_bypass("example.com")


def test_another_host_is_reached_through_the_proxy_which_is_blamed_when_it_is_dead(environment, port):
    environment["HTTP_PROXY"] = f"http://127.0.0.1:{port}"
    assert Client("server.invalid").json("/cluster") == "http://server.invalid/v1/cluster"
    environment["HTTP_PROXY"] = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(ClientError, match="through the proxy in HTTP_PROXY"):
        Client("server.invalid").json("/cluster")


def test_a_port_with_no_server_suggests_starting_one():
    with pytest.raises(ClientError, match="Is `latentserve serve` running there"):
        Client(f"127.0.0.1:{free_port()}").json("/cluster")
