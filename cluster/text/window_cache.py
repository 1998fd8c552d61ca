"""The tokens of the latest windows of long prompts, so that a chat's next turn tokenizes only its end."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

CACHED_TOKENS = 1 << 21
CACHED_WINDOWS = 4096
WindowStart = tuple[int, Sequence[int]]  # A count of the window's first characters, and their tokens.


class WindowCache:
    """Holds a digest of each window, and none of its text. Any thread may use it."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, WindowStart] = OrderedDict()  # The most recently used comes last.
        self.tokens = 0
        self.lock = threading.Lock()

    def get(self, owner: Hashable, window: str, encode: Callable[[str], WindowStart]) -> WindowStart:
        key = owner, hashlib.sha256(window.encode(errors="surrogatepass")).digest()
        with self.lock:
            if key in self.entries:
                self.entries.move_to_end(key)
                return self.entries[key]
        _, tokens = start = encode(window)
        with self.lock:
            if key not in self.entries:
                self.entries[key] = start
                self.tokens += len(tokens)
            while self.tokens > CACHED_TOKENS or len(self.entries) > CACHED_WINDOWS:
                _, (_, evicted) = self.entries.popitem(last=False)
                self.tokens -= len(evicted)
        return start
