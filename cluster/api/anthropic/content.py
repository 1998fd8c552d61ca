"""A reply's content blocks, whole or as the events of a stream."""

from collections.abc import Iterator, Set

from latentserve.cluster.api.anthropic.inputs import InputStream, tool_input
from latentserve.cluster.api.anthropic.signatures import sign
from latentserve.cluster.ingress.outputs import CUT_SHORT, Delta
from latentserve.cluster.parameters import Json
from latentserve.cluster.text.calls import Call


def whole_content(total: Delta, hides_thinking: bool) -> list[Json]:
    content = []
    if total.reasoning:
        content.append(thinking_block("" if hides_thinking else total.reasoning, sign(total.reasoning, hides_thinking)))
    if total.text:
        content.append(text_block(total.text))
    for call in total.calls:
        content.append(tool_block(call, tool_input(call.arguments, is_cut(total) and call is total.calls[-1])))
    return content


def is_cut(delta: Delta) -> bool:
    return delta.finish in CUT_SHORT or delta.stop_string is not None


def thinking_block(thinking: str = "", signature: str = "") -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}


def text_block(text: str = "") -> Json:
    return {"type": "text", "text": text}


def tool_block(call: Call, arguments: Json) -> Json:
    name = f"toolu_{str(call.id).removeprefix('call_')}"
    return {"type": "tool_use", "id": name, "name": call.name, "input": arguments, "caller": {"type": "direct"}}


class ContentStream:
    """Writes deltas as content block events, with one block open at a time."""

    def __init__(self, hides_thinking: bool, eager_tools: Set[str]) -> None:
        self.hides_thinking = hides_thinking
        self.eager_tools = eager_tools
        self.index = -1
        self.open_type: str | None = None
        self.thinking = ""
        self.input = InputStream(is_eager=False)

    def write(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write_thinking(delta.reasoning)
        # A delta keeps no order between text and calls, but the rest of the open call must have come first.
        for call in delta.calls:
            if not call.id:
                yield from self._write_call(call)
        if delta.text:
            yield from self._write_text(delta.text)
        for call in delta.calls:
            if call.id:
                yield from self._write_call(call)
        if delta.finish:
            yield from self._stop(is_cut(delta))

    def _write_thinking(self, text: str) -> Iterator[Json]:
        if self.open_type != "thinking":
            yield from self._start(thinking_block())
        self.thinking += text
        if not self.hides_thinking:
            yield self._delta("thinking_delta", thinking=text)

    def _write_text(self, text: str) -> Iterator[Json]:
        if self.open_type != "text":
            yield from self._start(text_block())
        yield self._delta("text_delta", text=text)

    def _write_call(self, call: Call) -> Iterator[Json]:
        if call.id:
            yield from self._start(tool_block(call, {}))
            self.input = InputStream(call.name in self.eager_tools)
        if text := self.input.push(call.arguments):
            yield self._delta("input_json_delta", partial_json=text)

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop(is_cut=False)
        self.index += 1
        self.open_type = block["type"]
        yield {"type": "content_block_start", "index": self.index, "content_block": block}

    def _stop(self, is_cut: bool) -> Iterator[Json]:
        if self.open_type == "thinking":
            yield self._delta("signature_delta", signature=sign(self.thinking, self.hides_thinking))
            self.thinking = ""
        elif self.open_type == "tool_use" and (rest := self.input.flush(is_cut)):
            yield self._delta("input_json_delta", partial_json=rest)
        if self.open_type:
            yield {"type": "content_block_stop", "index": self.index}
        self.open_type = None

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self.index, "delta": {"type": kind, **fields}}
