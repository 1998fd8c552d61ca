"""The prompts of DeepSeek V4 and V4.1. Their checkpoints define them in scripts that are never run here."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.formats import DSML_V4, DSML_V4_1, detect
from latentserve.cluster.text.prompts.chat import Ending, said
from latentserve.cluster.text.prompts.deepseek_v32 import (
    ASSISTANT,
    END,
    SCHEMA,
    START,
    USER,
    as_json,
    assistant_text,
    think_tag,
)
from latentserve.cluster.text.prompts.jinja import JinjaRenderer
from latentserve.cluster.text.tokenizer import Tokenizer

# ruff: noqa: RUF001, E501 (The models were trained on these very lines.)
SYSTEM = "<｜System｜>"  # V4.1 added this token.
REMINDER = "<｜latest_reminder｜>"  # V4 added this token.
TASKS = ("action", "query", "authority", "domain", "title", "read_url")  # Each has a token that asks for it.
TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a "{form.begin}" block like the following:

{form.begin}
{form.open} name="$TOOL_NAME">
{form.pairs.open}$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{form.pairs.close}
...
{form.close}
{form.open} name="$TOOL_NAME2">
...
{form.close}
{form.end}

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{functions}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
ABSOLUTE_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
BEYOND_EFFORT = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no assumption remains unchecked and no error remains undiscovered.

"""
NUMERIC_EFFORT = "Reasoning Effort: {number} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
EFFORT_NUMBERS = {None: 75, "low": 50, "high": 75, "xhigh": 75, "max": 100}


class V4Renderer:
    """V4 as it was first released."""

    form = DSML_V4
    efforts: Mapping[str | None, str] = {None: "", "high": "", "max": ABSOLUTE_EFFORT}
    system_marker = ""
    forgetting_roles = ("user", "developer", "tool")  # Without tools, the reasoning before such a message is dropped.

    def __init__(self) -> None:
        self.source = TOOLS.format(form=self.form, functions="")
        self.reserved: set[str] = set()

    @staticmethod
    def serves(tokenizer: Tokenizer) -> bool:
        return tokenizer.model_config().get("model_type") == "deepseek_v4" or tokenizer.has_token(REMINDER)

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        thinks = options.get("thinking_mode", "thinking") == "thinking"
        thinks = bool(options.get("thinking", thinks))
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        if self.system_marker:
            leading = leading[:1]
        turns = messages[len(leading) :]
        if not self.system_marker:
            turns = with_closing_systems_as_users(turns)
        effort = self.effort_text(options.get("reasoning_effort")) if thinks else ""
        system = effort + self._system_text(leading, tools, options.get("response_format"))
        has_tools = bool(tools) or any("tools" in message for message in messages)
        keeps_reasoning = has_tools or not options.get("drop_thinking", True)
        history = "".join(self._turns(turns, thinks, keeps_reasoning))
        if ending is Ending.CONTINUE:
            history = history.removesuffix(END)
        reply = reply_opening(messages[-1].get("task"), thinks, thinks) if ending is Ending.NEW_REPLY else ""
        return "".join([START, self.system_marker if system or leading else "", system, history, reply])

    def effort_text(self, effort: Any) -> str:
        if effort not in self.efforts:
            raise ValueError(f"the reasoning effort must be one of {', '.join(filter(None, self.efforts))}")
        return self.efforts[effort]

    def _system_text(self, messages: list[Json], tools: list[Json] | None, response_format: Json | None) -> str:
        sections = [self._with_tools(message["content"], message.get("tools")) for message in messages] or [""]
        sections[-1] = self._with_tools(sections[-1], tools)
        if response_format:
            sections.append(SCHEMA.format(schema=as_json(schema_of(response_format))))
        return "\n\n".join(sections)

    def _with_tools(self, text: str, tools: list[Json] | None) -> str:
        if not tools:
            return text
        functions = "\n".join(as_json(tool["function"]) for tool in tools)
        return f"{text}\n\n{TOOLS.format(form=self.form, functions=functions)}"

    def _turns(self, turns: list[Json], thinks: bool, keeps_reasoning: bool) -> Iterator[str]:
        roles = [turn["role"] for turn in turns]
        last_input = max((place for place, role in enumerate(roles) if role in self.forgetting_roles), default=-1)
        markers = {"system": self.system_marker, "developer": USER, "latest_reminder": REMINDER}
        for place, turn in enumerate(turns):
            task = turns[place - 1].get("task") if place else None
            if turn["role"] == "assistant":
                is_reasoned = thinks and not task and (keeps_reasoning or place > last_input)
                yield reply_opening(task, thinks, is_reasoned) + assistant_text(turn, is_reasoned, self.form) + END
            elif turn["role"] in markers:
                yield markers[turn["role"]] + self._with_tools(turn["content"], turn.get("tools"))
            else:  # Users' messages and tools' results that follow each other are one turn.
                yield "\n\n" if place and roles[place - 1] in ("user", "tool") and not task else USER
                text = self._with_tools(turn["content"], turn.get("tools"))
                yield f"<tool_result>{text}</tool_result>" if turn["role"] == "tool" else text


