"""DeepSeek V3.2's prompt. Its checkpoint has no template, and defines this in a script that is never run here."""

import itertools
import json
from typing import Any

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.formats import DSML, DSML_TOKEN, Format
from latentserve.cluster.text.prompts.chat import Ending
from latentserve.cluster.text.reasoning import ThinkTags
from latentserve.cluster.text.tokenizer import Tokenizer

# ruff: noqa: RUF001, E501 (The model was trained on these very lines.)
START = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = ThinkTags()
TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{functions}
</functions>
"""
SCHEMA = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{schema}"


class V32Renderer:
    def __init__(self) -> None:
        self.source = TOOLS
        self.reserved: set[str] = set()

    @staticmethod
    def serves(tokenizer: Tokenizer) -> bool:
        return tokenizer.model_config().get("model_type") == "deepseek_v32" or tokenizer.has_token(DSML_TOKEN)

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        turns = messages[len(leading) :]
        thinks = bool(options.get("thinking")) or options.get("thinking_mode") == "thinking"
        # Reasoning is kept only since the user last spoke.
        last_user = max((place for place, turn in enumerate(turns) if turn["role"] == "user"), default=-1)
        parts = [START, system_text(leading, tools, options.get("response_format"))]
        for place, turn in enumerate(turns):
            before = turns[place - 1]["role"] if place else None
            after = turns[place + 1]["role"] if place + 1 < len(turns) else None
            is_reasoned = thinks and place >= last_user
            if turn["role"] == "assistant":
                opening = "" if before in ("user", "tool") else ASSISTANT + think_tag(is_reasoned)
                parts += [opening, assistant_text(turn, is_reasoned, DSML), END]
                continue
            text, lead_in = input_text(turn, before, after)
            parts.append(text)
            if lead_in and (after or ending is Ending.NEW_REPLY):
                parts.append(lead_in + think_tag(is_reasoned))
        last_role = turns[-1]["role"] if turns else None
        if ending is Ending.CONTINUE and last_role == "assistant":
            parts.pop()
        elif ending is Ending.NEW_REPLY and last_role not in ("user", "tool"):
            parts.append(ASSISTANT + think_tag(thinks))
        return "".join(parts)


def system_text(messages: list[Json], tools: list[Json] | None, response_format: Json | None) -> str:
    sections = [message["content"] for message in messages] or [""]
    if tools:
        sections.append(TOOLS.format(functions="\n".join(as_json(tool["function"]) for tool in tools)))
    if response_format:
        sections.append(SCHEMA.format(schema=as_json(response_format["json_schema"]["schema"])))
    return "\n\n".join(sections)


def input_text(turn: Json, before: str | None, after: str | None) -> tuple[str, str]:
    """A user's message or a tool's result, and what leads from it to the assistant's turn, if that is next."""
    if turn["role"] == "user":
        return USER + turn["content"], ASSISTANT
    if turn["role"] != "tool" or before not in ("assistant", "tool"):
        raise ValueError(f"a message with the role {turn['role']} has no place there")
    opening = "" if before == "tool" else "\n\n<function_results>"
    result = f"{opening}\n<result>{turn['content']}</result>"
    return (result, "") if after == "tool" else (f"{result}\n</function_results>", "\n\n")


def assistant_text(turn: Json, is_reasoned: bool, form: Format) -> str:
    text = turn["content"] or ""
    if is_reasoned:
        text = turn.get("reasoning_content", "") + THINK.close + text
    if calls := [call["function"] for call in turn.get("tool_calls", [])]:
        text += "\n\n" + form.write((call["name"], call["arguments"]) for call in calls)
    return text


def think_tag(is_reasoned: bool) -> str:
    return THINK.open if is_reasoned else THINK.close


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
