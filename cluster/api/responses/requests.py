"""What clients send, and the response that it begins."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from latentserve.cluster.api.chat.constraints import Constraints
from latentserve.cluster.api.chat.reasoning import ReasoningOptions, as_reasoning
from latentserve.cluster.api.foreign_fields import from_text_format
from latentserve.cluster.api.responses.configuration import EFFORTS, Text
from latentserve.cluster.api.responses.items import Item
from latentserve.cluster.api.responses.tools import ToolChoice, Tools
from latentserve.cluster.api.stateful.requests import TurnRequest, WithMetadata
from latentserve.cluster.parameters import ANY_CASE, MAX_LOGPROBS, Echoed, Json, Lenient
from latentserve.cluster.spellings import one_of, renamed
from latentserve.cluster.store.records import new_object

Items = Annotated[list[Item], Field(max_length=10_000)]
ECHOED = {
    "background", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls",
    "previous_response_id", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "store", "top_logprobs", "truncation", "user",
}  # fmt: skip


class Reasoning(ReasoningOptions):
    summary: Annotated[
        Literal["auto", "concise", "detailed"] | None, BeforeValidator(lambda s: None if s == "none" else s), ANY_CASE
    ] = Field(None, validation_alias=AliasChoices("summary", "generate_summary"))
    context: Annotated[Literal["auto", "current_turn", "all_turns"] | None, ANY_CASE] = None


class CacheOptions(Echoed):
    """Prompt cache options. `mode` and `ttl` have no effect: every full page is cached until it is evicted."""

    always_dumped = {"mode", "ttl"}

    mode: Annotated[Literal["implicit", "explicit"], ANY_CASE] = "implicit"
    ttl: Annotated[Literal["30m", "12h"], ANY_CASE] = "30m"
    prewarm: bool = False


def from_text(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def with_underscores(value: Any) -> Any:
    """Older clients write `in-memory`."""
    return value.replace("-", "_") if isinstance(value, str) else value


class ResponseRequest(TurnRequest, Constraints):
    spellings = {
        **TurnRequest.spellings,
        "include_reasoning": one_of({True: {}, False: {"reasoning.exclude": True}}),
        "max_tokens": renamed("max_output_tokens"),
        "response_format": renamed("text.format", {}, {"type": "text"}),
        "verbosity": renamed("text.verbosity", "medium"),
    }

    input: Annotated[Items, BeforeValidator(from_text, json_schema_input_type=str | list[Json])] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[str | None, BeforeValidator(lambda c: c.get("id") if isinstance(c, dict) else c)] = None
    store: bool = True
    include: list[Annotated[str, ANY_CASE]] = []
    background: bool = False
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    max_tool_calls: int | None = Field(None, ge=0)  # This limits only hosted tools.
    text: Text = Text()
    reasoning: Annotated[Reasoning, BeforeValidator(as_reasoning)] = Reasoning.model_validate({})
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_output_tokens: int | None = Field(None, ge=1)
    truncation: Annotated[Literal["auto", "disabled"], ANY_CASE] = "disabled"
    prompt_cache_key: str | None = None
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: Annotated[
        Literal["in_memory", "24h"] | None, BeforeValidator(with_underscores), ANY_CASE
    ] = None
    safety_identifier: str | None = None
    user: str | None = None

    @model_validator(mode="after")
    def consistent(self) -> "ResponseRequest":
        if self.conversation and self.previous_response_id:
            raise ValueError("conversation and previous_response_id cannot be used together")
        if self.background and not self.store:
            raise ValueError("background needs store")
        if not (self.input or self.conversation or self.previous_response_id or self.instructions):
            raise ValueError("input is required")
        return self

    @property
    def compacts(self) -> bool:
        return bool(self.input) and self.input[-1].type == "compaction_trigger"

    @property
    def prewarms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def tool_fields(self) -> Json:
        return self.model_dump(include={"tools", "tool_choice"}, by_alias=True, exclude_none=True)

    def for_chat(self) -> Json:
        """Returns the chat request's fields, except the tools, which the history may add to."""
        fields: Json = {"max_tokens": self.max_output_tokens} | super().for_chat() | self.constraint_fields()
        if self.reasoning.context == "all_turns":
            fields["thinking"] = fields.get("thinking", {}) | {"keep": "all"}
        return fields | {
            "response_format": from_text_format(self.text.format.model_dump(by_alias=True, exclude_none=True)),
            "verbosity": self.text.verbosity,
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
        }

    def to_object(self, model: str, defaults: Json) -> Json:
        response = new_object("resp", "response") | self.model_dump(include=ECHOED, by_alias=True) | self.tool_fields()
        response["text"] = {"format": {"type": "text"}} | self.text.model_dump(by_alias=True, exclude_none=True)
        response |= {name: (defaults | self.given).get(name, 1.0) for name in ("temperature", "top_p")}
        response |= dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"])
        response |= {"model": model, "conversation": {"id": self.conversation} if self.conversation else None}
        response |= {"reasoning": self._echoed_reasoning(), "service_tier": "default", "output": []}
        return response | {"status": "queued" if self.background else "in_progress"}

    def _echoed_reasoning(self) -> Json:
        """Returns the reasoning settings in OpenAI's form, whichever form the client used."""
        wish = self.reasoning_wish()
        effort = "none" if wish.enabled is False else wish.effort
        return self.reasoning.model_dump(include={"summary", "context"}) | {
            "effort": effort if effort in EFFORTS else None
        }


class NewItems(Lenient):
    items: Items = Field(min_length=1)


class ConversationRequest(WithMetadata):
    items: Items = []
