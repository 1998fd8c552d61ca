"""`latentserve bench --trace`, against the real app in front of a scripted engine."""

import gzip
import json
from itertools import takewhile
from operator import eq

import pytest
from typer.testing import CliRunner

from latentserve.cluster.bench.replay import Replay
from latentserve.cluster.bench.traces import read_trace
from latentserve.cluster.cli.commands import cli
from latentserve.cluster.client import ClientError

MOONCAKE = [
    {"timestamp": 5000, "input_length": 1200, "output_length": 8, "hash_ids": [0, 1, 2]},
    {"timestamp": 5000, "input_length": 1600, "output_length": 0, "hash_ids": [0, 1, 3, 4]},
    {"timestamp": 9000, "input_length": 1024, "output_length": 16, "hash_ids": [5, 1]},
]
TURNS = [
    {"t": 0.0, "in": 130, "out": 2, "hash_ids": [1, 2]},
    {"t": 1.0, "type": "subagent", "requests": [{"t": 1.0, "in": 128, "out": 2, "hash_ids": [1, 9]}]},
    {"t": 2.5, "in": 200, "out": 2, "hash_ids": [1, 2, 3]},
]
AGENT = {"id": "a", "block_size": 64, "hash_id_scope": "local", "requests": TURNS}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="trace.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def prompts_of(replay):
    return [request.prompt() for requests in replay.conversations() for request in requests]


def longest_shared(prompts):
    """For each prompt, the longest start that it shares with an earlier one."""
    return [
        max((sum(takewhile(bool, map(eq, prompt, earlier))) for earlier in prompts[:place]), default=0)
        for place, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    "rows, shrink, lengths, shared",
    [
        (MOONCAKE, 1, [1200, 1600, 1024], [0, 1024, 0]),
        (MOONCAKE[:1] * 2, 8, [150, 150], [0, 150]),
        ([AGENT, AGENT], 1, [130, 128, 200] * 2, [0, 64, 128] * 2),
        ([AGENT | {"hash_id_scope": "global"}] * 2, 2, [65, 64, 100] * 2, [0, 32, 64, 64, 64, 96]),
    ],
)
def test_prompts_share_what_the_traces_did(saved, rows, shrink, lengths, shared):
    replay = Replay(read_trace(saved(lines(rows))), 1, shrink, vocabulary=2**31)
    prompts = prompts_of(replay)
    assert list(map(len, prompts)) == lengths and longest_shared(prompts) == shared
    assert replay.reusable == sum(shared) / sum(lengths)
    assert prompts_of(replay)[0][0] != prompts[0][0]


def test_with_a_speed_requests_keep_their_times(saved):
    replay = Replay(read_trace(saved(lines(MOONCAKE))), None, speed=2)
    assert [(each.earliest, each.tokens_out) for [each] in replay.conversations()] == [(0, 8), (0, 1), (2, 16)]


@pytest.mark.parametrize(
    "name, content",
    [
        ("windows.jsonl", "\ufeff" + lines(MOONCAKE).replace("\n", "\r\n")),
        ("joined.jsonl", "\n \n".join("\ufeff" + lines([row]) for row in MOONCAKE).strip()),
        ("pandas.jsonl", lines(row | {"output_length": float(row["output_length"]), "id": None} for row in MOONCAKE)),
        ("trace.jsonl.gz", gzip.compress(lines(MOONCAKE).encode(), mtime=0)),
    ],
    ids=range(4),
)
def test_a_trace_reads_the_same_however_it_was_saved(saved, name, content):
    assert read_trace(saved(content, name)) == read_trace(saved(lines(MOONCAKE)))


@pytest.mark.parametrize(
    "line, message",
    [
        (lines([MOONCAKE[0] | {"output_length": None}]), "output_length is null"),
        (lines([MOONCAKE[0] | {"input_length": 48}]), "3 hash_ids of 512 tokens do not make 48 tokens"),
        (lines([AGENT | {"requests": [{"in": 5}]}]), "requests.0.out is missing"),
        (lines(MOONCAKE)[:30], "a trace has one whole JSON object on each line"),
        (lines([MOONCAKE]), "a trace has one whole JSON object on each line"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named(saved, line, message):
    with pytest.raises(ClientError, match=f"trace.jsonl, line 3: {message}"):
        read_trace(saved(lines(MOONCAKE[:1]) + "\n" + line))


def test_the_command_reports_reused_against_reusable_tokens(scripted, saved, tmp_path):
    command = ["bench", scripted.url, "--trace", saved(lines([AGENT] * 3)), "--conversations", 2]
    command += ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    printed = CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False).output
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["reused"] == result["reusable"] == (64 + 128) / (130 + 128 + 200)
    assert "41.9 of 41.9" in printed
    assert sorted(len(submit.prompt) for submit in scripted.router.submits[1:]) == [128, 128, 130, 130, 200, 200]


@pytest.mark.parametrize("flags", ["--trace x --tokens-in 128", "--shrink 4"])
def test_a_flag_that_would_have_no_effect_is_refused(flags):
    with pytest.raises(ClientError, match="--trace"):
        CliRunner().invoke(cli, f"bench http://127.0.0.1:8000 {flags}", catch_exceptions=False)
