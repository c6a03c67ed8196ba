"""The compiled loop that runs a coding kernel on one block of a `BlockQueue` after another.

The loop calls the kernel through its address. It therefore contains no copy of the kernel's machine code,
compiles quickly, and has a cache entry that does not depend on the kernel's sources. The address and the
calling convention are private to Numba; `tests/test_block_queue.py` fails if they change.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import cgutils

from ..jit import dispatch_by_dtype, jit_kernel
from ..problem import PAUSED, OutputBuffers
from ..simd import define_primitive
from .block_queue import BlockQueue, advance_task

_MAX_BLOCKS_PER_CALL = 8
"""The maximum block count per `_encode_blocks` call, which bounds the latency of Ctrl-C.

A kernel call for one block returns within about 0.1 s.
"""
_RESULT_TYPE = types.UniTuple(types.int64, 3)


@define_primitive(lambda address, start, stop, nnz, out, arguments: _RESULT_TYPE)
def _call_kernel_at(context: Any, builder: Any, signature: Any, address: Any, *operands: Any) -> Any:
    """Return ``kernel(start, stop, nnz, out, *arguments)`` for the compiled kernel at `address`."""
    argument_types = (*signature.args[1:-1], *signature.args[-1])
    arguments = (*operands[:-1], *cgutils.unpack_tuple(builder, operands[-1]))
    function_type = context.call_conv.get_function_type(_RESULT_TYPE, argument_types)
    function_pointer = builder.inttoptr(address, function_type.as_pointer())
    status, result = context.call_conv.call_function(
        builder, function_pointer, _RESULT_TYPE, argument_types, arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return result


@jit_kernel
def _encode_blocks(
    kernel_address: int,
    queue: BlockQueue,
    task_index: int,
    start: int,
    stop: int,
    nnz: int,
    out: OutputBuffers,
    arguments: tuple[Any, ...],
) -> tuple[int, int, int]:
    """Encode the signals `start` to `stop`, then further blocks of `queue`, up to `_MAX_BLOCKS_PER_CALL`.

    Return early if the kernel stops before the end of a block.
    """
    for _ in range(_MAX_BLOCKS_PER_CALL):
        signal_index, nnz, status = _call_kernel_at(kernel_address, start, stop, nnz, out, arguments)
        if signal_index < queue.boundaries[queue.current_blocks[task_index] + 1]:
            return signal_index, nnz, status
        start, stop = advance_task(queue, task_index, signal_index, nnz)
        if start == stop:
            break
    return start, nnz, PAUSED


def make_block_loop(kernel: Any) -> Callable[..., tuple[int, int, int]]:
    """Return ``loop(dtype, queue, task_index, start, stop, nnz, out, *arguments)`` for a coding `kernel`.

    The loop's result is that of `kernel` for the last block. The argument types depend only on `dtype`.
    """
    call_loop = dispatch_by_dtype(_encode_blocks)
    addresses_by_dtype: dict[Any, int] = {}

    def run_loop(dtype: Any, queue: BlockQueue, task_index: int, *arguments: Any) -> Any:
        if dtype not in addresses_by_dtype:
            addresses_by_dtype[dtype] = _compile_to_address(kernel, arguments)
        start, stop, nnz, out = arguments[:4]
        return call_loop(
            dtype, addresses_by_dtype[dtype], queue, task_index, start, stop, nnz, out, arguments[4:]
        )

    return run_loop


def _compile_to_address(kernel: Any, arguments: tuple[Any, ...]) -> int:
    """Return the address of `kernel` for the types of `arguments`.

    Raise TypeError unless the kernel's return type is `_RESULT_TYPE`.
    """
    argument_types = tuple(map(numba.typeof, arguments))
    kernel.compile(argument_types)
    compile_result = kernel.overloads[argument_types]
    result_type = compile_result.signature.return_type
    if list(map(types.unliteral, result_type)) != list(_RESULT_TYPE):
        raise TypeError(f"{kernel.__name__} must return {_RESULT_TYPE}, but returns {result_type}")
    return int(compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name))
