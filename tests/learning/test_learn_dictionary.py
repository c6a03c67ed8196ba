import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import skimage.data
from reference import normalize_rows

import sparsedict as sd
from sparsedict.coding.lasso import LassoCoder
from sparsedict.coding.registry import make_coder
from sparsedict.learning.span_reduction import encode_in_span
from sparsedict.learning.statistics import compute_batch_statistics
from sparsedict.problems.signals import Signals


def make_planted_signals(rng, n_signals=6000, positive=False):
    atoms, codes = (
        rng.standard_normal((40, 24)),
        rng.standard_normal((n_signals, 40)) * (rng.random((n_signals, 40)).argsort(1) < 3),
    )
    atoms, codes = (
        (normalize_rows(np.maximum(atoms - 0.5, 1e-9)), abs(codes))
        if positive
        else (normalize_rows(atoms), codes)
    )
    return codes @ atoms + 0.01 * rng.standard_normal((n_signals, 24)), atoms


def compute_objective(D, X, alpha):
    return reference.compute_objective(X, D.atoms, sd.lasso(X, D, alpha).codes, alpha).mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.1, "batch_size": 500},
        {"alpha": 0.1, "method": "batch"},
        {"n_nonzero": 3},
        {"n_nonzero": 3, "method": "ksvd"},
        {"alpha": 0.1, "positive_codes": True, "positive_atoms": True},
    ],
    ids=str,
)
def test_learning_recovers_planted_dictionary(rng, options):
    X, atoms = make_planted_signals(rng, positive="positive_codes" in options)
    D = sd.learn_dictionary(X, 40, random_state=0, **options)
    assert (abs(atoms @ D.atoms.T).max(axis=1) > 0.98).mean() >= 0.95
    np.testing.assert_allclose(np.linalg.norm(D.atoms, axis=1), 1)
    assert "positive_atoms" not in options or D.atoms.min() >= 0


def test_atoms_depend_on_seed_but_not_on_parallelism(patches):
    def learn_atoms(**options):
        return sd.learn_dictionary(
            patches, 32, max_steps=5, batch_size=5000, **{"random_state": 0} | options
        ).atoms

    with ThreadPoolExecutor(2) as executor:
        for atoms in (learn_atoms(n_threads=2), learn_atoms(executor=executor)):
            np.testing.assert_array_equal(learn_atoms(n_threads=1), atoms)
    assert not np.array_equal(learn_atoms(), learn_atoms(random_state=1))


@pytest.mark.parametrize("scale", [1e-20, 255, 1e20])
@pytest.mark.parametrize("method", ["online", "ksvd"])
def test_learning_is_scale_invariant(patches, scale, method):
    unscaled, scaled = (
        sd.learn_dictionary(
            patches[:5000] * np.float32(factor), 32, method=method, max_steps=15, random_state=0
        )
        for factor in (1, scale)
    )
    assert compute_objective(scaled, patches[5000:7000], 0.1) == pytest.approx(
        compute_objective(unscaled, patches[5000:7000], 0.1), rel=0.01
    )
    assert method == "ksvd" or scaled.alpha / scale == pytest.approx(unscaled.alpha)


@pytest.mark.parametrize("convert_pixels", [lambda X: X / 255, np.uint8, lambda X: np.uint16(X * 257)])
def test_default_alpha_gives_sparse_accurate_codes_for_raw_pixels(convert_pixels):
    X = convert_pixels(sd.extract_patches(skimage.data.camera(), 8, 8))
    D = sd.learn_dictionary(X, 64, max_steps=20, random_state=0)
    encoding = sd.lasso(X, D, D.alpha)
    assert 2 < encoding.codes.nnz / len(X) < 30
    assert reference.compute_psnr(encoding.codes @ D.atoms, X, float(X.max())) > 27


def test_reseeding_replaces_dead_and_duplicate_atoms_without_modifying_init(rng):
    X = np.pad(make_planted_signals(rng)[0], ((0, 0), (0, 1)))
    init = np.vstack([np.tile(X[0], (20, 1)), np.tile(np.eye(25)[-1], (20, 1))])
    original_init = init.copy()
    D = sd.learn_dictionary(X, 40, alpha=0.1, init=init, random_state=0)
    assert len(np.unique(sd.lasso(X, D, 0.1).codes.indices)) == 40
    assert sd.mutual_coherence(D) < 0.95
    np.testing.assert_array_equal(init, original_init)


