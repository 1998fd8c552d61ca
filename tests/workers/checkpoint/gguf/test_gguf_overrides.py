"""Metadata that a file lacks or that changes the answer, and `--override-kv`."""

import copy
import json
from pathlib import Path

import pytest
from tiny_gguf import Draft

from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.inspection import planned_model, prepare
from latentserve.workers.models.registry import gguf_config
from latentserve.workers.protocol.startup import Options, StartupError

pytestmark = pytest.mark.usefixtures("own_cache")
LONG = {"deepseek2.context_length": 8192}
EXPERTS = "deepseek2.expert_used_count"


@pytest.fixture(scope="module")
def v3():
    return Draft("v3", ["Q8_0"])


@pytest.fixture
def write(v3, tmp_path):
    """Writes a file with some keys changed, or left out for None."""

    def write_with(keys, name="model.gguf", original=v3, architecture=None):
        draft = copy.copy(original)
        draft.architecture = architecture or original.architecture
        renamed = {key.replace(original.architecture, draft.architecture): value for key, value in draft.keys.items()}
        draft.keys = {key: value for key, value in (renamed | keys).items() if value is not None}
        return draft.write(tmp_path / name)

    return write_with


def start(path, *overrides, **options):
    return prepare(Options(str(path), override_kv=overrides, **options), weights=True)


def start_as_advised(path, value=None):
    """With the `--override-kv` that the refusal names."""
    with pytest.raises(StartupError, match="--override-kv ") as caught:
        start(path)
    advice = str(caught.value).split("--override-kv ")[1].split()[0].rstrip(".,")
    return start(path, advice.replace("KIND", value or ""))


@pytest.mark.parametrize("override", [f"{EXPERTS}=int:1", f"{EXPERTS}=1"])
def test_an_override_reaches_the_plan_the_ranks_and_the_fingerprint(write, override):
    path = write({})
    plain, changed = Options(str(path)), Options(str(path), override_kv=(override,))
    assert planned_model(plain).layers[-1].mlp.routing.chosen > 1
    models = planned_model(changed), open_weights(path, changed).model
    assert [model.layers[-1].mlp.routing.chosen for model in models] == [1, 1]
    of_tokenizer = Options(str(path), override_kv=("tokenizer.ggml.add_bos_token=bool:true",))
    assert len({open_weights(path, each).fingerprint(False, bool) for each in (plain, changed, of_tokenizer)}) == 3


def test_overrides_of_every_type_reach_the_ingress(write):
    overrides = ["tokenizer.ggml.add_bos_token=true", "tokenizer.ggml.eos_token_id=int:2", "general.sampling.temp=0.5"]
    facts = start(write({}), *overrides, "general.sampling.top_p=float:1", "tokenizer.chat_template=str:a=b:c")
    config = json.loads(Path(facts.folder, "tokenizer_config.json").read_text())
    assert config["add_bos_token"] and config["chat_template"][0]["template"] == "a=b:c"
    assert 2 in facts.end_tokens and facts.generation == {"temperature": 0.5, "top_p": 1}


@pytest.mark.parametrize(
    "override",
    [EXPERTS, "=int:1", f"{EXPERTS}=int:many", f"{EXPERTS}=bool:1", "deepseek2.expert_used=1",
     "llama.context_length=64", "tokenizer.ggml.add_bos=false", "general.sampling.temperature=0.5"],
)  # fmt: skip
def test_an_override_that_is_malformed_or_would_do_nothing_is_refused(write, override):
    with pytest.raises(StartupError, match="--override-kv"):
        start(write({}), override)


def test_a_model_that_is_not_gguf_refuses_overrides(checkpoint):
    with pytest.raises(StartupError, match=r"--override-kv .* is not GGUF"):
        start(checkpoint("v3"), f"{EXPERTS}=1")
    with pytest.raises(StartupError, match=r"--override-kv .* is not GGUF"):
        planned_model(Options(str(checkpoint("v3") / "config.json"), override_kv=(f"{EXPERTS}=1",)))


def test_a_draft_model_does_not_inherit_overrides(write, checkpoint):
    assert start(write({}), "deepseek2.context_length=4096", speculate=str(checkpoint("llama"))).context == 4096


def test_a_file_of_an_unknown_vocabulary_must_be_told_its_pre_tokenizer(write):
    expected = start(write({"tokenizer.ggml.pre": "qwen2"}, "stated.gguf"))
    found = start_as_advised(write({"tokenizer.ggml.pre": None}), "qwen2")
    assert Path(found.folder, "tokenizer.json").read_text() == Path(expected.folder, "tokenizer.json").read_text()


@pytest.mark.parametrize(
    "keys",
    [
        {"deepseek2.attention.causal": False},
        {"deepseek2.rope.scaling.attn_factor": 1.5},
        {"tokenizer.ggml.suppress_tokens": [5]},
        {"general.sampling.mirostat": 2},
        {"general.sampling.xtc_probability": 0.5},
    ],
    ids=str,
)
def test_a_key_that_would_change_the_answer_is_refused_with_the_way_to_go_on(write, keys):
    assert start_as_advised(write(keys)).vocabulary == 300


@pytest.mark.parametrize("sign", ["name", "base model", "file name", "token", "key"])
def test_v32_without_its_indexer_is_served_only_as_far_as_it_is_exact(v3, write, sign):
    tokens = v3.keys["tokenizer.ggml.tokens"]
    keys = {
        "name": {"general.name": "Deepseek-V3.2-Exp"},
        "base model": {"general.base_model.0.name": "DeepSeek V3.2 Speciale"},
        "token": {"tokenizer.ggml.tokens": [*tokens[:2], "\uff5cDSML\uff5c", *tokens[3:]]},
        "key": {"deepseek2.attention.indexer.top_k": 2048},
    }
    path = write(LONG | keys.get(sign, {}), "DeepSeek-V3.2-Q8_0.gguf" if sign == "file name" else "model.gguf")
    with pytest.raises(StartupError, match="--max-context 2048"):
        read_model_spec(path, Options(max_context=2049))
    assert start(path, max_context=2048).context == 2048
    assert start_as_advised(path).context == 8192


@pytest.mark.parametrize("name", ["DeepSeek V3 0324", "DeepSeek-V3.1", "DeepSeek V3 256x20B", "GLM-4.7-Flash"])
def test_a_dense_model_keeps_its_context(write, name):
    assert start(write(LONG | {"general.name": name})).context == 8192


@pytest.mark.parametrize("name", ["v32", "mistral4"])
def test_a_deepseek2_file_that_shows_its_true_family_is_served_as_that(write, name):
    draft = Draft(name, ["Q8_0"])
    keys = {"deepseek2.attention.temperature_scale": 0.1} if name == "mistral4" else {}
    found = gguf_config(read_contents(write(keys, "as-deepseek2.gguf", draft, "deepseek2")))
    expected = gguf_config(read_contents(write({}, original=draft)))
    assert found.pop("rope_parameters") == pytest.approx(expected.pop("rope_parameters")) and found == expected


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)])
def test_the_first_mistral_7b_has_the_window_that_the_converter_drops(write, base, window):
    header = read_contents(write({}, original=Draft("llama", ["Q8_0"])))
    sizes = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": base}
    header.metadata.values.update({f"llama.{key}": value for key, value in sizes.items()})
    header.tensors.update(dict.fromkeys(map(str, range(32)), header.tensors["token_embd.weight"]))
    assert gguf_config(header).get("sliding_window") == window
