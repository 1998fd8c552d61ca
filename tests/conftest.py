import functools
import gc
import os
import re
import shutil

import pytest

# The suite runs on the CPU wherever it is; `make gpu-check` is for GPUs. Triton reads this as it is imported.
os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ["OMP_NUM_THREADS"] = "1"  # On busy cores, torch's threads mostly spin for each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # A rank sets its own number of threads.
WITH_DEADLINES = ("servers", "starts")  # Groups of tests. All others give way to them.
SUCCESS = re.compile(r" 200 in [\d.]+ ms(?!.*, reason )|finished: tokenise ")  # A line of the server's log.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives to the end, so the garbage collector need never go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # Building an app or a model makes many objects and little garbage.
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group stays on one worker. Those with deadlines begin first, and any free worker takes the next file."""
    items.sort(key=lambda item: group_of(item) not in WITH_DEADLINES)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def group_of(item):
    if "server" in item.fixturenames:
        return "servers"
    return "starts" if item.get_closest_marker("starts_ray") else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if hasattr(item.config, "workerinput") and group_of(item) not in WITH_DEADLINES:
        os.setpriority(os.PRIO_PROCESS, 0, 19)


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", autouse=True)
def quick_and_strict_interpreter():
    import triton_bounds
    import triton_interpreter
    import triton_types

    triton_interpreter.speed_up()
    triton_types.remember_types()
    triton_bounds.check_every_access()


@pytest.fixture
def dequantize_once(monkeypatch):
    """The reference kernels dequantize a matrix for every matmul. With this they keep the result."""
    from latentserve.kernels import stacks

    dequantize, kept = stacks.dequantize, {}

    def remembering(weights, number, *rows):
        if rows:
            return dequantize(weights, number, *rows)
        if (id(weights), number) not in kept:  # The entry holds the weights too, so that their ID is not reused.
            kept[id(weights), number] = dequantize(weights, number), weights
        return kept[id(weights), number][0]

    monkeypatch.setattr(stacks, "dequantize", remembering)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in `tiny.CONFIGS`; or of the demo model."""
    import tiny

    from latentserve.workers.checkpoint.locate import locate
    from latentserve.workers.protocol.startup import Options

    return functools.cache(
        lambda name: locate(Options()) if name == "demo" else tiny.write(name, tmp_path_factory.mktemp(name))
    )


@pytest.fixture(scope="session")
def predicting(tmp_path_factory):
    """The same, with an MTP layer that is often right."""
    import speculating
    import tiny

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(f"{name}-mtp")
        if name == "glm5-next":
            return speculating.write_predicting_hybrid(folder)
        return speculating.write_predicting(name, folder, tiny.PUBLISHED.get(name))

    return write


@pytest.fixture(scope="session")
def draft_model(predicting, tmp_path_factory):
    """Often right for `predicting("v3")`."""
    import speculating

    return speculating.write_draft_model(predicting("v3"), tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="session")
def postgres():
    from postgres import PROGRAMS, Postgres

    if not PROGRAMS.exists():
        pytest.skip("There is no PostgreSQL here; install Debian's postgresql.")
    yield (server := Postgres())
    server.stop()
    shutil.rmtree(server.folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (log := getattr(getattr(item, "funcargs", {}).get("server"), "log", None)):
        lines = [line for line in log.splitlines() if not SUCCESS.search(line)]
        report.sections.append(("The end of the server's log", "\n".join(lines[-60:])))
    return report
