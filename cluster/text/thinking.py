"""Makes a template, whatever switch it has, open a reply with as much reasoning as was requested."""

import re
from collections.abc import Callable
from typing import NamedTuple

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.reasoning import K3_TAGS, MISTRAL_TAGS, Thinking, ThinkTags
from latentserve.cluster.text.xtml_markup import is_xtml

EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"]
EFFORT_BUDGETS = {"minimal": 256, "low": 2048, "medium": 8192}  # Tokens, if the template ignores the effort.
NUMERIC_EFFORT = re.compile("[0-9]{1,3}")  # DeepSeek V4.1 also takes an effort from 1 to 100.


class ReasoningWish(NamedTuple):
    """The reasoning that a request asks for. A field that is None leaves the choice to the server and the model."""

    enabled: bool | None = None
    effort: str | None = None
    budget: int | None = None  # Tokens, or -1 for no limit.


class ThinkingSwitch:
    def __init__(self, source: str, sample: Callable[..., str], by_default: bool) -> None:
        """`sample` renders a short chat with some options, and gives "" if the template refuses them."""
        self.by_default = by_default
        self.tags = tags_in(source)
        self.may_think = by_default or self.tags.open in source or self.tags.close in source
        self.has_switch = sample(**switches(True)) != sample(**switches(False))
        self.effort_name = "thinking_effort" if self.tags is K3_TAGS else "reasoning_effort"
        self.prompts = {effort: sample(**switches(True), **{self.effort_name: effort}) for effort in ["none", *EFFORTS]}
        for effort in ("medium", "xhigh"):  # Some templates take an effort that they do not know for the lowest.
            if self.prompts[effort] == self.prompts["low"] and self._supports("low"):
                self.prompts[effort] = ""
        self.effort_is_switch = not self.has_switch and self._supports("none")

    def options(self, wish: ReasoningWish) -> Json:
        """Returns the template variables that turn reasoning on or off and set its effort."""
        enabled = self._enabled(wish)
        if enabled is None:
            return {}
        effort = wish.effort if enabled else "none"
        if enabled and self.effort_is_switch:
            effort = effort or "high"
        effort = self._accepted(effort)
        if not effort:
            return switches(enabled)
        return switches(enabled) | {self.effort_name: int(effort) if NUMERIC_EFFORT.fullmatch(effort) else effort}

    def budget(self, wish: ReasoningWish) -> int | None:
        if wish.enabled is False:
            return 0  # Some models open a think block whatever their prompt says.
        if wish.budget is not None:
            return None if wish.budget < 0 else wish.budget
        return EFFORT_BUDGETS[wish.effort] if wish.effort and self._misses_low_effort(wish.effort) else None

    def open_reply(self, prompt: str, wish: ReasoningWish) -> tuple[str, Thinking]:
        """Opens or closes the think block at the end of the prompt, if the template did not do as requested."""
        enabled = self._enabled(wish)
        if prompt.rstrip().endswith(self.tags.close):
            return prompt, Thinking.NEVER
        if prompt.rstrip().endswith(self.tags.open):
            return (self.closed(prompt), Thinking.NEVER) if enabled is False else (prompt, Thinking.OPENED)
        if enabled and self.by_default:
            return self.opened(prompt), Thinking.OPENED
        if enabled is False and self.may_think and not (self.has_switch or self.effort_is_switch):
            return self.closed(self.opened(prompt)), Thinking.NEVER
        return prompt, Thinking.MAYBE if self.may_think else Thinking.NEVER

    def opened(self, prompt: str) -> str:
        return prompt if prompt.rstrip().endswith(self.tags.open) else prompt + self.tags.open + self.tags.padding

    def closed(self, prompt: str) -> str:
        """Closes the think block. A model that has a newline after the opening tag expects them around the closing."""
        return f"{prompt}\n{self.tags.close}\n\n" if prompt.endswith("\n") else prompt + self.tags.close

    def without_block(self, prompt: str) -> str:
        """Removes the open or empty think block at the end of the prompt."""
        for tag in (self.tags.close, self.tags.open):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def _enabled(self, wish: ReasoningWish) -> bool | None:
        return (self.by_default or None) if wish.enabled is None else wish.enabled

    def _accepted(self, effort: str | None) -> str | None:
        """Returns the nearest effort that the template supports."""
        if effort is None or effort not in self.prompts:
            return effort
        if effort in ("none", "minimal") and not self._supports(effort) and self._supports("low"):
            return "low"
        if self.prompts[effort] and not self._misses_low_effort(effort):
            return effort
        if effort == "xhigh" and self.prompts["max"]:
            return "max"
        return "high" if effort != "none" and self.prompts["high"] else None

    def _misses_low_effort(self, effort: str) -> bool:
        return effort in EFFORT_BUDGETS and not self._supports(effort)

    def _supports(self, low_effort: str) -> bool:
        """Templates refuse an unknown effort, or treat it as a high one."""
        return self.prompts[low_effort] not in ("", self.prompts["high"], self.prompts["max"])


def tags_in(source: str) -> ThinkTags:
    if is_xtml(source):
        return K3_TAGS
    if MISTRAL_TAGS.open in source:
        return MISTRAL_TAGS
    return ThinkTags(padding="") if "<think></think>" in source else ThinkTags()  # Kimi's tags have no newline.


def switches(enabled: bool) -> Json:
    return {"thinking": enabled, "enable_thinking": enabled}
