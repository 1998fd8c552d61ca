"""One server on a locked-down machine, from its start to a stop by signals to every process. The last test stops it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from scripted_model import write_checkpoint
from servers import COMMAND, Server, alive, free_port, wait_for

pytestmark = pytest.mark.slow

USER = 50000 + os.getpid() % 10000  # It has no passwd entry and no capabilities, and owns what the test's user owns.
# In namespaces of its own: a tiny /dev/shm, a noexec TMPDIR, few open files, and the read-only home as its folder.
WRAPPER = f"""#!/bin/sh
exec unshare --map-root-user --mount sh -ec '
    mount -t tmpfs -o size=64k tmpfs /dev/shm
    mount -t tmpfs -o noexec tmpfs "$TMPDIR"
    ulimit -n 512
    cd "$HOME"
    exec unshare --map-user={USER} --map-group={USER} "$0" "$@"' {COMMAND} "$@"
"""
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = 30000
PROTOCOLS = {  # A request that does not end by itself, and what its last event must hold.
    "/v1/chat/completions": ({"messages": HELLO, "max_tokens": ENDLESS}, '"error"'),
    "/v1/messages": ({"messages": HELLO, "max_tokens": ENDLESS}, "event: error"),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": ENDLESS, "store": False}, "event: response.failed"),
}


@pytest.fixture(scope="module")
def dead_proxy():
    url = f"http://127.0.0.1:{free_port()}"
    return dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"], url)


@pytest.fixture(scope="module")
def server(tmp_path_factory, dead_proxy):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("User namespaces are not allowed here.")
    folder = tmp_path_factory.mktemp("locked")
    write_checkpoint(folder / "model")
    (folder / "home").mkdir(0o555)
    temporary = Path(str(folder / "t").ljust(100, "t"))
    temporary.mkdir()
    (folder / "wrapper").write_text(WRAPPER)
    (folder / "wrapper").chmod(0o755)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), "TMPDIR": str(temporary), **dead_proxy}
    flags = ["--quantization", "int8", "--cache-tokens", 65536, "--drain-timeout", 300, "--lease", 4]
    try:
        with Server(folder / "model", *flags, command=str(folder / "wrapper"), env=env, key="key") as server:
            yield server
    finally:
        shutil.rmtree(f"/tmp/ray-{USER}", ignore_errors=True)
    assert list((folder / "home").iterdir()) == []


def test_the_start_says_what_it_does_and_its_ranks_outlast_a_lease_shorter_than_serves_start(server):
    group = server.group()
    assert (group["kernels"], group["restarts"]) == ("cpu", 0)
    assert re.search("Starting the ranks.*Compiling kernels.*Loading the weights.*Serving ", server.log, re.DOTALL)
    assert "set XDG_CACHE_HOME" in server.log and "Traceback" not in server.log and "is leaving" not in server.log


def test_the_summary_names_the_quantization_and_each_urls_token(server):
    assert "quantization: int8" in server.log
    token = Path(re.search(r"Ray's token is in (\S+)", server.log)[1]).read_text()
    dashboard = re.search(r"dashboard: (\S+) \(needs Ray's token\)", server.log)[1] + "/api/jobs/"
    metrics = re.search(r"scrape (\S+) \(needs an API key\)", server.log)[1]
    for url, right, wrong in [(dashboard, token, server.key), (metrics, server.key, token)]:
        urllib.request.urlopen(urllib.request.Request(url, None, {"Authorization": f"Bearer {right}"})).close()
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]") as refusal:
            urllib.request.urlopen(urllib.request.Request(url, None, {"Authorization": f"Bearer {wrong}"}))
        refusal.value.close()


def test_a_command_reaches_it_past_a_dead_proxy(server, dead_proxy):
    command = [COMMAND, "status", server.url, "--api-key", server.key]
    assert "ready" in subprocess.check_output(command, env=dead_proxy, text=True)


def test_a_killed_proxy_is_replaced(server):
    def is_back():
        with contextlib.suppress(OSError, ValueError):
            return server.request("/health")[0] == 200

    [proxy] = server.named("ProxyActor")
    proxy.kill()
    wait_for(lambda: not alive(proxy))
    wait_for(is_back)


def open_stream(server, path, body):
    data = json.dumps(body | {"model": server.model, "stream": True}).encode()
    headers = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
    stream = urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers), None, 120)
    stream.readline()
    return stream


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_signals_to_every_process_cut_no_stream_and_ctrl_c_then_ends_the_rest_with_an_error(server):
    finite = {"prompt": [9, 8, 7], "max_tokens": 300, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    processes = server.processes
    rank = psutil.Process(server.group()["ranks"][0]["pid"])
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        opened = [open_stream(server, path, body | {"temperature": 0}) for path, (body, _) in PROTOCOLS.items()]
        endless = [pool.submit(stack.enter_context(stream).read) for stream in opened]
        short = stack.enter_context(open_stream(server, "/v1/completions", finite))
        rank.suspend()  # So that the short stream is still under way.
        for number in (signal.SIGTERM, signal.SIGHUP):  # As systemd does with SendSIGHUP.
            signal_all(processes, number)
        wait_for(lambda: server.request("/health")[0] == 503)
        rank.resume()
        assert re.search(rb'"finish_reason": ?"length".*data: \[DONE\]\n\n$', short.read(), re.DOTALL)
        assert not any(each.done() for each in endless) and alive(rank)

        time.sleep(1)  # Sooner, a Ctrl-C counts as an echo of the first signal.
        signal_all(processes, signal.SIGINT)
        for body, (_, mark) in zip(endless, PROTOCOLS.values(), strict=True):
            events = [event for event in body.result().decode().split("\n\n") if event and "[DONE]" not in event]
            assert mark in events[-1] and "shutting down" in events[-1]
    assert server.process.wait(60) == 0 and not any(map(alive, processes))
    assert "Traceback" not in server.log.partition("Draining: ")[2]
