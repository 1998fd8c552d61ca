"""The installer and the Makefile, with the real pip and uv. GPUs are a script named nvidia-smi."""

import ast
import base64
import functools
import http.server
import importlib.metadata
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
import types
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from paths import ROOT
from ray_up.hosts import borrow_libraries

INSTALLER = ROOT / "deploy" / "install.py"
specification = importlib.util.spec_from_file_location("install", INSTALLER)
install = importlib.util.module_from_spec(specification)
specification.loader.exec_module(install)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    """No GPU, and none of this machine's settings for pip, uv or make."""
    for name in list(os.environ):
        if re.fullmatch(r"(PIP_|UV_|MAKE|MFLAGS).*|.*_PROXY|GPUS|TORCH|EXTRAS|ARGS|PYTHON", name, re.IGNORECASE):
            monkeypatch.delenv(name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()
    nvidia_smi(tmp_path, "echo 'NVIDIA-SMI has failed'; exit 9")


def nvidia_smi(folder, script):
    path = folder / "bin" / "nvidia-smi"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def add_gpus(folder, count, driver="580.95.05"):
    if count:
        nvidia_smi(folder, f"echo {driver};" * count)


def run(*command, cwd=None):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


def copy_checkout(target):
    for name in ("cluster", "workers", "kernels", "deploy"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "README.md"):
        shutil.copy(ROOT / name, target)
    return target


def make(folder, *arguments):
    result = run("make", f"PYTHON={sys.executable}", *arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return " ".join(result.stdout.split())


def write_wheel(folder, name, version):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    record = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{record}/RECORD", "")
    (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')


@pytest.mark.parametrize(
    ("gpus", "arguments", "flags"),
    [
        (0, [], "--tensor-parallel 2 --device cpu"),
        (1, [], "--tensor-parallel 1"),
        (8, ["ARGS=--port 9000"], "--tensor-parallel 2 --port 9000"),
        (2, ["GPUS=0"], "--tensor-parallel 2 --device cpu"),
    ],
)
def test_make_serve_fits_its_ranks_to_the_gpus_that_work(tmp_path, gpus, arguments, flags):
    add_gpus(tmp_path, gpus)
    commands = make(copy_checkout(tmp_path / "clone"), "-n", "serve", *arguments)
    assert commands.endswith(f"latentserve serve {flags}")
    assert "deploy/install.py" in commands
    assert "--dev" not in commands.split()


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("2", 1), ("0,GPU-1f2e", 2), ("0,1,2,3,4", 4)])
def test_gpus_that_cuda_hides_do_not_count(tmp_path, monkeypatch, visible, count):
    add_gpus(tmp_path, 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert run(sys.executable, INSTALLER, "--count-gpus").stdout == f"{count}\n"


def test_make_installs_again_only_when_a_choice_changes(tmp_path):
    clone = copy_checkout(tmp_path / "clone")
    assert "--dev" in make(clone, "-n", "test").split()
    make(clone, ".venv/installed", "INSTALL=true")
    assert "install.py" not in make(clone, "-n", "test", "serve")
    assert "--torch cuda" in make(clone, "-n", "test", "TORCH=cuda")
    assert "--extras 'dev,cuda'" in make(clone, "-n", "serve", "EXTRAS=dev,cuda")
    add_gpus(tmp_path, 1)
    assert "--gpus 1" in make(clone, "-n", "serve")


def test_the_installer_parses_as_python_3_6():
    tree = ast.parse(INSTALLER.read_text(), feature_version=(3, 6))
    _, first_import, check, *_ = tree.body
    assert ast.unparse(first_import) == "import sys"
    assert ast.unparse(check.test) == "sys.version_info < (3, 11)"


def test_every_missing_piece_is_named_before_anything_is_made(tmp_path, monkeypatch):
    add_gpus(tmp_path, 1, driver="550.54.15")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    result = run(sys.executable, INSTALLER, tmp_path / "venv")
    assert result.returncode == 1
    assert re.search(r"Error: .*no-such-compiler.*apt install build-essential", result.stderr)
    assert re.search(r"Error: .*550\.54\.15.*580.*GPUS=0", result.stderr)
    assert not (tmp_path / "venv").exists()


def test_a_python_without_ensurepip_or_headers_is_told_which_packages_hold_them(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ensurepip", None)
    monkeypatch.setattr(install.sysconfig, "get_path", lambda name: str(tmp_path))
    python = "python{}.{}".format(*sys.version_info)
    for gpus, packages in ((0, [f"{python}-venv"]), (1, [f"{python}-venv", f"{python}-dev"])):
        problems = [*install.check_venv(tmp_path / "venv"), *install.check_machine(gpus, [])]
        errors = " ".join(problem for problem in problems if problem.startswith("Error"))
        assert re.findall(r"apt install (python[\w.-]+)", errors) == packages


def test_without_a_gpu_a_missing_compiler_or_shared_memory_is_only_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    for gpus, level in ((0, "Warning"), (1, "Error")):
        [compiler] = install.check_compiler(gpus)
        [memory] = install.check_shared_memory(gpus, tmp_path / "none")
        assert compiler.startswith(level) and memory.startswith(level)
        assert "--shm-size" in memory


def test_the_disk_must_hold_only_what_is_not_installed_yet(tmp_path, monkeypatch):
    monkeypatch.setattr(install.shutil, "disk_usage", lambda path: types.SimpleNamespace(free=4 << 30))
    venv = tmp_path / "not" / "made"
    [problem] = install.check_disk(venv, ["dev"], cuda=False)
    assert re.match(r"Error: .* 4\.0 GiB free, .* needs about 5\. Make room", problem)
    (venv / "lib" / "python3" / "site-packages" / "ray-1.0.dist-info").mkdir(parents=True)
    assert list(install.check_disk(venv, ["dev"], cuda=False)) == []


def test_uv_takes_a_cpu_torch_from_pips_find_links(tmp_path, monkeypatch):
    version = f"{install.pinned('torch')}+cpu"
    write_wheel(tmp_path / "wheels", "torch", version)
    (tmp_path / "pip.conf").write_text("[install]\nno-index = true\nfind-links = /overruled\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path / 'missing'} {tmp_path / 'wheels'}")
    monkeypatch.setenv("UV_OFFLINE", "1")
    uv = install.configure_uv(Path(sys.executable))
    assert uv.no_index
    assert f"+ torch=={version}" in uv.plan(["torch"], f"--target={tmp_path / 'empty'}").stderr


def test_uv_logs_in_to_pips_index_and_looks_past_an_extra_one_that_lacks_the_version(tmp_path, monkeypatch):
    write_wheel(tmp_path / "index" / "sample", "sample", "2.0")
    write_wheel(tmp_path / "extra" / "sample", "sample", "1.0")

    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'user:secret').decode()}":
                return super().send_head()
            return self.send_error(401)

    handler = functools.partial(Index, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://user:secret@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", (tmp_path / "extra").as_uri())
        uv = install.configure_uv(Path(sys.executable))
        plans = {version: uv.plan([f"sample=={version}"]) for version in ("1.0", "2.0")}
        server.shutdown()
    for version, plan in plans.items():
        assert f"+ sample=={version}" in plan.stderr
        assert "secret" not in " ".join([*plan.args, plan.stdout, plan.stderr])


def test_an_unreachable_cpu_index_is_one_line_and_no_error(tmp_path, monkeypatch, capfd):
    venv = tmp_path / "venv"
    borrow_libraries(venv)
    [torch] = venv.glob("lib/*/site-packages/torch-*.dist-info")
    shutil.rmtree(torch)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PIP_PROXY", f"http://127.0.0.1:{closed.getsockname()[1]}")
        install.try_cpu_torch(install.configure_uv(venv / "bin" / "python"))
    [line] = capfd.readouterr().err.splitlines()
    assert "cannot be reached" in line


@pytest.mark.slow
def test_a_node_with_no_index_installs_the_checkout_once(tmp_path, monkeypatch):
    home = tmp_path / "a home"
    checkout = copy_checkout(home / "latentserve")
    venv = home / ".latentserve" / "venv"
    borrow_libraries(venv)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("UV_NO_BUILD_ISOLATION", "1")

    def install_checkout():
        result = run("bash", "-c", ". ~/latentserve/deploy/node.sh && install_checkout")
        assert result.returncode == 0, result.stderr
        return (venv / "bin" / "latentserve").stat().st_ctime_ns

    assert install_checkout() == install_checkout()
    found = run(venv / "bin" / "python", "-c", "import latentserve.workers as w; print(w.__file__)", cwd=tmp_path)
    assert Path(found.stdout.strip()).parent == checkout / "workers"


def test_the_pins_fit_every_range_and_name_no_index_or_path():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w-]+==[\w.]+( ; [^/]*)?", line) for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            assert install.pinned(canonicalize_name(requirement.name)) in requirement.specifier


def test_the_kernels_are_tested_with_the_triton_that_users_get():
    assert importlib.metadata.version("triton") == install.pinned("triton")
