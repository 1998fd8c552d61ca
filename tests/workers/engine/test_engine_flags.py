import pytest
import torch
from engines import open_rank, scored

PROMPT = list(range(40))


@pytest.mark.parametrize(("enabled", "cached"), [(True, 32), (False, 0)])
def test_a_repeated_prompt_is_reused_only_with_prefix_caching(checkpoint, enabled, cached):
    engine = open_rank(checkpoint("v3"), enable_prefix_caching=enabled).engine
    assert [scored(engine, PROMPT)[0] for _ in range(2)] == [0, cached]


def test_eager_steps_record_no_graphs_and_give_the_same_logits(checkpoint):
    replayed, eager = (open_rank(checkpoint("v3"), kernels="cpu", enforce_eager=each) for each in (False, True))
    assert replayed.runner.graphs and not eager.runner.graphs
    torch.testing.assert_close(scored(eager.engine, PROMPT)[1], scored(replayed.engine, PROMPT)[1])
