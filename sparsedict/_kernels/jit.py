"""The decorators that compile every kernel.

A `jit_kernel` is callable from Python. The other functions are callable only from kernels: a `jit_inline`
function is inlined by LLVM, a `jit_function` is compiled separately, and a `jit_single_caller` function is
inlined by Numba.
"""

import logging
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.core import event

from .cache import NO_RUNTIME_OPTIONS, install_cache, is_cache_writable

INT64_ZERO: Any = np.int64(0)
"""The initial value of an index that is passed to a function. For a literal 0, Numba compiles twice."""
CHECK_TYPES = False
"""Whether `dispatch_by_dtype` checks the argument types of every call. The tests enable it."""

_JIT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # These flags permit vectorized sums. Full fast-math would remove the NaN checks.
    "fastmath": {"reassoc", "contract"},
    **NO_RUNTIME_OPTIONS,
    "no_cfunc_wrapper": True,
}


class _CompilationLogger(event.Listener):
    """A Numba event listener that logs one warning when the first kernel starts to compile."""

    has_logged = False

    def on_start(self, compilation: Any) -> None:
        if not self.has_logged and str(compilation.data["dispatcher"].__module__).startswith("sparsedict."):
            self.has_logged = True
            remedy = (
                "later runs load them from the cache"
                if is_cache_writable()
                else "set NUMBA_CACHE_DIR to cache them"
            )
            logging.getLogger("sparsedict").warning("sparsedict: compiling kernels; %s", remedy)

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python, with the disk cache."""
    dispatcher = _make_dispatcher(function)
    install_cache(dispatcher)
    return cast(Function, dispatcher)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` to be inlined into each calling kernel."""
    return cast(Function, _make_dispatcher(function, forceinline=True, no_cpython_wrapper=True))


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` separately, because it is too large or too rarely called to inline."""
    return cast(Function, _make_dispatcher(function, no_cpython_wrapper=True))


def jit_single_caller[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a large `function` into its only caller before compilation, which halves the compile time."""
    return cast(Function, _make_dispatcher(function, inline="always", no_cpython_wrapper=True))


def _make_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    njit: Any = numba.njit
    return njit(**_JIT_OPTIONS, **options)(function)


def dispatch_by_dtype(dispatcher: Any) -> Callable[..., Any]:
    """Return ``call_kernel(dtype, *arguments)`` for a kernel whose argument types depend only on dtype.

    Numba's type inference on many named tuples takes longer than encoding one signal. Only the first call
    with each dtype infers the types; later calls use the cached entry point.
    """
    entry_points: dict[Any, Any] = {}

    def call_kernel(dtype: Any, *arguments: Any) -> Any:
        if CHECK_TYPES or dtype not in entry_points:
            entry_point = dispatcher.compile(tuple(map(numba.typeof, arguments)))
            if entry_points.setdefault(dtype, entry_point) is not entry_point:
                raise TypeError(
                    f"the argument types of {dispatcher.__name__} changed between calls with {dtype=}"
                )
        return entry_points[dtype](*arguments)

    return call_kernel
