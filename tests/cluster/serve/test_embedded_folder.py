"""The folder that the embedded Ray keeps its logs and sockets in."""

import os
import re
import tempfile
from pathlib import Path

import pytest
import ray
import yaml
from ray._private.utils import validate_socket_filepath

from latentserve.cluster.serve.embedded import furnish_home, private_folder
from latentserve.workers.protocol.startup import StartupError


@pytest.fixture
def shared(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


def test_a_folder_that_was_open_to_others_is_closed(shared):
    private_folder().chmod(0o777)
    folder = private_folder()
    assert (folder.parent, folder.stat().st_mode & 0o777) == (shared, 0o700)


def test_a_home_that_a_cleaner_removed_again_tells_ray_that_it_is_in_no_cloud(shared):
    furnish_home(str(shared / "gone"))
    assert yaml.safe_load((shared / "gone" / "ray_bootstrap_config.yaml").read_text()) == {
        "provider": {"type": "local"}
    }


def test_a_link_in_its_place_is_refused(shared):
    (shared / f"ray-{os.getuid()}").symlink_to(shared)
    with pytest.raises(StartupError, match="RAY_TMPDIR"):
        private_folder()


def test_rays_sockets_fit_however_long_the_temporary_folders_path_is(shared, monkeypatch):
    sources = (Path(ray.__file__).parent / "dashboard" / "modules").rglob("*.py")
    modules = re.findall(r"^class (\w+)\(.*SubprocessModule", "\n".join(map(Path.read_text, sources)), re.MULTILINE)
    assert modules
    for length in range(1, 80):
        monkeypatch.setenv("RAY_TMPDIR", str(shared / ("x" * length)))
        session = private_folder() / "ray" / "session_2027-01-02_17-59-35_273088_4194304"
        for name in ("plasma_store", *(f"dash_{module}" for module in modules)):
            validate_socket_filepath(str(session / "sockets" / name))
