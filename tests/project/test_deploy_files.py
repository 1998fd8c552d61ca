import os
import re
import shutil
import stat
import subprocess

import pytest
import yaml
from paths import ROOT
from ray._common.usage import usage_lib
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from servers import COMMAND

from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.sources import gather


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


def image_variables():
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    return dict(pair.split("=") for line in re.findall(r"^ENV (.*)", text, re.MULTILINE) for pair in line.split())


def test_the_store_of_a_container_and_of_a_pod_is_on_the_volume(monkeypatch):
    pod = load("deploy/rayservice.yaml")["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]
    [container] = pod["containers"]
    [claimed] = [volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume]
    [mount] = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == claimed]
    of_pod = {each["name"]: each.get("value") for each in container["env"]}
    for variables in (image_variables(), of_pod):
        monkeypatch.setenv("XDG_DATA_HOME", variables.get("XDG_DATA_HOME", ""))
        assert Settings().data_folder.is_relative_to(mount)
    assert dockerfile("VOLUME") == [mount]
    assert f"-v latentserve:{mount} " in (ROOT / "docs" / "install.md").read_text()


def test_ray_down_keeps_the_disk_that_holds_the_store_on_aws():
    assert load("deploy/aws.yaml")["provider"]["cache_stopped_nodes"]


def test_ray_in_the_image_has_no_cause_to_ask_the_cloud_metadata_addresses(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(True) or "")
    config = tmp_path / "ray_bootstrap_config.yaml"
    usage_lib.get_cluster_config_to_report(str(config))
    assert asked == [True]

    variables = image_variables()
    [text] = re.findall(rf"echo '(.*)' >{variables['HOME']}/{config.name}", (ROOT / "Dockerfile").read_text())
    config.write_text(text)
    usage_lib.get_cluster_config_to_report(str(config))
    assert (asked, variables["RAY_USAGE_STATS_ENABLED"]) == ([True], "0")


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml"])
@pytest.mark.parametrize("commands", ["head_start_ray_commands", "worker_start_ray_commands"])
def test_ray_up_starts_ray_in_a_private_folder_where_its_monitor_still_finds_the_logs(name, commands, tmp_path):
    private, token = tmp_path / "ray-user", tmp_path / ".ray" / "auth_token"
    token.parent.mkdir()
    token.touch(0o644)
    stand_ins = f"""
        [[ $(printenv RAY_TMPDIR) = /tmp/?* ]] || exit 1
        RAY_TMPDIR={private}
        ray() {{ [ "$1" != start ] || mkdir -p "$RAY_TMPDIR/ray/session_latest/logs"; }}
        retire() {{ :; }}; head_is_current() {{ false; }}; mark_head_current() {{ :; }}; :"""
    command = load(name)[commands][0].replace("~/latentserve/deploy/node.sh", f"deploy/node.sh; {stand_ins}")
    subprocess.run(["bash", "-c", command], cwd=ROOT, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (private, token)] == [0o700, 0o600]
    assert (tmp_path / "ray" / "session_latest" / "logs").is_dir()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="There is no systemd-analyze here.")
def test_systemd_accepts_the_unit_and_waits_longer_than_a_drain(tmp_path):
    unit = (ROOT / "deploy" / "latentserve.service").read_text()
    assert int(re.search(r"^TimeoutStopSec=(\d+)", unit, re.MULTILINE)[1]) > Settings().drain_timeout + 10
    (path := tmp_path / "latentserve.service").write_text(re.sub(r"(?m)^ExecStart=\S+", f"ExecStart={COMMAND}", unit))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0 and "latentserve.service" not in result.stderr
