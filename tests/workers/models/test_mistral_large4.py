"""Mistral Large 4 and the rows that its layers share, against transformers. test_parity.py has the rest."""

import re

import gguf
import pytest
import score_on_ranks
import tiny
import tiny_gguf
import torch
import torch.distributed as dist
from groups import open_group

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.balanced import BalancedSource
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.rank import RankContext

NAME = "mistral-large4"
pytestmark = pytest.mark.skipif(NAME in tiny.UNWRITABLE, reason="This transformers lacks Mistral Large 4.")

CONFIG = tiny.COMMON | tiny.CONFIGS[NAME][1] | {"model_type": "mistral_large4_text"}
GGUF_NAMES = {
    "self_attn.softmax_scaling": "attn_ssmax",
    "self_attn.indexer.softmax_scaling": "indexer.ssmax",
    "self_attn.indexer.q_input_norm": "indexer.q_norm",
}


def check_logits(model, path, ranks=1, schedule="decode", **options):
    with open_group(path, ranks, **options) as ranks:
        found = score_on_ranks.score(ranks[0], score_on_ranks.SCHEDULES[schedule])
    torch.testing.assert_close(found, score_on_ranks.logits_of(model), atol=1e-3, rtol=0)


def save(model, folder):
    """Under transformers' own names. The `checkpoint` fixture has Mistral's."""
    model.save_pretrained(folder, save_original_format=False)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def test_choices_pass_between_rotated_and_unrotated_layers_in_a_step_that_expands_one_sequence(tmp_path):
    model = tiny.random_model(NAME, index_topk=80, attention_bias=True)
    check_logits(model, save(model, tmp_path), 2, "chunked", kernels="reference")


def test_stages_keep_shared_rows_with_their_readers(checkpoint):
    folder = checkpoint(NAME)
    check_logits(tiny.oracle(folder), folder, 3, pipeline_parallel=3, kernels="cpu")
    model = declared_model(CONFIG)
    assert [stage.stage.start for stage in split_model(model, Options(pipeline_parallel=4), 1)] == [0, 1, 2, 6]
    with pytest.raises(StartupError, match=r"has 4 layers that a stage can begin with, since .* share .* cache"):
        split_model(model, Options(pipeline_parallel=5), 1)


def test_shared_rows_are_counted_once():
    """Four rotated layers and one unrotated have rows of their own, and five have an indexer."""
    assert declared_model(CONFIG).cache_spec("float32").token_bytes == 4 * (4 * 48 + 40 + 5 * 22)


def test_shared_rows_come_back_from_the_cache_the_spill_and_an_edit(checkpoint, tmp_path):
    folder = checkpoint(NAME)
    tiers = score_on_ranks.run_case(RankContext(dist.HashStore()), "tiers", model=str(folder), spill_dir=str(tmp_path))
    expected = score_on_ranks.logits_of(tiny.oracle(folder))[149].log_softmax(-1)
    assert [count for count, _ in tiers.values()] == [0, 0, 144, 144, 139]
    assert all((torch.tensor(found[0]) - expected).abs().max() < 1e-3 for _, found in tiers.values())


def gguf_tensors(model):
    common = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, 7)
    for name, tensor in model.model.language_model.state_dict(prefix="model.").items():
        block = re.sub(r"model\.layers(\.\d\.).*", r"blk\1", name)
        module, _, kind = re.sub(r"model\.layers\.\d\.", "", name).rpartition(".")
        if kind == "alpha":
            yield "rope_freqs.weight", (-tensor).exp()
        elif module in GGUF_NAMES:
            yield f"{block}{GGUF_NAMES[module]}.{kind.replace('scale', 'weight')}", tensor
        elif module == "mlp.experts":
            parts = kind.split("_")[:-1]
            yield from zip(
                (f"{block}ffn_{each}_exps.weight" for each in parts), tensor.chunk(len(parts), 1), strict=True
            )
        elif module.endswith("kv_b_proj"):
            keys, values = tensor.unflatten(0, (5, -1)).tensor_split([-20], dim=1)
            yield from {f"{block}attn_k_b.weight": keys.mT, f"{block}attn_v_b.weight": values}.items()
        else:
            yield common.get_name(name, [".weight", ".bias"]), tensor
    yield "output.weight", model.lm_head.weight.data


