import pickle

import pytest

from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.startup import StartupError


def from_file(tmp_path, content, **flags):
    (path := tmp_path / "settings.yaml").write_bytes(content)
    return gather(flags, path)


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTSERVE_PORT", "2")
    monkeypatch.setenv("LATENTSERVE_MAX_CONTEXT", "2")
    settings = from_file(tmp_path, b"port: 1\nmax-context: 1\ncache-tokens: 1", port="3", cache_tokens=None)
    assert (settings.port, settings.max_context, settings.cache_tokens) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_in_any_case_reads_like_a_clean_one(tmp_path, encoding):
    content = "Tensor-Parallel: '2'\r\nDTYPE: Float32\r\nmax_num_seqs:\r\n".encode(encoding)
    assert from_file(tmp_path, content) == Settings(tensor_parallel=2, dtype="float32")


def test_a_no_break_space_in_a_template_is_kept(tmp_path):
    assert from_file(tmp_path, "chat-template: |-\n  Q:\xa0{{ 1 }}".encode()).chat_template == "Q:\xa0{{ 1 }}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"tensor-paralel: 2", "no setting 'tensor-paralel'"),
        (b"port: 70000", "--port cannot be '70000'"),
        (b"port: 1\nPort: 2", "at line 2: it gives 'port' twice"),
        (b"dtype: float16", "--dtype cannot be 'float16'"),
        (b"- port", "must hold settings"),
        (b"port: [", "not valid YAML"),
        (b"port: 1\nallowed-origins: *\ngroups: 1", "at line 2: a value that begins with .* must be in quotes"),
        ("port:\xa01\ngroups: 1".encode(), "at line 1: a no-break space"),
        ("groups: 1\nport:\xa01\nnodes: 1".encode(), "at line 2: a colon and a plain space"),
        ("models:\n- {model: a, groups:\xa02}".encode(), "at line 2: a no-break space"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        from_file(tmp_path, content)


def test_an_entry_of_models_may_merge_another_and_override_it(tmp_path):
    content = b"models:\n- &big {model: a/b, groups: 2, max-context: 4k}\n- {<<: *big, model: c/d, groups: 1}"
    found = [(each.model, each.groups, each.max_context) for each in from_file(tmp_path, content).served]
    assert found == [("a/b", 2, 4000), ("c/d", 1, 4000)]


@pytest.mark.parametrize("content", [b"api-key: {hunter2: 1}", b"api-key: 'hunter2"])
def test_a_complaint_does_not_repeat_a_key(tmp_path, content):
    with pytest.raises(StartupError) as caught:
        from_file(tmp_path, content)
    assert "hunter2" not in str(caught.value)


def test_text_that_looks_like_a_number_and_a_templates_last_space_are_kept(tmp_path):
    settings = from_file(tmp_path, b"api-key: 0123\nrevision: 1.10\ncache-api: yes\nchat-template: '{{ 1 }}: '")
    assert (settings.api_key[0].get_secret_value(), settings.revision) == ("0123", "1.10")
    assert (settings.cache_api, settings.chat_template) == (True, "{{ 1 }}: ")


@pytest.mark.parametrize(("text", "expected"), [("all", "all"), (" All ", "all"), ("12", 12), ("0", 0)])
def test_cpu_experts_reads_the_same_as_a_flag_a_key_and_a_variable(tmp_path, monkeypatch, text, expected):
    found = [gather({"cpu_experts": text}), from_file(tmp_path, f"cpu-experts: {text}".encode())]
    monkeypatch.setenv("LATENTSERVE_CPU_EXPERTS", text)
    found += [gather({}), gather({"cpu_experts": expected})]
    assert [settings.options.cpu_experts for settings in found] == [expected] * 4


@pytest.mark.parametrize("value", ["-1", "1.5", "true", "half", "[1, 2]"])
def test_a_bad_cpu_experts_is_told_both_forms(tmp_path, value):
    with pytest.raises(StartupError, match=r"--cpu-experts cannot be .*: it must be `all`, or a number of layers"):
        from_file(tmp_path, f"cpu-experts: {value}".encode())


@pytest.mark.parametrize(
    ("text", "expected"), [("off", "off"), ("false", "off"), (" NGram ", "ngram"), ("Owner/Small", "Owner/Small")]
)
def test_speculate_is_a_keyword_in_any_case_or_a_model_as_written(tmp_path, text, expected):
    assert from_file(tmp_path, f"speculate: {text}".encode()).options.speculate == expected


TWO_MODELS = b"""
max-context: 4k
api-key: [one, "t,wo"]
models:
  - model: a/first
    served-model-name: [chat, gpt-4o]
    Max_Context: 100
  - b/second
"""


def test_each_listed_model_has_the_shared_settings_but_for_its_own(tmp_path):
    settings = from_file(tmp_path, TWO_MODELS, max_num_seqs="7")
    found = [(each.names, each.options.max_context, each.options.max_num_seqs) for each in settings.served]
    assert found == [(("chat", "gpt-4o"), 100, 7), (("b/second",), 4000, 7)]
    assert [key.get_secret_value() for key in settings.api_key] == ["one", "t,wo"]
    assert pickle.loads(pickle.dumps(settings)) == settings


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: a\nmodels: [b]", "'model' belongs in an entry"),
        (b"models: a", "must be a list"),
        (b"models: [a, ~]", "Entry 2 of `models`: It is empty"),
        (b"models: [a, {model: b, port: 1}]", "Entry 2 .* 'port' is the whole server's"),
        (b"models: [{model: a, dtype: int3}]", "Entry 1 .* --dtype cannot be 'int3'"),
        (b"models: [a, {model: b, served-model-name: a}]", "Two entries .* called 'a'"),
        (b"min-groups: 0", "--min-groups needs --max-groups"),
        (b"min-groups: 3\nmax-groups: 2", "is over --max-groups"),
        (b"groups: 3\nmax-groups: 2", "--groups 3 is outside"),
        (b"retention: 30", "--retention cannot be '30': .* such as 30d"),
    ],
)
def test_settings_that_do_not_go_together_name_the_cause(tmp_path, content, message):
    with pytest.raises(StartupError, match=message):
        from_file(tmp_path, content)


@pytest.mark.parametrize(("text", "seconds"), [("30d", 2592000), ("1.5 Hours", 5400), ("2W", 1209600), ("off", None)])
def test_retention_has_a_unit(text, seconds):
    assert gather({"retention": text}).retention == seconds
