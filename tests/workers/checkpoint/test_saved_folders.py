"""Folders as fine-tuning leaves them, written by the real savers. transformers, loading each, gives the logits."""

import json
import shutil

import pytest
import speculating
import tiny
import torch
from engines import generate, open_rank
from groups import open_group
from safetensors.torch import load_file, save_file, save_model
from score_on_ranks import SCHEDULES, logits_of, score

from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL = {"num_hidden_layers": 2}
TIED = SMALL | {"tie_word_embeddings": True}
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")  # peft warns of what these tests are about.


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("latentserve.workers.checkpoint.pickled.cache_folder", tmp_path_factory.getbasetemp)


def logits(folder, schedule="prefill", **options):
    return score(open_rank(folder, cache_tokens=256, **options), SCHEDULES[schedule])


def assert_as_in_transformers(found, folder):
    torch.testing.assert_close(found, logits_of(tiny.oracle(folder)), atol=1e-3, rtol=0)


def rewrite(path, change):
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path, {"format": "pt"})


def with_tensors(change, family="llama", **settings):
    def save(folder):
        tiny.write(family, folder, **SMALL | settings)
        rewrite(folder / SINGLE, change)

    return save


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"]))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return adapted


def merged_with_a_trained_head(folder):
    with_lora(tiny.random_model("llama", **TIED)).merge_and_unload().save_pretrained(folder)
    tiny.configure(folder, tie_word_embeddings=True)  # As older versions of peft leave it.


def trained_last_value(tensors):
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1, -1] += 1
    return tensors | {"lm_head.weight": head}


def only_the_head(folder):
    model = tiny.random_model("llama", **TIED)
    model.save_pretrained(folder)
    save_model(model, folder / SINGLE, {"format": "pt"})
    assert "model.embed_tokens.weight" not in load_file(folder / SINGLE)


def without_the_models_prefix(folder):
    tiny.random_model("llama", **TIED).model.save_pretrained(folder)
    tiny.configure(folder, architectures=["LlamaForCausalLM"])


def sharded(folder):
    tiny.random_model("llama", **SMALL).save_pretrained(folder, max_shard_size="150KB")


def retrained(folder):
    """Weights that are not those of `sharded`."""
    model = tiny.random_model("llama", **SMALL)
    model.model.norm.weight.data.neg_()
    model.save_pretrained(folder / "new")
    return folder / "new" / SINGLE


def single_file_beside_old_shards(folder):
    sharded(folder)
    shutil.move(retrained(folder), folder)


def single_file_beside_an_old_index(folder):
    single_file_beside_old_shards(folder)
    for path in folder.glob("model-*"):
        path.unlink()


def single_file_beside_a_backup(folder):
    tiny.write("llama", folder, **SMALL)
    shutil.move(retrained(folder), folder / "old.safetensors")


def index_with_wrong_and_absent_names(folder):
    sharded(folder)
    index = json.loads((folder / INDEX).read_text())
    names, files = zip(*index["weight_map"].items(), strict=True)
    index["weight_map"] = dict(zip(names, reversed(files), strict=True)) | {"gone.weight": files[0]}
    (folder / INDEX).write_text(json.dumps(index))


def tensor_in_two_shards(folder):
    sharded(folder)
    for number, path in enumerate(sorted(folder.glob("model-*"))):
        rewrite(path, lambda tensors, number=number: tensors | {"model.norm.weight": torch.full([80], number + 1.0)})


def file_named_by_the_config(folder):
    tiny.write("llama", folder, **SMALL)
    shutil.move(retrained(folder), folder / "final.safetensors")
    tiny.configure(folder, transformers_weights="final.safetensors")


def resized(folder):
    model = tiny.random_model("llama", **SMALL)
    model.resize_token_embeddings(307, mean_resizing=False)
    model.save_pretrained(folder)


def pickled(folder):
    model = tiny.random_model("llama", **TIED)
    model.save_pretrained(folder)
    (folder / SINGLE).unlink()
    torch.save(model.state_dict() | {"model.layers.0._extra_state": None}, folder / "pytorch_model.bin")


def configured(family, **changes):
    def save(folder):
        tiny.write(family, folder, **SMALL)
        tiny.configure(folder, **changes)

    return save


def mixed_dtypes(tensors):
    dtypes = [torch.float16, torch.bfloat16, torch.float64]
    return {name: tensor.to(dtypes[number % 3]) for number, (name, tensor) in enumerate(tensors.items())}


EXTRAS = {"v_head.summary.weight": torch.ones(1, 80), "model.layers.0.self_attn.q_proj.bias": torch.ones(80)}
EXTRAS |= {"model.layers.0.self_attn.mask": torch.ones(4, 4, dtype=torch.bool)}
FOLDERS = {
    "peft's merge with a trained head": merged_with_a_trained_head,
    "a head that differs in one value": with_tensors(trained_last_value, **TIED),
    "only the head of a tied model": only_the_head,
    "no prefix": without_the_models_prefix,
    "an extra prefix": with_tensors(lambda tensors: {f"model.{name}": each for name, each in tensors.items()}),
    "a single file beside old shards": single_file_beside_old_shards,
    "a single file beside an old index": single_file_beside_an_old_index,
    "a single file beside a backup": single_file_beside_a_backup,
    "an index with wrong and absent names": index_with_wrong_and_absent_names,
    "a tensor in two shards": tensor_in_two_shards,
    "transformers_weights": file_named_by_the_config,
    "a value head, a buffer and an undeclared bias": with_tensors(lambda tensors: tensors | EXTRAS),
    "mixed dtypes": with_tensors(mixed_dtypes),
    "resized embeddings": resized,
    "pytorch_model.bin": pickled,
    "settings that V2 ignores": configured("v2", rope_interleave=False, mlp_layer_types=["dense"] * 2),
    "a dense layer after a sparse one": lambda folder: tiny.write(
        "glm", folder, mlp_layer_types=["sparse", "dense", "sparse"]
    ),
    "a setting that V3.2 ignores": configured("v32", indexer_rope_interleave=True),
    "SiLU's other name": configured("llama", hidden_act="swish"),
    "dynamic rotary scaling": configured("qwen3", rope_scaling={"type": "dynamic", "factor": 2.0}),
    "settings that Qwen2 ignores": configured("qwen2", attention_bias=True, mlp_bias=True),
    "rope_scaling beside rope_parameters": configured("qwen3", rope_scaling={"type": "linear", "factor": 4.0}),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_gives_the_logits_that_transformers_gives(tmp_path, name):
    FOLDERS[name](tmp_path)
    assert_as_in_transformers(logits(tmp_path), tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "v3", "v3-plain"])
