"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from latentserve.cluster.text import xtml_markup as markup
from latentserve.cluster.text.bounded_json import parse_json

# ruff: noqa: RUF001 (DeepSeek's markers do have those bars.)
NAME = r"[^\s<>\"\\{}`]+"
DSML_TOKEN = "｜DSML｜"
MALFORMED_KEY = "malformed_arguments"


@dataclass(frozen=True, slots=True)
class Pairs:
    """A key-value format for arguments: open, key, before_text or before_json, value, close. Strings are unquoted."""

    open: str
    before_text: str
    before_json: str  # This may have a field for the value's JSON type.
    close: str
    between: str = ""
    malformed_key: str = MALFORMED_KEY  # The key under which a history shows arguments that are not a JSON object.

    @property
    def is_typed(self) -> bool:
        """Whether the text tells "7" from 7. Otherwise only the schema does."""
        return self.before_text != self.before_json

    def before(self, kind: str) -> str:
        """Returns the text between a key and a value of that JSON Schema type."""
        if kind == "string":
            return self.before_text
        return self.before_json.format(type="number" if kind == "integer" else kind)

    def escaped(self, name: str) -> str:
        """Returns a key or a tool's name as the format writes it."""
        return markup.escape(name) if self == K3_ARGUMENTS else name

    def write(self, arguments: str) -> str:
        written = []
        for key, value in as_object(arguments, self.malformed_key).items():
            if isinstance(value, str):
                rest = self.before_text + value
            else:
                rest = self.before_json + json.dumps(value, ensure_ascii=False)
            written.append(self.open + key + rest + self.close)
        return self.between.join(written)


@dataclass(frozen=True, slots=True)
class Format:
    """A tool call format: begin, the calls joined by `between`, end. A call is open, head, arguments, tail, close."""

    open: str
    head: str  # A format string with fields for the name and the call's number.
    close: str
    tail: str = ""
    begin: str = ""
    between: str = ""
    end: str = ""
    padding: str = ""  # After `begin` and before `end`.
    pairs: Pairs | None = None  # None if the arguments are JSON.

    @property
    def first_marker(self) -> str:
        return self.begin or self.open

    @property
    def markers(self) -> list[str]:
        """The format's markers, any of which may be a special token."""
        if self == K3:
            return []  # Its control tokens frame every part of a message, and do not mark calls in particular.
        text = ""
        for form in self.readable:
            text += form.begin + form.open + form.head + form.close + form.end
            if form.pairs:
                text += form.pairs.open + form.pairs.before_text + form.pairs.close
        found = re.findall(rf"<(?:/?{DSML_TOKEN} )?[^<>\s]+>|\[[A-Z_]+\]", text) + re.findall(DSML_TOKEN, text)
        return list(dict.fromkeys(found))

    @property
    def readable(self) -> list["Format"]:
        """The formats to parse. GLM and Hermes share markers, and a model that is shown one may write the other."""
        return [HERMES, GLM] if self.open == HERMES.open else [self]

    @property
    def around_name(self) -> tuple[str, list[str]]:
        """What a head has before the name, and each text that can show where the name ends."""
        before, after = self.head.format(name="\0", number=0).split("\0")
        if self.pairs and not after.strip():
            return before, [*filter(None, [after]), self.pairs.open, self.close]
        return before, [after if after in self.markers else after[0]]

    def openings(self, name: str) -> list[str]:
        """The texts that begin an enforced call of this tool, and that a grammar allows nowhere else."""
        before, endings = self.around_name
        return [self.begin + self.padding + self.open + before + name + ending for ending in endings]

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Writes calls in this format. Each call is a name and its arguments as JSON."""
        written = []
        for number, (name, arguments) in enumerate(calls):
            head = self.head.format(name=name, number=number)
            body = self.pairs.write(arguments) if self.pairs else arguments
            written.append(self.open + head + body + self.tail + self.close)
        return self.begin + self.padding + self.between.join(written) + self.padding + self.end


def dsml(section: str, call: str, argument: str, malformed_key: str) -> Format:
    """DeepSeek's markup, whose versions differ in the names of their tags."""
    pairs = Pairs(
        open=f'<{DSML_TOKEN}{argument} name="',
        before_text='" string="true">',
        before_json='" string="false">',
        close=f"</{DSML_TOKEN}{argument}>",
        between="\n",
        malformed_key=malformed_key,
    )
    return Format(
        begin=f"<{DSML_TOKEN}{section}>",
        padding="\n",
        open=f"<{DSML_TOKEN}{call}",
        head=' name="{name}">\n',
        pairs=pairs,
        tail="\n",
        close=f"</{DSML_TOKEN}{call}>",
        between="\n",
        end=f"</{DSML_TOKEN}{section}>",
    )


