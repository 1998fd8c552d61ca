"""What an app keeps in Ray's store: where the router that leads is listening, and what it serves."""

import asyncio
from typing import TypeVar

import msgspec

from latentserve.cluster.serve.fleet_record import Change, FleetRecord
from latentserve.cluster.serve.ray_private import KeyValueStore
from latentserve.cluster.serve.stored_settings import SettingsCodec
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.messages import VERSION, Address, Leader
from latentserve.workers.protocol.text_files import TextFiles

TERMS = "router/"
FLEET = f"fleet/{VERSION}"
CHANGE = f"change/{VERSION}"
TEXT_FILES = f"text/{VERSION}/"
T = TypeVar("T")


class Directory:
    """An app's records in Ray's store. Only one router can create a term's key, and the latest term's router leads."""

    def __init__(self, store: KeyValueStore, deployed: Settings) -> None:
        self.store = store
        self.codec = SettingsCodec(deployed)

    async def leader(self) -> Leader | None:
        return await asyncio.to_thread(self._leader)

    async def take_over(self, last: Leader | None, address: Address) -> Leader | None:
        """Claims the next term. Returns None if another router was quicker."""
        return await asyncio.to_thread(self._take_over, Leader(last.term + 1 if last else 0, address))

    def clear(self) -> None:
        for key in self.store.keys(""):
            self.store.delete(key)

    def fleet(self) -> FleetRecord | None:
        return self._load(FLEET, FleetRecord)

    def set_fleet(self, record: FleetRecord) -> None:
        self._save(FLEET, record)

    def change(self) -> Change | None:
        return self._load(CHANGE, Change)

    def set_change(self, change: Change) -> None:
        self._save(CHANGE, change)

    def text_files(self, digest: str) -> TextFiles | None:
        stored = self.store.get(TEXT_FILES + digest)
        return msgspec.msgpack.decode(stored, type=TextFiles) if stored else None

    def set_text_files(self, text_files: TextFiles) -> None:
        self.store.put(TEXT_FILES + text_files.digest, msgspec.msgpack.encode(text_files))

    def keep_only_text_files(self, digests: set[str]) -> None:
        for key in self.store.keys(TEXT_FILES):
            if key.removeprefix(TEXT_FILES) not in digests:
                self.store.delete(key)

    def _save(self, key: str, record: FleetRecord | Change) -> None:
        """Records are JSON, because a seed may be too large for MessagePack."""
        self.store.put(key, msgspec.json.encode(record, enc_hook=self.codec.encode))

    def _load(self, key: str, kind: type[T]) -> T | None:
        stored = self.store.get(key)
        return msgspec.json.decode(stored, type=kind, dec_hook=self.codec.decode) if stored else None

    def _leader(self) -> Leader | None:
        while terms := self._terms():
            if record := self.store.get(f"{TERMS}{terms[-1]}"):  # A successor may have deleted it since.
                return msgspec.msgpack.decode(record, type=Leader)
        return None

    def _take_over(self, candidate: Leader) -> Leader | None:
        if not self.store.add(f"{TERMS}{candidate.term}", msgspec.msgpack.encode(candidate)):
            return None
        *earlier, latest = self._terms()
        for term in earlier:
            self.store.delete(f"{TERMS}{term}")
        return candidate if latest == candidate.term else None

    def _terms(self) -> list[int]:
        return sorted(int(key.removeprefix(TERMS)) for key in self.store.keys(TERMS))
