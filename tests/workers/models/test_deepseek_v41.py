"""DeepSeek V4.1 against llama.cpp's stored logits, and its Engram through hits, drafts and splits."""

import random

import gguf
import pytest
import score_on_ranks
import tiny
import tiny_gguf
import tiny_v41
import torch
from engines import flush, generate, open_rank, outputs_of, scored, set_draft_lengths
from groups import open_group

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.layers.engram.classes import classes_by_token
from latentserve.workers.layers.weight_spec import Role
from latentserve.workers.planning.layout import group_features
from latentserve.workers.planning.report import report
from latentserve.workers.planning.stages import split_model
from latentserve.workers.protocol.features import OVERLAP, resolve
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError

LIMITS = {"cache_tokens": 768, "max_num_seqs": 4, "max_num_batched_tokens": 192, "max_context": 256}
FLASH = {
    "vocab_size": 129280, "hidden_size": 5120, "moe_intermediate_size": 2304, "num_hidden_layers": 40,
    "num_attention_heads": 64, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1280, "o_lora_rank": 1024,
    "o_groups": 8, "n_routed_experts": 384, "num_experts_per_tok": 6, "sliding_window": 128, "index_head_dim": 128,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20, "kv_source_layer_ids": [2, 8, 14, 20], "index_topk": 512,
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048, "candidate_block_size": 8, "engram_layer_ids": [1, 14], "engram_n_heads": 8,
    "engram_num_embeddings": [384006168, 384016682], "engram_vocab_size": 16000000, "engram_head_dim": 256,
    "engram_compressed_vocab_size": 99092,
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v41.write(tmp_path_factory.mktemp("v41"))


def declared(**changes):
    return declared_model(tiny_v41.CONFIG | {"text_config": tiny_v41.TEXT | changes})


def check_logits(path, ranks, schedules, **options):
    with open_group(path, ranks, **LIMITS | options) as group:
        for schedule in schedules:
            found = score_on_ranks.score(group[0], score_on_ranks.SCHEDULES[schedule])
            torch.testing.assert_close(found[tiny_v41.KEPT], tiny_v41.expected(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "schedules", "options"),
    [
        (1, ["prefill", "decode"], {"kernels": "reference"}),
        (2, ["chunked", "decode"], {"kernels": "cpu"}),
        (3, ["chunked"], {"kernels": "reference"}),
        (3, ["decode"], {"kernels": "cpu", "pipeline_parallel": 3}),
        (3, ["chunked", "decode"], {"kernels": "cpu", "data_parallel_attention": True}),
    ],
)
def test_logits_match_llama_cpp(folder, ranks, schedules, options, dequantize_once, caplog):
    check_logits(folder, ranks, schedules, **options)
    assert "Skipping" not in caplog.text


def write_gguf(folder, path):
    """As the converter does, join the tables, multiply the gate's factors, and state the hashes' constants."""
    source = Checkpoint(folder)
    engrams = [layer.engram for layer in source.model.layers if layer.engram]
    first_rows = [0, engrams[0].table_rows]
    buckets = [
        (first + each.start, len(each)) for first, own in zip(first_rows, engrams, strict=True) for each in own.buckets
    ]
    keys = {
        "block_count": 7, "context_length": 2560, "embedding_length": 64, "attention.head_count": 4,
        "attention.layer_norm_rms_epsilon": 0.01, "attention.key_length": 32, "rope.dimension_count": 8,
        "attention.q_lora_rank": 48, "attention.output_group_count": 2, "attention.output_lora_rank": 32,
        "attention.sliding_window": 10, "attention.compress_ratios": tiny_v41.TEXT["compress_ratios"],
        "attention.compress_rope_freq_base": 160000.0, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 640, "attention.kv_source_layers": [1, 3, 4],
        "attention.indexer.source_layers": [1, 3, 4, 5], "attention.indexer.head_count": 32,
        "attention.indexer.key_length": 32, "attention.indexer.top_k": 12, "hash_layer_count": 0,
        "attention.indexer.candidate_source_layer": 4, "attention.indexer.candidate_top_k_blocks": 6,
        "attention.indexer.candidate_block_size": 4, "expert_count": 6, "expert_used_count": 2,
        "expert_feed_forward_length": 64, "expert_weights_scale": 1.5, "swiglu_clamp_exp": [0.75] * 7,
        "hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 3, "hyper_connection.epsilon": 0.01,
        "ple.layers": [1, 4], "ple.ngram_size": 4, "ple.heads_per_ngram": 2, "embedding_length_per_layer_input": 32,
        "ple.head_offsets": [start for start, _ in buckets], "ple.head_vocab_sizes": [size for _, size in buckets],
        "engram.token_map": classes_by_token(engrams[0].classes, source.tokenizer_file()).tolist(),
        "engram.pad_token_id": 2,
    }  # fmt: skip
    writer = gguf.GGUFWriter(path, "deepseek41")
    for key, value in ({f"deepseek41.{key}": each for key, each in keys.items()} | tiny_gguf.tokenizer_keys()).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    multipliers = [each for own in engrams for each in own.multipliers]
    writer.add_key_value(
        "deepseek41.ple.layer_multipliers", multipliers, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
    )
    parts = {}
    for name, weight in source.manifest.weights.items():
        is_table = weight.role is Role.MAPPED
        values = source.table(name)(range(weight.shape[0])) if is_table else dequantize(source.read(name)).float()
        parts.setdefault(weight.gguf, []).append(values)
    for name, own in parts.items():
        joined = own[0] * own[1] if "engram_gate" in name else torch.stack(own) if "_exps" in name else torch.cat(own)
        writer.add_tensor(name, joined.numpy())
    return tiny_gguf.finish(writer, path)


def test_its_gguf_gives_the_same_logits(folder, tmp_path):
    check_logits(write_gguf(folder, tmp_path / "model.gguf"), 2, ["chunked"], kernels="cpu")


def test_hits_and_rejected_drafts_equal_one_pass_when_free_memory_holds_nan(folder, tmp_path):
    """N-grams, pools and windows all reach back past the start of a chunk, of a draft and of a hit."""
    plain = open_rank(folder, **LIMITS)

    def start():
        options = LIMITS | {"speculate": "ngram", "spill_dir": str(tmp_path), "max_num_batched_tokens": 7}
        rank = open_rank(folder, **options)
        for store in rank.runner.stores.values():
            for buffer in store.buffers.values():
                buffer.rows.fill_(torch.nan)
        return set_draft_lengths(rank.engine, (5, 3, 5, 1))

    def run(engine, prompt, count, **sampling):
        sampling = Sampling(0, count, temperature=0, logprobs=tiny.VOCABULARY, **sampling)
        [outputs] = outputs_of(engine, [Submit(Key(str(len(prompt)), 0, 0), prompt, sampling)])
        reply = [token for output in outputs for token in output.tokens]
        found = [[value for _, value in sorted(score.likeliest)] for output in outputs for score in output.scores]
        tokens = prompt + reply[:-1]
        one_pass = BatchMetadata.of([Span(range(8), 0, len(tokens), count, state=0)])
        expected = score_on_ranks.compute(plain, one_pass, tokens).log_softmax(-1)
        torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)
        return reply, outputs[0].opening.cached

    engine, prompt = start(), random.Random(0).choices(range(3, tiny.VOCABULARY), k=45)
    reply, _ = run(engine, prompt, 30)
    prediction = tuple(token + (place % 7 == 6) for place, token in enumerate(reply))
    assert run(engine, prompt, 27, prediction=prediction) == (reply[:27], 32)
    assert engine.speculator.drafted > engine.speculator.accepted > 10
    assert run(engine, [*prompt, *reply[:27], 5], 4)[1] == 71
    flush(engine)
    assert run(start(), prompt, 4)[1] == 32


