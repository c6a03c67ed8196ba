import h5py
import numpy as np
import pytest
import reference
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from reference import normalize_rows, to_dense
from sklearn.svm import LinearSVC

import sparsedict as sd
from sparsedict import saddle

CONJUGATES = {"squared_hinge": saddle.SquaredHingeConjugate(), "logistic": saddle.LogisticConjugate()}


@pytest.fixture
def binary_dataset(rng):
    X = rng.standard_normal((120, 200)) * (rng.random((120, 200)) < 0.3)
    return X, np.sign(X[:, :5].sum(axis=1) + 0.3 * rng.standard_normal(120))


@pytest.mark.parametrize("matrix_format", ["dense", "sparse", "operator", "hdf5"])
def test_solve_matches_lasso_for_each_matrix_format(rng, tmp_path, matrix_format):
    x, D = rng.standard_normal(15), rng.standard_normal((25, 15))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        A = {
            "dense": D,
            "sparse": scipy.sparse.coo_array(D),
            "operator": scipy.sparse.linalg.aslinearoperator(D),
            "hdf5": file.create_dataset("a", data=D),
        }[matrix_format]
        solution = saddle.solve(saddle.ElasticNet(1.5), saddle.SquaredLossConjugate(x), A, tol=1e-9)
    np.testing.assert_allclose(solution.primal, reference.solve_lasso(x, D, 1.5), atol=1e-4)
    np.testing.assert_allclose(solution.dual, x - solution.primal @ D, atol=1e-4)
    assert solution.gap <= 1e-9


def project_onto_simplex(v, step):
    shift = ((np.cumsum(np.sort(v)[::-1]) - 1) / np.arange(1, len(v) + 1)).max()
    return np.maximum(v - shift, 0)


def test_solve_matches_linprog_on_matrix_game(rng):
    A, simplex = rng.random((6, 8)), saddle.Function(project_onto_simplex, lambda x: 0)
    game_value = scipy.optimize.linprog(
        np.r_[np.zeros(6), 1],
        A_ub=np.c_[-A.T, -np.ones(8)],
        b_ub=np.zeros(8),
        A_eq=[np.r_[np.ones(6), 0]],
        b_eq=[1],
        bounds=[(0, None)] * 6 + [(None, None)],
    ).fun
    assert saddle.solve(simplex, simplex, A).objective == pytest.approx(game_value, rel=1e-5)


@pytest.mark.parametrize("separable", [True, False])
def test_l1_terms_apply_to_user_functions(rng, separable):
    A, center = rng.standard_normal((6, 4)), rng.standard_normal(6)
    g = saddle.Function(
        lambda v, t: np.clip((v + t * center) / (1 + t), -0.5, 0.5),
        lambda w: ((w - center) ** 2).sum() / 2,
        1,
        separable,
    )
    h = saddle.Function(lambda v, t: np.clip(v, -1, 1), lambda dual: 0, 0, separable)
    solution = saddle.solve(g, h, A, gamma_w=0.2, gamma_dual=0.1, tol=1e-8)

    def compute_objective(w):
        return ((w - center) ** 2).sum() / 2 + 0.2 * abs(w).sum() + np.maximum(abs(A.T @ w) - 0.1, 0).sum()

    assert solution.objective == pytest.approx(compute_objective(solution.primal), rel=1e-6)
    perturbed_points = np.clip(solution.primal + 1e-2 * rng.standard_normal((2000, 6)), -0.5, 0.5)
    assert min(map(compute_objective, perturbed_points)) >= solution.objective - 1e-6


def test_sketched_lasso_and_general_solver_agree_on_problem_4(patches):
    D, x = patches[:100].astype(float), patches[200].astype(float)
    sketch = sd.sketch_dictionary(D, 24, random_state=0)
    general_solution = saddle.solve(
        saddle.ElasticNet(0.1),
        saddle.SquaredLossConjugate(x),
        D,
        sketch=sketch.projection,
        side="samples",
        gamma_w=0,
        tol=1e-10,
    )
    np.testing.assert_allclose(
        to_dense(sd.sketched_lasso(x, sketch, 0.1, refine="none").codes)[0],
        general_solution.primal,
        atol=1e-4,
    )


@pytest.mark.parametrize("loss", CONJUGATES)
@pytest.mark.parametrize("sketch_size", [None, 60])
def test_classifier_and_general_solver_agree(binary_dataset, loss, sketch_size):
    X, y = binary_dataset
    model = sd.SparseLinearClassifier(
        loss, 2, 0.5, False, sketch_size, refine="none", random_state=0, tol=1e-9
    ).fit(X, y)
    general_solution = saddle.solve(
        saddle.ElasticNet(2, 0.5),
        CONJUGATES[loss],
        X.T * y,
        sketch_size=sketch_size,
        random_state=0,
        tol=1e-10,
        gamma_w=model.gamma_[0],
    )
    assert model.coef_.any()
    np.testing.assert_allclose(model.coef_[0], general_solution.primal, atol=1e-3)


@pytest.mark.parametrize("make_matrix", [np.array, scipy.sparse.csr_array])
def test_classifier_matches_liblinear(binary_dataset, make_matrix):
    X, y = binary_dataset
    reference_model = LinearSVC(penalty="l1", C=0.5, fit_intercept=False, tol=1e-10, max_iter=10**5).fit(X, y)
    np.testing.assert_allclose(
        sd.SparseLinearClassifier(alpha=2, fit_intercept=False, tol=1e-10).fit(make_matrix(X), y).coef_,
        reference_model.coef_,
        atol=1e-5,
    )


