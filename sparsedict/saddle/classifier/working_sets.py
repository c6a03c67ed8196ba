"""The working-set method for sparse linear classifiers, on the data matrix or on a sketch of it.

The one-versus-rest problems of all classes are batched, so that they share each pass over the data.
"""

import numpy as np
from scipy.sparse.linalg import LinearOperator

from ..._parallel import parallel_map
from ..gamma import SEARCH_TOL, find_gamma
from ..operators import DatasetOperator, sketch_operator
from .columns import gather_columns
from .newton import BinaryProblem

_MIN_WORKING_SET_GROWTH = 200
"""A working set adds at most `max(_MIN_WORKING_SET_GROWTH, len(support))` features to the support."""
_MIN_REFIT_GROWTH = 150
"""The equivalent of `_MIN_WORKING_SET_GROWTH` for the working set that refines a sketched solution."""
_MIN_CANDIDATE_CORRELATION = 0.7
"""The minimum correlation of a candidate, relative to `alpha`. Other features rarely enter the support."""
_SUBPROBLEM_TOL_FACTOR = 0.5
"""The ratio of a subproblem's tolerance to `tol`. The subproblem's gap only estimates the full gap."""
_MAX_VIOLATOR_FRACTION = 0.05
"""The ratio of KKT violators to the support size above which a subproblem is solved inexactly."""
_INEXACT_GAP_FACTOR = 0.3
"""The tolerance of an inexact subproblem solve, relative to the current gap."""
_CONTINUATION_FACTOR = 0.2
"""The minimum ratio of a round's penalty to the largest correlation at the start of that round."""


def fit_problems(
    problems: list[BinaryProblem], X: LinearOperator, tol: float, max_rounds: int, n_threads: int
) -> tuple[np.ndarray, int]:
    """Solve `problems` on growing working sets until each gap over all features is at most `tol`.

    Return the gaps and the number of rounds.
    """
    subproblem_tol, target_alphas = _SUBPROBLEM_TOL_FACTOR * tol, [problem.alpha for problem in problems]
    for n_rounds in range(1, max_rounds + 2):
        correlations = _compute_correlations(problems, X)
        gaps = np.array(list(map(BinaryProblem.compute_gap, problems, correlations, strict=True)))
        unconverged_indices = np.flatnonzero(gaps > tol)
        if len(unconverged_indices) == 0 or n_rounds > max_rounds:
            break
        is_final = n_rounds == max_rounds
        working_sets, subproblem_tols = [], []
        for problem_index in unconverged_indices:
            problem, correlation = problems[problem_index], correlations[problem_index]
            if problem.needs_continuation and not is_final:
                problem.alpha = _choose_continuation_alpha(problem, correlation)
            is_intermediate = problem.alpha > target_alphas[problem_index]
            gap = problem.compute_gap(correlation) if is_intermediate else gaps[problem_index]
            working_sets.append(
                _select_working_set(problem, correlation, _MIN_WORKING_SET_GROWTH, _MIN_CANDIDATE_CORRELATION)
            )
            n_violators = np.count_nonzero((abs(correlation) > problem.alpha) & (problem.coefficients == 0))
            has_many_violators = n_violators > _MAX_VIOLATOR_FRACTION * np.count_nonzero(problem.coefficients)
            # Inexact solves increase `n_rounds`, and a `DatasetOperator` reads its file in every round.
            is_inexact = is_intermediate or (has_many_violators and not isinstance(X, DatasetOperator))
            subproblem_tols.append(max(subproblem_tol, _INEXACT_GAP_FACTOR * gap if is_inexact else 0.0))
        _solve_subproblems(
            [problems[i] for i in unconverged_indices], X, working_sets, subproblem_tols, n_threads, is_final
        )
        for problem, target_alpha in zip(problems, target_alphas, strict=True):
            problem.alpha = target_alpha
    return gaps, min(n_rounds, max_rounds)


