"""GLM-5.3-Flash as its publisher and llama.cpp store it, against transformers. test_parity.py has the rest."""

import json
import re

import gguf
import pytest
import score_on_ranks
import tiny
import tiny_gguf
import torch
import torch.nn.functional as F
from engines import flush, generate, open_rank, outputs_of, scored, set_draft_lengths
from groups import open_group
from published import save_in_files
from quantizers import QUANTIZERS
from shapes import FP8, format_named, weights_of
from speculating import drafts_of

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.balanced import BalancedSource
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

pytestmark = pytest.mark.skipif("glm5-next" in tiny.UNWRITABLE, reason="This transformers lacks GLM-5.3-Flash.")

HIDDEN = 144
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": 32, "indexer_types": ["full"] * 4}
TEXT = tiny.COMMON | tiny.CONFIGS["glm5-next"][1] | SIZES
TEXT |= {"layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2}
CONFIG = TEXT | {key: each[:3] for key, each in TEXT.items() if key.endswith("_types")}
CONFIG |= {"model_type": "glm5_next_text", "num_hidden_layers": 3, "num_nextn_predict_layers": 1}
# The publisher leaves KDA, the indexer and `kv_b_proj` unquantized.
IN_FP8 = r".*(mlp\..*_proj|[13]\.self_attn\.(q_._proj|kv_a_proj_with_mqa|o_proj))\.weight"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": []}
SCHEMES = {"fp8": (FP8["quantization_config"], IN_FP8), "nvfp4": (NVFP4, r".*\.experts\..*")}
GGUF_NAMES = {
    "f_a_proj": "ssm_f_a", "f_b_proj": "ssm_f_b", "g_a_proj": "ssm_g_a", "g_b_proj": "ssm_g_b", "b_proj": "ssm_beta",
    "o_norm": "ssm_norm", "index_kpool_compress_gate": "indexer_compressor_gate",
    "index_kpool_compress_ape": "indexer_compressor_ape",
}  # fmt: skip


class Oracle:
    """transformers' model of three layers. The blocks of a fourth, on a plain stream, are its MTP layer."""

    def __init__(self):
        self.model = tiny.random_model("glm5-next", **TEXT)
        self.inner = self.model.model.language_model
        self.added = {name: 1 + torch.randn(HIDDEN) / 5 for name in ("enorm", "hnorm", "shared_head.norm")}
        self.added["eh_proj"] = torch.randn(HIDDEN, 2 * HIDDEN) / 12
        self.tensors = dict(self._published())
        self.mtp = self.inner.layers.pop(3)

    def _published(self):
        """Views of the weights, under the publisher's names for the text model."""
        yield "lm_head.weight", self.model.lm_head.weight.data
        yield from ((f"model.layers.3.{name}.weight", each) for name, each in self.added.items())
        for name, tensor in self.inner.state_dict(prefix="model.").items():
            name = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", name).replace("forget_gate.", "")
            stem, _, last = name.rpartition(".")
            if stem.endswith("conv1d"):
                for part, own in zip("qkv", tensor.chunk(3), strict=True):
                    yield name.replace("conv1d", f"{part}_conv1d"), own
            elif stem.endswith(".experts"):
                parts = ["gate", "up"] if last == "gate_up_proj" else ["down"]
                for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                    yield from ((f"{stem}.{number}.{part}_proj.weight", own) for number, own in enumerate(stack))
            elif ".3.hc_" not in name:
                yield name, tensor

    @torch.inference_mode()
    def drafts(self, tokens, count):
        def norm(name, x):
            return F.rms_norm(x, [HIDDEN], self.added[name], TEXT["rms_norm_eps"])

        layer, ids = self.mtp, list(tokens[1:])
        states = self.inner(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            embedded = self.inner.embed_tokens(torch.tensor([ids]))
            x = torch.cat([norm("enorm", embedded), norm("hnorm", states)], dim=2) @ self.added["eh_proj"].T
            x += layer.self_attn(layer.input_layernorm(x), torch.arange(len(ids) + 1)[None])[0]
            last = norm("shared_head.norm", x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]
            ids.append(int(self.model.lm_head(last).argmax()))
            states = torch.cat([states, last], dim=1)
        return ids[-count:]


def write_folder(oracle, folder, details=None, quantized=""):
    """The oracle's weights become the dequantized ones."""
    stored = {name: each.clone() for name, each in oracle.tensors.items()}
    modules = {name[:-7]: each for name, each in oracle.tensors.items() if re.fullmatch(quantized, name)}
    for module, own, meant in list(QUANTIZERS[details["quant_method"]](modules, details)) if details else []:
        del stored[f"{module}.weight"]
        stored |= {f"{module}.{key}": each for key, each in own.items()}
        modules[module].copy_(meant)
    stored = {name.replace("model.", "model.language_model."): each for name, each in stored.items()}
    save_in_files(stored, ["model.visual.blocks.0.attn.qkv.weight"], folder)
    config = {"model_type": "glm5_next", "text_config": CONFIG, "quantization_config": details}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def gguf_tensors(tensors):
    common = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, 4)
    for name, tensor in tensors.items():
        block = re.sub(r"model\.layers(\.\d\.).*", r"blk\1", name)
        module = name.removesuffix(".weight").split(".")[-1]
        if module == "A_log":
            yield f"{block}ssm_a", -tensor.exp()
        elif module.endswith("_bias"):
            yield f"{block}{'ssm_dt' if module == 'dt_bias' else 'exp_probs_b'}.bias", tensor
        elif module.endswith("conv1d"):
            yield f"{block}ssm_conv1d_{module[0]}.weight", tensor[None]
        elif module == "kv_b_proj":
            keys, values = tensor.unflatten(0, (5, -1)).split([24, 20], dim=1)
            yield from [(f"{block}attn_k_b.weight", keys.mT), (f"{block}attn_v_b.weight", values)]
        elif module in ("q_proj", "k_proj", "v_proj"):
            yield f"{block}attn_{module[0]}.weight", tensor
        elif module in GGUF_NAMES or module.startswith("hc_"):
            yield f"{block}{GGUF_NAMES.get(module, module)}.weight", tensor
        elif ".experts.0." in name:
            stack = [tensors[name.replace("experts.0", f"experts.{number}")] for number in range(8)]
            yield f"{block}ffn_{module.removesuffix('_proj')}_exps.weight", torch.stack(stack)
        elif ".experts." not in name:
            yield common.get_name(name, [".weight", ".bias"]), tensor


def write_gguf(oracle, path):
    keys = {
        "block_count": 4, "nextn_predict_layers": 1, "context_length": 2560, "embedding_length": HIDDEN,
        "feed_forward_length": 104, "attention.head_count": 5, "attention.head_count_kv": [0, 1, 0, 1],
        "attention.layer_norm_rms_epsilon": 1e-3, "rope.dimension_count": 0, "attention.q_lora_rank": 36,
        "attention.kv_lora_rank": 40, "attention.key_length_mla": 24, "attention.value_length_mla": 20,
        "ssm.conv_kernel": 4, "kda.head_dim": 12, "kda.gate_lower_bound": -5.0, "attention.indexer.head_count": 35,
        "attention.indexer.key_length": 22, "attention.indexer.top_k": 24, "attention.indexer.kpool": 4,
        "attention.indexer.types": [True] * 3, "hyper_connection.count": 4, "hyper_connection.epsilon": 1e-2,
        "hyper_connection.sinkhorn_iterations": 3, "leading_dense_block_count": 1, "expert_count": 8,
        "expert_used_count": 3, "expert_shared_count": 2, "expert_weights_scale": 2.5, "expert_weights_norm": True,
        "expert_feed_forward_length": 32, "swiglu_clamp_exp": [0.75] * 4, "swiglu_clamp_shexp": [0.75] * 4,
    }  # fmt: skip
    writer = gguf.GGUFWriter(path, "glm5-next")
    for key, value in ({f"glm5-next.{key}": each for key, each in keys.items()} | tiny_gguf.tokenizer_keys()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in gguf_tensors(oracle.tensors):
        writer.add_tensor(name, tensor.contiguous().numpy())
    return tiny_gguf.finish(writer, path)


@pytest.fixture(scope="module", params=[*SCHEMES, "gguf"])
def published(request, tmp_path_factory):
    oracle, folder = Oracle(), tmp_path_factory.mktemp("glm5-next")
    if request.param == "gguf":
        return oracle, write_gguf(oracle, folder / "model.gguf")
    return oracle, write_folder(oracle, folder, *SCHEMES[request.param])


def check_logits(model, path, ranks=1, **options):
    with open_group(path, ranks, **options) as ranks:
        found = score_on_ranks.score(ranks[0], score_on_ranks.SCHEDULES["decode"])
    torch.testing.assert_close(found, score_on_ranks.logits_of(model), atol=1e-3, rtol=0)


def test_published_weights_give_transformers_logits_on_two_ranks(published, dequantize_once, caplog):
    oracle, path = published
    check_logits(oracle.model, path, 2, kernels="reference")
    assert "Skipping" not in caplog.text


def test_the_mtp_layer_drafts_with_pooled_attention_on_a_plain_stream(published, dequantize_once):
    """Nearly every draft is rejected, so both caches take back tokens across the edges of pools."""
    oracle, path = published
    prompt = score_on_ranks.SEQUENCES[1]
    kernels = "cpu" if path.suffix == ".gguf" else "reference"
    engine = set_draft_lengths(open_rank(path, speculate="auto", kernels=kernels).engine, [2, 5])
    reply, guesses = drafts_of(engine, Submit(Key("a", 0, 0), prompt, Sampling(0, 10, temperature=0)))
    assert reply == tiny.greedy(oracle.model, prompt, 10) and len(guesses) > 3
    assert all(drafts == oracle.drafts((prompt + reply)[:known], len(drafts)) for known, drafts in guesses)


def test_drafting_goes_on_after_a_hit_in_a_spill_that_lacks_the_mtp_layer(tmp_path):
    """The layer's pooled keys and its ring begin as garbage, which may change its choices but not its sums."""
    options = {"spill_dir": str(tmp_path / "spill"), "cache_tokens": 256, "max_num_seqs": 1}
    (tmp_path / "model").mkdir()
    folder = write_folder(Oracle(), tmp_path / "model")
    submit = Submit(Key("a", 0, 0), score_on_ranks.SEQUENCES[0][:61], Sampling(0, 10, temperature=0))
    expected = generate(plain := open_rank(folder, **options).engine, [submit])
    flush(plain)
    rank = open_rank(folder, speculate="mtp", **options)
    drafter = rank.runner.drafter
    for state in drafter.cache.layers[0].values():
        state.fill_(torch.nan)
    [outputs] = outputs_of(set_draft_lengths(rank.engine, [3]), [submit])
    assert [[token for output in outputs for token in output.tokens]] == expected
    assert outputs[0].opening.cached == 48 and rank.engine.load().drafted_tokens > 0
    assert drafter.decoder.states.isfinite().all()


@pytest.mark.parametrize(("pool", "streams"), [(1, 1), (2, 3), (16, 2)])
def test_transformers_own_names_load_with_other_pools_and_streams(tmp_path, pool, streams):
    model = tiny.random_model("glm5-next", index_kpool=pool, index_topk=32, hc_mult=streams)
    model.save_pretrained(tmp_path, save_original_format=False)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    check_logits(model, tmp_path)


def test_what_indexer_types_says_of_a_layer_of_kda_has_no_effect(tmp_path):
    folder = tiny.write("glm5-next", tmp_path, indexer_types=["shared", "full", "shared", "shared"])
    check_logits(tiny.oracle(folder), folder)


@pytest.mark.slow
def test_the_triton_kernels_serve_it_in_the_interpreter(tmp_path):
    """The reply passes the index's size, and finishes a pool."""
    layers = {key: each[:2] for key, each in TEXT.items() if key.endswith("_types")}
    folder = tiny.write("glm5-next", tmp_path, **layers, num_hidden_layers=2, index_topk=4)
    prompt = list(range(10))
    engine = open_rank(folder, kernels="triton", max_num_seqs=1).engine
    [found] = generate(engine, [Submit(Key("a", 0, 0), prompt, Sampling(0, 4, temperature=0))])
    assert found == tiny.greedy(tiny.oracle(folder), prompt, 4)


def test_an_fp8_cache_holds_pooled_keys(checkpoint):
    prompt = score_on_ranks.SEQUENCES[0]
    ranks = (open_rank(checkpoint("glm5-next"), kv_cache_dtype="fp8", kernels=each) for each in ("reference", "cpu"))
    plain, native = (torch.tensor(scored(rank.engine, prompt)[1][0]) for rank in ranks)
    exact = score_on_ranks.logits_of(tiny.oracle(checkpoint("glm5-next")))[149].log_softmax(-1)
    assert (plain - native).abs().mean() < (plain - exact).abs().mean() / 3 < 0.1


def test_balancing_the_channels_for_quantization_changes_no_logit(tmp_path):
    oracle = Oracle()
    powers = 2.0 ** (torch.arange(HIDDEN) % 2 * 8 - 4)
    for name, tensor in oracle.tensors.items():
        if re.search(r"(input|attention)_layernorm", name):
            tensor.mul_(powers)
        elif tensor.ndim == 2 and tensor.shape[1] == HIDDEN and re.search(r"\.(self_attn|mlp)\.", name):
            tensor.div_(powers)
    expected = score_on_ranks.logits_of(oracle.model)
    source = BalancedSource(Checkpoint(write_folder(oracle, tmp_path)))
    for name, tensor in oracle.tensors.items():
        tensor.copy_(dequantize(source.read(name)).view(tensor.shape))
    assert all(oracle.tensors[f"model.layers.{layer}.input_layernorm.weight"].max() < 8 for layer in range(3))
    torch.testing.assert_close(score_on_ranks.logits_of(oracle.model), expected, atol=1e-3, rtol=0)


def test_glm_5_3_flash_has_its_published_size():
    model = declared_model({"model_type": "glm5_next", "text_config": {"index_kpool": 4}} | FP8)
    with_mtp = [*weights_of(model).values(), *by_name(model.mtp_weights()).values()]
    assert sum(weight.size for weight in with_mtp) == pytest.approx(321e9, rel=0.002)
    assert model.cache_spec("bfloat16").token_bytes == 11_968
    assert not format_named(model, "model.layers.3.self_attn.indexer.index_kpool_compress_gate")


def test_a_config_without_a_text_config_is_the_text_models():
    assert declared_model(CONFIG | {"model_type": "glm5_next"}) == declared_model(CONFIG)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"index_kpool": 3}, "index_kpool to 3; it must divide 16"),
        ({"index_kpool_always_select_tail": False}, "always_select_tail to False"),
        ({"indexer_types": ["full", "shared", "full"]}, "must follow another sparse layer"),
        ({"layer_types": ["linear_attention"] * 3}, "only linear attention"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(change, reason):
    with pytest.raises(StartupError, match=reason):
        declared_model(CONFIG | change)
