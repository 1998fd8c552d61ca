"""How a group's start fits its machine, and how it ends when one rank fails."""

from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
from groups import load_ranks

from latentserve.workers import rank
from latentserve.workers.executor import expert_placement
from latentserve.workers.executor.tenancy import take_over
from latentserve.workers.protocol.startup import StartupError

SMALL = {"kernels": "reference", "cache_tokens": 64, "max_context": 64, "tensor_parallel": 2}


@pytest.mark.parametrize(
    ("seconds_a_token", "flag", "tokens"), [(0.01, None, 1024), (0.1, None, 128), (9, None, 16), (0.1, 512, 512)]
)
def test_steps_shrink_until_the_cpu_experts_take_a_quarter_of_the_timeout(
    checkpoint, monkeypatch, seconds_a_token, flag, tokens
):
    """Two layers have experts, so 128 tokens at 0.1 s take 25.6 s of the 120."""
    monkeypatch.setattr(expert_placement, "host_seconds", lambda run: len(run()) * seconds_a_token)
    with mock.patch.object(rank, "Scheduler", wraps=rank.Scheduler) as scheduler:
        load_ranks(checkpoint("v3"), 2, cpu_experts="all", max_num_batched_tokens=flag, **SMALL)
    assert [call.args[3] for call in scheduler.call_args_list] == [tokens] * 2


def test_a_rank_that_fails_to_load_ends_the_others_waiting(checkpoint, monkeypatch):
    def load_weights(decoder, *rest, load=rank.load_weights):
        if decoder.ranks.rank:
            raise StartupError("The disk is gone.")
        return load(decoder, *rest)

    monkeypatch.setattr(rank, "load_weights", load_weights)
    with pytest.raises(StartupError, match="disk is gone"):
        load_ranks(checkpoint("v3"), 2, **SMALL)


def test_a_rank_waits_for_the_previous_holder_of_its_gpu_and_for_no_other(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        with take_over(f"{tmp_path} GPU 0"), take_over(f"{tmp_path} GPU 1"):
            successor = thread.submit(take_over, f"{tmp_path} GPU 0")
            assert not wait([successor], timeout=0.2).done
        successor.result(10).close()
