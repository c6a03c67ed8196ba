"""Forward selection and backward elimination on one support, through the inverse of its Gram matrix.

The Gram matrix is that of the int16 atoms. Its entries are exact integer sums, so it is positive
semidefinite, and equal atoms have equal gains.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..integer_products import dot_int16_pairs
from ..jit import jit_function, jit_inline
from ..problem import OmpStoppingCriteria
from ..products import add_scaled_row, dot_row
from ..simd import (
    broadcast_as,
    count_lanes,
    load_register,
    load_scalar,
    prefetch_element,
    reduce_sum,
)
from ..ties import compute_tie_cutoff, get_tie_tolerance
from .candidates import MultipassAtoms

_INT16_PRODUCT_SCALE = 1 / 32767**2
"""Converts the integer product of two int16 rows to the product of the unit rows."""
_MIN_ORTHOGONAL_SQ_NORM = 1e-4
"""The minimum squared distance of a selectable atom from the support's span, due to int16 resolution."""
_MIN_RELATIVE_GAIN = 1e-7
"""A gain below this fraction of the squared error at the start of a pass may be int16 quantization error."""
_INT16_EPSILON = 2**-17
"""The typical error of an int16 product of unit vectors. It replaces machine epsilon in the tie tolerance."""
_NEGLIGIBLE_NORM_EPSILONS = 8
"""A component of a unit signal whose norm is at most this multiple of epsilon is rounding error."""


class Support(NamedTuple):
    """One signal's selected atoms. `coefficients` and `inverse_gram` are zero beyond the support's size."""

    atoms: np.ndarray
    coefficients: np.ndarray
    inverse_gram: np.ndarray


class SelectionBuffers(NamedTuple):
    """The workspace of forward selection, with one entry per candidate unless specified otherwise."""

    candidates: np.ndarray  # atom indices in ascending order
    correlations: np.ndarray  # the candidates' correlations with the residual
    orthogonal_sq_norms: np.ndarray  # the squared norms of the components orthogonal to the support
    gains: np.ndarray
    candidate_row: np.ndarray
    cross_gram: np.ndarray  # one row per support atom: its products with the candidates
    support_products: np.ndarray  # one entry per support atom
    support_weights: np.ndarray  # inverse_gram·support_products


@jit_inline
def get_negligible_norm(criteria: OmpStoppingCriteria) -> float:
    """Return the norm up to which a component of a unit signal is rounding error."""
    return _NEGLIGIBLE_NORM_EPSILONS * criteria.epsilon


@jit_inline
def _get_row_offsets(indices: np.ndarray, start: int, n_rows: int, stride: int) -> Any:
    """Return the offsets of the rows `indices[start:start + 4]`, repeating the last of the `n_rows` rows."""
    return (
        load_scalar(indices, start) * stride,
        load_scalar(indices, min(start + 1, n_rows - 1)) * stride,
        load_scalar(indices, min(start + 2, n_rows - 1)) * stride,
        load_scalar(indices, min(start + 3, n_rows - 1)) * stride,
    )


@jit_inline
def _accumulate_products(
    words: np.ndarray, row_offsets: Any, word_index: int, operand: Any, sums: Any
) -> Any:
    """Add the products of `operand` with four rows of `words`, at `word_index`, to the four `sums`."""
    return (
        dot_int16_pairs(load_register(words, row_offsets[0] + word_index), operand, sums[0]),
        dot_int16_pairs(load_register(words, row_offsets[1] + word_index), operand, sums[1]),
        dot_int16_pairs(load_register(words, row_offsets[2] + word_index), operand, sums[2]),
        dot_int16_pairs(load_register(words, row_offsets[3] + word_index), operand, sums[3]),
    )


@jit_inline
def _store_products(sums: Any, scale: float, out: np.ndarray, start: int) -> None:
    """Set `out[start:start + 4]` to `scale` times the totals of the four `sums`."""
    out[start], out[start + 1] = reduce_sum(sums[0]) * scale, reduce_sum(sums[1]) * scale
    out[start + 2], out[start + 3] = reduce_sum(sums[2]) * scale, reduce_sum(sums[3]) * scale


@jit_function
def _correlate_int16_row(
    row_words: np.ndarray, norm: float, words: np.ndarray, indices: np.ndarray, n_rows: int, out: np.ndarray
) -> None:
    """Set out[i] to the product of atom `indices[i]` with norm·row_words, and to 0 for i ≥ `n_rows`."""
    zero = broadcast_as(0, load_register(words, 0))
    for start in range(0, n_rows, 4):
        row_offsets, sums = _get_row_offsets(indices, start, n_rows, words.shape[1]), (zero, zero, zero, zero)
        for word_index in range(0, words.shape[1], count_lanes(zero)):
            sums = _accumulate_products(
                words, row_offsets, word_index, load_register(row_words, word_index), sums
            )
        _store_products(sums, norm * _INT16_PRODUCT_SCALE, out, start)
    out[n_rows:] = 0


