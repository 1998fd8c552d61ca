"""`context_management`: clearing old thinking and old tool results from the history, before the model reads it."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient

MAX_EDITS = 8  # Each edit may tokenize the prompt again.
CLEARED = "[This result has been cleared from the context.]"
Count = Callable[[list[Json]], int]  # Counts the tokens of the prompt that has these messages.
Edited = tuple[list[Json], Json]  # The messages, and the figure that tells how much was cleared.


def keeping_all(keep: Any) -> Any:
    return None if "all" in (keep, keep.get("type") if isinstance(keep, dict) else None) else keep


class Amount(Lenient):
    value: int = Field(ge=0)


class Trigger(Amount):
    type: Annotated[Literal["input_tokens", "tool_uses"], ANY_CASE] = "input_tokens"


class ClearThinking(Lenient):
    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Amount | None, BeforeValidator(keeping_all)] = Amount(value=1)

    def apply(self, messages: list[Json], count: Count) -> Edited | None:
        if not self.keep:
            return None
        turns: dict[int, list[int]] = {}  # A turn lasts from a user's message to the next, through any tool calls.
        start = 0
        for at, message in enumerate(messages):
            if message["role"] == "user" and (not at or messages[at - 1]["role"] != "tool"):
                start = at
            elif message.get("reasoning_content"):
                turns.setdefault(start, []).append(at)
        old = all_but_last(list(turns.values()), self.keep.value)
        places = {at for turn in old for at in turn}
        edited = [each | {"reasoning_content": ""} if at in places else each for at, each in enumerate(messages)]
        return (edited, {"cleared_thinking_turns": len(old)}) if old else None


class ClearToolUses(Lenient):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Trigger = Trigger(value=100_000)
    keep: Amount = Amount(value=3)
    clear_at_least: Amount | None = None
    exclude_tools: list[str] = []
    clear_tool_inputs: bool | list[str] = False

    def apply(self, messages: list[Json], count: Count) -> Edited | None:
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        excluded = set(self.exclude_tools)
        old = [call for call in all_but_last(calls, self.keep.value) if call["function"]["name"] not in excluded]
        if not old or (len(calls) if self.trigger.type == "tool_uses" else count(messages)) <= self.trigger.value:
            return None
        edited = self._without(old, messages)
        if self.clear_at_least and count(messages) - count(edited) < self.clear_at_least.value:
            return None
        return edited, {"cleared_tool_uses": len(old)}

    def _without(self, calls: list[Json], messages: list[Json]) -> list[Json]:
        results = {call["id"] for call in calls}
        inputs = results if self.clear_tool_inputs else set()
        if isinstance(self.clear_tool_inputs, list):
            names = set(self.clear_tool_inputs)
            inputs = {call["id"] for call in calls if call["function"]["name"] in names}

        def cleared_call(call: Json) -> Json:
            return call | {"function": call["function"] | {"arguments": "{}"}} if call["id"] in inputs else call

        def cleared(message: Json) -> Json:
            if message.get("tool_calls"):
                return message | {"tool_calls": list(map(cleared_call, message["tool_calls"]))}
            return message | {"content": CLEARED} if message.get("tool_call_id") in results else message

        return list(map(cleared, messages))


class Compact(Lenient):
    type: Literal["compact_20260112"]
    trigger: Trigger = Trigger(value=150_000)

    def apply(self, messages: list[Json], count: Count) -> None:
        tokens = count(messages)
        if tokens > self.trigger.value:
            message = f"context_management: The prompt's {tokens} tokens set off {self.type}, which is not supported."
            raise ApiError(f"{message} Shorten the history, or use clear_tool_uses_20250919.", "context_management")


class ContextManagement(Lenient):
    edits: list[Annotated[ClearThinking | ClearToolUses | Compact, Field(discriminator="type")]] = Field(
        [], max_length=MAX_EDITS
    )

    @property
    def chooses_thinking(self) -> bool:
        """Whether an edit decides which thinking is kept, in which case the template should drop none."""
        return any(isinstance(edit, ClearThinking) for edit in self.edits)

    def apply(self, messages: list[Json], count: Count) -> tuple[list[Json], list[Json]]:
        """The messages that are left, and a report of each edit that cleared something."""
        applied = []
        for edit in self.edits:
            if result := edit.apply(messages, count):
                edited, figure = result
                saved = max(0, count(messages) - count(edited))
                applied.append({"type": edit.type, "cleared_input_tokens": saved} | figure)
                messages = edited
        return messages, applied


def all_but_last(items: list[Any], keep: int) -> list[Any]:
    return items[: max(0, len(items) - keep)]