def with_closing_systems_as_users(turns: list[Json]) -> list[Json]:
    """V4 has no marker for a system message, and its script opens no reply after one. A user's turn does open one."""
    result = []
    is_closing = True
    for turn in reversed(turns):
        result.append(turn | {"role": "user"} if is_closing and turn["role"] == "system" else turn)
        if turn["role"] not in ("system", "latest_reminder"):
            is_closing = turn["role"] == "assistant"
    return result[::-1]


def reply_opening(task: str | None, thinks: bool, is_reasoned: bool) -> str:
    """Returns what precedes an assistant's text. `task` is that of the message before."""
    if not task:
        return ASSISTANT + think_tag(is_reasoned)
    if task not in TASKS:
        raise ValueError(f"a message's task must be one of {', '.join(TASKS)}")
    return (ASSISTANT + think_tag(thinks) if task == "action" else "") + f"<｜{task}｜>"


class V4JulyRenderer(V4Renderer):
    """V4-Flash-0731 and later releases of V4, which renamed the efforts and added one. They bundle DSpark."""

    efforts: Mapping[str | None, str] = {
        None: "",
        "low": "",
        "high": ABSOLUTE_EFFORT,
        "xhigh": ABSOLUTE_EFFORT,
        "max": BEYOND_EFFORT,
    }

    @staticmethod
    def serves(tokenizer: Tokenizer) -> bool:
        return V4Renderer.serves(tokenizer) and "dspark_block_size" in tokenizer.model_config()


class V41Renderer(V4Renderer):
    form = DSML_V4_1
    system_marker = SYSTEM
    forgetting_roles = ("user", "developer", "system")

    @staticmethod
    def serves(tokenizer: Tokenizer) -> bool:
        model_type = tokenizer.model_config().get("model_type", "")
        return model_type.startswith("deepseek_v41") or (model_type != "deepseek_v4" and tokenizer.has_token(SYSTEM))

    def effort_text(self, effort: Any) -> str:
        number = EFFORT_NUMBERS.get(effort, effort)
        if type(number) is not int or not 1 <= number <= 100:
            raise ValueError("the reasoning effort must be low, high, max or a whole number from 1 to 100")
        return NUMERIC_EFFORT.format(number=number)


class V4Template(JinjaRenderer):
    """A template for V4 or V4.1. These take a bare schema as `response_format`, and V4.1's on the system message."""

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        options = dict(options)
        if response_format := options.pop("response_format", None):
            shown = {"response_format": schema_of(response_format)}
            if detect(self.source) is DSML_V4:
                options |= shown
            else:
                system, *turns = messages if messages[0]["role"] == "system" else [said("system", ""), *messages]
                messages = [system | shown, *turns]
        return super().render(messages, tools, ending, options)


def schema_of(response_format: Json) -> Any:
    return response_format["json_schema"]["schema"] if "json_schema" in response_format else response_format
