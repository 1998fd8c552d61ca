"""The grammar of an XTML reply. Free text needs no limits, since only control tokens make a tag."""

from latentserve.cluster.text.formats import K3
from latentserve.cluster.text.grammars.calls.sections import section_rule
from latentserve.cluster.text.grammars.calls.tools import Calls
from latentserve.cluster.text.grammars.lark import ANY_TEXT, Lark
from latentserve.cluster.text.reasoning import K3_TAGS, Thinking
from latentserve.cluster.text.schemas.conversion import Part
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.cluster.text.xtml_markup import BRACKETS, closing


def xtml_grammar(tokenizer: Tokenizer, answer: Part | None, thinking: Thinking, calls: Calls | None) -> str:
    lark = Lark(tokenizer, BRACKETS)
    response_end = lark.sequence(closing("response"))
    text = lark.sequence(ANY_TEXT) if calls and calls.amid_text else ""
    alternatives = []
    if answer or text:
        alternatives.append(f"{lark.part(answer) if answer else text} {response_end}")
    if calls and calls.tools:
        alternatives.append(f"{text} {response_end} {lark.sequence(K3.begin + K3.open)} {section_rule(lark, calls)}")
    thought = lark.sequence(ANY_TEXT, K3_TAGS.close) if thinking is Thinking.OPENED else ""
    return lark.grammar(f"{thought} {lark.rule(alternatives)} {lark.sequence(closing('message'))}")
