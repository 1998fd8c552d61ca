"""Tool calls as a reply delivers them: in pieces."""

from dataclasses import dataclass


@dataclass(slots=True)
class Call:
    """A piece of a tool call. Its first has the ID and the name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    custom: bool = False  # Then its arguments are the tool's input, as plain text.


def merge(calls: list[Call], pieces: list[Call]) -> None:
    for piece in pieces:
        if calls and calls[-1].index == piece.index:
            calls[-1].arguments += piece.arguments
        else:
            calls.append(Call(piece.index, piece.arguments, piece.id, piece.name, piece.custom))
