"""Merges the registries of several processes into one page in Prometheus's text format."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Family(NamedTuple):
    name: str
    kind: str
    text: str
    samples: list[tuple[str, dict[str, str], float]]  # Each sample's name, labels and value.


def families_of(registry: CollectorRegistry, replica: str) -> list[Family]:
    """Labels a registry's samples by replica. If they were summed, one restart would look like a reset of them all."""
    return [
        Family(
            metric.name,
            metric.type,
            metric.documentation,
            [
                (sample.name, sample.labels | {"replica": replica}, sample.value)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ],
        )
        for metric in registry.collect()
    ]


class Page:
    """A page of metrics. Prometheus allows each family only once, so families with the same name are merged."""

    def __init__(self, families: Iterable[Family]) -> None:
        self.metrics: dict[str, Metric] = {}
        for family in families:
            metric = self.metrics.setdefault(family.name, Metric(family.name, family.text, family.kind))
            for sample in family.samples:
                metric.add_sample(*sample)

    def collect(self) -> Iterator[Metric]:
        return iter(self.metrics.values())

    def render(self) -> bytes:
        return generate_latest(self)