@jit_function
def _compute_cross_gram(
    words: np.ndarray, support: Support, support_size: int, n_candidates: int, buffers: SelectionBuffers
) -> None:
    """Set `buffers.cross_gram[i, j]` to the product of support atom i with candidate j."""
    zero, n_words = broadcast_as(0, load_register(words, 0)), words.shape[1]
    for start in range(0, n_candidates, 4):
        row_offsets = _get_row_offsets(buffers.candidates, start, n_candidates, n_words)
        for i in range(0, support_size, 2):
            j = min(i + 1, support_size - 1)
            offset_i, offset_j = support.atoms[i] * n_words, support.atoms[j] * n_words
            # Each pair of support atoms prefetches one of the next four candidates.
            prefetch_offset = buffers.candidates[min(start + 4 + i // 2 % 4, n_candidates - 1)] * n_words
            sums_i = sums_j = (zero, zero, zero, zero)
            for word_index in range(0, n_words, count_lanes(zero)):
                prefetch_element(words, prefetch_offset + word_index)
                operand_i, operand_j = (
                    load_register(words, offset_i + word_index),
                    load_register(words, offset_j + word_index),
                )
                sums_i = _accumulate_products(words, row_offsets, word_index, operand_i, sums_i)
                sums_j = _accumulate_products(words, row_offsets, word_index, operand_j, sums_j)
            _store_products(sums_i, _INT16_PRODUCT_SCALE, buffers.cross_gram[i], start)
            _store_products(sums_j, _INT16_PRODUCT_SCALE, buffers.cross_gram[j], start)


@jit_function
def _combine_rows(rows: np.ndarray, weights: np.ndarray, n_rows: int, factor: float, out: np.ndarray) -> None:
    """Add factor·Σ weights[i]·rows[i] over the first `n_rows` rows to `out`."""
    for i in range(n_rows):
        add_scaled_row(out, factor * weights[i], rows, i)


@jit_function
def _add_outer_product(matrix: np.ndarray, support_size: int, factor: float, vector: np.ndarray) -> None:
    """Add factor·vector·vectorᵀ to the first `support_size` rows of `matrix`."""
    for i in range(support_size):
        add_scaled_row(matrix[i], factor * vector[i], vector, 0)


@jit_function
def correct_coefficients(support: Support, support_size: int, buffers: SelectionBuffers) -> float:
    """Add the least-squares fit of a residual to the coefficients. Returns the squared norm of that fit.

    `buffers.support_products` must contain the residual's products with the support atoms.
    """
    buffers.support_weights[:] = 0
    _combine_rows(support.inverse_gram, buffers.support_products, support_size, 1.0, buffers.support_weights)
    add_scaled_row(support.coefficients, 1.0, buffers.support_weights, 0)
    return dot_row(buffers.support_products, 0, buffers.support_weights)


@jit_function
def orthogonalize_candidates(
    residual_words: np.ndarray,
    residual_norm: float,
    support: Support,
    support_size: int,
    n_candidates: int,
    atoms: MultipassAtoms,
    buffers: SelectionBuffers,
) -> None:
    """Compute the candidates' `cross_gram`, `correlations` and `orthogonal_sq_norms` in `buffers`."""
    words, cross_gram, row = atoms.int16_words, buffers.cross_gram, buffers.candidate_row
    _compute_cross_gram(words, support, support_size, n_candidates, buffers)
    _correlate_int16_row(
        residual_words, residual_norm, words, buffers.candidates, n_candidates, buffers.correlations
    )
    # The coefficients were fitted in int16, so the exact residual is only nearly orthogonal to the support.
    _correlate_int16_row(
        residual_words, residual_norm, words, support.atoms, support_size, buffers.support_products
    )
    correct_coefficients(support, support_size, buffers)
    _combine_rows(cross_gram, buffers.support_weights, support_size, -1.0, buffers.correlations)
    for j in range(n_candidates):
        buffers.orthogonal_sq_norms[j] = atoms.int16_sq_norms[buffers.candidates[j]] * _INT16_PRODUCT_SCALE
    # Subtract the quadratic form of each column of cross_gram, from the lower triangle of inverse_gram.
    for i in range(support_size):
        row[:] = 0
        _combine_rows(cross_gram, support.inverse_gram[i], i, 2.0, row)
        add_scaled_row(row, support.inverse_gram[i, i], cross_gram, i)
        for j in range(n_candidates):
            buffers.orthogonal_sq_norms[j] -= row[j] * cross_gram[i, j]


@jit_inline
def _select_candidate(
    n_candidates: int, residual_norm: float, criteria: OmpStoppingCriteria, buffers: SelectionBuffers
) -> int:
    """Return the position of the candidate with the maximum gain, or −1 if all gains are negligible."""
    gains, sq_norms, correlations = buffers.gains, buffers.orthogonal_sq_norms, buffers.correlations
    for j in range(n_candidates):
        gain = correlations[j] * max(correlations[j], criteria.min_correlation) / sq_norms[j]
        gains[j] = gain if sq_norms[j] > _MIN_ORTHOGONAL_SQ_NORM else 0.0
    best_position, max_gain = (
        -1,
        max(_MIN_RELATIVE_GAIN * residual_norm**2, get_negligible_norm(criteria) ** 2),
    )
    for j in range(n_candidates):
        if gains[j] > max_gain:
            best_position, max_gain = j, gains[j]
    if best_position >= 0:
        cutoff = compute_tie_cutoff(max_gain, abs(correlations[best_position]), residual_norm, _INT16_EPSILON)
        for j in range(best_position):
            if gains[j] > cutoff:
                return j
    return best_position


@jit_function
def extend_support(
    support: Support,
    support_size: int,
    target_size: int,
    n_candidates: int,
    residual_norm: float,
    atoms: MultipassAtoms,
    criteria: OmpStoppingCriteria,
    buffers: SelectionBuffers,
) -> int:
    """Add candidates by order-recursive steps, up to `target_size` atoms. Returns the support's size."""
    words, cross_gram = atoms.int16_words, buffers.cross_gram
    weights, row = buffers.support_weights, buffers.candidate_row
    while support_size < target_size:
        position = _select_candidate(n_candidates, residual_norm, criteria, buffers)
        if position < 0:
            break
        atom, pivot = buffers.candidates[position], buffers.orthogonal_sq_norms[position]
        coefficient = buffers.correlations[position] / pivot
        # `weights` receives the coefficients, on the extended support, of the component of `atom` that is
        # orthogonal to the current support.
        weights[:] = 0
        for i in range(support_size):
            buffers.support_products[i] = cross_gram[i, position]
        _combine_rows(support.inverse_gram, buffers.support_products, support_size, -1.0, weights)
        support.atoms[support_size], weights[support_size] = atom, 1.0
        support_size += 1
        _add_outer_product(support.inverse_gram, support_size, 1 / pivot, weights)
        add_scaled_row(support.coefficients, coefficient, weights, 0)
        if support_size < target_size:
            _correlate_int16_row(
                words[atom], 1.0, words, buffers.candidates, n_candidates, cross_gram[support_size - 1]
            )
            row[:] = 0
            _combine_rows(cross_gram, weights, support_size, 1.0, row)
            for j in range(n_candidates):
                buffers.correlations[j] -= coefficient * row[j]
                buffers.orthogonal_sq_norms[j] -= row[j] * row[j] * (1 / pivot)
    return support_size


@jit_inline
def _remove_atom(support: Support, support_size: int, position: int, column: np.ndarray) -> None:
    """Remove the atom at `position` and refit the remaining atoms. The last atom moves to `position`."""
    inverse_gram, coefficients, last_position = support.inverse_gram, support.coefficients, support_size - 1
    for i in range(len(column)):
        column[i] = inverse_gram[position, i]
    add_scaled_row(coefficients, -coefficients[position] / column[position], column, 0)
    _add_outer_product(inverse_gram, support_size, -1 / column[position], column)
    support.atoms[position], coefficients[position] = (
        support.atoms[last_position],
        coefficients[last_position],
    )
    coefficients[last_position] = 0
    for i in range(support_size):
        inverse_gram[position, i] = inverse_gram[last_position, i]
        inverse_gram[last_position, i] = 0
    for i in range(last_position):
        inverse_gram[i, position] = inverse_gram[i, last_position]
        inverse_gram[i, last_position] = 0


@jit_function
def prune_support(
    support: Support,
    support_size: int,
    max_size: int,
    residual_norm: float,
    criteria: OmpStoppingCriteria,
    buffers: SelectionBuffers,
) -> int:
    """Remove atoms by backward elimination, down to at most `max_size`. Returns the support's size.

    Removing atom i raises the squared error by the square of its saliency, coefficients[i] divided by
    √inverse_gram[i, i]. An atom with a negligible saliency is always removed, as is a negative coefficient of
    a non-negative code. Among tied atoms, the lowest index is retained. The tie tolerance is relative to the
    `residual_norm` from which the coefficients were last corrected.
    """
    saliencies = buffers.support_products
    while support_size:
        min_saliency = math.inf
        for i in range(support_size):
            saliency = support.coefficients[i] / math.sqrt(support.inverse_gram[i, i])
            saliencies[i] = saliency if criteria.min_correlation == 0 else abs(saliency)
            min_saliency = min(min_saliency, saliencies[i])
        if support_size <= max_size and min_saliency > get_negligible_norm(criteria):
            break
        cutoff = min_saliency + min(get_tie_tolerance(_INT16_EPSILON) * residual_norm, abs(min_saliency))
        position, max_atom = 0, -1
        for i in range(support_size):
            if saliencies[i] <= cutoff and support.atoms[i] > max_atom:
                position, max_atom = i, support.atoms[i]
        _remove_atom(support, support_size, position, buffers.support_weights)
        support_size -= 1
    return support_size
