"""A family whose layers differ from each other needs nothing but its spec."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from engines import flush, open_rank, scored
from groups import open_group
from safetensors.torch import load_file, save_file
from score_on_ranks import SEQUENCES, logits_of, score_all

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk.tensors import Tensors
from latentserve.workers.layers.gqa.spec import GqaSpec
from latentserve.workers.models import blocks, registry
from latentserve.workers.models.families import qwen3

LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 256, "cache_tokens": 256}
WINDOW = 20


class SilentSpec(GqaSpec):
    """A mixer that adds nothing, and so keeps nothing."""

    def own_heads(self, shard):
        return range(0)

    def state(self, shard):
        return []


@pytest.fixture
def declare(monkeypatch):
    """Make Qwen3's second layer what `change` makes of its first."""

    def declare(change):
        def spec(config):
            config.layer_types = ["full_attention"] * 3
            full = blocks.gqa(config, head_norms=True)
            return blocks.decoder(config, [full, change(full), full])

        monkeypatch.setattr(registry, "FAMILIES", [replace(qwen3.FAMILY, spec=spec)])

    return declare


def check_logits_and_spill(folder, stages):
    expected = logits_of(tiny.oracle(folder))
    options = LIMITS | {"spill_dir": str(folder / "spill")}
    with open_group(folder, stages, pipeline_parallel=stages, **options) as [leader, *_]:
        assert all((logits - expected).abs().max() < 1e-3 for logits in score_all(leader).values())
        _, computed = scored(leader.engine, SEQUENCES[0])
        flush(leader.engine)
    with open_group(folder, stages, pipeline_parallel=stages, **options) as [leader, *_]:
        cached, restored = scored(leader.engine, SEQUENCES[0])
    assert cached == 144
    torch.testing.assert_close(restored, computed, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stages", [1, 3])
def test_one_layer_may_have_a_sliding_window(declare, tmp_path, stages):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    tiny.write("qwen3", tmp_path, use_sliding_window=True, sliding_window=WINDOW, layer_types=kinds)
    declare(lambda full: replace(full, window=WINDOW))
    check_logits_and_spill(tmp_path, stages)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_layer_or_a_whole_stage_may_keep_no_pages(declare, tmp_path, stages):
    model = tiny.random_model("qwen3")
    model.model.layers[1].self_attn.o_proj.weight.data.zero_()
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    declare(lambda full: SilentSpec(**vars(full)))
    check_logits_and_spill(tmp_path, stages)


@pytest.mark.parametrize("stages", [1, 3])
def test_layers_may_keep_rows_of_different_widths(declare, tmp_path, stages):
    """The second layer has each of its three key-value heads twice, which computes the same."""
    shutil.copytree(tiny.write("qwen3", tmp_path / "plain"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in (f"model.layers.1.self_attn.{each}_proj.weight" for each in "kv"):
        tensors[name] = tensors[name].unflatten(0, (3, -1)).repeat_interleave(2, 0).flatten(0, 1)
    save_file(tensors, tmp_path / "model.safetensors")
    declare(lambda full: replace(full, groups=6))
    check_logits_and_spill(tmp_path, stages)


def test_the_sdk_refuses_to_move_keys_that_have_different_rotary_tables(declare, checkpoint):
    slower = {"rope_type": "default", "rope_theta": 1e6}
    declare(lambda full: replace(full, rotary=replace(full.rotary, parameters=slower)))
    layout = open_rank(checkpoint("qwen3"), **LIMITS).editor.layout(None)
    with pytest.raises(ClientError, match="different rotary tables"):
        Tensors(SimpleNamespace(json=lambda path: layout)).keep(torch.zeros(2, 3, 4, 36), [1, 3])
