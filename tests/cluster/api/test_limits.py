"""What is over a limit is refused in words that name it, and what users really bring is served."""

import asyncio
import dataclasses
import json
from unittest import mock

import psutil
import pytest
from pydantic import ValidationError
from scripted import api_of

from latentserve.cluster.api import large_json
from latentserve.cluster.api.assistants.requests import RunRequest, ToolOutputs
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.settings import Settings
from latentserve.cluster.text.prompts import jinja
from latentserve.workers.protocol.messages import Logprob, Opening, Output

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 1 << 20


class InstantRouter:
    """Each choice gets three tokens at once."""

    longest = 2 * CONTEXT

    def __init__(self):
        self.metrics = mock.Mock()
        self.submits = []

    def admit(self, tenant):
        pass

    def abort(self, key):
        pass

    def submit(self, submit, sink):
        self.submits.append(submit)
        score = Logprob(-1.0, [(70, -1.0), (71, -2.0)])
        opening = Opening(0, 0, [score] * (len(submit.prompt) - 1) if submit.sampling.score_prompt else [], "")
        scores = None if submit.sampling.logprobs is None else [score] * 3
        sink.put([Output(submit.key, 0, [70, 71, 72], "length", None, scores, opening)])


@pytest.fixture(scope="module")
def language(checkpoint):
    language = Language(Settings(model=str(checkpoint("v3"))))
    language.model = dataclasses.replace(language.model, context=CONTEXT, vocabulary=200_000)
    return language


@pytest.fixture(scope="module")
def router():
    return InstantRouter()


@pytest.fixture(scope="module")
def api(language, router, tmp_path_factory):
    async def create():  # It starts a task, which these tests do not need.
        return api_of(Generator(Settings(data_dir=str(tmp_path_factory.mktemp("store"))), language, router))

    return asyncio.run(create())


async def post(api, path, body):
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await api(scope, incoming.get, sent.put)
    start, *rest = [sent.get_nowait() for _ in range(sent.qsize())]
    return start["status"], b"".join(message["body"] for message in rest).decode()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def optional(count):
    return {"type": "object", "properties": {f"property_{number}": {"type": "string"} for number in range(count)}}


def endless(number):
    """Far too slow to compile, in little memory."""
    return {
        "anyOf": [optional(2000) | {"title": str(each), "maxProperties": 9999} for each in range(number, number + 12)]
    }


def bias(count):
    return dict.fromkeys(range(count), 1)


REFUSED = {
    "values": (CHAT, lambda: {"messages": [1] * 10**6}, "more values than the limit of 524,288"),
    "values in a response": ("/v1/responses", lambda: {"input": [1] * 10**6}, "limit of 524,288"),
    "values in a schema's text": (TEXT, lambda: {"prompt": "a", "guided_json": str([1] * 10**6)}, "limit of 524,288"),
    "unknown numbers": (TEXT, lambda: {"prompt": "a", "other": [1] * 5 * 10**6}, "limit of 4,718,592"),
    "strings": (TEXT, lambda: {"prompt": [""] * 10**6}, "more strings than the limit of 524,288"),
    "digits": (TEXT, lambda: {"prompt": [10**100]}, "more digits than the limit of 100"),
    "many floats": (TEXT, lambda: {"prompt": [0.5] * 10**6}, "not integers than the limit of 524,288"),
    "floats": (TEXT, lambda: {"prompt": [0.5] * 10**5}, "prompt: Input should be a string, a list of token IDs"),
    "a large body's first error": (CHAT, lambda: {"messages": HELLO * 999 + [1]}, "messages.999: "),
    "tokenize": ("/tokenize", lambda: {"prompt": "1" * (2**20 + 1)}, "more tokens than the limit of 1,048,576"),
    "tokens times n": (TEXT, lambda: {"prompt": [5] * 140_000, "n": 128}, "limit of 16,777,216"),
    "biases": (TEXT, lambda: {"prompt": ["a"] * 2000, "logit_bias": bias(600)}, "limit of 1,048,576"),
    "grammars": (TEXT, lambda: {"prompt": ["a"] * 2000, "guided_json": optional(600)}, "limit of 33,554,432"),
    "scores": (TEXT, lambda: {"prompt": [5] * 4000, "n": 128, "echo": True, "logprobs": 20}, "limit of 8,388,608"),
    "optional properties": (TEXT, lambda: {"prompt": "a", "guided_json": optional(10_000)}, "limit of 2,000"),
    "repeats": (TEXT, lambda: {"prompt": "a", "guided_regex": "((b{1000}){1000}){950}"}, "it is too complex"),
    "choices": (TEXT, lambda: {"prompt": "a", "guided_choice": ["a"] * 200_000}, "limit of 1 MiB"),
}
SERVED = {
    "a whole context of IDs": lambda: {"prompt": [5] * (CONTEXT - 1)},
    "lm-eval's batch": lambda: {"prompt": [[5] * 500] * 32, "echo": True, "logprobs": 1, "max_tokens": 1},
    "a bias on every token": lambda: {"prompt": "a", "n": 128, "logit_bias": bias(200_000)},
    "600 optional properties": lambda: {"prompt": "a", "guided_json": optional(600)},
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_over_a_limit_is_refused_and_the_limit_is_named(api, router, name):
    path, body, words = REFUSED[name]
    router.submits.clear()
    status, reply = asyncio.run(post(api, path, body()))
    assert status == 400 and words in json.loads(reply)["error"]["message"], reply[:500]
    assert not router.submits


@pytest.mark.parametrize("name", SERVED)
def test_a_large_but_reasonable_request_is_served(api, name):
    status, reply = asyncio.run(post(api, TEXT, SERVED[name]()))
    assert status == 200 and json.loads(reply)["choices"], reply[:500]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (ChatRequest, {"messages": [1, 1]}),
        (ChatRequest, {"messages": [{"role": "assistant", "tool_calls": [1, 1]}]}),
        (ChatRequest, {"messages": HELLO, "logit_bias": {"a": 1, "b": 1}}),
        (ChatRequest, {"messages": HELLO, "structured_outputs": {"choice": [1, 1]}}),
        (ResponseRequest, {"input": [{"type": "reasoning", "content": [1, 1]}]}),
        (RunRequest, {"assistant_id": "a", "thread": {"messages": [1, 1]}}),
        (ToolOutputs, {"tool_outputs": [1, 1]}),
    ],
)
def test_a_list_or_an_object_is_checked_no_further_than_its_first_error(kind, fields):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(fields)
    assert caught.value.error_count() == 1


