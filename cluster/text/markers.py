"""Finds strings in streamed text."""

from collections.abc import Sequence


class Scanner:
    """Passes text on up to the first of some markers, holding back whatever might be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers = markers
        self.held = ""

    def push(self, text: str) -> tuple[str, str | None, str]:
        """Returns (text that is safe to pass on, the marker if one is complete, the text after it)."""
        text = self.held + text
        self.held = ""
        # The marker that ends first wins, so that the result does not depend on how the text is chunked.
        found = []
        for marker in self.markers:
            start = text.find(marker)
            if start >= 0:
                found.append((start + len(marker), start))
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        safe = min((overlap_start(text, marker) for marker in self.markers), default=len(text))
        self.held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held


def overlap_start(text: str, marker: str) -> int:
    """Returns the index of the longest suffix of `text` that is a prefix of `marker`."""
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
