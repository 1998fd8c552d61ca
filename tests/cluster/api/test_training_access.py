"""Who may call the routes of --training-api."""

import contextlib

import pytest
import tiny
import yaml
from scripted import ScriptedServer
from team import KEYS

from latentserve.cluster.api.native.training import training_routes
from latentserve.cluster.settings import Settings

ROUTES = [(*route.methods, route.path) for route in training_routes(None).routes]


@pytest.mark.parametrize(("is_on", "key", "status"), [(False, "key-of-ops", 404), (True, "key-of-red", 403)])
def test_the_routes_need_the_flag_and_an_admin(tmp_path, is_on, key, status):
    (tmp_path / "keys.yaml").write_text(yaml.safe_dump(KEYS))
    model = tiny.write("v3", tmp_path / "model")
    paths = {"model": model, "data_dir": tmp_path / "data", "api_key_file": tmp_path / "keys.yaml"}
    with contextlib.ExitStack() as cleanup:
        server = ScriptedServer(Settings(training_api=is_on, **{name: str(path) for name, path in paths.items()}))
        cleanup.callback(server.stop)
        headers = {"Authorization": f"Bearer {key}"}
        assert server.http.get("/v1/models", headers=headers).status_code == 200
        found = {path: server.http.request(method, path, headers=headers).status_code for method, path in ROUTES}
    assert "/update_weights" in found and set(found.values()) == {status}, found
