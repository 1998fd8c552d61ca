"""How a check runs its parts and shares out its time, and what its report says and leaves out."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
import types

import psutil
import pytest
import torch
from paths import ROOT

from latentserve.cluster.cli import commands
from latentserve.workers.check import command, kernel_checks, supervisor
from latentserve.workers.check.privacy import anonymous
from latentserve.workers.check.report import Report, describe
from latentserve.workers.check.supervisor import Part, Round

PARTS = """
import os, time
from latentserve.workers.check.cases import Skipped

def skip():
    raise Skipped("It needs two GPUs.")

def mixed(device):
    yield "wrong", lambda: 1 / 0
    yield "crash", lambda: print("illegal memory access", flush=True) or os._exit(9)
    yield "skip", skip
    yield "right", lambda: {"GB/s": 3}

def slow(device):
    yield "right", dict
    yield "hang", lambda: open(os.environ.get("STARTED", os.devnull), "w").close() or time.sleep(600)
    yield "late", dict

def counted(device):
    for number in range(20):
        yield str(number), lambda number=number: time.sleep(0.02) or open(f"once-{number}", "x").close()

def telling(device):
    raise RuntimeError(f"{list(os.environ.items())[-16:]} in {os.getcwd()}/file.c")

def cache(device):
    from latentserve.kernels.folders import cache_folder
    assert cache_folder().parent.parent.samefile(".")
"""


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def outcome(tmp_path, environment):
    def run(name, seconds=60, **fields):
        report = Report(tmp_path / "report.json")
        report.add(supervisor.run_parts([Part(name, f"parts:{name}", **fields)], "cpu", seconds, environment))
        return report.conclude(), json.loads(report.path.read_text())[name]

    return run


def test_neither_a_wrong_result_nor_a_crash_hides_the_cases_after_it(outcome):
    status, result = outcome("mixed")
    assert (status, result["state"], result["figures"]) == (1, "failed", {"GB/s": 3})
    assert result["cases"] == {"wrong": "failed", "crash": "failed", "skip": "skipped", "right": "passed"}
    assert "ZeroDivisionError" in result["why"] and "crash: illegal memory access" in result["why"]


def test_a_part_that_dies_before_its_first_case_fails_with_its_last_words(outcome):
    status, result = outcome("absent")
    assert (status, result["state"]) == (1, "failed") and "has no attribute 'absent'" in result["why"]


@pytest.mark.parametrize(("builds", "state"), [(False, "failed"), (True, "skipped")])
def test_a_part_that_is_cut_off_does_not_pass_and_keeps_what_it_found(outcome, builds, state):
    status, result = outcome("slow", 2, builds=builds)
    assert (status, result["state"]) == (1, state) and "cut off after" in result["why"]
    assert result["cases"] == {"right": "passed", "hang": "cut off", "late": "not run"}


def test_a_long_traceback_is_shown_with_its_error():
    shown = describe("part", {"state": "failed", "why": "Traceback\n" + "  File\n" * 99 + "ValueError"}).split("\n")
    assert (shown[1].strip(), shown[-1].strip()) == ("Traceback", "ValueError") and len(shown) < 30


@pytest.mark.parametrize("size", [0.1, 1, 5])
def test_a_gated_block_may_be_off_by_rounding_and_no_more_at_any_size(size):
    kernels = types.SimpleNamespace(activations=torch.bfloat16)
    expected = torch.linspace(-1.7, 1.7, 64)[None] * size
    kernel_checks.close_by_rows(kernels, expected + size / 100, expected)
    for wrong in (expected * 1.04, expected + torch.eye(1, 64) * 0.06 * max(1, size)):
        with pytest.raises(AssertionError):
            kernel_checks.close_by_rows(kernels, wrong, expected)


@pytest.mark.slow
def test_the_parts_of_gpu_check_import_no_library_of_the_server():
    absent = ["ray", "msgspec", "pydantic", "llguidance", "gguf", "flashinfer", "psutil", "pytest"]
    modules = "gpu_flashinfer, gpu_paths, gpu_results, gpu_speed, latentserve.workers.check.speeds"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    path = os.pathsep.join([str(ROOT / "benchmarks"), str(ROOT / "tests" / "support")])
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_a_part_that_never_ran_fails(outcome):
    status, result = outcome("cache", -1)
    assert (status, result["state"]) == (1, "failed") and "ran out before it began" in result["why"]


def test_processes_that_share_a_part_run_each_case_once(outcome, monkeypatch):
    monkeypatch.setattr(supervisor, "CORES", 16)
    status, result = outcome("counted", processes=3)
    assert (status, list(result["cases"].values())) == (0, ["passed"] * 20)


def test_a_part_keeps_its_kernels_and_verdicts_out_of_the_users_cache(outcome):
    assert outcome("cache")[0] == 0


def test_a_report_holds_no_secret_and_names_no_user_or_folder(outcome, monkeypatch, tmp_path):
    private = {"HF_TOKEN": "hf_s3cret", "VLLM_API_KEY": "s3cret", "LATENTSERVE_STORE": "postgresql://u:s3cret@db"}
    for name, value in (private | {"USER": "alice", "PROJECT": "/mnt/s3cret/x", "SEEN": "seen by alice"}).items():
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(name, value)
    why = outcome("telling")[1]["why"]
    assert "seen by ..." in why and "in .../file.c" in why
    assert [word for word in ("s3cret", "alice", tmp_path.parent.name) if word in why] == []


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('"/home/Al Ice/v/lib/python3.12/site-packages/triton/jit.py", line 3', '".../triton/jit.py", line 3'),
        ("/srv/acme/latentserve/kernels/cuda/rows.py", ".../kernels/cuda/rows.py"),
        ("-I/opt/acme/include -L/home/Al Ice/lib", "-I.../include -L.../lib"),
        ("210 / 210 at 3 GB/s", "210 / 210 at 3 GB/s"),
    ],
)
def test_a_path_keeps_only_its_place_in_a_package(monkeypatch, text, kept):
    monkeypatch.setenv("HOME", "/home/Al Ice")
    assert anonymous(text) == kept


def test_a_stopped_check_leaves_no_process_and_a_report_that_says_so(tmp_path, environment):
    program = """
