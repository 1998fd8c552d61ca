"""Random tools and calls, through each family's prompt, grammar, parser and history."""

import itertools
import json
import random

import jsonschema
import pytest
from families import FAMILIES, calling, calls_of, result, written_calls
from random_calls import PIECES, random_reply, random_tools

from latentserve.cluster.ingress.outputs import FinishReason
from latentserve.cluster.text.reasoning import Thinking

EVERY_WAY = [(name, special) for name in FAMILIES for special in (True, False)]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def reasoning_of(speaker, exchange, thought, closed):
    opening, closing = speaker.family.think
    thinking = exchange.job.parsing.thinking
    if thinking is Thinking.NEVER:
        return ""
    return (opening if thinking is Thinking.MAYBE else "") + thought + (closing if closed else "")


def check_round_trip(speaker, seed, write=written_calls):
    rng = random.Random(seed)
    family = speaker.family
    tools = random_tools(rng, strict=True)
    calls = [(name, tools[name][1]()) for name in rng.choices(list(tools), k=rng.randint(1, 3))]
    if family.first_marker == "<|tool_calls_section_begin|>":  # It is shown the properties sorted.
        calls = json.loads(json.dumps(calls, sort_keys=True))
    choice = rng.choice(["auto", "required"])
    fields = {"tools": [each for each, _ in tools.values()], "tool_choice": choice, "thinking": True}
    exchange = speaker.ask(ASKED, **fields)
    assert all(name in exchange.prompt for name in tools)

    closed = rng.random() < 0.5
    thought = rng.choice(["Hm.", f"Is {family.first_marker} due? Yes.", f"{family.first_marker}get it"])
    reasoning = reasoning_of(speaker, exchange, thought, closed)
    content = "On it." if choice == "auto" and (closed or not reasoning) else ""
    written = write(family, calls)
    reply = reasoning + content + written
    assert exchange.accepts(reply), reply
    read = exchange.read(reply, rng)
    assert (read.reasoning, read.text) == (thought if reasoning else "", content)
    assert json.dumps(calls_of(read)) == json.dumps(calls)  # To Python, True is 1.
    assert read.finish is FinishReason.TOOL_CALLS

    returned = [(call.id, call.name, json.loads(call.arguments)) for call in read.calls]
    results = [result(call.id, f"Result {call.index}.") for call in read.calls]
    later = speaker.ask([*ASKED, calling(*returned, content=read.text), *rng.sample(results, len(results))], **fields)
    after_calls = later.prompt.partition(written)[2]
    assert all(each["content"] in after_calls for each in results)


def check_grammar(speaker, seed):
    """Returns how many calls it checked."""
    rng = random.Random(seed)
    tools = random_tools(rng, strict=True)
    choice = rng.choice(["auto", "required"])
    exchange = speaker.ask(tools=[each for each, _ in tools.values()], tool_choice=choice, thinking=True)
    form = exchange.job.parsing.tool_format
    fragments = [*PIECES, *tools, *speaker.family.think, '"', '"', "]", "}", "5", "px", form.first_marker]
    fragments += [form.first_marker + form.padding + form.open if form.begin else form.open + next(iter(tools))] * 2
    if form.pairs:
        fragments += [form.pairs.close, form.pairs.before_text, form.pairs.open, form.close] * 2
    count = 0
    for _ in range(4):
        tokens = random_reply(exchange, rng, fragments)
        if tokens is None:
            continue
        reply = speaker.tokenizer.decode(tokens, skip_special=False)
        read = exchange.read(tokens, rng)
        assert read.calls or choice == "auto", reply
        for name, arguments in calls_of(read):
            schema = tools[name][0]["function"]["parameters"]
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), reply
            count += 1
    return count


@pytest.mark.parametrize(("name", "special"), EVERY_WAY)
def test_random_calls_pass_the_grammar_and_come_back_the_same(speaker, name, special):
    for seed in range(10):
        check_round_trip(speaker(name, special), f"{name} {special} {seed}")


@pytest.mark.parametrize(("name", "special"), EVERY_WAY)
def test_whatever_the_grammar_lets_through_is_read_as_valid_arguments(speaker, name, special):
    counts = (check_grammar(speaker(name, special), f"{name} {special} {seed}") for seed in range(12))
    totals = itertools.islice(itertools.accumulate(counts), 2, None)  # Three seeds, and more if they make few calls.
    assert any(total >= 3 for total in totals)