def fit_from_sketch(
    problems: list[BinaryProblem],
    X: LinearOperator,
    R: np.ndarray,
    side: str,
    refine: str,
    tol: float,
    max_rounds: int,
    n_threads: int,
) -> tuple[np.ndarray, int, np.ndarray]:
    """Solve `problems` on the sketch of `X` by `R`, then refine them on `X` as `refine` specifies.

    Return the gaps (NaN unless `refine` is "certify"), the number of rounds, and γ_w of each problem.
    """
    sketch, alpha = sketch_operator(X, R, on_right=side == "features"), problems[0].alpha

    def solve_sketched_problems(gammas: np.ndarray, tol: float = SEARCH_TOL) -> np.ndarray:
        for problem, gamma in zip(problems, gammas, strict=True):
            problem.alpha = alpha + gamma
        fit_problems(problems, sketch, tol, max_rounds, n_threads)
        return _stack_duals(problems)

    gammas = find_gamma(
        solve_sketched_problems, _stack_duals(problems), sketch.right_factor, sketch.left_factor, side
    )
    if refine == "none":
        solve_sketched_problems(gammas, tol)
    for problem in problems:
        problem.alpha = alpha
    if refine != "none":
        working_sets = [
            _select_working_set(problem, correlation, _MIN_REFIT_GROWTH, min_correlation=0)
            for problem, correlation in zip(problems, _compute_correlations(problems, sketch), strict=True)
        ]
        subproblem_tols = [_SUBPROBLEM_TOL_FACTOR * tol] * len(problems)
        _solve_subproblems(problems, X, working_sets, subproblem_tols, n_threads, is_final=True)
    if refine == "certify":
        return *fit_problems(problems, X, tol, max_rounds, n_threads), gammas
    return np.full(len(problems), np.nan), 1, gammas


def _stack_duals(problems: list[BinaryProblem]) -> np.ndarray:
    return np.column_stack([problem.state.signed_dual for problem in problems])


def _compute_correlations(problems: list[BinaryProblem], X: LinearOperator) -> np.ndarray:
    """Return Xᵀ times each problem's signed dual, with shape (n_problems, n_features)."""
    if len(problems) == 1:
        return X.rmatvec(problems[0].state.signed_dual)[None]
    return X.rmatmat(_stack_duals(problems)).T


def _choose_continuation_alpha(problem: BinaryProblem, correlation: np.ndarray) -> float:
    """Return the next round's ℓ1 weight, at least `problem.alpha`, by the adaptive continuation of SpaRSA.

    On separable data with a small penalty, the Hessian omits the many samples that a Newton step moves inside
    the margin, and the line search accepts only short steps. A solution at a larger ℓ1 weight already has
    most of the omitted samples inside its margin. The ridge term also limits the step length, so
    `max_ridge_gradient` is subtracted from the weight.
    """
    max_ridge_gradient = problem.l2 * abs(problem.coefficients).max()
    return max(problem.alpha, float(_CONTINUATION_FACTOR * abs(correlation).max() - max_ridge_gradient))


def _select_working_set(
    problem: BinaryProblem, correlation: np.ndarray, min_growth: int, min_correlation: float
) -> np.ndarray:
    """Return the indices of the support and of the top candidates by absolute correlation.

    A candidate has a zero coefficient and `abs(correlation) > min_correlation * problem.alpha`.
    """
    support = np.flatnonzero(problem.coefficients)
    max_candidates = max(min_growth, len(support))
    is_candidate = (problem.coefficients == 0) & (abs(correlation) > min_correlation * problem.alpha)
    candidate_indices = np.flatnonzero(is_candidate)
    if len(candidate_indices) > max_candidates:
        candidate_ranking = np.argpartition(-abs(correlation[candidate_indices]), max_candidates)
        candidate_indices = candidate_indices[candidate_ranking[:max_candidates]]
    return np.sort(np.concatenate([support, candidate_indices]))


def _solve_subproblems(
    problems: list[BinaryProblem],
    X: LinearOperator,
    working_sets: list[np.ndarray],
    subproblem_tols: list[float],
    n_threads: int,
    is_final: bool,
) -> None:
    """Solve each problem on its working set, reading the columns of all working sets in one pass over `X`."""
    feature_indices = working_sets[0] if len(problems) == 1 else np.unique(np.concatenate(working_sets))
    columns, column_indices = gather_columns(X, feature_indices)

    def solve_subproblem(problem_index: int) -> None:
        union_indices = np.searchsorted(feature_indices, working_sets[problem_index])
        problems[problem_index].solve_subproblem(
            columns,
            column_indices[union_indices],
            working_sets[problem_index],
            subproblem_tols[problem_index],
            is_final,
        )

    parallel_map(solve_subproblem, range(len(problems)), n_threads)
