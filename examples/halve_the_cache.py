"""Halve a long prompt's cache and keep generating. First: latentserve serve --cache-api"""

import json
import sys
import urllib.request

from latentserve.cluster.sdk import connect

URL = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
DIARY = " ".join(f"On day {day} the keeper counted {day * 7 % 23 + 2} ships and lit the lamp." for day in range(1, 91))
FIELDS = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}

with urllib.request.urlopen(f"{URL}/tokenize", json.dumps({"prompt": DIARY}).encode()) as reply:
    prompt = json.load(reply)["tokens"]
context = connect(URL)
stream = context.create_request(prompt)


def halve(kv, tokens):
    """Attention leans on the first few tokens, so they stay with the newer half."""
    positions = [*range(4), *range(len(tokens) // 2 + 4, len(tokens))]
    return context.keep(kv, positions), [tokens[position] for position in positions]


def run(label):
    before = len(stream.output_text())
    metrics = stream.generate(FIELDS)
    print(f"{label}: {metrics.input_tokens} tokens in, {metrics.output_tput:.1f} tokens/s out")
    print(f"  {stream.output_text()[before:]!r}")


run("whole")
stream.modify_kv(halve)
run("halved")
