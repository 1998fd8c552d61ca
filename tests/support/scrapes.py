"""Reading a page of metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


def samples(page, name, **labels):
    found = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return [each for each in found if each.name == f"ray_latentserve_{name}" and labels.items() <= each.labels.items()]


def total(page, name, **labels):
    return sum(sample.value for sample in samples(page, name, **labels))
