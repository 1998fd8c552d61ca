"""One meaning for every way in which clients say whether a model should reason, and how much."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.spellings import one_of, refused, renamed
from latentserve.cluster.text.thinking import ReasoningWish

NO_EFFORT = ("none", "off", "disabled")
NUMBER_AS_WORD = BeforeValidator(lambda value: str(value) if type(value) is int else value, str | int | None)
Effort = Annotated[str | None, ANY_CASE, NUMBER_AS_WORD]
Budget = Annotated[int | None, Field(ge=-1, lt=2**31)]  # -1 is vLLM's word for no limit.


class ReasoningOptions(Lenient):
    """The `reasoning` object of OpenAI and OpenRouter."""

    foreign = {
        "budget_tokens": renamed("max_tokens"),
        "context": refused("auto"),
        "experimental": refused(),
        "mode": refused("standard"),
        "type": one_of({"enabled": {"enabled": True}, "adaptive": {"enabled": True}, "disabled": {"enabled": False}}),
    }

    effort: Effort = None
    enabled: bool | None = None
    max_tokens: Budget = None
    exclude: bool = False


class ThinkingOptions(Lenient):
    """The `thinking` object of Anthropic, DeepSeek, Moonshot and Z.ai."""

    foreign = {
        "effort": refused(),
        "enabled": one_of({True: {"type": "enabled"}, False: {"type": "disabled"}}),
        "max_tokens": renamed("budget_tokens"),
    }

    type: Annotated[Literal["enabled", "disabled", "adaptive"] | None, ANY_CASE] = None
    budget_tokens: Budget = None
    keep: Annotated[Literal["all"] | None, ANY_CASE] = None
    clear_thinking: bool | None = None


def as_reasoning(value: Any) -> Any:
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


def as_thinking(value: Any) -> Any:
    if isinstance(value, bool):
        return {"type": "enabled" if value else "disabled"}
    return {"type": value} if isinstance(value, str) else value


class ReasoningFields(Lenient):
    reasoning_effort: Effort = None
    reasoning: Annotated[ReasoningOptions, BeforeValidator(as_reasoning)] = ReasoningOptions()
    thinking: Annotated[ThinkingOptions, BeforeValidator(as_thinking)] = ThinkingOptions()
    enable_thinking: bool | None = None
    thinking_token_budget: Budget = Field(
        None, validation_alias=AliasChoices("thinking_token_budget", "thinking_budget")
    )
    chat_template_kwargs: Json = {}

    def reasoning_fields(self) -> Json:
        """Returns the reasoning fields that the client set, for a `ChatRequest`."""
        include: Json = dict.fromkeys(ReasoningFields.model_fields, True)
        include["reasoning"] = set(ReasoningOptions.model_fields)
        return self.model_dump(include=include, exclude_unset=True)

    def reasoning_wish(self) -> ReasoningWish:
        """Merges the reasoning fields. A switch beats an effort or a budget, and `chat_template_kwargs` beats all."""
        said = self.chat_template_kwargs
        effort = first_given(word(said.get("reasoning_effort")), self.reasoning_effort, self.reasoning.effort)
        budget = first_given(self.thinking_token_budget, self.thinking.budget_tokens, self.reasoning.max_tokens)
        enabled = first_given(
            switch(said.get("thinking")),
            switch(said.get("enable_thinking")),
            switch(self.thinking.type),
            self.enable_thinking,
            self.reasoning.enabled,
            effort not in NO_EFFORT if effort else None,
        )
        if enabled is None and budget not in (None, -1):
            enabled = True
        if enabled is False or budget == 0:
            return ReasoningWish(enabled=False)
        return ReasoningWish(enabled, None if effort in NO_EFFORT else effort, budget)

    def template_options(self) -> Json:
        """Returns the template's variables, except those that `reasoning_wish` has read."""
        options = {}
        if self.thinking.keep or self.thinking.clear_thinking is not None:
            keep = bool(self.thinking.keep) or not self.thinking.clear_thinking
            options = {"preserve_thinking": keep, "clear_thinking": not keep, "drop_thinking": not keep}
        options |= self.chat_template_kwargs
        for name, read in {"thinking": switch, "enable_thinking": switch, "reasoning_effort": word}.items():
            if name in options and (options[name] is None or read(options[name]) is not None):
                del options[name]
        return options


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def word(value: Any) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def switch(value: Any) -> bool | None:
    """Parses an on/off value, or returns None. A template would treat the string "false" as true."""
    said = str(value).strip().lower()
    if said in ("true", "1", "on", "enabled", "adaptive"):
        return True
    return False if said in ("false", "0", "off", "disabled") else None
