"""Requests that use one feature each, with fresh random contents, and their bodies in each protocol."""

import dataclasses
import random
import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

Json = dict[str, Any]
MANUAL = " ".join(re.sub(r"[-=*]{4,}", "", "\n".join(topics.values())).split())  # Python's own.
WORDS = sorted(set(re.findall(r"[a-z]{4,}", MANUAL)))
CHARACTERS_PER_TOKEN = 3.9  # In that text, with SmolLM2's tokenizer.
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}


def text(tokens: int) -> str:
    length = int(tokens * CHARACTERS_PER_TOKEN)
    start = random.randrange(len(MANUAL) - length)
    return f"{random.random()} {MANUAL[start : start + length]}"


def record(properties: int) -> Json:
    fields = {name: field() | {"description": text(10)} for name in random.sample(WORDS, properties)}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def field() -> Json:
    kinds = [{"type": "string"}, {"type": "integer"}, {"type": "boolean"}, {"enum": random.sample(WORDS, 5)}]
    return random.choice([*kinds, {"type": "array", "items": {"type": "string", "maxLength": 40}}])


def tools(count: int) -> list[Json]:
    return [{"name": name, "description": text(60), "parameters": record(5)} for name in random.sample(WORDS, count)]


def records(properties: int) -> Json:
    """No reply is long enough to finish it."""
    return record(0) | {
        "properties": {"rows": {"type": "array", "items": record(properties), "minItems": 20}},
        "required": ["rows"],
    }


@dataclasses.dataclass(frozen=True)
class Case:
    turns: list[str] = dataclasses.field(default_factory=lambda: [text(30)])  # The user's and the assistant's by turns.
    tools: list[Json] = dataclasses.field(default_factory=list)
    must_call: bool = False
    schema: Json | None = None
    logprobs: int | None = None
    n: int = 1
    sampling: Json = dataclasses.field(default_factory=dict)
    is_continued: bool = False  # The request that is timed is the turn after this one.

    @property
    def messages(self) -> list[Json]:
        return [{"role": ("user", "assistant")[place % 2], "content": turn} for place, turn in enumerate(self.turns)]

    def continued(self) -> "Case":
        return dataclasses.replace(self, turns=[*self.turns, text(30), text(30)])


CASES: dict[str, Callable[[], Case]] = {
    "plain": Case,
    "top-k and top-p": lambda: Case(sampling={"top_k": 40, "top_p": 0.9}),
    "penalties": lambda: Case(sampling=PENALTIES),
    "penalties, 10,000 tokens in": lambda: Case([text(10_000)], sampling=PENALTIES, is_continued=True),
    "1 log-probability": lambda: Case(logprobs=1),
    "20 log-probabilities": lambda: Case(logprobs=20),
    "n = 4": lambda: Case(n=4),
    "n = 64": lambda: Case(n=64),
    "schema of 5 properties": lambda: Case(schema=records(5)),
    "schema of 200 properties": lambda: Case(schema=records(200)),
    "2 tools": lambda: Case(tools=tools(2)),
    "2 tools, one required": lambda: Case(tools=tools(2), must_call=True),
    "100 tools, next turn": lambda: Case(tools=tools(100), is_continued=True),
    "100 tools, one required, next turn": lambda: Case(tools=tools(100), must_call=True, is_continued=True),
    "100,000 tokens": lambda: Case([text(250) for _ in range(393)]),
    "100,000 tokens, next turn": lambda: Case([text(250) for _ in range(393)], is_continued=True),
}


def chat(case: Case) -> Json | None:
    body = {"messages": case.messages, "n": case.n, "stream_options": {"include_usage": True}}
    if case.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in case.tools]
        body["tool_choice"] = "required" if case.must_call else "auto"
    if case.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "rows", "schema": case.schema}}
    if case.logprobs:
        body |= {"logprobs": True, "top_logprobs": case.logprobs}
    return body


def completions(case: Case) -> Json | None:
    body = {"prompt": "\n".join(case.turns), "n": case.n, "stream_options": {"include_usage": True}}
    return None if case.tools else body | {"guided_json": case.schema, "logprobs": case.logprobs}


def responses(case: Case) -> Json | None:
    body: Json = {"input": case.messages, "top_logprobs": case.logprobs or 0}
    if case.tools:
        body["tools"] = [{"type": "function", **tool} for tool in case.tools]
        body["tool_choice"] = "required" if case.must_call else "auto"
    if case.schema:
        body["text"] = {"format": {"type": "json_schema", "name": "rows", "schema": case.schema}}
    return None if case.n > 1 else body


def messages(case: Case) -> Json | None:
    body: Json = {"messages": case.messages}
    if case.tools:
        body["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in case.tools
        ]
        body["tool_choice"] = {"type": "any" if case.must_call else "auto"}
    if case.schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": case.schema}}
    return None if case.n > 1 or case.logprobs else body


# By path. Each returns None for a feature that its protocol lacks.
PROTOCOLS = {"chat/completions": chat, "completions": completions, "responses": responses, "messages": messages}
