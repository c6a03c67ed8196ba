import numpy as np
import pytest
import reference
import scipy.fft
import scipy.optimize
import scipy.sparse
import stress
from reference import normalize_rows, to_dense

import sparsedict as sd


@pytest.fixture(params=[30, 2200], ids=["small", "large"])
def problem(request, rng, dtype):
    return normalize_rows(rng.standard_normal((9, 16))).astype(dtype), rng.standard_normal(
        (request.param, 16)
    ).astype(dtype)


def get_default_tol(dtype):
    return 1e-4 if dtype == np.float32 else 1e-8


def test_tied_atoms_share_the_code(dtype):
    np.testing.assert_allclose(
        to_dense(sd.lasso(np.ones((1, 2), dtype), np.eye(2, dtype=dtype), 0.1).codes), [[0.9, 0.9]], rtol=1e-6
    )


def test_synthetic_patches_on_a_dct_are_soft_thresholded(dtype):
    basis = scipy.fft.dct(np.eye(8), norm="ortho", axis=0)
    D, X = (
        np.kron(basis, basis),
        np.array([np.ones((8, 8)), np.eye(8), np.tri(8), np.indices((8, 8)).sum(0) % 2]).reshape(4, 64),
    )
    expected = np.sign(X @ D.T) * np.maximum(abs(X @ D.T) - 0.1, 0)
    np.testing.assert_allclose(
        to_dense(sd.lasso(X.astype(dtype), D.astype(dtype), 0.1).codes), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 0.5}, {"positive": True}, {"weights": np.r_[0, 0, np.linspace(0.2, 3, 18)]}],
    ids=str,
)
def test_lasso_matches_coordinate_descent(rng, dtype, options):
    X, D = rng.standard_normal((4, 10)).astype(dtype), rng.standard_normal((20, 10)).astype(dtype)
    result = sd.lasso(X, D, 0.8, **options)
    np.testing.assert_allclose(
        to_dense(result.codes), [reference.solve_lasso(x, D, 0.8, **options) for x in X], atol=1e-4
    )
    assert sd.duality_gap(X, D, result.codes, 0.8, **options).max() <= 1e-4


@pytest.mark.parametrize("screening", ["auto", "none", "gap_safe", "st2", "dome"])
def test_reported_gap_matches_reference_for_combined_options(problem, rng, screening):
    X, D = problem
    options = {
        "l2": 0.1,
        "positive": True,
        "weights": rng.uniform(0.5, 2, len(D)),
        "observed": rng.random(X.shape) < 0.7,
    }
    X = np.where(options["observed"], X, np.nan).astype(X.dtype)
    result = sd.lasso(X, D, 0.4, screening=screening, **options)
    expected = reference.compute_gap(X, D, result.codes, 0.4, **options)
    assert expected.max() <= get_default_tol(X.dtype)
    np.testing.assert_allclose(result.gap, expected, atol=1e-12)


def test_code_is_empty_from_lam_max(problem):
    X, D = problem
    for factor in (1 + 1e-6, 1e30):
        result = sd.lasso(X, D, factor * abs(X.astype(float) @ D.T).max())
        assert result.codes.nnz == 0
        assert result.converged.all()


def test_tiny_alpha_gives_full_rank_supports(problem):
    X, D = problem
    alpha = 1e-6 * abs(X @ D.T).max()
    result, exact = sd.lasso(X, D, alpha), sd.lasso(X.astype(float), D.astype(float), alpha)
    assert reference.compute_gap(X, D, exact.codes, alpha).max() < 1e-8
    np.testing.assert_allclose(
        *(reference.compute_objective(X, D, encoding.codes, alpha) for encoding in (result, exact)), rtol=1e-6
    )
    assert (np.diff(result.codes.indptr) == 16).all()
    assert sd.duality_gap(X, D, result.codes, alpha).max() <= get_default_tol(X.dtype)


@pytest.mark.parametrize("n_atoms", [500, 2100])
def test_support_size_is_unlimited(rng, n_atoms):
    X, D = rng.standard_normal((2, 400)), rng.standard_normal((n_atoms, 400))
    result = sd.lasso(X, D, 0.5)
    assert np.diff(result.codes.indptr).min() > 330
    assert reference.compute_gap(X, D, result.codes, 0.5).max() < 1e-8


def test_lasso_converges_when_ties_exceed_working_set_capacity(rng):
    D = np.tile(np.eye(4), (700, 1))
    result = sd.lasso(np.ones((20, 4)), D, 0.1)
    np.testing.assert_allclose(result.codes @ D, 0.9)


def test_lasso_converges_for_many_features_or_many_atoms(rng):
    for shape in [(600, 32_000), (150_000, 8)]:
        D = normalize_rows(rng.standard_normal(shape, np.float32))
        X = D[:3].sum(axis=0, keepdims=True)
        serial, parallel = (sd.lasso(X, D, 0.05, n_threads=count) for count in (1, 2))
        assert reference.compute_gap(X, D, serial.codes, 0.05) < 1e-4
        assert (serial.codes != parallel.codes).nnz == 0


