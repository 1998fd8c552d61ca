"""The memory and the cores that this process may use.

Ray and psutil read only the root of /sys/fs/cgroup, and so miss the limits of a systemd unit or a Slurm job.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc/self")
MEMINFO = Path("/proc/meminfo")
RAY_KILL_THRESHOLD = 0.95


class MemoryPool(NamedTuple):
    total: int
    free: int
    mapped: int  # The resident bytes of mapped files. They are page cache, so `free` includes them.


def free_host_memory(keep_mapped: bool = False) -> int:
    """Return the free bytes. The page cache can be reclaimed, so it counts, unless it is mapped and to be kept."""
    share = share_kept_by_ray()
    return max(0, min(pool.free - keep_mapped * pool.mapped - int(pool.total * share) for pool in memory_pools()))


def total_host_memory() -> int:
    return min(pool.total for pool in memory_pools())


def memory_pools() -> list[MemoryPool]:
    """Describe the memory of the machine, and of each cgroup that limits this process."""
    host = {name: int(size) << 10 for name, size in re.findall(r"(\w+): +(\d+) kB", read(MEMINFO))}
    pools = [MemoryPool(host["MemTotal"], host["MemAvailable"], host.get("Mapped", 0))]
    for folder in cgroup_folders("memory"):
        if limit := memory_limit(folder):
            statistics = memory_statistics(folder)
            mapped = statistics.get("file_mapped") or statistics.get("total_mapped_file")  # Versions 2 and 1.
            pools.append(MemoryPool(limit, limit - used_memory(folder), int(mapped or 0)))
    return pools


def share_kept_by_ray() -> float:
    """Return the share of memory whose use makes Ray kill an actor. Actors inherit this setting from their node."""
    if os.environ.get("RAY_memory_monitor_refresh_ms") == "0":  # noqa: SIM112
        return 0
    return 1 - float(os.environ.get("RAY_memory_usage_threshold") or RAY_KILL_THRESHOLD)  # noqa: SIM112


def memory_limit(folder: Path) -> int | None:
    """Return the cgroup's lowest limit. memory.high counts, since above it the kernel throttles a process badly."""
    limits = [read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    limits.append(memory_statistics(folder).get("hierarchical_memory_limit", ""))  # It covers hidden parents.
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def used_memory(folder: Path) -> int:
    usage = int(read(folder / "memory.current") or read(folder / "memory.usage_in_bytes") or 0)
    statistics = memory_statistics(folder)
    # In version 1, only the names with "total_" include the cgroups below this one.
    cached = [statistics.get(f"total_{name}") or statistics.get(name, 0) for name in ("active_file", "inactive_file")]
    return max(0, usage - sum(map(int, cached)))


def memory_statistics(folder: Path) -> dict[str, str]:
    return dict(re.findall(r"(\w+) (\d+)", read(folder / "memory.stat")))


def usable_cores() -> int:
    """Count the cores by affinity and quota. A quota is rounded down, since a throttled thread stalls the others."""
    cores = len(os.sched_getaffinity(0))
    for folder in cgroup_folders("cpu"):
        version_1 = [read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us")]
        quota, period = read(folder / "cpu.max").split() or version_1
        if quota.isdecimal():
            cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def cgroup_folders(controller: str) -> list[Path]:
    """This process's cgroup and its parents, in both versions of cgroups. The limits of each one apply."""
    folders = []
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", read(PROC / "cgroup"), re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        for root, mount_point in mounts(controller if controllers else None):
            # A container may have its own cgroup mounted as the root, and be told the host's path for it.
            own = Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path()
            if ".." not in own.parts:
                folders += [mount_point / part for part in (own, *own.parents)]
    return folders


def mounts(controller: str | None) -> list[tuple[Path, Path]]:
    """List the cgroup mounts as (root, mount point). None selects version 2, which has a single hierarchy."""
    found = []
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, mount_point, kind, options in re.findall(pattern, read(PROC / "mountinfo"), re.MULTILINE):
        if controller in options.split(",") if controller else kind == "cgroup2":
            found.append((unescaped(root), unescaped(mount_point)))
    return found


def unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path))


def read(path: Path) -> str:
    """Return the file's text, or an empty string if it is missing or unreadable."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
