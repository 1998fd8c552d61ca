"""Well-formed replies with one tag dropped, doubled, self-closed or quoted, cut into random chunks."""

import json
import random
import re

import pytest
from families import FAMILIES, having, tool, written_calls

# ruff: noqa: RUF001
STRING = {"type": "string"}
SCHEMAS = {
    "read": having(path=STRING, lines={"type": "integer"}),
    "write": having(file=STRING, text=STRING, tags={"type": "array"}),
    "read_all": having(folder=STRING),
    "now": having(),
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
TEXTS = ["/a", "two words", "  indented\n", 'say "hi"', "a < b", "{x}", "你好", "```sh\nls\n```", "`", ""]
TAG = re.compile(r"</?｜DSML｜[^<>]*>|<[|｜][^<>]*>|</?(?:tool_call|arg_key|arg_value)>|\[TOOL_CALLS\]|\[ARGS\]")
DAMAGES = {
    "dropped": lambda tag: "",
    "doubled": lambda tag: tag * 2,
    "self-closed": lambda tag: tag.replace(">", "/>"),
}


def random_calls(rng):
    def value(schema):
        return {"string": rng.choice(TEXTS), "integer": rng.randrange(99), "array": [rng.choice(TEXTS)]}[schema["type"]]

    names = rng.sample(list(SCHEMAS), rng.randint(1, 3))
    return [(name, {key: value(each) for key, each in SCHEMAS[name]["properties"].items()}) for name in names]


def outcome(exchange, reply, rng):
    """The content, and each call with its arguments, which are None unless they are JSON. Chunks change neither."""
    readings = [exchange.read(reply, each) for each in (None, rng, rng)]
    found = [(read.reasoning, read.text, [(call.name, call.arguments) for call in read.calls]) for read in readings]
    assert found[1:] == found[:-1], reply
    _, text, calls = found[0]
    return text, [(name, parsed(arguments)) for name, arguments in calls]


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def answering(speaker, **fields):
    """The exchange, and what a reply needs before its answer."""
    exchange = speaker.ask(tools=TOOLS, **fields)
    opening, closing = speaker.family.think
    return exchange, closing if exchange.prompt.endswith(opening) else ""


def check_damage(speaker, exchange, start, seed):
    rng = random.Random(seed)
    calls = random_calls(rng)
    written = written_calls(speaker.family, calls)
    tag = rng.choice(list(TAG.finditer(written)))
    damage = rng.choice(list(DAMAGES))
    lead = rng.choice(["", "On it.\n"])
    reply = start + lead + written[: tag.start()] + DAMAGES[damage](tag[0]) + written[tag.end() :]
    text, found = outcome(exchange, reply, rng)
    # With one of these tags, V3.2 loses a name or a key. No other damage loses anything.
    if damage == "dropped" and "name=" in tag[0]:
        assert all(call in calls for call in found if call[1] is not None), reply
        assert sum(call not in found for call in calls) <= 1, reply
    else:
        assert found == calls, reply
    assert not (found and TAG.search(text)), reply
    assert text.startswith(lead.strip()), reply


@pytest.mark.parametrize("name", FAMILIES)
def test_a_damaged_tag_loses_no_argument_and_no_other_call(speaker, name):
    exchange, start = answering(speaker(name))
    for seed in range(60):
        check_damage(speaker(name), exchange, start, f"{name} {seed}")


def check_quotation(speaker, exchange, start, seed):
    rng = random.Random(seed)
    calls = random_calls(rng)
    example = written_calls(speaker.family, random_calls(rng))
    tag = rng.choice(TAG.findall(example))
    quotations = [f"`{tag}`", f'"{tag}"', f"`{example}`", f"\n```xml\n{example}\n```\n", f"\n~~~\n{example}\n~~~\n"]
    said = f"It is {rng.choice(quotations)} as you see."
    assert outcome(exchange, start + said, rng) == (said, [])
    assert outcome(exchange, start + said + written_calls(speaker.family, calls), rng) == (said, calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_quoted_tag_or_call_is_text_and_the_next_call_is_real(speaker, name):
    exchange, start = answering(speaker(name))
    for seed in range(12):
        check_quotation(speaker(name), exchange, start, f"{name} {seed}")


def check_continuation(speaker, seed):
    rng = random.Random(seed)
    calls = random_calls(rng)[:1]
    written = written_calls(speaker.family, calls)
    tag = rng.choice([tag for tag in TAG.finditer(written) if "/" not in tag[0]][:2])
    cut = rng.choice([0, tag.end()]) if calls[0][1] else 0
    again = rng.choice(["", tag[0]]) if cut else ""
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "So:" + written[:cut], "prefix": True},
    ]
    assert outcome(speaker.ask(messages, tools=TOOLS), again + written[cut:], rng) == ("", calls), written[:cut]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_goes_on_from_a_prefix_repeats_none_of_its_markers(speaker, name):
    for seed in range(8):
        check_continuation(speaker(name), f"{name} {seed}")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_heap_of_tags_reads_the_same_however_it_is_cut(speaker, name):
    exchange = speaker(name).ask(tools=TOOLS, thinking=True)
    for seed in range(25):
        check_heap(speaker(name), exchange, f"{name} {seed}")


def check_heap(speaker, exchange, seed):
    rng = random.Random(seed)
    written = written_calls(speaker.family, random_calls(rng))
    pieces = re.split(f"({TAG.pattern})", written)
    for _ in range(rng.randint(1, 5)):
        at = rng.randrange(len(pieces))
        pieces[at : at + rng.randint(0, 1)] = [rng.choice([*pieces, *TEXTS, *speaker.family.think, "}", ", ", "\n"])]
    outcome(exchange, rng.choice(["", "Hm.", speaker.family.think[1]]) + "".join(pieces), rng)
