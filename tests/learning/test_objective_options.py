"""Robust weights, intercepts, sample weights, fixed atoms and the held-out stopping rule."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from reference import normalize_rows

import sparsedict as sd
from sparsedict.cli.learn import learn
from sparsedict.learning.robust import compute_robust_scales
from sparsedict.learning.stopping import StoppingRule

SPARSITY_OPTIONS = [{}, {"alpha": 0.2}, {"n_nonzero": 3}]


@pytest.fixture(scope="module")
def planted():
    """Return 4,000 signals that each combine 3 of 48 atoms of 32 features, and the atoms."""
    rng = np.random.default_rng(0)
    atoms = normalize_rows(rng.standard_normal((48, 32)))
    support = rng.random((4000, 48)).argsort(axis=1) < 3
    X = (support * rng.uniform(0.5, 1.5, support.shape) * rng.choice([-1, 1], support.shape)) @ atoms
    return (X + 0.01 * rng.standard_normal(X.shape)).astype(np.float32), atoms


def compute_recovery_rate(atoms, learned_atoms):
    return (abs(atoms @ normalize_rows(learned_atoms).T).max(axis=1) > 0.95).mean()


def add_outliers(X, rng, kind="noise", scale=50):
    """Return a copy of `X` in which 5% of the signals have about `scale` times their norm."""
    X, n_outliers = X.copy(), len(X) // 20
    X[:n_outliers] = (
        scale
        * {
            "noise": 0.3 * rng.standard_normal((n_outliers, X.shape[1])),
            "signal": X[:n_outliers],
            "saturated": 0.3,
            "spike": 1.7 * np.eye(X.shape[1])[rng.integers(X.shape[1], size=n_outliers)],
        }[kind]
    )
    return X


def test_robust_scales_are_continuous_and_redescending():
    norms = np.array([0, 1, 2, 2 + 1e-9, 4, 2e6])
    np.testing.assert_allclose(norms * compute_robust_scales(norms, 2), [0, 1, 2, 2, 1, 2e-6])


@pytest.mark.parametrize("options", SPARSITY_OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("kind", "scale"), [("noise", 3), ("noise", 200), ("signal", 10), ("saturated", 50), ("spike", 10)]
)
def test_learning_recovers_atoms_despite_outliers(planted, rng, options, kind, scale):
    X, atoms = planted
    D = sd.learn_dictionary(add_outliers(X, rng, kind, scale), 48, random_state=0, **options)
    assert compute_recovery_rate(atoms, D.atoms) > 0.9


def test_unweighted_objective_fits_outliers(planted, rng):
    X = add_outliers(planted[0], rng, "saturated")
    robust_model, unweighted_model = (
        sd.learn_dictionary(X, 4, n_nonzero=1, robust=flag, random_state=0) for flag in (True, False)
    )
    assert (
        abs(unweighted_model.atoms.sum(axis=1)).max() / np.sqrt(32)
        > 0.99
        > abs(robust_model.atoms.sum(axis=1)).max() / np.sqrt(32)
    )


@pytest.mark.parametrize("options", SPARSITY_OPTIONS, ids=str)
def test_learning_recovers_rare_foreground_with_outliers(planted, rng, options):
    X, atoms = planted
    X = np.vstack([add_outliers(X, rng), 0.01 * rng.standard_normal((60_000, 32), np.float32)])
    assert compute_recovery_rate(atoms, sd.learn_dictionary(X, 48, random_state=0, **options).atoms) > 0.9


@pytest.mark.parametrize("options", [{}, {"alpha": 0.2}, {"n_nonzero": 4}, {"method": "batch"}], ids=str)
@pytest.mark.parametrize("offset_norm", [1, 100])
def test_offset_atom_represents_shared_offset(planted, rng, options, offset_norm):
    (X, atoms), direction = planted, normalize_rows(rng.standard_normal((1, 32)))[0]
    D = sd.learn_dictionary(
        add_outliers(X, rng, scale=10) + offset_norm * direction, 49, random_state=0, **options
    )
    assert D.intercept is None
    assert D.atoms[0] @ direction > 0.99
    assert compute_recovery_rate(atoms, D.atoms) > 0.9


@pytest.mark.parametrize("variant", ["complete", "masked", "projected"])
def test_intercept_is_robust_mean(planted, rng, variant):
    X, atoms = planted
    options = {"masked": {"observed": rng.random(X.shape) > 0.2}, "projected": {"projection": 28}}.get(
        variant, {}
    )
    D = sd.learn_dictionary(add_outliers(X, rng) + 7, 48, fit_intercept=True, random_state=0, **options)
    np.testing.assert_allclose(D.intercept, 7, atol=0.03)
    assert compute_recovery_rate(atoms, D.pixel_atoms) > 0.9
    assert np.abs(D.decode(D.encode(X + 7)) - X - 7).mean() < 0.12


def test_nonnegative_intercept_is_baseline(rng):
    stains = normalize_rows(np.array([[0.62, 0.72, 0.3], [0.1, 0.97, 0.14]]))
    X = rng.gamma(2, 0.4, (3000, 2)) * (rng.random((3000, 2)) < 0.6) @ stains + [1, 2, 3]
    D = sd.learn_dictionary(
        X, 2, fit_intercept=True, positive_codes=True, positive_atoms=True, random_state=0
    )
    np.testing.assert_allclose(D.intercept, [1, 2, 3], atol=0.01)
    assert (stains @ D.atoms.T).max(axis=1).min() > 0.995


def test_hierarchy_with_intercept_is_shift_invariant(planted):
    X = planted[0].astype(np.float64)
    unshifted, shifted = (
        sd.learn_hierarchy(X + shift, (4, 16), (8, 16), (0.3, 0.1), 0, max_steps=3, fit_intercept=True)
        for shift in (0, 50)
    )
    np.testing.assert_allclose(shifted.intercept, unshifted.intercept + 50, atol=0.01)
    assert np.abs(shifted.decode(shifted.encode(X + 50)) - 50 - X).mean() < np.abs(X).mean()


def test_options_give_same_atoms_on_executor_and_after_resuming(planted, rng):
    X, states = add_outliers(planted[0], rng) + 1, []
    options = {
        "sample_weight": rng.random(len(X)),
        "fixed_atoms": planted[1][:2],
        "max_steps": 12,
        "random_state": 0,
    }
    expected = sd.learn_dictionary(X, 49, callback=states.append, **options)
    assert len(states[0].common_part) == 32
    with ThreadPoolExecutor(2) as executor:
        for execution_options in ({"executor": executor}, {"resume": states[5]}):
            D = sd.learn_dictionary(X, 49, **options, **execution_options)
            np.testing.assert_equal((D.atoms, D.history), (expected.atoms, expected.history))
    assert expected.history["n_signals"].sum() == states[-1].n_seen


def test_fractional_sample_weights_determine_intercept(rng):
    X = rng.standard_normal((200, 4)) + np.repeat([0, 1], 100)[:, None]
    weights = np.repeat([0.13, 0.71], 100)
    D = sd.learn_dictionary(X, 2, sample_weight=weights, fit_intercept=True, robust=False, max_steps=1)
    np.testing.assert_allclose(D.intercept, np.average(X, axis=0, weights=weights), atol=0.02)


@pytest.mark.parametrize("method", ["online", "batch", "ksvd"])
def test_fixed_atoms_never_change(planted, method):
    X, atoms = planted
    fixed_atoms = np.vstack([2 * atoms[:1], atoms[1:24], atoms[1:2]]).astype(np.float32)
    D = sd.learn_dictionary(X, 49, fixed_atoms=fixed_atoms, method=method, random_state=0)
    np.testing.assert_array_equal(D.atoms[:25], fixed_atoms)
    assert compute_recovery_rate(atoms[24:], D.atoms[25:]) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, -1, 1]}, "sample_weight"),
        ({"sample_weight": [1, 1]}, "sample_weight"),
        ({"fixed_atoms": np.eye(3)}, "at most n_atoms=2 rows"),
        ({"fixed_atoms": np.zeros((1, 3))}, "row 0 of fixed_atoms is zero"),
        ({"fixed_atoms": np.eye(1, 3), "projection": 2}, "cannot be combined with projection"),
    ],
)
def test_invalid_objective_options_raise_descriptive_errors(options, message):
    with pytest.raises(ValueError, match=message):
        sd.learn_dictionary(np.eye(3), 2, **options)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_partial_fit_handles_outliers_offset_and_weights(planted, rng, fit_intercept):
    X, atoms = planted
    X = np.vstack([add_outliers(X, rng) + 1, np.eye(32)[rng.integers(4, size=1000)] * 2])
    weights, fixed_atoms = np.repeat([0.3, 0], [4000, 1000]), atoms[:2]
    model = sd.DictionaryLearning(49, fit_intercept=fit_intercept, fixed_atoms=fixed_atoms, random_state=0)
    for indices in np.split(np.concatenate([rng.permutation(5000) for _ in range(8)]), 200):
        model.partial_fit(X[indices], sample_weight=weights[indices])
    np.testing.assert_array_equal(model.components_[:2], fixed_atoms)
    assert compute_recovery_rate(atoms, model.components_) > 0.9
    assert np.abs(model.inverse_transform(model.transform(X[200:400])) - X[200:400]).mean() < 0.12


def test_default_alpha_gives_sparse_codes_on_flat_spectrum(rng):
    X = rng.standard_normal((700, 384), np.float32)
    for model in (
        sd.DictionaryLearning(512, max_steps=2, random_state=0),
        sd.SparseCoder(normalize_rows(X[:500] - X[1:501])),
    ):
        assert 10 < np.count_nonzero(model.fit(X[:600]).transform(X[600:]), axis=1).mean() < 64


def test_stopping_rule_excludes_evaluation_signals_from_training(rng):
    rule = StoppingRule(np.ones(8192), rng.permutation(8192), 64, None, needs_evaluation=True)
    assert len(rule.evaluation_indices) == 512
    np.testing.assert_array_equal(
        np.sort([*rule.training_indices, *rule.evaluation_indices]), np.arange(8192)
    )


def test_learning_on_noise_stops_at_first_convergence_check(rng):
    D = sd.learn_dictionary(rng.standard_normal((2400, 16), np.float32), 1024, random_state=0)
    assert len(D.history["objective"]) <= 24


@pytest.mark.parametrize("n_samples", [1000, 4000])
def test_learn_command_reads_weights_and_fixed_atoms(planted, tmp_path, monkeypatch, n_samples):
    monkeypatch.chdir(tmp_path)
    X, atoms = planted
    np.save("signals.npy", X + np.repeat([0, 5], 2000)[:, None])
    np.save("weights.npy", np.repeat([0, 1], 2000))
    sd.save("fixed.h5", sd.Dictionary(atoms[:3]))
    arguments = (
        f"signals.npy -o model.h5 --atoms 8 --steps 2 --samples {n_samples} --fit-intercept --no-robust "
        "--sample-weight weights.npy --fixed-atoms fixed.h5"
    )
    assert CliRunner().invoke(learn, arguments, catch_exceptions=False).exit_code == 0
    D = sd.load("model.h5")
    np.testing.assert_array_equal(D.atoms[:3], atoms[:3])
    np.testing.assert_allclose(D.intercept, 5, atol=0.05)


@pytest.mark.parametrize("n_atoms", [4, (2, 4)])
def test_learn_file_stores_patch_intercept_in_input_units(tmp_path, rng, n_atoms):
    np.save(tmp_path / "ramp.npy", 100.0 * np.arange(3000) + rng.standard_normal(3000))
    model = sd.learn_file(
        tmp_path / "ramp.npy",
        tmp_path / "model.h5",
        n_atoms,
        patch_size=(8,),
        fit_intercept=True,
        max_steps=2,
    )
    np.testing.assert_allclose(model.intercept, 100 * (np.arange(8) - 3.5), atol=0.2)
