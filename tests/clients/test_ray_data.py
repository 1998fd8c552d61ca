"""examples/ray_data.py, on a Ray of its own."""

import os
import subprocess
import sys

from huggingface_hub.constants import HF_HOME
from paths import ROOT

from latentserve.cluster.serve.embedded import furnish_home
from latentserve.cluster.serve.ray_private import EMBEDDED_ENVIRONMENT


def test_the_example_answers_each_row(tmp_path):
    furnish_home(str(tmp_path))
    own = {"HOME": str(tmp_path), "HF_HOME": HF_HOME, "RAY_ADDRESS": "local"}
    command = [sys.executable, ROOT / "examples" / "ray_data.py"]
    env = os.environ | EMBEDDED_ENVIRONMENT | own
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout
    answers = [line for line in printed.splitlines() if line.startswith("What is the capital of")]
    assert len(answers) == 8 and "Paris" in answers[0] and "Tokyo" in answers[1]