def test_unreachable_tolerance_warns_once_and_is_marked(problem):
    with pytest.warns(sd.ConvergenceWarning) as records:
        result = sd.lasso(*problem, 0.01, tol=1e-30)
    assert [warning.filename for warning in records] == [__file__]
    np.testing.assert_array_equal(result.converged, result.gap <= 1e-30)
    assert reference.compute_gap(*problem, result.codes, 0.01).max() < 1e-3


def test_dictionary_copies_its_atoms(rng):
    atoms = rng.standard_normal((8, 4))
    D, X = sd.Dictionary(atoms), atoms[:2].copy()
    before = sd.lasso(X, D, 0.1)
    atoms[:] = 0
    assert (sd.lasso(X, D, 0.1).codes != before.codes).nnz == 0
    with pytest.raises(ValueError, match="read-only"):
        D.atoms[0] = 1


def test_path_preserves_the_order_of_alphas(problem):
    alphas = [0.3, 2.0, 0.05, 0.3]
    for alpha, result in zip(alphas, sd.lasso_path(*problem, alphas), strict=True):
        assert reference.compute_gap(*problem, result.codes, alpha).max() <= get_default_tol(problem[0].dtype)


def test_zero_error_is_basis_pursuit(rng):
    D, W = rng.standard_normal((80, 40)), np.zeros((3, 80))
    W[:, :3] = rng.standard_normal((3, 3))
    np.testing.assert_allclose(to_dense(sd.lasso_constrained(W @ D, D, max_error=0).codes), W, atol=1e-9)


def test_constrained_lasso_handles_inactive_and_infeasible_bounds():
    X, D = np.array([[3.0, 4.0]]), np.array([[1.0, 0.0]])
    assert sd.lasso_constrained(X, D, max_error=5).codes.nnz == 0
    assert sd.lasso_constrained(X, D, max_l1=0).codes.nnz == 0
    np.testing.assert_allclose(to_dense(sd.lasso_constrained(X, D, max_l1=100).codes), 3)
    with pytest.warns(sd.ConvergenceWarning):
        result = sd.lasso_constrained(X, D, max_error=1)
    assert not result.converged[0]
    np.testing.assert_allclose(to_dense(result.codes), 3)


