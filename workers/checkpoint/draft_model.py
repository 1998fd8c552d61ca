"""Which drafter --speculate means for a model, and what it needs. This needs no torch."""

import dataclasses
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.protocol.startup import ModelFacts, Options, StartupError

PADDING = 128  # The rows by which the embeddings of one family's models may differ.
NO_MTP_LAYER = "--speculate mtp needs an MTP layer, and this checkpoint has none; use ngram, or a model."


def drafter_options(options: Options) -> Options:
    """Return the draft model's options: the served model's, without those that concern only that checkpoint."""
    own: dict[str, Any] = {"revision": None, "max_context": None, "quantization": None, "cpu_experts": None}
    own |= {"shard_cache": False, "pipeline_parallel": 1, "override_kv": (), "language_model_only": True}
    return dataclasses.replace(options, model=options.draft_model, **own)


def find_draft_model(options: Options, served: ModelFacts) -> Path:
    """Fetch the draft model without its weights, and check that it has the served model's vocabulary."""
    own = drafter_options(options)
    try:
        path = locate(own, weights=False)
        facts = describe(path, own)
    except StartupError as error:
        raise StartupError(f"--speculate is not off, auto, ngram or mtp, so it names a model. {error}") from error
    if problem := difference(served, facts):
        raise StartupError(
            f"--speculate {own.model} has another vocabulary: {problem}. Use a model of the same family, or ngram."
        )
    return path


def difference(served: ModelFacts, draft: ModelFacts) -> str | None:
    """Say how two vocabularies differ, if they do. Special tokens are ignored, since they vary within a family."""
    if abs(served.vocabulary - draft.vocabulary) > PADDING:
        return f"{draft.vocabulary:,} tokens, where the served model has {served.vocabulary:,}"
    ours, theirs = ordinary_tokens(served), ordinary_tokens(draft)
    for number in sorted(ours.keys() & theirs.keys()):
        if ours[number] != theirs[number]:
            return f"its token {number} is {theirs[number]!r}, and the served model's is {ours[number]!r}"
    return None


def ordinary_tokens(model: ModelFacts) -> dict[int, str]:
    path = Path(model.folder, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises plain Exception.
        raise StartupError(f"--speculate compares two vocabularies, but {path} cannot be read ({error}).") from error
    special = tokenizer.get_added_tokens_decoder()
    return {number: text for text, number in tokenizer.get_vocab().items() if number not in special}
