"""Batches on a live server: the command, the walls between keys, and the death of the replica at work."""

import contextlib
import json
import re
import signal
import subprocess
import time

import openai
import pytest
import tiny
from batching import begin, ended, jsonl, lines, row
from servers import COMMAND, wait_for

pytestmark = pytest.mark.slow
TEXT = "/v1/completions"
PROMPT = [5, 6, 7, 8, 9]


def greedy_rows(count, tokens=4):
    body = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": tokens}
    return [row(f"row-{number}", TEXT, **body) for number in range(count)]


def command(server, *arguments):
    return [COMMAND, "batch", *map(str, arguments), "--url", server.url, "--api-key", "key-of-red"]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_command_writes_results_in_order_and_names_a_bad_row_by_its_line(server, checkpoint, tmp_path):
    rows = greedy_rows(12)
    source = tmp_path / "in.jsonl"
    source.write_bytes(jsonl([*rows[:2], row("bad", "/v1/[red]\x1b[2J"), *rows[2:]]))
    done = subprocess.run(command(server, source, "--model", "also-first"), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    results = read(tmp_path / "in.output.jsonl")
    expected = tiny.greedy(tiny.oracle(checkpoint("v3")), PROMPT, 4)
    assert [each["custom_id"] for each in results] == [each["custom_id"] for each in rows]
    assert [each["response"]["body"]["choices"][0]["token_ids"] for each in results] == [expected] * 12
    assert [each["error"]["line"] for each in read(tmp_path / "in.errors.jsonl")] == [3]
    assert "in.errors.jsonl" in done.stderr and "line 3: The url '/v1/[red]" in done.stderr
    assert "\x1b" not in done.stderr


def test_after_ctrl_c_the_batch_goes_on_and_its_id_picks_it_up_to_cancel_it(server, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_bytes(jsonl(greedy_rows(2000, tokens=200)))
    with subprocess.Popen(command(server, source), stderr=subprocess.PIPE, text=True) as process:
        [name] = re.findall(r"batch_\w+", process.stderr.readline())
        process.send_signal(signal.SIGINT)
        assert f"latentserve batch {name}" in process.stderr.read()
    assert process.returncode == 130
    assert server.client_of("red").batches.retrieve(name).status in ("validating", "in_progress")
    output = tmp_path / "part.jsonl"
    done = subprocess.run(command(server, name, "--cancel", "-o", output), capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "is cancelled" in done.stderr
    assert len(read(output)) + len(read(tmp_path / "part.errors.jsonl")) == 2000


def test_one_keys_files_and_batches_are_as_absent_to_another_as_those_that_never_were(server):
    red = server.client_of("red")
    blue = server.client_of("blue")
    batch = ended(red, begin(red, jsonl(greedy_rows(1)), TEXT))

    def run_file(name):
        return blue.batches.create(input_file_id=name, endpoint=TEXT, completion_window="24h")

    def refusal(call, name):
        with pytest.raises(openai.NotFoundError) as raised:
            call(name)
        return raised.value.body["message"].replace(name, "")

    on_files = [
        blue.files.retrieve,
        blue.files.content,
        blue.files.delete,
        run_file,
        lambda n: blue.files.list(after=n),
    ]
    on_batches = [blue.batches.retrieve, blue.batches.cancel, lambda name: blue.batches.list(after=name)]
    for name, calls in {batch.input_file_id: on_files, batch.output_file_id: on_files, batch.id: on_batches}.items():
        for call in calls:
            assert refusal(call, name) == refusal(call, "never")
    assert blue.files.list().data == blue.batches.list().data == []
    assert len(lines(red, batch.output_file_id)) == 1


def test_the_batches_of_a_killed_replica_end_with_every_row_once(server):
    def replacement_answers():
        with contextlib.suppress(openai.APIError):  # The proxy may not have noticed the death yet.
            return client.models.list().data[0].created >= killed_at

    client = server.strict.with_options(max_retries=8)
    rows = greedy_rows(12, tokens=32)
    file = client.files.create(file=jsonl(rows), purpose="batch")
    fields = {"input_file_id": file.id, "endpoint": TEXT, "completion_window": "24h"}
    batches = [client.batches.create(**fields) for _ in range(10)]  # Serve deals them out.
    wait_for(lambda: client.batches.retrieve(batches[0].id).request_counts.completed, pause=0.02)
    victim, _ = server.named(":Ingress")
    victim.kill()
    killed_at = int(time.time())
    wait_for(replacement_answers)
    for batch in [ended(client, batch) for batch in batches]:
        assert [each["custom_id"] for each in lines(client, batch.output_file_id)] == [r["custom_id"] for r in rows]
        assert (batch.status, batch.error_file_id, batch.usage.output_tokens) == ("completed", None, 12 * 32)
    assert any(f"Taking over the batch {batch.id}" in server.log for batch in batches)
