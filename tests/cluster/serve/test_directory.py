"""What the router and the command write to Ray's key-value store."""

import dataclasses

import pytest

from latentserve.cluster.cli.deploy import can_roll_out
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.serve.fleet_record import Change, ChangeState, FleetRecord, Version, pools_for
from latentserve.cluster.settings.sources import gather

SECRETS = {
    "api_key": "hunter2-key",
    "hf_token": "hunter2-shared",
    "database_url": "postgresql://me:hunter2@db/store",
    "otlp_endpoint": "https://localhost/v1/traces?key=hunter2",
}
MODELS = [
    {"model": "a/first", "served_model_name": ["x", "y"], "seed": 2**70, "min_groups": 2, "max_groups": 3},
    {"model": "b/second", "hf_token": "hunter2-own", "groups": 1, "min_groups": 0, "max_groups": 3},
    {"model": "c/third", "cpu_experts": "all", "override_generation_config": {"top_k": 3}, "override_kv": "a=int:1"},
]


class Store(dict):
    put = dict.__setitem__


@pytest.fixture
def settings():
    return gather(SECRETS | {"models": MODELS})


def test_records_hold_no_secret_and_another_replica_reads_the_same_settings_from_them(settings):
    store = Store()
    pools = tuple(dataclasses.replace(pool, version=Version("w", "t")) for pool in pools_for(settings.served))
    record = FleetRecord("first", pools, ChangeState("change", pools))
    Directory(store, settings).set_fleet(record)
    Directory(store, settings).set_change(Change("first", "change", settings.served))
    assert len(store) == 2 and not any(b"hunter2" in value for value in store.values())

    reader = Directory(store, settings)
    models = reader.change().models
    assert [dict(model) for model in models] == [dict(model) for model in settings.served]
    assert [model.options.hf_token for model in models] == ["hunter2-shared", "hunter2-own", "hunter2-shared"]
    assert [model.first_groups for model in models] == [2, 1, 1]
    assert [pool.key for pool in pools_for(models)] == [pool.key for pool in pools]
    assert [pool.version for pool in reader.fleet().change.fallback] == [Version("w", "t")] * 3


@pytest.mark.parametrize(("token", "expected"), [("hunter2-own", True), (None, True), ("new", False)])
def test_only_a_change_whose_tokens_the_replicas_have_is_rolled_out(settings, token, expected):
    assert can_roll_out(settings, gather(SECRETS | {"model": "d/fourth", "hf_token": token})) is expected
