"""What the store keeps of a chat with `store: true`: the completion, with the request's messages as its children."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from latentserve.cluster.api.chat.messages import JoinedText, Message
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.large_json import encode_ascii, pieces
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records

KIND = "chat completion"
ECHOED_FIELDS = ("tools", "tool_choice", "response_format")
ECHOED_SAMPLING = ("seed", "temperature", "top_p", "presence_penalty", "frequency_penalty")
MESSAGE_FIELDS = ("tool_calls", "tool_call_id", "function_call", "refusal", "reasoning_content")
Save = Callable[[Records], None]
Commit = Callable[[Save], Awaitable[None]]


class ChatCompletionRequest(ChatRequest):
    """A chat. With `store`, its messages are stored as they were sent, and not as the template reads them."""

    _sent: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def remember_body(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        request = validate(body)
        if request.store and isinstance(body, dict):
            request._sent = body
        return request

    def save(self, completion: Json, reply: Reply, records: Records) -> None:
        """Stores the chat. `completion` is in the lazy form that `json_response` takes, so it can be read only once."""
        sampling = reply.choices[0].submit.sampling
        stored = json.loads("".join(pieces(completion, encode_ascii)))
        stored |= {name: self._sent.get(name) for name in ECHOED_FIELDS}
        stored |= {name: getattr(sampling, name) for name in ECHOED_SAMPLING}
        stored |= {"request_id": reply.context.id, **with_metadata(stored["model"], self.metadata)}
        sent = self._sent["messages"]
        if len(self.messages) > len(sent):  # The `system` field has become the first message.
            sent = [{"content": self.messages[0].content}, *sent]
        messages = enumerate(zip(self.messages, sent, strict=True))
        records.add(KIND, [stored])
        records.add("message", (as_stored(f"{stored['id']}-{n}", *message) for n, message in messages), stored["id"])


def as_stored(name: str, message: Message, sent: Json) -> Json:
    content = sent.get("content")
    return {
        "id": name,
        "role": message.role,
        "content": None if content is None else without_images(message),
        "content_parts": content if isinstance(content, list) else None,
        "name": message.name or None,
        **{field: sent[field] for field in MESSAGE_FIELDS if sent.get(field)},
    }


def without_images(message: Message) -> str:
    """Returns the message's text. Its images are in `content_parts`."""
    content = message.content
    if not isinstance(content, JoinedText):
        return content
    return "\n".join(part for place, part in enumerate(content.parts) if place not in content.images)


def with_metadata(model: str, metadata: dict[str, str]) -> Json:
    return {"metadata": metadata, "_labels": labels(model, metadata)}


def labels(model: str, metadata: dict[str, str]) -> list[str]:
    """Returns the labels that a listing filters by. They are digests, which any database can match with no escaping."""
    pairs = [*metadata.items(), *([(None, model)] if model else [])]
    return [hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:32] for pair in pairs]
