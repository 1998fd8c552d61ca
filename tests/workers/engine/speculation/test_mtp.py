"""--speculate mtp against transformers' MtpModel."""

import logging
import random
import shutil

import gguf
import pytest
import tiny
import tiny_gguf
import torch
from engines import flush, generate, open_rank, set_draft_lengths
from safetensors.torch import load_file, save_file
from speculating import as_mtp_layer, drafts_of, prediction_oracle
from transformers.cache_utils import MtpCache

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.executor import context as seat
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError

PROMPT = random.Random(0).choices(range(3, 300), k=50)
GREEDY = Submit(Key("a", 0, 0), PROMPT, Sampling(0, 40, temperature=0))
LIMITS = {"cache_tokens": 256, "max_num_seqs": 1, "max_num_batched_tokens": 32}


@torch.inference_mode()
def oracle_drafts(model, layer, tokens, count):
    """It has one layer, so a further draft goes through that again, with the layer's own last state."""
    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
    ids = list(tokens[1:])
    for _ in range(count):
        positions = torch.arange(1, len(ids) + 1)[None]
        cache = MtpCache(config=model.config.get_mtp_config())
        last = layer.forward_layer(0, states, positions, cache, input_ids=torch.tensor([ids]))[:, -1:]
        ids.append(int(layer.shared_head(last).argmax()))
        states = torch.cat([states, last], dim=1)
    return ids[-count:]


def check_against_the_oracle(folder, reply, guesses):
    oracle = prediction_oracle(folder)
    assert len(guesses) > 5
    for known, drafts in guesses:
        assert drafts == oracle_drafts(*oracle, (PROMPT + reply)[:known], len(drafts))


@pytest.mark.parametrize("model", ["v3", "glm", "v32", "glm5", "v3-fp8", "v3-awq"])
def test_drafts_are_the_oracles(predicting, model):
    rank = open_rank(predicting(model), speculate="auto", **LIMITS)
    assert rank.facts.speculate == "mtp"
    check_against_the_oracle(predicting(model), *drafts_of(set_draft_lengths(rank.engine, [0, 0, 1, 3]), GREEDY))


def test_drafts_are_the_oracles_when_the_layer_is_rounded_as_it_loads(predicting, tmp_path):
    folder = tiny.plain(predicting("v3-awq"))
    source = open_weights(folder, Options(quantization="int4"))
    weights = {name: dequantize(source.read(name)).contiguous() for name in load_file(folder / "model.safetensors")}
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    rank = open_rank(folder, speculate="mtp", quantization="int4", **LIMITS)
    assert rank.runner.drafter.decoder.merge.matrices[0].format.bits == 4
    check_against_the_oracle(tmp_path, *drafts_of(set_draft_lengths(rank.engine, [2]), GREEDY))


def test_drafts_are_the_oracles_from_a_gguf_file(tmp_path, dequantize_once):
    file = tiny_gguf.Draft("v3", ["Q4_0", "Q8_0"], num_hidden_layers=3)
    file.keys["deepseek2.nextn_predict_layers"] = 1
    hidden = file.model.config.hidden_size
    added = {name: 1 + torch.randn(hidden) / 5 for name in ("enorm", "hnorm", "shared_head.norm")}
    added["eh_proj"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM_DSA, 3)
    for name, tensor in added.items():
        file._store(names.get_name(f"model.layers.2.{name}.weight", [".weight"]), tensor)
    file.model.save_pretrained(tmp_path)
    as_mtp_layer(tmp_path, load_file(tmp_path / "model.safetensors"), added)
    rank = open_rank(file.write(tmp_path / "model.gguf"), speculate="auto", kernels="reference", **LIMITS)
    check_against_the_oracle(tmp_path, *drafts_of(set_draft_lengths(rank.engine, [2]), GREEDY))


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_are_the_oracles_after_a_long_pause_and_on_a_reused_prefix(predicting, overlap):
    engine = open_rank(predicting("v3"), speculate="mtp", **LIMITS).engine
    engine.overlap = overlap
    generate(set_draft_lengths(engine, [0]), [GREEDY])
    reply, guesses = drafts_of(set_draft_lengths(engine, [0, 2]), GREEDY)
    check_against_the_oracle(predicting("v3"), reply, guesses)


def test_a_spill_that_was_written_without_the_layer_is_a_hit_and_drafting_goes_on(predicting, tmp_path):
    plain = open_rank(predicting("v3"), spill_dir=str(tmp_path), **LIMITS).engine
    expected = generate(plain, [GREEDY])
    flush(plain)
    engine = set_draft_lengths(open_rank(predicting("v3"), speculate="mtp", spill_dir=str(tmp_path), **LIMITS).engine)
    engine.executor.runner.drafter.cache.buffers["kv"].rows.fill_(
        torch.nan
    )  # Rows that it never computed must not be read.
    launched, submit_plan = [], engine.submit
    engine.submit = lambda plan: launched.append(plan.chunks[0].start) or submit_plan(plan)
    assert generate(engine, [GREEDY]) == expected
    assert launched[0] == 48 and engine.speculator.accepted > 3


def test_without_a_usable_layer_auto_takes_ngrams_and_mtp_is_refused(checkpoint, caplog):
    assert open_rank(checkpoint("v3"), speculate="auto", **LIMITS).facts.speculate == "ngram" and not caplog.text
    with pytest.raises(StartupError, match="--speculate mtp needs an MTP layer"):
        open_rank(checkpoint("v3"), speculate="mtp")
    with caplog.at_level(logging.WARNING):  # This one has a single tensor of the layer.
        assert open_rank(checkpoint("kimi"), speculate="auto", **LIMITS).facts.speculate == "ngram"
    assert "MTP layer cannot be used" in caplog.text
    with pytest.raises(StartupError, match=r"cannot be used.*enorm"):
        open_rank(checkpoint("kimi"), speculate="mtp")


def test_where_only_the_model_fits_auto_takes_ngrams_and_mtp_is_refused(predicting, monkeypatch, caplog):
    options = Options(dtype="float32", **LIMITS)
    own = Footprint.of(read_model_spec(predicting("v3"), options), options, 0, 1)
    memory = (own.weight_bytes + own.tape_bytes + 256 * own.token_bytes) / 0.9 + 1000
    monkeypatch.setattr(seat, "free_host_memory", lambda: memory)
    assert open_rank(predicting("v3"), speculate="auto", **LIMITS).facts.speculate == "ngram"
    assert "too little room" in caplog.text
    with pytest.raises(StartupError, match=r"--speculate mtp needs .* GiB more"):
        open_rank(predicting("v3"), speculate="mtp", **LIMITS)
