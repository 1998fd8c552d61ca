"""A quoted grammar matches the JSON strings of just those texts that the grammar matches."""

import json
import random
import re

import pytest
from matching import Matcher

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.grammars.quoting import COMMON, quoted_grammar

ALPHABET = 'ab1nAé"\\/ \n\t\r\x08\x1f\x7f😀'
PATCH = r"""
// Lines of any text, as in a coding agent's patches.
start: "begin" LF edit+ "end" LF?
edit: "file " /(.+)/ LF line* -> named
    | "drop"i LF
line: ("+" | "-") /(.*)/ LF

%import common.LF
"""
NESTED = r"""?start: "(" start* ")" | TEXT "\n" | QUOTED
TEXT: "#" /[^\n]*/
%import common.ESCAPED_STRING -> QUOTED
"""
GRAMMARS = [  # With a text that fits.
    (PATCH, 'begin\nfile "a"\n+\\n\t"é\n-\nDROP\nend'),
    (NESTED, '(#"a\\\n("b\\"")"")'),
    ('start: ("\\t".."a")~2..3 ["\\x1f" | "\\\\/"] "\\u00e9"{2}', '"\n\\/éé'),
    ("start: /a.b/is _END\n_END: /\\/|\\x22/+ # A comment.\r\n", 'A\nb/"'),
    ('start: WORD "," INT\n%import common (WORD, INT)', "ab,11"),
]


def as_json(text):
    """Python writes a backspace and a form feed in their short forms."""
    long_forms = {"\\b": "\\u0008", "\\f": "\\u000c"}
    return re.sub(r"\\.", lambda escape: long_forms.get(escape[0], escape[0]), json.dumps(text, ensure_ascii=False))


def quoted(syntax, definition):
    return Matcher(quoted_grammar(syntax, definition, "tools"))


def changed(chance, text, alphabet):
    for _ in range(chance.randint(1, 2)):
        start = chance.randint(0, len(text))
        text = text[:start] + chance.choice(["", *alphabet]) + text[start + chance.randint(0, 1) :]
    return text


@pytest.mark.parametrize(("definition", "text"), GRAMMARS)
def test_a_lark_grammar_matches_quoted_what_llguidance_matches_unquoted(definition, text):
    plain = Matcher({"lark_grammar": definition})
    matcher = quoted("lark", definition)
    chance = random.Random(0)
    assert plain.accepts(text)
    for each in [text, *(changed(chance, text, ALPHABET + text) for _ in range(400))]:
        assert matcher.accepts(as_json(each)) == plain.accepts(each), each


@pytest.mark.parametrize("name", COMMON)
def test_common_terminals_are_those_of_llguidance(name):
    definition = f"start: {name}\n%import common.{name}"
    plain = Matcher({"lark_grammar": definition})
    matcher = quoted("lark", definition)
    chance = random.Random(0)
    seeds = [
        "1",
        "-1.5e+3",
        ".5",
        "e1",
        "a",
        "A",
        "a_1",
        '"a\\""',
        " \t",
        "\r",
        "\n",
        "\r\n\n",
        "#a",
        "//a",
        "/*a**/",
        "--",
    ]
    texts = seeds + [changed(chance, seed, ALPHABET + "*.e+\f") for seed in seeds * 10]
    assert [] != list(filter(plain.accepts, texts)) == [text for text in texts if matcher.accepts(as_json(text))]


def random_regex(chance, depth):
    atoms = [
        "a",
        "n",
        "é",
        '"',
        "/",
        " ",
        ".",
        r"\\",
        r"\n",
        r"\x08",
        r"\u{1F600}",
        r"\s",
        r"\W",
        r"\d",
        r"\pL",
        r"\P{Ll}",
    ]
    atoms += ['[^"]', r"[\x00-a]", r"[]\\]", "[[:cntrl:]]", r"[\s&&[^\n]]", r"[^\w--a]"]
    if not depth:
        return chance.choice(atoms)
    one, other = (random_regex(chance, chance.randrange(depth)) for _ in range(2))
    forms = ["{}{}", "{}|{}", "({})*{}", "(?:{}|){}", "(?i:{})+{}", "(?s){}(?-s){}", "({}){{1,2}}({})?"]
    return chance.choice(forms).format(one, other)


def test_random_regexes_match_quoted_what_llguidance_matches_unquoted():
    chance = random.Random(0)
    matches = 0
    for _ in range(80):
        pattern = random_regex(chance, 3)
        plain = Matcher({"lark_grammar": "start: /{}/".format(pattern.replace("/", r"\/"))})
        matcher = quoted("regex", pattern)
        for text in ("".join(chance.choices(ALPHABET, k=chance.randint(1, 3))) for _ in range(60)):
            matches += plain.accepts(text)
            assert matcher.accepts(as_json(text)) == plain.accepts(text), (pattern, text)
    assert matches > 150


@pytest.mark.parametrize("text", ["a", '"a', '"a"b"', '"\n"', r'"\x"', '"\\"', r'"\u0061"', '"a" '])
def test_only_a_whole_json_string_in_the_one_escaping_matches(text):
    matcher = quoted("regex", "(?s)^.*$")
    assert matcher.accepts('""')
    assert not matcher.accepts(text)


@pytest.mark.parametrize("recursion", ["", ' | "(" start ")"'])
def test_ignored_text_may_stand_between_terminals_and_not_in_them(recursion):
    rules = f'start: "say" (QUOTED | PAIR)+{recursion}\nPAIR: "a" "b"\nQUOTED: /"a"/\n'
    matcher = quoted("lark", rules + '%import common.WS\n%ignore WS\n%ignore ";"')
    assert matcher.accepts(as_json(' say\n"a";\tab\n'))
    assert not matcher.accepts(as_json("say a b"))


@pytest.mark.parametrize(
    ("syntax", "definition", "words"),
    [
        ("regex", "a(?=b)", "look-around (?="),
        ("regex", r"a\b", r"look-around \b"),
        ("regex", "a+?", "lazy modifier +?"),
        ("regex", "a^b", "anchor ^"),
        ("regex", "(a$)b", "anchor $"),
        ("regex", "(?x)a b", "flag x"),
        ("regex", r"(a)\1", r"\1, which is not"),
        ("regex", "(a", "unclosed ("),
        ("regex", "[a", "unclosed ["),
        ("regex", "*a", "stray *"),
        pytest.param("regex", "a" * 40_000, "limit is 32768", id="long"),
        ("lark", 'start: A\nA.2: "a"', "a priority at A.2"),
        ("lark", 'start: "a"\npair{x}: x x', "a template at pair"),
        ("lark", 'start: "a"\n%declare B', "%declare"),
        ("lark", "start: NAME\n%import python.NAME", "import of python.NAME"),
        ("lark", 'start: %json {"type": "string"}', "%json"),
        ("lark", "start: <|end|>", "<|end|>"),
        ("lark", 'start: "a" other', "no definition of other"),
        ("lark", 'begin: "a"', "no rule named start"),
        ("lark", r'start: "\d"', r'unknown escape in "\d"'),
    ],
)
def test_what_cannot_be_enforced_is_named(syntax, definition, words):
    with pytest.raises(ApiError, match=re.escape(words)) as refusal:
        quoted_grammar(syntax, definition, "tools")
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
