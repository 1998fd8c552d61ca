"""However a reply is cut into tokens and steps, it reads the same."""

import json
import random

import pytest
import tiny

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.ingress.choice import Choice, ParseOptions
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.text import formats
from latentserve.cluster.text.reasoning import Thinking
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.messages import Key, Output, Sampling, Submit

# ruff: noqa: RUF001
TRICKY = {"code": 'if (a < b) { "}" } \\ ``` </tool_call> 你好', "n": [1, {"deep": None}]}
ARGUMENTS = json.dumps(TRICKY, ensure_ascii=False)
BOTH = [("run", TRICKY), ("get.time", {})]
SCHEMAS = {"run": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}, "get.time": {}}
# The format, what the model writes, and the content and calls in it.
REPLIES = {
    "v3": (
        formats.V3,
        f"On it.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>run\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get.time\n```json\n{}\n```<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
        "On it.",
        BOTH,
    ),
    "v3.1": (
        formats.V3_1,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>run<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get.time<｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
        BOTH,
    ),
    "kimi": (
        formats.KIMI,
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.run:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|>\n<|tool_call_begin|>functions.get.time:1 <|tool_call_argument_begin|> {}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        "",
        BOTH,
    ),
    "glm": (
        formats.HERMES,
        "\n<tool_call>run\n<arg_key>zip</arg_key>\n<arg_value>75001</arg_value>\n<arg_key>n</arg_key><arg_value>3"
        "</arg_value></tool_call><tool_call>get.time</tool_call>",
        "",
        [("run", {"zip": "75001", "n": 3}), ("get.time", {})],
    ),
    "hermes": (
        formats.HERMES,
        f'a < b\n<tool_call>\n{{"name": "run", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>{"arguments": {}, "name": "get.time"}</tool_call>\nDone. <tool',
        "a < b\n\nDone. <tool",
        BOTH,
    ),
    "no call": (formats.HERMES, "<tool_call>not a call</tool_call> <tool_call>ru", None, []),
}


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer(checkpoint("v3"))


def add_up(tokenizer, steps, options, min_tokens=0):
    choice = Choice(Submit(key := Key("a", 0, 0), [5], Sampling(0, 999, min_tokens=min_tokens)), tokenizer, options)
    total = Delta(0)
    for output in [*(Output(key, 0, tokens) for tokens in steps), Output(key, 0, [1], "stop")]:
        if not choice.finished:
            choice.read(output, delta := Delta(0))
            total.add(delta)
    return total


def read(tokenizer, steps, options, min_tokens=0):
    total = add_up(tokenizer, steps, options, min_tokens)
    calls = [(call.name, json.loads(call.arguments)) for call in total.calls]
    return total.reasoning, total.text, calls, render.finish_reason(total.finish)


@pytest.fixture(scope="module")
def every_way(tmp_path_factory):
    """Read a text in tokens of random sizes, in steps of random lengths, and cut once at every character."""

    def readings(text, options):
        rng, splits = random.Random(0), [[text[:at], text[at:]] for at in range(len(text))] + [list(text)]
        for _ in range(30):
            cuts = sorted(rng.sample(range(len(text)), len(text) // 4))
            splits.append([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
        pieces = {piece for split in splits for piece in split if piece}
        wrapped = tiny.byte_tokenizer()
        wrapped.add_tokens(sorted(pieces - wrapped.get_vocab().keys()))
        wrapped.backend_tokenizer.decoder = tiny.decoders.Fuse()
        wrapped.save_pretrained(folder := tmp_path_factory.mktemp("pieces"))
        tokenizer = Tokenizer(folder)
        for split in splits:
            tokens, size = [tokenizer.backend.token_to_id(piece) for piece in split if piece], rng.randint(1, 5)
            yield read(tokenizer, [tokens[at : at + size] for at in range(0, len(tokens), size)], options)

    return readings


@pytest.mark.parametrize("name", REPLIES)
def test_tool_calls_cut_at_every_boundary_give_the_same_parse(every_way, name):
    form, text, content, calls = REPLIES[name]
    expected = ("Hm, <tool_call>.", text if content is None else content, calls, "tool_calls" if calls else "stop")
    options = ParseOptions(thinking=Thinking.OPENED, tool_format=form, schemas=SCHEMAS)
    for found in every_way(f"Hm, <tool_call>.</think>{text}", options):
        assert found == expected


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "answer"),
    [
        (Thinking.OPENED, "a END b</think>\n\nc </think> END d", "a END b", "c </think> "),
        (Thinking.OPENED, "<think>\nagain</think>EN", "again", "EN"),
        (Thinking.OPENED, "ends in </thi", "ends in </thi", "ends in </thi"),
        (Thinking.OPENED, "a</think>\n</think>b", "a", "b"),
        (Thinking.MAYBE, "\n<think>a\n</think>\nb", "a\n", "b"),
        (Thinking.MAYBE, " <thin ice <think>", "", " <thin ice <think>"),
        (Thinking.MAYBE, " <thi", "", " <thi"),
        (Thinking.NEVER, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_split_out_and_stops_apply_after_it(every_way, thinking, text, reasoning, answer):
    for found in every_way(text, ParseOptions(["END"], thinking=thinking)):
        assert found == (reasoning, answer, [], "stop")


def test_without_parallel_calls_the_first_ends_the_reply(tokenizer):
    for form, text, _, calls in list(REPLIES.values())[:5]:
        options = ParseOptions(tool_format=form, schemas=SCHEMAS, single_call=True)
        assert read(tokenizer, [tokenizer.encode(text)], options)[2:] == (calls[:1], "tool_calls")


def test_a_stop_waits_for_min_tokens_and_may_be_kept(tokenizer):
    assert (
        read(tokenizer, [tokenizer.encode("a.b.c.d")], ParseOptions(["."], keep_stop=True), min_tokens=2)[1] == "a.b."
    )


@pytest.mark.parametrize(("text", "stop"), [("one; two.", ";"), ("one. two;", "."), ("neither", None)])
def test_a_choice_tells_which_stop_string_ended_it(tokenizer, text, stop):
    assert add_up(tokenizer, [tokenizer.encode(text)], ParseOptions([".", ";"])).stop_string == stop
