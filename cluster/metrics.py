"""What Prometheus gets. Ray puts `ray_` before each name, and `_total` after a counter's."""

from typing import Any

from ray.util.metrics import Counter, Gauge, Histogram

SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300]
GAUGES = {
    "running": "Sequences that are running.",
    "waiting": "Sequences that wait in a group, or with the group `none` for one.",
    "cache_tokens_in_use": "Tokens of cache that live requests hold.",
    "cache_tokens_capacity": "Tokens that the cache holds.",
    "ready": "1 while the group can generate.",
    "restarts": "Times that the group has been rebuilt.",
    "preemptions": "Preemptions since the group was last built.",
}


class RequestMetrics:
    """An ingress replica's."""

    def __init__(self) -> None:
        self.first_token = Histogram("latentserve_time_to_first_token_seconds", "From a request's arrival.", SECONDS)
        self.between_tokens = Histogram("latentserve_time_between_tokens_seconds", "Within a request.", SECONDS)
        self.tokens = Counter("latentserve_tokens", "Tokens of requests that have ended.", ("kind",))
        self.requests = Counter("latentserve_requests", "Requests that reached the engine.", ("outcome",))
        self.errors = Counter("latentserve_errors", "Refusals and failures.", ("status",))
        self.resumed = Counter("latentserve_resumed_requests", "Sequences that were submitted again.")


class GroupMetrics:
    """The router's. The counts are gauges because the ranks keep them, from one router to the next."""

    def __init__(self) -> None:
        self.gauges = {name: Gauge(f"latentserve_{name}", text, ("group",)) for name, text in GAUGES.items()}
        self.most = 0

    def publish(self, groups: list[dict[str, Any]], unplaced: int) -> None:
        self.gauges["waiting"].set(unplaced, {"group": "none"})
        self.most = max(self.most, len(groups))
        for number, group in enumerate(groups + [{}] * (self.most - len(groups))):  # Those that left show zeros.
            values = group | {
                "ready": group.get("state") == "ready",
                "cache_tokens_capacity": group.get("cache_tokens_total"),
            }
            for name, gauge in self.gauges.items():
                gauge.set(int(values.get(name) or 0), {"group": str(number)})
