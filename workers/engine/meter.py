"""Counts the engine's time and tokens. The router and the fetches derive their rates from these."""

from dataclasses import dataclass

UNMEASURED_PREFILL_RATE = 100.0  # In tokens a second. It is low, so that a group which has computed nothing fetches.


@dataclass
class Meter:
    """The fields are those of `Load`."""

    busy_seconds: float = 0.0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    fetched_tokens: int = 0
    fetch_seconds: float = 0.0

    def add_turn(self, seconds: float, has_prefill: bool) -> None:
        self.busy_seconds += seconds
        if has_prefill:
            self.prefill_seconds += seconds

    def seconds_to_compute(self, tokens: int) -> float:
        rate = self.prefill_tokens / self.prefill_seconds if self.prefill_seconds else UNMEASURED_PREFILL_RATE
        return tokens / rate
