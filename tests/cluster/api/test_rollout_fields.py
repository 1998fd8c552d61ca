"""The fields and the route that trainers use, in vLLM's shapes. test_rollouts.py checks the engine's values."""

import base64
import io
import json

import numpy as np
import pytest
from scripted import calling

from latentserve.workers.protocol.messages import RoutedExperts

CHAT, TEXT, TOKENS = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
PROMPT = [11, 12, 13, 14, 15]
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "Hello"}]},
    TEXT: {"prompt": PROMPT},
    TOKENS: {"token_ids": PROMPT},
}
REPLY = "One two three four five six seven"
FOR_TRAINERS = {"max_logprobs": 100, "logprobs_mode": "processed_logprobs", "enable_return_routed_experts": True}
FOR_TRAINERS |= {"exclude_tools_when_tool_choice_none": False}


def post(server, path, fields):
    return server.http.post(path, json=BODIES[path] | fields)


def choices_of(server, path, fields):
    """All the chunks' choices, if the reply is streamed."""
    response = post(server, path, fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()["choices"]
    events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: {")]
    return [choice for event in events for choice in json.loads(event)["choices"]]


def asking(path, count):
    return {"logprobs": True, "top_logprobs": count} if path == CHAT else {"logprobs": count}


@pytest.fixture
def trainers(scripted_with, monkeypatch):
    """Its engine routes the token at each position to the experts `position` and `position + 1`, in three layers."""
    server = scripted_with(**FOR_TRAINERS)
    plain = server.router._outputs

    def with_experts(submit, reply):
        start = submit.sampling.experts_from
        if start is not None and submit.generated:
            start = len(submit.prompt) + len(submit.generated) - 1 - submit.forced
        for output in plain(submit, reply):
            if start is not None:
                end = len(submit.prompt) + output.position + len(output.tokens) - 1
                rows = routed(start, end)
                output = output._replace(experts=RoutedExperts(start, rows.shape, "uint16", rows.tobytes()))
                start = end
            yield output

    monkeypatch.setattr(server.router, "_outputs", with_experts)
    return server


def routed(start, end):
    return (np.arange(start, end)[:, None, None] + np.array([[0, 1]] * 3)).astype(np.uint16)


def experts_of(choices, index=0):
    files = [each["routed_experts"] for each in choices if each["index"] == index and each["routed_experts"]]
    return np.concatenate([np.load(io.BytesIO(base64.b64decode(file))) for file in files])


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_are_named_by_their_ids_and_the_end_token_has_a_logprob(scripted, stream):
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True, "stream": stream}
    text = choices_of(scripted, TEXT, fields | asking(TEXT, 2))
    tokens = [token for choice in text for token in choice["token_ids"]]
    expected = [{f"token_id:{token}": -0.5, f"token_id:{token + 1}": -1.5} for token in tokens]
    assert tokens[-1] == scripted.router.end
    assert [name for choice in text for name in choice["logprobs"]["tokens"]] == [min(each) for each in expected]
    assert [top for choice in text for top in choice["logprobs"]["top_logprobs"]] == expected
    chat = choices_of(scripted, CHAT, fields | asking(CHAT, 2))
    tops = [entry["top_logprobs"] for choice in chat for entry in choice["logprobs"]["content"]]
    assert [{each["token"]: each["logprob"] for each in top} for top in tops] == expected


@pytest.mark.parametrize("path", BODIES)
def test_the_flags_and_the_lists_of_tokens_reach_the_engine(scripted, trainers, path):
    lists = {"allowed_token_ids": [7, 8], "logprob_token_ids": [9, 3, 9]}
    choices_of(trainers, path, asking(path, 100) | lists)
    sampling = trainers.submit.sampling
    assert (sampling.allowed_tokens, sampling.logprob_tokens, sampling.processed_logprobs) == ((7, 8), (9, 3), True)
    [choice] = choices_of(scripted, path, asking(path, 20))
    assert not scripted.submit.sampling.processed_logprobs and "routed_experts" not in choice
    assert "20 (--max-logprobs)" in post(scripted, path, asking(path, 21)).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, asking(CHAT, 101), "top_logprobs"),
        (TEXT, {"logprobs": 1, "prompt_logprobs": 101}, "prompt_logprobs"),
        (TEXT, {"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        (TEXT, {"allowed_token_ids": [5], "guided_regex": "a+"}, "allowed_token_ids"),
        (TOKENS, {"sampling_params": {"logprob_token_ids": [-1]}}, "logprob_token_ids"),
        (CHAT, {"logprob_token_ids": [5]}, "logprob_token_ids"),
        (TEXT, {"logprob_token_ids": [5], "logprobs": 1, "echo": True}, "echo"),
        (TEXT, {"routed_experts_prompt_start": 6}, "routed_experts_prompt_start"),
        (TOKENS, {"features": {"mm_hashes": {}}}, "features"),
        (TOKENS, {"output_mode": "derender"}, "output_mode"),
        (TOKENS, {"token_ids": []}, "token_ids"),
        (TOKENS, {"token_ids": ["a"]}, "token_ids.0"),
        (TOKENS, {"sampling_params": {"bad_words": ["a"]}}, "sampling_params.bad_words"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(trainers, path, fields, param):
    response = post(trainers, path, fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_routed_experts_need_their_flag_and_can_be_declined(scripted, trainers):
    assert "--enable-return-routed-experts" in post(scripted, TEXT, {"return_routed_experts": True}).text
    choices_of(trainers, TEXT, {"return_routed_experts": False})
    assert trainers.submit.sampling.experts_from is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_each_choice_has_the_experts_of_all_its_tokens_but_the_last(trainers, path, stream):
    trainers.say(REPLY, "No.")
    fields = {"n": 2, "stop": " five", "routed_experts_prompt_start": 2, "return_token_ids": True, "stream": stream}
    choices = choices_of(trainers, path, fields)
    for index, count in enumerate([5, 3]):
        assert sum(len(choice["token_ids"]) for choice in choices if choice["index"] == index) == count
        assert np.array_equal(experts_of(choices, index), routed(2, len(trainers.submit.prompt) + count - 1))


def test_the_tokens_that_end_a_reasoning_budget_have_experts_too(trainers):
    trainers.say(REPLY, "Done.")
    fields = {"enable_thinking": True, "thinking_token_budget": 2, "return_token_ids": True}
    [choice] = choices_of(trainers, CHAT, fields)
    assert choice["message"]["content"] == "Done."
    assert np.array_equal(experts_of([choice]), routed(0, len(trainers.submit.prompt) + len(choice["token_ids"]) - 1))


def test_with_vllms_meaning_of_none_the_tools_are_shown_and_a_call_stays_text(trainers):
    trainers.say(call := calling("clock", "{}"))
    tools = [{"type": "function", "function": {"name": "clock", "strict": True}}]
    [choice] = choices_of(trainers, CHAT, {"tools": tools, "tool_choice": "none"})
    assert '"clock"' in trainers.prompt and not (
        trainers.submit.sampling.grammar or trainers.submit.sampling.logit_bias
    )
    assert choice["message"] == {"role": "assistant", "content": call}


def test_the_token_route_answers_in_vllms_shape(scripted):
    scripted.say(REPLY)
    sampling = {"max_tokens": 2, "temperature": 0.5, "top_k": 0, "logprobs": 2, "prompt_logprobs": 0, "output_kind": 2}
    body = post(scripted, TOKENS, {"request_id": "r1", "features": None, "sampling_params": sampling}).json()
    [choice] = body["choices"]
    tokens = scripted.language.tokenizer.encode("One two", add_special=False)
    own = {"token_id": tokens[0], "logprob": -0.5, "rank": 1}
    second = {"token_id": tokens[0] + 1, "logprob": -1.5, "rank": 2}
    assert (scripted.submit.prompt, scripted.submit.sampling.temperature) == (PROMPT, 0.5)
    assert (body["request_id"], body["usage"]["total_tokens"], len(body["prompt_logprobs"])) == ("r1", 7, 5)
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (tokens, "length", None)
    assert choice["logprobs"]["content"][0] == own | {"top_logprobs": [own, second]}


def test_the_token_route_streams_text_and_names_its_stop(scripted):
    scripted.say(REPLY)
    choices = choices_of(scripted, TOKENS, {"output_mode": "text", "stream": True, "sampling_params": {"stop": " six"}})
    assert "".join(choice["text"] for choice in choices) == "One two three four five"
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", " six")
