"""Exact inner products of int16 and int8 values that are packed in 32-bit words, for each instruction set.

x86 multiplies unsigned by signed bytes, so atoms are stored with `INT8_BIAS` added, and each signed row has
corrections that cancel the bias. Without VNNI, x86 is fastest if it accumulates in 16 bits: each 32-bit lane
then has two sums, one for each byte pair of a word. These sums may wrap around, because they are exact modulo
2¹⁶, and the quantization bounds the total of each block by the Cauchy–Schwarz inequality.
"""

import platform
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir

from .cache import compile_to_assembly, get_cpu_features
from .jit import jit_inline
from .products import make_tile_multiplier
from .simd import (
    PANEL_BYTES,
    REGISTER_BYTES,
    SimdVector,
    broadcast_as,
    define_primitive,
    emit_call,
    emit_cast,
    emit_shuffle,
    load_panel,
    load_scalar,
)

_BYTE_DOT_PRODUCT_IR = """
define i32 @dot_bytes(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""

_CPU_FEATURES = get_cpu_features().split(",")
_HAS_AVX2 = "+avx2" in _CPU_FEATURES
_HAS_VNNI = ("+avx512vnni" if PANEL_BYTES == 256 else "+avxvnni") in _CPU_FEATURES
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
# On Arm, the CPU name can imply the instruction without a feature flag, so query the code generator.
_HAS_SDOT = _IS_ARM and "sdot" in compile_to_assembly(_BYTE_DOT_PRODUCT_IR)

USES_INT16_SUMS = _HAS_AVX2 and not _HAS_VNNI
"""Whether int8 products accumulate in 16 bits, which restricts the range of the quantized values."""
INT8_MULTIPLY_ADDS_PER_FMA = 4.0 if _HAS_VNNI or _HAS_SDOT else 2.0 if USES_INT16_SUMS else 0.25
"""The int8 multiply-adds per instruction, relative to a float32 FMA. AVX2 needs a separate addition."""
HAS_FAST_INT8 = INT8_MULTIPLY_ADDS_PER_FMA > 1
"""Whether int8 products are faster than float32 products on this CPU."""
INT8_BIAS = 0 if _HAS_SDOT else 128
"""The offset that is added to int8 atoms. Arm's `sdot` multiplies two signed operands."""
WORDS_PER_BLOCK = 16
"""The number of words after which 16-bit sums are widened. Quantized rows are padded to whole blocks."""


def _emit_bitcast(builder: Any, vector: Any, bit_count: int) -> Any:
    """Reinterpret `vector` as a vector of integers with `bit_count` bits."""
    n_lanes = vector.type.count * vector.type.element.width // bit_count
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bit_count), n_lanes))


def _emit_splat(vector: Any, value: int) -> Any:
    """Return a constant of the type of `vector`, with `value` in each lane."""
    return ir.Constant(vector.type, [value] * vector.type.count)


def _define_word_operation(emit_operation: Callable[..., Any]) -> Any:
    """Return a primitive ``(a, b, sums)`` that applies `emit_operation` to each register of its operands.

    `a` and `b` are vectors of words, or single words that are broadcast.
    """
    lanes_per_register = 4 if _IS_ARM else REGISTER_BYTES // 4

    @define_primitive(lambda a, b, sums: sums)
    def emit_word_operation(context: Any, builder: Any, signature: Any, *arguments: Any) -> Any:
        operands = [
            emit_cast(context, builder, argument, argument_type, signature.return_type)
            for argument, argument_type in zip(arguments, signature.args, strict=True)
        ]
        registers = [
            emit_operation(
                builder,
                *(
                    emit_shuffle(builder, operand, range(lane, lane + lanes_per_register))
                    for operand in operands
                ),
            )
            for lane in range(0, signature.return_type.n_lanes, lanes_per_register)
        ]
        while len(registers) > 1:
            lane_order = range(2 * registers[0].type.count)
            registers = [
                emit_shuffle(builder, lower, lane_order, upper)
                for lower, upper in zip(registers[::2], registers[1::2], strict=True)
            ]
        return registers[0]

    return emit_word_operation


def _emit_int16_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    if not _HAS_AVX2:
        shift = _emit_splat(sums, 16)
        high_halves = [builder.ashr(words, shift) for words in (a, b)]
        low_halves = [builder.ashr(builder.shl(words, shift), shift) for words in (a, b)]
        return builder.add(sums, builder.add(builder.mul(*high_halves), builder.mul(*low_halves)))
    intrinsic_name = "avx512.pmaddw.d.512" if PANEL_BYTES == 256 else "avx2.pmadd.wd"
    operands = [_emit_bitcast(builder, words, 16) for words in (a, b)]
    return builder.add(sums, emit_call(builder, f"llvm.x86.{intrinsic_name}", sums.type, operands))


def _emit_byte_pair_products(builder: Any, atom_words: Any, signed_words: Any) -> Any:
    """Return the int16 dot product of each pair of adjacent bytes, which saturates on overflow."""
    intrinsic_name = "avx512.pmaddubs.w.512" if PANEL_BYTES == 256 else "avx2.pmadd.ub.sw"
    operands = [_emit_bitcast(builder, words, 8) for words in (atom_words, signed_words)]
    result_type = ir.VectorType(ir.IntType(16), 2 * atom_words.type.count)
    return emit_call(builder, f"llvm.x86.{intrinsic_name}", result_type, operands)


