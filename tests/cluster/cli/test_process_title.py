import socket
import subprocess
import sys

import psutil
import pytest
from servers import COMMAND, wait_for

SHOW = """
import psutil, sys
from latentserve.cluster.cli.process_title import take_arguments
given = sys.argv[1:]
assert take_arguments() == given
print(*psutil.Process().cmdline(), *sys.argv)
"""


def test_a_command_sends_its_key_without_showing_it_to_ps():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.settimeout(60)
        with subprocess.Popen([COMMAND, "status", url, "--api-key", "hunter2"], stderr=subprocess.DEVNULL) as command:
            connection, _ = listener.accept()
            with connection:
                wait_for(lambda: b"Bearer hunter2" in connection.recv(4096, socket.MSG_PEEK), 10)
                title = " ".join(psutil.Process(command.pid).cmdline())
    assert f"status {url}" in title and "hunter2" not in title


@pytest.mark.parametrize(
    "secret",
    [
        "--api-key first hunter2",
        "--API_KEY=hunter2",
        "--hf-token hunter2",
        "--database-url postgresql://user:hunter2@db/x",
        "--otlp-endpoint https://user:hunter2@collector",
    ],
)
def test_only_the_arguments_before_a_secret_are_shown(secret):
    public = "serve org/model --api-key-file keys.yaml --max-total-tokens 9"
    shown = subprocess.check_output([sys.executable, "-c", SHOW, *public.split(), *secret.split()], text=True)
    assert public in shown and "hunter2" not in shown
