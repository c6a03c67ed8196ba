"""Complex saddle-point problems, against coordinate descent and equivalent real problems."""

import h5py
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

import sparsedict as sd
from sparsedict import saddle


def draw_complex(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def solve_elastic_net(A, target, alpha, l2=0.0):
    """Return the minimizer of ½‖target − Aᴴw‖² + alpha·‖w‖₁ + ½·l2·‖w‖², by cyclic coordinate descent."""
    w, residual = np.zeros(len(A), complex), target.astype(complex)
    for _ in range(400):
        for j, row in enumerate(A):
            sq_norm = np.linalg.norm(row) ** 2
            correlation = row @ residual + sq_norm * w[j]
            coefficient = correlation * max(1 - alpha / abs(correlation), 0) / (sq_norm + l2)
            residual -= (coefficient - w[j]) * row.conj()
            w[j] = coefficient
    return w


@pytest.fixture(params=["dense", "sparse", "operator", "hdf5"])
def convert_matrix(request, tmp_path):
    def make_operator(A):
        # A real operator discards imaginary parts, like an implementation that is written for real vectors.
        def cast_operand(v):
            return v if np.iscomplexobj(A) else v.real

        return LinearOperator(
            A.shape, lambda v: A @ cast_operand(v), lambda v: A.conj().T @ cast_operand(v), dtype=A.dtype
        )

    with h5py.File(tmp_path / "matrix.h5", "w") as file:
        yield {
            "dense": np.asarray,
            "sparse": scipy.sparse.coo_array,
            "operator": make_operator,
            "hdf5": lambda A: file.create_dataset("matrix", data=A),
        }[request.param]


@pytest.mark.parametrize("real_input", [None, "A", "target"])
def test_complex_lasso_matches_coordinate_descent(rng, convert_matrix, real_input):
    A, target = draw_complex(rng, 10, 8), draw_complex(rng, 8)
    A, target = A.real if real_input == "A" else A, target.real if real_input == "target" else target
    g, h = saddle.ElasticNet(2.5), saddle.SquaredLossConjugate(target)
    solution, expected_w = saddle.solve(g, h, convert_matrix(A), tol=1e-10), solve_elastic_net(A, target, 2.5)
    np.testing.assert_allclose(solution.primal, expected_w, atol=1e-4)
    np.testing.assert_array_equal(solution.primal == 0, expected_w == 0)
    np.testing.assert_allclose(solution.dual, target - A.conj().T @ expected_w, atol=1e-4)


@pytest.mark.parametrize("l2", [0, 0.5])
@pytest.mark.parametrize("shape", [(10, 8), (1, 1), (3, 1), (1, 3)])
def test_complex_gap_bounds_suboptimality(rng, shape, l2):
    A, target = draw_complex(rng, *shape).astype(np.complex64), draw_complex(rng, shape[1])

    def compute_objective(w):
        return (abs(target - A.conj().T @ w) ** 2 / 2).sum() + (0.3 * abs(w) + l2 / 2 * abs(w) ** 2).sum()

    solution = saddle.solve(saddle.ElasticNet(0.3, l2), saddle.SquaredLossConjugate(target), A, tol=1e-2)
    assert solution.objective == pytest.approx(compute_objective(solution.primal))
    min_objective = compute_objective(solve_elastic_net(A, target, 0.3, l2))
    assert solution.objective - min_objective <= solution.gap * solution.objective + 1e-12


@pytest.mark.parametrize("side", ["samples", "features"])
@pytest.mark.parametrize("is_matrix_real", [False, True])
def test_complex_sketch_solves_explicitly_sketched_problem(rng, convert_matrix, side, is_matrix_real):
    A, target = draw_complex(rng, 12, 10), draw_complex(rng, 10)
    A = A.real if is_matrix_real else A
    projection = sd.random_projection(A.shape[side == "samples"], 6, random_state=0)
    R = projection.adjoint(np.eye(6)).T
    g, h = saddle.ElasticNet(0.1, 5), saddle.SquaredLossConjugate(target)
    solution = saddle.solve(g, h, convert_matrix(A), sketch=projection, side=side, gamma_w=0.4, tol=1e-10)
    sketched_matrix = A @ R @ R.T if side == "samples" else R @ R.T @ A
    np.testing.assert_allclose(solution.primal, solve_elastic_net(sketched_matrix, target, 0.5, 5), atol=1e-4)


def test_default_gamma_recovers_complex_support_from_sketch(rng):
    A, expected_w = draw_complex(rng, 200, 300) / 25, np.zeros(200, complex)
    expected_w[[3, 70]] = 1j, -1 + 0.5j
    g, h = saddle.ElasticNet(0.01, 0.01), saddle.SquaredLossConjugate(A.conj().T @ expected_w)
    solution = saddle.solve(g, h, A, sketch_size=80, random_state=0)
    assert set(np.argsort(abs(solution.primal))[-2:]) == {3, 70}
    # Rotating the phase of each column of A and of the target leaves the sketched problem unchanged.
    phases = np.sign(draw_complex(rng, 300))
    rotated_h = saddle.SquaredLossConjugate(h.target * phases.conj())
    rotated_solution = saddle.solve(g, rotated_h, A * phases, sketch_size=80, random_state=0)
    assert 0 < solution.gamma_w == pytest.approx(rotated_solution.gamma_w, rel=1e-2)


@pytest.mark.parametrize("gamma_dual", [0, 0.1])
@pytest.mark.parametrize("h", [saddle.SquaredHingeConjugate(), saddle.LogisticConjugate()])
def test_margin_losses_use_real_part_of_scores(rng, h, gamma_dual):
    A, g = draw_complex(rng, 5, 12), saddle.ElasticNet(0, 1)
    solution, real_solution = (
        saddle.solve(g, h, matrix, gamma_dual=gamma_dual, tol=1e-10)
        for matrix in (A, np.vstack([A.real, A.imag]))
    )
    np.testing.assert_allclose(
        np.r_[solution.primal.real, solution.primal.imag], real_solution.primal, atol=1e-4
    )


def test_user_function_restricts_variable_to_nonnegative_reals(rng):
    A, target = draw_complex(rng, 6, 8), draw_complex(rng, 8)
    g = saddle.Function(lambda v, step: np.maximum(v.real, 0) / (1 + step), lambda w: abs(w) @ abs(w) / 2, 1)
    solution = saddle.solve(g, saddle.SquaredLossConjugate(target), A, tol=1e-10)
    expected_w = scipy.optimize.nnls(
        np.vstack([A.real.T, -A.imag.T, np.eye(6)]), np.r_[target.real, target.imag, np.zeros(6)]
    )[0]
    np.testing.assert_allclose(solution.primal, expected_w, atol=1e-4)


@pytest.mark.parametrize("separable", [True, False])
def test_l1_term_of_user_function_penalizes_moduli(rng, separable):
    A, target = draw_complex(rng, 10, 8), draw_complex(rng, 8)
    g = saddle.Function(lambda v, step: v / (1 + step), lambda w: abs(w) @ abs(w) / 2, 1, separable)
    solution = saddle.solve(g, saddle.SquaredLossConjugate(target), A, gamma_w=2, tol=1e-10)
    np.testing.assert_allclose(solution.primal, solve_elastic_net(A, target, 2, 1), atol=1e-4)


def test_l1_term_on_dual_soft_thresholds_complex_residual(rng):
    A, target = draw_complex(rng, 4, 9), draw_complex(rng, 9)
    g, h = saddle.ElasticNet(0, 1), saddle.SquaredLossConjugate(target)
    solution = saddle.solve(g, h, A, gamma_dual=0.6, tol=1e-12)
    residual = target - A.conj().T @ solution.primal
    np.testing.assert_allclose(solution.dual, residual * np.maximum(1 - 0.6 / abs(residual), 0), atol=1e-4)
    np.testing.assert_allclose(solution.primal, A @ solution.dual, atol=1e-4)


def test_solve_rejects_non_finite_imaginary_part(convert_matrix):
    A = np.array([[1, complex(0, np.nan)], [0, 1]])
    with pytest.raises(ValueError, match=r"A .*NaN"):
        saddle.solve(saddle.ElasticNet(1), saddle.SquaredLossConjugate([1, 2]), convert_matrix(A))
