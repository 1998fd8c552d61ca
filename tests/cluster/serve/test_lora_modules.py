"""--lora-modules as vLLM's users write it, and an adapter that is given as the model."""

import json

import pytest
import tiny_adapters

from latentserve.cluster.cli.arguments import read_arguments
from latentserve.cluster.serve.adapter_store import AdapterStore
from latentserve.cluster.serve.fleet_record import pools_for
from latentserve.cluster.serve.pinning import pinned
from latentserve.cluster.settings.sources import gather
from latentserve.workers.inspection import AdapterFiles
from latentserve.workers.protocol.startup import StartupError


@pytest.fixture
def adapter(tmp_path, checkpoint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "sql"
    folder.mkdir()
    config = {"base_model_name_or_path": str(checkpoint("llama")), "r": 8, "rank_pattern": {"o_proj": 32}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(b"first")
    return folder


def settings_of(*words):
    return pinned(gather(read_arguments(list(map(str, words)))))


@pytest.mark.parametrize(
    "words",
    [
        ["a=sql", "b=./sql"],
        ["a=sql", "--lora-modules", "b=sql", ""],
        ['{"name": "a", "path": "sql", "base_model_name": "org/base"}', "b=sql"],
        ['[{"name": "a", "path": "sql"}, {"name": "b", "path": "sql"}]'],
    ],
)
def test_each_form_gives_the_same_adapters_with_room_for_them(checkpoint, adapter, words):
    settings = settings_of(checkpoint("llama"), "--lora-modules", *words)
    assert [(each.name, each.path) for each in settings.lora_modules] == [("a", str(adapter)), ("b", str(adapter))]
    assert (settings.enable_lora, settings.max_loras, settings.max_lora_rank) == (True, 2, 32)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("sql", "NAME=PATH"),
        ("a=./absent", "no folder ./absent"),
        ("a=.", "no adapter_config.json"),
        ("a=sql/adapter_model.safetensors", "is a file"),
        ("base=sql", "the model's own name"),
        ("first=sql", "two adapters are called 'first'"),
    ],
)
def test_a_bad_module_is_refused_with_its_cause(checkpoint, adapter, module, cause):
    with pytest.raises(StartupError, match=cause):
        settings_of(checkpoint("llama"), "--served-model-name", "base", "--lora-modules", "first=sql", module)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_rank_that_peft_doubles_for_fused_experts_does_not_double_the_slots(checkpoint, tmp_path):
    assert tiny_adapters.write(checkpoint("v3"), tmp_path, r=16).active_peft_config.rank_pattern
    assert settings_of(checkpoint("v3"), "--lora-modules", f"a={tmp_path}").max_lora_rank == 16


def test_two_models_cannot_have_an_adapter_of_one_name():
    with pytest.raises(StartupError, match="'sql' names two things"):
        gather({"lora-modules": "sql=sql", "models": ["org/a", "org/b"]})


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "{{ messages }}", "tokenizer_config.json": '{"chat_template": "{{ stale }}"}'},
        {"tokenizer_config.json": '{"chat_template": "{{ messages }}"}'},
        {"chat_template.jinja": "{{ messages }}", "config.json": "{}", "training_args.bin": ""},
    ],
)
def test_an_adapter_as_the_model_is_its_base_under_its_own_name_and_template(checkpoint, adapter, files):
    for name, text in files.items():
        (adapter / name).write_text(text)
    settings = settings_of(adapter)
    assert (settings.model, settings.names) == (str(checkpoint("llama")), (str(adapter),))
    assert settings.enable_lora and settings.chat_template == "{{ messages }}"


@pytest.mark.parametrize(("base", "cause"), [("./moved", "no folder ./moved"), ("./sql", "peft adapter")])
def test_a_base_that_cannot_be_loaded_is_named_as_the_adapters(adapter, base, cause):
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with pytest.raises(StartupError, match=f"adapter's base is {base}.*{cause}.*--lora-modules"):
        settings_of(adapter)


def test_other_weights_in_the_same_folder_get_new_groups(adapter):
    [before] = pools_for([settings_of(adapter)])
    (adapter / "adapter_model.safetensors").write_bytes(b"second")
    assert pools_for([settings_of(adapter)])[0].key != before.key


class Store(dict):
    put, delete = dict.__setitem__, dict.__delitem__

    def keys(self, start):
        return [key for key in reversed(self) if key.startswith(start)]


def test_stored_files_come_back_whole_or_not_at_all(monkeypatch):
    monkeypatch.setattr("latentserve.cluster.serve.adapter_store.PIECE_BYTES", 7)
    files, store = AdapterFiles({"config": b"{}", "weights": bytes(range(200))}), AdapterStore(Store())
    store.put("pool.0", files)
    assert store.listed() == {("pool.0", files.digest)} and store.get("pool.0", files.digest) == files
    store.store.popitem()
    assert store.get("pool.0", files.digest) is None
    store.delete("pool.0", files.digest)
    assert not store.store
