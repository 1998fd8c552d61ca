"""The files of each pool's LoRA adapters, in Ray's store. A rebuilt group needs no folder that may be gone."""

from collections import defaultdict

from latentserve.cluster.serve.ray_private import KeyValueStore
from latentserve.workers.inspection import AdapterFiles

PREFIX = "adapters/"
PIECE_BYTES = 16 << 20  # Ray's store takes no value of 512 MB, and answers nobody else while it takes one.


class AdapterStore:
    """A key is `adapters/POOL/DIGEST/FILE/PIECE`."""

    def __init__(self, store: KeyValueStore) -> None:
        self.store = store

    def listed(self) -> set[tuple[str, str]]:
        """Returns the pool's key and the digest of every adapter."""
        return {(pool, digest) for _, pool, digest, *_ in (key.split("/") for key in self.store.keys(PREFIX))}

    def put(self, pool: str, files: AdapterFiles) -> None:
        for name, content in files.contents.items():
            for piece, start in enumerate(range(0, len(content), PIECE_BYTES)):
                self.store.put(f"{PREFIX}{pool}/{files.digest}/{name}/{piece:06}", content[start : start + PIECE_BYTES])

    def get(self, pool: str, digest: str) -> AdapterFiles | None:
        """Returns None unless the files are whole. A router may have died while it stored them."""
        pieces: dict[str, list[bytes]] = defaultdict(list)
        for key in sorted(self.store.keys(f"{PREFIX}{pool}/{digest}/")):
            pieces[key.split("/")[-2]].append(self.store.get(key) or b"")
        files = AdapterFiles({name: b"".join(own) for name, own in pieces.items()})
        return files if files.digest == digest else None

    def delete(self, pool: str, digest: str) -> None:
        for key in self.store.keys(f"{PREFIX}{pool}/{digest}/"):
            self.store.delete(key)
