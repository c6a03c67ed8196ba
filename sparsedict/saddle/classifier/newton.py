"""Binary classification with the elastic net, solved on a working set by the proximal Newton method."""

import dataclasses
import math

import numpy as np

from ..._arrays import compute_safe_reciprocal
from ..._kernels.classifier.columns import FeatureColumns, combine_columns, correlate_columns
from ..._kernels.classifier.coordinate_descent import estimate_duality_gap
from ..._kernels.classifier.losses import LossState, evaluate_logistic, evaluate_squared_hinge
from ..._parallel import raise_if_cancelled
from ..functions import TINY, ElasticNet, LogisticConjugate, SquaredHingeConjugate
from .quadratic import QuadraticModel

LOSSES: dict[str, SquaredHingeConjugate | LogisticConjugate] = {
    "squared_hinge": SquaredHingeConjugate(),
    "logistic": LogisticConjugate(),
}
"""The convex conjugate of each loss."""

_MAX_NEWTON_STEPS = 100
"""The maximum number of proximal Newton steps on one working set."""
_MAX_WELL_CONDITIONED_STEPS = 25
"""The number of Newton steps after which the problem is marked as ill-conditioned for coordinate descent."""
_MIN_DAMPED_STEPS_FOR_CONTINUATION = 3
"""The minimum `n_damped_steps` at which continuation reduces the total number of Newton steps."""
_HESSIAN_REUSE_RATIO = 0.1
"""An explicit Hessian is reused while `gap < _HESSIAN_REUSE_RATIO * min(previous_gap, objective)`."""
_LINE_SEARCH_RTOL = 1e-14
"""The relative increase of the objective that the line search accepts as rounding error."""
_MIN_STEP_SIZE = 1e-15
"""The step size at which backtracking stops."""
_MAX_INTERCEPT_STEPS = 200
"""The maximum number of Newton steps on the intercept."""
_INTERCEPT_TOL = 1e-12
"""The tolerance on the intercept's gradient, relative to the ℓ1 norm of the weighted dual variables."""