def test_batch_objective_decreases_monotonically(patches):
    objective = sd.learn_dictionary(patches[:2000], 16, method="batch", max_steps=8, random_state=0).history[
        "objective"
    ]
    assert (np.diff(objective) < 0).all()


def test_learning_stops_on_convergence_or_callback(patches):
    objectives = []
    D = sd.learn_dictionary(
        patches, 16, random_state=0, callback=lambda progress: objectives.append(progress.objective)
    )
    assert 8 < len(objectives) < 300
    np.testing.assert_array_equal(D.history["objective"], objectives)
    assert (
        len(
            sd.learn_dictionary(patches, 16, callback=lambda progress: progress.step == 3).history[
                "objective"
            ]
        )
        == 3
    )


def test_resume_matches_uninterrupted_run(patches):
    states = []
    options = {"max_steps": 30, "tol": 0, "batch_size": 300, "random_state": 3, "projection": 20}
    uninterrupted = sd.learn_dictionary(patches, 16, callback=states.append, **options)
    for state in (states[7], states[20], states[-1]):
        np.testing.assert_array_equal(
            sd.learn_dictionary(patches, 16, resume=state, **options).pixel_atoms, uninterrupted.pixel_atoms
        )


def test_projected_dictionary_has_atoms_in_pixel_space(rng):
    X, atoms = make_planted_signals(rng)
    D = sd.learn_dictionary(X, 40, projection=sd.random_projection(24, 16, random_state=0), random_state=0)
    assert (D.atoms.shape, D.pixel_atoms.shape) == ((40, 16), (40, 24))
    assert np.median(abs(atoms @ normalize_rows(D.pixel_atoms).T).max(axis=1)) > 0.98
    with pytest.raises(ValueError, match=r"D\.encode"):
        sd.lasso(X, D, 0.1)


