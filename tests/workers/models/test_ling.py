"""Ling 3 as its publisher and llama.cpp's converter store it, against transformers. test_parity.py has the rest."""

import json
import re

import gguf
import pytest
import score_on_ranks
import tiny
import tiny_gguf
import torch
import torch.nn.functional as F
import transformers
from engines import open_rank, set_draft_lengths
from groups import open_group
from published import save_in_files
from quantizers import QUANTIZERS, compressed, group
from shapes import FP8, weights_of
from speculating import drafts_of

from latentserve.workers.checkpoint.balanced import BalancedSource
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

pytestmark = pytest.mark.skipif("ling" in tiny.UNWRITABLE, reason="This transformers does not have Ling.")

LIMITS = {"expert_swiglu_limit_list": [0, 0.5, 0], "share_expert_swiglu_limit_list": [0, 0, 0.75]}
SIZES = {"hidden_size": 144, "moe_intermediate_size": 32, "q_lora_rank": None}
# The publisher's keys. Here `head_dim` is KDA's, where transformers saves the rotary width.
CONFIG = {key: value for key, value in tiny.COMMON.items() if key not in ("n_routed_experts", "n_shared_experts")}
CONFIG |= SIZES | LIMITS | {
    "num_experts": 8, "num_shared_experts": 2, "n_group": 4, "topk_group": 2, "layer_group_size": 2, "head_dim": 12,
    "rope_theta": 6000000, "partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1, "no_kda_lora": True,
}  # fmt: skip
NVFP4 = group([r"re:.*\.mlp\.experts\.\d+\."], "nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
NVFP4["weights"] |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
LEFT = ["attention.g_proj", "attention.b_proj", "lm_head"]
AIR = {"model_type": "bailing_moe_v3_vl", "mrope_section": [2, 1, 1], "quantization_config": compressed(NVFP4)}
LAYOUTS = {
    "fp8": CONFIG | {"model_type": "bailing_hybrid"} | FP8,
    "nvfp4 with a vision tower": AIR | {"text_config": CONFIG | {"mrope_section": [2, 1, 1]}},
}
GGUF_NAMES = {
    "model.word_embeddings": "token_embd", "model.norm": "output_norm", "lm_head": "output", "q_proj": "attn_q",
    "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output", "dense": "attn_output", "f_proj": "ssm_f_a",
    "b_proj": "ssm_beta", "o_norm": "ssm_norm", "kv_a_proj_with_mqa": "attn_kv_a_mqa", "gate": "ffn_gate_inp",
    "kv_a_layernorm": "attn_kv_a_norm", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "final_layernorm": "layer_output_norm", **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}  # fmt: skip


class Oracle:
    """transformers' model of three layers, and a fourth with no clamps, as its MTP layer."""

    def __init__(self):
        limits = {key: [*each, 0] for key, each in LIMITS.items()}
        self.model = tiny.random_model("ling", num_hidden_layers=4, **SIZES | limits)
        self.added = {name: 1 + torch.randn(144) / 5 for name in ("enorm", "hnorm", "final_layernorm")}
        self.added["eh_proj"] = torch.randn(144, 288) / 12
        self.tensors = dict(self._published())
        self.mtp = self.model.model.layers.pop(3)

    def _published(self):
        """Views of the weights, under the publisher's names."""
        yield from ((f"model.layers.3.{name}.weight", each) for name, each in self.added.items())
        for name, tensor in self.model.state_dict().items():
            name = re.sub(r"([13]\.self_attn\.)o_proj", r"\1dense", name).replace("self_attn", "attention")
            name = name.replace("embed_tokens", "word_embeddings").replace("forget_gate.", "")
            stem, _, last = name.replace("e_score_correction_bias", "expert_bias").rpartition(".")
            if stem.endswith("conv1d"):
                for part, own in zip("qkv", tensor.chunk(3), strict=True):
                    yield name.replace("conv1d", f"{part}_conv1d"), own
            elif stem.endswith(".experts"):
                parts = ["gate", "up"] if last == "gate_up_proj" else ["down"]
                for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                    yield from ((f"{stem}.{number}.{part}_proj.weight", own) for number, own in enumerate(stack))
            else:
                yield f"{stem}.{last}", tensor

    @torch.inference_mode()
    def drafts(self, tokens, count):
        def norm(name, x):
            return F.rms_norm(x, [144], self.added[name], 1e-6)

        inner, ids = self.model.model, list(tokens[1:])
        states = inner(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            both = torch.cat([norm("enorm", inner.embed_tokens(torch.tensor([ids]))), norm("hnorm", states)], dim=2)
            turns = inner.rotary_emb(both, torch.arange(len(ids))[None])
            last = norm("final_layernorm", self.mtp(both @ self.added["eh_proj"].T, position_embeddings=turns)[:, -1:])
            ids.append(int(self.model.lm_head(last).argmax()))
            states = torch.cat([states, last], dim=1)
        return ids[-count:]


def write_folder(oracle, config, folder):
    """The oracle's weights become the dequantized ones."""
    stored = {name: each.clone() for name, each in oracle.tensors.items()}
    modules = {name.removesuffix(".weight"): each for name, each in oracle.tensors.items() if each.ndim == 2}
    left = ("word_embeddings", "mlp.gate", "eh_proj", *LEFT)
    modules = {name: each for name, each in modules.items() if not name.endswith(left)}
    details = config["quantization_config"]
    for module, own, meant in list(QUANTIZERS[details["quant_method"]](modules, details)):
        del stored[f"{module}.weight"]
        stored |= {f"{module}.{key}": each for key, each in own.items()}
        modules[module].copy_(meant)
    vision = ["model.visual.blocks.0.attn.qkv.weight", "linear_proj.0.weight"] if "text_config" in config else []
    save_in_files(stored, vision, folder)
    (folder / "config.json").write_text(json.dumps(config))
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def gguf_tensors(tensors):
    for name, tensor in tensors.items():
        layer = re.match(r"model\.layers\.(\d)\.", name)
        block, module = (f"blk.{layer[1]}.", name.split(".")[-2]) if layer else ("", name.removesuffix(".weight"))
        if name.endswith("A_log"):
            yield f"{block}ssm_a", tensor.exp()[:, None]
        elif name.endswith("_bias"):
            yield f"{block}{'ssm_dt' if name.endswith('dt_bias') else 'exp_probs_b'}.bias", tensor
        elif module.endswith("conv1d"):
            yield f"{block}ssm_conv1d_{module[0]}.weight", tensor[None]
        elif module == "g_proj":
            yield f"{block}{'attn_gate' if int(layer[1]) % 2 else 'ssm_g_a'}.weight", tensor
        elif module == "kv_b_proj":
            keys, values = tensor.unflatten(0, (5, -1)).split([24, 20], dim=1)
            yield from [(f"{block}attn_k_b.weight", keys.mT), (f"{block}attn_v_b.weight", values)]
        elif ".experts.0." in name:
            stack = [tensors[name.replace("experts.0", f"experts.{number}")] for number in range(8)]
            yield f"{block}{GGUF_NAMES[module]}_exps.weight", torch.stack(stack)
        elif ".experts." not in name:
            yield f"{block}{GGUF_NAMES[module]}{'_shexp' * ('shared' in name)}.weight", tensor


def write_gguf(oracle, path):
    keys = {
        "block_count": 4, "nextn_predict_layers": 1, "context_length": 2560, "embedding_length": 144,
        "feed_forward_length": 104, "attention.head_count": 5, "attention.head_count_kv": [0, 1, 0, 1],
        "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 6e6, "rope.dimension_count": 8,
        "attention.kv_lora_rank": 40, "attention.key_length_mla": 32, "attention.value_length_mla": 20,
        "ssm.conv_kernel": 4, "kda.head_dim": 12, "kda.safe_gate": True, "kda.gate_lower_bound": -5.0,
        "leading_dense_block_count": 1, "expert_count": 8, "expert_used_count": 3, "expert_group_count": 4,
        "expert_group_used_count": 2, "expert_gating_func": 2, "expert_shared_count": 2, "expert_weights_scale": 2.5,
        "expert_weights_norm": True, "expert_feed_forward_length": 32, "swiglu_clamp_exp": [0.0, 0.5, 0.0, 0.0],
        "swiglu_clamp_shexp": [0.0, 0.0, 0.75, 0.0], "rope.dimension_sections": [2, 1, 1, 0],
    }  # fmt: skip
    keys = {f"bailingmoe3.{key}": value for key, value in keys.items()} | tiny_gguf.tokenizer_keys()
    writer = gguf.GGUFWriter(path, "bailingmoe3")
    for key, value in (keys | {"tokenizer.ggml.pre": "bailingmoe2"}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in gguf_tensors(oracle.tensors):
        writer.add_tensor(name, tensor.contiguous().numpy())
    return tiny_gguf.finish(writer, path)


@pytest.fixture(scope="module", params=[*LAYOUTS, "gguf"])
def published(request, tmp_path_factory):
    oracle, folder = Oracle(), tmp_path_factory.mktemp("ling")
    if request.param == "gguf":
        return oracle, write_gguf(oracle, folder / "model.gguf")
    return oracle, write_folder(oracle, LAYOUTS[request.param], folder)


def logits_of(path, ranks=1, **options):
    with open_group(path, ranks, **options) as ranks:
        return score_on_ranks.score(ranks[0], score_on_ranks.SCHEDULES["decode"])


def test_published_weights_give_transformers_logits_on_two_ranks(published, dequantize_once, caplog):
    oracle, path = published
    expected = score_on_ranks.logits_of(oracle.model)
    torch.testing.assert_close(logits_of(path, 2, kernels="reference"), expected, atol=1e-3, rtol=0)
    assert "Skipping" not in caplog.text


def test_the_mtp_layer_drafts_with_latent_attention_and_no_clamps(published, dequantize_once):
    oracle, path = published
    prompt = score_on_ranks.SEQUENCES[1]
    engine = set_draft_lengths(open_rank(path, speculate="auto", kernels="reference").engine, [2])
    reply, guesses = drafts_of(engine, Submit(Key("a", 0, 0), prompt, Sampling(0, 10, temperature=0)))
    assert reply == tiny.greedy(oracle.model, prompt, 10) and len(guesses) > 3
    assert all(drafts == oracle.drafts((prompt + reply)[:known], len(drafts)) for known, drafts in guesses)


@pytest.mark.parametrize("options", [{"shard_cache": True}, {"cpu_experts": "all", "kernels": "reference"}], ids=str)
def test_transformers_own_names_load_and_its_logits_hold_with(tmp_path, options):
    model = tiny.random_model("ling")
    model.save_pretrained(tmp_path, save_original_format=False)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    torch.testing.assert_close(logits_of(tmp_path, 2, **options), score_on_ranks.logits_of(model), atol=1e-3, rtol=0)


def test_balancing_moves_no_factor_across_a_clamp(tmp_path):
    model = tiny.random_model("ling")
    powers = 2.0 ** (torch.arange(112) % 2 * 12 - 6)
    for layer in model.model.layers[1:]:  # Only the second has a clamp in its shared experts.
        layer.mlp.shared_experts.up_proj.weight.data *= powers[:, None]
        layer.mlp.shared_experts.down_proj.weight.data /= powers
    model.save_pretrained(tmp_path)
    source = Checkpoint(tmp_path)
    names = [f"model.layers.{layer}.mlp.shared_experts.up_proj.weight" for layer in (1, 2)]
    assert [torch.equal(BalancedSource(source).read(name), source.read(name)) for name in names] == [False, True]


def test_ling_3_flash_has_its_published_size():
    model = declared_model(transformers.BailingHybridConfig().to_dict())
    assert sum(weight.size for weight in weights_of(model).values()) == pytest.approx(124e9, rel=0.005)
    assert model.cache_spec("bfloat16").token_bytes == 7 * 576 * 2
    assert model.cache_spec("bfloat16", store=Store.STATES).page_bytes > 35 * 32 * 128 * 128 * 4


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"architectures": ["BailingMoeV2_5ForCausalLM"]}, "Ling 2.5"), ({"use_mla_nope": True}, "use_mla_nope")],
)
def test_relatives_with_the_same_model_type_are_refused(change, reason):
    with pytest.raises(StartupError, match=reason):
        declared_model(LAYOUTS["fp8"] | change)
