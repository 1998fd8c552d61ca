"""How `make gpu-check` shares out its time, and what it says when that runs out."""

import importlib.util
import json
import sys
import types

import pytest
from paths import ROOT


@pytest.fixture
def check():
    path = ROOT / "benchmarks" / "gpu_check.py"
    specification = importlib.util.spec_from_file_location("gpu_check", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.fixture
def clock(check):
    """The check's own, which only a test moves."""
    check.time = types.SimpleNamespace(now=0, monotonic=lambda: check.time.now)
    return check.time


@pytest.fixture
def outcome(check, monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check.py", f"--json={tmp_path}/check.json", *arguments])
        return check.main(), json.loads((tmp_path / "check.json").read_text())

    return run


def test_a_part_that_is_cut_off_fails(check, outcome):
    check.PROGRAM = "import time; time.sleep(600)"
    status, results = outcome("--seconds=1", "results.graphs")
    assert (status, results["results.graphs"]["state"]) == (1, "failed")
    assert "cut off after 1 s" in results["results.graphs"]["why"]


def test_a_part_that_never_ran_fails_though_the_others_passed(check, clock, outcome):
    def launch(part, device, seconds, folder):
        clock.now += seconds
        (folder / "result.json").write_text('{"state": "passed"}')
        return 0

    check.launch = launch
    status, results = outcome("--seconds=30", "results.graphs", "speed.attention")
    assert (status, [result["state"] for result in results.values()]) == (1, ["passed", "failed"])
    assert "ran out before it began" in results["speed.attention"]["why"]


def test_every_part_gets_its_time_within_ten_minutes_even_if_all_hang(check, clock, outcome):
    given = {}

    def launch(part, device, seconds, folder):
        given[part] = seconds
        if any(part == each.parts[0] for each in check.ROUNDS):  # The others run beside it.
            clock.now += seconds + check.KILL_SECONDS
        (folder / "output").touch()
        return 137

    check.launch = launch
    status, _ = outcome()
    assert status == 1 and clock.now < 600
    lost = check.KILL_SECONDS * len(check.ROUNDS)
    assert all(given[part] >= each.seconds - lost for each in check.ROUNDS for part in each.parts)


def test_flashinfers_build_comes_first_and_takes_none_of_the_other_parts_time(check, clock, outcome):
    def run(part, device, seconds):
        clock.now += 3000
        return {"state": "passed", "given": seconds}

    check.run = run
    status, results = outcome("speed.attention", "flashinfer.build")
    assert (status, results["speed.attention"]["given"]) == (0, check.TOTAL_SECONDS)
    assert results["flashinfer.build"]["given"] > 3000


def test_a_part_named_alone_gets_all_the_time(check, clock, outcome):
    check.run = lambda part, device, seconds: {"state": "passed", "given": seconds}
    status, results = outcome("speed.attention")
    assert (status, results["speed.attention"]["given"]) == (0, check.TOTAL_SECONDS)


def test_a_part_keeps_its_kernels_and_verdicts_out_of_the_checkout(check, tmp_path):
    check.PROGRAM = "from latentserve.kernels.folders import cache_folder; print(cache_folder().resolve())"
    assert check.launch("results.graphs", "cpu", 60, tmp_path) == 0
    assert (tmp_path / "output").read_text().startswith(str(tmp_path))
