"""Converts one unquoted argument value to JSON, and streams it as soon as its type is certain."""

import json
import re

from latentserve.cluster.text.arguments.plain import Quotes
from latentserve.cluster.text.schemas.argument_types import AllowedTypes

CONTAINERS = {"[": "array", "{": "object"}
WORDS = ("null", "true", "false")
# A bracket alone proves little: models also write Python's lists, and words between brackets.
JSON_START = re.compile(r'[\[\s]*+(?:\{\s*["}]|["\]0-9-]|null|true|false)')
NUMBER_CHARACTERS = re.compile(r"[-+.eE0-9]*")


class BareValue:
    def __init__(self, allowed: AllowedTypes) -> None:
        self.allowed = allowed
        self.held = ""
        self.is_string = False
        self.quotes: Quotes | None = None  # Set once the value is known to be an array or an object.

    @property
    def is_quoted(self) -> bool:
        """Whether the parser is inside a JSON string, where a marker is only text."""
        return bool(self.quotes and self.quotes.inside)

    def push(self, text: str) -> str:
        if self.is_string:
            return json.dumps(text, ensure_ascii=False)[1:-1]
        if self.quotes:
            for character in text:
                self.quotes.push(character)
            return text
        self.held += text
        if "string" in self.allowed.kinds:
            if self._may_be_json():
                return ""
            self.is_string = True
            return '"' + self.push(self.held)
        if CONTAINERS.get(self.held.lstrip()[:1]) in self.allowed.kinds and JSON_START.match(self.held):
            self.quotes = Quotes()
            return self.push(self.held.lstrip())
        return ""

    def close(self) -> str:
        if self.is_string:
            return '"'
        if self.quotes:
            return ""
        return self.held.strip() if self.allowed.is_json(self.held) else json.dumps(self.held, ensure_ascii=False)

    def _may_be_json(self) -> bool:
        kinds = self.allowed.json_kinds
        if not kinds:
            return False
        if CONTAINERS.get(self.held[:1]) in kinds or any(word.startswith(self.held) for word in WORDS):
            return True
        return "integer" in kinds and bool(NUMBER_CHARACTERS.fullmatch(self.held))
