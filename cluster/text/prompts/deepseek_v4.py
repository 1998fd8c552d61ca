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
    forgetting_roles = ("user", "tool")  # Without tools, the reasoning before such a message is dropped.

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
        effort = self.effort_text(options.get("reasoning_effort")) if thinks else ""
        system = effort + self._system_text(leading, tools, options.get("response_format"))
        keeps_reasoning = bool(tools) or not options.get("drop_thinking", True)
        history = "".join(self._turns(turns, thinks, keeps_reasoning))
        if ending is Ending.CONTINUE:
            history = history.removesuffix(END)
        reply = ASSISTANT + think_tag(thinks) if ending is Ending.NEW_REPLY else ""
        return "".join([START, self.system_marker if system or leading else "", system, history, reply])

    def effort_text(self, effort: Any) -> str:
        if effort not in self.efforts:
            raise ValueError(f"the reasoning effort must be one of {', '.join(filter(None, self.efforts))}")
        return self.efforts[effort]

    def _system_text(self, messages: list[Json], tools: list[Json] | None, response_format: Json | None) -> str:
        sections = [message["content"] for message in messages] or [""]
        if tools:
            functions = "\n".join(as_json(tool["function"]) for tool in tools)
            sections.append(TOOLS.format(form=self.form, functions=functions))
        if response_format:
            sections.append(SCHEMA.format(schema=as_json(schema_of(response_format))))
        return "\n\n".join(sections)

    def _turns(self, turns: list[Json], thinks: bool, keeps_reasoning: bool) -> Iterator[str]:
        roles = [turn["role"] for turn in turns]
        last_input = max((place for place, role in enumerate(roles) if role in self.forgetting_roles), default=-1)
        for place, turn in enumerate(turns):
            if turn["role"] == "assistant":
                is_reasoned = thinks and (keeps_reasoning or place > last_input)
                yield ASSISTANT + think_tag(is_reasoned) + assistant_text(turn, is_reasoned, self.form) + END
            elif turn["role"] == "system":
                if not self.system_marker:
                    raise ValueError("a system message must come before all others")
                yield self.system_marker + turn["content"]
            else:  # Users' messages and tools' results that follow each other are one turn.
                yield "\n\n" if place and roles[place - 1] in ("user", "tool") else USER
                yield f"<tool_result>{turn['content']}</tool_result>" if turn["role"] == "tool" else turn["content"]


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
    forgetting_roles = ("user", "system")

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
