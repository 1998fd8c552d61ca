"""What clients send, and the objects that it becomes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from latentserve.cluster.api.assistants.tools import Resources, Tool, ToolChoice
from latentserve.cluster.api.chat.constraints import ResponseFormat
from latentserve.cluster.api.chat.messages import text_of, type_of
from latentserve.cluster.api.chat.tools import MAX_TOOLS
from latentserve.cluster.api.foreign_fields import FOREIGN, FOREIGN_IN_MESSAGES
from latentserve.cluster.api.stateful.requests import TurnRequest, WithMetadata
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.spellings import all_refused, renamed
from latentserve.cluster.store.records import new_object

NULLABLE = ("name", "description", "instructions", "temperature", "top_p", "reasoning_effort")


class Behaviour(WithMetadata):
    """What an assistant sets, and a run may override."""

    model: str | None = None
    instructions: str | None = Field(None, max_length=256_000)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_resources: Resources = {}
    response_format: Annotated[ResponseFormat | Literal["auto"], ANY_CASE] = "auto"
    reasoning_effort: str | None = None


class AssistantRequest(Behaviour):
    foreign = FOREIGN
    spellings = {"system": renamed("instructions")}

    name: str | None = Field(None, max_length=256)
    description: str | None = Field(None, max_length=512)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)

    def to_object(self, model: str) -> Json:
        defaults = AssistantRequest.model_validate({"model": model}).model_dump()
        return new_object("asst", "assistant") | defaults | self.given_fields()


class AssistantChange(AssistantRequest):
    cleared: SkipJsonSchema[list[str]] = Field([], exclude=True)

    @model_validator(mode="before")
    @classmethod
    def null_clears(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return body | {"cleared": [name for name in NULLABLE if name in body and body[name] is None]}


class ImageFile(Lenient):
    file_id: str = Field(min_length=1)
    detail: Annotated[Literal["auto", "low", "high"], ANY_CASE] = "auto"


class ImageUrl(Lenient):
    url: str = Field(min_length=1)
    detail: Annotated[Literal["auto", "low", "high"], ANY_CASE] = "auto"


IMAGE_BLOCKS: dict[str, type[Lenient]] = {"image_file": ImageFile, "image_url": ImageUrl}


def as_blocks(content: Any) -> list[Json]:
    return [as_block(part) for part in (content if isinstance(content, list) else [content])]


def as_block(part: Any) -> Json:
    kind = type_of(part)
    if kind not in IMAGE_BLOCKS:
        return text_blocks([text_of(part)])[0]
    given = part.get(kind) or {}
    image = IMAGE_BLOCKS[kind].model_validate({"url": given} if isinstance(given, str) else given)
    return {"type": kind, kind: image.model_dump()}


class MessageRequest(WithMetadata):
    foreign = FOREIGN_IN_MESSAGES | all_refused("attachments", "file_ids")

    role: Annotated[Literal["user", "assistant"], ANY_CASE]
    content: Annotated[list[Json], BeforeValidator(as_blocks, json_schema_input_type=str | list[Json])]

    def to_object(self, thread: str) -> Json:
        return new_message(thread, self.role, []) | {"content": self.content, "metadata": self.metadata}


class ThreadChange(WithMetadata):
    tool_resources: Resources = {}


class ThreadRequest(ThreadChange):
    messages: list[MessageRequest] = Field([], max_length=10_000)

    def to_object(self) -> Json:
        return new_object("thread", "thread") | {"metadata": self.metadata, "tool_resources": {}}


class Truncation(Lenient):
    type: Annotated[Literal["auto", "last_messages"], ANY_CASE] = "auto"
    last_messages: int | None = Field(None, ge=1, lt=2**31)

    @model_validator(mode="after")
    def complete(self) -> "Truncation":
        if self.type == "last_messages" and not self.last_messages:
            raise ValueError("last_messages must say how many")
        return self


class RunRequest(Behaviour, TurnRequest):
    assistant_id: str
    additional_instructions: str = ""
    additional_messages: list[MessageRequest] = Field([], max_length=10_000)
    tool_choice: ToolChoice = "auto"
    truncation_strategy: Truncation = Truncation()
    max_prompt_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    thread: ThreadRequest = ThreadRequest()  # Only create-and-run reads this.

    def to_object(self, assistant: Json, thread: str) -> Json:
        inherited = ("model", "instructions", "tools", "response_format", "reasoning_effort", "temperature", "top_p")
        own = ("metadata", "parallel_tool_calls", "tool_choice", "truncation_strategy")
        behaviour = assistant | self.given_fields()
        run = new_object("run", "thread.run") | {name: behaviour[name] for name in inherited}
        run |= self.model_dump(include={*own, "max_prompt_tokens", "max_completion_tokens"})
        run["instructions"] = "\n\n".join(filter(None, [run["instructions"], self.additional_instructions]))
        run |= dict.fromkeys(["started_at", "expires_at", "completed_at", "cancelled_at", "failed_at", "usage"])
        run |= dict.fromkeys(["required_action", "last_error", "incomplete_details"])
        return run | {
            "assistant_id": assistant["id"],
            "thread_id": thread,
            "status": "queued",
            "_chat": self.for_chat(),
        }


class ToolOutput(Lenient):
    tool_call_id: str
    output: str = ""


class ToolOutputs(Lenient):
    tool_outputs: list[ToolOutput]
    stream: bool = False


def new_message(thread: str, role: str, parts: list[str]) -> Json:
    message = new_object("msg", "thread.message") | {"thread_id": thread, "role": role, "content": text_blocks(parts)}
    message |= dict.fromkeys(["assistant_id", "run_id", "completed_at", "incomplete_at", "incomplete_details"])
    return message | {"status": "completed", "attachments": [], "metadata": {}}


def text_blocks(parts: list[str]) -> list[Json]:
    return [{"type": "text", "text": {"value": part, "annotations": []}} for part in parts]