from latentserve.cluster.cli import commands
from latentserve.workers.check import command
command.MACHINE = command.Part("machine", "parts:cache")
command.ROUNDS["cpu"] = [command.Round([command.Part("slow", "parts:slow")], 60)]
commands.run(["check"])
"""
    environment = os.environ | environment | {"STARTED": str(tmp_path / "started")}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=environment) as check:
        while not (tmp_path / "started").exists() and check.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(check.pid).children(recursive=True)
        check.send_signal(signal.SIGTERM)
    assert check.returncode and children and psutil.wait_procs(children, 10)[1] == []
    assert "was stopped" in json.loads((tmp_path / "latentserve-check.json").read_text())["slow"]["why"]


@pytest.mark.parametrize(
    ("argument", "message"), [("results.nothing", "no part 'results.nothing'"), ("--json=a/b/c", "cannot be written")]
)
def test_a_mistake_is_named_before_any_work(argument, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(commands.StartupError, match=message):
        commands.cli(["check", argument], standalone_mode=False)


@pytest.fixture
def hanging(monkeypatch):
    """Each round takes all the time that it is given. Returns that for each part, and the time in all."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)

    def run_parts(parts, device, seconds, environment):
        clock.now += max(0, seconds + supervisor.KILL_SECONDS)
        return [(part.name, seconds) for part in parts]

    monkeypatch.setattr(supervisor, "time", clock)
    monkeypatch.setattr(supervisor, "run_parts", run_parts)
    return lambda rounds, total: (dict(supervisor.run_rounds(rounds, "cuda", total, {})), clock.now)


def test_every_part_of_gpu_check_gets_its_time_within_ten_minutes_even_if_all_hang(hanging, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    script = runpy.run_path(ROOT / "benchmarks" / "gpu_check.py")
    given, elapsed = hanging(script["ROUNDS"], script["TOTAL_SECONDS"])
    lost = supervisor.KILL_SECONDS * len(script["ROUNDS"])
    assert elapsed < 600
    assert all(given[part.name] >= each.seconds - lost for each in script["ROUNDS"] for part in each.parts)


@pytest.mark.parametrize("device", command.ROUNDS)
def test_the_installed_check_ends_within_five_minutes_even_if_all_hang(hanging, device):
    given, elapsed = hanging(command.ROUNDS[device], command.SECONDS)
    assert elapsed < 295 and given["results.logits"] > 200 and given["speed.products"] > 30


def test_a_part_named_alone_gets_all_the_time(hanging):
    rounds = [Round([Part("first", "")], 50), Round([Part("second", "")], 10)]
    assert hanging(command.narrowed(rounds, ["second"]), 60)[0] == {"second": 60}
