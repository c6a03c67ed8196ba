"""Non-negative least squares, and the least-squares limits and constraints of the other coders."""

import itertools

import numpy as np
import pytest
import scipy.optimize
from reference import normalize_rows

import sparsedict as sd

SCALES = [
    (1, 1),
    (1e8, 1),
    (1e12, 1),
    (1e20, 1),
    (1e-20, 1),
    (1, 1e-20),
    (1, 1e20),
    (1e20, 1e20),
    (1e-20, 1e-20),
]
"""Pairs of factors for the signals and the atoms."""


def solve_simplex_by_enumeration(x, D):
    """Return the least-squares code on the simplex, by solving on each of its faces."""
    min_error, best_code = np.inf, None
    for size in range(1, len(D) + 1):
        for face in map(list, itertools.combinations(range(len(D)), size)):
            edge_coefficients = np.linalg.lstsq((D[face[1:]] - D[face[0]]).T, x - D[face[0]], rcond=None)[0]
            w = np.zeros(len(D))
            w[face] = 1 - edge_coefficients.sum(), *edge_coefficients
            if w.min() >= 0 and (error := np.linalg.norm(x - w @ D)) < min_error:
                min_error, best_code = error, w
    return best_code


@pytest.mark.parametrize("n_signals", [5, 40])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_sum_to_one_matches_enumeration_of_faces(rng, n_signals, offset):
    X, D = rng.standard_normal((n_signals, 7)), rng.standard_normal((6, 7))
    D[0], X[0], X[1] = 0, 0, 1e5 * X[1]  # a zero atom, a zero signal and an outlier
    observed = rng.random(X.shape).argsort(axis=1) < 6
    result = sd.nnls(np.where(observed, X + offset, np.nan), D + offset, sum_to_one=True, observed=observed)
    expected = [
        solve_simplex_by_enumeration(x[mask], D[:, mask]) for x, mask in zip(X[:9], observed, strict=False)
    ]
    np.testing.assert_allclose(result.codes.toarray()[:9], expected, atol=1e-9)
    errors = np.linalg.norm((X - result.codes @ D) * observed, axis=1)
    np.testing.assert_allclose(result.residual_norm, errors, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("sum_to_one", [False, True])
def test_nnls_matches_scipy_on_coherent_spectra(rng, dtype, noise, sum_to_one):
    gaussians = np.exp(-(((np.linspace(0, 1, 200) - rng.random((60, 1))) / 0.05) ** 2))
    D = (0.5 + 0.05 * rng.standard_normal((100, 60)) @ gaussians).astype(dtype)
    X = (rng.dirichlet(np.ones(4), 60) @ D[:4] + noise * rng.standard_normal((60, 200))).astype(dtype)
    result = sd.nnls(X, D, sum_to_one=sum_to_one)
    assert result.converged.all()
    # A large constant feature is a quadratic penalty on the difference between SciPy's sum and one.
    A, B = (np.pad(rows.astype(float), ((0, 0), (0, 1)), constant_values=1e4 * sum_to_one) for rows in (D, X))
    fits = [scipy.optimize.lsq_linear(A.T, b, (0, np.inf), "bvls", tol=1e-14) for b in B[:10]]
    expected = [np.linalg.norm(fit.fun) for fit in fits]
    np.testing.assert_allclose(result.residual_norm[:10], expected, rtol=1e-5, atol=1e-5)


def test_nnls_is_unconverged_when_gap_exceeds_tol(rng):
    X, D = rng.standard_normal((4, 8)), rng.standard_normal((5, 8))
    with pytest.warns(sd.ConvergenceWarning):
        result = sd.nnls(X, D, tol=1e-300)
    assert 0 < result.gap.max() < 1e-12
    np.testing.assert_array_equal(result.converged, result.gap <= 1e-300)


@pytest.mark.filterwarnings("ignore::sparsedict.ConvergenceWarning")
@pytest.mark.parametrize("shape", [(20, 8), (128, 32), (600, 32)], ids=str)
@pytest.mark.parametrize(
    ("coder", "options"),
    [
        ("nnls", {}),
        ("nnls", {"sum_to_one": True}),
        ("lasso_constrained", {"max_error": 1e-5}),
        ("lasso_constrained", {"max_l1": 1e12}),
        ("lasso", {"alpha": 1e-12}),
        ("omp", {"n_nonzero": 32, "positive": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_rank_deficient_float32_atoms_fit_like_float64_atoms(rng, dtype, shape, coder, options, is_masked):
    """Rounding zero-mean atoms to float32 adds a singular value of 1e-8, which the codes must not use."""
    D = rng.standard_normal(shape).cumsum(axis=1)
    D = normalize_rows(D - D.mean(axis=1, keepdims=True))
    X = rng.dirichlet(np.ones(5), 30) @ D[:5] + 0.01 * rng.standard_normal((30, shape[1]))
    observed = rng.random(X.shape) < (0.97 if is_masked else 1)
    options = options | {"observed": observed} if is_masked else options
    expected = getattr(sd, coder)(X, D, **options).residual_norm
    X, D = X.astype(dtype), D.astype(np.float32)
    result = getattr(sd, coder)(X, D, **options)
    codes = result.codes.toarray().astype(float)
    errors = np.linalg.norm((X - codes @ D) * observed, axis=1)
    assert np.abs(codes).max() < 1e3
    np.testing.assert_allclose(errors, expected, atol=1e-4)
    np.testing.assert_allclose(result.residual_norm, errors, atol=1e-6)


def make_scaled_problem(rng, dtype, n_signals, scales):
    X, D = rng.standard_normal((n_signals, 10)), rng.standard_normal((6, 10))
    return (X * scales[0]).astype(dtype), (D * scales[1]).astype(dtype)


@pytest.mark.parametrize("scales", SCALES, ids=str)
@pytest.mark.parametrize("n_signals", [4, 30])
def test_sum_to_one_holds_at_any_scale(rng, dtype, n_signals, scales):
    X, D = make_scaled_problem(rng, dtype, n_signals, scales)
    result = sd.nnls(X, D, sum_to_one=True)
    codes = result.codes.toarray().astype(float)
    assert result.converged.all()
    assert codes.min() >= 0
    np.testing.assert_allclose(codes.sum(axis=1), 1, rtol=4 * np.finfo(dtype).eps)
    if scales[0] > scales[1]:  # the objective is nearly linear, so its minimum is at a vertex
        np.testing.assert_array_equal(codes.argmax(axis=1), (X.astype(float) @ D.T).argmax(axis=1))


@pytest.mark.parametrize("scales", SCALES, ids=str)
@pytest.mark.parametrize("n_signals", [4, 30])
def test_max_l1_holds_at_any_scale(rng, dtype, n_signals, scales):
    X, D = make_scaled_problem(rng, dtype, n_signals, scales)
    result = sd.lasso_constrained(X, D, max_l1=0.1)
    l1_norms = np.abs(result.codes.toarray().astype(float)).sum(axis=1)
    assert result.converged.all()
    assert l1_norms.max() <= 0.1
    if scales[0] >= scales[1]:
        np.testing.assert_allclose(l1_norms, 0.1, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::sparsedict.ConvergenceWarning")
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("n_signals", [4, 30])
@pytest.mark.parametrize("coder", ["omp", "lasso_constrained"])
def test_converged_implies_max_error_holds(rng, dtype, coder, n_signals, scale):
    X, D = (
        (scale * rng.standard_normal((n_signals, 8))).astype(dtype),
        rng.standard_normal((20, 8)).astype(dtype),
    )
    for relative_error in (0.5, 1e-3, 1e-7, 1e-10):
        max_error = relative_error * np.linalg.norm(X.astype(float), axis=1)
        result = getattr(sd, coder)(X, D, max_error=max_error)
        errors = np.linalg.norm(X - result.codes.toarray().astype(float) @ D, axis=1)
        assert (errors <= max_error * (1 + 1e-5))[result.converged].all()
        assert result.converged.all() or relative_error < 1e-3
