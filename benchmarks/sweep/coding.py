"""Sweeps of the coders against SPAMS."""

import numpy as np
from coders import (
    compare_constrained_lasso,
    compare_lasso,
    compare_lasso_path,
    compare_masked_lasso,
    compare_masked_omp,
    compare_omp,
)
from common import make_sparse_signals, register_sweep

import sparsedict as sd

TIMING_OPTIONS = {"repeats": 25, "time_budget": 0.5}
MAX_SPAMS_ATOMS = 10_000
"""Every SPAMS coder except the penalized lasso allocates the full Gram matrix."""

# (n_features, n_atoms, n_signals, n_nonzero)
SHAPES = [
    (3, 2, 1_000_000, 1),
    (3, 50, 200_000, 2),
    (9, 17, 200_000, 2),
    (25, 100, 50_000, 1),
    (37, 333, 20_000, 6),
    (64, 256, 1, 8),
    (64, 256, 30, 8),
    (100, 3000, 3000, 10),
    (200, 777, 500, 60),
    (500, 1500, 100, 200),
    (784, 100, 10_000, 20),
    (3072, 600, 1000, 30),
    (12_288, 300, 300, 20),
    (12_288, 3000, 20, 20),
    (20, 10_000, 1000, 4),
    (64, 1_000_000, 4, 5),
]


def _iterate_shapes(max_atoms=np.inf):
    for shape in SHAPES:
        if shape[1] <= max_atoms:
            yield "{} features, {:,} atoms, {:,} signals of {}".format(*shape), shape


@register_sweep("lasso")
def sweep_lasso(data):
    for label, shape in _iterate_shapes():
        X, D, alpha = make_sparse_signals(*shape)
        yield compare_lasso(f"lasso: {label}", X, D, alpha, **TIMING_OPTIONS)
        yield compare_lasso(f"float64: {label}", *make_sparse_signals(*shape, np.float64), **TIMING_OPTIONS)
        yield compare_lasso(f"non-negative: {label}", X, D, alpha, positive=True, **TIMING_OPTIONS)
    yield compare_lasso(
        "lasso: 16 features, 41 atoms, 10,000,000 signals of 2",
        *make_sparse_signals(16, 41, 10**7, 2),
        **TIMING_OPTIONS,
    )


@register_sweep("omp")
def sweep_omp(data):
    for label, shape in _iterate_shapes(MAX_SPAMS_ATOMS):
        for name, dtype in (("OMP", np.float32), ("float64 OMP", np.float64)):
            yield compare_omp(
                f"{name}: {label}", *make_sparse_signals(*shape, dtype)[:2], shape[3], **TIMING_OPTIONS
            )


@register_sweep("masks")
def sweep_masked_coding(data):
    for label, shape in _iterate_shapes(MAX_SPAMS_ATOMS):
        X, D, alpha = make_sparse_signals(*shape)
        X = X[: max(30, len(X) // 10)]
        yield compare_masked_lasso(f"masked: {label}", X, D, alpha, **TIMING_OPTIONS)
        yield compare_masked_omp(f"masked OMP: {label}", X, D, shape[3], **TIMING_OPTIONS)


@register_sweep("bounds")
def sweep_constrained_coding(data):
    for label, shape in _iterate_shapes(MAX_SPAMS_ATOMS):
        X, D, alpha = make_sparse_signals(*shape)
        X = X[: max(30, len(X) // 4)]
        penalized_result = sd.lasso(X, D, alpha)
        max_error, max_l1 = (
            float(np.median(penalized_result.residual_norm)),
            float(abs(penalized_result.codes).sum() / len(X)),
        )
        yield compare_constrained_lasso(f"max_error: {label}", X, D, "max_error", max_error, **TIMING_OPTIONS)
        yield compare_constrained_lasso(f"max_l1: {label}", X, D, "max_l1", max_l1, **TIMING_OPTIONS)
        yield compare_lasso_path(f"path: {label}", X, D, alpha * np.geomspace(4, 1, 5), **TIMING_OPTIONS)
