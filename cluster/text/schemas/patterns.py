"""Translates a schema's `pattern` from JavaScript's or Python's dialect to llguidance's regexes."""

import functools
import re
from dataclasses import dataclass, field

from pydantic_core import SchemaError, SchemaValidator, core_schema

MAX_LENGTH = 65_536
MAX_NESTING = 50
MAX_COUNT = 1 << 31
ESCAPE = r"\\[pPxu]\{[^{}]{1,64}\}|\\[pP]\w|\\x\w\w|\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\c[a-zA-Z]|\\."
POSIX = r"\[:(?:alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit):\]"
TOKEN = re.compile(
    rf"""(?P<flags>\(\?[isu]+\))
    | (?P<open>\((?:\?P?<\w+>|\?<?[=!]|\?[isu]*:|(?!\?)))
    | (?P<repeat>(?:[*+?]|\{{(?:\d{{1,10}}(?:,\d{{0,10}})?|,\d{{1,10}})\}})\??)
    | (?P<start>\^|\\A)
    | (?P<end>\$|\\[zZ])
    | (?P<boundary>\\[bB])
    | (?P<reference>\\[1-9]\d?|\\k<\w+>|\(\?P=\w+\))
    | (?P<set>\[\^?+(?:\](?=[^\[\]]*+\]))?(?:{POSIX}|\\.|[^\]\\])*+\])
    | (?P<character>{ESCAPE}|.)""",
    re.VERBOSE | re.DOTALL,
)
MEMBER = re.compile(
    rf"({POSIX}|\\[dDwWsS]|\\[pP](?:\{{[^{{}}]{{1,64}}\}}|\w))|({ESCAPE}|.)(?:-(?!\\[dDwWsSpP])({ESCAPE}|.))?", re.S
)
CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
ANYTHING = r"[\s\S]"
# llguidance cannot negate a pattern. These look-aheads come from Pydantic's Decimal and Zod's email.
POSITIVE_FORMS = {
    r"(?!^[-+.]*$)": r"(?=[-+.]*[^-+.])",
    r"(?!\.)(?!.*\.\.)": r"(?=[^.]|$)(?=(?:\.?[^.\n])*\.?(?:\n|$))",
}


@dataclass
class Term:
    kind: str  # The name of a group in `TOKEN`.
    text: str
    repeat: str = ""
    branches: list[list["Term"]] = field(default_factory=lambda: [[]])  # Only a group has branches.


class Patterns:
    """A string that fits the pattern fits all of `regexes`. If `exact`, no other string does."""

    def __init__(self, pattern: str) -> None:
        self.exact = True
        try:
            self.regexes = [self._write(branches, True, True) for branches in conditions(parse(pattern))]
        except ValueError:
            self.regexes = []
            self.exact = False

    def _write(self, branches: list[list[Term]], at_start: bool, at_end: bool) -> str:
        return "|".join(self._write_branch(terms, at_start, at_end) for terms in branches)

    def _write_branch(self, terms: list[Term], at_start: bool, at_end: bool) -> str:
        text = ""
        for term in terms:
            text += self._write_term(
                term, at_start and not term.repeat, at_end and term is terms[-1] and not term.repeat
            )
            at_start = at_start and term.kind in ("flags", "start")
        return text

    def _write_term(self, term: Term, at_start: bool, at_end: bool) -> str:
        match term.kind:
            case "start" if at_start:
                return "^"
            case "end" if at_end:
                return "$"
            case "flags":
                return term.text
            case "set":
                return write_set(term.text) + term.repeat
            case "character":
                return write_character(term.text) + term.repeat
            case "open" if not term.text.endswith(("=", "!")):
                opening = term.text if term.text.endswith(":") else "(?:"
                return f"{opening}{self._write(term.branches, at_start, at_end)}){term.repeat}"
        self.exact = False
        return f"{ANYTHING}*" if term.kind == "reference" else ""


