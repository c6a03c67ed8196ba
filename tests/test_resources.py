"""The default thread count and the memory check respect the limits of the process and its container."""

import math
import os
import subprocess
import sys

import pytest

from sparsedict import _resources


@pytest.fixture
def write_cgroups(tmp_path):
    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path / "membership", tmp_path

    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        (
            "2:cpu,cpuacct:/docker/id\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "20000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            1,
        ),
    ],
)
def test_cpu_quota_is_the_lowest_of_the_cgroup_and_its_ancestors(write_cgroups, membership, files, expected):
    assert _resources.read_cgroup_cpu_quota(*write_cgroups(membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "max\n", "memory.current": "5\n", "memory.stat": "anon 5\n"}, math.inf),
        (
            "0::/a\n",
            {"a/memory.max": "1000\n", "a/memory.current": "900\n", "a/memory.stat": "inactive_file 300\n"},
            400,
        ),
        (
            "4:memory:/a\n",
            {
                "memory/memory.limit_in_bytes": "1000\n",
                "memory/memory.usage_in_bytes": "900\n",
                "memory/memory.stat": "active_file 1\ntotal_active_file 50\n",
            },
            150,
        ),
    ],
)
def test_free_cgroup_memory_includes_the_page_cache(write_cgroups, membership, files, expected):
    assert _resources.read_cgroup_free_memory(*write_cgroups(membership, files)) == expected


@pytest.mark.parametrize(
    ("openmp_count", "quota", "expected"),
    [("3", math.inf, 3), ("4,2", 8, 4), ("", math.inf, sys.maxsize), ("", 5, 5), ("0", 6, 6), ("many", 7, 7)],
)
def test_thread_limit_is_the_lower_of_openmp_count_and_quota(openmp_count, quota, expected):
    assert _resources.read_thread_limit({"OMP_NUM_THREADS": openmp_count}, quota) == expected


@pytest.mark.parametrize("variable", ["PYTHON_CPU_COUNT", "OMP_NUM_THREADS"])
def test_default_thread_count_respects_the_environment(variable):
    program = "from sparsedict import _resources; print(_resources.get_default_thread_count())"
    environment = os.environ | {"PYTHON_CPU_COUNT": "64", "OMP_NUM_THREADS": "64", variable: "1"}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
def test_memory_check_respects_the_address_space_limit():
    program = (
        "import psutil, resource, sparsedict as sd; sd.random_projection(4, 2);"
        "limit = psutil.Process().memory_info().vms + (1 << 28);"
        "resource.setrlimit(resource.RLIMIT_AS, (limit, limit));"
        "sd.random_projection(10_000, 6_000, 'gaussian')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "needs 1.0 GB of memory, but only 0.3 GB is free" in result.stderr
