"""Command lines and files as people write them for vLLM, SGLang and llama.cpp."""

import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

from latentserve.cluster.cli import commands, plan
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.foreign_flags import TABLE, Alias, Ignored, Refused
from latentserve.cluster.settings.sources import gather
from latentserve.cluster.settings.spellings import flags_in, spelling_of
from latentserve.workers.protocol.startup import StartupError

ROOT = Path(__file__).parents[3]


def run(line):
    return CliRunner().invoke(commands.cli, shlex.split(line), catch_exceptions=False)


def settings_of(line, command="serve"):
    with mock.patch.object(commands, "gather", side_effect=SystemExit) as called:
        result = run(f"{command} {line}")
    assert called.called, result.output
    return gather(*called.call_args.args)


def complaint(line):
    with pytest.raises(StartupError) as caught:
        settings_of(line)
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.yaml").write_text(text)
        return f"--config {tmp_path / 'config.yaml'}"

    return write


def test_a_vllm_line_runs_with_one_note_for_each_flag_that_is_ignored(capsys):
    found = settings_of(
        "org/model --tensor-parallel-size 8 --trust-remote-code --max-model-len 32K --enable-expert-parallel "
        "--served-model-name big large --tool-call-parser deepseek_v3 --enable-auto-tool-choice --api-key k1 k2 "
        "--no-enable-prefix-caching -O3 -cc.mode=3 -cc.backend eager --pipeline-parallel-size 1 --port=9000"
    )
    assert found == Settings(
        model="org/model", tensor_parallel=8, trust_remote_code=True, max_context=32768, port=9000,
        served_model_name=("big", "large"), api_key=("k1", "k2"), enable_prefix_caching=False,
    )  # fmt: skip
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "--enable-expert-parallel", "--tool-call-parser", "--enable-auto-tool-choice", "-O", "-cc",
    ]  # fmt: skip


@pytest.mark.parametrize("line", ["--tp 2 --dp 2 --enable-dp-attention", "-dp 2 -ep"])
def test_a_switch_that_decides_the_split_is_not_also_called_ignored(line, capsys):
    settings_of(line)
    [note] = capsys.readouterr().err.splitlines()
    assert "is taken as --tensor-parallel 2 --data-parallel-attention" in note


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("--dtype half", "--dtype half is taken as bfloat16."),
        ("--kv-cache-dtype fp8_e5m2", "is taken as fp8. The cache is in e4m3"),
        ("-q awq", "-q awq is ignored."),
        ("-c 8192 -np 2", "is taken as --max-context 4096"),
        ("-ngl 20", "-ngl 20 is read only for whether it is 0"),
        ("-dcp 2", "is taken as --shard-cache"),
        ("--no-webui", "--no-webui is ignored. The page is always served"),
    ],
)
def test_a_value_that_means_something_else_here_gets_a_note(line, note, capsys):
    settings_of(line)
    assert note in capsys.readouterr().err


def test_a_note_is_json_in_a_json_log(capsys):
    settings_of("org/model --enable-auto-tool-choice --log-format json")
    line = json.loads(capsys.readouterr().err)
    assert line["level"] == "warning" and line["message"].startswith("--enable-auto-tool-choice is ignored")


def test_the_flags_for_a_gpu_reach_the_ranks():
    options = settings_of("--no-fp8-activations --gpu-memory-utilization 0.8").options
    assert (options.fp8_activations, options.gpu_memory_utilization) == (False, 0.8)
    assert settings_of("org/model").options.fp8_activations


def test_deterministic_is_a_switch_that_may_be_left_unset():
    lines = "org/model", "--deterministic org/model", "--no-deterministic org/model"
    assert [settings_of(line).options.deterministic for line in lines] == [None, True, False]


