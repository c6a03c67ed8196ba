import h5py
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import sparsedict as sd
from sparsedict import saddle

FOURIER = np.fft.fft(np.eye(8), norm="ortho")
SCALES = [1e-60, 1e-25, 1, 1e25, 1e60]

allow_unconverged = pytest.mark.filterwarnings("ignore::sparsedict.exceptions.ConvergenceWarning")


@pytest.fixture(params=["dense", "sparse", "operator", "hdf5"])
def complex_matrix(request, tmp_path):
    with h5py.File(tmp_path / "matrix.h5", "w") as file:
        yield {
            "dense": FOURIER,
            "sparse": scipy.sparse.csr_array(FOURIER),
            "operator": aslinearoperator(FOURIER),
            "hdf5": file.create_dataset("matrix", data=FOURIER),
        }[request.param]


def make_box_indicator(lower, upper):
    return saddle.Function(lambda v, step: np.clip(v, lower, upper), lambda x: 0.0)


def test_theorem_bounds_rejects_complex_matrix(complex_matrix):
    with pytest.raises(TypeError, match=r"A must be real.*complex"):
        saddle.theorem_bounds(1, complex_matrix, np.ones(8), np.ones(8), 600, 1, 1)


@pytest.mark.parametrize("complex_matrix", ["dense", "sparse", "hdf5"], indirect=True)
def test_classifier_rejects_complex_matrix(complex_matrix):
    with pytest.raises((TypeError, ValueError), match=r"(?i)complex"):
        sd.SparseLinearClassifier().fit(complex_matrix, np.arange(8) % 2)


@pytest.mark.parametrize("sketch_size", [None, 4])
def test_solve_rejects_complex_operator_declared_real(sketch_size):
    A = LinearOperator((8, 8), FOURIER.dot, FOURIER.conj().T.dot, dtype=float)
    with pytest.raises(TypeError, match=r"product with A.*complex"):
        saddle.solve(saddle.ElasticNet(0.1), saddle.SquaredLossConjugate(1), A, sketch_size=sketch_size)


@pytest.mark.parametrize(
    ("g", "error_type", "message"),
    [
        (saddle.Function(lambda v, step: v + 0j, lambda x: 0), TypeError, "prox.*complex"),
        (saddle.Function(lambda v, step: v, lambda x: np.complex128(1j)), TypeError, "value.*complex"),
        (saddle.Function(lambda v, step: v[:1], lambda x: 0), ValueError, "prox must return.*shape"),
    ],
)
def test_solve_rejects_invalid_function_results(g, error_type, message):
    with pytest.raises(error_type, match=message):
        saddle.solve(g, saddle.SquaredLossConjugate([1, 2]), np.eye(2))


@pytest.mark.parametrize("scale", SCALES)
def test_user_function_solution_scales_with_target(rng, scale):
    A, target = rng.standard_normal((5, 8)), rng.standard_normal(8)
    base_solution, solution = (
        saddle.solve(make_box_indicator(0, 0.2 * s), saddle.SquaredLossConjugate(s * target), A, tol=1e-8)
        for s in (1, scale)
    )
    assert 0 <= solution.gap <= 1e-8
    np.testing.assert_allclose(solution.primal / scale, base_solution.primal, atol=1e-3)


@pytest.mark.parametrize("scale", SCALES)
def test_lasso_solution_scales_with_matrix(rng, scale):
    A, h = rng.standard_normal((9, 12)), saddle.SquaredLossConjugate(rng.standard_normal(12))
    expected = saddle.solve(saddle.ElasticNet(1), h, A).objective
    solution = saddle.solve(saddle.ElasticNet(scale), h, scale * A)
    assert solution.objective == pytest.approx(expected, rel=1e-5)
    assert abs(A @ solution.dual).max() <= 1 + 1e-12


@allow_unconverged
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("constant", [0, 1e20])
def test_convergence_implies_equality_constraint(rng, scale, constant):
    A, b = rng.standard_normal((8, 3)), scale * rng.standard_normal(3)
    h = saddle.Function(lambda v, step: v + step * b, lambda dual: constant * scale**2 - b @ dual)
    solution = saddle.solve(saddle.ElasticNet(0, 1), h, A, max_iter=1000)
    assert solution.converged == (abs(solution.primal @ A - b).max() <= 1e-8 * abs(b).max())


@pytest.mark.parametrize("scale", SCALES)
def test_converged_primal_satisfies_inequality_constraint(scale):
    # With h = scale·‖λ‖₁ the problem is to maximize Σw subject to ‖Aᵀw‖∞ ≤ scale.
    g = saddle.Function(lambda v, step: np.clip(v + step * scale, 0, 9 * scale), lambda w: -scale * w.sum())
    solution = saddle.solve(g, saddle.ElasticNet(scale), np.array([[1, 0.5], [0.2, 1]]), tol=0.1)
    assert abs(solution.primal @ [[1, 0.5], [0.2, 1]]).max() <= scale * (1 + 1e-9)
    assert solution.objective == pytest.approx(g.value(solution.primal), rel=1e-9, abs=0)


@pytest.mark.parametrize("scale", SCALES)
def test_infeasible_problem_does_not_converge(scale):
    # The box excludes every w with ‖w‖∞ ≤ scale, which h = scale·‖λ‖₁ requires.
    g = make_box_indicator(2 * scale, 3 * scale)
    with pytest.warns(sd.ConvergenceWarning):
        assert not saddle.solve(g, saddle.ElasticNet(scale), np.eye(2), max_iter=50).converged


def test_negative_gap_does_not_converge():
    # `rmatvec` is not the transpose of `matvec`, so the dual objective exceeds the primal one.
    A = LinearOperator((2, 2), lambda v: v, lambda v: 3 * v, dtype=float)
    with pytest.warns(sd.ConvergenceWarning):
        solution = saddle.solve(saddle.ElasticNet(0, 1), saddle.SquaredLossConjugate([1, 2]), A, max_iter=200)
    assert solution.gap > 1e-3


def test_underflowing_objective_does_not_converge(rng):
    g, h = saddle.ElasticNet(1e-200), saddle.SquaredLossConjugate(1e-200 * rng.standard_normal(12))
    with pytest.warns(sd.ConvergenceWarning):
        assert not saddle.solve(g, h, rng.standard_normal((9, 12)), max_iter=50).converged


def test_zero_target_converges_to_zero():
    g = saddle.Function(lambda v, step: v / (1 + step), lambda w: w @ w / 2, 1)
    solution = saddle.solve(g, saddle.SquaredLossConjugate([0, 0]), np.eye(2))
    assert (solution.gap, solution.primal.tolist()) == (0, [0, 0])


def test_oversized_sketch_is_rejected():
    with pytest.raises(ValueError, match="sketch_size"):
        saddle.solve(saddle.ElasticNet(1), saddle.SquaredLossConjugate(1), np.eye(9), sketch_size=10**12)
