"""Prompts and replies against the context, and the fields that other servers have for them."""

import re
import shutil

import openai
import pytest
import tiny

HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 8192


def complete(server, prompt, **fields):
    return server.client.completions.create(model="model", prompt=prompt, extra_body=fields)


def test_max_tokens_is_a_ceiling_within_the_context_and_the_servers_limit(scripted, scripted_with):
    scripted.say("one two three four")
    [choice] = complete(scripted, [5] * (CONTEXT - 2), max_tokens=32000).choices
    assert (choice.text, choice.finish_reason) == ("one two", "length")
    limited = scripted_with(max_output_tokens=7)
    limited.client.chat.completions.create(model="model", messages=HELLO, max_tokens=32000)
    assert limited.submit.sampling.max_tokens == 7


@pytest.mark.parametrize(("words", "counted"), [(8429, "has 8429 tokens"), (90_000, "has more than 16384 tokens")])
def test_an_overflow_has_the_usual_code_and_words_and_plain_digits(scripted, words, counted):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(scripted, " word" * words)
    message = caught.value.body["message"]
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 8192 tokens" in message and counted in message
    assert not re.search(r"\b429\b", message)


@pytest.mark.parametrize(
    ("fine", "bad"), [("a", " word" * 9000), ("a", " word" * 90_000), ("a", ""), ([5], [10**6])], ids=range(4)
)
def test_a_refusal_says_which_of_several_prompts_is_at_fault(scripted, fine, bad):
    with pytest.raises(openai.BadRequestError, match="Prompt 150 of 200: ") as caught:
        complete(scripted, [fine] * 149 + [bad] + [fine] * 50)
    assert caught.value.param == "prompt.149"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, slice(-3, None)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, slice(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 192}, slice(-8000, None)),
        ({"truncate_prompt_tokens": -1, "max_tokens": 32000}, slice(-8191, None)),
    ],
)
def test_a_prompt_is_truncated_as_in_vllm(scripted, fields, kept):
    text = " ".join(map(str, range(20_000)))
    complete(scripted, text, **fields)
    assert scripted.submit.prompt == scripted.language.tokenizer.backend.encode(text).ids[kept]


def test_a_chat_is_truncated_too(scripted):
    scripted.client.chat.completions.create(model="model", messages=HELLO, extra_body={"truncate_prompt_tokens": 4})
    assert scripted.prompt == "<|im_start|>assistant\n"
    counted = scripted.http.post("/tokenize", json={"messages": HELLO, "truncate_prompt_tokens": 4}).json()
    assert counted["tokens"] == scripted.submit.prompt


def test_a_chat_that_loses_its_think_marker_is_answered_outside_the_block(scripted):
    fields = {"truncate_prompt_tokens": 3, "truncation_side": "right", "thinking": True}
    reply = scripted.client.chat.completions.create(model="model", messages=HELLO, extra_body=fields)
    assert reply.choices[0].message.content == "Yes."


def test_a_prompts_logprobs_have_vllms_shape_beside_the_replys_own_count(scripted):
    body = {"prompt": [40, 50], "prompt_logprobs": 2, "logprobs": 1}
    [choice] = scripted.http.post("/v1/completions", json=body).json()["choices"]
    names = {token: scripted.language.tokenizer.decode([token]) for token in (50, 51)}
    assert choice["prompt_logprobs"] == [
        None,
        {
            "50": {"logprob": -0.5, "rank": 1, "decoded_token": names[50]},
            "51": {"logprob": -1.5, "rank": 2, "decoded_token": names[51]},
        },
    ]
    assert {len(top) for top in choice["logprobs"]["top_logprobs"]} == {1}
    chat = scripted.http.post("/v1/chat/completions", json={"messages": HELLO, "prompt_logprobs": 0}).json()
    assert [list(each) for each in chat["prompt_logprobs"][1:]] == [[str(t)] for t in scripted.submit.prompt[1:]]
    assert chat["choices"][0]["logprobs"] is None
    assert "cannot be streamed" in scripted.http.post("/v1/completions", json=body | {"stream": True}).text


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_a_stream_takes_a_prompt_logprobs_of_0(scripted, route):
    body = {"prompt": "Hello", "messages": HELLO, "prompt_logprobs": 0, "stream": True}
    reply = scripted.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == 200 and "prompt_logprobs" not in reply.text


def test_a_suffix_needs_a_model_that_fills_in_a_middle(scripted, scripted_with, checkpoint, tmp_path):
    body = {"prompt": "def f(", "suffix": "): pass"}
    assert "no tokens for filling" in scripted.http.post("/v1/completions", json=body).text
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.save_pretrained(shutil.copytree(checkpoint("v3"), tmp_path / "coder"))
    coder = scripted_with(model=str(tmp_path / "coder"))
    coder.http.post("/v1/completions", json=body).raise_for_status()
    assert coder.prompt == "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"


def test_deepseeks_and_moonshots_figures_agree_with_openais(scripted):
    messages = [{"role": "user", "content": "word " * 40}]
    for _ in range(2):
        usage = scripted.client.chat.completions.create(model="model", messages=messages).usage
    assert usage.cached_tokens == usage.prompt_cache_hit_tokens == usage.prompt_tokens_details.cached_tokens == 48
    assert usage.prompt_cache_miss_tokens == usage.prompt_tokens - 48
    counted = scripted.http.post("/v1/tokenizers/estimate-token-count", json={"model": "model", "messages": messages})
    assert counted.json() == {"data": {"total_tokens": usage.prompt_tokens}}


def test_verbosity_is_told_to_the_model(scripted):
    prompts = set()
    for verbosity in ("low", "medium", "high", None):
        scripted.client.chat.completions.create(model="model", messages=HELLO, verbosity=verbosity)
        prompts.add(scripted.prompt)
    assert len(prompts) == 3
