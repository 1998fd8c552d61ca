"""DeepSeek V4 as its publisher, NVIDIA and llama.cpp store it. test_parity.py has its logits on several ranks."""

from pathlib import Path

import pytest
import score_on_ranks
import tiny
import tiny_drafters
import tiny_v4
import torch
from engines import generate, open_rank
from groups import open_group
from shapes import format_named, weights_of

from latentserve.kernels.formats import FP8
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

pytestmark = pytest.mark.skipif("v4" in tiny.UNWRITABLE, reason="This transformers lacks DeepSeek V4.")

IN_BLOCKS = {"hidden_size": 160, "moe_intermediate_size": 64, "intermediate_size": 64, "n_routed_experts": 4}
IN_BLOCKS |= {"num_hidden_layers": 2, "compress_ratios": [4, 128], "head_dim": 64, "o_groups": 1, "q_lora_rank": 136}
LAYOUTS = {
    "floats": {"block": None},
    "MXFP4 experts": {},
    "blocks of 32": {"block": 32},
    "FP8 experts": {"experts": "fp8", "model_type": "deepseek_ref"},
    "MXFP4 experts that the config does not declare": {"expert_dtype": None},
    "NVFP4 experts in one layer": {"nvfp4_layers": [1]},
}
QUANTIZATION = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
FLASH = {"model_type": "deepseek_v4", "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "expert_dtype": "fp4"}
FLASH |= {"quantization_config": QUANTIZATION}
UNSCALED = {"rope_type": "default", "rope_theta": 10000.0}  # With no factor, transformers rotates the whole head.
# llama.cpp's converter wrote this file, from `tiny_v4.publish` of a seeded model of smaller sizes.
CONVERTED = Path(__file__).parents[2] / "dumps" / "deepseek-v4.gguf"
PROMPT = [3 + number * 37 % 250 for number in range(270)]
# From llama-server, with a temperature of 0.
LLAMA_CPP_REPLY = [214, 135, 18, 177, 19, 165, 114, 230, 114, 48, 122, 141, 121, 253, 99, 89, 148, 186]


def logits_on(ranks, folder, **options):
    tiny.byte_tokenizer().save_pretrained(folder)
    with open_group(folder, ranks, cache_tokens=256, max_num_seqs=2, **options) as group:
        return score_on_ranks.score(group[0], score_on_ranks.SCHEDULES["chunked"])


def check_logits(model, folder, ranks=1, **options):
    found = logits_on(ranks, folder, **options)
    torch.testing.assert_close(found, score_on_ranks.logits_of(model), atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_weights_give_transformers_logits_on_two_ranks(layout, tmp_path, dequantize_once, caplog):
    model = tiny.random_model("v4", **IN_BLOCKS)
    check_logits(model, tiny_v4.publish(model, tmp_path, **LAYOUTS[layout]), 2, kernels="reference")
    assert "Skipping" not in caplog.text


@pytest.mark.parametrize("changes", [{"hc_mult": 1}, {"hc_mult": 3, "scoring_func": "sigmoid"}], ids=str)
def test_transformers_own_names_load_with_other_streams_and_scores(changes, tmp_path):
    model = tiny.random_model("v4", norm_topk_prob=False, tie_word_embeddings=True, **changes)
    model.save_pretrained(tmp_path, save_original_format=False)
    check_logits(model, tmp_path)


def test_a_file_from_llama_cpp_s_converter_gives_llama_cpp_s_greedy_tokens():
    submit = Submit(Key("greedy", 0, 0), PROMPT, Sampling(0, len(LLAMA_CPP_REPLY), temperature=0))
    assert generate(open_rank(CONVERTED, cache_tokens=512).engine, [submit]) == [LLAMA_CPP_REPLY]


def test_quantized_as_it_loads_it_stays_near_transformers_and_is_the_same_on_two_ranks(tmp_path):
    model = tiny.random_model("v4", **IN_BLOCKS)
    folder = tiny_v4.publish(model, tmp_path, block=None)
    alone, split = (logits_on(ranks, folder, quantization="int8", kernels="reference") for ranks in (1, 2))
    torch.testing.assert_close(split, alone, atol=1e-3, rtol=0)
    assert 1e-3 < (alone - score_on_ranks.logits_of(model)).abs().median() < 0.05


def test_three_ranks_may_cut_groups_of_heads_and_blocks_of_fp8(tmp_path, dequantize_once):
    model = tiny.random_model("v4", **IN_BLOCKS | {"o_groups": 2, "o_lora_rank": 96, "head_dim": 128})
    check_logits(model, tiny_v4.publish(model, tmp_path), 3, kernels="reference")


def test_experts_on_the_cpu_follow_the_routing_table(tmp_path):
    model = tiny.random_model("v4", **IN_BLOCKS)
    check_logits(model, tiny_v4.publish(model, tmp_path, block=None), kernels="reference", cpu_experts="all")


def test_a_routing_table_that_names_a_missing_expert_is_refused(tmp_path):
    model = tiny.random_model("v4", **IN_BLOCKS)
    model.model.layers[0].mlp.gate.tid2eid[7, 1] = 8
    with pytest.raises(StartupError, match=r"layers\.0\.mlp\.gate\.tid2eid names an expert"):
        check_logits(model, tiny_v4.publish(model, tmp_path, block=None))


def test_v4_flash_has_its_published_size_and_formats():
    model = declared_model(FLASH)
    assert sum(weight.size for weight in weights_of(model).values()) == pytest.approx(284e9, rel=0.002)
    assert model.cache_spec("bfloat16").token_bytes == pytest.approx(6880, rel=0.05)
    assert format_named(model, "model.layers.5.mlp.experts.9.up_proj.weight").bits == 4
    assert format_named(model, "model.layers.5.mlp.shared_experts.up_proj.weight") == FP8


@pytest.mark.parametrize("name", tiny_drafters.CONFIGS)
def test_a_drafter_shares_the_rotary_of_the_window_layers_whose_table_takes_256_mib(name):
    model = declared_model(tiny_drafters.CONFIGS[name])
    assert model.mtp.mixers[0].rotary is model.mixers[0].rotary


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"scoring_func": "softmax"}, "scoring_func to 'softmax'"),
        ({"expert_dtype": "int2"}, "expert_dtype 'int2'"),
        ({"hc_sinkhorn_iters": 0}, "must be positive"),
        ({"compress_ratios": [2] * 43}, "compress_ratios may hold only"),
        (tiny_drafters.CONFIGS["v4-dspark"] | {"dspark_noise_token_id": 300}, "dspark_noise_token_id must be in the"),
        ({"rope_scaling": tiny.LONGROPE | {"short_factor": [1] * 32, "long_factor": [2] * 32}}, "scaling 'longrope'"),
        ({"rope_parameters": {"main": UNSCALED, "compress": UNSCALED}}, "partial_rotary_factor of rope_parameters"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(change, reason):
    with pytest.raises(StartupError, match=reason):
        declared_model(FLASH | change)
