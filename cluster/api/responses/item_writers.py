"""Each kind of output item, from its first event to its last."""

import json
from typing import Any

from latentserve.cluster.api.responses.built_in import BUILT_IN
from latentserve.cluster.api.responses.content import output_text, pack
from latentserve.cluster.api.responses.events import EventLog
from latentserve.cluster.parameters import Json


class ItemWriter:
    def __init__(self, log: EventLog, index: int, item: Json) -> None:
        self.log = log
        self.index = index
        self.item = item
        self.pieces: list[str] = []

    def open(self) -> None:
        self._emit_item("added")

    def add(self, text: str) -> None:
        self.pieces.append(text)

    def close(self, status: str) -> Json | None:
        """Finishes the item and returns it. A subclass returns None if there is no usable item."""
        self._fill("".join(self.pieces))
        self.item["status"] = status
        self._emit_item("done")
        return self.item

    def _fill(self, text: str) -> None:
        raise NotImplementedError

    def _emit_item(self, name: str) -> None:
        self.log.emit(f"response.output_item.{name}", output_index=self.index, item=self.item)

    def _emit(self, name: str, /, **fields: Any) -> None:
        self.log.emit(f"response.{name}", item_id=self.item["id"], output_index=self.index, **fields)


class MessageWriter(ItemWriter):
    def __init__(self, log: EventLog, index: int, item: Json) -> None:
        super().__init__(log, index, item | {"role": "assistant", "content": []})
        self.logprobs: list[Json] = []

    def open(self) -> None:
        super().open()
        self._emit("content_part.added", content_index=0, part=self._part(""))

    def add(self, text: str, logprobs: list[Json] | None = None) -> None:
        super().add(text)
        self.logprobs += logprobs or []
        self._emit("output_text.delta", content_index=0, delta=text, logprobs=logprobs or [])

    def _fill(self, text: str) -> None:
        self.item["content"] = [self._part(text)]
        self._emit("output_text.done", content_index=0, text=text, logprobs=self.logprobs)
        self._emit("content_part.done", content_index=0, part=self._part(text))

    def _part(self, text: str) -> Json:
        return output_text(text) | {"logprobs": self.logprobs}


class ReasoningWriter(ItemWriter):
    def __init__(self, log: EventLog, index: int, item: Json) -> None:
        super().__init__(log, index, item | {"content": [], "summary": []})

    def open(self) -> None:
        super().open()
        self._emit("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("reasoning_text.delta", content_index=0, delta=text)

    def _fill(self, text: str) -> None:
        part = {"type": "reasoning_text", "text": text}
        self.item |= {"content": [part], "encrypted_content": pack(text)}
        self._emit("reasoning_text.done", content_index=0, text=text)
        self._emit("content_part.done", content_index=0, part=part)


class SummarisedReasoningWriter(ReasoningWriter):
    """Writes reasoning as its own summary too, since nothing in it has to be hidden."""

    def open(self) -> None:
        super().open()
        self._emit("reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""})

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _fill(self, text: str) -> None:
        super()._fill(text)
        part = {"type": "summary_text", "text": text}
        self.item["summary"] = [part]
        self._emit("reasoning_summary_text.done", summary_index=0, text=text)
        self._emit("reasoning_summary_part.done", summary_index=0, part=part)


class FunctionCallWriter(ItemWriter):
    def __init__(self, log: EventLog, index: int, item: Json) -> None:
        super().__init__(log, index, item | {"arguments": ""})

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("function_call_arguments.delta", delta=text)

    def _fill(self, text: str) -> None:
        self.item["arguments"] = text
        self._emit("function_call_arguments.done", arguments=text, name=self.item["name"])


class CustomCallWriter(ItemWriter):
    def __init__(self, log: EventLog, index: int, item: Json) -> None:
        super().__init__(log, index, item | {"input": ""})

    def add(self, text: str) -> None:
        super().add(text)
        self._emit("custom_tool_call_input.delta", delta=text)

    def _fill(self, text: str) -> None:
        self.item["input"] = text
        self._emit("custom_tool_call_input.done", input=text)


class WholeItemWriter(ItemWriter):
    """Writes an item that means nothing until it is complete, so it has no delta events."""

    def open(self) -> None:
        pass

    def close(self, status: str) -> Json | None:
        fields = self._fields("".join(self.pieces)) if status == "completed" else None
        if not fields:
            return None
        self.item |= fields
        self._emit_item("added")
        self.item["status"] = status
        self._emit_item("done")
        return self.item

    def _fields(self, text: str) -> Json | None:
        raise NotImplementedError


class BuiltInCallWriter(WholeItemWriter):
    def _fields(self, text: str) -> Json | None:
        tool = BUILT_IN[self.item["type"].removesuffix("_call")]
        try:
            return {tool.field: tool.defaults | json.loads(text)}
        except ValueError:  # A stop string cut it short.
            return None


class CompactionWriter(WholeItemWriter):
    def _fields(self, text: str) -> Json | None:
        return {"encrypted_content": pack(text)} if text.strip() else None