def test_a_template_that_takes_too_long_is_stopped(api, monkeypatch):
    monkeypatch.setattr(jinja, "MAX_SECONDS", -1)
    status, reply = asyncio.run(post(api, CHAT, {"messages": HELLO}))
    assert status == 400 and "The chat template takes longer" in reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 2}),
        (TEXT, {"prompt": 'naïve "text"', "echo": True, "logprobs": 2}),
    ],
)
def test_a_reply_written_in_many_pieces_is_the_same(api, monkeypatch, path, body, stream):
    def choices():
        _, reply = asyncio.run(post(api, path, body | {"n": 2, "stream": stream, "return_token_ids": True}))
        texts = [event.removeprefix("data: ") for event in reply.split("\n\n")[:-2]] if stream else [reply]
        return [choice for text in texts for choice in json.loads(text)["choices"]]

    whole = choices()
    monkeypatch.setattr(large_json, "BATCH", 2)
    monkeypatch.setattr(large_json, "CHUNK_CHARACTERS", 10)
    assert choices() == whole
    assert [choice["token_ids"] for choice in whole] == [[70, 71, 72]] * 2


def trials(language):
    helper = language.grammars.checker.helper
    return psutil.Process(helper.process.pid).children() if helper else []


def test_slow_grammars_hold_up_no_other_and_stop_when_their_clients_leave(api, language):
    paused = []

    def compiling():
        return [trial for trial in trials(language) if trial not in paused and trial.num_threads() > 1]

    async def scenario():
        await until(lambda: not trials(language))
        requests = []
        try:
            for number in range(3):
                form = {"type": "json_schema", "json_schema": {"schema": endless(number)}}
                requests.append(asyncio.create_task(post(api, TEXT, {"prompt": "a", "response_format": form})))
                await until(compiling)
                paused.extend(compiling())
                paused[-1].suspend()  # Or it could reach its time limit while the next one starts.
            status, _ = await post(api, TEXT, {"prompt": "a", "guided_regex": "ordinary"})
            assert status == 200 and not any(request.done() for request in requests)
            for request in requests:
                request.cancel()
        finally:
            for trial in paused:
                trial.resume()
        await until(lambda: not trials(language))

    verdicts = language.grammars.checker.fault_of.cache_info().currsize
    asyncio.run(scenario())
    assert language.grammars.checker.fault_of.cache_info().currsize == verdicts + 1


def test_a_helper_that_has_died_is_replaced(api, language):
    assert asyncio.run(post(api, TEXT, {"prompt": "a", "guided_regex": "before"}))[0] == 200
    language.grammars.checker.helper.process.kill()
    language.grammars.checker.helper.process.wait()
    assert asyncio.run(post(api, TEXT, {"prompt": "a", "guided_regex": "after"}))[0] == 200
