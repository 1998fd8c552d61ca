"""What happens when the model hub fails: a cached model does without it, and everything else is retried."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, get_session, httpx

from latentserve.kernels.folders import cache_folder

PROBE_SECONDS = 3.0
REMEMBERED_SECONDS = 120  # Every process of a start looks for the model, and only the first should wait for the hub.
RETRY_DELAYS = (1, 2, 4, 8, 8)  # These delays are huggingface_hub's.
BUSY = (408, 429)

log = logging.getLogger(__name__)
T = TypeVar("T")


def is_down(repository: str, token: str | None) -> bool:
    """Whether to use a cached copy without asking the hub for anything more."""
    if constants.HF_HUB_OFFLINE:
        return True
    note = cache_folder() / f"hub-outage-{hashlib.sha256(constants.ENDPOINT.encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        if 0 <= time.time() - note.stat().st_mtime < REMEMBERED_SECONDS:
            return True
    if answers_promptly(repository, token):
        return False
    log.warning("The hub at %s does not answer, so the cached copy of %s is used.", constants.ENDPOINT, repository)
    with contextlib.suppress(OSError):
        note.touch()
    return True


def answers_promptly(repository: str, token: str | None) -> bool:
    """Probe the hub from a thread, since a timeout leaves out DNS and starts again for each address of the hub."""
    answered = threading.Event()

    def ask() -> None:
        headers = build_hf_headers(token=token)
        # The hub has one rate limit for its API, and another for files.
        for method, url in (("GET", tree_url(repository, "main")), ("HEAD", hf_hub_url(repository, "config.json"))):
            try:
                status = get_session().request(method, url, headers=headers, timeout=PROBE_SECONDS).status_code
            except (httpx.HTTPError, ValueError):
                return
            if status in BUSY or status >= 500:
                return
        answered.set()

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PROBE_SECONDS)
    return answered.is_set()


def tree_url(repository: str, revision: str) -> str:
    return f"{constants.ENDPOINT}/api/models/{repository}/tree/{quote(revision, safe='')}"


def retried(fetch: Callable[[], T]) -> T:
    """Retry a file download. huggingface_hub retries a 429 there, but gives up at the first 5xx."""
    for delay in RETRY_DELAYS:
        try:
            return fetch()
        except (HfHubHTTPError, httpx.TransportError) as error:
            if isinstance(error, HfHubHTTPError):
                if error.response.status_code < 500:
                    raise
                asked = error.response.headers.get("Retry-After", "")
                delay = int(asked) if asked.isdecimal() else delay
            log.warning("A download failed, and is retried in %d s: %s", delay, " ".join(str(error).split()))
        time.sleep(delay)
    return fetch()
