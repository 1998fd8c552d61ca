"""What clients send to /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BeforeValidator, Field, field_validator

from latentserve.cluster.api.anthropic.blocks import BLOCKS, Effort, Message, PlainBlock, Tool
from latentserve.cluster.api.anthropic.editing import ContextManagement
from latentserve.cluster.api.chat.constraints import Constraints
from latentserve.cluster.api.chat.reasoning import ReasoningFields
from latentserve.cluster.api.foreign_fields import FOREIGN
from latentserve.cluster.parameters import ANY_CASE, MAX_STOP_LENGTH, MAX_STOPS, Json, Lenient, Parameters, as_stop_list
from latentserve.cluster.spellings import one_of, refused, renamed

Stops = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(as_stop_list)]
Display = Annotated[Literal["summarized", "omitted", "updates", "titles"] | None, ANY_CASE]
NAMES_TYPE = BeforeValidator(lambda value: {"type": value} if isinstance(value, str) else value)


class ToolChoice(Lenient):
    foreign = {"function": refused(instead=("name",))}

    type: Annotated[Literal["auto", "any", "tool", "none"], ANY_CASE] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Lenient):
    type: Annotated[Literal["json_schema"], ANY_CASE] = "json_schema"
    definition: Json = Field(alias="schema")
    description: str | None = None
    strict: bool = False


class TaskBudget(Lenient):
    total: int = Field(ge=0)
    remaining: int | None = Field(None, ge=0)


class OutputConfig(Effort):
    format: Format | None = None
    task_budget: TaskBudget | None = None


class MessagesRequest(Parameters, ReasoningFields, Constraints):
    foreign = FOREIGN
    spellings = {
        "n": refused(0, 1),
        "output_format": renamed("output_config.format", {}),
        "parallel_tool_calls": one_of({True: {}, False: {"tool_choice.disable_parallel_tool_use": True}}),
    }

    model: str | None = None
    messages: list[Message] = Field(min_length=1)
    system: Annotated[list[PlainBlock], BLOCKS] = []
    max_tokens: int | None = Field(None, ge=0)  # A value of 0 only fills the prefix cache.
    stop: Stops = Field([], max_length=MAX_STOPS, validation_alias=AliasChoices("stop_sequences", "stop"))
    mm_processor_kwargs: Any = None
    stream: bool = False
    tools: list[Tool] = []
    tool_choice: Annotated[ToolChoice, NAMES_TYPE] = ToolChoice()
    display: Display = Field(None, validation_alias=AliasPath("thinking", "display"))
    include_reasoning: bool = True
    verbosity: Annotated[Literal["low", "medium", "high"] | None, ANY_CASE] = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement | None = None

    @field_validator("thinking", mode="before")
    @classmethod
    def between_tools_is_off(cls, value: Any) -> Any:
        """Treats `between_tools` as disabled. It asks only for notes between calls, and those come as text."""
        is_off = isinstance(value, dict) and str(value.get("type")).strip().lower() == "between_tools"
        return {"type": "disabled"} if is_off else value

    @property
    def hides_thinking(self) -> bool:
        return self.display not in (None, "summarized") or self.reasoning.exclude or not self.include_reasoning
