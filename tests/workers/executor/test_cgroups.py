"""Limits, from files laid out as the kernel's documentation of both versions of cgroups gives them."""

import os

import pytest

from latentserve.workers.executor import cgroups

GIB = 1 << 30
V2 = "30 23 0:26 / {}/fs rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "40 36 0:36 {root} {{0}}/memory rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 {root} {{0}}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n42 36 0:42 / {{0}}/unified rw - cgroup2 cgroup2 rw"
)
V2_STAT = f"anon 5\nfile_mapped {GIB}\nactive_file {GIB}\ninactive_file {GIB}"
V1_STAT = f"mapped_file 0\ninactive_file 0\ntotal_mapped_file {GIB}\ntotal_inactive_file {2 * GIB}"
V2_USE = {"memory.current": 3 * GIB, "memory.stat": V2_STAT}
V1_USE = {"memory.usage_in_bytes": 3 * GIB, "memory.stat": V1_STAT}
V1_MEMORY = V1_USE | {"memory.limit_in_bytes": 8 * GIB}
V1_CPU = {"cpu.cfs_quota_us": 250000, "cpu.cfs_period_us": 100000}
UNLIMITED = V2_USE | {"memory.max": "max", "memory.high": "max", "cpu.max": "max 100000"}
LIMITED = UNLIMITED | {"memory.max": 8 * GIB, "cpu.max": "250000 100000"}
MACHINES = {
    "a container": ("0::/", V2, {"fs": LIMITED}),
    "a unit": ("0::/a.slice/b.service", V2, {"fs/a.slice": UNLIMITED, "fs/a.slice/b.service": LIMITED}),
    "a slice": ("0::/a.slice/b.service", V2, {"fs/a.slice": LIMITED, "fs/a.slice/b.service": UNLIMITED}),
    "MemoryHigh": ("0::/b", V2, {"fs/b": LIMITED | {"memory.max": "max", "memory.high": 8 * GIB}}),
    "a job, version 1": (
        "4:memory:/job/step\n3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/",
        V1.format(root="/"),
        {"memory/job": V1_MEMORY, "cpu/job": V1_CPU, "cpu": V1_CPU | {"cpu.cfs_quota_us": -1}},
    ),
    "a container, version 1": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        V1.format(root="/docker/abc"),
        {"memory": V1_MEMORY, "cpu": V1_CPU},
    ),
}


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "MEMINFO", tmp_path / "meminfo")
    sizes = {"MemTotal": 100, "MemFree": 1, "MemAvailable": 60, "Mapped": 20}
    cgroups.MEMINFO.write_text("".join(f"{name}:  {size << 20} kB\n" for name, size in sizes.items()))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")


@pytest.mark.parametrize("machine", MACHINES)
def test_the_tightest_limit_above_the_process_holds(tmp_path, machine):
    membership, mounts, folders = MACHINES[machine]
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(mounts.format(tmp_path) + "\n")
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")
    assert (cgroups.free_host_memory(), cgroups.usable_cores()) == (7 * GIB, 2)
    assert cgroups.free_host_memory(keep_mapped=True) == 6 * GIB


def test_without_cgroups_the_host_and_the_affinity_are_the_limits():
    assert (cgroups.free_host_memory(), cgroups.usable_cores()) == (60 * GIB, 16)
    assert cgroups.free_host_memory(keep_mapped=True) == 40 * GIB


def test_memory_that_ray_would_kill_a_rank_for_is_not_free(monkeypatch):
    monkeypatch.delenv("RAY_memory_monitor_refresh_ms")
    assert cgroups.free_host_memory() == pytest.approx(55 * GIB)
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.8")
    assert cgroups.free_host_memory() == pytest.approx(40 * GIB)
