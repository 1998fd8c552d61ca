from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from latentserve.cluster.settings import Settings

ROOT = Path(__file__).parent.parent


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml"])
def test_a_cluster_file_fits_rays_schema_and_ships_files_that_exist(name):
    validate_config(config := prepare_config(load(name)))
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())
    assert config["head_setup_commands"] == load("cluster.yaml")["setup_commands"]


def test_the_serve_configs_fit_serves_schema_and_our_settings():
    for config in (load("deploy/serve.yaml"), yaml.safe_load(load("deploy/rayservice.yaml")["spec"]["serveConfigV2"])):
        [application] = ServeDeploySchema.model_validate(config).applications
        assert Settings.gather(application.args).model.startswith("deepseek-ai/")
