"""Extracts a custom tool's plain-text input from the streamed JSON in which the model writes it."""

import json
import re

BEFORE = '{"input": '
AFTER = "}"
HEAD = re.compile(r'[^:]*:\s*"')
# Whole characters of a JSON string. A surrogate counts only with its partner.
CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}))*+'
)


class InputReader:
    def __init__(self) -> None:
        self.held = ""
        self.inside = False

    def push(self, arguments: str) -> str:
        self.held += arguments
        if not self.inside:
            head = HEAD.match(self.held)
            if not head:
                return ""
            self.held = self.held[head.end() :]
            self.inside = True
        whole = CHARACTERS.match(self.held)
        assert whole
        self.held = self.held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


def as_arguments(text: str) -> str:
    return BEFORE + json.dumps(text, ensure_ascii=False) + AFTER
