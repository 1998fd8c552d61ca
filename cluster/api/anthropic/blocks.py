"""The messages, content blocks and tools of a request, as clients send them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag, model_validator

from latentserve.cluster.api.chat.tools import ToolName
from latentserve.cluster.api.foreign_fields import FOREIGN_IN_MESSAGES
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.spellings import renamed

Word = Annotated[str, ANY_CASE]
CLIENTS_OWN = ("custom", "function")


def by_type(*tags: str) -> Discriminator:
    """Returns a discriminator that picks one of `tags` by a block's type, or else `other`."""

    def choose(block: Any) -> str:
        kind = str(block.get("type") or "text").strip().lower() if isinstance(block, dict) else "text"
        # Each tool that a provider runs has types of its own.
        if kind.endswith("_tool_use"):
            kind = "tool_use"
        elif kind.endswith("_tool_result"):
            kind = "server_result"
        elif kind in ("tool_addition", "tool_removal"):
            kind = "tool_change"
        return kind if kind in tags else "other"

    return Discriminator(choose)


def as_blocks(content: Any) -> Any:
    """A string stands for a text block, and one block for a list of them."""
    content = [content] if isinstance(content, str | dict) else content
    if not isinstance(content, list):
        return content
    return [{"text": block} if isinstance(block, str) else block for block in content]


BLOCKS = BeforeValidator(as_blocks, json_schema_input_type=str | list[Json])


class Tool(Lenient):
    foreign = {"inputSchema": renamed("input_schema"), "parameters": renamed("input_schema")}

    type: Word = "custom"
    name: ToolName = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Json] = []
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool = False
    allowed_callers: list[Word] = ["direct"]

    @model_validator(mode="after")
    def has_name(self) -> "Tool":
        if self.type in CLIENTS_OWN and not self.name:
            raise ValueError("A tool needs a name beside its input_schema")
        return self

    @property
    def is_usable(self) -> bool:
        """Whether the client runs this tool. Other tools run at Anthropic, or have schemas only its models know."""
        return self.type in CLIENTS_OWN and "direct" in self.allowed_callers


class Block(Lenient):
    """A content block. If its type is unknown, only the type is kept."""

    type: Word = "text"


class Text(Block):
    text: str


class ImageSource(Lenient):
    """Only one of these is given. The bytes tell their own format, so `media_type` is not read."""

    data: str = ""
    url: str = ""
    file_id: str = ""


class Image(Block):
    source: ImageSource = ImageSource()


PlainBlock = Annotated[
    Annotated[Text, Tag("text")] | Annotated[Image, Tag("image")] | Annotated[Block, Tag("other")],
    by_type("text", "image"),
]


class Source(Lenient):
    type: Word
    data: str = ""
    content: Annotated[list[PlainBlock], BLOCKS] = []


class Document(Block):
    source: Source
    title: str = ""
    context: str = ""


class SearchResult(Block):
    source: str = ""
    title: str = ""
    content: Annotated[list[PlainBlock], BLOCKS] = []


class ToolReference(Block):
    tool_name: str


ResultBlock = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Image, Tag("image")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[Block, Tag("other")],
    by_type("text", "image", "document", "search_result", "tool_reference"),
]


class Thinking(Block):
    thinking: str = ""
    signature: str = ""


class ToolUse(Block):
    id: str = ""
    name: str
    input: Any = {}


class ToolResult(Block):
    tool_use_id: str = ""
    content: Annotated[list[ResultBlock], BLOCKS] = []
    is_error: bool = False
    status: Word = "completed"


class ServerResult(Block):
    tool_use_id: str = ""
    content: Any = ""


class ChangedTool(Lenient):
    type: Word = "tool_reference"
    name: str = ""
    definition: Tool | None = None


class ToolChange(Block):
    tool: ChangedTool


class Compaction(Block):
    """A summary, which stands for all before it. One that failed has no content."""

    content: str = ""
    tool_changes: list[ToolChange] = []


MessageBlock = Annotated[
    Annotated[Text, Tag("text")]
    | Annotated[Image, Tag("image")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ServerResult, Tag("server_result")]
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Compaction, Tag("compaction")]
    | Annotated[Block, Tag("other")],
    by_type(
        "text", "image", "document", "search_result", "thinking", "tool_use", "tool_result", "server_result",
        "tool_change", "compaction",
    ),
]  # fmt: skip


class Effort(Lenient):
    effort: Word | None = None


class Message(Lenient):
    foreign = FOREIGN_IN_MESSAGES

    role: Annotated[Literal["user", "assistant", "system"], ANY_CASE]
    content: Annotated[list[MessageBlock], BLOCKS] = []
    clear_at: Annotated[Literal["never", "next_user_message"], ANY_CASE] = "never"
    output_config: Effort = Effort()
