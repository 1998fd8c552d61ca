"""How ranks agree through their store as they start, when they may be minutes apart."""

from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import Store


@dataclass(frozen=True, slots=True)
class Rendezvous:
    """Exchanges values between ranks through their store. Each topic can be used only once."""

    store: Store
    rank: int
    size: int
    first: int = 0  # The number that rank 0 of this rendezvous has in the whole group.

    def all_gather(self, topic: str, value: object, timeout: float | None = None) -> list[str]:
        """Every rank's value, once all have given one. After `timeout` seconds, raise `DistStoreError`."""
        self.store.set(f"{topic}/{self.rank}", str(value))
        if timeout:
            self.store.wait([f"{topic}/{peer}" for peer in range(self.size)], timedelta(seconds=timeout))
        return [self.store.get(f"{topic}/{peer}").decode() for peer in range(self.size)]

    def barrier(self, topic: str) -> None:
        self.all_gather(topic, "yes")

    def count_same(self, topic: str, value: str) -> int:
        """How many ranks have this value, this one included."""
        return self.all_gather(topic, value).count(value)
