"""From what the user typed to a folder on this machine."""

import contextlib
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError

from latentserve.kernels.cpu.build import cache_folder
from latentserve.workers.checkpoint import demo
from latentserve.workers.checkpoint.reader import INDEX, weight_files
from latentserve.workers.messages import Options, StartupError

SMALL_FILES = ["*.json", "*.jinja"]
TOKENIZER_CODE = ["*.py", "tiktoken.model"]


def locate(options: Options, weights: bool = True) -> Path:
    """The model is a folder, a hub ID, or None for the demo. The ingress needs no `weights`."""
    if (model := options.model) is None:
        return demo_folder()
    path = Path(model).expanduser()
    if model.lower().endswith("gguf") or (
        path.is_dir() and not (path / "config.json").exists() and any(path.glob("*.gguf"))
    ):
        raise StartupError("GGUF is not supported; name the original checkpoint, with its .safetensors files.")
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartupError(f"{model} is a file; name the folder that holds config.json and the .safetensors files.")
    if model.startswith(("/", ".", "~")) or model.count("/") != 1:
        raise StartupError(f"There is no folder {model}, and a hub ID has the form owner/name.")
    folder = download(
        model, SMALL_FILES + TOKENIZER_CODE * options.trust_remote_code, options.revision, options.hf_token
    )
    if weights:  # Some repositories hold the same weights twice, in two layouts.
        names = [path.name for path in weight_files(folder)] if (folder / INDEX).exists() else ["*.safetensors"]
        download(model, names, folder.name, options.hf_token)
    return folder


def demo_folder() -> Path:
    target = cache_folder() / demo.FOLDER
    with FileLock(f"{target}.lock"):
        if not target.exists():
            unfinished = target.with_name(f"{target.name}.unfinished")
            demo.convert(download(demo.ORIGINAL, [*SMALL_FILES, "*.safetensors"]), unfinished)
            unfinished.rename(target)
    return target


def download(repository: str, patterns: list[str], revision: str | None = None, token: str | None = None) -> Path:
    """The hub's file locks make the ranks of one node share a download."""
    try:
        return Path(
            snapshot_download(
                repository, allow_patterns=patterns, ignore_patterns="*/*", revision=revision, token=token
            )
        )
    except GatedRepoError as error:
        raise StartupError(f"{repository} is gated; accept its terms on the hub, and set HF_TOKEN.") from error
    except Exception as error:  # The hub client passes on the errors of its HTTP library, too.
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"{repository} is not a folder here, and the hub did not supply it: {reason}") from error


def downloaded_bytes(model: str | None) -> int:
    """What this machine has of a hub model, whichever of its processes is fetching it."""
    total, folder = 0, f"models--{(model or demo.ORIGINAL).replace('/', '--')}"
    for path in Path(constants.HF_HUB_CACHE, folder, "blobs").glob("*"):
        with contextlib.suppress(FileNotFoundError):  # A file is renamed when it is complete.
            total += min(path.stat().st_size, path.stat().st_blocks * 512)
    return total
