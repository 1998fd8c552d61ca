"""On a server's PYTHONPATH, this makes its rank favour the tokens of a script. See scripted_model.py.

Python runs it in every process. Only a rank imports the engine, so it waits for that import.
"""

import importlib.machinery
import json
import os
import sys
import weakref
from pathlib import Path

ENGINE = "latentserve.workers.engine.engine"
LONGEST_TOKEN = 32  # Characters.
FAVOUR = 1000.0  # Far above a random model's logits.


class Script:
    def __init__(self, folder):
        from tokenizers import Tokenizer

        self.folder = folder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.end = json.loads((folder / "config.json").read_text())["eos_token_id"]
        self.replies = weakref.WeakKeyDictionary()

    def favour(self, sequence, drafts, logits):
        """Every token that goes on with the reply, the longest most: a grammar may want it split another way."""
        if sequence not in self.replies:
            self.replies[sequence] = self.reply_to(sequence.prompt)
        written = [*sequence.tokens[sequence.prompt_length :], *drafts]
        rest = self.replies[sequence].removeprefix(self.decode(written))
        logits[self.end] = FAVOUR
        for length in range(1, min(len(rest), LONGEST_TOKEN) + 1):
            tokens = self.tokenizer.encode(rest[:length], add_special_tokens=False).ids
            if len(tokens) == 1:
                logits[tokens[0]] = FAVOUR * (1 + length)

    def reply_to(self, tokens):
        prompt = self.decode(tokens)
        rules = json.loads((self.folder / "script.json").read_text())
        thought, reply = next((thought, reply) for cue, thought, reply in rules if cue in prompt)
        with (self.folder / "prompts.jsonl").open("a") as file:
            print(json.dumps({"text": prompt, "length": len(tokens)}), file=file)
        return f"{thought}</think>{reply}" if prompt.endswith("<think>") else reply

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


def follow_script(engine):
    from unittest import mock

    script = Script(Path(os.environ["SCRIPTED_MODEL"]))
    finish = engine.finish

    def finish_by_script(self, step, began):
        finish_step = self.executor.finish_step
        with mock.patch.object(self.executor, "finish_step", lambda: favoured(step.chunks, finish_step())):
            return finish(self, step, began)

    def favoured(chunks, logits):
        end = 0
        for chunk in chunks:
            end += chunk.logit_rows
            for seen in range(len(chunk.drafts) + 1) if chunk.samples else []:
                script.favour(chunk.sequence, chunk.drafts[:seen], logits[end - 1 - len(chunk.drafts) + seen])
        return logits

    engine.finish = finish_by_script


class EngineLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        follow_script(module.Engine)


class EngineFinder:
    def find_spec(self, name, path, target=None):
        if name != ENGINE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = EngineLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, EngineFinder())
