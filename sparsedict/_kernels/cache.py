"""The disk cache of compiled kernels, which uses private interfaces of Numba.

This cache replaces Numba's cache, which ignores changes to a callee's file, and whose shared index lets
concurrent processes map a signature to the wrong code. Each entry is one file with a checksum, named by a
hash of everything that determines its machine code, and published by an atomic rename. Concurrent processes
therefore write equivalent files under one name, and need no lock.

`tests/test_kernel_cache.py` fails if Numba changes one of the private interfaces.
"""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import xxhash
from numba.core import caching, codegen, compiler, registry, serialize

from .._files import write_atomically

NO_RUNTIME_OPTIONS = {"_nrt": False}
"""Disables Numba's runtime: a kernel cannot allocate, and passes arrays without reference counting."""

_NUMBA_CONFIG: Any = numba.config
_CODEGEN_OPTIONS = ("OPT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "SLP_VECTORIZE")
_KERNELS_DIRECTORY = Path(__file__).parent
_USER_CACHE_DIRECTORY = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
_CACHE_DIRECTORY = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(_USER_CACHE_DIRECTORY, "sparsedict"))
_CHECKSUM_BYTES = 16


def get_cpu_features() -> str:
    """Return the CPU features that Numba compiles for, which exclude AVX where Numba disables it."""
    features: str | None = _NUMBA_CONFIG.CPU_FEATURES
    return codegen.get_host_cpu_features() if features is None else features


def compile_to_assembly(llvm_ir: str) -> str:
    """Return the assembly code for `llvm_ir` on the CPU that Numba compiles for."""
    target_machine = registry.cpu_target.target_context.codegen()._tm
    return str(target_machine.emit_assembly(llvmlite.binding.parse_assembly(llvm_ir)))


def is_cache_writable() -> bool:
    """Create the cache directory if possible, and return whether it is writable."""
    with contextlib.suppress(OSError):
        _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return os.access(_CACHE_DIRECTORY, os.W_OK)


@functools.cache
def _compute_cache_directory(source_directory: Path) -> Path:
    """Return the cache directory keyed by the sources in `source_directory` and the shared kernel modules."""
    source_paths = sorted({*_KERNELS_DIRECTORY.glob("*.py"), *source_directory.glob("*.py")})
    key = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in source_paths))
    return _CACHE_DIRECTORY / f"kernels-{key}"


class KernelCache(caching.NullCache):
    """The cache entries of one kernel. An unreadable or unwritable entry is a cache miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _make_entry_path(self, signature: Any, context: Any) -> Path:
        function = self._function
        key = (
            function.__module__,
            [str(argument) for argument in signature],
            context.codegen().magic_tuple(),  # target triple, CPU name and CPU features
            (sys.version, numba.__version__, llvmlite.__version__),
            [repr(getattr(_NUMBA_CONFIG, name)) for name in _CODEGEN_OPTIONS],
        )
        name = f"{function.__name__}-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.kernel"
        return _compute_cache_directory(Path(function.__code__.co_filename).parent) / name

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._make_entry_path(signature, context)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum != _compute_checksum(path, payload):
            return None
        # Numba's cache initializes the whole compiler before loading, which is slow. Kernels do not allocate,
        # so their machine code links without that initialization.
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        if (
            compile_result.library.has_dynamic_globals
        ):  # contains addresses that are valid only in this process
            return
        path, payload = (
            self._make_entry_path(signature, compile_result.target_context),
            serialize.dumps(compile_result._reduce()),
        )
        with contextlib.suppress(OSError), write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(path, payload) + payload)


def install_cache(dispatcher: Any) -> None:
    """Make `dispatcher` load and save its compiled code through a `KernelCache`."""
    dispatcher._cache = KernelCache(dispatcher.py_func)


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Return a checksum of `payload` and the file name, so that a misnamed entry is rejected."""
    return xxhash.xxh3_128_digest(path.name.encode() + payload)
