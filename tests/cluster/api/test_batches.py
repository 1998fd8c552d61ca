"""Files and batches through OpenAI's client, which checks every answer against its types."""

import asyncio
import gzip
import json
import random

import httpx2
import openai
import pytest
from batching import CHAT, begin, ended, jsonl, lines, row, run
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from latentserve.cluster.api.batches import answering, files, validation
from latentserve.cluster.api.batches.window import Place, Window
from latentserve.cluster.router.suspects import GUILTY
from latentserve.workers.protocol.messages import BACKGROUND, OTHER_MODEL

TWO = [row("a"), row("Zürich")]


def test_files_are_listed_by_purpose_in_pages_and_deleted(scripted):
    api = scripted.client.files
    hour = {"anchor": "created_at", "seconds": 3600}
    made = [api.create(file=(f"é{n}.txt", b"x" * n), purpose="fine-tune", expires_after=hour) for n in range(3)]
    other = api.create(file=("other", b""), purpose="vision")
    assert (made[2].bytes, made[2].filename, made[2].expires_at) == (2, "é2.txt", made[2].created_at + 3600)
    assert api.retrieve(other.id) == other and other.expires_at is None
    assert api.list(limit=10_000).data[:2] == [other, made[2]]
    assert list(api.list(purpose="fine-tune", order="asc", limit=2)) == made
    assert [api.delete(file.id).id for file in api.list(purpose="fine-tune", limit=1)] == [f.id for f in made[::-1]]
    for call in (api.retrieve, api.content, api.delete):
        with pytest.raises(openai.NotFoundError):
            call(made[0].id)


def test_a_file_over_the_json_limit_comes_back_byte_for_byte_even_if_it_was_sent_compressed(scripted):
    data = random.Random(0).randbytes(1001) * 34_000
    form = httpx2.Request("POST", scripted.url, data={"purpose": "batch"}, files={"file": ("big", data)})
    headers = {"Content-Type": form.headers["content-type"], "Content-Encoding": "gzip"}
    file = scripted.http.post("/v1/files", content=gzip.compress(form.read(), 1), headers=headers).json()
    assert scripted.client.files.content(file["id"]).content == data


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"json": {"purpose": "batch"}}, 400, "multipart/form-data"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 400, "multipart"),
        ({"files": {"file": b"x"}}, 400, "purpose"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "5"}}, 400, "3600"),
        ({"files": {"file": b"x" * 1001}, "data": {"purpose": "batch"}}, 413, "over the limit"),
        ({"files": {"other": b"x" * 3000}}, 413, "over the limit"),
    ],
)
def test_a_bad_upload_is_told_why(scripted, monkeypatch, sent, status, cause):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(files, "MAX_FORM_BYTES", 2000)
    reply = scripted.http.post("/v1/files", **sent)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}, ChatCompletion),
        ("/v1/completions", {"prompt": "Hi", "echo": True}, Completion),
        ("/v1/responses", {"input": "Hi"}, Response),
    ],
)
def test_a_row_gets_what_its_live_route_gives_at_the_lowest_priority(scripted, url, body, kind):
    def stable(value):
        if isinstance(value, dict):
            changing = ("id", "created", "created_at", "completed_at")
            return {name: stable(each) for name, each in value.items() if name not in changing}
        return [stable(each) for each in value] if isinstance(value, list) else value

    scripted.say("One\u2028line.")
    live = scripted.http.post(url, json=body).json()
    scripted.reset()
    scripted.say("One\u2028line.")
    batch, [result], errors = run(scripted.client, jsonl([row("a", url, **body, priority=-5)]), url)
    assert (result["custom_id"], result["error"], result["response"]["status_code"], errors) == ("a", None, 200, [])
    assert stable(result["response"]["body"]) == stable(live)
    assert kind.model_validate(result["response"]["body"]).usage.total_tokens == batch.usage.total_tokens
    assert scripted.submit.priority == BACKGROUND


