import functools

import numpy as np
import pytest
import reference
import scipy.optimize
from reference import to_dense

import sparsedict as sd


@pytest.fixture(params=["gram", "batched", "batched_int8"])
def omp(request):
    """`sd.omp` with its solver forced."""
    return functools.partial(sd.omp, solver=request.param)


def test_each_step_minimizes_the_residual(omp, rng, dtype):
    X, D = rng.standard_normal((5, 12)).astype(dtype), rng.standard_normal((30, 12)).astype(dtype)
    np.testing.assert_allclose(
        to_dense(omp(X, D, n_nonzero=6).codes), [reference.solve_omp(x, D, 6) for x in X], atol=1e-4
    )


def test_omp_stops_at_per_signal_max_error(omp, rng, dtype):
    X, D = rng.standard_normal((5, 12)).astype(dtype), rng.standard_normal((30, 12)).astype(dtype)
    bounds = np.array([0.01, 0.5, 1, 2, 100])
    expected = [reference.solve_omp(x, D, 12, bound) for x, bound in zip(X, bounds, strict=True)]
    result = omp(X, D, max_error=bounds)
    np.testing.assert_allclose(to_dense(result.codes), expected, atol=1e-3)
    assert (result.residual_norm <= bounds).all()


def test_n_nonzero_above_the_rank_is_a_maximum(omp, rng, dtype):
    D = (rng.standard_normal((90, 50)) @ rng.standard_normal((50, 70))).astype(dtype)
    result = omp(np.vstack([rng.standard_normal((2, 70)).astype(dtype), D[3] + D[7]]), D, n_nonzero=1000)
    assert np.diff(result.codes.indptr).tolist() == [50, 50, 2]
    assert result.converged.all()


def test_missing_values_are_ignored(rng, dtype):
    X, D = rng.standard_normal((4, 14)).astype(dtype), rng.standard_normal((25, 14)).astype(dtype)
    observed = rng.random(X.shape) < 0.7
    observed[3] = False
    expected = [reference.solve_omp(x[mask], D[:, mask], 3) for x, mask in zip(X, observed, strict=True)]
    X[~observed] = np.nan
    np.testing.assert_allclose(
        to_dense(sd.omp(X, D, n_nonzero=3, observed=observed).codes), expected, atol=1e-4
    )


def test_unreachable_max_error_is_unconverged():
    with pytest.warns(sd.ConvergenceWarning):
        assert sd.omp([[1, 1], [1, 0]], [[1, 0]], max_error=0.1).converged.tolist() == [False, True]


def test_missing_stopping_criterion_is_rejected():
    with pytest.raises(ValueError, match="n_nonzero, max_error or both"):
        sd.omp(np.eye(2), np.eye(2))


def test_overflowing_codes_raise_value_error():
    with pytest.raises(ValueError, match="overflow float32"):
        sd.omp(np.float32([[1e25]]), np.float32([[1e-25]]), n_nonzero=1)


def test_large_supports_match_naive_greedy_selection(omp, rng):
    X, D = rng.standard_normal((3, 90)), reference.normalize_rows(rng.standard_normal((700, 90)))
    for x, code in zip(X, to_dense(omp(X, sd.Dictionary(D), n_nonzero=60).codes), strict=True):
        residual, orthogonalized_atoms, support = x.copy(), D.copy(), []
        for _ in range(60):
            support.append(
                (
                    (orthogonalized_atoms @ residual) ** 2
                    / np.maximum((orthogonalized_atoms**2).sum(axis=1), 1e-9)
                ).argmax()
            )
            direction = orthogonalized_atoms[support[-1]] / np.linalg.norm(orthogonalized_atoms[support[-1]])
            residual -= (residual @ direction) * direction
            orthogonalized_atoms -= np.outer(orthogonalized_atoms @ direction, direction)
        assert np.flatnonzero(code).tolist() == sorted(support)
        np.testing.assert_allclose(x - code @ D, residual, atol=1e-9)


def test_gram_solver_needs_no_fallback_on_large_supports(rng):
    X, D = rng.standard_normal((9, 200)), sd.Dictionary(rng.standard_normal((700, 200)))
    result = sd.omp(X, D, n_nonzero=70)
    assert (result.codes.nnz, result.solver) == (9 * 70, "gram")


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("noise", [0.02, 1.0])
def test_int8_selects_the_same_atoms_without_fallback(rng, positive, noise):
    D = reference.normalize_rows(rng.standard_normal((3000, 160)))
    X = rng.uniform(0.5, 1.5, (20, 6)) @ D[:6] + noise * rng.standard_normal((20, 160)) / 12
    expected = sd.omp(X, sd.Dictionary(D), n_nonzero=12, positive=positive)
    result = sd.omp(X, D, n_nonzero=12, positive=positive, solver="batched_int8")
    assert result.solver == "batched_int8"
    np.testing.assert_array_equal(result.codes.indices, expected.codes.indices)
    np.testing.assert_allclose(result.codes.data, expected.codes.data, atol=1e-10)


def test_unlimited_positive_omp_matches_nnls(omp, rng):
    X, D = 1 + rng.random((10, 40)), 1 + rng.random((25, 40))
    expected = [scipy.optimize.nnls(D.T, x)[0] for x in X]
    np.testing.assert_allclose(to_dense(omp(X, D, n_nonzero=25, positive=True).codes), expected, atol=1e-8)
