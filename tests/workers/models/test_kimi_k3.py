"""Kimi K3 against Moonshot's code, and K3.1 against llama.cpp, by their recorded logits."""

import functools
import re

import gguf
import pytest
import tiny_gguf
import tiny_k3
import torch
from groups import open_group
from safetensors.torch import save_file
from score_on_ranks import score_all

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.balanced import BalancedSource
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.protocol.startup import Options, StartupError

LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 256, "cache_tokens": 768}
DATA = {"data_parallel_attention": True}
CASES = [
    ("k3", 1, {"kernels": "reference"}),
    ("k3", 1, {"kernels": "cpu"}),
    ("k3", 2, {"kernels": "reference", "cpu_experts": "all"}),
    ("k3", 3, {"kernels": "cpu"}),
    ("k3", 3, {"kernels": "cpu", "pipeline_parallel": 3}),
    ("k3", 2, {"kernels": "cpu", **DATA}),
    ("k31", 1, {"kernels": "cpu"}),
    ("k31", 2, {"kernels": "cpu"}),
    ("k31", 3, {"kernels": "reference"}),
    ("k31", 4, {"kernels": "reference", "pipeline_parallel": 2, **DATA}),
]

# What llama.cpp's converter wrote for the small K3.1, and its names for what `gguf` does not know.
GGUF_KEYS = {
    "block_count": 5, "context_length": 2560, "embedding_length": 72, "feed_forward_length": 104,
    "attention.head_count": 4, "attention.head_count_kv": [0, 0, 1, 0, 1], "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_count": 6, "expert_used_count": 3, "expert_gating_func": 2, "ssm.conv_kernel": 4, "kda.head_dim": 16,
    "kda.gate_lower_bound": -5.0, "attention.q_lora_rank": 36, "attention.kv_lora_rank": 40, "rope.dimension_count": 8,
    "attention.key_length_mla": 32, "attention.value_length_mla": 20, "expert_feed_forward_length": 64,
    "expert_shared_count": 2, "leading_dense_block_count": 1, "expert_weights_scale": 1.5, "expert_weights_norm": True,
    "expert_latent_length": 64, "activation.situ_beta": 0.8, "activation.situ_linear_beta": 1.3,
    "attn_res.block_size": 2, "attention.indexer.head_count": 35, "attention.indexer.key_length": 22,
    "attention.indexer.top_k": 24, "attention.layer_norm_epsilon": 0.5,
}  # fmt: skip
GGUF_NAMES = {
    "self_attention_res_proj": "attn_res_score", "mlp_res_proj": "ffn_res_score", "w1": "ffn_gate_exps",
    "w2": "ffn_down_exps", "w3": "ffn_up_exps", "routed_expert_down_proj": "ffn_routed_down",
    "routed_expert_up_proj": "ffn_routed_up", "routed_expert_norm": "ffn_routed_norm", "wq_b": "indexer.attn_q_b",
    "wk": "indexer.attn_k", "k_norm": "indexer.k_norm", "weights_proj": "indexer.proj",
}  # fmt: skip
FULL_LAYERS = [*range(4, 93, 4), 93]
PUBLISHED = tiny_k3.K3 | {
    "vocab_size": 163840, "hidden_size": 7168, "intermediate_size": 33792, "num_hidden_layers": 93,
    "attn_res_block_size": 12, "num_attention_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_experts": 896, "num_experts_per_token": 16,
    "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584,
    "linear_attn_config": tiny_k3.K3["linear_attn_config"] | {
        "kda_layers": [layer for layer in range(1, 94) if layer not in FULL_LAYERS], "num_heads": 96, "head_dim": 128,
    },
}  # fmt: skip


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: tiny_k3.write(name, tmp_path_factory.mktemp(name)))


def logits(path, ranks=1, **options):
    """[schedules, tokens, vocabulary]"""
    with open_group(path, ranks, **LIMITS | options) as [leader, *_]:
        return torch.stack(list(score_all(leader).values()))


def largest_error(name, path, ranks=1, **options):
    return float((logits(path, ranks, **options)[..., tiny_k3.KEPT] - tiny_k3.expected(name)).abs().max())


@pytest.mark.parametrize(("name", "ranks", "options"), CASES, ids=str)
def test_logits_match_the_oracle_in_prefill_chunks_and_decode(published, name, ranks, options):
    assert largest_error(name, published(name), ranks, **options) < 1e-3


