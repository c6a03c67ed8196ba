"""The solver that each shape gets, the fallbacks between solvers, and the bounds of the correlation pass."""

import numpy as np
import pytest
import reference
import scipy.optimize
from reference import normalize_rows, to_dense

import sparsedict as sd
from sparsedict._kernels.integer_products import HAS_FAST_INT8
from sparsedict._kernels.passes.chunks import QuantizedOperands
from sparsedict._kernels.simd import REGISTER_BYTES
from sparsedict.coding._validation import make_batch
from sparsedict.problems.penalties import ElasticNetPenalty
from sparsedict.solvers.correlation_pass import CorrelationPass
from sparsedict.solvers.normalization import normalize_lasso
from sparsedict.solvers.planner import select_sketch

LOW_DIM_SOLVER = "across_signals" if REGISTER_BYTES == 64 else "gram"
INT8 = "_int8" if HAS_FAST_INT8 else ""


@pytest.mark.parametrize(
    ("n_signals", "n_atoms", "n_features", "lasso_solver", "omp_solver"),
    [
        (500, 2, 3, "across_signals", "across_signals"),
        (500, 12, 2000, "across_signals", "across_signals"),
        (500, 60, 5, LOW_DIM_SOLVER, LOW_DIM_SOLVER),
        (500, 256, 64, "gram", "gram"),
        (1, 256, 64, "direct", "batched"),
        (900, 1024, 384, f"gram{INT8}", "batched_int8" if HAS_FAST_INT8 else "gram"),
        (30, 9000, 64, "working_sets", f"batched{INT8}"),
    ],
)
def test_planner_selects_expected_solver_for_each_shape(
    rng, n_signals, n_atoms, n_features, lasso_solver, omp_solver
):
    X, D = (
        normalize_rows(rng.standard_normal((count, n_features), np.float32)) for count in (n_signals, n_atoms)
    )
    result = sd.lasso(X, D, 0.1)
    assert result.solver == lasso_solver
    np.testing.assert_allclose(result.gap, reference.compute_gap(X, D, result.codes, 0.1), atol=1e-12)
    assert sd.omp(X, D, n_nonzero=2).solver == omp_solver


@pytest.mark.parametrize("is_masked", [False, True])
def test_simd_across_signals_solves_every_problem_without_fallback(rng, dtype, is_masked):
    X, D = rng.standard_normal((75, 14)).astype(dtype), (0.5 + rng.standard_normal((9, 14))).astype(dtype)
    observed = rng.random(X.shape).argsort(axis=1) < 12 if is_masked else None
    masks = np.ones(X.shape, bool) if observed is None else observed

    def encode(coder, *arguments, **options):
        result = coder(X, D, *arguments, observed=observed, **options)
        assert result.solver == "across_signals"
        return result

    options = {"l2": 0.2, "weights": rng.uniform(0.5, 2, 9), "positive": True}
    assert (
        reference.compute_gap(
            X, D, encode(sd.lasso, 0.5, **options).codes, 0.5, observed=masks, **options
        ).max()
        < 1e-5
    )
    penalized = encode(sd.lasso, 0.5)
    for bound in ({"max_error": penalized.residual_norm}, {"max_l1": abs(penalized.codes).sum(axis=1)}):
        np.testing.assert_allclose(
            to_dense(encode(sd.lasso_constrained, **bound).codes), to_dense(penalized.codes), atol=2e-3
        )
    expected = [
        scipy.optimize.nnls(D[:, mask].T.astype(float), x[mask].astype(float))[0]
        for x, mask in zip(X, masks, strict=True)
    ]
    np.testing.assert_allclose(to_dense(encode(sd.nnls).codes), expected, atol=1e-5)
    encode(sd.nnls, sum_to_one=True)
    expected = [reference.solve_omp(x[mask], D[:, mask], 4) for x, mask in zip(X[:9], masks, strict=False)]
    np.testing.assert_allclose(to_dense(encode(sd.omp, n_nonzero=4).codes)[:9], expected, atol=1e-5)


def test_signals_that_exceed_the_pivot_limit_fall_back_to_the_gram_solver(rng):
    X, D = rng.standard_normal((40, 50)), rng.standard_normal((32, 50))
    X[::2] = D[:20]
    result = sd.lasso(X, D, 0.01, solver="across_signals")
    assert result.solver == "across_signals+gram"
    np.testing.assert_allclose(result.gap, reference.compute_gap(X, D, result.codes, 0.01), atol=1e-10)
    np.testing.assert_allclose(result.residual_norm, np.linalg.norm(X - result.codes @ D, axis=1), atol=1e-10)


def test_large_supports_move_from_working_sets_to_the_gram_solver(rng):
    X, D = (normalize_rows(rng.standard_normal((count, 150))) for count in (100, 2100))
    result = sd.lasso(X, D, 0.01)
    assert result.solver.endswith("gram")
    assert reference.compute_gap(X, D, result.codes, 0.01).max() < 1e-8


