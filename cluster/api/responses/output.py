"""A response's output items, made from a reply's deltas."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from latentserve.cluster.api.responses import item_writers as writers
from latentserve.cluster.api.responses.events import EventLog
from latentserve.cluster.api.responses.item_writers import ItemWriter
from latentserve.cluster.api.responses.items import id_prefix
from latentserve.cluster.ingress.outputs import Delta, FinishReason
from latentserve.cluster.parameters import Json
from latentserve.cluster.text.calls import Call

Writer = TypeVar("Writer", bound=ItemWriter)


@dataclass(frozen=True, slots=True)
class OutputOptions:
    """How a response's output is written. These are stored for a successor, so each field needs a default."""

    call_fields: dict[str, Json] = field(default_factory=dict)  # See `Toolset.call_fields`.
    shows_reasoning: bool = True
    summarises_reasoning: bool = False
    compacts: bool = False  # The text is a summary of the history.


class OutputWriter:
    """Writes deltas as output items, with one item open at a time."""

    def __init__(self, log: EventLog, options: OutputOptions, item_id: Callable[[str, int], str]) -> None:
        self.log = log
        self.options = options
        self.item_id = item_id  # Makes an ID from a prefix and the item's index.
        self.items: list[Json] = []
        self.writer: ItemWriter | None = None
        self.has_text = False
        self.has_calls = False

    def add(self, delta: Delta, logprobs: list[Json]) -> None:
        if self.options.compacts:
            self._continue(writers.CompactionWriter, "compaction").add(delta.text)
            return
        if delta.reasoning and self.options.shows_reasoning:
            self._add_reasoning(delta.reasoning)
        calls = list(delta.calls)
        if calls and not calls[0].id:  # The rest of the open call comes before any text.
            self._add_call(calls.pop(0))
        if delta.text:
            self.has_text = True
            self._continue(writers.MessageWriter, "message").add(delta.text, logprobs)
        if delta.finish is FinishReason.STOP and not self.has_text:
            self._continue(writers.MessageWriter, "message")
        for call in calls:
            self._add_call(call)

    def close_item(self, status: str) -> None:
        if not self.writer:
            return
        if isinstance(self.writer, writers.MessageWriter) and status == "completed":
            self.writer.item["phase"] = "commentary" if self.has_calls else "final_answer"
        if item := self.writer.close(status):
            self.items.append(item)
        self.writer = None

    def _add_reasoning(self, text: str) -> None:
        kind = writers.SummarisedReasoningWriter if self.options.summarises_reasoning else writers.ReasoningWriter
        self._continue(kind, "reasoning").add(text)

    def _add_call(self, call: Call) -> None:
        if call.id:
            self.has_calls = True
            self._open_call(call)
        if call.arguments and self.writer:
            self.writer.add(call.arguments)

    def _open_call(self, call: Call) -> None:
        fields = self.options.call_fields.get(call.name or "", {})
        if "type" in fields:
            self._open(writers.BuiltInCallWriter, fields["type"], call_id=call.id)
            return
        fields = {"call_id": call.id, "name": call.name} | fields
        if call.custom:
            self._open(writers.CustomCallWriter, "custom_tool_call", **fields)
        else:
            self._open(writers.FunctionCallWriter, "function_call", **fields)

    def _continue(self, writer_class: type[Writer], kind: str) -> Writer:
        return self.writer if isinstance(self.writer, writer_class) else self._open(writer_class, kind)

    def _open(self, writer_class: type[Writer], kind: str, **fields: Any) -> Writer:
        self.close_item("completed")
        index = len(self.items)
        item = {"id": self.item_id(id_prefix(kind), index), "type": kind, "status": "in_progress"} | fields
        writer = self.writer = writer_class(self.log, index, item)
        writer.open()
        return writer
