"""Faults in routing and YaRN that other servers have shipped, with values worked out by hand."""

import math

import pytest
import tiny
import torch

from latentserve.kernels.choose import choose
from latentserve.kernels.types import Routing, Scoring
from latentserve.workers.checkpoint.reader import Checkpoint

V3 = Routing(chosen=2, groups=4, groups_chosen=2, best_per_group=2, scoring=Scoring.SIGMOID, normalize=True, scale=1.0)


@pytest.fixture(scope="module", params=["reference", "cpu", "triton"])
def route(request):
    kernels = choose(request.param, torch.device("cpu"), torch.float32, 1)

    def route(logits, bias):
        experts, weights = kernels.route(torch.tensor([logits]), torch.eye(8), torch.tensor(bias), V3)
        return dict(zip(experts[0].tolist(), weights[0].tolist(), strict=True))

    return route


def test_groups_rank_by_their_two_best_even_when_every_merit_is_negative(route):
    # Expert 0 is the best of all, but its group's pair is the worst.
    assert set(route([0.0] * 8, [-1.0, -20, -3, -4, -2, -6, -5, -5])) == {2, 4}


def test_the_bias_picks_experts_and_does_not_weigh_them(route):
    weights = route([0, math.log(3), *[5.0] * 6], [9.0, 9, *[0] * 6])
    assert weights == pytest.approx({0: 0.5 / 1.25, 1: 0.75 / 1.25})


def test_logits_that_underflow_give_finite_weights(route):
    assert all(map(math.isfinite, route([-200.0] * 8, [0.0] * 8).values()))


@pytest.mark.parametrize("name", ["v2", "v3"])
def test_yarn_sharpens_the_softmax(checkpoint, name):
    plain = (tiny.COMMON["qk_nope_head_dim"] + tiny.COMMON["qk_rope_head_dim"]) ** -0.5
    assert Checkpoint(checkpoint(name)).model.mixers[0].scale / plain == pytest.approx(1.5896, abs=1e-4)
