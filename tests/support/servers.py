"""Real servers, each on its own loopback port and its own Ray."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil

COMMAND = str(Path(sys.executable).with_name("latentserve"))
ASK_ACTORS = """
import json, os, sys, ray
address, expression = sys.argv[1:]
ray.init(address, log_to_driver=False)
actors = [ray.get_actor(**named) for named in ray.util.list_named_actors(all_namespaces=True)]
print(json.dumps(ray.get([actor.__ray_call__.remote(lambda _: (os.getpid(), eval(expression, {"os": os, "sys": sys})))
                          for actor in actors])))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=60, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s."
        time.sleep(pause)
    return result


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, *arguments, command=COMMAND, env=None, key=None):
        self.port, self.key = free_port(), key
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = tempfile.TemporaryDirectory()
        self.log_path = Path(self.folder.name, "log")
        with self.log_path.open("w") as log:
            line = [command, "serve", *map(str, arguments), "--port", str(self.port)]
            line += ["--api-key", key] if key else []
            env = (env or os.environ) | {"XDG_DATA_HOME": self.folder.name}
            self.process = subprocess.Popen(line, stdout=log, stderr=log, cwd=self.folder.name, env=env)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self.strict = self.client.with_options(_extra_kwargs={"_strict_response_validation": True})

    def __enter__(self):
        try:
            wait_for(lambda: "Serving " in self.log or self.process.poll() is not None, 300)
            assert self.process.poll() is None, self.log
            self.model = self.client.models.list().data[0].id
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error):
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def processes(self):
        return [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]

    def stop(self, number=signal.SIGTERM):
        """Fails if anything is left behind."""
        if self.process.poll() is not None:
            return
        processes = self.processes
        self.process.send_signal(number)
        try:
            assert self.process.wait(90) == 0, self.log
            assert [process.name() for process in processes if alive(process)] == []
        finally:
            for process in filter(alive, processes):
                process.kill()

    def request(self, path, body=None, method=None, headers=None, timeout=120):
        """Returns the status and the JSON. A body that is not bytes is sent as JSON."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        try:
            reply = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers, method=method), None, timeout
            )
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.load(reply)

    def idle(self):
        groups = self.request("/v1/cluster")[1].get("groups", [{"running": 1}])
        return not any(group[name] for group in groups for name in ("running", "waiting", "cache_tokens_in_use"))

    def ready(self, count=1):
        """The groups, once that many are ready and the ingress knows it."""
        groups = self.request("/v1/cluster")[1].get("groups", [])
        return (
            [group["state"] for group in groups] == ["ready"] * count and self.request("/health")[0] == 200 and groups
        )

    def standby(self):
        """The process ID of the router's standby, once there is one."""
        return self.request("/v1/cluster")[1].get("router", {}).get("standby_pid")

    def named(self, title):
        """Its processes with that in their titles."""
        found = []
        for process in self.processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    @property
    def ray(self):
        """Its Ray's address, and an environment in which a command can reach that."""
        [raylet] = self.named("raylet/raylet")
        [address] = [word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address=")]
        return address, raylet.environ()

    def ask_actors(self, expression):
        """The value of a Python expression in each of its actors, by process ID. It may use `os` and `sys`."""
        address, environment = self.ray
        line = [sys.executable, "-P", "-c", ASK_ACTORS, address, expression]
        return dict(json.loads(subprocess.check_output(line, env=environment, timeout=120).splitlines()[-1]))

    def group(self, index=0):
        return self.request("/v1/cluster")[1]["groups"][index]

    def complete(self, prompt, **fields):
        """A text completion's first choice, as JSON, with its token IDs."""
        status, body = self.request("/v1/completions", {"prompt": prompt, "return_token_ids": True, **fields})
        assert status == 200, body
        return body["choices"][0]
