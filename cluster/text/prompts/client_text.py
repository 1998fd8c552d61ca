"""Which parts of a chat are quoted, so that their markers stay text."""

import dataclasses
import json
from collections.abc import Collection

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.text import formats
from latentserve.cluster.text.bounded_json import OverLimit, check_size
from latentserve.cluster.text.prompts.chat import Chat
from latentserve.cluster.text.prompts.habits import Habits
from latentserve.cluster.text.prompts.quoting import Quoter

REPLY_FIELDS = ("content", "reasoning_content")


class ChatQuoter:
    """Quotes every marker that a client sends, except the markers of a reply in an assistant's own messages."""

    def __init__(self, habits: Habits, controls: Collection[str], reply_markers: Collection[str], seam: str) -> None:
        # The server and the template look for a reply's markers even where they are not tokens.
        markers = {*controls, *reply_markers}
        self.quote = Quoter(markers, habits.renderer.source, seam).quote
        self.quote_reply = Quoter(markers, habits.renderer.source, seam, kept=reply_markers).quote
        style = habits.call_style
        self.parses_arguments = bool(habits.format.pairs or (style and not style.string_arguments))

    def quote_chat(self, chat: Chat) -> Chat:
        """Quotes all of the chat but its options. The caller adds to those and then quotes them."""
        if self.parses_arguments:
            check_arguments(chat.messages)
        return dataclasses.replace(
            chat,
            messages=list(map(self._quote_message, chat.messages)),
            tools=self.quote(chat.tools),
            notes=self.quote(chat.notes),
            last_note=self.quote(chat.last_note),
        )

    def _quote_message(self, message: Json) -> Json:
        quoted = dict(message)
        for field, value in message.items():
            if field == "tool_calls":
                quoted[field] = list(map(self._quote_call, value))
            elif field in REPLY_FIELDS and message["role"] == "assistant":
                quoted[field] = self.quote_reply(value)
            elif field != "role":
                quoted[field] = self.quote(value)
        return quoted

    def _quote_call(self, call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if self.parses_arguments:  # JSON's escapes can hide a marker until it is parsed.
            parsed = formats.as_object(arguments)
            if (quoted := self.quote(parsed)) != parsed:
                arguments = json.dumps(quoted, ensure_ascii=False)
        function = {"name": self.quote(call["function"]["name"]), "arguments": self.quote(arguments)}
        return call | {"id": self.quote(call["id"]), "function": function}


def check_arguments(messages: list[Json]) -> None:
    """Limits the size of tool call arguments. They arrive as strings, so the limits on the body missed their JSON."""
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    try:
        check_size(",".join(call["function"]["arguments"] for call in calls).encode(), long_numbers=True)
    except OverLimit as error:
        raise ApiError(f"The JSON in the tool calls' arguments {error}.", "messages") from error
