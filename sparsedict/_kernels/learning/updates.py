"""Batch statistics for the online update, and block coordinate descent on the atoms."""

from typing import Any

import numpy as np

from ..jit import jit_inline, jit_kernel
from ..products import compute_norm, dot_row
from ..simd import (
    FEATURE_ALIGNMENT,
    SimdVector,
    broadcast_as,
    count_lanes,
    fma,
    load16,
    load_256_bytes,
    load_scalar,
    store_vector,
)
from .coefficients import add_row_multiple, compute_shrunk_correlation


def _make_gradient_accumulator(load: Any) -> Any:
    """Return an inline function specialized for the SIMD vector width that `load` reads."""

    @jit_inline
    def accumulate_gradient(
        residual: SimdVector,
        feature_start: int,
        indices: np.ndarray,
        nonzero_coefficients: np.ndarray,
        atoms: np.ndarray,
        negative_gradient: np.ndarray,
    ) -> None:
        """Compute r = x − wD on one SIMD vector of features, and add w[atom]·r to each used atom's row."""
        for i in range(len(nonzero_coefficients)):
            residual = fma(
                load(atoms, indices[i] * atoms.shape[1] + feature_start), -nonzero_coefficients[i], residual
            )
        for i in range(len(nonzero_coefficients)):
            offset = indices[i] * atoms.shape[1] + feature_start
            store_vector(
                negative_gradient,
                offset,
                fma(residual, nonzero_coefficients[i], load(negative_gradient, offset)),
            )

    return accumulate_gradient


_accumulate_wide_vector, _accumulate_narrow_vector = (
    _make_gradient_accumulator(load_256_bytes),
    _make_gradient_accumulator(load16),
)


@jit_kernel
def add_negative_gradient(
    indptr: np.ndarray,
    indices: np.ndarray,
    nonzero_coefficients: np.ndarray,
    signals: np.ndarray,
    atoms: np.ndarray,
    start: int,
    stop: int,
    should_clear: bool,
    tail_buffer: np.ndarray,
    negative_gradient: np.ndarray,
) -> None:
    """Add each atom's Σ w·residual to `negative_gradient`, for features `start` to `stop`.

    With `should_clear`, these columns of `negative_gradient` and their padding are set to zero first.
    `tail_buffer` has one wide SIMD vector of zeros, in which the last features of a signal are padded.
    """
    zero_vector = broadcast_as(0, load16(atoms, 0))
    for atom_index in range(len(atoms) if should_clear else 0):
        for feature_start in range(start, stop, FEATURE_ALIGNMENT):
            store_vector(negative_gradient, atom_index * atoms.shape[1] + feature_start, zero_vector)
    vector_width = count_lanes(load_256_bytes(atoms, 0))
    tail_start = stop - (stop - start) % vector_width
    for row_index in range(len(signals)):
        signal, support, coefficients = (
            signals[row_index],
            indices[indptr[row_index] : indptr[row_index + 1]],
            nonzero_coefficients[indptr[row_index] : indptr[row_index + 1]],
        )
        for feature_start in range(start, tail_start, vector_width):
            _accumulate_wide_vector(
                load_256_bytes(signal, feature_start),
                feature_start,
                support,
                coefficients,
                atoms,
                negative_gradient,
            )
        for i in range(stop - tail_start):
            tail_buffer[i] = load_scalar(signal, tail_start + i)
        for feature_start in range(tail_start, stop, FEATURE_ALIGNMENT):
            _accumulate_narrow_vector(
                load16(tail_buffer, feature_start - tail_start),
                feature_start,
                support,
                coefficients,
                atoms,
                negative_gradient,
            )


@jit_kernel
def add_usage(
    indptr: np.ndarray,
    indices: np.ndarray,
    nonzero_coefficients: np.ndarray,
    usage: np.ndarray,
    curvature: np.ndarray,
) -> None:
    """Add each atom's Σ w² to `usage`, and its Σ |w|·‖code‖₁ to `curvature`."""
    for row_index in range(len(indptr) - 1):
        l1_norm = 0.0
        for nonzero_index in range(indptr[row_index], indptr[row_index + 1]):
            l1_norm += abs(load_scalar(nonzero_coefficients, nonzero_index))
        for nonzero_index in range(indptr[row_index], indptr[row_index + 1]):
            atom_index, coefficient = (
                np.uint64(load_scalar(indices, nonzero_index)),
                load_scalar(nonzero_coefficients, nonzero_index),
            )
            usage[atom_index] += coefficient * coefficient
            curvature[atom_index] += abs(coefficient) * l1_norm


