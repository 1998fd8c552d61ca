"""Keeps transformers out of the ranks, and out of a start that has nothing new to ask it.

What transformers says of a config or a tokenizer is kept in the cache, under a digest of the question and of our
source. So a replaced file or a new release is another question, and no answer goes stale.
"""

import contextlib
import copy
import functools
import hashlib
import importlib.metadata
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from latentserve.kernels.folders import cache_folder
from latentserve.workers.models.registry import model_spec
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.imports import import_transformers_without_torch
from latentserve.workers.protocol.startup import StartupError

PACKAGES = ("cluster", "workers", "kernels")
LIBRARIES = ("transformers", "tokenizers", "jinja2", "llguidance")
T = TypeVar("T")


def remembered_spec(config: dict[str, Any]) -> ModelSpec:
    """Return the config's spec. The config gains transformers' rotary defaults, which the fingerprint covers."""
    model, completed = remembered(functools.partial(spec_and_config, config), lambda: ("spec", config))
    config.update(completed)
    return model


def spec_and_config(config: dict[str, Any]) -> tuple[ModelSpec, dict[str, Any]]:
    completed = copy.deepcopy(config)  # transformers writes into its nested dicts.
    return model_spec(completed), completed


def remembered(work: Callable[[], T], question: Callable[[], object]) -> T:
    """Return `with_transformers(work)`, or an earlier result. The `repr` of `question()` names all its inputs."""
    if {"torch", "transformers"} <= sys.modules.keys():  # There is nothing left to save.
        return work()
    asked = repr(question())
    name = hashlib.sha256(ascii((release(), asked)).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        if stored := read_answer(name):
            return pickle.loads(stored)
    answer = with_transformers(work)
    if repr(question()) == asked:  # Otherwise a file was replaced meanwhile.
        with contextlib.suppress(OSError):  # The cache may be full or read-only.
            write_answer(name, pickle.dumps(answer))
    return answer


def read_answer(name: str) -> bytes | None:
    """Return a stored pickle, unless it is damaged or another user wrote it. Loading a pickle can run code."""
    with (cache_folder() / "answers" / name).open("rb") as file:
        is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
        checksum, stored = file.read(hashlib.sha256().digest_size), file.read()
    return stored if is_own and hashlib.sha256(stored).digest() == checksum else None


def write_answer(name: str, stored: bytes) -> None:
    folder = cache_folder() / "answers"
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        unfinished = Path(scratch, name)
        unfinished.touch(0o600)
        unfinished.write_bytes(hashlib.sha256(stored).digest() + stored)
        unfinished.replace(folder / name)


def with_transformers(work: Callable[[], T]) -> T:
    """Do work that imports transformers. A rank leaves it to a child process, so it and its result must pickle."""
    if "transformers" in sys.modules or "torch" not in sys.modules:
        import_transformers_without_torch()
        return work()
    child = subprocess.run([sys.executable, "-P", "-m", __name__], input=pickle.dumps(work), stdout=subprocess.PIPE)
    if child.returncode:
        raise StartupError(f"The process that reads the model's files ended with status {child.returncode}.")
    if isinstance(answer := pickle.loads(child.stdout), StartupError):
        raise answer
    return answer


@functools.cache
def release() -> str:
    """Return a digest of the code that answers."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(importlib.metadata.version(library).encode())
    return digest.hexdigest()


def answer_parent() -> None:
    with os.fdopen(os.dup(1), "wb") as parent:
        os.dup2(2, 1)  # What a library prints must not mix with the answer.
        try:
            pickle.dump(with_transformers(pickle.load(sys.stdin.buffer)), parent)
        except StartupError as error:
            pickle.dump(error, parent)


if __name__ == "__main__":
    answer_parent()
