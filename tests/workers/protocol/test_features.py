"""The table of features that exclude each other, and how a group reports one that gives way."""

import logging

import pytest
from engines import open_rank

from latentserve.workers.protocol.features import CPU_KERNELS, EXCLUSIONS, OVERLAP, REPRODUCIBLE, resolve
from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.rank import settle_features


def rows(gives_way):
    own = [row for row in EXCLUSIONS if row.gives_way == gives_way]
    return pytest.mark.parametrize("row", own, ids=lambda row: f"{row.feature} with {row.other}")


@rows(gives_way=False)
def test_a_refusal_names_both_features_and_either_alone_is_served(row):
    with pytest.raises(StartupError) as refusal:
        resolve({row.feature, row.other})
    assert row.feature in str(refusal.value) and row.other in str(refusal.value)
    assert resolve({row.feature}) == resolve({row.other}) == {}


@rows(gives_way=True)
def test_a_feature_that_gives_way_is_reported_and_logged_with_its_cause(row, caplog):
    with caplog.at_level(logging.INFO):
        features, [choice] = settle_features({row.feature, row.other}, leads=True)
    assert (features, choice.operation, choice.kernel) == ({row.other}, row.feature, "off")
    assert row.other in choice.why
    assert caplog.messages == [f"Turning off {row.feature} because of {row.other}: {row.reason}."]


def test_a_feature_that_has_given_way_excludes_nothing():
    assert list(resolve({"--cpu-experts", CPU_KERNELS, OVERLAP})) == ["--cpu-experts"]


@pytest.mark.parametrize(
    ("model", "options", "off", "levels"),
    [
        ("v3", {}, [], []),
        ("v3", {"enforce_eager": True}, ["decode graphs"], ["INFO"]),
        ("v3", {"shard_cache": True}, [REPRODUCIBLE], ["INFO"]),
        ("v3", {"shard_cache": True, "deterministic": False}, [], []),
        ("llama", {"kernels": "reference", "cpu_experts": "all"}, ["--cpu-experts", REPRODUCIBLE], ["WARNING", "INFO"]),
    ],
)
def test_a_start_reports_only_what_it_turns_off(checkpoint, caplog, model, options, off, levels):
    folder = checkpoint(model)
    with caplog.at_level(logging.INFO, "latentserve"):
        operations = open_rank(folder, max_num_seqs=1, **options).facts.operations
    assert [choice.operation for choice in operations if choice.kernel == "off"] == off
    assert [record.levelname for record in caplog.records if record.name.startswith("latentserve")] == levels