def test_dspark_drafts_on_the_lagging_stream_and_changes_no_reply(folder, tmp_path, caplog):
    own = {"num_nextn_predict_layers": 2, "dspark_block_size": 5, "dspark_noise_token_id": 299, "dspark_markov_rank": 8}
    own |= {"dspark_target_layer_ids": [4, 6], "dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 3}
    submit = Submit(Key("a", 0, 0), score_on_ranks.SEQUENCES[1], Sampling(0, 12, temperature=0))
    engine = set_draft_lengths(open_rank(tiny_v41.write(tmp_path, **own), speculate="auto", **LIMITS).engine, [5, 2])
    assert generate(engine, [submit]) == generate(open_rank(folder, **LIMITS).engine, [submit])
    assert engine.speculator.drafted > 20 and "Skipping" not in caplog.text


def test_bf16_with_an_fp8_cache_stays_close(folder):
    with open_group(folder, 1, **LIMITS, kv_cache_dtype="fp8", dtype="bfloat16") as [rank]:
        found = score_on_ranks.score(rank, score_on_ranks.SCHEDULES["decode"])[tiny_v41.KEPT]
    assert (found - tiny_v41.expected()).abs().median() < 0.1


def test_another_tokenizer_is_refused(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tiny_v41.write(tmp_path))
    with pytest.raises(StartupError, match=r"tables were made for 249 .* use the model's own tokenizer"):
        open_rank(tmp_path, **LIMITS)


def test_flash_has_its_published_sizes_and_engram_is_the_hosts():
    model = declared(**FLASH)
    tables = [layer.engram.buckets[-1].stop for layer in model.layers if layer.engram]
    assert tables == FLASH["engram_num_embeddings"]
    rows, problem = report(model, Options(tensor_parallel=8), 80 * 2**30, 3e12)
    assert problem is None and rows["total parameters"] == "552B"
    assert rows["cache bytes per token"].startswith("3,200;") and rows["host memory for Engram"].startswith("188.8 GiB")
    assert "Engram" in resolve(group_features(model, Options(), 1) | {OVERLAP})[OVERLAP]


def test_stages_begin_only_where_no_cache_is_shared():
    model = declared(**FLASH)
    assert [stage.stage.start for stage in split_model(model, Options(pipeline_parallel=6), 1)] == [0, 1, 2, 8, 14, 20]
    with pytest.raises(StartupError, match=r"has 6 layers that a stage can begin with, since .* share .* cache"):
        split_model(model, Options(pipeline_parallel=7), 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kv_source_layer_ids": [1, 3]}, "layer 4 has the compression ratio 1, but no source"),
        ({"index_source_layer_ids": [1, 4]}, "each layer that makes rows needs an indexer"),
        ({"candidate_source_layer_id": 3}, "the candidates' layer needs"),
        ({"candidate_block_size": 3}, "candidate_block_size must divide 16"),
        ({"candidate_topk_blocks": 3}, "the blocks must hold index_topk rows"),
        ({"engram_num_embeddings": [660, 863]}, "layer 4's Engram do not fit"),
        ({"gate_temp": 2}, "sets gate_temp to 2"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(change, reason):
    with pytest.raises(StartupError, match=reason):
        declared(**change)


@pytest.mark.slow
def test_the_triton_kernels_serve_it_in_the_interpreter(tmp_path):
    """The prompt has more blocks than are picked."""
    sizes = {"num_hidden_layers": 2, "compress_ratios": [1, 1], "kv_source_layer_ids": [0], "index_topk": 3}
    sizes |= {"index_source_layer_ids": [0, 1], "candidate_source_layer_id": 0, "candidate_topk_blocks": 2}
    sizes |= {"engram_layer_ids": [1], "engram_num_embeddings": [660], "candidate_block_size": 2}
    folder = tiny_v41.write(tmp_path, **sizes)
    small = {"max_context": 16, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    engines = (open_rank(folder, kernels=name, **small).engine for name in ("triton", "reference"))
    found, expected = (torch.tensor(scored(engine, list(range(9)))[1]) for engine in engines)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