def parse(pattern: str) -> list[list[Term]]:
    if len(pattern) > MAX_LENGTH:
        raise ValueError(len(pattern))
    for negative, positive in POSITIVE_FORMS.items():
        if pattern.startswith(f"^{negative}"):
            pattern = pattern.replace(negative, positive, 1)
    groups = [Term("open", "(")]
    for token in TOKEN.finditer(pattern):
        terms = groups[-1].branches[-1]
        if token[0] == "|":
            groups[-1].branches.append([])
        elif token[0] == ")" and len(groups) > 1:
            groups.pop()
        elif token.lastgroup == "repeat" and terms and not terms[-1].repeat:
            terms[-1].repeat = write_repeat(token[0])
        elif token.lastgroup == "repeat" or token[0] in (")", "[", "\\") or len(groups) > MAX_NESTING:
            raise ValueError(token[0])
        else:
            terms.append(Term(str(token.lastgroup), token[0]))
            if token.lastgroup == "open":
                groups.append(terms[-1])
    if len(groups) > 1:
        raise ValueError(pattern)
    return groups[0].branches


def conditions(branches: list[list[Term]]) -> list[list[list[Term]]]:
    """Each look-ahead at the start of the text is a pattern of its own."""
    if len(branches) > 1 or not branches[0] or branches[0][0].kind != "start":
        return [branches]
    start, *terms = branches[0]
    ahead = []
    while terms and terms[0].text == "(?=" and not terms[0].repeat:
        ahead.append([[start, *branch] for branch in terms.pop(0).branches])
    if terms and always_matches(terms[-1]):  # As in Pydantic's Decimal with `max_digits`.
        terms.pop()
    return [*ahead, [[start, *terms]]]


def always_matches(term: Term) -> bool:
    is_group = term.text in ("(", "(?:")
    return is_group and any(all(each.repeat.startswith(("*", "?", "{0")) for each in terms) for terms in term.branches)


def write_repeat(text: str) -> str:
    """Drops the lazy modifier, which does not change which strings match."""
    text = (text[0] + text[1:].removesuffix("?")).replace("{,", "{0,")
    counts = [int(count) for count in re.findall(r"\d+", text)]
    if counts != sorted(counts) or max(counts, default=0) > MAX_COUNT:
        raise ValueError(text)
    return text


def write_character(text: str) -> str:
    return text if text == "." else write_members(text)


def write_set(text: str) -> str:
    if text in ("[]", "[^]"):
        return ANYTHING if "^" in text else r"[^\s\S]"
    opening = "[^" if text.startswith("[^") else "["
    return f"{opening}{write_members(text[len(opening) : -1])}]"


def write_members(text: str) -> str:
    members = []
    for named, first, last in MEMBER.findall(text):
        if named:
            members.append(known_class(named))
        elif last and character_of(first) > character_of(last):
            raise ValueError(text)
        else:
            members.append("-".join(literal(character_of(end)) for end in (first, last) if end))
    return "".join(members)


@functools.lru_cache(256)
def known_class(name: str) -> str:
    try:
        SchemaValidator(core_schema.str_schema(pattern=f"[{name}]"))  # Pydantic uses Rust's regex engine too.
    except SchemaError as error:
        raise ValueError(name) from error
    return name


def character_of(text: str) -> str:
    if len(text) == 1 or not (text[1].isascii() and text[1].isalnum()):
        return text[-1]
    if text[1] in CONTROLS:
        return CONTROLS[text[1]]
    if text[1] == "c" and len(text) == 3:
        return chr(ord(text[2]) % 32)
    codes = [int(digits, 16) for digits in text[2:].strip("{}").split("\\u")]
    if max(codes) > 0x10FFFF:
        raise ValueError(text)
    return "".join(map(chr, codes)).encode("utf-16", "surrogatepass").decode("utf-16")[0]  # This joins surrogates.


def literal(character: str) -> str:
    return f"\\{character}" if character in r"\.+*?()|[]{}^$-&~" else character
