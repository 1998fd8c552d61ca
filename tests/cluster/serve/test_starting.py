"""What a start shows, and which of Serve's failures end it."""

import io
import re
from types import SimpleNamespace

import pytest
from ray.serve.schema import ApplicationStatus, DeploymentStatus, DeploymentStatusTrigger
from rich.console import Console

from latentserve.cluster.cli import deploy
from latentserve.cluster.serve.progress import StartProgress
from latentserve.cluster.settings import APP_NAME
from latentserve.workers.protocol.startup import StartupError


def rank(stage, **fields):
    return {"stage": stage, "loaded": 0, "downloaded_bytes": 0, "compiled": 0} | fields


def test_a_pipe_gets_one_line_for_each_activity_of_the_slowest_rank():
    with StartProgress(Console(file=(pipe := io.StringIO()), width=200)) as progress:
        progress.show_ranks([rank("compiling", compiled=5), rank("connecting")])
        progress.show_ranks([rank("downloading", downloaded_bytes=1.5e9, compiled=5), rank("loading")])
        for share in (0.25, 0.5):
            progress.show_ranks([rank("loading", loaded=share, compiled=5), rank("loading", loaded=0.75)])
        for seconds in (5, 9):
            progress.show_ranks([rank("warming", compiled=seconds), rank("ready")])
    assert re.sub(r", after \d+ s", "", pipe.getvalue()).splitlines() == [
        "Compiling kernels",
        "Downloading (1.50 GB so far)",
        "Loading the weights (25%)",
        "Warming up",
        "Warming up and compiling kernels",
    ]


def test_a_terminal_gets_a_bar():
    with StartProgress(Console(file=(terminal := io.StringIO()), force_terminal=True, _environ={})) as progress:
        progress.show_ranks([rank("loading", loaded=0.5)])
    assert "Loading the weights (50%)" in terminal.getvalue() and ", after " not in terminal.getvalue()


def test_the_bar_pulses_again_once_loading_is_over():
    with StartProgress(Console(file=(terminal := io.StringIO()), force_terminal=True, _environ={})) as progress:
        progress.show_ranks([rank("loading", loaded=0.5)])
        progress.show_ranks([rank("warming")])
    assert progress.bar.tasks[0].total is None
    assert "%" not in terminal.getvalue().partition("Warming up")[2]


def wait_through(monkeypatch, trigger, patience):
    """Serve calls the app failed twice, and then running."""
    router = SimpleNamespace(status=DeploymentStatus.DEPLOY_FAILED, status_trigger=trigger, message="The reason.")
    failed = SimpleNamespace(status=ApplicationStatus.DEPLOY_FAILED, message="", deployments={"Router": router})
    statuses = iter([failed, failed, SimpleNamespace(status=ApplicationStatus.RUNNING)])
    monkeypatch.setattr(deploy.serve, "status", lambda: SimpleNamespace(applications={APP_NAME: next(statuses)}))
    monkeypatch.setattr(deploy, "POLL_SECONDS", 0.01)
    deploy.wait_until_running(patience)
    return list(statuses)


def test_a_replica_that_misses_its_health_checks_on_busy_cores_does_not_end_the_start(monkeypatch):
    assert wait_through(monkeypatch, DeploymentStatusTrigger.HEALTH_CHECK_FAILED, patience=60) == []


@pytest.mark.parametrize(("trigger", "patience"), [("HEALTH_CHECK_FAILED", 0.001), ("REPLICA_STARTUP_FAILED", 60)])
def test_a_replica_that_cannot_start_or_never_recovers_does(monkeypatch, trigger, patience):
    with pytest.raises(StartupError, match="The reason"):
        wait_through(monkeypatch, DeploymentStatusTrigger[trigger], patience)
