"""The keywords of strings, as rules for bare text. llguidance knows them only between JSON's quotes."""

import functools
import operator
from collections.abc import Iterator

from llguidance import regex_to_lark

from latentserve.cluster.text.grammars.lark import ANY_TEXT, Text, one_of
from latentserve.cluster.text.grammars.quoted_regex import tokens
from latentserve.cluster.text.schemas.values import Keywords

ANY = "(?s:.*)"
HEX = "[0-9a-fA-F]"
LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:[0-9]{{4}}-{DAY}|{LEAP_YEAR}-02-29)"
MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+-]{MINUTE})"
HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
HOST = rf"{LABEL}(?:\.{LABEL})*"
WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"
GROUP = f"{HEX}{{1,4}}"
URI_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})"


def groups(most: int) -> str:
    return f"(?:{GROUP}(?::{GROUP}){{0,{most - 1}}})?" if most else ""


IPV6 = "|".join([f"{GROUP}(?::{GROUP}){{7}}", *(f"{groups(before)}::{groups(7 - before)}" for before in range(8))])
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": f"P(?:{DAYS}(?:{HOURS})?|{HOURS}|[0-9]+W)",
    "email": rf"{WORD}(?:\.{WORD})*@{HOST}",
    "hostname": HOST,
    "ipv4": IPV4,
    "ipv6": IPV6,
    "uuid": f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?://\[(?:{IPV6})\])?{URI_CHARACTER}*(?:#{URI_CHARACTER}*)?",
}


def string_text(parts: list[Keywords]) -> Text:
    """Returns an expression for the strings that fit all of `parts`."""
    conditions = []
    for part in parts:
        if "enum" in part:
            conditions.append(one_of(value for value in part["enum"] if isinstance(value, str)))
        if "pattern" in part:
            conditions.append(containing(part["pattern"]))
        if "format" in part:
            conditions.append(regex(FORMATS[part["format"]]))
        if "minLength" in part or "maxLength" in part:
            conditions.append(regex(f"(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})"))
    return functools.reduce(operator.and_, conditions) if conditions else ANY_TEXT


def regex(pattern: str) -> Text:
    return Text(f"/{regex_to_lark(pattern or '(?:)', use_ascii='dw')}/")


def containing(pattern: str) -> Text:
    """A schema's pattern may match any part of a string, while a lexeme is matched whole."""
    return regex(whole(branches_of(tokens(pattern)), True, True))


Term = tuple[str | None, str, list[list["Term"]]]  # A kind, a text, and a group's branches if it opens one.


def branches_of(stream: Iterator[tuple[str | None, str]]) -> list[list[Term]]:
    branches: list[list[Term]] = [[]]
    for kind, text in stream:
        if text == ")":
            break
        if text == "|":
            branches.append([])
        else:
            branches[-1].append((kind, text, branches_of(stream) if kind == "open" else []))
    return branches


def whole(branches: list[list[Term]], at_start: bool, at_end: bool) -> str:
    """Rewrites a pattern to match whole strings, by allowing any text at each end of a branch that has no anchor."""
    written = []
    for terms in branches:
        text = ""
        open_start = at_start
        open_end = at_end
        for place, (kind, own, inner) in enumerate(terms):
            is_last = place == len(terms) - 1
            is_repeated = not is_last and terms[place + 1][0] == "repeat"
            if kind == "open" and not is_repeated:
                text += f"{own}{whole(inner, open_start, open_end and is_last)})"
                open_end = open_end and not is_last
            elif kind == "end":
                text += ANY if open_start else ""
                open_end = False
            elif kind == "flags":
                text += own
                continue
            elif kind != "start":
                text += ANY if open_start else ""
                text += f"{own}{whole(inner, False, False)})" if kind == "open" else own
            open_start = False
        written.append(text + (ANY if open_start or open_end else ""))
    return "|".join(written)