def _emit_int8_dot(builder: Any, atom_words: Any, signed_words: Any, sums: Any) -> Any:
    byte_operands = [_emit_bitcast(builder, words, 8) for words in (atom_words, signed_words)]
    if _HAS_SDOT:
        return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, [sums, *byte_operands])
    if _HAS_VNNI:
        operands = (
            byte_operands if llvmlite.binding.llvm_version_info[0] >= 22 else [atom_words, signed_words]
        )
        intrinsic_name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
        return emit_call(builder, intrinsic_name, sums.type, [sums, *operands])
    if USES_INT16_SUMS:
        pair_products = _emit_byte_pair_products(builder, atom_words, signed_words)
        return _emit_int16_dot(builder, pair_products, _emit_splat(pair_products, 1), sums)
    top_byte_shift = _emit_splat(sums, 24)
    for left_shift in (0, 8, 16, 24):
        a, b = (builder.shl(words, _emit_splat(sums, left_shift)) for words in (atom_words, signed_words))
        sums = builder.add(
            sums, builder.mul(builder.lshr(a, top_byte_shift), builder.ashr(b, top_byte_shift))
        )
    return sums


def _emit_wrapping_int8_dot(builder: Any, atom_words: Any, signed_words: Any, sums: Any) -> Any:
    pair_products = _emit_byte_pair_products(builder, atom_words, signed_words)
    return _emit_bitcast(builder, builder.add(_emit_bitcast(builder, sums, 16), pair_products), 32)


def _emit_corrected_int16_sums(builder: Any, block_sums: Any, corrections: Any, sums: Any) -> Any:
    int16_sums = builder.add(_emit_bitcast(builder, block_sums, 16), _emit_bitcast(builder, corrections, 16))
    return _emit_int16_dot(builder, int16_sums, _emit_splat(int16_sums, 1), sums)


dot_int16_pairs = _define_word_operation(_emit_int16_dot)
"""``(a, b, sums)``: add to each int32 sum the dot product of two words of two int16 values."""
dot_int8_quads = _define_word_operation(_emit_int8_dot)
"""``(atom_words, signed_words, sums)``: add to each int32 sum the dot product of two words of four bytes."""
accumulate_int8_quads = _define_word_operation(_emit_wrapping_int8_dot) if USES_INT16_SUMS else dot_int8_quads
"""A variant of `dot_int8_quads`. If `USES_INT16_SUMS`, each lane of `sums` is two wrapping int16 sums."""
_add_int16_sums = _define_word_operation(_emit_corrected_int16_sums)
"""``(block_sums, corrections, sums)``: add both corrected int16 sums of each lane to its int32 sum."""


@jit_inline
def _accumulate_signed_panel(signed_words: SimdVector, atom_word: int, sums: SimdVector) -> SimdVector:
    return accumulate_int8_quads(atom_word, signed_words, sums)


@jit_inline
def _add_int32_sums(block_sums: SimdVector, corrections: SimdVector, sums: SimdVector) -> SimdVector:
    return sums + block_sums + corrections


def _make_int8_tile_multiplier(multiply_add: Any, load_corrections: Any) -> Any:
    """Return the microkernel of an int8 matrix product.

    `load_corrections` loads the bias corrections of the signed operand.
    """
    multiply_block = make_tile_multiplier(multiply_add)
    add_block_sums = _add_int16_sums if USES_INT16_SUMS else _add_int32_sums

    @jit_inline
    def multiply_int8_tile(
        rows: np.ndarray,
        row_offsets: Any,
        panel: np.ndarray,
        base_offset: int,
        stride: int,
        n_words: int,
        prefetch_distance: int,
        corrections: np.ndarray,
        correction_offsets: Any,
        correction_stride: int,
    ) -> Any:
        """Return the unbiased int32 products of six rows with all columns of `panel`.

        Correction k of row i is at correction_offsets[i] + k·correction_stride. Correction 0 applies to the
        whole row, and correction 1 + b to the int16 sums of block b.
        """
        sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = broadcast_as(0, load_panel(panel, 0))
        block_size = WORDS_PER_BLOCK if USES_INT16_SUMS else n_words
        for block in range(n_words // WORDS_PER_BLOCK if USES_INT16_SUMS else 1):
            start, offset = block * block_size, (block + USES_INT16_SUMS) * correction_stride
            block_sums = multiply_block(
                rows, row_offsets, panel, base_offset, stride, start, start + block_size, prefetch_distance
            )
            sums0 = add_block_sums(
                block_sums[0], load_corrections(corrections, correction_offsets[0] + offset), sums0
            )
            sums1 = add_block_sums(
                block_sums[1], load_corrections(corrections, correction_offsets[1] + offset), sums1
            )
            sums2 = add_block_sums(
                block_sums[2], load_corrections(corrections, correction_offsets[2] + offset), sums2
            )
            sums3 = add_block_sums(
                block_sums[3], load_corrections(corrections, correction_offsets[3] + offset), sums3
            )
            sums4 = add_block_sums(
                block_sums[4], load_corrections(corrections, correction_offsets[4] + offset), sums4
            )
            sums5 = add_block_sums(
                block_sums[5], load_corrections(corrections, correction_offsets[5] + offset), sums5
            )
        return sums0, sums1, sums2, sums3, sums4, sums5

    return multiply_int8_tile


multiply_int16_tile = make_tile_multiplier(dot_int16_pairs)
multiply_rows_by_atom_panel = _make_int8_tile_multiplier(accumulate_int8_quads, load_scalar)
multiply_atoms_by_signed_panel = _make_int8_tile_multiplier(_accumulate_signed_panel, load_panel)
