"""A regex in Rust's syntax, as a Lark expression that matches the same text inside a JSON string, or bare."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

ESCAPES = {chr(code): f"\\u{code:04x}" for code in range(0x20)}
ESCAPES |= {character: json.dumps(character)[1:-1] for character in '"\\\n\r\t'}
MAX_NESTING = 30  # llguidance reads no deeper.
UNESCAPED = r'[^"\\\x00-\x1f]'
TOKEN = re.compile(
    r"""(?P<lookaround>\(\?<?[=!])
    | (?P<flags>\(\?[a-zA-Z-]+\))
    | (?P<open>\((?:\?P?<\w+>|\?[a-zA-Z-]*:)?)
    | (?P<repeat>(?:[*+?]|\{\d+(?:,\d*)?\})\??)
    | (?P<start>\^|\\A)
    | (?P<end>\$|\\z)
    | (?P<boundary>\\[bB<>])
    | (?P<atom>\\[pPxuU]\{[^{}]*\}|\\[pP].|\\x..|\\u....|\\U.{8}|\\.|.)""",
    re.VERBOSE | re.DOTALL,
)
CLASS_TOKEN = re.compile(r"\[\^?\]?|\\.|.", re.DOTALL)
AtomWriter = Callable[[str, frozenset[str]], str]  # Takes a regex for one character, and its flags.


class Unsupported(Exception):
    """A grammar uses a construct that cannot be enforced. The message names the construct."""


@dataclass
class Group:
    flags: frozenset[str]
    at_start: bool  # No text can come before it.
    branches: list[list[str]] = field(default_factory=lambda: [[]])
    ended: set[int] = field(default_factory=set)  # The branches, from 1, that no text can come after.

    @property
    def is_ended(self) -> bool:
        return len(self.branches) in self.ended

    @property
    def terms(self) -> list[str]:
        return self.branches[-1]

    def __str__(self) -> str:
        return "(" + " | ".join(" ".join(terms) or '""' for terms in self.branches) + ")"


def lark_regex(pattern: str, flags: str, write_atom: AtomWriter) -> str:
    groups = [Group(with_flags(frozenset(), flags), at_start=True)]
    for kind, text in tokens(pattern):
        group = groups[-1]
        if group.is_ended and kind != "end" and text not in ("|", ")"):
            raise Unsupported("the anchor $ inside a regex")
        at_start = group.at_start and not group.terms
        match kind:
            case "lookaround" | "boundary":
                raise Unsupported(f"the look-around {text}")
            case "start" if at_start:
                pass
            case "end":
                group.ended.add(len(group.branches))
            case "start":
                raise Unsupported(f"the anchor {text} inside a regex")
            case "flags":
                group.flags = with_flags(group.flags, text[2:-1])
            case "open" if len(groups) > MAX_NESTING:
                raise Unsupported(f"groups nested deeper than the limit of {MAX_NESTING}")
            case "open":
                groups.append(Group(with_flags(group.flags, text[2:-1] if text.endswith(":") else ""), at_start))
            case "repeat" if len(text) > 1 and text.endswith("?"):
                raise Unsupported(f"the lazy modifier {text}")
            case "repeat" if group.terms:
                group.terms.append(f"({group.terms.pop()}{text})")
            case "atom" if text == "|":
                group.branches.append([])
            case "atom" if text == ")" and len(groups) > 1:
                groups.pop()
                groups[-1].terms.append(str(group))
                if group.ended:
                    groups[-1].ended.add(len(groups[-1].branches))
            case _ if kind == "repeat" or text == ")":
                raise Unsupported(f"a stray {text} in a regex")
            case _:
                group.terms.append(write_atom(text, group.flags))
    if len(groups) > 1:
        raise Unsupported("an unclosed ( in a regex")
    return str(groups[0])


def literal_regex(text: str) -> str:
    return "".join(f"\\{character}" if character in r"\.+*?()|[]{}^$-" else character for character in text)


def tokens(pattern: str) -> Iterator[tuple[str | None, str]]:
    """Yields the kind and text of each token of a regex."""
    start = 0
    while token := TOKEN.match(pattern, start):
        end = class_end(pattern, start) if token[0] == "[" else token.end()
        yield token.lastgroup, pattern[start:end]
        start = end


def class_end(pattern: str, start: int) -> int:
    depth = 0
    for token in CLASS_TOKEN.finditer(pattern, start):
        depth += token[0].startswith("[") - (token[0] == "]")
        if not depth:
            return token.end()
    raise Unsupported("an unclosed [ in a regex")


def with_flags(flags: frozenset[str], change: str) -> frozenset[str]:
    on, _, off = change.partition("-")
    if unknown := set(on) - set("imsu"):
        raise Unsupported(f"the regex flag {min(unknown)}")
    return (flags | set(on)) - set(off)


@functools.lru_cache(1024)
def quoted_atom(atom: str, flags: frozenset[str]) -> str:
    atom, case, matcher = read_atom(atom, flags)
    escapes = [literal_regex(escape) for character, escape in ESCAPES.items() if matcher.isinstance_python(character)]
    pattern = "|".join([f"(?{case}:[{atom}&&{UNESCAPED}])", *escapes])
    return f"/{regex_to_lark(pattern, use_ascii='')}/"


@functools.lru_cache(1024)
def bare_atom(atom: str, flags: frozenset[str]) -> str:
    atom, case, _ = read_atom(atom, flags)
    return f"/{regex_to_lark(f'(?{case}:{atom})', use_ascii='')}/"


def read_atom(atom: str, flags: frozenset[str]) -> tuple[str, str, SchemaValidator]:
    """`atom` matches one character. Returns it as it may stand in a class, its flag for case, and a matcher."""
    if atom == ".":
        atom = r"[\s\S]" if "s" in flags else r"[^\n]"
    elif len(atom) == 1 and atom != "\\":
        atom = f"\\x{{{ord(atom):x}}}"
    case = "i" if "i" in flags else ""
    try:
        return atom, case, SchemaValidator(core_schema.str_schema(pattern=f"(?{case}:{atom})"))  # Rust's regexes.
    except SchemaError as error:
        raise Unsupported(f"{atom[:100]}, which is not in Rust's regex syntax") from error
