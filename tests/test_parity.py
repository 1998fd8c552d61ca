"""Logits against transformers', on real processes under plain torchrun."""

import functools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from servers import free_port

from latentserve.workers.checkpoint import demo

MODELS = [*tiny.CONFIGS, "demo"]
KERNELS = ["reference", "cpu"]
SEQUENCES = [random.Random(length).choices(range(tiny.VOCABULARY), k=length) for length in (150, 37)]


def logits_of(model):
    with torch.inference_mode():
        return torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in SEQUENCES])


@pytest.fixture(scope="module")
def expected(checkpoint):
    return functools.cache(lambda name: logits_of(tiny.oracle(checkpoint(name))))


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def results(request, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    cases = {f"{m}-{k}": {"model": str(checkpoint(m)), "kernels": k} for m in MODELS for k in KERNELS}
    (folder / "job.json").write_text(json.dumps({"cases": cases, "sequences": SEQUENCES}))
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={request.param}"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [str(Path(__file__).with_name("score_on_ranks.py")), str(folder)]
    subprocess.run(
        [*torchrun, *meeting, *script], check=True, timeout=400, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    return folder


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("model", MODELS)
def test_logits_match_transformers_in_prefill_chunks_and_decode(results, expected, model, kernels):
    found = torch.load(results / f"{model}-{kernels}.pt")
    errors = {schedule: float((logits - expected(model)).abs().max()) for schedule, logits in found.items()}
    assert len(errors) == 3 and all(error < 1e-3 for error in errors.values()), errors


def test_the_demo_checkpoint_computes_what_the_original_does(expected):
    assert (logits_of(tiny.oracle(demo.ORIGINAL)) - expected("demo")).abs().max() < 1e-3
