"""The reference certificate of the group, joint and complex lasso, independent of the kernels."""

import numpy as np
from scipy.sparse import csr_array

from .group_penalty import GroupPenalty

_ORTHOGONALITY_TOLERANCE = 1e-12
"""The maximum correlation of an unpenalized unit atom with a feasible dual point, per unit of signal norm."""
_DUAL_NORM_BISECTIONS = 50
"""The number of bisection steps for the sparse group lasso's dual norm, which reaches float64 precision."""


def compute_group_gaps(
    signals: np.ndarray,
    atoms: np.ndarray,
    codes: csr_array,
    penalty: GroupPenalty,
    row_boundaries: np.ndarray,
    min_relative_objective: float,
) -> np.ndarray:
    """Return the relative duality gap of each group of rows between consecutive `row_boundaries`.

    The gap's denominator is at least `min_relative_objective` times the group's squared signal norm.
    """

    def sum_products(left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
        """Return the real inner product of two matrices over each signal group."""
        return np.add.reduceat(np.vecdot(left_rows, right_rows).real, row_boundaries[:-1])

    dense_codes, residuals = codes.toarray(), signals - codes @ atoms
    sq_signal_norms, sq_errors = sum_products(signals, signals), sum_products(residuals, residuals)
    penalties = np.add.reduceat(penalty.evaluate_sparse(codes, row_boundaries), row_boundaries[:-1])
    primal_objectives = 0.5 * sq_errors + penalties

    is_unpenalized = (penalty.weights == 0) & (penalty.l1 == 0)
    if is_unpenalized.any() and not penalty.l2:
        atom_mask = is_unpenalized[penalty.group_indices]
        is_active = dense_codes[:, atom_mask] != 0 if penalty.positive else None
        residuals = _remove_span(residuals, atoms[atom_mask], is_active)
    correlations = residuals @ atoms.conj().T
    # The ridge term is a squared error on additional features, whose residual is −sqrt(l2)·w.
    gradients = correlations - penalty.l2 * dense_codes
    group_scales = np.sqrt(np.bincount(penalty.group_indices, np.vecdot(atoms, atoms).real))
    max_excesses = _ORTHOGONALITY_TOLERANCE * np.outer(np.sqrt(sq_signal_norms), group_scales)
    dual_scales = _compute_dual_scales(gradients, penalty, row_boundaries, max_excesses)
    sq_norms = sum_products(residuals, residuals) + penalty.l2 * sum_products(dense_codes, dense_codes)
    signal_products = sum_products(signals, residuals)
    dual_objectives = np.maximum(dual_scales * (signal_products - 0.5 * dual_scales * sq_norms), 0)
    if penalty.l2:
        # With a ridge term every residual is also feasible without scaling, at a quadratic cost.
        sq_violations = np.maximum(penalty.compute_excesses(correlations, row_boundaries), 0) ** 2
        unscaled_objectives = signal_products - 0.5 * (sq_errors + sq_violations.sum(axis=1) / penalty.l2)
        dual_objectives = np.maximum(dual_objectives, unscaled_objectives)

    denominators = np.maximum(primal_objectives, min_relative_objective * sq_signal_norms)
    gaps = np.maximum(primal_objectives - dual_objectives, 0) / np.where(denominators > 0, denominators, 1)
    if penalty.positive:
        gaps[np.logical_or.reduceat((dense_codes < 0).any(axis=1), row_boundaries[:-1])] = np.inf
    return np.asarray(gaps)


def _remove_span(residuals: np.ndarray, atoms: np.ndarray, is_active: np.ndarray | None) -> np.ndarray:
    """Return `residuals` minus their projections on `atoms`, or on the atoms in each row of `is_active`."""
    if is_active is not None:
        row_pairs = zip(residuals, is_active, strict=True)
        return np.vstack([_remove_span(residual[None], atoms[mask], None) for residual, mask in row_pairs])
    atom_norms = np.linalg.norm(atoms, axis=1, keepdims=True)
    unit_atoms = atoms / np.where(atom_norms > 0, atom_norms, 1)
    return np.asarray(residuals - np.linalg.lstsq(unit_atoms.T, residuals.T)[0].T @ unit_atoms)


def _compute_dual_scales(
    gradients: np.ndarray,
    penalty: GroupPenalty,
    row_boundaries: np.ndarray,
    max_unpenalized_excesses: np.ndarray,
) -> np.ndarray:
    """Return, for each signal group, the largest factor up to 1 that makes `gradients` dual feasible."""
    excesses = penalty.compute_excesses(gradients, row_boundaries)
    total_thresholds = penalty.alpha * penalty.weights + penalty.l1
    is_penalized = total_thresholds > 0
    # This bound on the dual norm is exact without an ℓ1 term.
    dual_norms = 1 + (excesses[:, is_penalized] / total_thresholds[is_penalized]).max(axis=1, initial=0)
    min_dual_norms = np.ones_like(dual_norms)
    for _ in range(_DUAL_NORM_BISECTIONS if penalty.l1 else 0):
        midpoints = 0.5 * (min_dual_norms + dual_norms)
        scaled_gradients = gradients / np.repeat(midpoints, np.diff(row_boundaries))[:, None]
        is_feasible = (penalty.compute_excesses(scaled_gradients, row_boundaries) <= 0).all(axis=1)
        min_dual_norms = np.where(is_feasible, min_dual_norms, midpoints)
        dual_norms = np.where(is_feasible, midpoints, dual_norms)
    is_orthogonal = (is_penalized | (excesses <= max_unpenalized_excesses)).all(axis=1)
    return np.asarray(is_orthogonal / dual_norms)
