"""The disk cache of kernels never returns wrong machine code, and recovers from damaged entries."""

import inspect
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import caching, compiler

from sparsedict._kernels import cache

PROGRAM = """
import sys, numpy as np
from sparsedict._rows import compute_row_norms
print(*(compute_row_norms(np.array([[3, 4]], dtype))[0] for dtype in sys.argv[1:]))
"""


@pytest.fixture
def start_process(tmp_path):
    def start_with_cache(*dtypes, preexec_fn=None, **environment):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)} | environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *dtypes], env=environment, preexec_fn=preexec_fn, **pipes
        )

    return start_with_cache


def has_compiled(child):
    """Wait for `child`, assert that its norms are correct, and return whether it compiled a kernel."""
    stdout, stderr = child.communicate()
    assert set(stdout.split()) == {"5.0"}, stderr
    return "compiling" in stderr


def test_cache_survives_concurrent_writers_and_damaged_entries(start_process, tmp_path):
    assert all([has_compiled(child) for child in [start_process("f4"), start_process("f8")]])  # noqa: C419
    assert not has_compiled(start_process("f4", "f8"))
    first, second = sorted(tmp_path.rglob("*compute_row_norms*"))
    # Overwrite the first entry with the second, and truncate the second.
    first.write_bytes(second.read_bytes())
    second.write_bytes(second.read_bytes()[:1000])
    assert has_compiled(start_process("f4", "f8"))
    assert not has_compiled(start_process("f4", "f8"))


@pytest.mark.skipif(os.name != "posix", reason="uses resource limits")
def test_unwritable_cache_is_a_miss(start_process, tmp_path):
    import resource

    (tmp_path / "file").touch()
    size_limited_child = start_process(
        "f4", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
    )
    assert has_compiled(start_process("f4", NUMBA_CACHE_DIR=str(tmp_path / "file" / "subdirectory")))
    assert has_compiled(size_limited_child)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["file"]


def test_cache_separates_entries_by_cpu_features(start_process, tmp_path):
    assert has_compiled(start_process("f4"))
    assert has_compiled(start_process("f4", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=""))
    assert len(list(tmp_path.rglob("*compute_row_norms*"))) == 2


def test_numba_private_cache_interface_is_unchanged():
    """A failure means that `_kernels/cache.py` must be adapted to this version of Numba."""
    assert caching._Cache.__abstractmethods__ == {
        "cache_path",
        "load_overload",
        "save_overload",
        "enable",
        "disable",
        "flush",
    }
    dispatcher = numba.njit(lambda: 0)
    assert isinstance(dispatcher._cache, caching.NullCache)
    parameters = list(inspect.signature(compiler.CompileResult._rebuild).parameters)
    assert parameters[:2] == ["target_context", "libdata"]
    dispatcher()
    (result,) = dispatcher.overloads.values()
    assert len(result._reduce()) == len(parameters) - 1


def test_numba_private_option_disables_allocation():
    """Cached kernels are loaded without initializing Numba's runtime, so they must not depend on it."""
    with pytest.raises(numba.core.errors.NumbaError, match="NRT"):
        numba.njit(**cache.NO_RUNTIME_OPTIONS)(lambda: np.empty(1))()
