"""Text that may be a call, and the tool that it names."""

from latentserve.cluster.text import heads
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.tags import Lexeme, Tag, joined

MAX_HEAD = 512  # Characters.
MAX_HEAD_WORDS = 4  # R1's head has these: `function`, the name, and the two ends of an empty code fence.


class Candidate:
    """Text that may be a call. Its head is the text before the arguments. `exact` is as in `CallReader`."""

    def __init__(self, form: Format, schemas: heads.Schemas, exact: bool) -> None:
        self.form = form
        self.schemas = schemas
        self.exact = exact
        self.in_section = False
        self.lexemes: list[Lexeme] = []  # All of the call so far.
        self.head = ""  # Each separator is replaced by a space.

    @property
    def is_too_long_for_head(self) -> bool:
        return len(joined(self.lexemes)) > MAX_HEAD or len(self.head.split()) > MAX_HEAD_WORDS

    def has(self, *tags: Tag) -> bool:
        return any(lexeme.tag in tags for lexeme in self.lexemes)

    def take(self) -> str:
        """Returns the buffered text as the model wrote it, and clears the buffer."""
        written = joined(self.lexemes)
        self.lexemes = []
        return written

    def name(self, following: Lexeme | None) -> str | None:
        """The name in the head, if the text so far may be a call of that tool."""
        name = heads.name_in(self.head, self.schemas)
        if name and self.exact:
            return name if self._is_enforced(name, following.text if following else "") else None
        if not name or name in self.schemas:
            return name
        # An unknown name counts only exactly where a name belongs. Otherwise the text merely mentions the tags.
        is_placed = self.has(Tag.SEPARATOR) or (following and following.tag is Tag.KEY and self.head[0] != " ")
        return name if is_placed and self.has(Tag.BEGIN, Tag.OPEN) and name[0].isalnum() else None

    def may_call(self, name: str) -> bool:
        """Whether the text so far may be a call of a tool whose name is written inside the JSON."""
        if self.exact:
            return self._is_enforced(name, "")
        return name in self.schemas or (self.has(Tag.BEGIN, Tag.OPEN) and not self.head.strip())

    def _is_enforced(self, name: str, following: str) -> bool:
        written = joined(self.lexemes) + following
        return name in self.schemas and (self.in_section or any(each in written for each in self.form.openings(name)))
