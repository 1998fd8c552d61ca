"""A history's turns, with the server's notes, in roles and an order that a template takes."""

import itertools

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.prompts.chat import said
from latentserve.cluster.text.prompts.habits import Habits


def with_notes(messages: list[Json], notes: list[str], after_all: bool = False) -> list[Json]:
    """Appends the notes to the first leading system message, or to the last one with `after_all`."""
    if not notes:
        return messages
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    leading = leading if after_all else leading[:1]
    texts = [message["content"] for message in leading[-1:]] + notes
    noted = (leading[-1] if leading else said("system")) | {"content": "\n\n".join(texts)}
    return [*leading[:-1], noted, *messages[len(leading) :]]


def with_last_note(messages: list[Json], note: str) -> list[Json]:
    if not note:
        return messages
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return with_notes(messages, [note])
    last = messages[users[-1]]
    noted = last | {"content": f"{last['content']}\n\n{note}"}
    return [*messages[: users[-1]], noted, *messages[users[-1] + 1 :]]


def with_accepted_turns(messages: list[Json], habits: Habits) -> list[Json]:
    messages = with_accepted_roles(messages, habits)
    if not habits.takes_empty_reply:
        messages = [message for message in messages if not is_empty_reply(message)] or messages
    if not habits.takes_first_reply:
        messages = with_user_first(messages)
    if not (habits.takes_repeats and habits.takes_system):
        messages = with_turns_folded(messages, habits)
    if not habits.takes_user_after_result:
        messages = with_users_in_results(messages)
    return list(map(with_thinking_part, messages)) if habits.takes_thinking_part else messages


def with_accepted_roles(messages: list[Json], habits: Habits) -> list[Json]:
    result: list[Json] = []
    takes_system_here = habits.takes_system
    for message in messages:
        if message["role"] == "system" and not takes_system_here:
            message = said("user", message["content"])
        result.append(message)
        at_front = takes_system_here and message["role"] == "system"
        takes_system_here = habits.takes_late_system or (at_front and habits.takes_second_system)
    return result


def is_empty_reply(message: Json) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def with_user_first(messages: list[Json]) -> list[Json]:
    place = next((place for place, message in enumerate(messages) if message["role"] != "system"), 0)
    if messages[place]["role"] != "assistant":
        return messages
    return [*messages[:place], said("user", ""), *messages[place:]]


def with_turns_folded(messages: list[Json], habits: Habits) -> list[Json]:
    result = []
    takes_text_with_calls = habits.call_style and habits.call_style.with_content
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        turns = list(group)
        may_fold = takes_text_with_calls or not any("tool_calls" in turn for turn in turns)
        if role in ("user", "assistant") and may_fold and len(turns) > 1:
            turns = [folded(turns)]
        result += turns
    return result


def folded(turns: list[Json]) -> Json:
    calls = [call for turn in turns for call in turn.get("tool_calls", [])]
    texts = [turn["content"] for turn in turns if turn["content"] or "tool_calls" not in turn]
    message = said(turns[0]["role"], "\n\n".join(texts))
    return turns[-1] | message | {"tool_calls": calls} if calls else message


def with_users_in_results(messages: list[Json]) -> list[Json]:
    result: list[Json] = []
    for message in messages:
        if message["role"] == "user" and result and result[-1]["role"] == "tool":
            last = result.pop()
            message = last | {"content": f"{last['content']}\n\n{message['content']}"}
        result.append(message)
    return result


def with_thinking_part(message: Json) -> Json:
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    parts = [{"type": "thinking", "thinking": message["reasoning_content"]}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}