def test_learning_accepts_duplicate_signals_fewer_than_atoms():
    X = np.tile(np.eye(5)[:3], (2, 1))
    D = sd.learn_dictionary(X, 10, alpha=0.1, random_state=0)
    np.testing.assert_allclose(sd.lasso(X, D, 0.1).residual_norm, 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros((5, 3)), {}, "nothing to learn from"),
        (np.zeros((0, 3)), {}, "nothing to learn from"),
        ([[1, np.nan, 0]], {}, "NaN"),
        (np.eye(3), {"alpha": 50}, "every code is empty"),
        (np.eye(3), {"alpha": 0.1, "n_nonzero": 1}, "not both"),
        (np.eye(3), {"method": "batch", "batch_size": 2}, "batch_size"),
        (np.eye(3), {"method": "ksvd", "positive_codes": True}, "positive_codes"),
        (np.eye(3), {"projection": 2, "observed": np.eye(3)}, "observed cannot"),
        (np.eye(3), {"projection_kind": "range"}, "requires a size"),
        (np.eye(3), {"projection": 4, "projection_kind": "range"}, "only 3 feature"),
        ([[1, np.nan, 0]], {"observed": [True, True, False]}, "NaN"),
        (np.eye(3), {"init": np.eye(3)}, "init must have shape"),
        (np.eye(3), {"method": "magic"}, "method must be one of"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(X, options, message):
    with pytest.raises(ValueError, match=message):
        sd.learn_dictionary(X, 2, **options)


def test_averaging_lowers_validation_objective(patches):
    states = []
    D = sd.learn_dictionary(
        patches[2000:], 64, alpha=0.15, batch_size=64, max_steps=150, random_state=0, callback=states.append
    )
    np.testing.assert_allclose(np.linalg.norm(D.atoms, axis=1), 1, rtol=1e-6)
    assert compute_objective(D, patches[:2000], 0.15) < 0.997 * compute_objective(
        sd.Dictionary(states[-1].latest), patches[:2000], 0.15
    )


def test_batch_size_grows_unless_specified(patches):
    def record_batch_sizes(**options):
        signal_totals = [0]
        sd.learn_dictionary(
            patches,
            8,
            max_steps=110,
            tol=0,
            callback=lambda progress: signal_totals.append(progress.n_seen),
            **options,
        )
        return np.diff(signal_totals)

    assert record_batch_sizes()[[0, -1]].tolist() == [256, 4096]
    assert set(record_batch_sizes(batch_size=300)) == {300}


@pytest.mark.parametrize("n_features", [5, 64, 1100])
def test_batch_statistics_match_dense_reference(rng, dtype, n_features, monkeypatch):
    monkeypatch.setattr("sparsedict._parallel._MIN_ELEMENTS_PER_TASK", 1)
    X, atoms = (normalize_rows(rng.standard_normal((n_rows, n_features))).astype(dtype) for n_rows in (30, 9))
    statistics, _ = compute_batch_statistics(LassoCoder(0.01), Signals(X), sd.Dictionary(atoms), 2)
    np.testing.assert_equal(
        statistics, compute_batch_statistics(LassoCoder(0.01), Signals(X), sd.Dictionary(atoms), 1)[0]
    )
    W = reference.to_dense(sd.lasso(X, atoms, 0.01).codes)
    np.testing.assert_allclose(statistics.negative_gradient[:, :n_features], W.T @ (X - W @ atoms), atol=1e-5)
    np.testing.assert_allclose(statistics.usage, (W**2).sum(axis=0), rtol=1e-3)
    np.testing.assert_allclose(statistics.curvature, abs(W).T @ abs(W).sum(axis=1), rtol=1e-3)


def test_compressed_update_matches_uncompressed_update(rng, dtype, monkeypatch):
    X, init = (normalize_rows(rng.standard_normal((n_rows, 520))).astype(dtype) for n_rows in (300, 12))
    init[5] = init[4]
    options = {"alpha": 0.02, "init": init, "method": "batch", "max_steps": 2, "random_state": 0}
    compressed = sd.learn_dictionary(X, 12, **options)
    monkeypatch.setattr("sparsedict.learning.updates.MIN_FEATURES_FOR_DENSE_PRODUCTS", 1000)
    uncompressed = sd.learn_dictionary(X, 12, **options)
    assert not np.array_equal(compressed.atoms, uncompressed.atoms)
    np.testing.assert_allclose(compressed.atoms, uncompressed.atoms, atol=1e-4)


def test_over_relaxation_accelerates_batch_learning(patches, monkeypatch):
    def compute_final_objective():
        D = sd.learn_dictionary(patches[:3000], 48, alpha=0.15, method="batch", max_steps=7, random_state=0)
        return D.history["objective"][-1]

    relaxed_objective = compute_final_objective()
    monkeypatch.setattr("sparsedict.learning.step._OVER_RELAXATION", 0.0)
    assert relaxed_objective < compute_final_objective()


@pytest.mark.parametrize("method", ["online", "batch", "ksvd"])
def test_atoms_are_independent_of_kernel_block_size(patches, monkeypatch, method):
    def learn_atoms():
        return sd.learn_dictionary(patches[:3000], 16, method=method, max_steps=2, random_state=0).atoms

    expected = learn_atoms()
    monkeypatch.setattr("sparsedict.learning.statistics._MULTIPLICATIONS_PER_CALL", 50_000)
    np.testing.assert_array_equal(learn_atoms(), expected)


@pytest.mark.parametrize("options", [{"alpha": 0.05}, {"alpha": 0.05, "positive": True}, {"n_nonzero": 3}])
def test_span_reduction_preserves_codes(rng, dtype, options):
    atoms = normalize_rows(rng.standard_normal((10, 600)) + 1)
    D = sd.Dictionary(np.vstack([atoms, atoms[:1]]).astype(dtype))
    X = normalize_rows(
        rng.standard_normal((200, 10)) @ atoms + 0.05 * rng.standard_normal((200, 600))
    ).astype(dtype)
    direct, reduced = (
        coder(Signals(X), D, 2)
        for coder in (make_coder(**options), functools.partial(encode_in_span, make_coder(**options)))
    )
    np.testing.assert_allclose(reduced.codes @ D.atoms, direct.codes @ D.atoms, atol=1e-5)
    np.testing.assert_allclose(reduced.residual_norm, direct.residual_norm, atol=1e-5)


def test_dense_gradient_path_matches_reference(rng):
    X, D = rng.standard_normal((50, 1100)), sd.Dictionary(normalize_rows(rng.standard_normal((6, 1100))))
    statistics, _ = compute_batch_statistics(make_coder(n_nonzero=4), Signals(X), D, 2)
    W = sd.omp(X, D, n_nonzero=4).codes.toarray()
    np.testing.assert_allclose(statistics.negative_gradient[:, :1100], W.T @ (X - W @ D.atoms), atol=1e-10)