def test_its_gguf_gives_transformers_logits(tmp_path):
    rope = {key: each for key, each in tiny.YARN.items() if "mscale" not in key} | {"attention_factor": 1.0}
    model = tiny.random_model(NAME, rope_parameters=rope)
    keys = {
        "block_count": 7, "context_length": 2560, "embedding_length": 80, "feed_forward_length": 104,
        "attention.head_count": 5, "attention.layer_norm_rms_epsilon": 1e-2, "attention.layer_norm_epsilon": 1e-6,
        "attention.kv_lora_rank": 40, "attention.key_length_mla": 32, "attention.value_length_mla": 20,
        "rope.dimension_count": 8, "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0,
        "rope.scaling.original_context_length": 64, "rope.scaling.yarn_log_multiplier": 1.0,
        "attention.indexer.head_count": 35, "attention.indexer.key_length": 22, "attention.indexer.top_k": 24,
        "attention.indexer.types": [kind == "full" for kind in CONFIG["indexer_types"]],
        "attention.rope_pattern": [bool(each) for each in CONFIG["no_rope_layers"]],
        "attention.kv_source_map": CONFIG["kv_source_layers"], "final_logit_softcapping": 3.0,
        "leading_dense_block_count": 1, "expert_count": 8, "expert_used_count": 3, "expert_shared_count": 2,
        "expert_group_count": 4, "expert_group_used_count": 2, "expert_gating_func": 1, "expert_weights_scale": 2.5,
        "expert_weights_norm": True, "expert_feed_forward_length": 56,
    }  # fmt: skip
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", NAME)
    for key, value in ({f"{NAME}.{key}": each for key, each in keys.items()} | tiny_gguf.tokenizer_keys()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in gguf_tensors(model):
        writer.add_tensor(name, tensor.contiguous().numpy())
    check_logits(model, tiny_gguf.finish(writer, path), kernels="reference")


def test_quantization_does_not_rescale_a_norm_that_a_layer_norm_or_another_layer_reads(tmp_path):
    model = tiny.random_model(NAME)
    layer = model.model.language_model.layers[2]
    attention = layer.self_attn
    readers = {
        layer.input_layernorm: [attention.q_proj, attention.kv_a_proj_with_mqa],
        attention.kv_a_layernorm: [attention.kv_b_proj],
    }
    for norm, matrices in readers.items():
        powers = 2.0 ** (torch.arange(len(norm.weight)) % 2 * 8 - 4)
        norm.weight.data.mul_(powers)
        for matrix in matrices:
            matrix.weight.data.div_(powers)
    source = BalancedSource(Checkpoint(save(model, tmp_path)))
    for name, norm in zip(["input_layernorm", "self_attn.kv_a_layernorm"], readers, strict=True):
        assert torch.equal(dequantize(source.read(f"model.layers.2.{name}.weight")), norm.weight)


def test_the_default_config_has_a_trillion_parameters():
    model = declared_model({"model_type": "mistral_large4", "text_config": {}})
    assert sum(weight.size for weight in by_name(model.weights()).values()) == pytest.approx(1.05e12, rel=0.01)


def test_a_layer_cannot_read_rows_that_are_rotated_otherwise():
    with pytest.raises(StartupError, match="layer 5 cannot read the cache of layer 3"):
        declared_model(CONFIG | {"kv_source_layers": [0, 1, 2, 3, 3, 3, 6]})


def test_a_layer_cannot_read_past_a_later_shared_cache_which_transformers_would_give_it():
    with pytest.raises(StartupError, match="kv_source_layers has layer 6 read layer 0"):
        declared_model(CONFIG | {"kv_source_layers": [0, 1, 2, 3, 3, 2, 0]})
