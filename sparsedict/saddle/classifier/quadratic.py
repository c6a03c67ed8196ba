"""The quadratic model of a classifier's loss on a working set, and its minimization."""

import numpy as np
import scipy.linalg

from ..._arrays import as_readonly
from ..._kernels.classifier.columns import (
    FeatureColumns,
    correlate_columns,
    scale_columns_dense,
    scale_columns_sparse,
)
from ..._kernels.classifier.coordinate_descent import NewtonHessian, minimize_quadratic
from ...coding.lasso import LassoCoder
from ...models.dictionary import Dictionary
from .columns import as_feature_columns

_DESCENT_COST_PER_ENTRY = 1000
"""The approximate total cost of coordinate descent per stored entry, in dense multiplications."""
_DENSIFICATION_COST = 128
"""The cost of scaling one entry for an explicit Hessian, in dense multiplications."""
_MAX_DESCENT_OPERATIONS = 2e9
"""The limit on the multiplications in one call of coordinate descent."""
_LASSO_FIXED_COST = 3e6
"""The exact lasso solver's fixed cost per call, in multiplications."""
_LASSO_CUBIC_COST = 3
"""The exact lasso solver's cost per n_features³, in multiplications."""
_LASSO_HESSIAN_COST = 1 / 8
"""The cost of the exact lasso solver's Hessian per n_features²·n_samples, in multiplications."""
_MAX_DENSE_ELEMENTS = 1 << 25
"""The maximum `n_features * n_samples` for which sparse columns may be densified at any density."""
_MAX_DENSE_ELEMENTS_PER_ENTRY = 4
"""The ratio of elements to stored entries up to which columns above `_MAX_DENSE_ELEMENTS` are densified."""
_FLOAT32_DIAGONAL_RANGE = 1e-25, 1e35
"""A Hessian whose largest diagonal entry is outside this range may underflow or overflow in float32."""
_DIAGONAL_JITTER: dict[type, float] = {np.float32: 1e-5, np.float64: 1e-12}
"""The relative increase of the diagonal that keeps the Hessian positive definite despite rounding."""
_EXPLICIT_HESSIAN_TOL = 0.02
"""The relative tolerance of coordinate descent on an explicit Hessian, which has a low cost per sweep."""
_IMPLICIT_HESSIAN_TOL = 0.1
"""The relative tolerance of coordinate descent on an implicit Hessian."""
_LASSO_TOL = 1e-10
"""The relative duality gap at which the exact lasso solver stops."""