@pytest.mark.parametrize("command", ["serve", ""])
def test_an_sglang_line_runs_with_or_without_the_command(command):
    line = (
        "--model-path org/model --tp 4 --dp 2 --ep 4 --context-length 8192 --max-running-requests 48 "
        "--cuda-graph-bs 1 2 4 --chunked-prefill-size 4096 --max-total-tokens 100k --speculative-algorithm EAGLE "
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --watchdog-timeout 900"
    )
    assert settings_of(line, command) == Settings(
        model="org/model", tensor_parallel=4, groups=2, max_context=8192, max_num_seqs=48,
        max_num_batched_tokens=4096, cache_tokens=100_000, speculate="mtp", step_timeout=900,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--tensor_parallel_size=2", {"tensor_parallel": 2}),
        ("-tp=2 -dp 3 -pp 1 -q int4", {"tensor_parallel": 2, "groups": 3, "quantization": "int4"}),
        ("-ep org/model", {"model": "org/model"}),
        ("-dp 1 --enable-dp-attention", {"groups": 1}),
        ("-dp 2 --no-enable-expert-parallel", {"groups": 2}),
        ("-dp 4 -tp 2 -ep", {"groups": 1, "tensor_parallel": 8, "data_parallel_attention": True}),
        ("--tp 8 --dp 8 --enable-dp-attention", {"groups": 1, "tensor_parallel": 8, "data_parallel_attention": True}),
        ("--attn-dp-size 8 --pp-size 2", {"pipeline_parallel": 2, "data_parallel_attention": True}),
        ("-m a.gguf -c 8192 -ngl 99 -t 8 --jinja", {"model": "a.gguf", "max_context": 8192, "threads": 8}),
        ("-hf org/repo:q4_0 -fa on -c 0 -t -1 -np -1 -n -1 --no-mmap", {"model": "org/repo:q4_0"}),
        ("-fa --hf-repo org/repo -a x,y", {"model": "org/repo:latest", "served_model_name": ("x", "y")}),
        ("-c 32768 -np 4", {"max_context": 8192, "max_num_seqs": 4}),
        ("--parallel 3 --ctx-size 10000", {"max_context": 3584, "max_num_seqs": 3}),
        ("-c 32768 -np 4 -kvu", {"max_context": 32768, "max_num_seqs": 4}),
        ("--max-context 32768 -np 4", {"max_context": 32768, "max_num_seqs": 4}),
        ("-c 0 -np 4", {"max_num_seqs": 4}),
        ("--no-warmup --no-webui --prio -1 --no-context-shift --reasoning-format deepseek", {}),
        ("--fit on --cache-reuse 256 --repeat-penalty 1.0 --presence-penalty 0 --reasoning-budget -1", {}),
        ("-m a.gguf -md b.gguf", {"model": "a.gguf", "speculate": "b.gguf"}),
        ("-ngl 0", {"device": "cpu"}),
        ("--n-gpu-layers all --device cuda --cpu-moe", {"device": "cuda", "cpu_experts": "all"}),
        ("-ngl -1 --n-cpu-moe 40", {"cpu_experts": "below:40"}),
        ("-ncmoe 0 -ctk f16", {"cpu_experts": 0}),
        ("--temp 0.6 --min-p 0.01", {"override_generation_config": {"temperature": 0.6, "min_p": 0.01}}),
        ("-dcp 8", {"shard_cache": True}),
        ("--no-trust-remote-code --shard-cache true --no-enable-lora", {"shard_cache": True}),
        ("--dtype half", {"dtype": "bfloat16"}),
        ("--dtype BF16", {"dtype": "bfloat16"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("--kv-cache-dtype bfloat16", {}),
        ("--max-model-len -1 --chunked-prefill-size -1", {}),
        ("--max-model-len auto", {}),
        ("--max-model-len 32k", {"max_context": 32_000}),
        ("--max-model-len 25.6k", {"max_context": 25_600}),
        ("--max-context 1M --max-num-batched-tokens 8K", {"max_context": 1_048_576, "max_num_batched_tokens": 8192}),
        ("--quantization awq_marlin", {}),
        ("--quantization compressed-tensors --load-format safetensors --generation-config auto", {}),
        ("--uvicorn-log-level critical", {"log_level": "error"}),
        ("--log-level WARN", {"log_level": "warning"}),
        ("--otlp-traces-endpoint http://localhost:4318", {"otlp_endpoint": "http://localhost:4318"}),
        ("--otlp-traces-endpoint localhost:4317", {"otlp_endpoint": "grpc://localhost:4317"}),
        ("-cc.custom_ops+ a -cc.custom_ops+ b --kt-cpuinfer 0", {}),
        ("--allowed-origins http://a.test http://b.test", {"allowed_origins": ("http://a.test", "http://b.test")}),
        ("""--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 1}'""", {"speculate": "mtp"}),
        ("--limit-mm-per-prompt.video 0 --limit-mm-per-prompt.image 2", {"limit_mm_per_prompt": {"image": 2}}),
        ("--limit-mm-per-prompt image=2,video=0", {"limit_mm_per_prompt": {"image": 2}}),
        ("""--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}'""", {"limit_mm_per_prompt": {"image": 2}}),
        ("""--limit-mm-data-per-request '{"image": 2}'""", {"limit_mm_per_prompt": {"image": 2}}),
        ("--speculative-algorithm DSPARK", {"speculate": "mtp"}),
        ("""--speculative-config '{"model": "org/Small"}'""", {"speculate": "org/Small"}),
        ("""--speculative-config '{"model": "org/head", "method": "eagle3"}'""", {}),
        ("--speculative-config.method ngram --speculative_config.num_speculative_tokens=4", {"speculate": "ngram"}),
        ("--speculative-algorithm STANDALONE --speculative-draft-model-path org/small", {"speculate": "org/small"}),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path org/head", {}),
        (
            """--override-generation-config '{"max_new_tokens": 9}' --override-generation-config.top_k 5""",
            {"max_output_tokens": 9, "override_generation_config": {"top_k": 5}},
        ),
    ],
)
def test_their_forms_and_values_become_ours(line, expected):
    assert settings_of(line) == Settings(**expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--api-key k org/model", {"api_key": "k", "model": "org/model"}),
        ("--api-key=k folder", {"api_key": "k", "model": "folder"}),
        ("--served-model-name a /models/b --port 1", {"served_model_name": "a", "model": "/models/b", "port": 1}),
        (f"--served-model-name a {shlex.quote(str(ROOT))}", {"served_model_name": "a", "model": str(ROOT)}),
        ("--api-key -abc --hf-token --def", {"api_key": "-abc", "hf_token": "--def"}),
        ("--shard-cache -- -model", {"shard_cache": True, "model": "-model"}),
        ("--port 1 --port 1 --cache-api --cache-api --detach --detach", {"port": 1, "cache_api": True}),
    ],
)
def test_a_line_for_the_first_release_means_what_it_did(line, expected):
    assert settings_of(line) == Settings(**expected)


