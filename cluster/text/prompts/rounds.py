"""A history's tool calls and their results, in the form that a template takes, or else as text."""

import itertools
import re
from collections.abc import Iterator

from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats
from latentserve.cluster.text.prompts.chat import Ending, said
from latentserve.cluster.text.prompts.habits import Habits
from latentserve.cluster.text.prompts.pairing import Turn, paired

# ruff: noqa: RUF001
RESULTS_BEGIN = "<｜tool▁outputs▁begin｜>"
UNBEGUN_RESULTS = re.compile(r"(<｜tool▁calls▁end｜><｜end▁of▁sentence｜>)\n?(?=<｜tool▁output▁begin｜>)")
RESULT_AS_TEXT = "<tool_response>\n{content}\n</tool_response>"
NO_RESULT = "[No result was given for this call.]"
# Kimi reads a call's name from its ID, and Mistral's IDs are nine letters or digits.
ID_FORMS = {formats.KIMI: "functions.{name}:{number}", formats.MISTRAL: "{number:09}"}


def with_rounds(messages: list[Json], habits: Habits, ending: Ending) -> list[Json]:
    """Every call gets an ID of its own, and exactly one result, which follows the call's message."""
    turns = paired(messages)
    result: list[Json] = []
    has_called = False
    for turn, ids in zip(turns, call_ids(turns, habits), strict=True):
        message = turn.message
        if turn.calls:
            calls = [call | {"id": call_id} for call, call_id in zip(turn.calls, ids, strict=True)]
            result.append(calling_message(message | {"tool_calls": calls}, habits, has_called))
            has_called = True
            result += results_of(turn, ids, habits, is_over=turn is not turns[-1] or ending is Ending.NEW_REPLY)
        elif message["role"] == "tool":
            # Right after a round, this result would be taken for one of that round's results.
            is_apart = not result or result[-1]["role"] != "tool"
            result.append(message if habits.takes_lone_result and is_apart else as_text(message))
        else:
            result.append(message)
    return result


def results_of(turn: Turn, ids: list[str], habits: Habits, is_over: bool) -> Iterator[Json]:
    """Yields a turn's results. If the prompt shows no IDs, they go in call order, since the model pairs them so."""
    places = list(dict.fromkeys([*turn.results, *range(len(ids))])) if is_over else list(turn.results)
    for place in places if habits.labels_results else sorted(places):
        result = turn.results.get(place, said("tool", NO_RESULT)) | {"tool_call_id": ids[place]}
        yield result if habits.call_style else as_text(result)


def as_text(result: Json) -> Json:
    return said("user", RESULT_AS_TEXT.format(content=result["content"]))


def call_ids(turns: list[Turn], habits: Habits) -> Iterator[list[str]]:
    """Yields each turn's call IDs. If the model has no ID format, a client's ID is kept unless it is a duplicate."""
    form = ID_FORMS.get(habits.format)
    numbers = itertools.count()
    taken = {""}
    for turn in turns:
        if form and habits.id_places == 1:  # The template numbers each message's calls itself, and results must match.
            numbers = itertools.count()
        ids = []
        for call in turn.calls:
            call_id = form.format(name=call["function"]["name"], number=next(numbers)) if form else call["id"]
            while not form and call_id in taken:
                call_id = f"call{next(numbers):05}"
            taken.add(call_id)
            ids.append(call_id)
        yield ids


def with_results_begun(prompt: str) -> str:
    """Adds the marker before the results of later rounds, for a template that writes it only in the first."""
    return UNBEGUN_RESULTS.sub(rf"\1{RESULTS_BEGIN}", prompt)


def calling_message(message: Json, habits: Habits, is_later_round: bool) -> Json:
    style = habits.call_style
    content = message["content"]
    is_mangled = is_later_round and habits.begins_only_once
    if style and (style.with_content or not content) and not is_mangled:
        calls = list(map(style.call, message["tool_calls"]))
        return message | {"tool_calls": calls, "content": content if style.with_content else None}
    functions = [call["function"] for call in message["tool_calls"]]
    written = habits.format.write((function["name"], function["arguments"]) for function in functions)
    return said("assistant", f"{content}\n{written}" if content and not is_mangled else content + written)
