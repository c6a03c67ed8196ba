"""The reference certificate: the lasso's duality gap in plain NumPy, independent of the kernels."""

import numpy as np
from scipy.sparse import csr_array

from .._arrays import compute_safe_reciprocal
from .penalties import ElasticNetPenalty

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def compute_relative_gaps(
    signals: np.ndarray,
    observed_mask: np.ndarray,
    atoms: np.ndarray,
    codes: np.ndarray,
    penalty: ElasticNetPenalty,
    *,
    min_objective: float,
    orthogonality_tol: float,
    float32_tol: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each code's relative duality gap and residual norm.

    Parameters
    ----------
    signals, observed_mask, atoms, codes : ndarray
        Dense arrays. Signals and atoms have unit norm, and signals are zero where not observed.
    penalty : ElasticNetPenalty
        The penalty, whose `alpha` is a column with one entry per signal and `weights` has one entry per atom.
    min_objective : float
        The lower limit of the gap's denominator.
    orthogonality_tol : float
        The largest correlation of an unpenalized atom with a feasible dual point, per unit of code norm.
    float32_tol : float or None
        The gap tolerance of codes that were rounded to float32. If a gap exceeds it only because of the
        rounding, the dual point is computed from the unrounded code.
    """
    residuals = (signals - csr_array(codes) @ atoms) * observed_mask
    squared_errors = (residuals**2).sum(axis=1)
    primal_objectives = 0.5 * squared_errors + penalty.value(codes)
    dual_objectives, violations = _compute_dual_objectives(
        signals, residuals, atoms, codes, penalty, orthogonality_tol
    )
    if float32_tol is not None:
        rounding_errors = _FLOAT32_EPSILON * (abs(codes).sum(axis=1) + (abs(codes) * penalty.l2).max(axis=1))
        kkt_errors = np.where(codes != 0, abs(violations), violations).max(axis=1)
        for i in np.flatnonzero(
            (kkt_errors <= rounding_errors)
            & (primal_objectives - dual_objectives > float32_tol * primal_objectives)
        ):
            row_penalty = penalty._replace(alpha=np.ravel(penalty.alpha)[i])
            unrounded_objective = _compute_unrounded_dual_objective(
                signals[i], residuals[i], observed_mask[i], atoms, codes[i], row_penalty, orthogonality_tol
            )
            dual_objectives[i] = max(dual_objectives[i], unrounded_objective)
    absolute_gaps = np.maximum(primal_objectives - np.maximum(dual_objectives, 0), 0)
    gaps = np.divide(
        absolute_gaps,
        np.maximum(primal_objectives, min_objective),
        out=absolute_gaps,
        where=np.isfinite(primal_objectives),
    )
    return gaps, np.sqrt(squared_errors)


def _compute_dual_objectives(
    signals: np.ndarray,
    residuals: np.ndarray,
    atoms: np.ndarray,
    codes: np.ndarray,
    penalty: ElasticNetPenalty,
    orthogonality_tol: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the dual objective at the rescaled residuals, and each atom's violation of its threshold."""
    correlations = residuals @ atoms.T - penalty.l2 * codes
    thresholds = penalty.thresholds
    violations = penalty.compute_correlation_magnitudes(correlations) - thresholds
    dual_scale = 1 / np.maximum(penalty.dual_norm(correlations), 1)
    # If an unpenalized atom is correlated with the residual, the only feasible scale is zero.
    unpenalized_violations = violations.max(axis=-1, initial=0, where=thresholds == 0)
    dual_scale = dual_scale * (unpenalized_violations <= orthogonality_tol * (1 + abs(codes).sum(axis=-1)))
    squared_norms = (residuals**2).sum(axis=-1) + (penalty.l2 * codes**2).sum(axis=-1)
    return dual_scale * ((signals * residuals).sum(axis=-1) - 0.5 * dual_scale * squared_norms), violations


def _compute_unrounded_dual_objective(
    signal: np.ndarray,
    residual: np.ndarray,
    observed_mask: np.ndarray,
    atoms: np.ndarray,
    code: np.ndarray,
    penalty: ElasticNetPenalty,
    orthogonality_tol: float,
) -> float:
    """Return the dual objective for one code that is optimal except for its rounding to float32."""
    if np.any(penalty.l2):
        # With a ridge term every residual is feasible, and the dual has a quadratic term in the violations.
        violations = penalty._replace(l2=0.0).prox(atoms @ residual)
        penalty_conjugate = violations**2 @ compute_safe_reciprocal(np.asarray(penalty.l2))
        return float(signal @ residual - 0.5 * (residual @ residual + penalty_conjugate))
    # One Newton step on the support recovers the unrounded coefficients.
    support, unrounded_code = np.flatnonzero(code), code.copy()
    active_atoms = atoms[support] * observed_mask
    gradient = active_atoms @ residual - (penalty.thresholds * np.sign(code))[support]
    unrounded_code[support] += np.linalg.lstsq(active_atoms @ active_atoms.T, gradient, rcond=None)[0]
    residual = (signal - unrounded_code @ atoms) * observed_mask
    return float(
        _compute_dual_objectives(signal, residual, atoms, unrounded_code, penalty, orthogonality_tol)[0]
    )
