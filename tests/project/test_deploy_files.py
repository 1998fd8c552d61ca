import re

import pytest
import yaml
from paths import ROOT
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from latentserve.cluster.serve.settings.sources import gather


def load(name):
    """The file's last document."""
    return list(yaml.safe_load_all((ROOT / name).read_text()))[-1]


def dockerfile(instruction):
    return re.findall(rf"^{instruction} (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml"])
def test_a_cluster_file_fits_rays_schema_and_ships_files_that_exist(name):
    validate_config(config := prepare_config(load(name)))
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())
    assert config["head_setup_commands"] == load("cluster.yaml")["setup_commands"]


def test_the_serve_configs_fit_serves_schema_and_our_settings():
    for config in (load("deploy/serve.yaml"), yaml.safe_load(load("deploy/rayservice.yaml")["spec"]["serveConfigV2"])):
        [application] = ServeDeploySchema.model_validate(config).applications
        assert gather(application.args).model.startswith("deepseek-ai/")


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml"])
def test_a_cluster_file_ships_all_that_the_nodes_script_reads(name):
    read = set(re.findall(r"~/latentserve/[\w./]+", (ROOT / "deploy" / "node.sh").read_text()))
    assert "~/latentserve/deploy/install.py" in read
    assert read <= set(load(name)["file_mounts"])


def test_aws_has_one_node_with_a_disk_that_reads_r1_in_a_quarter_of_an_hour():
    config = prepare_config(load("deploy/aws.yaml"))
    [node] = config["available_node_types"].values()
    [disk] = [mapping["Ebs"] for mapping in node["node_config"]["BlockDeviceMappings"]]
    r1_mib = 671e9 / 2**20  # A byte for each parameter.
    assert config["max_workers"] == 0
    assert disk["VolumeSize"] * 1024 > 1.2 * r1_mib
    assert r1_mib / disk["Throughput"] < 15 * 60
    assert disk["Throughput"] <= disk["Iops"] / 4  # gp3 allows no more.


def test_the_ray_services_one_pod_holds_the_group_and_suits_the_image():
    claim, service = yaml.safe_load_all((ROOT / "deploy" / "rayservice.yaml").read_text())
    [application] = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    cluster = service["spec"]["rayClusterConfig"]
    pod = cluster["headGroupSpec"]["template"]["spec"]
    [container] = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    home = dockerfile("WORKDIR")[-1]
    group = pod["securityContext"]["fsGroup"]

    assert int(container["resources"]["limits"]["nvidia.com/gpu"]) == application["args"]["tensor-parallel"]
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert mounts[f"{home}/.cache"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert dockerfile("USER") == [f"{group}:{group}"]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().splitlines()


def test_the_image_gets_the_files_that_a_node_gets():
    copied = {source for line in dockerfile("COPY") for source in line.split()[:-1]}
    let_in = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert copied == let_in == set(load("cluster.yaml")["file_mounts"].values()) - {"deploy/node.sh"}