def test_a_list_keeps_its_last_word_unless_that_can_only_be_the_model():
    assert settings_of("--api-key k1 k2 --api-key k3") == Settings(api_key=("k1", "k2", "k3"))
    assert settings_of("--served-model-name a org/b --model org/c").names == ("a", "org/b")


@pytest.mark.parametrize(
    "line",
    [
        "--port 1 --port 2",
        "-tp 2 --tensor-parallel 4",
        "org/a --model org/b",
        "--cache-api --no-cache-api",
        "--enable-prefix-caching --no-enable-prefix-caching",
        "--block-size 1 --block-size 2",
        "--config a --config b",
        "--speculate off --speculative-algorithm NEXTN",
        """--speculative-config '{"method": "mtp"}' --speculative-config.method ngram""",
    ],
)
def test_a_flag_given_twice_is_an_error(line):
    assert "twice" in complaint(line)


def test_so_it_is_for_the_other_commands():
    with pytest.raises(StartupError, match="--tensor-parallel is given twice"):
        run("plan org/model --tensor-parallel 2 --tensor-parallel=4")
    assert run("bench --concurrency 1 --concurrency 2 --help").exit_code == 0


@pytest.mark.parametrize("flag", ["-fa", "-fa on", "--flash-attn auto", "--flash-attn=1"])
def test_the_model_may_follow_a_flag_whose_value_is_optional(flag):
    line = f"{flag} org/model"
    assert settings_of(line).model == planned(f"--gpu-memory 24 {line}").model == "org/model"


def planned(line):
    with (
        mock.patch.object(plan.hardware, "find_machines", return_value=[]),
        mock.patch.object(plan, "show_plan") as show,
    ):
        result = run(f"plan {line}")
    assert show.called, result.output
    return show.call_args.args[0]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m a.gguf -c 8192 -np 2 -ngl 99 --jinja", "a.gguf --max-context 4096 --max-num-seqs 2"),
        ("-hf org/repo -c 0 --cpu-moe", "org/repo:latest --cpu-experts all"),
        ("org/model -tp 8 --dp 8 --enable-dp-attention", "org/model -tp 8 --data-parallel-attention"),
        ("org/model --tensor-parallel 2 -dp 4 -ep", "org/model -tp 8 --data-parallel-attention"),
        ("org/model --enable_lora=false --shard_cache true", "org/model --shard-cache"),
        (
            "--max-model-len=32K org/model --tp 2 -pp 2 -dcp 2",
            "org/model --max-context 32768 -tp 2 -pp 2 --shard-cache",
        ),
    ],
)
def test_plan_takes_the_aliases_of_its_flags(theirs, ours):
    assert planned(f"--gpu-memory 24 {theirs}") == planned(f"--gpu-memory 24 {ours}")