@pytest.mark.parametrize(
    ("coder", "options", "message"),
    [
        (sd.lasso, {"alpha": 1, "solver": "gram", "observed": [True, False]}, "no missing values"),
        (
            sd.lasso,
            {"alpha": 1, "solver": "across_signals", "screening": "st3"},
            "screening='auto' or 'none'",
        ),
        (sd.lasso, {"alpha": 1, "solver": "sketch"}, "at least 1024 atoms"),
        (sd.lasso, {"alpha": 1, "solver": "batched"}, "solver must be one of"),
        (sd.lasso_constrained, {"max_l1": 1, "solver": "gram_int8"}, "alpha, not a bound"),
        (sd.nnls, {"solver": "working_sets"}, "an l1 penalty or bound"),
        (sd.omp, {"n_nonzero": 1, "solver": "batched_int8", "observed": [True, False]}, "no missing values"),
    ],
)
def test_forcing_an_inapplicable_solver_names_the_requirement(coder, options, message):
    with pytest.raises(ValueError, match=message):
        coder(np.eye(2), np.eye(2), **options)


def assert_pass_bounds_hold(R, D, lam, positive, is_sketched):
    batch = make_batch(R, sd.Dictionary(D), 2)
    sketch = select_sketch(batch) if is_sketched else None
    assert bool(sketch) == is_sketched
    passes = CorrelationPass(
        batch.atoms, normalize_lasso(batch.atoms, ElasticNetPenalty(1, 0, positive), 1), sketch, 2
    )
    residuals = batch.compute_normalized_residuals(None)
    selection = passes.select_working_sets(residuals, np.full(len(R), lam), 64).selection
    correlations = R.astype(float) @ D.T if positive else abs(R.astype(float) @ D.T)
    for values, indices, size, bound in zip(
        correlations, selection.atom_indices, selection.sizes, selection.threshold, strict=True
    ):
        max_excluded = np.delete(values, indices[:size]).max()
        assert max_excluded <= bound <= max(max_excluded + 0.15, lam)


@pytest.mark.parametrize("n_features", [5, 70, 300])
@pytest.mark.parametrize("n_residuals", [3, 100])
@pytest.mark.parametrize("lam", [0.01, 0.3])
@pytest.mark.parametrize("positive", [False, True])
def test_excluded_atoms_score_below_the_bound(rng, dtype, n_features, n_residuals, lam, positive):
    # Cubes give rows with a few large values, which have the largest quantization error.
    D, R = (
        normalize_rows(rng.standard_normal((count, n_features)) ** 3).astype(dtype)
        for count in (9000, n_residuals)
    )
    D[:100] = abs(D[:100])
    assert_pass_bounds_hold(R, D, lam, positive, is_sketched=False)


@pytest.mark.parametrize("lam", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("positive", [False, True])
def test_sketched_bound_is_safe(large_patches, rng, lam, positive):
    X, D = large_patches[0], large_patches[1].atoms
    # These atoms and residuals are correlated only outside the sketch.
    noise_atoms = normalize_rows(rng.standard_normal((20, 256), np.float32))
    X, D = np.vstack([X, noise_atoms, normalize_rows(X[:20] + noise_atoms)]), np.vstack([D, noise_atoms])
    assert_pass_bounds_hold(X, D, lam, positive, is_sketched=True)


def test_passes_use_the_sketch_on_patches_but_not_on_a_flat_spectrum(large_patches, rng, monkeypatch):
    product_lengths, select_atoms = [], CorrelationPass._select_from_all_atoms

    def record_lengths(self, operands: QuantizedOperands, refinement, rows, selection):
        product_lengths.extend(
            [operands.atoms.integers.shape[1] // (1 if operands.is_int8 else 2)] * len(rows)
        )
        select_atoms(self, operands, refinement, rows, selection)

    monkeypatch.setattr(CorrelationPass, "_select_from_all_atoms", record_lengths)
    X, D = large_patches
    assert reference.compute_gap(X, D.atoms, sd.lasso(X, D, 0.6).codes, 0.6).max() < 1e-4
    assert np.median(product_lengths) == 64
    assert (
        select_sketch(make_batch(X, sd.Dictionary(rng.standard_normal((5000, 256), np.float32)), 1)) is None
    )


def test_long_signals_on_many_atoms_start_from_a_sketch(rng):
    spectrum = 1 / np.arange(1, 4097, dtype=np.float32) ** 0.7
    X, D = (normalize_rows(rng.standard_normal((count, 4096), np.float32) * spectrum) for count in (8, 8200))
    result = sd.lasso(X, sd.Dictionary(D), 0.05)
    assert (result.solver, result.sketch_size) == ("sketch", 512)
    assert reference.compute_gap(X, D, result.codes, 0.05).max() < 1e-4


def test_splitting_atoms_between_threads_gives_identical_codes(rng):
    D = normalize_rows(rng.standard_normal((140_000, 64), np.float32))
    X = D[[5, 139_999]] + D[[70_000, 9]]
    serial, parallel = (sd.lasso(X, D, 0.2, n_threads=count) for count in (1, 2))
    assert reference.compute_gap(X, D, serial.codes, 0.2).max() < 1e-4
    assert (serial.codes != parallel.codes).nnz == 0
