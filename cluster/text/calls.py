"""Tool call deltas, as a streamed reply delivers them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Call:
    """A tool call delta. The first delta of a call has its ID and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
    custom: bool = False  # If set, `arguments` is the tool's input as plain text.


def merge(calls: list[Call], pieces: list[Call]) -> None:
    for piece in pieces:
        if calls and calls[-1].index == piece.index:
            calls[-1].arguments += piece.arguments
        else:
            calls.append(Call(piece.index, piece.arguments, piece.id, piece.name, piece.custom))
