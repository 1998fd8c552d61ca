"""Logits against transformers', on real processes under plain torchrun."""

import functools

import pytest
import score_on_ranks
import tiny
from score_on_ranks import logits_of

from latentserve.workers.checkpoint import demo

MODELS = [*tiny.CONFIGS, "demo"]
KERNELS = ["reference", "cpu"]


@pytest.fixture(scope="module")
def expected(checkpoint):
    return functools.cache(lambda name: logits_of(tiny.oracle(checkpoint(name))))


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def results(request, checkpoint, tmp_path_factory):
    cases = {f"{m}-{k}": {"model": str(checkpoint(m)), "kernels": k} for m in MODELS for k in KERNELS}
    return score_on_ranks.run(cases, request.param, tmp_path_factory.mktemp("parity"))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("model", MODELS)
def test_logits_match_transformers_in_prefill_chunks_and_decode(results, expected, model, kernels):
    found = results[f"{model}-{kernels}"]
    errors = {schedule: float((logits - expected(model)).abs().max()) for schedule, logits in found.items()}
    assert len(errors) == 3 and all(error < 1e-3 for error in errors.values()), errors


def test_the_demo_checkpoint_computes_what_the_original_does(expected):
    assert (logits_of(tiny.oracle(demo.ORIGINAL)) - expected("demo")).abs().max() < 1e-3