def converted(tensors):
    """Yield the tensors as llama.cpp's converter names and arranges them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.KIMI_LINEAR, 5)
    for name, tensor in tensors.items():
        *_, module, kind = name.split(".")
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if module.endswith("res_norm") or re.search(r"experts\.[1-9]", name):
            continue
        if module.endswith("res_proj"):
            tensor = tensor[0] * tensors[name.replace("res_proj", "res_norm")]
        elif ".experts." in name:
            tensor = torch.stack([tensors[name.replace("experts.0", f"experts.{each}")] for each in range(6)])
        if module == "output_attn_res_proj":
            yield "output_res_score.weight", tensor
        elif module in GGUF_NAMES:
            yield f"{block}.{GGUF_NAMES[module]}.{kind}", tensor
        elif module == "g_proj":
            yield f"{block}.{'attn_gate' if block in ('blk.2', 'blk.4') else 'ssm_g'}.weight", tensor
        elif module == "kv_b_proj":
            keys, values = tensor.unflatten(0, (4, -1)).split([24, 20], dim=1)
            yield from [(f"{block}.attn_k_b.weight", keys.mT), (f"{block}.attn_v_b.weight", values)]
        elif kind == "A_log":
            yield f"{block}.ssm_a", -tensor[:4].exp()
        else:
            name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
            yield names.get_name(name, [".weight", ".bias"]), tensor[None] if "conv1d" in name else tensor


def test_a_gguf_file_gives_llama_cpps_logits(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "k31.gguf", "kimi-k31")
    for key, value in (tiny_k3.under("kimi-k31.", GGUF_KEYS) | tiny_gguf.tokenizer_keys()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in converted(tiny_k3.random_tensors(tiny_k3.CONFIGS["k31"])):
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert largest_error("k31", tmp_path / "k31.gguf", kernels="reference") < 1e-3


def test_balancing_columns_for_quantization_changes_no_logit(tmp_path):
    """Large channels are planted in the latent and after its norm, with small columns that undo them."""
    folder = tiny_k3.write("k31", tmp_path)
    tensors = tiny_k3.random_tensors(tiny_k3.CONFIGS["k31"])
    for name, tensor in tensors.items():
        if re.search("routed_expert_(down_proj|norm)", name):
            tensor[:3] *= 64
        elif re.search(r"routed_expert_up_proj|\.w[13]\.", name):
            tensor[:, :3] /= 64
    save_file(tensors, folder / "model.safetensors")
    source = BalancedSource(Checkpoint(folder))
    balanced = {name: source.read(name).clone() for name in by_name(source.model.weights())}
    assert balanced["model.layers.1.mlp.routed_expert_norm.weight"].abs().max() < 8
    assert balanced["model.layers.1.mlp.routed_expert_down_proj.weight"].abs().max() < 4
    save_file(balanced, folder / "model.safetensors")
    assert largest_error("k31", folder, kernels="reference") < 1e-3


def test_a_model_quantized_as_it_loads_computes_with_its_rounded_weights(published, tmp_path):
    source, exact = open_weights(published("k31"), Options(quantization="int8")), Checkpoint(published("k31"))
    rounded = {name: dequantize(source.read(name)).clone() for name in by_name(source.model.weights())}
    assert 0.002 < max((each - exact.read(name)).norm() / each.norm() for name, each in rounded.items()) < 0.02
    save_file(rounded, tiny_k3.write("k31", tmp_path) / "model.safetensors")
    found = logits(published("k31"), 2, kernels="reference", quantization="int8")
    torch.testing.assert_close(found, logits(tmp_path, kernels="reference"), atol=1e-3, rtol=0)


def test_the_published_shapes_have_their_published_sizes():
    indexer = {"dsa_layers": FULL_LAYERS, "index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}
    k3, k31 = declared_model(PUBLISHED), declared_model(PUBLISHED | {"dsa_config": indexer})
    assert [model.cache_spec("bfloat16").token_bytes for model in (k3, k31)] == [27_648, 33_792]
    assert k3.cache_spec("bfloat16", store=Store.STATES).buffers["matrix"].layers[:4] == (0, 1, 2, 4)
    assert sum(weight.size * len(weight.experts) for weight in k3.weights()) == pytest.approx(2.8e12, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "silu"}, "hidden_act to 'silu'; only 'situ'"),
        ({"moe_router_activation_func": "softmax"}, "only 'sigmoid'"),
        ({"latent_moe_use_norm": False}, "needs .* latent_moe_use_norm"),
        ({"attn_res_block_size": None}, "attn_res_block_size is None"),
        ({"hidden_size": "72"}, "hidden_size is '72'"),
        ({"rms_norm_eps": None}, "rms_norm_eps is None"),
        ({"routed_scaling_factor": None}, "routed_scaling_factor is None"),
        ({"linear_attn_config": {"kda_layers": None}}, "needs .* kda_layers"),
        ({"dsa_config": tiny_k3.INDEXER | {"index_rope_dim": 8}}, "index_rope_dim is 8; only 0"),
        ({"dsa_config": tiny_k3.INDEXER | {"dsa_layers": [3]}}, "dsa_layers must be all"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(changes, message):
    with pytest.raises(StartupError, match=message):
        declared_model(tiny_k3.K3 | changes)


def test_groups_of_experts_may_be_null():
    found = declared_model(tiny_k3.K3 | {"num_expert_group": None, "topk_group": None})
    assert found.layers[-1].mlp == declared_model(tiny_k3.K3).layers[-1].mlp
