"""Items, as clients send them and as they are stored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, field_validator

from latentserve.cluster.api.foreign_fields import FOREIGN_IN_MESSAGES
from latentserve.cluster.api.responses.configuration import ConfigurationUpdate
from latentserve.cluster.api.responses.content import as_parts, output_text
from latentserve.cluster.api.responses.tools import Tools
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.store.records import Records, new_id

PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "compaction": "cmp",
}
COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")  # The last two are Codex's.
# Beside these, any type that ends in _call or _output is kept as it came.
OTHER_TYPES = {
    *COMPACTIONS, "agent_message", "compaction_trigger", "current_time_reminder", "mcp_approval_request",
    "mcp_approval_response", "mcp_list_tools", "program", "reasoning_deadline",
}  # fmt: skip

Parts = Annotated[list[Json], BeforeValidator(as_parts, json_schema_input_type=str | list[Json])]
# Stored items are listed back to clients, so a status that OpenAI's types lack must not be stored.
Status = Annotated[str, BeforeValidator(lambda status: "incomplete" if status == "incomplete" else "completed")]


class MessageItem(Lenient):
    foreign = FOREIGN_IN_MESSAGES

    type: str
    role: Annotated[Literal["system", "developer", "user", "assistant"], ANY_CASE]
    content: Parts = []
    phase: str | None = None
    status: Status = "completed"


class Call(Lenient):
    type: str
    call_id: str
    name: str
    namespace: str | None = None
    status: Status = "completed"


class FunctionCall(Call):
    arguments: str = "{}"

    @field_validator("arguments", mode="before")
    @classmethod
    def as_text(cls, value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class CustomCall(Call):
    input: str = ""


class CallOutput(Lenient):
    type: str
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    output: str | list[Json] = ""

    @field_validator("output", mode="before")
    @classmethod
    def text_or_parts(cls, value: Any) -> Any:
        return value if isinstance(value, str) else as_parts(value)


class Thought(Lenient):
    type: Annotated[str, BeforeValidator(lambda _: "reasoning_text")] = "reasoning_text"  # Codex also says `text`.
    text: str


class Summary(Lenient):
    type: Annotated[Literal["summary_text"], ANY_CASE] = "summary_text"
    text: str


class ReasoningItem(Lenient):
    type: str
    content: list[Thought] = []
    summary: list[Summary] = []
    encrypted_content: str | None = None


class ToolsItem(Lenient):
    """An item that makes more tools available."""

    type: str
    tools: Tools = []
    role: str = "developer"
    call_id: str | None = None
    execution: str = "server"


class Reference(Lenient):
    type: str
    id: str


class OtherItem(Lenient):
    model_config = ConfigDict(extra="allow")

    type: str = Field(max_length=64)
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    content: Parts | None = None


MODELS = {
    "message": "message",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "call_output",
    "custom_tool_call_output": "call_output",
    "reasoning": "reasoning",
    "additional_tools": "tools",
    "tool_search_output": "tools",
    "configuration_update": "configuration_update",
    "item_reference": "item_reference",
}


def with_type(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict):
        raise ValueError("An item should be an object")
    implied = "item_reference" if "id" in item and "role" not in item else "message"
    kind = str(item.get("type") or implied).lower()
    if not (kind in MODELS or kind in OTHER_TYPES or kind.endswith(("_call", "_output"))):
        raise ValueError(f"Items of the type {kind[:50]!r} are not supported")
    return item | {"type": kind}


def model_of(item: Any) -> str:
    return MODELS.get(item["type"] if isinstance(item, dict) else item.type, "other")


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[CallOutput, Tag("call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ToolsItem, Tag("tools")]
    | Annotated[ConfigurationUpdate, Tag("configuration_update")]
    | Annotated[Reference, Tag("item_reference")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(model_of),
    BeforeValidator(with_type),
]


def id_prefix(kind: str) -> str:
    return PREFIXES.get(kind, "item")


def as_stored(item: Item) -> Json:
    """Returns the item as it is stored, with a new ID. A reference stays a reference until `resolve` replaces it."""
    given = item.model_dump(by_alias=True, exclude_none=True)
    if isinstance(item, Reference):
        return given
    fields = {name: value for name, value in given.items() if not name.startswith("_") and name != "run_id"}
    if isinstance(item, MessageItem) and item.role == "assistant":
        fields["content"] = [output_text(part["text"]) if "text" in part else part for part in item.content]
    if item.type == "local_shell_call_output":  # It names its call in `id`.
        fields.setdefault("call_id", fields.get("id", ""))
    return {"status": "completed"} | fields | {"id": new_id(id_prefix(item.type))}


def resolve(records: Records, item: Json) -> Json:
    if item["type"] != "item_reference":
        return item
    try:
        found = records.get("output", item["id"], None)
    except ApiError:
        found = records.get("item", item["id"], None)
    return found | {"id": new_id(id_prefix(found["type"]))}
