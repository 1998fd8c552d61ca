"""What `serve deploy` may be given, since Serve shows its config to whoever can see the dashboard or the logs."""

import types

import pytest
import ray
from ray.runtime_env import RuntimeEnv

from latentserve.cluster import app
from latentserve.workers.protocol.startup import StartupError


@pytest.fixture
def build(monkeypatch):
    """Returns the settings that would be deployed."""

    def build(arguments, variables=None):
        context = types.SimpleNamespace(runtime_env=RuntimeEnv(env_vars=variables))
        monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
        return app.build(arguments)

    monkeypatch.setattr(app, "refuse_proxy_of_another_release", lambda: None)
    monkeypatch.setattr(app, "settle", lambda settings: settings)
    monkeypatch.setattr(app, "bind", lambda settings: settings)
    monkeypatch.setattr("latentserve.cluster.serve.pinning.hub_commit", lambda options: "c" * 40)
    return build


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ({"api-key": ["hunter2"]}, None),
        ({"models": ["a/b", {"model": "a/c", "hf_token": "hunter2"}]}, None),
        ({"database-url": "postgresql://me:hunter2@db/store"}, None),
        ({"database-url": "postgresql://db/store?password=hunter2"}, None),
        ({"otlp-endpoint": "https://localhost/v1/traces?api-key=hunter2"}, None),
        ({}, {"LATENTSERVE_API_KEY": "hunter2"}),
        ({}, {"HF_TOKEN": "hunter2"}),
    ],
)
def test_a_secret_in_serves_config_is_refused_without_being_repeated(build, arguments, variables):
    with pytest.raises(StartupError, match="where `ray start` runs") as caught:
        build(arguments, variables)
    assert "hunter2" not in str(caught.value)


def test_a_nodes_variables_a_key_file_and_a_url_with_no_password_are_accepted(build, monkeypatch):
    monkeypatch.setenv("LATENTSERVE_API_KEY", "hunter2")
    settings = build({"api-key-file": "/keys.yaml", "database-url": "postgresql://me@db:5432/store"})
    assert [key.get_secret_value() for key in settings.api_key] == ["hunter2"]


def test_a_branch_is_pinned_to_its_commit_so_that_a_rebuilt_group_gets_the_same_weights(build):
    assert build({"model": "owner/model", "revision": "main"}).revision == "c" * 40
