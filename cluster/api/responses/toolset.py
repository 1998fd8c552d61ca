"""The tools of one turn, as the flat list that chat takes. It works on tools as they are stored."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from latentserve.cluster.api.chat.tools import MAX_TOOLS
from latentserve.cluster.api.responses.built_in import BUILT_IN
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json

DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the top level. Kimi writes it before every tool's name.


def flat_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return name if namespace in (None, "", DEFAULT_NAMESPACE, name) else f"{namespace}.{name}"


class Entry(NamedTuple):
    tool: Json
    namespace: str | None = None
    namespace_description: str = ""

    @property
    def name(self) -> str:
        return str(self.tool.get("name", self.tool["type"]))

    @property
    def flat_name(self) -> str:
        return flat_name(self.name, self.namespace)

    @property
    def chat_type(self) -> str:
        return "custom" if self.tool["type"] == "custom" else "function"


class Toolset:
    def __init__(self, tools: list[Json]) -> None:
        self.known: dict[str, Entry] = {}  # By flat name.
        self.active: set[str] = set()
        self.add(tools)
        if len(self.known) < len(list(entries_of(tools))):
            raise ApiError("Two tools have the same name.", "tools")

    def add(self, tools: list[Json]) -> None:
        for entry in entries_of(tools):
            self.known[entry.flat_name] = entry
            self.active.add(entry.flat_name)
        if len(self.known) > MAX_TOOLS:
            raise ApiError(
                f"There are more tools than the limit of {MAX_TOOLS}, counting those in namespaces.", "tools"
            )

    def update(self, change: Json) -> None:
        """Applies the tool changes of a `configuration_update` item."""
        if "replace" in change:
            self.active.clear()
        for reference in change.get("remove", []):
            self.active -= set(self._matching(reference))
        for entry in change.get("replace", []) + change.get("add", []):
            if "reference" in entry:
                self.active |= set(self._matching(entry["reference"]))
            elif entry["definition"]["type"] in ("function", "custom", "namespace", *BUILT_IN):
                self.add([entry["definition"]])

    def for_chat(self) -> list[Json]:
        """Returns the active tools as chat tools. A namespace is described once, with its first tool."""
        tools = []
        described = set()
        for entry in self._active_entries():
            preface = ""
            if entry.namespace_description and entry.namespace not in described:
                preface = f"About all {entry.namespace} tools: {entry.namespace_description}"
                described.add(entry.namespace)
            tools.append({"type": entry.chat_type, entry.chat_type: definition_of(entry, preface)})
        return tools

    def choice_for_chat(self, choice: str | Json) -> str | Json:
        if choice == "required" and not self.active:
            raise no_tool_to_require()
        if isinstance(choice, str):
            return choice
        if choice["type"] != "allowed_tools":
            return self._named(self._only(choice))
        allowed = dict.fromkeys(name for reference in choice["tools"] for name in self._allowed(reference))
        if choice["mode"] == "required" and not allowed:
            raise no_tool_to_require()
        tools = [self._named(name) for name in allowed]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice["mode"], "tools": tools}}

    def call_fields(self) -> dict[str, Json]:
        """Maps each tool name that the model writes to the fields that its call's item needs instead."""
        fields: dict[str, Json] = {}
        for entry in self._active_entries():
            if entry.tool["type"] in BUILT_IN:
                fields[entry.flat_name] = {"type": f"{entry.name}_call"}
            elif entry.namespace:
                fields[entry.flat_name] = {"name": entry.name, "namespace": entry.namespace}
                if self._matching({"type": "function", "name": entry.name}) == [entry.flat_name]:
                    fields[entry.name] = fields[entry.flat_name]  # A model may leave out a namespace that is clear.
            elif entry.tool["type"] == "function" and entry.tool.get("defer_loading"):
                fields[entry.name] = {"namespace": entry.name}  # OpenAI does this, and openai-agents needs it.
        return fields

    def _active_entries(self) -> list[Entry]:
        return [entry for name, entry in self.known.items() if name in self.active]

    def _named(self, name: str) -> Json:
        kind = self.known[name].chat_type
        return {"type": kind, kind: {"name": name}}

    def _only(self, reference: Json) -> str:
        names = self._chosen(reference)
        if len(names) > 1:
            raise ApiError(f"tool_choice could mean {names[0]!r} or {names[1]!r}; name one of those.", "tool_choice")
        return names[0]

    def _allowed(self, reference: Json) -> list[str]:
        if reference["type"] in ("function", "custom", "namespace"):
            return self._chosen(reference)
        return [name for name in self._matching(reference) if name in self.active]

    def _chosen(self, reference: Json) -> list[str]:
        if names := [name for name in self._matching(reference) if name in self.active]:
            return names
        name = flat_name(reference.get("name") or reference["type"], reference.get("namespace"))
        raise ApiError(f"tool_choice names {name[:200]!r}, which is not among the tools.", "tool_choice")

    def _matching(self, reference: Json) -> list[str]:
        """Returns the tools that a reference names. A bare name means the top-level tool, or else any namespace's."""
        kind = reference["type"]
        name = reference.get("name") or kind
        if kind == "namespace":
            return [flat for flat, entry in self.known.items() if entry.namespace == name]
        wanted = flat_name(name, reference.get("namespace"))
        names = (
            [wanted] if wanted in self.known else [flat for flat, entry in self.known.items() if entry.name == wanted]
        )
        return [flat for flat in names if self.known[flat].tool["type"] == kind]


def entries_of(tools: list[Json]) -> Iterator[Entry]:
    """Yields the tools with namespaces flattened, except those that only a program on OpenAI's side may call."""
    for tool in tools:
        entries = [Entry(tool)]
        if tool["type"] == "namespace":
            entries = [Entry(member, tool["name"], tool["description"]) for member in tool["tools"]]
        yield from (entry for entry in entries if "direct" in entry.tool.get("allowed_callers", ["direct"]))


def definition_of(entry: Entry, preface: str) -> Json:
    tool = entry.tool
    if built_in := BUILT_IN.get(tool["type"]):
        tool = {"description": built_in.description, "parameters": built_in.parameters, "strict": True}
    paragraphs = [preface, tool.get("description")]
    if schema := tool.get("output_schema"):
        paragraphs.append(f"Its output is JSON with this schema: {json.dumps(schema, ensure_ascii=False)}")
    definition: Json = {"name": entry.flat_name, "description": "\n\n".join(filter(None, paragraphs))}
    if entry.chat_type == "function":
        return definition | {
            "parameters": tool.get("parameters"),
            "strict": tool.get("strict"),
            "best_effort": "strict" not in tool,  # OpenAI defaults to strict here, unlike in chat.
        }
    if tool.get("format", {}).get("type") == "grammar":
        grammar = {name: tool["format"][name] for name in ("syntax", "definition")}
        definition["format"] = {"type": "grammar", "grammar": grammar}
    return definition


def no_tool_to_require() -> ApiError:
    message = (
        "tool_choice is required, but there are no tools to call; hosted ones such as web_search are not supported."
    )
    return ApiError(message, "tool_choice")
