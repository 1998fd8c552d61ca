from unittest import mock

import pytest
from typer.testing import CliRunner

from latentserve.cluster.cli import commands
from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.startup import StartupError

BOTH = ("https://app.example", "http://localhost:3000")


def from_file(tmp_path, content):
    (path := tmp_path / "settings.yaml").write_text(content)
    return gather({}, path)


def from_command(*arguments):
    with mock.patch("latentserve.cluster.cli.commands.gather", side_effect=SystemExit) as called:
        CliRunner().invoke(commands.cli, ["serve", *arguments])
    return gather(*called.call_args.args)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://app.example,http://localhost:3000", BOTH),
        ("HTTPS://App.Example:443/, http://localhost:3000/ https://app.example", BOTH),
        ('["https://app.example", "http://localhost:3000"]', BOTH),
        ("[https://app.example,http://localhost:3000]", BOTH),
        ("*", ("*",)),
        ("[*]", ("*",)),
        ('["*"]', ("*",)),
        ("[]", ()),
        ("http://[::1]", ("http://[::1]",)),
        ("https://bücher.example vscode-webview://a1", ("https://xn--bcher-kva.example", "vscode-webview://a1")),
    ],
)
def test_origins_read_the_same_as_a_flag_a_key_and_a_variable(tmp_path, monkeypatch, text, expected):
    in_yaml = text if "*" not in text else f"'{text}'"
    found = [from_command("--allowed-origins", text), from_file(tmp_path, f"allowed-origins: {in_yaml}")]
    monkeypatch.setenv("LATENTSERVE_ALLOWED_ORIGINS", text)
    found.append(from_command())
    assert [settings.allowed_origins for settings in found] == [expected] * 3


def test_origins_may_be_repeated_flags_or_lines_of_a_list(tmp_path):
    assert from_command(*(f"--allowed-origins={origin}" for origin in BOTH)).allowed_origins == BOTH
    assert from_file(tmp_path, "allowed-origins:\n- {}\n- {}\n-\n".format(*BOTH)).allowed_origins == BOTH


@pytest.mark.parametrize("text", ["app.example", "localhost:3000", "https://app.example/chat", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_refused(text):
    with pytest.raises(StartupError, match=r"--allowed-origins cannot be .* is not an origin"):
        gather({"allowed_origins": text})


@pytest.mark.parametrize(("text", "expected"), [("llm", "/llm"), ("/LLM/", "/LLM"), ("//a//b", "/a/b"), ("/", "")])
def test_a_root_path_may_have_any_slashes(text, expected):
    assert from_command("--root-path", text).root_path == expected


@pytest.mark.parametrize("text", ["https://proxy.example/llm", "/llm?a=b"])
def test_a_root_path_that_is_a_url_is_refused(text):
    with pytest.raises(StartupError, match=r"--root-path cannot be .*such as /llm"):
        gather({"root_path": text})
