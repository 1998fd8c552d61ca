import importlib.metadata
import json
import pkgutil
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from paths import ROOT
from servers import Server


def run(*command, cwd=None):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(folder, source):
    """A new environment that borrows this one's libraries, but not its link to the checkout."""
    venv.create(folder)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "-I", source)
    assert run(python, "-c", "import latentserve.workers as w; print(w.__file__)", cwd=folder).startswith(str(folder))
    return folder / "bin" / "latentserve"


def build_wheel(folder):
    """From a copy of the checkout, which is returned."""
    copy = folder / "checkout"
    for name in ("cluster", "workers", "kernels"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, copy)
    return copy


@pytest.mark.slow
def test_the_check_runs_from_a_wheel_on_a_cpu_without_triton(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    shutil.rmtree(build_wheel(tmp_path))
    command = install(tmp_path / "wheel", next(tmp_path.glob("*.whl")))
    [packages] = tmp_path.glob("wheel/lib/*/site-packages")
    (packages / "absent.pth").write_text("import sys; sys.modules.update(triton=None, flashinfer=None)")
    run(command, "check", "--device=cpu", "results.cpu_kernels", "results.logits", cwd=tmp_path)
    report = json.loads((tmp_path / "latentserve-check.json").read_text())
    assert report.pop("machine")["figures"]["torch"] == importlib.metadata.version("torch")
    cases = {name: state for part in report.values() for name, state in part["cases"].items()}
    assert {"delta_attention, bfloat16", "kimi-linear, float32", "v4, float32"} <= cases.keys()
    assert set(cases.values()) == {"passed"}


@pytest.mark.slow
@pytest.mark.starts_ray
def test_installs_from_a_wheel_and_from_git_serve_side_by_side_and_leave_nothing(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    copy = build_wheel(tmp_path)
    run("git", "init", "-q", copy)
    run("git", "add", "cluster", "workers", "kernels", "pyproject.toml", "README.md", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Copy", cwd=copy)
    from_wheel = install(tmp_path / "wheel", next(tmp_path.glob("*.whl")))
    from_git = install(tmp_path / "git", f"git+{copy.as_uri()}")
    shutil.rmtree(copy)

    with Server(checkpoint("v3"), command=from_wheel) as first, Server(checkpoint("v3"), command=from_git) as second:
        replies = [server.complete("Hello", max_tokens=8, seed=1, ignore_eos=True) for server in (first, second)]
        assert replies[0] == replies[1] and len(replies[0]["token_ids"]) == 8
        assert first.group()["kernels"] == "cpu"
        first.stop(signal.SIGINT)
        assert second.complete("Hello", max_tokens=8, seed=1, ignore_eos=True) == replies[0]


@pytest.mark.slow
def test_transformers_imports_with_the_checkout_on_its_path():
    """It would take a regular package named `kernels` for the one on PyPI."""
    script = "from transformers import DeepseekV3ForCausalLM as m; print(m.__name__)"
    assert run(sys.executable, "-c", script, cwd=ROOT) == "DeepseekV3ForCausalLM\n"


@pytest.mark.parametrize("name", ["app:build", "proxy:middleware", "cli:main", "sdk:connect", "sdk:ClientError"])
def test_the_names_that_released_files_and_console_scripts_hold_still_resolve(name):
    assert callable(pkgutil.resolve_name(f"latentserve.cluster.{name}"))


def test_the_package_list_has_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    sources = [path for name in ("cluster", "workers", "kernels") for path in (ROOT / name).rglob("*.py")]
    assert set(listed) == {".".join(["latentserve", *path.parent.relative_to(ROOT).parts]) for path in sources}
