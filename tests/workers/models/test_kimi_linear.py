"""Kimi Linear's files and configs, and KDA's drafts. test_parity.py has its logits on several ranks."""

import json
from pathlib import Path

import pytest
import score_on_ranks
import tiny
import torch
from engines import generate, open_rank
from groups import open_group
from published import publish_as_moonshot

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.kda import KdaInputs, KdaShape, KdaState, KdaWeights
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import PageTable
from latentserve.workers.models.registry import model_spec
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

# llama.cpp's converter wrote this file in float32, from a seeded `tiny.random_model` of smaller sizes.
CONVERTED = Path(__file__).parents[2] / "dumps" / "kimi-linear.gguf"
PROMPT = [3 + number * 37 % 250 for number in range(40)]
# From llama-server, with a temperature of 0.
LLAMA_CPP_REPLY = [
    101, 176, 206, 103, 245, 177, 29, 122, 179, 253, 103, 174, 65, 42, 219, 173, 92, 40, 43, 181, 87, 135, 52, 204,
]  # fmt: skip


@pytest.mark.parametrize("layout", ["Moonshot's", "transformers' in memory"])
def test_each_layout_of_the_checkpoint_gives_transformers_logits(layout, tmp_path):
    model = tiny.random_model("kimi-linear")
    model.save_pretrained(tmp_path, save_original_format=layout == "Moonshot's")
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    if layout == "Moonshot's":
        publish_as_moonshot(tmp_path)
    found = score_on_ranks.score(open_rank(tmp_path, cache_tokens=256), score_on_ranks.SCHEDULES["decode"])
    torch.testing.assert_close(found, score_on_ranks.logits_of(model), atol=1e-3, rtol=0)


def logits_on(ranks, folder, **options):
    with open_group(folder, ranks, cache_tokens=256, max_num_seqs=2, max_num_batched_tokens=256, **options) as group:
        return score_on_ranks.score(group[0], score_on_ranks.SCHEDULES["chunked"])


def test_a_rank_may_have_heads_of_latent_attention_and_none_of_kda(tmp_path):
    folder = tiny.write("kimi-linear", tmp_path, linear_num_heads=2, linear_conv_kernel_dim=3)
    expected = score_on_ranks.logits_of(tiny.oracle(folder))
    torch.testing.assert_close(logits_on(3, folder), expected, atol=1e-3, rtol=0)


def test_quantized_as_it_loads_it_stays_near_transformers_and_is_the_same_on_two_ranks(tmp_path):
    folder = tiny.write("kimi-linear", tmp_path, hidden_size=128, linear_head_dim=128, linear_num_heads=3)
    alone, split = (logits_on(ranks, folder, quantization="int8", kernels="reference") for ranks in (1, 2))
    torch.testing.assert_close(split, alone, atol=1e-3, rtol=0)
    assert 1e-3 < (alone - score_on_ranks.logits_of(tiny.oracle(folder))).abs().median() < 0.05


def test_a_file_from_llama_cpp_s_converter_gives_llama_cpp_s_greedy_tokens():
    submit = Submit(Key("greedy", 0, 0), PROMPT, Sampling(0, len(LLAMA_CPP_REPLY), temperature=0))
    assert generate(open_rank(CONVERTED, cache_tokens=256).engine, [submit]) == [LLAMA_CPP_REPLY]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ({"linear_conv_kernel_dim": 0}, "positive sizes"),
        ({"layer_types": ["sliding_attention"] * 4}, "either linear or full"),
        ({"layer_types": ["linear_attention"] * 4}, "only linear attention"),
    ],
)
def test_a_config_with_other_arithmetic_is_refused(checkpoint, changes, message):
    config = json.loads((checkpoint("kimi-linear") / "config.json").read_text())
    with pytest.raises(StartupError, match=message):
        model_spec(config | changes)


def outputs_of(kernels, shape, steps):
    """Each step is (start, tokens, how many of them are the text's). The rest are wrong drafts."""
    torch.manual_seed(0)
    heads, width = shape.heads, shape.width
    text = torch.randn(40, heads * (5 * width + 1))
    bias = torch.randn(heads, width) * 3 - 3
    weights = KdaWeights(torch.randn(heads, 4, 3 * width), torch.rand(heads) * 4, bias, torch.rand(width))
    sizes = [(1, heads * width**2), (8, heads * (4 * width + 1)), (1, heads)]
    state = KdaState(*(torch.full((1, *size), torch.nan) for size in sizes))
    kda, outputs = kernels.kda(shape), []
    for start, tokens, accepted in steps:
        rows = torch.cat([text[start : start + accepted], torch.randn(tokens - accepted, text.shape[1])])
        *others, gate, beta = rows.split(heads * width, dim=1)
        table = [0, tokens], [start + tokens], [0, 0], [], [0]
        kda.plan(PageTable(*(torch.tensor(each, dtype=torch.int32) for each in table)))
        outputs.append(kda.run(KdaInputs(*others, beta, gate), weights, state)[:accepted])
    return torch.cat(outputs)


@pytest.mark.parametrize(("width", "lower_bound"), [(128, None), (128, -5.0), (20, None), (150, -5.0)])
def test_on_a_cpu_drafts_and_prefill_give_the_bits_of_a_plain_decode(width, lower_bound):
    shape, kernels = KdaShape(3, width, 4, 5, lower_bound, 1e-5), CpuKernels(torch.float32, 2)
    decodes = [(start, 1, 1) for start in range(40)]
    drafted = [(0, 6, 2), (2, 6, 6), (8, 4, 1), (9, 6, 5), (14, 19, 19), (33, 2, 2), (35, 6, 4), (39, 1, 1)]
    plain = outputs_of(kernels, shape, decodes)
    assert torch.equal(outputs_of(kernels, shape, drafted), plain)
    reference = outputs_of(Kernels(torch.device("cpu"), torch.float32), shape, drafted)
    torch.testing.assert_close(plain, reference, atol=1e-4, rtol=0)