class QuadraticModel:
    """The second-order model of the loss in the features at `column_indices`.

    Samples with zero curvature are excluded, and the intercept is eliminated by centering each feature.
    The model's precision affects only the rate of convergence. It is minimized by coordinate descent, or by
    the exact lasso solver if `is_ill_conditioned` and its estimated cost is below `_MAX_DESCENT_OPERATIONS`.
    """

    def __init__(
        self,
        columns: FeatureColumns,
        column_indices: np.ndarray,
        curvature: np.ndarray,
        fit_intercept: bool,
        is_ill_conditioned: bool,
    ) -> None:
        self.columns = columns
        self.column_indices = column_indices
        n_features, n_samples = len(column_indices), len(curvature)
        self.feature_means = np.zeros(n_features)
        self.intercept_curvature = float(curvature.sum()) if fit_intercept else 0.0
        if self.intercept_curvature:
            correlate_columns(columns, column_indices, curvature, self.feature_means)
            self.feature_means /= self.intercept_curvature
        nnz = int((columns.indptr[column_indices + 1] - columns.indptr[column_indices]).sum())
        self.max_operations = min(_estimate_lasso_cost(n_features, n_samples, nnz), _MAX_DESCENT_OPERATIONS)
        self.uses_lasso = is_ill_conditioned and self.max_operations < _MAX_DESCENT_OPERATIONS
        explicit_cost = n_samples * n_features * (n_features + _DENSIFICATION_COST)
        if self.uses_lasso:
            self.hessian = self._make_explicit_hessian(curvature, np.float64)
        elif explicit_cost < _DESCENT_COST_PER_ENTRY * nnz and n_features < np.count_nonzero(curvature > 0):
            self.hessian = self._make_explicit_hessian(curvature, np.float32)
            min_diagonal, max_diagonal = _FLOAT32_DIAGONAL_RANGE
            if not min_diagonal < self.hessian.diagonal.max(initial=0) < max_diagonal:
                self.hessian = self._make_explicit_hessian(curvature, np.float64)
        elif len(columns.indices):
            self.hessian = self._make_sparse_hessian(curvature, nnz)
        else:
            scaled_features = self._scale_columns(curvature, np.float64)
            diagonal = np.einsum("ij,ij->i", scaled_features, scaled_features)
            self.hessian = NewtonHessian(
                as_feature_columns(scaled_features), False, np.zeros(n_features), diagonal
            )
        self._max_column_length = max(n_features, n_samples)

    def _make_sparse_hessian(self, curvature: np.ndarray, nnz: int) -> NewtonHessian:
        n_features = len(self.column_indices)
        scaled_columns = FeatureColumns(
            np.empty(n_features + 1, np.int64), np.empty(nnz + 1, np.uint32), np.empty(nnz + 1)
        )
        squared_norms, centering_offsets = (
            np.empty(n_features),
            self.feature_means * np.sqrt(self.intercept_curvature),
        )
        scale_columns_sparse(
            self.columns, self.column_indices, np.sqrt(curvature), scaled_columns, squared_norms
        )
        diagonal = np.maximum(
            squared_norms - centering_offsets**2, _DIAGONAL_JITTER[np.float64] * squared_norms
        )
        return NewtonHessian(
            FeatureColumns._make(map(as_readonly, scaled_columns)), False, centering_offsets, diagonal
        )

    def _scale_columns(self, curvature: np.ndarray, dtype: type) -> np.ndarray:
        """Return the centered columns times √curvature as dense rows, without samples of zero curvature."""
        is_all_positive = curvature.min() > 0
        sample_indices = np.empty(0, np.intp) if is_all_positive else np.flatnonzero(curvature > 0)
        sample_scales = np.sqrt(curvature if is_all_positive else curvature[sample_indices])
        scaled_features: np.ndarray = np.empty((len(self.column_indices), len(sample_scales)), dtype)
        column_buffer = np.empty(len(curvature))
        scale_columns_dense(
            self.columns,
            self.column_indices,
            self.feature_means,
            sample_indices,
            sample_scales,
            column_buffer,
            scaled_features,
        )
        return scaled_features

    def _make_explicit_hessian(self, curvature: np.ndarray, dtype: type) -> NewtonHessian:
        scaled_features = self._scale_columns(curvature, dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            gram = (scaled_features @ scaled_features.T).astype(np.float64, copy=False)
        gram.flat[:: len(gram) + 1] *= 1 + _DIAGONAL_JITTER[dtype]
        return NewtonHessian(as_feature_columns(gram), True, np.zeros(len(gram)), gram.diagonal().copy())

    def find_minimum(
        self, w: np.ndarray, correlation: np.ndarray, signed_dual: np.ndarray, alpha: float, l2: float
    ) -> tuple[np.ndarray, float, bool]:
        """Minimize the model around `w` plus the elastic net penalty.

        Return the new coefficients, the change of the intercept, and whether the minimization converged.
        """
        intercept_correlation = float(signed_dual.sum()) if self.intercept_curvature else 0.0
        correlation = correlation - intercept_correlation * self.feature_means
        if self.uses_lasso:
            next_w, converged = self._solve_as_lasso(w, correlation, alpha, l2), True
        else:
            next_w, coordinate_permutation = np.empty(len(w)), np.empty(len(w), np.int64)
            tol = _EXPLICIT_HESSIAN_TOL if self.hessian.is_explicit else _IMPLICIT_HESSIAN_TOL
            column_sum = np.zeros(self._max_column_length)
            converged = minimize_quadratic(
                self.hessian,
                correlation,
                w,
                alpha,
                l2,
                tol,
                self.max_operations,
                next_w,
                column_sum,
                coordinate_permutation,
            )
        if not self.intercept_curvature:
            return next_w, 0.0, converged
        intercept_change = intercept_correlation / self.intercept_curvature + self.feature_means @ (
            w - next_w
        )
        return next_w, float(intercept_change), converged

    def _solve_as_lasso(self, w: np.ndarray, correlation: np.ndarray, alpha: float, l2: float) -> np.ndarray:
        """Solve the model as a lasso on the Hessian's Cholesky factor, which handles dependent features."""
        gram = self.hessian.columns.data.reshape(len(w), len(w))
        next_w, nonzero_indices = np.zeros(len(w)), np.flatnonzero(self.hessian.diagonal)
        if len(nonzero_indices):
            gram = gram[np.ix_(nonzero_indices, nonzero_indices)]
            cholesky_factor = np.linalg.cholesky(gram + l2 * np.eye(len(gram)))
            signal = cholesky_factor.T @ w[nonzero_indices] + scipy.linalg.solve_triangular(
                cholesky_factor, (correlation - l2 * w)[nonzero_indices], lower=True
            )
            if alpha:
                encoding = LassoCoder(alpha, tol=_LASSO_TOL)(signal, Dictionary(cholesky_factor), 1)
                next_w[nonzero_indices] = encoding.codes.toarray()[0]
            else:
                next_w[nonzero_indices] = scipy.linalg.solve_triangular(cholesky_factor.T, signal)
        return next_w


def _estimate_lasso_cost(n_features: int, n_samples: int, nnz: int) -> float:
    """Return the exact lasso solver's cost in multiplications, or inf above the densification limits."""
    if n_features * n_samples > max(_MAX_DENSE_ELEMENTS, _MAX_DENSE_ELEMENTS_PER_ENTRY * nnz):
        return np.inf
    cost_per_hessian_entry = _LASSO_CUBIC_COST * n_features + _LASSO_HESSIAN_COST * n_samples
    return _LASSO_FIXED_COST + n_features**2 * cost_per_hessian_entry
