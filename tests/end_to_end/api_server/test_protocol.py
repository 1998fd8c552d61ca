import json
import re
import subprocess

import pytest
import tiny
from servers import COMMAND, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def test_defaults_are_the_operators_and_then_the_checkpoints(server):
    def tokens(**fields):
        return server.complete("Hi", seed=3, max_tokens=40, ignore_eos=True, **fields)["token_ids"]

    assert tokens(temperature=None) == tokens(temperature=1, top_k=200) != tokens(temperature=0)
    assert tokens(temperature=50) != tokens(temperature=50, top_k=-1)


def test_every_end_token_and_stop_token_ends_a_reply_but_not_before_min_tokens(server):
    for token, fields in [(1, {}), (2, {}), (77, {"stop_token_ids": [77], "ignore_eos": True})]:
        reply = server.complete("Hi", logit_bias={token: 100}, min_tokens=3, temperature=0, **fields)
        assert (reply["token_ids"][3:], reply["finish_reason"]) == ([token], "stop")


def test_a_list_of_prompts_with_several_choices_gives_what_each_prompt_gets_alone(server):
    ask = {"model": server.model, "n": 2, "seed": 4, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    alone = [
        c.text for prompt in ("one", "three") for c in server.client.completions.create(prompt=prompt, **ask).choices
    ]
    both = server.client.completions.create(prompt=["one", "three"], **ask)
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(alone))
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (8, 24)
    streamed, options = [""] * 4, {"include_usage": True, "continuous_usage_stats": True}
    for chunk in server.client.completions.create(prompt=["one", "three"], stream=True, stream_options=options, **ask):
        assert chunk.usage.prompt_tokens == 8
        for choice in chunk.choices:
            streamed[choice.index] += choice.text
    assert streamed == alone


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_has_one_entry_for_each_token_and_the_first_is_null(server, max_tokens):
    choice = server.complete("aé", echo=True, logprobs=1, max_tokens=max_tokens, guided_regex="zz")
    found = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("aé" + "z" * max_tokens, "length")
    assert found["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "z"][: 3 + max_tokens]
    assert found["text_offset"] == [0, 1, 1, 2][: 3 + max_tokens]
    assert [value is None for value in found["token_logprobs"]] == [True] + [False] * (2 + max_tokens)
    assert found["top_logprobs"][0] is None and found["top_logprobs"][1][r"bytes:\xc3"] == found["token_logprobs"][1]


def test_chat_logprobs_have_bytes_that_spell_the_text_streamed_or_not(server):
    ask = {"model": server.model, "messages": HELLO, "logprobs": True, "top_logprobs": 3, "max_completion_tokens": 4}
    ask |= {"max_tokens": 1, "extra_body": {"guided_regex": "🦩+"}}
    entries = server.client.chat.completions.create(**ask).choices[0].logprobs.content
    chunks = server.client.chat.completions.create(**ask, stream=True)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "🦩"
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 4
    streamed = [entry.logprob for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == pytest.approx([entry.logprob for entry in entries], abs=1e-4)


def test_an_automatic_call_streams_and_none_leaves_it_as_text(server):
    written = 'Sure.<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "add"}}]
    ask = {"model": server.model, "messages": HELLO, "tools": tools, "extra_body": {"guided_choice": [written]}}
    ask["extra_body"] |= {"logit_bias": {tiny.byte_tokenizer().encode("S")[0]: 100}}
    with server.client.chat.completions.stream(
        **ask | {"tools": [{"type": "function", "function": {"name": "add", "strict": True}}]}
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
    assert server.client.chat.completions.create(**ask, tool_choice="none").choices[0].message.content == written


def test_tokenize_gives_the_prompt_that_generation_uses_and_detokenize_undoes_it(server):
    tokens = server.request("/tokenize", {"messages": HELLO})[1]["tokens"]
    reply = server.request("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, "return_token_ids": True})[1]
    assert reply["prompt_token_ids"] == tokens
    assert server.request("/detokenize", {"tokens": tokens})[1] == {"prompt": "<s><turn>user: Hello\n<turn>assistant: "}


def test_a_request_logs_its_id_and_timings_and_none_of_its_text(server):
    messages = [{"role": "user", "content": "A private matter"}]
    reply = server.client.chat.completions.with_raw_response.create(model=server.model, messages=messages, max_tokens=5)
    [line] = wait_for(lambda: [line for line in server.log.splitlines() if reply.headers["x-request-id"] in line])
    assert re.search(r"finished: tokenise .* queue .* prefill .*tokens/s.* decode .*tokens/s", line)
    assert "private" not in server.log


def test_the_chat_command_streams_a_reply_and_keeps_control_characters_off_the_terminal(server):
    command = [COMMAND, "chat", server.url, "--api-key", server.key or "none"]
    done = subprocess.run(command, input="Hello\n" + "long " * 600 + "\n", capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "--max-context" in done.stdout
    assert not re.search("[\x00-\x08\x0b-\x1f]", done.stdout)


def test_the_bench_command_compares_servers_and_writes_its_figures_and_a_plot(server, tmp_path):
    command = [COMMAND, "bench", server.url, f"localhost:{server.port}", "--api-key", server.key, "--concurrency=2"]
    command += ["--rate=50", "--requests=5", "--tokens-out=7", "--shared-prefix=100"]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 1 and "outside the vocabulary" in refused.stderr
    printed = subprocess.run([*command, "--vocabulary=300"], cwd=tmp_path, capture_output=True, text=True).stdout
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(each["concurrency"], each["rate"]) for each in results] == [(2, None), (None, 50)] * 2
    assert all(each["tokens_per_second"] == pytest.approx(7 * each["requests_per_second"]) for each in results)
    assert printed.count("2 at once") == 2 and (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "(128 tokens, 96 cached" in server.log