@pytest.mark.parametrize("loss", CONJUGATES)
def test_intercept_is_not_penalized(binary_dataset, loss):
    X, y = binary_dataset
    base_model, shifted_model = (
        sd.SparseLinearClassifier(loss, 2, tol=1e-9).fit(X + offset, y) for offset in (0, 100)
    )
    np.testing.assert_allclose(
        base_model.decision_function(X), shifted_model.decision_function(X + 100), atol=1e-3
    )


@pytest.mark.parametrize("side", ["features", "samples"])
def test_default_gamma_recovers_planted_support(rng, side):
    y = rng.choice([-1, 1], 600)
    X = rng.standard_normal((600, 800)) / 40
    X[:, :4] = y[:, None] * rng.uniform(0.2, 0.5, (600, 4))
    solution = saddle.solve(
        saddle.ElasticNet(1, 0.1),
        CONJUGATES["squared_hinge"],
        X.T * y,
        sketch_size=200,
        side=side,
        random_state=0,
        tol=1e-4,
    )
    assert solution.gamma_w > 0
    assert set(np.argsort(-abs(solution.primal))[:4]) == {0, 1, 2, 3}
    assert np.count_nonzero(solution.primal) < 60


def test_sketched_solve_does_not_form_dense_matrix():
    A = scipy.sparse.eye_array(200_000)  # ARRᵀ would take 320 GB
    solution = saddle.solve(
        saddle.ElasticNet(0, 1e4),
        saddle.SquaredLossConjugate(np.ones(200_000)),
        A,
        sketch_size=2,
        gamma_w=0,
        tol=1e-3,
        random_state=0,
    )
    assert solution.converged


@pytest.mark.parametrize("theorem", range(1, 8))
def test_theorem_bounds_hold_and_decrease_with_sketch_size(rng, theorem):
    A, x = normalize_rows(rng.standard_normal((20, 20))) / 2, rng.standard_normal(20)
    g, h = saddle.ElasticNet(0.3, 1), saddle.SquaredLossConjugate(x)
    exact = saddle.solve(g, h, A)
    bounds, larger_sketch_bounds = (
        saddle.theorem_bounds(theorem, A, exact.primal, exact.dual, size, 1, 1) for size in (200, 800)
    )
    sketched_solution = saddle.solve(
        g,
        h,
        A,
        sketch_size=200,
        side=bounds.side,
        gamma_w=bounds.gamma_w,
        gamma_dual=bounds.gamma_dual,
        random_state=0,
    )
    assert np.linalg.norm(sketched_solution.primal - exact.primal) <= bounds.primal_error
    assert np.linalg.norm(sketched_solution.dual - exact.dual) <= bounds.dual_error
    assert min(larger_sketch_bounds[3:]) <= min(bounds[3:]) / 2
    assert not sketched_solution.primal.any()


def test_theorem_1_matches_explicit_formula():
    root = np.sqrt(6 / 600 * np.log(4 * 2 / 0.05))
    gamma_dual = 2 * 3 * root
    gamma_w = 2 * 2 * root + 6 * gamma_dual / 4 * (
        1 + 7 * np.sqrt(6 / 600 * (np.log(160) + 16 * np.log(18 / 8)))
    )
    assert saddle.theorem_bounds(1, np.eye(2), [3, 0], [0, 2], 600, 5, 4)[1:4] == pytest.approx(
        (gamma_w, gamma_dual, 3 * gamma_w / 5)
    )


@pytest.mark.parametrize("loss", CONJUGATES)
@pytest.mark.parametrize("make_matrix", [np.array, np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_classifier_is_invariant_to_feature_scale(binary_dataset, loss, make_matrix, scale):
    X, y = binary_dataset
    base_model, scaled_model = (
        sd.SparseLinearClassifier(loss, 2 * feature_scale, tol=1e-9).fit(make_matrix(X * feature_scale), y)
        for feature_scale in (1, scale)
    )
    np.testing.assert_allclose(scaled_model.coef_ * scale, base_model.coef_, atol=1e-4)


@pytest.mark.parametrize("loss", CONJUGATES)
@pytest.mark.parametrize(("alpha", "l2"), [(1, 0), (0, 1e-3), (0.1, 1e-3)])
def test_classifier_satisfies_kkt_on_nearly_dependent_features(rng, loss, alpha, l2):
    X = 100 * rng.standard_normal((300, 3)) @ rng.standard_normal((3, 40)) + 0.1 * rng.standard_normal(
        (300, 40)
    )
    y = np.sign(X[:, 0] + 100 * rng.standard_normal(300))
    model = sd.SparseLinearClassifier(loss, alpha, l2, tol=1e-9).fit(X, y)
    w, margins = model.coef_[0], y * model.decision_function(X)
    negative_gradient = X.T @ (
        y * (1 / (1 + np.exp(margins)) if loss == "logistic" else 2 * np.maximum(1 - margins, 0))
    )
    assert (
        np.where(
            w, abs(negative_gradient - l2 * w - alpha * np.sign(w)), abs(negative_gradient) - alpha
        ).max()
        < 1e-4
    )


def test_target_accepts_list_and_must_match_matrix_shape():
    h = saddle.SquaredLossConjugate([3, 0.5])
    np.testing.assert_allclose(saddle.solve(saddle.ElasticNet(1), h, np.eye(2)).primal, [2, 0], atol=1e-2)
    with pytest.raises(ValueError, match="target has 2 values"):
        saddle.solve(saddle.ElasticNet(1), h, np.eye(3))
