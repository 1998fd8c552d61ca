"""One quantization of a repository on the model hub. Its headers are fetched by ranged reads, apart from its weights.

They are kept as REPOSITORY/COMMIT/TAG/FILE.header, beside a file for each branch that names its last known commit.
"""

import contextlib
import functools
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint import hub
from latentserve.workers.checkpoint.gguf.contents import EXCERPT, write_excerpt
from latentserve.workers.checkpoint.gguf.files import choose, part_names
from latentserve.workers.checkpoint.gguf.header import parse_header
from latentserve.workers.checkpoint.hub_outages import BUSY, is_down, retried
from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.protocol.startup import StartupError

COMMIT = re.compile("[0-9a-f]{40}")


class Remote:
    def __init__(self, repository: str, tag: str, revision: str | None, token: str | None) -> None:
        self.repository = repository
        self.tag = tag
        self.revision = revision or "main"
        self.token = token
        self.api = HfApi(token=token)
        self.kept = cache_folder() / "gguf-headers" / escaped(repository)
        self.hub_folder = hub.cached_folder(repository)

    def headers(self) -> Path:
        """Return the first part's header. A pinned commit cannot change, so its cached headers need no hub."""
        if COMMIT.fullmatch(self.revision) and (kept := self._kept_headers(self.revision)):
            return kept
        if (cached := self._without_hub()) and is_down(self.repository, self.token):
            return cached
        try:
            names = self._choose(self._list())
            commit = self._describe(names[0], self.revision).commit_hash or ""
            if not COMMIT.fullmatch(commit):
                raise ValueError(f"it names the commit {shown(commit)}")
            found = self._kept_headers(commit) or self._fetch_headers(names, commit)
        except StartupError:
            raise
        except Exception as error:  # The hub client passes on the errors of its HTTP library, too.
            if cached:
                return cached
            raise hub.refusal(self.repository, error) from error
        (self.kept / f"{escaped(self.revision)}.commit").write_text(commit)
        return found

    def weights(self) -> Path:
        """Download the model, and return its first part. File locks make the ranks of one node share a download."""
        first = self.headers()
        commit = commit_of(first)
        if first.suffix != EXCERPT:
            return first
        names = part_names(unquote(first.stem))
        snapshot = self.hub_folder / "snapshots" / commit
        missing = [name for name in names if not (snapshot / name).exists()]
        download = functools.partial(self.api.hf_hub_download, self.repository, revision=commit)
        try:
            if missing:
                described = (self._describe(name, commit) for name in missing)
                hub.check_disk(self.repository, [hub.Blob(each.etag, each.size or 0) for each in described])
            hub.fetch_all(self.repository, lambda name: retried(lambda: download(name)), missing)
        except StartupError:
            raise
        except Exception as error:
            raise hub.refusal(self.repository, error) from error
        return snapshot / names[0]

    def _list(self) -> list[str]:
        try:
            return hub.all_names(self.api, self.repository, self.revision)
        except HfHubHTTPError:
            if not COMMIT.fullmatch(self.revision):
                raise
            # Some mirrors can list only a branch. The files are still asked for by their commit.
            return hub.all_names(self.api, self.repository, None)

    def _choose(self, listed: list[str]) -> list[str]:
        names = part_names(choose(self.repository, listed, self.tag))
        if missing := [name for name in names if name not in listed]:
            raise StartupError(f"{self.repository} lacks the part {shown(missing[0])}; choose another quantization.")
        return names

    def _describe(self, name: str, revision: str) -> huggingface_hub.HfFileMetadata:
        return hub.describe(self.api, self.repository, name, revision)

    def _header_folder(self, commit: str) -> Path:
        return self.kept / commit / f"tag-{escaped(self.tag.upper())}"

    def _kept_headers(self, commit: str) -> Path | None:
        return min(self._header_folder(commit).glob(f"*{EXCERPT}"), default=None)

    def _without_hub(self) -> Path | None:
        """Find the revision's last known commit in a cache: our headers, or files that the hub's tools fetched."""
        notes = [self.kept / f"{escaped(self.revision)}.commit", self.hub_folder / "refs" / self.revision]
        commits = [self.revision, *(note.read_text() for note in notes if note.is_file())]
        for commit in filter(COMMIT.fullmatch, commits):
            if kept := self._kept_headers(commit):
                return kept
            snapshot = self.hub_folder / "snapshots" / commit
            with contextlib.suppress(StartupError):
                return snapshot / self._choose([str(path.relative_to(snapshot)) for path in snapshot.rglob("*")])[0]
        return None

    def _fetch_headers(self, names: list[str], commit: str) -> Path:
        target = self._header_folder(commit)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            written = Path(scratch, "headers")
            written.mkdir()
            with ThreadPoolExecutor(hub.PARALLEL_FILES) as threads:
                list(threads.map(lambda name: self._fetch_header(name, commit, written), names))
            with contextlib.suppress(OSError):  # Another process was first.
                written.rename(target)
        return target / f"{escaped(names[0])}{EXCERPT}"

    def _fetch_header(self, name: str, commit: str, folder: Path) -> None:
        """Fetch only the byte ranges that the header parser asks for."""
        url = huggingface_hub.hf_hub_url(self.repository, name, revision=commit)
        size = self._describe(name, commit).size or 0
        runs = {0: b""}

        def read(start: int, count: int) -> bytes:
            if start + count <= len(runs[0]):
                return runs[0][start : start + count]
            data = retried(lambda: read_range(url, start, count, self.token))
            if start <= len(runs[0]):
                runs[0] = runs[0][:start] + data
            else:
                runs[start] = data
            return data

        parse_header(f"{shown(name)} of {self.repository}", size, read)
        write_excerpt(folder / f"{escaped(name)}{EXCERPT}", size, runs)


def read_range(url: str, start: int, count: int, token: str | None) -> bytes:
    """Fetch a byte range. A mirror that ignores the range sends the whole file, which is read only as far as needed."""
    headers = build_hf_headers(token=token) | {"Range": f"bytes={start}-{start + count - 1}"}
    headers["Accept-Encoding"] = "identity"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=timeout, retry_on_exceptions=(), retry_on_status_codes=BUSY
    ) as response:
        hf_raise_for_status(response)
        unwanted = 0 if response.status_code == 206 else start
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))
            if len(data) >= count:
                break
    return bytes(data[:count])


def commit_of(path: Path) -> str:
    """Return the commit of a path that `Remote` returned."""
    return next(folder.name for folder in path.parents if COMMIT.fullmatch(folder.name))


def escaped(name: str) -> str:
    """Escape a name so that it can be a file name."""
    return quote(name, safe="")
