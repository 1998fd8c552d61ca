"""What sparse attention adds to the cache. Its logits are in test_parity.py."""

import pytest
import tiny
import torch
from engines import call_from_thread, open_rank, scored
from safetensors.torch import load

from latentserve.cluster.sdk.tensors import Tensors
from latentserve.workers.protocol.messages import Prefix, Scope
from latentserve.workers.protocol.startup import StartupError

TOKENS = list(range(100, 164))


class LayoutOf:
    def __init__(self, rank):
        self.layout = rank.editor.layout(None)

    def json(self, path):
        return self.layout


def cache_of(rank, tokens):
    scored(rank.engine, tokens)
    return load(call_from_thread(rank.engine, rank.editor.retrieve, Prefix(Scope(), tokens), 0))["kv"]


@pytest.mark.parametrize("model", ["v32", "glm5"])
def test_keeping_tokens_turns_the_indexers_keys_too(checkpoint, model):
    """The first layer's rows depend only on their own token and position."""
    rank = open_rank(checkpoint(model), max_num_seqs=1)
    kept = Tensors(LayoutOf(rank)).keep(cache_of(rank, TOKENS), range(0, 64, 2))
    torch.testing.assert_close(kept[0, 0], cache_of(rank, TOKENS[::2])[0, 0], atol=1e-4, rtol=0)


def test_a_row_begins_with_the_indexers_key_as_transformers_has_it_or_with_zeros(checkpoint):
    kv = cache_of(open_rank(checkpoint("glm5"), max_num_seqs=1), TOKENS)
    oracle, keys = tiny.oracle(checkpoint("glm5")), []
    oracle.model.layers[2].self_attn.indexer.k_norm.register_forward_hook(lambda *call: keys.append(call[-1]))
    oracle(torch.tensor([TOKENS]))
    assert kv.shape == (1, 4, 64, 22 + 40 + 8) and not kv[0, 1::2, :, :22].any()
    torch.testing.assert_close(kv[0, 2, :, 8:22], keys[0][0, :, 8:], atol=1e-4, rtol=0)
    torch.testing.assert_close(kv[0, 2, 0, :8], keys[0][0, 0, :8], atol=1e-4, rtol=0)  # Position 0 is not turned.


def test_a_sharded_cache_is_refused_by_name(checkpoint):
    with pytest.raises(StartupError, match="--shard-cache does not work with sparse attention"):
        open_rank(checkpoint("v32"), shard_cache=True)
