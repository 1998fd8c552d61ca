"""From what the user typed to a folder on this machine."""

import contextlib
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, snapshot_download

from latentserve.kernels.cpu.build import cache_folder
from latentserve.workers.checkpoint import demo
from latentserve.workers.checkpoint.reader import read_json
from latentserve.workers.messages import StartupError
from latentserve.workers.model import architecture

SMALL_FILES = ["*.json", "*.jinja"]


def locate(model: str | None, weights: bool = True) -> Path:
    """`model` is a folder, a hub ID, or None for the demo. The ingress needs no `weights`."""
    if model is None:
        return demo_folder()
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise StartupError(f"{model} is a file; name the folder that holds config.json and the .safetensors files.")
    if model.startswith(("/", ".", "~")) or model.count("/") != 1:
        raise StartupError(f"There is no folder {model}, and a hub ID has the form owner/name.")
    folder = download(model, SMALL_FILES)
    architecture.parse(read_json(folder / "config.json"))  # Refuse an unsupported model before its weights arrive.
    return download(model, [*SMALL_FILES, "*.safetensors"]) if weights else folder


def demo_folder() -> Path:
    target = cache_folder() / demo.FOLDER
    with FileLock(f"{target}.lock"):
        if not target.exists():
            unfinished = target.with_name(f"{target.name}.unfinished")
            demo.convert(download(demo.ORIGINAL, [*SMALL_FILES, "*.safetensors"]), unfinished)
            unfinished.rename(target)
    return target


def download(repository: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*"))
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
