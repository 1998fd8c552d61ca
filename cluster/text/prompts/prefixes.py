"""The reasoning in a reply that is to be continued. Clients put it in either field, with its markers or without."""

from typing import NamedTuple

from latentserve.cluster.parameters import Json
from latentserve.cluster.text.thinking import ThinkingSwitch


class ReasonedPrefix(NamedTuple):
    has_open_tag: bool  # Whether the client wrote the marker that opens the think block.
    text: str  # What follows that marker. It may go on past the closing marker.
    answer: str = ""  # What follows the think block, if the client gave it apart.


def reasoned_prefix(message: Json, switch: ThinkingSwitch) -> ReasonedPrefix | None:
    """Returns the reasoning that the message begins with, or None if it begins with its answer."""
    tags = switch.tags
    content = message["content"]
    reasoning_opens, reasoning = after_tag(message.get("reasoning_content", ""), tags.open)
    content_opens, rest = after_tag(content, tags.open)
    thought, close, _ = rest.partition(tags.close)
    if not (reasoning or reasoning_opens):
        # Where the prompt opens the think block, a reply has only the closing marker.
        is_reasoned = content_opens or (close and switch.may_think and tags.open not in thought)
        return ReasonedPrefix(content_opens, rest) if is_reasoned else None
    if not (content_opens or (close and not thought.strip())):
        return ReasonedPrefix(reasoning_opens, reasoning, content)
    # Both fields have a part of the think block, and the content may repeat the reasoning.
    reasoning = reasoning.partition(tags.close)[0] if reasoning.rstrip().endswith(tags.close) else reasoning
    if content_opens and reasoning.strip() in thought:
        return ReasonedPrefix(True, rest)
    return ReasonedPrefix(reasoning_opens, reasoning + rest)


def after_tag(text: str, tag: str) -> tuple[bool, str]:
    """Whether the text begins with the tag, and the rest of it."""
    stripped = text.lstrip()
    return (True, stripped.removeprefix(tag)) if stripped.startswith(tag) else (False, text)
