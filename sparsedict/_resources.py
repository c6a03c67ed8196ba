"""Detection of the CPU and memory limits of the current process."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""The limit file, the usage file and the prefix of hierarchical memory.stat keys, for cgroup v2 and v1."""


def get_default_thread_count() -> int:
    """Return the thread count for ``n_threads=None``.

    It is the minimum of `os.process_cpu_count` (which obeys the affinity mask and ``PYTHON_CPU_COUNT``),
    ``OMP_NUM_THREADS`` (which joblib sets in its workers) and the cgroup CPU quota.
    """
    return min(os.process_cpu_count() or 1, _get_thread_limit())


def get_available_memory() -> float:
    """Return the bytes that can still be allocated within the machine's, cgroup's and process's limits."""
    import psutil

    free_byte_counts = [
        psutil.virtual_memory().available,
        read_cgroup_free_memory(_CGROUP_MEMBERSHIP_PATH, _CGROUP_ROOT),
    ]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        memory_info = process.memory_info()
        for resource, used_bytes in (
            (psutil.RLIMIT_AS, memory_info.vms),
            (psutil.RLIMIT_DATA, memory_info.data),
        ):
            if (soft_limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_byte_counts.append(soft_limit - used_bytes)
    return max(min(free_byte_counts), 0)


@functools.cache
def _get_thread_limit() -> int:
    """Return `read_thread_limit` for this process. As in OpenMP, the environment is read only once."""
    return read_thread_limit(os.environ, read_cgroup_cpu_quota(_CGROUP_MEMBERSHIP_PATH, _CGROUP_ROOT))


def read_thread_limit(environment: Mapping[str, str], cpu_quota: float) -> int:
    """Return the lower of ``OMP_NUM_THREADS`` and `cpu_quota`, or `sys.maxsize` if neither is set."""
    # OpenMP accepts a list with one count per nesting level.
    thread_setting = environment.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    openmp_thread_count = int(thread_setting) if thread_setting.isdecimal() else 0
    return int(min(openmp_thread_count or sys.maxsize, cpu_quota))


def read_cgroup_cpu_quota(membership_path: Path, cgroup_root: Path) -> float:
    """Return the lowest CPU quota of the process's cgroups, rounded up to whole CPUs, or infinity."""
    cpu_quotas = [math.inf]
    for directory in _list_cgroup_directories(membership_path, cgroup_root, "cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # An unlimited quota is "max" in cgroup v2 and -1 in v1.
            with contextlib.suppress(OSError, ValueError):
                quota_microseconds, period_microseconds = map(
                    int, " ".join((directory / name).read_text() for name in file_names).split()
                )
                if quota_microseconds > 0:
                    cpu_quotas.append(math.ceil(quota_microseconds / period_microseconds))
    return min(cpu_quotas)


def read_cgroup_free_memory(membership_path: Path, cgroup_root: Path) -> float:
    """Return the minimum of limit − usage over the process's cgroups, in bytes, excluding the page cache."""
    free_byte_counts = [math.inf]
    for directory in _list_cgroup_directories(membership_path, cgroup_root, "memory"):
        for limit_name, usage_name, key_prefix in _CGROUP_MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit_bytes, usage_bytes = (
                    int((directory / name).read_text()) for name in (limit_name, usage_name)
                )
                memory_statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache_bytes = sum(
                    int(memory_statistics.get(key_prefix + key, 0))
                    for key in ("active_file", "inactive_file")
                )
                free_byte_counts.append(limit_bytes - usage_bytes + page_cache_bytes)
    return min(free_byte_counts)


def _list_cgroup_directories(membership_path: Path, cgroup_root: Path, controller: str) -> Iterator[Path]:
    """Yield the process's cgroup for `controller` and its ancestors, whose limits apply as well."""
    try:
        membership_lines = membership_path.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in membership_lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative_path = Path(path.lstrip("/"))
            yield from (
                cgroup_root / controllers / cgroup_path
                for cgroup_path in (relative_path, *relative_path.parents)
            )