def test_a_finished_batch_has_its_times_counts_usage_and_files(scripted):
    client = scripted.client
    rows = [row(n, model="model") for n in range(12)]
    hours = {"anchor": "created_at", "seconds": 7200}
    batch, results, _ = run(client, jsonl(rows), metadata={"job": "nightly"}, output_expires_after=hours)
    assert [each["custom_id"] for each in results] == list(range(12))
    assert len({each["response"]["request_id"] for each in results}) == 12
    assert (batch.status, batch.model, batch.metadata) == ("completed", "model", {"job": "nightly"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert batch.expires_at == batch.created_at + 86400 and batch.error_file_id is None
    assert batch.request_counts.to_dict() == {"total": 12, "completed": 12, "failed": 0}
    assert batch.usage.input_tokens == sum(len(submit.prompt) for submit in scripted.router.submits)
    output = client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at) == ("batch_output", output.created_at + 7200)
    assert client.batches.list(limit=1).data == [batch]
    with pytest.raises(openai.ConflictError, match="'completed'"):
        client.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.batches.create(input_file_id=output.id, endpoint=CHAT, completion_window="24h")


def test_a_rows_response_is_stored_and_can_be_continued(scripted):
    rows = [row("a", "/v1/responses", input="Hi there"), row("b", "/v1/responses", input="Hi", background=True)]
    _, [result], [error] = run(scripted.client, jsonl(rows), "/v1/responses")
    name = result["response"]["body"]["id"]
    assert scripted.http.get(f"/v1/responses/{name}").json() == result["response"]["body"]
    scripted.client.responses.create(input="And?", previous_response_id=name)
    assert "Hi there" in scripted.prompt and "Yes." in scripted.prompt
    assert error["error"]["param"] == "background"


def test_each_bad_row_is_reported_by_its_line_and_the_rest_go_on(scripted):
    bad = [
        (b'{"custom_id": "cut', "not JSON"),
        (b"[]", "not a JSON object"),
        (b'{"custom_id": "caf\xe9"}', "not UTF-8"),
        (row(None), "custom_id is missing"),
        (row(["x"]), "must be a string"),
        (row("first"), "Line 1 has the same custom_id"),
        (row("url") | {"url": "/v1/embeddings"}, "'/v1/embeddings' is not the batch's endpoint"),
        (row("method") | {"method": "GET"}, "method"),
        (row("body") | {"body": None}, "body: Field required"),
        (row("stream", stream=True), "stream cannot be used in a batch"),
        (row("field", temperature=-1), "temperature"),
        (row("model", model="gpt"), "'gpt' does not exist"),
        (row("token", logit_bias={"99999999": 1}), "outside the vocabulary"),
    ]
    batch, results, errors = run(scripted.client, jsonl([row("first"), b"", *(each for each, _ in bad), row("last")]))
    assert [each["custom_id"] for each in results] == ["first", "last"]
    assert [each["error"]["line"] for each in errors] == list(range(3, 3 + len(bad)))
    for error, (_, cause) in zip(errors, bad, strict=True):
        assert cause in error["error"]["message"]
    assert [each["response"]["status_code"] for each in errors[-3:]] == [400, 404, 400]
    assert (batch.status, batch.request_counts.failed) == ("completed", len(bad))


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + jsonl(TWO).replace(b"\n", b"\r\n \r\n"),
        jsonl(TWO).replace(b"\n", b"\r").rstrip(),
        "\n".join(json.dumps(each, ensure_ascii=False) for each in TWO).encode("utf-16"),
        jsonl([TWO[0] | {"method": "post", "url": "/Chat/Completions/"}, TWO[1] | {"method": None, "url": None}]),
    ],
    ids=["windows", "no last newline", "utf-16", "case and nulls"],
)
def test_files_as_people_save_them_give_the_clean_result(scripted, monkeypatch, data):
    monkeypatch.setattr(files, "READ_BYTES", 7)
    monkeypatch.setattr("latentserve.cluster.store.contents.READ_BYTES", 7)
    _, results, errors = run(scripted.client, data)
    assert ([each["custom_id"] for each in results], errors) == (["a", "Zürich"], [])


@pytest.mark.parametrize(
    ("data", "code", "line"),
    [(b"\n", "empty_file", None), (b"\nid,prompt\n", "invalid_json_line", 2), (jsonl(TWO * 2), "too_many_tasks", None)],
)
def test_a_file_with_no_request_or_too_many_fails_its_batch(scripted, monkeypatch, data, code, line):
    monkeypatch.setattr(validation, "MAX_ROWS", 3)
    batch = ended(scripted.client, begin(scripted.client, data))
    [error] = batch.errors.data
    assert (batch.status, error.code, error.line, scripted.router.submits) == ("failed", code, line, [])


@pytest.mark.parametrize(("url", "body"), [(CHAT, {}), ("/v1/responses", {"input": "Hi"})])
def test_a_row_is_tried_again_after_the_servers_faults_but_not_after_its_own(scripted, monkeypatch, url, body):
    monkeypatch.setattr(answering, "FIRST_RETRY_SECONDS", 0.001)
    scripted.say(Exception(OTHER_MODEL), Exception("No group came back."), "Fine.")
    _, [result], errors = run(scripted.client, jsonl([row("a", url, **body)]), url)
    assert "Fine." in json.dumps(result) and not errors
    scripted.say(Exception(GUILTY))
    batch = ended(scripted.client, begin(scripted.client, jsonl([row("a", url, **body)]), url))
    assert lines(scripted.client, batch.error_file_id)[0]["error"]["message"] == GUILTY


def test_a_free_place_goes_to_the_key_and_then_the_batch_that_holds_the_fewest():
    async def entered():
        window = Window(lambda: size)
        places = [Place(*each, 1) for each in ["a1", "a1", "a1", "a2", "a3", "b4", "b4"]]
        size = 0
        tasks = [asyncio.create_task(window.enter(place)) for place in places]
        await asyncio.sleep(0)
        size = 5
        window.leave(Place("", "", 0))
        await asyncio.wait(tasks, timeout=0.01)
        return [place.batch for place in places if place not in window.waiting]

    assert asyncio.run(entered()) == ["1", "2", "3", "4", "4"]