V3 = Format(
    begin="<｜tool▁calls▁begin｜>",
    open="<｜tool▁call▁begin｜>",
    head="function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```",
    close="<｜tool▁call▁end｜>",
    between="\n",
    end="<｜tool▁calls▁end｜>",
)
V3_1 = Format(
    begin=V3.begin,
    open=V3.open,
    head="{name}<｜tool▁sep｜>",
    close=V3.close,
    end=V3.end,
)
DSML = dsml("function_calls", "invoke", "parameter", MALFORMED_KEY)
DSML_V4 = dsml("tool_calls", "invoke", "parameter", "arguments")
DSML_V4_1 = dsml(" calls", " invoke", " parameter", "arguments")
KIMI = Format(
    begin="<|tool_calls_section_begin|>",
    open="<|tool_call_begin|>",
    head="functions.{name}:{number}<|tool_call_argument_begin|>",
    close="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)
HERMES = Format(
    open="<tool_call>",
    head='\n{{"name": "{name}", "arguments": ',
    tail="}\n",
    close="</tool_call>",
    between="\n",
)
GLM = Format(
    open=HERMES.open,
    head="{name}",
    pairs=Pairs(
        open="<arg_key>",
        before_text="</arg_key><arg_value>",
        before_json="</arg_key><arg_value>",
        close="</arg_value>",
    ),
    close=HERMES.close,
)
LING = Format(
    open=GLM.open,
    head="{name}\n",
    pairs=Pairs(
        open="<arg_key>",
        before_text="</arg_key>\n<arg_value>",
        before_json="</arg_key>\n<arg_value>",
        close="</arg_value>",
    ),
    tail="\n",
    close=GLM.close,
    between="\n",
)
K3_ARGUMENTS = Pairs(
    open='<|open|>argument key="',
    before_text='" type="string"<|sep|>',
    before_json='" type="{type}"<|sep|>',
    close=markup.closing("argument"),
)
K3 = Format(
    begin=markup.opening("tools"),
    open='<|open|>call tool="',
    head='{name}" index="{number}"<|sep|>',
    pairs=K3_ARGUMENTS,
    close=markup.closing("call"),
    end=markup.closing("tools"),
)
MISTRAL = Format(open="[TOOL_CALLS]", head="{name}[ARGS]", close="")


def detect(template: str) -> Format | None:
    if markup.is_xtml(template):
        return K3
    if DSML_TOKEN in template:
        if re.search(r"""[｜'"] calls[>'"]""", template):  # A template may put the tag together from pieces.
            return DSML_V4_1
        return DSML if "function_calls" in template else DSML_V4
    if "<｜tool▁sep｜>" in template:
        return V3 if "```json" in template else V3_1
    if KIMI.open in template:
        return KIMI
    if MISTRAL.open in template and "[ARGS]" in template and "[CALL_ID]" not in template:
        return MISTRAL
    if HERMES.open not in template or "<function=" in template:
        return None
    if "<arg_key>" not in template:
        return HERMES
    return LING if "<|role_end|>" in template else GLM


def as_object(arguments: str, malformed_key: str = MALFORMED_KEY) -> dict:
    """Parses arguments and never fails: a truncated call, or one with runaway digits, recurs in every later request."""
    try:
        parsed = parse_json(arguments)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {malformed_key: arguments}
