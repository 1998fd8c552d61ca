"""New weights in a running group, against a fresh start with those weights and against transformers."""

import contextlib
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import tiny_k3
import tiny_v41
import tiny_vision
import torch
from engines import call_from_thread, open_rank, outputs_of, scored
from groups import open_group
from safetensors.torch import load_file, save_file
from speculating import write_predicting

from latentserve.kernels.cpu.results import MAPPED_BYTES
from latentserve.workers.protocol.messages import Key, Refusal, Sampling, Submit
from latentserve.workers.protocol.weight_group import WeightGroup
from latentserve.workers.updates import in_place, sleep

PROMPT = list(range(5, 45))


def call(rank, method, *arguments):
    return call_from_thread(rank.engine, rank.trainer.call, method, *arguments)


def trained(name, only=""):
    model = tiny.random_model(name)
    with torch.no_grad():
        for own, weight in model.named_parameters():
            if only in own:
                weight.mul_(1 + torch.randn_like(weight) / 4)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def fresh_scores(folder, size=1, **options):
    with open_group(folder, size, **options) as group:
        return scored(group[0].engine, PROMPT)


@contextlib.contextmanager
def trainer_of(group):
    """Gives a function that sends tensors, by name, in one call."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": len(group) + 1}
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(WeightGroup, "127.0.0.1", port, 0, len(group) + 1, "gloo", 60, "127.0.0.1")
        call(group[0], "join", info | {"backend": "gloo"})
        own = joining.result()

        def send(tensors, dies=False):
            work = own.close if dies else lambda: [own.broadcast(each.detach()) for each in tensors.values()]
            sending = thread.submit(work)
            dtypes, shapes = zip(*((str(each.dtype), list(each.shape)) for each in tensors.values()), strict=True)
            try:
                call(group[0], "receive", list(tensors), dtypes, shapes)
            finally:
                sending.result()

        yield send
        call(group[0], "leave")


def is_refused(rank):
    [[output]] = outputs_of(rank.engine, [Submit(Key("refused", 0, 0), PROMPT, Sampling(0, 1))])
    return output.finish == "error"


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("v3", 1, {"dtype": "bfloat16"}),
        ("v3", 2, {"tensor_parallel": 2, "quantization": "int8"}),
        ("youtu", 2, {"pipeline_parallel": 2}),
        ("glm5-next", 3, {"tensor_parallel": 3}),
        pytest.param(
            "v3",
            2,
            {"tensor_parallel": 2, "data_parallel_attention": True, "enable_lora": True},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "v3", 1, {"kernels": "reference", "cpu_experts": 1, "quantization": "int4"}, marks=pytest.mark.slow
        ),
        pytest.param("qwen2", 4, {"tensor_parallel": 2, "pipeline_parallel": 2}, marks=pytest.mark.slow),
        *(pytest.param(name, 1, {}, marks=pytest.mark.slow) for name in ("glm5", "ling", "minicpm3", "qwen3")),
    ],
)
def test_tensors_sent_in_parts_give_the_bits_of_a_fresh_load(tmp_path, name, size, options):
    old, model = tiny.write(name, tmp_path / "old"), trained(name)
    tensors = list(model.state_dict().items())
    with open_group(old, size, training_api=True, **options) as group, trainer_of(group) as send:
        before, graphs = scored(group[0].engine, PROMPT), group[0].runner.graphs
        for part in (tensors[0::2], tensors[1::2]):  # Each update has a half of most fused matrices.
            call(group[0], "begin")
            send(dict(part[:3]))
            send(dict(part[3:]))
            call(group[0], "finish")
        after = scored(group[0].engine, PROMPT)
        assert group[0].runner.graphs is graphs
    assert before != after == fresh_scores(saved(model, tmp_path / "new"), size, **options)


def test_a_folder_gives_the_log_probabilities_of_transformers_and_may_then_be_deleted(tmp_path):
    model = trained("v3").eval()
    rank = open_rank(tiny.write("v3", tmp_path / "old"), training_api=True)
    first = scored(rank.engine, PROMPT)
    call(rank, "load", str(saved(model, tmp_path / "new")))
    shutil.rmtree(tmp_path / "new")
    call(rank, "sleep", 2)
    call(rank, "wake")
    cached, scores = scored(rank.engine, PROMPT)
    expected = model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert cached == 0
    torch.testing.assert_close(torch.tensor(scores[0]), expected, atol=1e-3, rtol=0)
    call(rank, "load", None)
    assert scored(rank.engine, PROMPT) == first


def test_discarded_weights_are_not_woken_from_files_that_were_written_over(tmp_path):
    rank = open_rank(folder := tiny.write("v3", tmp_path), training_api=True)
    before = scored(rank.engine, PROMPT)
    first = call(rank, "load", str(folder))
    call(rank, "sleep", 2)
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(Refusal, match="have been written to"):
        call(rank, "wake")
    call(rank, "wake", ["weights"])
    assert is_refused(rank)
    assert call(rank, "load", str(folder)) == (first[0], [10**9]) != first
    call(rank, "wake")
    assert scored(rank.engine, PROMPT) == before


@pytest.mark.parametrize("stages", [1, 2])
def test_an_mtp_layer_is_updated_and_outlives_a_folder_that_has_none(tmp_path, stages):
    old, new = (write_predicting("v3", tmp_path / name) for name in ("old", "new"))
    for path in new.glob("*.safetensors"):
        tensors = {name: each * (1 + torch.randn_like(each) / 8) for name, each in load_file(path).items()}
        save_file(tensors, path, metadata={"format": "pt"})
    options = {"speculate": "mtp", "pipeline_parallel": stages}

    def weights_of(rank):
        held = in_place.leaves(rank.runner.drafter.decoder)
        return {path: each for path, each in held if torch.is_tensor(each) and not path.endswith(("states", "given"))}

    with open_group(old, stages, training_api=True, **options) as group, open_group(new, stages, **options) as fresh:
        call(group[0], "load", str(new))
        torch.testing.assert_close(weights_of(group[0]), weights_of(fresh[0]), atol=0, rtol=0)
        call(group[0], "load", str(without := saved(trained("v3"), tmp_path / "without")))
        scores = scored(group[0].engine, PROMPT)
    torch.testing.assert_close(scores, fresh_scores(without), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3-fp8", "v3-desc-act", "v4", "v41", "k3"])
def test_a_published_checkpoint_is_the_same_after_it_was_discarded_and_loaded_again(tmp_path, name):
    folder = tiny_v41.write(tmp_path) if name == "v41" else (tiny_k3 if name == "k3" else tiny).write(name, tmp_path)
    rank = open_rank(folder, training_api=True)
    before = scored(rank.engine, PROMPT)
    call(rank, "sleep", 2)
    call(rank, "load", str(folder))
    call(rank, "wake")
    assert scored(rank.engine, PROMPT) == before


def test_what_cannot_be_applied_is_refused_by_name_and_changes_nothing(tmp_path):
    norm = "model.norm.weight"
    good = {norm: trained("v3").state_dict()[norm]}
    with open_group(tiny.write("v3", tmp_path / "old"), 1, training_api=True) as group, trainer_of(group) as send:
        rank = group[0]
        _, before = scored(rank.engine, PROMPT)
        with pytest.raises(Refusal, match="differs from the served model in its layers"):
            call(rank, "load", str(tiny.write("v2-lite", tmp_path / "other")))
        with pytest.raises(Refusal, match="Cannot read"):
            call(rank, "load", str(tmp_path / "missing"))
        for tensors, dies, reason in [
            ({"model.nothing.weight": torch.ones(2)} | good, False, "has no tensor model.nothing.weight"),
            ({norm: torch.ones(2)}, False, r"has the shape \[2\]"),
            ({norm: good[norm].int()}, False, "cannot be sent as torch.int32"),
            (good, True, "Rank 0 failed"),
        ]:
            call(rank, "begin")
            send(good)
            with pytest.raises(Refusal, match=reason):
                send(tensors, dies)
            with pytest.raises(Refusal, match="refused or lost"):
                call(rank, "finish")
        assert scored(rank.engine, PROMPT)[1] == before


def test_a_write_that_fails_on_one_rank_never_leaves_a_mixture_serving(tmp_path, monkeypatch):
    new, overwrite, failures = saved(trained("v3"), tmp_path / "new"), in_place.overwrite, []

    def failing(live, fresh, title):
        if title == "layer 1" and live.mixer.ranks.rank == 1 and failures:
            raise failures.pop()
        overwrite(live, fresh, title)

    monkeypatch.setattr(in_place, "overwrite", failing)
    with open_group(tiny.write("v3", tmp_path / "old"), 2, training_api=True, tensor_parallel=2) as (rank, _):
        before = scored(rank.engine, PROMPT)
        failures.append(MemoryError())
        with pytest.raises(Refusal, match=r"Rank 1 failed.*'invalid'"):
            call(rank, "load", str(new))
        assert scored(rank.engine, PROMPT) == before
        failures += [MemoryError(), MemoryError()]
        with pytest.raises(Refusal, match=r"Going back failed.*'failed'"):
            call(rank, "load", str(new))
        assert is_refused(rank)
        call(rank, "load", None)
        assert scored(rank.engine, PROMPT) == before


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_sleep_frees_memory_and_waking_restores_service(tmp_path, monkeypatch, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(sleep, "is_on_device", lambda storage: storage.resizable())
    rank = open_rank(tiny.write("v3", tmp_path), training_api=True, kernels="reference" if as_on_a_gpu else "cpu")
    before = scored(rank.engine, PROMPT)
    head = rank.runner.decoder.head.linear.matrices[0].data
    for level in (1, 2):
        call(rank, "sleep", level)
        if as_on_a_gpu:
            assert head.untyped_storage().nbytes() == 0
        else:
            assert bool(head.flatten()[:1024].any()) == (level == 1)
        assert not any(rows.flatten()[:1024].any() for rows in sleep.cache_tensors([rank.runner]))
        call(rank, "wake", ["weights"])
        assert is_refused(rank)
        call(rank, "wake", ["kv_cache"])
        assert scored(rank.engine, PROMPT) == before


def test_sleep_frees_what_the_cpu_kernels_keep_between_steps(tmp_path):
    rank = open_rank(tiny.write("v3", tmp_path), training_api=True, kernels="cpu")
    before, kernels = scored(rank.engine, PROMPT), rank.runner.kernels
    kernels.scratch.numpy().fill(1)
    kernels.results.new(MAPPED_BYTES // 4).fill_(1)
    call(rank, "sleep", 1)
    assert kernels.scratch[0] == 0 and kernels.results.free[0][:4] == bytes(4)
    call(rank, "wake")
    assert scored(rank.engine, PROMPT) == before


@pytest.mark.parametrize("family", ["kimi_k25", "mistral3"])
def test_a_vision_tower_follows_tensors_and_folders_and_survives_a_refusal(tmp_path, family):
    old, new, data = tmp_path / "old", tmp_path / "new", tiny_vision.picture(30, 20)
    old.mkdir()
    model = tiny.oracle(tiny_vision.write(family, old))
    sent = {name: 1.5 * each for name, each in model.state_dict().items() if "q_proj" in name and "vision" in name}
    model.load_state_dict(sent, strict=False)
    model.save_pretrained(shutil.copytree(old, new))
    with open_group(old, 1, training_api=True) as group, trainer_of(group) as send:
        tower, fingerprints = group[0].tower, []

        def check(folder):
            (part,) = tower.preprocess(data)
            torch.testing.assert_close(tower.encode(part), tiny_vision.rows(folder, data), atol=1e-4, rtol=0)
            fingerprints.append(tower.fingerprint)

        call(group[0], "begin")
        send(sent)
        call(group[0], "finish")
        check(new)
        call(group[0], "begin")
        send({min(sent): torch.zeros(3, 3)})
        with pytest.raises(Refusal, match="has the shape"):
            call(group[0], "finish")
        check(new)
        call(group[0], "load", None)
        check(old)
        call(group[0], "load", str(new))
        check(new)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2] != fingerprints[3]
