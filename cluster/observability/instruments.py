"""Counters, gauges and histograms. Each value goes to a registry for /metrics, and to Ray for its own endpoint.

Ray's copy could not serve both: it is seconds old, and has to be fetched from every node with Ray's token.
"""

from collections.abc import Sequence

import prometheus_client as prometheus
from prometheus_client import CollectorRegistry
from ray.util import metrics as ray_metrics

Tags = dict[str, str]
PREFIX = "latentserve_"  # Ray puts `ray_` before that. Both put `_total` after a counter's name.


class Counter:
    def __init__(self, registry: CollectorRegistry, name: str, text: str, *labels: str) -> None:
        self.ours = prometheus.Counter(f"ray_{PREFIX}{name}", text, ("model", *labels), registry=registry)
        self.rays = ray_metrics.Counter(PREFIX + name, text, ("model", *labels))

    def of(self, model: str) -> "ModelCounter":
        return ModelCounter(self, model)


class ModelCounter:
    def __init__(self, counter: Counter, model: str) -> None:
        self.counter = counter
        self.model = model

    def inc(self, value: int = 1, tags: Tags | None = None) -> None:
        """Adds to the counter. Adding zero creates the series, so that `rate` sees its first increase."""
        tags = {"model": self.model, **(tags or {})}
        self.counter.ours.labels(**tags).inc(value)
        if value:
            self.counter.rays.inc(value, tags)


class Gauge:
    def __init__(self, registry: CollectorRegistry, name: str, text: str, *labels: str) -> None:
        self.ours = prometheus.Gauge(f"ray_{PREFIX}{name}", text, ("model", *labels), registry=registry)
        self.rays = ray_metrics.Gauge(PREFIX + name, text, ("model", *labels))

    def set(self, value: int, tags: Tags) -> None:
        self.ours.labels(**tags).set(value)
        self.rays.set(value, tags)


class Histogram:
    def __init__(self, registry: CollectorRegistry, name: str, text: str, bounds: Sequence[float]) -> None:
        self.ours = prometheus.Histogram(f"ray_{PREFIX}{name}", text, ("model",), registry=registry, buckets=bounds)
        self.rays = ray_metrics.Histogram(PREFIX + name, text, list(bounds), ("model",))

    def of(self, model: str) -> "ModelHistogram":
        return ModelHistogram(self, model)


class ModelHistogram:
    """One model's histogram. Its series is looked up once, since it is used at every step of every stream."""

    def __init__(self, histogram: Histogram, model: str) -> None:
        self.ours = histogram.ours.labels(model)
        self.rays = histogram.rays
        self.tags = {"model": model}

    def observe(self, value: float) -> None:
        self.ours.observe(value)
        self.rays.observe(value, self.tags)