@dataclasses.dataclass
class BinaryProblem:
    """The problem ``Σ sample_weight·loss(label·score) + alpha·‖w‖₁ + ½·l2·‖w‖²``, and its current iterate."""

    labels: np.ndarray  # ±1
    sample_weight: np.ndarray
    loss: str
    alpha: float
    l2: float
    fit_intercept: bool
    coefficients: np.ndarray
    intercept: float = 0.0
    is_ill_conditioned: bool = False  # True after coordinate descent or Newton's method converges slowly
    n_damped_steps: int = 0  # the number of Newton steps that the line search has shortened

    def __post_init__(self) -> None:
        self.state = LossState(*np.zeros((3, len(self.labels))))
        self._buffer = np.empty(len(self.labels))
        self._inverse_sample_weight = compute_safe_reciprocal(self.sample_weight)
        self._update_loss()
        self._optimize_intercept()

    @property
    def needs_continuation(self) -> bool:
        """Whether `n_damped_steps` has reached the threshold for continuation from a larger `alpha`."""
        return self.n_damped_steps >= _MIN_DAMPED_STEPS_FOR_CONTINUATION

    def _update_loss(self) -> None:
        """Recompute `total_loss` and the derivatives in `state` from the scores."""
        if self.loss == "logistic":
            exponentials = np.exp(np.copysign(self.state.scores, -1, out=self._buffer), out=self._buffer)
            self.total_loss = evaluate_logistic(self.labels, self.sample_weight, self.state, exponentials)
            self.total_loss += np.log1p(exponentials, out=exponentials) @ self.sample_weight
        else:
            self.total_loss = evaluate_squared_hinge(self.labels, self.sample_weight, self.state)

    def _recompute_scores(self, columns: FeatureColumns, column_indices: np.ndarray, w: np.ndarray) -> None:
        """Set `state` and `total_loss` from `intercept` and the coefficients `w` of `column_indices`."""
        self.state.scores[:] = self.intercept
        combine_columns(columns, column_indices, w, self.state.scores)
        self._update_loss()

    def _compute_objective(self, w: np.ndarray) -> float:
        return float(self.total_loss + self.alpha * abs(w).sum() + 0.5 * self.l2 * (w @ w))

    def _compute_dual_loss(self, dual: np.ndarray) -> float:
        return -float(self.sample_weight @ LOSSES[self.loss].evaluate_elementwise(dual))

    def compute_gap(self, correlation: np.ndarray) -> float:
        """Return the relative duality gap, or inf on overflow. `correlation` is Xᵀ times the signed dual."""
        primal_objective = self._compute_objective(self.coefficients)
        dual = abs(self.state.signed_dual) * self._inverse_sample_weight
        max_correlation = float(abs(correlation).max(initial=0))
        dual_scale = min(1.0, self.alpha / max(max_correlation, TINY))
        dual_objective = self._compute_dual_loss(dual_scale * dual)
        if self.l2:
            penalty_conjugate = ElasticNet(self.alpha, self.l2).conjugate(correlation)
            dual_objective = max(dual_objective, self._compute_dual_loss(dual) - penalty_conjugate)
        if not all(map(math.isfinite, (primal_objective, dual_objective, max_correlation))):
            return math.inf
        return max(primal_objective - dual_objective, 0.0) / primal_objective

    def solve_subproblem(
        self,
        columns: FeatureColumns,
        column_indices: np.ndarray,
        working_set: np.ndarray,
        tol: float,
        is_final: bool,
    ) -> None:
        """Minimize over the features in `working_set`, which must include the support.

        `column_indices[i]` is the index in `columns` of the feature `working_set[i]`. Unless `is_final`,
        restore the initial iterate if `needs_continuation` becomes True, so that continuation starts there.
        """
        scores, signed_dual, curvature = self.state
        score_direction = np.empty(len(self.labels))
        correlation, w = np.empty(len(column_indices)), self.coefficients[working_set]
        # The scores are recomputed because the previous call may have used the columns of a sketch.
        self._recompute_scores(columns, column_indices, w)
        objective, previous_gap = self._compute_objective(w), np.inf
        may_restart = not (is_final or self.needs_continuation)
        initial_intercept = self.intercept
        quadratic_model: QuadraticModel | None = None
        for iteration in range(_MAX_NEWTON_STEPS):
            raise_if_cancelled()
            correlate_columns(columns, column_indices, signed_dual, correlation)
            gap = estimate_duality_gap(w, correlation, self.alpha, self.l2, signed_dual @ self.labels)
            if iteration and gap <= tol * objective:
                break
            is_converging_fast = gap < _HESSIAN_REUSE_RATIO * min(previous_gap, objective)
            if not (quadratic_model and quadratic_model.hessian.is_explicit and is_converging_fast):
                quadratic_model = QuadraticModel(
                    columns, column_indices, curvature, self.fit_intercept, self.is_ill_conditioned
                )
            next_w, intercept_direction, converged = quadratic_model.find_minimum(
                w, correlation, signed_dual, self.alpha, self.l2
            )
            self.is_ill_conditioned |= not converged or iteration >= _MAX_WELL_CONDITIONED_STEPS
            score_direction[:] = intercept_direction
            combine_columns(columns, column_indices, next_w - w, score_direction)
            scores += score_direction
            self._update_loss()
            step_size, max_objective = 1.0, objective * (1 + _LINE_SEARCH_RTOL)
            while (
                objective := self._compute_objective(next_w)
            ) > max_objective and step_size > _MIN_STEP_SIZE:
                step_size, next_w = step_size / 2, (next_w + w) / 2
                scores -= step_size * score_direction
                self._update_loss()
            w, previous_gap = next_w, gap
            self.intercept += step_size * intercept_direction
            self.n_damped_steps += step_size < 1
            if may_restart and self.needs_continuation:
                w, self.intercept = self.coefficients[working_set], initial_intercept
                self._recompute_scores(columns, column_indices, w)
                break
        self.coefficients[working_set] = w
        self._optimize_intercept()

    def _optimize_intercept(self) -> None:
        """Minimize over the intercept by Newton's method, safeguarded by bisection.

        The dual point is feasible only at the optimal intercept.
        """
        if not self.fit_intercept:
            return
        scores, signed_dual, curvature = self.state
        lower_bound, upper_bound, intercept_change = -np.inf, np.inf, 0.0
        for _ in range(_MAX_INTERCEPT_STEPS):
            negative_gradient = signed_dual.sum()
            if abs(negative_gradient) <= _INTERCEPT_TOL * (signed_dual @ self.labels):
                break
            lower_bound, upper_bound = (
                (intercept_change, upper_bound) if negative_gradient > 0 else (lower_bound, intercept_change)
            )
            max_step = 1 + abs(intercept_change)
            next_change = intercept_change + min(
                max(negative_gradient / curvature.sum(), -max_step), max_step
            )
            if not lower_bound < next_change < upper_bound:
                next_change = (lower_bound + upper_bound) / 2
            if not np.isfinite(next_change):
                break
            scores += next_change - intercept_change
            self._update_loss()
            intercept_change = next_change
        self.intercept += float(intercept_change)
