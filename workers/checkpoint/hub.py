"""A repository's files from the model hub, through the hub's own cache."""

import contextlib
import fnmatch
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, paginate, validate_repo_id

from latentserve.workers.checkpoint.files import AdapterAsModel, is_only_adapter
from latentserve.workers.checkpoint.gguf.files import tag_advice, tags_of
from latentserve.workers.checkpoint.hub_outages import retried, tree_url
from latentserve.workers.protocol.startup import StartupError

PARALLEL_FILES = 8


class Blob(NamedTuple):
    """A file's content, which the cache keeps once for all the commits that have it."""

    digest: str | None
    size: int


def download(
    repository: str, patterns: list[str], revision: str | None = None, token: str | None = None, skipped: str = ""
) -> Path:
    """Download one commit, and return its folder. The hub's file locks make the ranks of a node share a download.

    It holds the files that match one of the `patterns`, but not the pattern `skipped`.
    This is not `snapshot_download`, which lists files by their commit. Some mirrors can list only a branch.
    """
    hub = HfApi(token=token)
    try:
        listed = list_files(hub, repository, revision)
    except Exception as error:  # The hub client passes on the errors of its HTTP library, too.
        if cached := cached_snapshot(repository, patterns, revision, skipped):
            return cached
        raise refusal(repository, error) from error
    if not any(name.endswith(".safetensors") for name in listed):
        offer_gguf(hub, repository, revision)
    if is_only_adapter(listed):
        raise AdapterAsModel(f"{repository} holds a LoRA or other peft adapter; name its base model here.")
    if "config.json" not in listed:
        raise StartupError(f"{repository} has no config.json; name a repository of .safetensors weights.")

    def fetch(name: str, revision: str | None) -> Path:
        try:
            return Path(retried(lambda: hub.hf_hub_download(repository, name, revision=revision)))
        except Exception as error:
            raise refusal(repository, error) from error

    folder = fetch("config.json", revision).parent
    wanted = [name for name in listed if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    missing = [name for name in wanted if not fnmatch.fnmatchcase(name, skipped) and not (folder / name).exists()]
    check_disk(repository, [listed[name] for name in missing])
    fetch_all(repository, lambda name: fetch(name, folder.name), missing)
    return folder


def cached_snapshot(repository: str, patterns: list[str], revision: str | None, skipped: str = "") -> Path | None:
    """The folder of the commit that the revision last named. It may lack files."""
    ignored = ["*/*", skipped] if skipped else ["*/*"]
    with contextlib.suppress(LocalEntryNotFoundError, ValueError):
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=patterns, ignore_patterns=ignored
            )
        )
    return None


def fetch_all(repository: str, fetch: Callable[[str], object], names: list[str]) -> None:
    threads = ThreadPoolExecutor(PARALLEL_FILES)
    try:
        list(threads.map(fetch, names))
    except KeyboardInterrupt:  # A thread cannot be stopped, and the process is about to exit under it.
        import psutil

        threads.shutdown(wait=False, cancel_futures=True)
        held = {file.path for file in psutil.Process().open_files()}
        for path in partial_files(repository):
            if os.path.realpath(path) in held:
                path.unlink(missing_ok=True)
        raise
    except Exception:
        threads.shutdown(cancel_futures=True)
        raise
    threads.shutdown()


def list_files(hub: HfApi, repository: str, revision: str | None) -> dict[str, Blob]:
    """Return the files at the repository's top level."""
    if revision and revision == head_of_main(hub, repository):
        revision = None
    files = list_tree(hub, repository, revision, recursive=False)
    return {file.path: Blob(file.lfs.sha256 if file.lfs else file.blob_id, file.size) for file in files}


def all_names(hub: HfApi, repository: str, revision: str | None) -> list[str]:
    return [file.path for file in list_tree(hub, repository, revision, recursive=True)]


def list_tree(hub: HfApi, repository: str, revision: str | None, recursive: bool) -> list[RepoFile]:
    """List the repository's files. This avoids `list_repo_tree`, which has no timeout."""
    validate_repo_id(repository)
    url = tree_url(repository, revision or "main")
    entries = paginate(url, {"recursive": recursive}, build_hf_headers(token=hub.token), constants.HF_HUB_ETAG_TIMEOUT)
    return [RepoFile(**entry) for entry in entries if entry["type"] == "file"]


def describe(hub: HfApi, repository: str, name: str, revision: str | None) -> huggingface_hub.HfFileMetadata:
    url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
    return huggingface_hub.get_hf_file_metadata(url, token=hub.token, retry_on_errors=True)


def offer_gguf(hub: HfApi, repository: str, revision: str | None) -> None:
    """If a repository of GGUF files was named without a tag, raise an error that lists its tags."""
    with contextlib.suppress(HfHubHTTPError):
        if tags := tags_of(all_names(hub, repository, revision)):
            raise StartupError(f"{repository} holds GGUF files; {tag_advice(repository, tags)}")


def head_of_main(hub: HfApi, repository: str) -> str | None:
    with contextlib.suppress(HfHubHTTPError):  # The model may be on another branch alone.
        return describe(hub, repository, "config.json", None).commit_hash
    return None


def check_disk(repository: str, blobs: list[Blob]) -> None:
    """Check that the disk has room for the files, allowing for the parts that another rank has already fetched."""
    remove_abandoned(repository)
    held = {path.name for path in (cached_folder(repository) / "blobs").glob("*") if path.exists()}
    missing = [blob for blob in blobs if blob.digest not in held]
    needed = sum(blob.size for blob in missing)
    begun = sum(downloaded_bytes(repository, f"{digest}.*incomplete") for digest in {blob.digest for blob in missing})
    Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(constants.HF_HUB_CACHE).free
    if needed - begun > free:
        raise StartupError(
            f"{repository} needs {needed / 1e9:,.1f} GB more, but {constants.HF_HUB_CACHE} has {free / 1e9:,.1f} GB "
            "free; make room, or set HF_HOME to a folder on a larger disk."
        )


def remove_abandoned(repository: str) -> None:
    """Delete killed processes' partial files, which huggingface_hub never resumes. A live process holds the lock."""
    locks = Path(constants.HF_HUB_CACHE, ".locks", cached_folder(repository).name)
    for path in partial_files(repository):
        with contextlib.suppress(OSError), FileLock(locks / f"{path.name.partition('.')[0]}.lock", timeout=0):
            path.unlink()


def partial_files(repository: str) -> list[Path]:
    return list((cached_folder(repository) / "blobs").glob("*.incomplete"))


def cached_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def downloaded_bytes(repository: str, pattern: str = "*") -> int:
    """Return the bytes that this machine has of a repository, whichever of its processes is fetching it."""
    blobs = cached_folder(repository) / "blobs"
    total = 0
    for path in blobs.glob(pattern):
        with contextlib.suppress(FileNotFoundError):  # A file is renamed when it is complete.
            total += min(path.stat().st_size, path.stat().st_blocks * 512)
    return total


def refusal(repository: str, error: Exception) -> StartupError:
    if isinstance(error, GatedRepoError):
        return StartupError(f"{repository} is gated; accept its terms on the hub, and set HF_TOKEN.")
    reason = " ".join(str(error).split())[:300]
    return StartupError(f"{repository} is not a folder here, and the hub did not supply it: {reason}")