def test_duality_gap_of_arbitrary_codes_matches_reference(problem, rng):
    X, D = problem
    codes = rng.standard_normal((len(X), len(D))) * (rng.random((len(X), len(D))) < 0.01) * 0.01
    np.testing.assert_allclose(
        sd.duality_gap(X, D, codes, 0.5, l2=0.2), reference.compute_gap(X, D, codes, 0.5, l2=0.2)
    )
    assert np.isinf(sd.duality_gap(X, D, -np.ones_like(codes), 0.5, positive=True)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": -1}, "alpha must be finite"),
        ({"alpha": 0}, "nnls if codes are non-negative, and otherwise sparsedict.omp"),
        ({"alpha": "big"}, "alpha must be a number"),
        ({"l2": np.nan}, "l2"),
        ({"weights": [1, -1]}, "weights"),
        ({"weights": [1]}, "one value for each atom"),
        ({"observed": np.ones((3, 3), bool)}, "observed must have shape"),
        ({"screening": "st9"}, "screening must be one of"),
        ({"tol": 0}, "tol"),
    ],
)
def test_invalid_options_raise_errors_naming_them(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.lasso(np.eye(2), np.eye(2), **{"alpha": 0.1} | options)


def test_random_and_degenerate_problems_converge_with_valid_gaps():
    converged, is_correct = map(
        np.concatenate, zip(*(stress.check_seed(seed)[2:] for seed in range(600)), strict=True)
    )
    assert is_correct[converged].all()
    assert converged.mean() > 0.99


def make_gaussian_bumps(rng, n_atoms, n_features, width):
    """Return atoms whose Gram matrix is singular to working precision."""
    return np.exp(-(((np.linspace(0, 1, n_features) - rng.random((n_atoms, 1))) / width) ** 2))


@pytest.mark.parametrize("distance", [1e-9, 1e-6, 1e-3])
def test_lasso_converges_on_nearly_equal_atoms_at_small_alpha(rng, dtype, distance):
    D = rng.standard_normal((20, 16))[rng.integers(0, 20, 130)] + distance * rng.standard_normal((130, 16))
    X, D = rng.standard_normal((9, 16)).astype(dtype), D.astype(dtype)
    result, exact = sd.lasso(X, D, 1e-3), sd.lasso(X.astype(float), D.astype(float), 1e-3)
    assert reference.compute_gap(X, D, exact.codes, 1e-3).max() < 1e-8
    np.testing.assert_allclose(
        *(reference.compute_objective(X, D, encoding.codes, 1e-3) for encoding in (result, exact)), rtol=1e-4
    )


@pytest.mark.parametrize("n_atoms", [60, 2500])
@pytest.mark.parametrize("fraction", [1e-1, 1e-4, 1e-6])
def test_an_error_bound_is_met_on_ill_conditioned_atoms(rng, n_atoms, fraction):
    D = make_gaussian_bumps(rng, n_atoms, 64, 0.1)
    planted = rng.standard_normal((6, n_atoms)) * (rng.random((6, n_atoms)).argsort(axis=1) < 8)
    X = planted @ D
    bound = fraction * np.linalg.norm(X, axis=1)
    W = to_dense(sd.lasso_constrained(X, D, max_error=bound).codes)
    np.testing.assert_allclose(np.linalg.norm(X - W @ D, axis=1), bound, rtol=1e-3)
    assert (abs(W).sum(axis=1) < abs(planted).sum(axis=1)).all()


@pytest.mark.parametrize("bound", [0.5, 1, 1e3])
def test_an_l1_bound_on_correlated_spectra_is_certified_whether_tight_or_slack(rng, dtype, bound):
    D = (0.4 + 0.1 * rng.standard_normal((100, 30)) @ make_gaussian_bumps(rng, 30, 200, 0.08) / 3).astype(
        dtype
    )
    X = (rng.dirichlet(np.full(100, 0.03), 100) @ D + 0.005 * rng.standard_normal((100, 200))).astype(dtype)
    result = sd.lasso_constrained(X, D, max_l1=bound, positive=True)
    W = to_dense(result.codes)
    assert W.min() >= 0
    assert W.sum(axis=1).max() <= bound
    for x, w in zip(X[:20].astype(float), W, strict=False):
        optimum, error = scipy.optimize.nnls(D.T.astype(float), x, maxiter=10**5)
        if optimum.sum() < bound:
            assert np.linalg.norm(x - w @ D) == pytest.approx(error, rel=1e-5)
        else:
            assert w.sum() == pytest.approx(bound, rel=1e-4)


def test_bound_violated_by_float32_rounding_is_unconverged():
    # Only coefficients of about 1e6 reach the second feature, and float32 cannot hold their difference.
    X, D = np.float32([[0.7654321, 1]]), np.float32([[1, 0], [1, 7e-7]])
    with pytest.warns(sd.ConvergenceWarning):
        result = sd.lasso_constrained(X, D, max_error=1e-4)
    assert not result.converged[0]
    assert np.linalg.norm(X - to_dense(result.codes) @ D.astype(float)) > 1e-4


@pytest.mark.parametrize("l2", [1.0, 1000.0])
@pytest.mark.parametrize(
    "options",
    [{}, {"positive": True}, {"observed": np.arange(24) < 20}],
    ids=["default", "positive", "masked"],
)
def test_a_large_ridge_term_gives_dense_certified_codes(rng, dtype, l2, options):
    X, D = rng.standard_normal((3, 24)).astype(dtype), rng.standard_normal((3000, 24)).astype(dtype)
    result = sd.lasso(X, D, 1e-3, l2=l2, **options)
    assert np.diff(result.codes.indptr).min() > 200
    assert result.solver == "newton"
    exact = sd.lasso(X.astype(float), D.astype(float), 1e-3, l2=l2, **options)
    assert reference.compute_gap(X, D, exact.codes, 1e-3, l2=l2, **options).max() < 1e-8
    np.testing.assert_allclose(to_dense(result.codes), to_dense(exact.codes), atol=1e-7)
    assert sd.duality_gap(X, D, result.codes, 1e-3, l2=l2, **options).max() <= get_default_tol(dtype)


@pytest.mark.parametrize("convert", [np.asarray, sd.Dictionary])
def test_large_supports_with_frequent_removals_converge(rng, dtype, convert):
    X, D = (normalize_rows(0.5 + rng.standard_normal((count, 131))).astype(dtype) for count in (4, 700))
    result = sd.lasso(X, convert(D), 0.005)
    assert np.diff(result.codes.indptr).min() > 100
    assert reference.compute_gap(X, D, result.codes, 0.005).max() <= get_default_tol(dtype)
    bounded = sd.lasso_constrained(X, convert(D), max_error=result.residual_norm)
    np.testing.assert_allclose(bounded.alpha, 0.005, rtol=1e-2)


def test_model_accepts_the_array_options_of_the_functions(rng):
    X, D = rng.standard_normal((5, 8)), sd.Dictionary(rng.standard_normal((20, 8)), alpha=0.3)
    weights, bounds = rng.uniform(0.5, 2, 20), rng.uniform(0.5, 2, 5)
    for actual, expected in [
        (D.encode(X, weights=weights), sd.lasso(X, D, 0.3, weights=weights)),
        (
            D.encode(X, max_l1=bounds, weights=weights),
            sd.lasso_constrained(X, D, max_l1=bounds, weights=weights),
        ),
        (D.encode(X, max_error=bounds), sd.omp(X, D, max_error=bounds)),
    ]:
        np.testing.assert_array_equal(to_dense(actual.codes), to_dense(expected.codes))
    with pytest.raises(ValueError, match="weights cannot be combined with OMP"):
        D.encode(X, n_nonzero=2, weights=weights)


def test_codes_have_the_attributes_that_the_scipy_constructor_sets():
    codes = sd.lasso(np.eye(3), np.eye(3), 0.1).codes
    expected = scipy.sparse.csr_array((codes.data, codes.indices, codes.indptr), shape=(3, 3))
    np.testing.assert_equal(vars(codes), vars(expected))
