"""A real server on a small random checkpoint with a long context, whose rank favours the tokens of a script.

The script only raises logits. Ray, the proxy, the template, grammars, the scheduler and the cache do their usual work.
"""

import json
import os
import re
from typing import NamedTuple

import tiny
import transformers
from paths import SUPPORT
from scripted import THINKER
from servers import Server, wait_for

from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL

CONTEXT = 65536
LOGGED = re.compile(r"finished: tokenise .*? \((\d+) tokens, (\d+) cached")


class Rule(NamedTuple):
    """What the model thinks and then says, if its prompt holds the cue."""

    cue: str
    thought: str
    reply: str


class Prompt(NamedTuple):
    text: str
    length: int
    cached: int  # By the server's log.


def write_checkpoint(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_ORIGINAL)
    tokenizer.chat_template = THINKER
    tokenizer.save_pretrained(folder)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny.random_model("v3-plain", num_hidden_layers=2, max_position_embeddings=CONTEXT, **tokens)
    model.save_pretrained(folder)


class ScriptedModel(Server):
    def __init__(self, folder, name):
        write_checkpoint(folder)
        self.checkpoint = folder
        path = os.pathsep.join(filter(None, [str(SUPPORT / "scripted_rank"), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "SCRIPTED_MODEL": str(folder)}
        flags = ["--served-model-name", name, "--force-think", "--cache-tokens", 2 * CONTEXT]
        flags += ["--max-output-tokens", 512]  # Where a grammar forbids the script, random tokens follow.
        super().__init__(folder, *flags, env=env, key="the-key")

    def follow(self, *rules):
        """From now on, the first rule that fits a prompt gives its reply."""
        (self.checkpoint / "script.json").write_text(json.dumps(rules))
        (self.checkpoint / "prompts.jsonl").write_text("")
        self.logged_before = len(LOGGED.findall(self.log))

    def prompts(self):
        """Those since `follow`, in order."""
        prompts = [json.loads(line) for line in (self.checkpoint / "prompts.jsonl").read_text().splitlines()]
        wait_for(lambda: len(self._logged()) >= len(prompts), 10)
        cached = {int(length): int(cached) for length, cached in self._logged()}
        return [Prompt(**prompt, cached=cached[prompt["length"]]) for prompt in prompts]

    def _logged(self):
        return LOGGED.findall(self.log)[self.logged_before :]
