"""Prometheus metrics about groups."""

from typing import Any

from prometheus_client import CollectorRegistry

from latentserve.cluster.observability.instruments import Counter, Gauge

GAUGES = {
    "running": "Sequences that are running.",
    "waiting": "Sequences that wait in a group. The group `none` counts those that wait for a group.",
    "cache_tokens_in_use": "Tokens of cache that live requests hold.",
    "cache_tokens_capacity": "Tokens that the cache holds.",
    "ready": "1 while the group can generate.",
    "prefill_group": "1 if the group is a prefill group.",
    "hand_overs": "Sequences that this prefill group has handed to decode groups, under this router.",
    "failed_hand_overs": "Those of them whose pages had not all arrived.",
    "restarts": "Times that the group has been rebuilt.",
    "preemptions": "Preemptions since the group was last built.",
    "drafted_tokens": "Drafts verified since the group was last built.",
    "accepted_tokens": "Drafts accepted since the group was last built.",
    "device_hit_tokens": "Tokens reused from the group's own cache since it was last built.",
    "host_hit_tokens": "Tokens reused from its node's host memory since the group was last built.",
    "disk_hit_tokens": "Tokens reused from its node's disk since the group was last built.",
    "remote_hit_tokens": "Tokens reused from other nodes since the group was last built.",
}


class GroupMetrics:
    """The router's metrics. The counts are gauges because the ranks keep them from one router to the next."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.gauges = {name: Gauge(self.registry, name, text, "group") for name, text in GAUGES.items()}
        self.resumed = Counter(self.registry, "resumed_requests", "Sequences that were submitted again.")
        self.shown: set[tuple[str, str]] = set()  # The model and group of each published series.

    def publish(self, groups: list[dict[str, Any]], unplaced: list[tuple[str, int]], resumed: dict[str, int]) -> None:
        """`unplaced` has each pool's model, and the sequences in its queue. `resumed` has the new ones, by model."""
        for model, count in resumed.items():
            self.resumed.of(model).inc(count)
        for model in {model for model, _ in [*unplaced, *self.shown]}:
            waiting = sum(count for name, count in unplaced if name == model)
            self.gauges["waiting"].set(waiting, {"model": model, "group": "none"})
        present = {(group["model"], str(group["number"])): group for group in groups}
        self.shown |= present.keys()
        for model, number in self.shown:
            group = present.get((model, number), {})  # Removed groups show zeros.
            values = group | {
                "ready": group.get("state") == "ready",
                "prefill_group": group.get("role") == "prefill",
                "cache_tokens_capacity": group.get("cache_tokens_total"),
            }
            for name, gauge in self.gauges.items():
                gauge.set(int(values.get(name) or 0), {"model": model, "group": number})
