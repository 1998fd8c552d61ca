"""What is left when the command is killed."""

import signal
import subprocess
import sys

COMMAND = """
import sys
from latentserve.cluster.serve.stopping import kill_at_exit

kill_at_exit(int(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


def test_a_tied_process_lasts_as_long_as_the_command_and_dies_when_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(["cat"], **pipes) as agent,
        subprocess.Popen([sys.executable, "-c", COMMAND, str(agent.pid)], **pipes) as command,
    ):
        assert command.stdout.readline() and agent.poll() is None
        command.kill()
        assert agent.wait(30) == -signal.SIGKILL
