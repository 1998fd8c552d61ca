"""Reads the facts about a checkpoint that need no weights."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from latentserve.workers.checkpoint.end_tokens import configured_ends, tokenizer_ends
from latentserve.workers.checkpoint.files import read_json, refuse_adapter
from latentserve.workers.checkpoint.fitting import fitted_files, fitted_folder, load_tokenizer
from latentserve.workers.checkpoint.gguf.manifest import read_manifest
from latentserve.workers.checkpoint.gguf.vocabulary import Vocabulary, sampling_defaults
from latentserve.workers.checkpoint.locate import commit_of
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.checkpoint.remembered import remembered
from latentserve.workers.checkpoint.tower_files import find_vision
from latentserve.workers.checkpoint.vocabulary import tokenizer_folder
from latentserve.workers.models.multimodal import text_config
from latentserve.workers.protocol.startup import ModelFacts, Options, StartupError
from latentserve.workers.protocol.text_files import digest_of, read_text_files

log = logging.getLogger(__name__)

# transformers 4 wrote these values into many a config.json, where they state no choice.
LEGACY_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "typical_p": 1.0, "repetition_penalty": 1.0}


def describe(path: Path, options: Options) -> ModelFacts:
    facts = describe_folder(path, options) if path.is_dir() else describe_gguf(path, options)
    if isinstance(vision := find_vision(path, options), str):
        return dataclasses.replace(facts, no_vision=vision)
    return dataclasses.replace(facts, vision=vision)


def describe_gguf(path: Path, options: Options) -> ModelFacts:
    manifest = read_manifest(path, options)
    header, model = manifest.header, manifest.model
    vocabulary = Vocabulary(header.metadata, model.vocabulary.size)
    folder = vocabulary.folder()
    ends = vocabulary.end_tokens() | remembered_tokenizer(folder, None)[0]
    return ModelFacts(
        folder=str(folder),
        commit=commit_of(path, options),
        vocabulary=model.vocabulary.size,
        context=model.context_under(options.max_context),
        end_tokens=tuple(sorted(ends)),
        generation=sampling_defaults(header.metadata),
    )


def describe_folder(folder: Path, options: Options) -> ModelFacts:
    refuse_adapter(folder)
    config = read_json(folder / "config.json")
    model = declared_model(config)
    generation = generation_config(folder, config)
    ends = configured_ends(config, text_config(config), generation)
    tokens_folder = tokenizer_folder(folder, options.trust_remote_code)
    own_ends, fitted = remembered_tokenizer(tokens_folder, model.vocabulary.size)
    ends |= own_ends
    return ModelFacts(
        folder=str(fitted_folder(fitted) if fitted else tokens_folder),
        commit=commit_of(folder, options),
        vocabulary=model.vocabulary.size,
        context=model.context_under(options.max_context),
        end_tokens=tuple(sorted(token for token in ends if 0 <= token < model.vocabulary.size)),
        generation=generation | ({"temperature": 0.0} if generation.get("do_sample") is False else {}),
    )


def remembered_tokenizer(folder: Path, rows: int | None) -> tuple[set[int], dict[str, str]]:
    work = functools.partial(read_tokenizer, folder, rows)
    return remembered(work, lambda: ("tokenizer", rows, digest_of(read_text_files(folder))))


def read_tokenizer(folder: Path, rows: int | None) -> tuple[set[int], dict[str, str]]:
    """Return the tokenizer's end tokens, and its files if they must change to fit an embedding of `rows` rows."""
    if (tokenizer := load_tokenizer(folder)) is None:
        return set(), {}
    return tokenizer_ends(tokenizer, folder), fitted_files(tokenizer, folder, rows) if rows else {}


def generation_config(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, config.json gives the sampling defaults where generation_config.json cannot be read."""
    if (path := folder / "generation_config.json").exists():
        try:
            return read_json(path)
        except StartupError as error:
            log.warning("%s Taking the sampling defaults from config.json.", error)
    stated = text_config(config) | config
    return {name: stated[name] for name, unset in LEGACY_DEFAULTS.items() if stated.get(name, unset) != unset}
