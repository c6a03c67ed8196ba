"""The elastic net with dense codes, by a semismooth Newton method on the residual.

The active-set solver takes k³ operations for a support of k atoms, and a ridge term lets k far exceed the
number of features. With a ridge term, the code is a function of the residual r:
``w = soft_threshold(atoms·r, threshold) / ridge``. The residual minimizes the convex, piecewise quadratic
function ``½‖r‖² − x·r + ½·Σ ridge·w²``, which has only one unknown per feature.
"""

import numpy as np
from scipy.sparse import csr_array, vstack

from .._parallel import limit_blas_threads, parallel_map, raise_if_cancelled
from ..problems.penalties import ElasticNetPenalty
from .batch import Batch
from .certification import certify_codes
from .codes import CsrCodes
from .normalization import NormalizedLasso
from .plan import Solution, Step, defer_unconverged

_MAX_ITERATIONS = 100
"""The maximum number of Newton iterations, which guarantees termination despite rounding errors."""
_STEP_TOL = 1e-10
"""The tolerance on the Newton step's norm, relative to the residual's norm.

Convergence also requires the signs of the coefficients to be unchanged.
"""
_MAX_LINE_SEARCH_ITERATIONS = 50
"""The maximum number of line search iterations. 50 bisections reach float64 resolution."""
_LINE_SEARCH_TOL = 1e-3
"""The line search stops when the directional derivative falls to this fraction of its initial value."""


def solve_by_newton(
    batch: Batch, problem: NormalizedLasso, step: Step, warm_start: CsrCodes | None
) -> Solution:
    """Solve each signal from the zero residual. Defer the signals that fail the reference certificate."""
    inverse_norms, lams = batch.atoms.inverse_norms, problem.compute_lams(batch.norms)
    unit_atoms = batch.atoms.atoms * inverse_norms[:, None]
    ridge = np.where(inverse_norms > 0, problem.penalty.l2, 1.0)

    def solve_row(signal_index: int) -> csr_array:
        feature_selector = slice(None) if batch.observed is None else batch.observed[signal_index]
        l1_penalty = problem.penalty._replace(alpha=lams[signal_index], l2=0.0)
        code = _minimize_dual(
            batch.rows[signal_index, feature_selector] / batch.norms[signal_index],
            unit_atoms[:, feature_selector],
            l1_penalty,
            ridge,
        )
        return csr_array((code * inverse_norms * batch.norms[signal_index]).astype(batch.atoms.dtype)[None])

    with limit_blas_threads():
        codes = vstack(parallel_map(solve_row, range(len(batch)), batch.n_threads), format="csr")
    report = batch.allocate_report()
    report.gap[:], report.residual_norm[:] = certify_codes(batch, problem, codes)
    report.converged[:] = report.gap <= problem.tol
    return defer_unconverged(CsrCodes.from_scipy(codes, is_in_range=False), report)


def _minimize_dual(
    signal: np.ndarray, atoms: np.ndarray, l1_penalty: ElasticNetPenalty, ridge: np.ndarray
) -> np.ndarray:
    """Return the code of one unit signal on unit atoms."""
    # Precompute `thresholds`, which is invariant in the line search loop.
    soft_threshold = l1_penalty._replace(alpha=l1_penalty.thresholds, weights=None).prox
    residual = np.zeros_like(signal)
    correlations, code = np.zeros((2, len(atoms)))
    for _ in range(_MAX_ITERATIONS):
        raise_if_cancelled()
        support = np.flatnonzero(code)
        active_atoms = atoms[support]
        negative_gradient = signal - residual - code[support] @ active_atoms
        direction = _solve_hessian_system(active_atoms / np.sqrt(ridge[support, None]), negative_gradient)
        correlation_rates = atoms @ direction
        # The directional derivative is increasing and piecewise linear. Find its zero by safeguarded Newton
        # steps.
        min_step_size, max_step_size, step_size, initial_slope = (
            0.0,
            np.inf,
            1.0,
            -float(negative_gradient @ direction),
        )
        for _ in range(_MAX_LINE_SEARCH_ITERATIONS):
            trial_code = soft_threshold(correlations + step_size * correlation_rates) / ridge
            slope = (
                initial_slope
                + step_size * float(direction @ direction)
                + float(correlation_rates @ (trial_code - code))
            )
            if abs(slope) <= _LINE_SEARCH_TOL * abs(initial_slope):
                break
            min_step_size, max_step_size = (
                (step_size, max_step_size) if slope < 0 else (min_step_size, step_size)
            )
            step_size -= slope / (direction @ direction + (correlation_rates**2 / ridge) @ (trial_code != 0))
            if not min_step_size < step_size < max_step_size:
                step_size = (min_step_size + min(max_step_size, 4 * min_step_size + 4)) / 2
        residual = residual + step_size * direction
        correlations = atoms @ residual
        previous_code, code = code, soft_threshold(correlations) / ridge
        has_same_signs = np.array_equal(np.sign(previous_code), np.sign(code))
        if has_same_signs and np.linalg.norm(direction) <= _STEP_TOL * np.linalg.norm(residual):
            break
    return code


def _solve_hessian_system(scaled_atoms: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Return ``(I + AᵀA)⁻¹·rhs`` for A = `scaled_atoms`, via the smaller Gram matrix (Woodbury identity)."""
    import scipy.linalg  # slow to import

    is_tall = scaled_atoms.shape[0] >= scaled_atoms.shape[1]
    gram = scaled_atoms.T @ scaled_atoms if is_tall else scaled_atoms @ scaled_atoms.T
    if len(gram) == 0:
        return rhs
    gram.flat[:: len(gram) + 1] += 1 + 1e-15 * gram.trace()
    cholesky_factor = scipy.linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
    solution: np.ndarray = scipy.linalg.cho_solve(
        cholesky_factor, rhs if is_tall else scaled_atoms @ rhs, check_finite=False
    )
    return solution if is_tall else rhs - solution @ scaled_atoms
