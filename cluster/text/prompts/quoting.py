"""Marking the markers in a client's text, so that they can be told from the template's own after rendering.

A seam is put inside each marker, and wherever text could join its neighbour to form one. Neither a template nor the
server finds a marker that has a seam in it, and `PromptEncoder` encodes such a marker as text, without the seam.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from latentserve.cluster.text.departure import check_client

WINDOW = 1 << 16  # The characters searched at once. A search holds the GIL.
LONGEST_MARKER = 1024
# This finds the strings that a template splits at or deletes. The text on either side may then touch other text.
CUT = re.compile(r"""(?:split\(\s*|replace\(\s*(?=[^,]+,\s*(?:''|"")))(['"])([^'"\\\s]+)\1""")
CHANGES_CASE = re.compile(r"[|.]\s*(?:lower|upper|title|capitalize)\b")


def new_seam() -> str:
    """Returns a random seam. Digits survive `tojson`, `trim` and `upper`, and its single 9 prevents overlaps."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(23))


class Quoter:
    def __init__(self, markers: Collection[str], source: str, seam: str, kept: Collection[str] = ()) -> None:
        """`source` is the template's text. The markers in `kept` are not quoted."""
        markers = set(markers) - set(kept)
        self.seam = seam
        self.heads = re.compile(first_characters_of(markers), re.IGNORECASE if CHANGES_CASE.search(source) else 0)
        cuts = [match[2] for match in CUT.finditer(source)]
        self.cuts = re.compile(any_of([*kept, *cuts])) if cuts else None
        self.brackets = re.compile(any_of({marker[place] for marker in markers for place in (0, -1)}))
        halves = [(marker[:place], marker[place:]) for marker in markers for place in range(1, len(marker))]
        self.starts = {start for start, _ in halves if not start.isalnum()}
        self.ends = {end for _, end in halves if not end.isalnum()}
        self.lengths = range(1, max(map(len, markers), default=0))
        self.middles = set(middles(markers, source))

    def quote(self, value: Any) -> Any:
        """Quotes every string in a JSON value, including the keys."""
        if isinstance(value, str):
            return self._quote_text(value)
        if isinstance(value, dict):
            return {self._quote_text(key): self.quote(each) for key, each in value.items()}
        return list(map(self.quote, value)) if isinstance(value, list) else value

    def _quote_text(self, text: str) -> str:
        if not self.brackets.search(text) and not (self.middles and text.strip() in self.middles):
            return text
        text = self.seam.join(cut_at(text, (match.end() for match in find_all(self.heads, text))))
        places = (place for match in find_all(self.cuts, text) for place in match.span()) if self.cuts else ()
        pieces = cut_at(text, places)
        pieces[::2] = map(self._with_edges_sealed, pieces[::2])
        return "".join(pieces)

    def _with_edges_sealed(self, text: str) -> str:
        """Adds a seam at each edge that could form a marker, inside the whitespace that a template may trim."""
        body = text.strip()
        lengths = self.lengths[: len(body)]
        may_end_marker = body in self.middles or any(body[:length] in self.ends for length in lengths)
        may_start_marker = any(body[-length:] in self.starts for length in lengths)
        if not (may_end_marker or may_start_marker):
            return text
        return text.replace(body, self.seam * may_end_marker + body + self.seam * may_start_marker, 1)


def middles(markers: Collection[str], source: str) -> Iterator[str]:
    """The texts that become markers in a template that writes brackets around a value, as in `'<' ~ key ~ '>'`."""
    openers = set(re.findall(r"""([<\[][^\w\s'"{]*)(?:['"]\s*[~+]|\{\{)""", source))
    for opener, marker in itertools.product(openers, markers):
        if marker.startswith(opener):
            rest = marker.removeprefix(opener)
            yield from (rest[:place] for place in range(1, len(rest)) if not re.search(r"\w", rest[place:]))


def find_all(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Works like `pattern.finditer`, but a window at a time, so that other threads can run."""
    start = 0
    while start < len(text):
        check_client()
        end = start + WINDOW
        for match in pattern.finditer(text, start, end + LONGEST_MARKER):
            if match.start() < end:
                start = match.end()
                yield match
        start = max(start, end)


def cut_at(text: str, places: Iterable[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. It is a trie, because a vocabulary may have a thousand markers."""
    texts = set(texts)
    branches = [first + any_of(rests) for first, rests in by_first_character(texts)]
    if "" in texts:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def first_characters_of(texts: Iterable[str]) -> str:
    """A pattern for the first character of each of the texts, so that it also finds those that overlap."""
    return "|".join(f"{first}(?={any_of(rests)})" for first, rests in by_first_character(texts)) or "(?!)"


def by_first_character(texts: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        yield re.escape(first), [text[1:] for text in group]
