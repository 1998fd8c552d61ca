"""A checkpoint's Jinja chat template, or the operator's."""

import functools
import inspect
import time
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.prompts.chat import Ending
from latentserve.cluster.text.tokenizer import Tokenizer

MAX_SECONDS = 3  # The CPU time for one rendering.


class JinjaRenderer:
    def __init__(self, tokenizer: Tokenizer, source: str | None) -> None:
        # Not apply_chat_template: it drops a null content, which is how DeepSeek's templates know a call.
        from transformers.utils.chat_template_utils import render_jinja_template

        own = source or tokenizer.wrapped.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        self.source: str = named.get("tool_use") or named.get("default") or ""
        self.without_tools = named.get("default") or self.source
        self.apply = functools.partial(render_jinja_template, **tokenizer.wrapped.special_tokens_map)
        self.reserved = {"messages", "self", *inspect.signature(render_jinja_template).parameters}

    def render(self, messages: list[Json], tools: list[Json] | None, ending: Ending, options: Json) -> str:
        source = self.source if tools or any("tool_calls" in message for message in messages) else self.without_tools
        if ".append(" in source:
            allow_changes(source)
        ends = {
            "continue_final_message": ending is Ending.CONTINUE,
            "add_generation_prompt": ending is Ending.NEW_REPLY,
        }
        rendered, _ = self.apply([WatchedMessages(messages)], tools=tools, chat_template=source, **ends, **options)
        return str(rendered[0])


def allow_changes(source: str) -> None:
    """Templates edited for llama.cpp add to lists, which Jinja's sandbox allows and transformers' does not."""
    from jinja2.sandbox import SandboxedEnvironment
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment  # Each template has its own environment.
    environment.is_safe_attribute = functools.partial(SandboxedEnvironment.is_safe_attribute, environment)


class WatchedMessages(list[Json]):
    """Messages that enforce a deadline when read. Many templates take quadratic time, and only this can stop them."""

    def __init__(self, messages: list[Json]) -> None:
        super().__init__(messages)
        self.deadline = time.thread_time() + MAX_SECONDS
        self.earliest = time.monotonic() + MAX_SECONDS  # This clock is read without a system call.

    def __iter__(self) -> Iterator[Json]:
        for message in super().__iter__():
            self._check()
            yield message

    def __getitem__(self, index: Any) -> Any:
        self._check()
        return super().__getitem__(index)

    def _check(self) -> None:
        check_client()
        if time.monotonic() > self.earliest and time.thread_time() > self.deadline:
            message = f"The chat template takes longer over these messages than the limit of {MAX_SECONDS} s."
            raise ApiError(f"{message} Send fewer.", "messages")
