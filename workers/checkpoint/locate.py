"""Resolves the model name that the user typed to files on this machine."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint import hub, hub_gguf
from latentserve.workers.checkpoint.files import CONSOLIDATED, INDEX, SINGLE, indexed_files, weight_files
from latentserve.workers.checkpoint.gguf.files import is_gguf, model_in, refuse_pieces
from latentserve.workers.checkpoint.gguf.overrides import refuse_overrides
from latentserve.workers.checkpoint.hub_outages import is_down
from latentserve.workers.checkpoint.tower_files import is_local, listed_tower_files
from latentserve.workers.protocol.startup import Options, StartupError

DEMO_ORIGINAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_FOLDER = "demo-1"  # A change to the construction in models/demo.py needs a new name.
SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "tiktoken.model"]
TOKENIZER_CODE = ["*.py"]
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json"]


def locate(options: Options, weights: bool = True) -> Path:
    """Return a folder of safetensors, or one part of a GGUF model. The ingress passes `weights=False`.

    The model is a folder, a GGUF file, a hub ID with a tag if it is of GGUF files, or None for the demo.
    """
    path = find_model(options, weights)
    if path.is_dir():
        refuse_overrides(options)
    return path


def find_model(options: Options, weights: bool) -> Path:
    if (model := options.model) is None:
        return demo_folder()
    path = Path(model).expanduser()
    if path.is_dir():
        return model_in(path.resolve()) or path.resolve()
    if path.exists():
        refuse_pieces(path.parent.resolve(), [path.name])
    if is_gguf(path):
        return path.parent.resolve() / path.name  # It may be a link, and its name leads to the other parts.
    if path.exists():
        raise StartupError(
            f"{model} is a file, but not GGUF; name the folder of config.json and the .safetensors files."
        )
    repository, colon, tag = model.partition(":")
    if not colon and model.lower().endswith(".gguf"):
        raise StartupError(f"There is no file {model}, and a GGUF on the hub has the form owner/name:Q4_K_M.")
    if model.startswith(("/", ".", "~")) or repository.count("/") != 1:
        raise StartupError(f"There is no folder {model}, and a hub ID has the form owner/name.")
    if colon:
        found = hub_gguf.Remote(repository, tag, options.revision, options.hf_token)
        return found.weights() if weights else found.headers()
    refuse_overrides(options)  # Refuse before anything is downloaded.
    return download_folder(model, options, weights)


def download_folder(model: str, options: Options, weights: bool) -> Path:
    small = SMALL_FILES + TOKENIZER_CODE * options.trust_remote_code
    cached = hub.cached_snapshot(model, small, options.revision, CONSOLIDATED)
    if cached and is_usable(cached, options, weights) and is_down(model, options.hf_token):
        return cached
    folder = hub.download(model, small, options.revision, options.hf_token, CONSOLIDATED)
    if not weights:
        return folder
    listed = ["*.safetensors"]
    if (folder / INDEX).exists():  # transformers prefers the single file, since the index may be from an earlier save.
        listed = [SINGLE, *(path.name for path in indexed_files(folder / INDEX))]
        listed += [path.name for path in listed_tower_files(folder, options)]
    hub.download(model, listed, folder.name, options.hf_token, CONSOLIDATED)
    if not any(folder.glob("*.safetensors")):
        hub.download(model, ["pytorch_model*.bin"], folder.name, options.hf_token)
    return folder


def is_usable(snapshot: Path, options: Options, weights: bool) -> bool:
    """Whether a download got far enough to do without the hub."""
    try:
        has_weights = all(path.exists() for path in [*weight_files(snapshot), *listed_tower_files(snapshot, options)])
    except StartupError:
        has_weights = False
    has_vocabulary = any((snapshot / name).exists() for name in VOCABULARIES)
    return (snapshot / "config.json").exists() and (has_weights or (has_vocabulary and not weights))


def commit_of(path: Path, options: Options) -> str | None:
    """Return the commit of a path that `locate` returned, if the model came from the hub."""
    if is_local(options):
        return None
    return path.name if path.is_dir() else hub_gguf.commit_of(path)


def demo_folder() -> Path:
    target = cache_folder() / DEMO_FOLDER
    with FileLock(f"{target}.lock"):
        if not target.exists():
            unfinished = target.with_name(f"{target.name}.unfinished")
            convert_demo(hub.download(DEMO_ORIGINAL, [*SMALL_FILES, "*.safetensors"]), unfinished)
            unfinished.rename(target)
    return target


def convert_demo(source: Path, target: Path) -> None:
    """Build the demo model in a subprocess, because that needs torch and the caller may be the CLI or the ingress."""
    command = [sys.executable, "-P", "-m", "latentserve.workers.models.demo", str(source), str(target)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise StartupError(f"The demo model could not be written to {target.parent}: {reason}")


def downloaded_bytes(model: str | None) -> int:
    return hub.downloaded_bytes(repository_of(model))


def repository_of(model: str | None) -> str:
    return (model or DEMO_ORIGINAL).partition(":")[0]