@jit_kernel
def add_and_normalize(
    atoms: np.ndarray, increments: np.ndarray, factors: np.ndarray, positive: bool, out: np.ndarray
) -> None:
    """Write ``atoms + factors·increments`` to `out` at unit norm. A zero result keeps the old atom."""
    for row_index in range(len(out)):
        old_atom, increment, new_atom, factor = (
            atoms[row_index],
            increments[row_index],
            out[row_index],
            factors[row_index],
        )
        for i in range(len(new_atom)):
            new_atom[i] = old_atom[i] + factor * increment[i]
        if not _try_normalize(new_atom, positive):
            for i in range(len(new_atom)):
                new_atom[i] = old_atom[i]


@jit_kernel
def normalize_rows(rows: np.ndarray, positive: bool, out: np.ndarray, is_zero: np.ndarray) -> None:
    """Write `rows` to `out` at unit norm, clipped at zero if `positive`. Mark zero results in `is_zero`."""
    for row_index in range(len(out)):
        row, unit_row = rows[row_index], out[row_index]
        for i in range(len(unit_row)):
            unit_row[i] = row[i]
        is_zero[row_index] = not _try_normalize(unit_row, positive)


@jit_inline
def _try_normalize(vector: np.ndarray, positive: bool) -> bool:
    """Scale `vector` to unit norm, after clipping it at zero if `positive`. Return False if it is zero."""
    if positive:
        for i in range(len(vector)):
            vector[i] = max(vector[i], 0)
    vector_norm = compute_norm(vector)
    inverse_norm = 1.0 / vector_norm if vector_norm > 0 else 0.0
    for i in range(len(vector)):
        vector[i] *= inverse_norm
    return vector_norm > 0


@jit_kernel
def update_atoms(
    atoms: np.ndarray,
    start: int,
    stop: int,
    indptr: np.ndarray,
    signal_indices: np.ndarray,
    nonzero_coefficients: np.ndarray,
    residuals: np.ndarray,
    usage: np.ndarray,
    update_coefficients: bool,
    alpha: float,
    positive: bool,
    over_relaxation: float,
    workspace: np.ndarray,
) -> None:
    """Run block coordinate descent on atoms `start` to `stop`, and update `residuals` accordingly.

    The codes are in CSC format. The optimal unit-norm atom is parallel to ``usage·atom + Σ w·residual``,
    where `usage` is Σw² over earlier batches and this one. The step is extended by the fraction
    `over_relaxation`, if that still lowers the objective. With `update_coefficients`, as in K-SVD, the
    atom's coefficients then become its correlations with the residuals, soft-thresholded by `alpha`.

    For complex `nonzero_coefficients`, `atoms` and `residuals` are real views, and the sums use conj(w).
    """
    direction, minimizer, relaxed_atom = workspace[0], workspace[1], workspace[2]
    for atom_index in range(start, stop):
        old_atom = atoms[atom_index]
        for nonzero_index in range(indptr[atom_index], indptr[atom_index + 1]):
            coefficient = nonzero_coefficients[nonzero_index]
            usage[atom_index] += (coefficient * coefficient.conjugate()).real
        direction[:] = 0
        add_row_multiple(direction, usage[atom_index], atoms, atom_index)
        for nonzero_index in range(indptr[atom_index], indptr[atom_index + 1]):
            conjugate = nonzero_coefficients[nonzero_index].conjugate()
            add_row_multiple(direction, conjugate, residuals, signal_indices[nonzero_index])
        for i in range(len(minimizer)):
            minimizer[i] = direction[i]
        if not _try_normalize(minimizer, positive):
            continue
        for i in range(len(minimizer)):
            relaxed_atom[i] = minimizer[i] + over_relaxation * (minimizer[i] - old_atom[i])
        new_atom = (
            relaxed_atom
            if _try_normalize(relaxed_atom, positive)
            and dot_row(direction, 0, relaxed_atom) > dot_row(direction, 0, old_atom)
            else minimizer
        )
        for nonzero_index in range(indptr[atom_index], indptr[atom_index + 1]):
            residual = residuals[signal_indices[nonzero_index]]
            old_coefficient = nonzero_coefficients[nonzero_index]
            add_row_multiple(residual, old_coefficient, atoms, atom_index)
            new_coefficient = old_coefficient
            if update_coefficients:
                new_coefficient = compute_shrunk_correlation(residual, new_atom, alpha, old_coefficient)
            add_row_multiple(residual, -new_coefficient, new_atom, 0)
        for i in range(len(new_atom)):
            old_atom[i] = new_atom[i]