def test_attentions_biases_are_added_once_on_two_ranks(tmp_path, family):
    tiny.write(family, tmp_path, attention_bias=True, **SMALL)
    with open_group(tmp_path, 2, cache_tokens=256, kernels="reference") as ranks:
        assert_as_in_transformers(score(ranks[0], SCHEDULES["decode"]), tmp_path)
    assert_as_in_transformers(logits(tmp_path, "decode"), tmp_path)


@pytest.mark.parametrize("save", [merged_with_a_trained_head, only_the_head])
@pytest.mark.parametrize("stages", [1, 2])
def test_ranks_and_stages_use_the_stored_head(tmp_path, save, stages):
    save(tmp_path)
    with open_group(tmp_path, 2, cache_tokens=256, kernels="reference", pipeline_parallel=stages) as ranks:
        assert_as_in_transformers(score(ranks[0], SCHEDULES["prefill"]), tmp_path)


def test_a_trained_head_is_planned_and_quantized_as_if_the_config_declared_it(tmp_path):
    merged_with_a_trained_head(tmp_path)
    assert not read_model_spec(tmp_path, Options()).vocabulary.tied
    found = logits(tmp_path, quantization="int8")
    tiny.configure(tmp_path, tie_word_embeddings=False)
    assert torch.equal(found, logits(tmp_path, quantization="int8"))


def test_a_trained_head_is_used_though_the_plan_was_made_before_the_download(tmp_path, monkeypatch):
    merged_with_a_trained_head(folder := tmp_path / "model")
    shutil.copy(folder / "config.json", tmp_path)
    planned = read_model_spec(tmp_path, Options())
    assert planned.vocabulary.tied
    monkeypatch.setattr("latentserve.workers.rank.read_model_spec", lambda *_: planned)
    assert_as_in_transformers(logits(folder), folder)


@pytest.mark.parametrize("drafter", ["mtp", "model"])
def test_drafters_use_a_trained_head(tmp_path, drafter):
    folder = speculating.write_predicting("v3", tmp_path)
    tiny.configure(folder, tie_word_embeddings=True)
    rank = open_rank(folder, cache_tokens=256, speculate="mtp" if drafter == "mtp" else str(folder))
    assert not rank.runner.drafter.decoder.model.vocabulary.tied
    reply = generate(rank.engine, [Submit(Key("a", 0, 0), [5, 6, 7], Sampling(0, 6, temperature=0))])
    assert reply == [tiny.greedy(tiny.oracle(folder), [5, 6, 7], 6)]


def test_a_head_in_its_own_shard_is_in_the_fingerprint_only_if_it_differs(tmp_path):
    def source_with(head):
        save_file({"lm_head.weight": head}, tmp_path / "head.safetensors")
        return open_weights(tmp_path, Options())

    tiny.write("llama", tmp_path, **TIED)
    embedding = load_file(tmp_path / SINGLE)["model.embed_tokens.weight"]
    tied = open_weights(tmp_path, Options()).fingerprint(True, bool)
    files = {"model.norm.weight": SINGLE, "lm_head.weight": "head.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    assert source_with(embedding).model.vocabulary.tied
    copy, *trained = (source_with(embedding + change).fingerprint(True, bool) for change in (0, 1, 2))
    assert copy == tied and len({tied, *trained}) == 3


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


def pickled_code(folder):
    pickled(folder)
    torch.save({"model.norm.weight": RunsCode()}, folder / "pytorch_model.bin")


def adapter(folder):
    with_lora(tiny.random_model("llama", **SMALL)).save_pretrained(folder, save_embedding_layers=False)


def adapter_beside_its_base(folder):
    tiny.write("llama", folder, **SMALL)
    adapter(folder)


def unknown_tensor_of_a_quantized_matrix(folder):
    tiny.write("qwen3-fp8", folder, **SMALL)
    extra = {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(200)}
    rewrite(min(folder.glob("*.safetensors")), lambda tensors: tensors | extra)


REFUSED = {
    "lacks the tensor lm_head.weight": with_tensors(
        lambda all: {k: v for k, v in all.items() if k != "lm_head.weight"}
    ),
    r"has the shape \[300, 80\]": configured("llama", vocab_size=307),
    "outside that folder": configured("llama", transformers_weights="../model.safetensors"),
    "code is never run": pickled_code,
    "peft adapter for": adapter,
    "Move the adapter_": adapter_beside_its_base,
    "pre_quant_scale.* no place": unknown_tensor_of_a_quantized_matrix,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_folder_that_cannot_be_served_correctly_is_refused_by_its_cause(tmp_path, message):
    REFUSED[message](tmp_path)
    with pytest.raises(StartupError, match=message):
        prepare(Options(str(tmp_path)), weights=True)
