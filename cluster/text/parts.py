"""The parts into which `CallReader` cuts a reply."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    TEXT = auto()
    MARKUP = auto()  # What surrounds a call.
    CALL = auto()  # A call as it was written, once it has ended.
    BROKEN_CALL = auto()  # Like CALL, but with incomplete arguments.
    NAME = auto()  # The tool's name, which begins a call.
    ARGUMENTS = auto()  # More of the latest call's arguments, as JSON.
    NAMELESS = auto()  # A call whose tool cannot be told, without its tags.


WRITTEN = (Kind.TEXT, Kind.MARKUP, Kind.CALL, Kind.BROKEN_CALL)  # Parts of these kinds add up to the reply.


class Part(NamedTuple):
    kind: Kind
    text: str
