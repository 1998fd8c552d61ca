"""The official client against the demo model on two ranks."""

import re
import subprocess
import sys

import openai
import pytest
import tiny
import transformers
from paths import ROOT
from servers import wait_for

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3,"


def test_the_served_demo_gives_the_original_models_greedy_tokens(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL)
    messages = [{"role": "user", "content": "Explain how a rainbow forms."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = tiny.greedy(tiny.oracle(DEMO_ORIGINAL), prompt, 24)
    reply = server.client.chat.completions.create(
        model=server.model, messages=messages, temperature=0, max_tokens=24, extra_body={"return_token_ids": True}
    )
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (prompt, expected)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (tokenizer.decode(expected), "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 24)


def test_a_stream_has_a_role_then_text_then_a_reason_then_usage(server):
    ask = {"model": server.model, "messages": QUESTION, "temperature": 0}
    whole = server.client.chat.completions.create(**ask)
    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "Paris" in whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)


def test_a_prediction_changes_no_reply_and_the_usage_and_the_log_count_its_tokens(server):
    messages = [{"role": "user", "content": "Explain how a volcano forms."}]
    ask = {"model": server.model, "messages": messages, "seed": 3, "max_tokens": 40}
    plain = server.client.chat.completions.create(**ask)
    text = plain.choices[0].message.content
    right, wrong = (
        server.client.chat.completions.create(**ask, prediction={"type": "content", "content": content})
        for content in ([{"type": "text", "text": text}], "lorem ipsum " * 30)
    )
    assert right.choices[0].message.content == wrong.choices[0].message.content == text
    details = [reply.usage.completion_tokens_details for reply in (plain, right, wrong)]
    counts = [(each.accepted_prediction_tokens, each.rejected_prediction_tokens) for each in details]
    assert counts[0] == (0, 0) and counts[1][0] > 0 == counts[1][1] and counts[2][0] == 0 < counts[2][1]
    wait_for(lambda: re.search(r"drafted_tokens [1-9]\d*, accepted_tokens [1-9]", server.log), 10)


def test_ignore_eos_runs_past_the_end(server):
    ask = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_tokens": 30}
    assert server.client.chat.completions.create(**ask).usage.completion_tokens < 30
    assert server.client.chat.completions.create(**ask, extra_body={"ignore_eos": True}).usage.completion_tokens == 30


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "reason"),
    [("5, 6, 7", 20, " 4, ", "stop"), (["4, 5, 9"], 6, " 4, 5,", "length")],
    ids=["hit", "near miss"],
)
def test_no_part_of_a_stop_is_streamed_and_a_near_miss_is(server, stop, max_tokens, text, reason):
    ask = {"model": server.model, "prompt": COUNTING, "temperature": 0, "stop": stop, "max_tokens": max_tokens}
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(**ask, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text, reason)
    assert server.client.completions.create(**ask).choices[0].text == text


def test_cjk_and_emoji_split_over_tokens_stream_whole(server):
    line = "龘🦩鑫🪐 "
    chunks = server.client.completions.create(
        model=server.model, prompt=line * 5 + line[:2], temperature=0, max_tokens=30, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks).startswith(line[2:] + line)


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(**seed):
        return server.complete("Once", max_tokens=12, temperature=1.5, ignore_eos=True, **seed)["token_ids"]

    assert sample(seed=5) == sample(seed=5) != sample(seed=6)
    assert sample() != sample()


def test_an_unknown_model_is_the_clients_own_error(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.client.chat.completions.create(model="gpt-4", messages=QUESTION)
    assert caught.value.code == "model_not_found"
    assert server.client.models.retrieve("latentserve-demo").id == server.model


def test_the_example_halves_a_cache_and_goes_on_with_the_diary(server):
    script = ROOT / "examples" / "halve_the_cache.py"
    output = subprocess.run([sys.executable, script, server.url], capture_output=True, text=True, check=True).stdout
    whole, halved = map(int, re.findall(r"(\d+) tokens in", output))
    assert 0.5 < halved / whole < 0.55 and "the keeper counted" in output.splitlines()[-1]
