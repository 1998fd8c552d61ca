"""The spare process alone, without Ray."""

import json
import os
import socket
import subprocess
import sys

import pytest

from latentserve.cluster.serve import fork_client

# The spare, on a machine where asking CUDA anything is fatal.
SPARE = """
import os, torch
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: os._exit(1)
from latentserve.cluster.serve import spare
spare.main()
"""
SCRIPT = """
import json, os, sys
has_imports = "latentserve.workers.rank" in sys.modules
print(json.dumps([os.getppid(), os.nice(0), os.environ["CUDA_VISIBLE_DEVICES"], has_imports]))
"""


def test_a_fork_of_the_spare_has_the_imports_its_own_gpus_and_the_usual_priority(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def run(python):
        return json.loads(subprocess.check_output(f"CUDA_VISIBLE_DEVICES=3 exec {python} {script}", shell=True))

    with subprocess.Popen([sys.executable, "-P", "-c", SPARE], stdout=subprocess.PIPE, text=True) as spare:
        try:
            python = spare.stdout.readline().strip()
            assert run(python) == [spare.pid, os.nice(0), "3", True]
        finally:
            spare.kill()
    assert run(python) == [os.getpid(), os.nice(0), "3", False]


def test_another_users_end_of_a_socket_is_refused(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        fork_client.check_peer(one)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            fork_client.check_peer(one)
