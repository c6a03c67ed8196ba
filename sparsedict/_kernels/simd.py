"""Explicit SIMD vectors for kernels.

A vector is an LLVM vector of any length, which the compiler splits into the CPU's registers. Offsets count
elements from the start of a C-contiguous array of any rank. Arithmetic operators work lane by lane, and a
scalar operand is broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from .cache import get_cpu_features

FEATURE_ALIGNMENT = 16
"""Rows of features are padded to a multiple of this many elements."""
ATOM_ALIGNMENT = 64
"""Rows with one entry per atom are padded to a multiple of this many elements."""
REGISTER_BYTES = 64 if "+avx512bw" in get_cpu_features().split(",") else 32
"""The size of a vector register. Without AVX, LLVM maps a vector of this size to two registers."""
PANEL_BYTES = 256 if REGISTER_BYTES == 64 else 64
"""The size of one panel row in bytes. Six accumulators of this size occupy 75% of the vector registers."""

SimdVector = Any
"""The type annotation of a SIMD vector in a kernel."""

_INT32_TYPE = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of a SIMD vector with `n_lanes` elements of `dtype`."""

    def __init__(self, dtype: Any, n_lanes: int) -> None:
        self.dtype, self.n_lanes = dtype, n_lanes
        super().__init__(f"Vector({dtype}, {n_lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.n_lanes))


def define_primitive(infer_return_type: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that makes `emit_ir(context, builder, signature, *operands)` callable from kernels.

    `infer_return_type` maps the argument types to the return type.
    """

    def register_primitive(emit_ir: Any) -> Any:
        def raise_outside_kernel(*arguments: Any) -> Any:
            raise NotImplementedError(
                f"the SIMD primitive {emit_ir.__name__} can be called only from a kernel"
            )

        type_callable(raise_outside_kernel)(lambda context: infer_return_type)
        lower_builtin(raise_outside_kernel, types.VarArg(types.Any))(
            lambda context, builder, signature, operands: emit_ir(context, builder, signature, *operands)
        )
        return raise_outside_kernel

    return register_primitive


def emit_shuffle(builder: Any, value: Any, lane_indices: Any, second_value: Any = None) -> Any:
    shuffle_mask = ir.Constant(ir.VectorType(_INT32_TYPE, len(lane_indices)), list(lane_indices))
    return builder.shuffle_vector(value, value if second_value is None else second_value, shuffle_mask)


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_vector_type: Any) -> Any:
    """Convert `value` to `target_vector_type`, by broadcasting a scalar or casting a vector's elements."""
    if not isinstance(target_vector_type, Vector):
        return context.cast(builder, value, source_type, target_vector_type)
    target_type = context.get_value_type(target_vector_type)
    if not isinstance(source_type, Vector):
        scalar = context.cast(builder, value, source_type, target_vector_type.dtype)
        first_lane = builder.insert_element(ir.Constant(target_type, ir.Undefined), scalar, _INT32_TYPE(0))
        return emit_shuffle(builder, first_lane, [0] * target_vector_type.n_lanes)
    if source_type == target_vector_type:
        return value
    if isinstance(source_type.dtype, types.Integer):
        return builder.sitofp(value, target_type)
    if isinstance(target_vector_type.dtype, types.Integer):
        int32_value = builder.fptosi(value, ir.VectorType(_INT32_TYPE, target_vector_type.n_lanes))
        return builder.trunc(int32_value, target_type)
    is_widening = source_type.dtype.bitwidth < target_vector_type.dtype.bitwidth
    return (builder.fpext if is_widening else builder.fptrunc)(value, target_type)


def _cast_operands(context: Any, builder: Any, signature: Any, operands: Any, target_type: Vector) -> Any:
    typed_operands = zip(operands, signature.args, strict=False)
    return [
        emit_cast(context, builder, value, source_type, target_type) for value, source_type in typed_operands
    ]


def emit_call(builder: Any, name: str, result_type: Any, operands: list[Any]) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _get_intrinsic_suffix(vector_type: Any) -> str:
    if not isinstance(vector_type, Vector):
        return f"f{vector_type.bitwidth}"
    prefix = "i" if isinstance(vector_type.dtype, types.Integer) else "f"
    return f"v{vector_type.n_lanes}{prefix}{vector_type.dtype.bitwidth}"


def _emit_address(
    context: Any, builder: Any, signature: Any, array: Any, offset: Any, pointee_type: Any
) -> Any:
    data_pointer = context.make_array(signature.args[0])(context, builder, array).data
    element_pointer = builder.gep(
        data_pointer, [context.cast(builder, offset, signature.args[1], types.intp)]
    )
    return builder.bitcast(element_pointer, pointee_type.as_pointer())


def _define_loader(get_lane_count: Callable[[int], int]) -> Any:
    @define_primitive(lambda array, offset: Vector(array.dtype, get_lane_count(array.dtype.bitwidth // 8)))
    def emit_load(context: Any, builder: Any, signature: Any, array: Any, offset: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(_emit_address(context, builder, signature, array, offset, vector_type), align=1)

    return emit_load


load8 = _define_loader(lambda itemsize: 8)
load16 = _define_loader(lambda itemsize: FEATURE_ALIGNMENT)
load_256_bytes = _define_loader(lambda itemsize: 256 // itemsize)
load_register = _define_loader(lambda itemsize: REGISTER_BYTES // itemsize)
load_panel = _define_loader(lambda itemsize: PANEL_BYTES // itemsize)


@define_primitive(lambda array, offset, template: template)
def load_as(context: Any, builder: Any, signature: Any, array: Any, offset: Any, template: Any) -> Any:
    """Load as many elements as `template` has lanes, converted to the element type of `template`."""
    stored_type = Vector(signature.args[0].dtype, signature.return_type.n_lanes)
    address = _emit_address(context, builder, signature, array, offset, context.get_value_type(stored_type))
    return emit_cast(context, builder, builder.load(address, align=1), stored_type, signature.return_type)


@define_primitive(lambda array, offset: array.dtype)
def load_scalar(context: Any, builder: Any, signature: Any, array: Any, offset: Any) -> Any:
    """Load the element of `array` at `offset`, without Numba's wraparound check for negative indices."""
    element_type = context.get_data_type(signature.return_type)
    return builder.load(_emit_address(context, builder, signature, array, offset, element_type))


@define_primitive(lambda array, offset: types.none)
def prefetch_element(context: Any, builder: Any, signature: Any, array: Any, offset: Any) -> Any:
    """Prefetch the element's cache line into the L2 cache. `offset` may be out of bounds."""
    address = _emit_address(context, builder, signature, array, offset, ir.IntType(8))
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT32_TYPE(0), _INT32_TYPE(2), _INT32_TYPE(1)]
    )
    return context.get_dummy_value()


@define_primitive(lambda array, offset, vector: types.none)
def store_vector(context: Any, builder: Any, signature: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at `offset`, converted to the dtype of `array`."""
    source_type = signature.args[2]
    value = emit_cast(
        context, builder, vector, source_type, Vector(signature.args[0].dtype, source_type.n_lanes)
    )
    builder.store(value, _emit_address(context, builder, signature, array, offset, value.type), align=1)
    return context.get_dummy_value()


@define_primitive(lambda source, offset, stride, target, target_offset, target_stride: types.none)
def transpose_8x8(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Copy an 8×8 block from the source to the target, transposed and converted to the target's dtype."""

    def emit_row_address(argument_index: int, row: int) -> Any:
        value_type = signature.args[argument_index]
        offset, stride = (
            context.cast(builder, arguments[i], signature.args[i], types.intp)
            for i in (argument_index + 1, argument_index + 2)
        )
        data_pointer = context.make_array(value_type)(context, builder, arguments[argument_index]).data
        element_pointer = builder.gep(
            data_pointer, [builder.add(offset, builder.mul(stride, stride.type(row)))]
        )
        return builder.bitcast(
            element_pointer, context.get_value_type(Vector(value_type.dtype, 8)).as_pointer()
        )

    stored_type, target_type = Vector(signature.args[0].dtype, 8), Vector(signature.args[3].dtype, 8)
    rows = [
        emit_cast(context, builder, builder.load(emit_row_address(0, row), align=1), stored_type, target_type)
        for row in range(8)
    ]
    # Three rounds of interleaving row i with row i + 4 transpose the block.
    interleave_masks = ([0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15])
    for _ in range(3):
        rows = [
            emit_shuffle(builder, rows[row], shuffle_mask, rows[row + 4])
            for row in range(4)
            for shuffle_mask in interleave_masks
        ]
    for row in range(8):
        builder.store(rows[row], emit_row_address(3, row), align=1)
    return context.get_dummy_value()


@define_primitive(lambda: types.none)
def disable_unrolling(context: Any, builder: Any, signature: Any) -> Any:
    """Prevent LLVM from unrolling or vectorizing the enclosing loop, by emitting empty inline assembly.

    A loop with a short, variable trip count has one exit branch to mispredict, and several once unrolled.
    """
    empty_assembly = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(empty_assembly, [])
    return context.get_dummy_value()


@define_primitive(lambda vector: types.intp)
def count_lanes(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Return the number of lanes of `vector`."""
    return context.get_constant(types.intp, signature.args[0].n_lanes)


@define_primitive(lambda value, template: template)
def broadcast_as(context: Any, builder: Any, signature: Any, value: Any, template: Any) -> Any:
    """Broadcast or convert `value` to the vector type of `template`."""
    return emit_cast(context, builder, value, signature.args[0], signature.return_type)


@define_primitive(lambda vector: Vector(types.float32, vector.n_lanes))
def to_float32(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Convert `vector` to float32."""
    return emit_cast(context, builder, vector, signature.args[0], signature.return_type)


def _define_operator(function: Any, instruction: str) -> None:
    def emit_operator(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _cast_operands(context, builder, signature, arguments, signature.return_type)
        is_integer = isinstance(signature.return_type.dtype, types.Integer)
        return getattr(builder, instruction.removeprefix("f") if is_integer else instruction)(*operands)

    type_callable(function)(lambda context: lambda a, b: a if isinstance(a, Vector) else None)
    lower_builtin(function, Vector, Vector)(emit_operator)
    lower_builtin(function, Vector, types.Number)(emit_operator)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@define_primitive(lambda a, b, addend: addend)
def fma(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Return a·b + addend, in the addend's type."""
    vector_type = signature.return_type
    operands = _cast_operands(context, builder, signature, arguments, vector_type)
    return emit_call(
        builder, f"llvm.fmuladd.{_get_intrinsic_suffix(vector_type)}", operands[0].type, operands
    )


def _define_unary_intrinsic(name: str) -> Any:
    @define_primitive(lambda vector: vector)
    def emit_intrinsic(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
        suffix = _get_intrinsic_suffix(signature.return_type)
        return emit_call(builder, f"llvm.{name}.{suffix}", vector.type, [vector])

    return emit_intrinsic


compute_sqrt = _define_unary_intrinsic("sqrt")
compute_abs = _define_unary_intrinsic("fabs")
round_to_nearest = _define_unary_intrinsic("rint")


@define_primitive(lambda floats, condition: floats)
def compute_abs_if(context: Any, builder: Any, signature: Any, floats: Any, condition: Any) -> Any:
    """Return the absolute value of a float or vector if `condition` is True, and otherwise its value."""
    float_type = signature.return_type
    bit_count = getattr(float_type, "dtype", float_type).bitwidth
    integer_type = types.Integer.from_bitwidth(bit_count)
    bits_type = Vector(integer_type, float_type.n_lanes) if isinstance(float_type, Vector) else integer_type
    bitmask = builder.lshr(ir.IntType(bit_count)(-1), builder.zext(condition, ir.IntType(bit_count)))
    bitmask = emit_cast(context, builder, bitmask, integer_type, bits_type)
    return builder.bitcast(builder.and_(builder.bitcast(floats, bitmask.type), bitmask), floats.type)


@define_primitive(lambda vector: vector)
def swap_adjacent_lanes(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Exchange lanes 2i and 2i + 1 of `vector`."""
    return emit_shuffle(builder, vector, [lane ^ 1 for lane in range(vector.type.count)])


def _emit_greater_comparison(builder: Any, vector_type: Vector, a: Any, b: Any) -> Any:
    is_integer = isinstance(getattr(vector_type, "dtype", vector_type), types.Integer)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(">", a, b)


@define_primitive(lambda a, b: a)
def compute_maximum(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Return the lane-wise maximum of two vectors or scalars a and b. The result is b where either is NaN."""
    a, b = _cast_operands(context, builder, signature, arguments, signature.return_type)
    return builder.select(_emit_greater_comparison(builder, signature.return_type, a, b), a, b)


@define_primitive(lambda a, b, if_true, if_false: a)
def select_if_greater(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Return `if_true` in the lanes where a > b, and `if_false` elsewhere."""
    a, b, if_true, if_false = _cast_operands(context, builder, signature, arguments, signature.return_type)
    return builder.select(_emit_greater_comparison(builder, signature.return_type, a, b), if_true, if_false)


@define_primitive(lambda a, b, if_true, if_false: a)
def select_if_equal(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Return `if_true` in the lanes where the floats a and b are equal, and `if_false` elsewhere."""
    a, b, if_true, if_false = _cast_operands(context, builder, signature, arguments, signature.return_type)
    return builder.select(builder.fcmp_ordered("==", a, b), if_true, if_false)


def _emit_bitmask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@define_primitive(lambda a, b: types.uint64)
def compare_greater(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
    """Return a bitmask of the lanes where a > b."""
    vector_type = signature.args[0]
    return _emit_bitmask(
        builder,
        _emit_greater_comparison(
            builder, vector_type, *_cast_operands(context, builder, signature, arguments, vector_type)
        ),
    )


@define_primitive(lambda vector: types.uint64)
def compare_nonzero(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Return a bitmask of the lanes of `vector` that are non-zero or NaN."""
    if isinstance(signature.args[0].dtype, types.Integer):
        return _emit_bitmask(builder, builder.icmp_unsigned("!=", vector, ir.Constant(vector.type, None)))
    return _emit_bitmask(builder, builder.fcmp_unordered("!=", vector, ir.Constant(vector.type, None)))


@define_primitive(lambda bits: types.Tuple([types.int64, types.uint64]))
def pop_lowest_bit(context: Any, builder: Any, signature: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit, and `bits` with that bit cleared."""
    position, remaining_bits = (
        builder.cttz(bits, cgutils.true_bit),
        builder.and_(bits, builder.sub(bits, bits.type(1))),
    )
    return context.make_tuple(builder, signature.return_type, [position, remaining_bits])


@define_primitive(lambda bits: types.int64)
def count_bits(context: Any, builder: Any, signature: Any, bits: Any) -> Any:
    """Return the number of set bits."""
    return builder.ctpop(bits)


def _emit_lane_indices(n_lanes: int) -> Any:
    return ir.Constant(ir.VectorType(_INT32_TYPE, n_lanes), list(range(n_lanes)))


@define_primitive(lambda template: Vector(types.int32, template.n_lanes))
def make_lane_indices(context: Any, builder: Any, signature: Any, template: Any) -> Any:
    """Return the int32 vector 0, 1, 2, … with as many lanes as `template`."""
    return _emit_lane_indices(signature.return_type.n_lanes)


@define_primitive(lambda vector, n_retained, fill_value: vector)
def keep_first_lanes(
    context: Any, builder: Any, signature: Any, vector: Any, n_retained: Any, fill_value: Any
) -> Any:
    """Return the first `n_retained` lanes of `vector`, with `fill_value` in the remaining lanes."""
    result_type = signature.return_type
    index_type = Vector(types.Integer.from_bitwidth(result_type.dtype.bitwidth), result_type.n_lanes)
    lane_limit = emit_cast(context, builder, n_retained, signature.args[1], index_type)
    is_retained = builder.icmp_signed(
        "<", ir.Constant(lane_limit.type, list(range(index_type.n_lanes))), lane_limit
    )
    return builder.select(
        is_retained, vector, emit_cast(context, builder, fill_value, signature.args[2], result_type)
    )


def _emit_partial_reduction(
    builder: Any, vector: Any, combine: Callable[[Any, Any], Any], n_lanes: int
) -> Any:
    """Combine the lanes of `vector` whose indices are equal modulo `n_lanes`."""
    while (half_width := vector.type.count // 2) >= n_lanes:
        lower_lanes, upper_lanes = range(half_width), range(half_width, 2 * half_width)
        vector = combine(
            emit_shuffle(builder, vector, lower_lanes), emit_shuffle(builder, vector, upper_lanes)
        )
    return vector


def _emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    return builder.extract_element(_emit_partial_reduction(builder, vector, combine, 1), _INT32_TYPE(0))


@define_primitive(lambda vector: Vector(vector.dtype, 4))
def reduce_to_four_sums(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Return the four sums of the float lanes whose indices are equal modulo 4."""
    return _emit_partial_reduction(builder, vector, builder.fadd, 4)


@define_primitive(lambda vector: vector.dtype)
def reduce_sum(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""
    is_integer = isinstance(signature.return_type, types.Integer)
    return _emit_reduction(builder, vector, builder.add if is_integer else builder.fadd)


@define_primitive(lambda vector: vector.dtype)
def reduce_max(context: Any, builder: Any, signature: Any, vector: Any) -> Any:
    """Return the maximum of the lanes."""
    value_type = signature.args[0]
    return _emit_reduction(
        builder,
        vector,
        lambda a, b: builder.select(_emit_greater_comparison(builder, value_type, a, b), a, b),
    )


@define_primitive(lambda scores, start, index_mask: Vector(types.int32, scores.n_lanes))
def pack_keys(context: Any, builder: Any, signature: Any, scores: Any, start: Any, index_mask: Any) -> Any:
    """Return int32 keys that sort like the positive `scores`, and are negative for negative scores.

    The bits in `index_mask` store the complement of `start` plus the lane index. The index of the maximum key
    is therefore ``~key & index_mask``, and ties resolve to the lowest index.
    """
    key_type, source_type = signature.return_type, signature.args[0]
    scores = emit_cast(context, builder, scores, source_type, Vector(types.float32, key_type.n_lanes))
    start = emit_cast(context, builder, start, signature.args[1], key_type)
    masked_score_bits = builder.or_(
        builder.bitcast(scores, start.type),
        emit_cast(context, builder, index_mask, signature.args[2], key_type),
    )
    return builder.xor(masked_score_bits, builder.add(start, _emit_lane_indices(key_type.n_lanes)))


@define_primitive(lambda key: types.float32 if key == types.int32 else None)
def unpack_score(context: Any, builder: Any, signature: Any, key: Any) -> Any:
    """Return the score packed in `key`, accurate to the bits above the index mask."""
    return builder.bitcast(key, ir.FloatType())