@pytest.mark.parametrize(
    ("line", "message"),
    [("-c 8 --max-context 9", "twice"), ("-ot exps=CPU", "--cpu-moe"), ("-dp 2", "-dp is not a flag of `plan`")],
)
def test_plan_refuses_what_it_would_not_count(line, message):
    with pytest.raises(StartupError, match=message):
        run(f"plan org/model {line}")


def test_every_problem_is_told_at_once_with_its_way_out(config, capsys):
    file = config("hf-overrides: {a: 1}")
    line = f"org/model {file} --ssl-keyfile k.pem --middleware m -pcp 2 --max-modle-len 1 --tp x --block-size 1"
    with pytest.raises(SystemExit, match="1"):
        commands.run(["serve", *shlex.split(line)])
    expected = [
        "6 things to change", "--hf-overrides .*config.json", "--ssl-keyfile .*TLS", "--middleware .*proxy",
        "-pcp .*divided by heads.*--tensor-parallel", "did you mean --max-model-len", "--tp cannot be 'x'",
    ]  # fmt: skip
    for pattern, told in zip(expected, capsys.readouterr().err.splitlines(), strict=True):
        assert re.search(pattern, told)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-dp many --enable-expert-parallel", "-dp cannot be 'many'"),
        ("--attn-dp-size 0", "a number of ranks"),
        ("-ngl many", "-ngl cannot be read"),
        ("--n-cpu-moe -2", "a number of layers"),
        ("-c x -np 2", "-c cannot be 'x'"),
        ("-C 15", "taskset"),
        ("--context-shift", "ends when the context is full"),
        ("--reasoning-format none", "always in reasoning_content"),
        ("--repeat-penalty 1.1", "no window of 64 tokens"),
        ("--mmproj a.gguf", "for text alone"),
        ("-ot exps=CPU", "--cpu-moe"),
        ("--nnodes 2", "--address auto"),
        ("--default-chat-template-kwargs.thinking true", "with each request"),
        ("--generation-config vllm", "--override-generation-config"),
        ("--load-format dummy", "safetensors or GGUF"),
        ("--quantization bitsandbytes", "'int4'"),
        ("--speculative-config mtp", "JSON object"),
        ("--port.number 1", "has no keys"),
        ("--api-key --port 1", "A value must follow --api-key"),
        ("org/a org/b", "only one can be the model"),
        ("--no-port", "no setting 'no-port'"),
    ],
)
def test_what_cannot_be_done_is_refused(line, message):
    assert re.search(message, complaint(line))


@pytest.mark.parametrize(
    "line",
    [
        "--hf-token hunter2 --hf-token hunter3",
        "--admin-api-key hunter2",
        "--apikey hunter2",
        "--apikey=hunter2",
        "--api-keyhunter2",
        "'--api-key hunter2'",
        "--api-key k -hunter2",
        "org/model --hf-token t hunter2",
        "--otlp-traces-endpoint ftp://me:hunter2@localhost",
    ],
)
def test_no_complaint_repeats_a_key(line):
    assert "hunter" not in complaint(line)


def test_a_file_for_vllm_is_read_and_flags_beat_it_under_any_name(config):
    file = config(
        "model: org/model\ntensor-parallel-size: 2\nmax_model_len: 4k\nuvicorn-log-level: warning\n"
        "enable-prefix-caching: true\nenable-lora: false\nspeculative-config:\n  method: mtp\n"
    )
    assert settings_of(f"{file} --tensor-parallel 4 --max-model-len auto") == Settings(
        model="org/model", tensor_parallel=4, log_level="warning", speculate="mtp"
    )
    assert "twice" in complaint(config("tp: 2\ntensor-parallel: 4"))


def test_entries_of_models_and_arguments_of_serve_deploy_take_their_names_too(capsys):
    entries = [{"model-path": "org/a", "tp": 2, "block_size": 32}, {"model": "org/b", "block-size": 32}]
    first, second = gather({"max_model_len": "1k", "models": entries}).served
    assert (first.model, first.tensor_parallel, first.max_context) == ("org/a", 2, 1000)
    assert (second.model, second.tensor_parallel, second.max_context) == ("org/b", None, 1000)
    assert capsys.readouterr().err.count("--block-size") == 1
    with pytest.raises(StartupError, match=r"Entry 1 .* --headless .*\nEntry 2 .* is the whole server's"):
        gather({"models": [{"headless": True}, {"model": "org/b", "fastapi-root-path": "/a"}]})


