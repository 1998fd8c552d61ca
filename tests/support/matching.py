"""Whether llguidance lets a text through a grammar, byte by byte."""

import json

import llguidance

from latentserve.workers.protocol.grammar_limits import new_matcher

BYTES = llguidance.LLTokenizer("byte")


class Matcher:
    def __init__(self, part):
        self.matcher = new_matcher(BYTES, json.dumps({"grammars": [part]}))
        self.error = self.matcher.get_error()

    def accepts(self, text):
        assert not self.error
        matcher = self.matcher.deep_copy()
        tokens = list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