def test_vllms_variable_is_the_key_unless_another_is_given(monkeypatch):
    def keys(flags):
        return [key.get_secret_value() for key in gather(flags).api_key]

    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert keys({}) == keys({"host": "0.0.0.0", "models": ["org/a"]}) == ["hunter2"]
    assert (keys({"api_key": "k"}), keys({"api_key_file": "keys.yaml"})) == (["k"], [])
    monkeypatch.setenv("LATENTSERVE_API_KEY", "ours")
    assert keys({}) == ["ours"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--disable-radix-cache", {"enable_prefix_caching": False}),
        ("--no-enable-prefix-caching --disable-radix-cache", {"enable_prefix_caching": False}),
        ("--enable-prefix-caching --no-enforce-eager", {}),
        ("--enforce-eager", {"enforce_eager": True}),
        ("--disable-cuda-graph", {"enforce_eager": True}),
        ("--seed 0", {"seed": 0}),
        ("--random-seed 7", {"seed": 7}),
    ],
)
def test_flags_for_reuse_graphs_and_seeds_are_honoured_with_no_note(line, expected, capsys):
    assert settings_of(line) == Settings(**expected)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "--no-enable-prefix-caching --spill-dir pages",
        "--no-enable-prefix-caching --cache-api",
        "--ingress-replicas 2 --seed 1",
    ],
)
def test_two_settings_that_exclude_each_other_are_both_named(line):
    assert set(re.findall(r"--[a-z-]+", line)) <= set(re.findall(r"--[a-z-]+", complaint(line)))


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run("--version").output == f"latentserve {version}\n"


def test_help_lists_our_flags_alone():
    listed = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", run("serve -tp 2 --help").output))
    ours = set(map(spelling_of, Settings.model_fields))
    assert "--tensor-parallel" in listed
    assert not listed & {flag.spelling for row in TABLE for flag in flags_in(row)} - ours


def test_no_flag_has_two_rows_and_only_an_alias_has_a_settings_name():
    spellings = [flag.spelling for row in TABLE for flag in flags_in(row)]
    assert len(spellings) == len(set(spellings))
    not_aliases = {flag.spelling for row in TABLE if not isinstance(row, Alias) for flag in flags_in(row)}
    assert not not_aliases & set(map(spelling_of, Settings.model_fields))


def documented(row):
    flags = ", ".join(f"`{flag.spelling}`" for flag in flags_in(row))
    match row:
        case Alias(setting="model"):
            return f"| {flags} | `MODEL` |"
        case Alias(setting="enable_prefix_caching"):
            return f"| {flags} | `--no-enable-prefix-caching` |"
        case Alias(setting="speculative_config"):
            return f"| {flags} | `--speculate` |"
        case Alias() if "." in row.setting:
            setting, _, key = row.setting.partition(".")
            return f"| {flags} | The `{key}` of `{spelling_of(setting)}` |"
        case Alias():
            return f"| {flags} | `{spelling_of(row.setting)}` |"
        case Ignored():
            return f"| {flags} | {as_markdown(row.reason)} |"
        case Refused():
            unless = f" (unless {', '.join(f'`{value}`' for value in row.unless)})" if row.unless else ""
            return f"| {flags}{unless} | {as_markdown(row.instead)} |"


def as_markdown(text):
    return re.sub(r"--[a-z-]+( (auto|N|0)\b)?", r"`\g<0>`", text)


def test_the_docs_show_the_table():
    tables = (ROOT / "docs" / "migrating.md").read_text().partition("## Aliases")[2]
    assert re.findall(r"^\| `.*", tables, re.M) == [documented(row) for row in TABLE]


@pytest.mark.parametrize("arguments", ["--tensor-parallel 1 --device cuda", "-tp 1 --device=cuda"])
def test_make_serve_lets_args_replace_its_own_flags(arguments):
    command = ["make", "-n", "-s", "serve", "GPUS=0", f"ARGS={arguments}"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert settings_of(printed.rpartition("latentserve serve")[2]) == Settings(tensor_parallel=1, device="cuda")
