"""Default learning across offsets, structured outliers and rare foregrounds."""

import numpy as np
import pytest
from reference import normalize_rows

import sparsedict as sd
from sparsedict.learning.conditioning import apply_robust_weights
from sparsedict.learning.offset import estimate_offset
from sparsedict.learning.training_set import TrainingSet


def make_planted_signals(rng, n_signals, n_atoms, n_features, n_nonzero, signs=(-1, 1)):
    atoms = normalize_rows(rng.standard_normal((n_atoms, n_features)))
    support = rng.random((n_signals, n_atoms)).argsort(axis=1) < n_nonzero
    X = (support * rng.uniform(0.5, 1.5, support.shape) * rng.choice(signs, support.shape)) @ atoms
    return (X + 0.01 * rng.standard_normal(X.shape)).astype(np.float32), atoms


def compute_recovery_rate(atoms, D, min_cosine=0.95):
    return (abs(atoms @ D.atoms.T).max(axis=1) > min_cosine).mean()


def compute_offset_norm(X, n_atoms):
    training_set = TrainingSet.from_arrays(X, None, 1)
    offset = estimate_offset(training_set, apply_robust_weights(training_set, n_atoms), n_atoms)
    return 0 if offset is None else np.linalg.norm(offset.vector)


def test_offset_estimate_is_continuous_and_approaches_mean(rng):
    X, direction = make_planted_signals(rng, 2000, 24, 32, 3)[0], normalize_rows(rng.standard_normal((1, 32)))
    true_norms = np.linspace(0, 2, 41)
    estimated_norms = np.array([compute_offset_norm(X + norm * direction, 24) for norm in true_norms])
    assert estimated_norms[0] == 0
    assert abs(np.diff(estimated_norms)).max() < 0.12
    assert abs(true_norms - estimated_norms).max() < 0.4


@pytest.mark.parametrize(("n_atoms", "n_nonzero"), [(4, 2), (8, 3), (48, 3)])
def test_mean_of_nonnegative_codes_is_not_an_offset(rng, n_atoms, n_nonzero):
    X = make_planted_signals(rng, 2000, n_atoms, 32, n_nonzero, signs=[1])[0]
    assert compute_offset_norm(X, n_atoms) < 0.4 * np.linalg.norm(X.mean(axis=0))


def test_brightness_of_patches_is_not_an_offset(patches, rng):
    assert compute_offset_norm(patches[:2000] + rng.uniform(0, 2, (2000, 1)), 32) == 0


@pytest.mark.parametrize("options", [{}, {"alpha": 0.2}, {"n_nonzero": 2}, {"positive_codes": True}], ids=str)
def test_small_dictionary_recovers_atoms_at_every_offset(rng, options):
    X, atoms = make_planted_signals(rng, 1200, 16, 48, 2, [1] if "positive_codes" in options else [-1, 1])
    direction = normalize_rows(rng.standard_normal((1, 48))).astype(np.float32)
    recovery_rates = [
        compute_recovery_rate(atoms, sd.learn_dictionary(X + norm * direction, 18, random_state=0, **options))
        for norm in (0, 0.3, 0.5, 0.8, 1.5, 100)
    ]
    assert min(recovery_rates) > 0.85


@pytest.mark.parametrize("options", [{}, {"n_nonzero": 3}], ids=str)
def test_learning_recovers_rare_foreground_on_correlated_background(rng, options):
    foreground, atoms = make_planted_signals(rng, 1500, 24, 20, 3)
    background = 0.01 * rng.standard_normal((28_500, 20)).cumsum(axis=1)
    D = sd.learn_dictionary(np.vstack([foreground, background]), 28, random_state=0, **options)
    assert compute_recovery_rate(atoms, D) > 0.9


def test_learning_recovers_atoms_despite_low_rank_outliers(rng):
    X, atoms = make_planted_signals(rng, 4000, 30, 20, 3)
    X[:200] = 50 * rng.standard_normal((200, 2)) @ rng.standard_normal((2, 20))
    assert compute_recovery_rate(atoms, sd.learn_dictionary(X, 30, random_state=0)) > 0.85


def test_learning_recovers_stains_from_few_foreground_pixels(rng):
    stains, recovery_rates = normalize_rows(np.array([[0.62, 0.72, 0.3], [0.1, 0.97, 0.14]])), []
    for _ in range(8):
        densities = 0.005 * rng.standard_normal((60_000, 3))
        densities[:40] += rng.gamma(2, 0.4, (40, 2)) * (rng.random((40, 2)) < 0.6) @ stains
        D = sd.learn_dictionary(
            densities.clip(0), 2, positive_codes=True, positive_atoms=True, random_state=0
        )
        recovery_rates.append(compute_recovery_rate(stains, D, 0.99))
    assert np.mean(recovery_rates) > 0.85


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_offset_on_nonnegative_codes_does_not_rotate_atoms(rng, fit_intercept):
    X, atoms = make_planted_signals(rng, 1500, 10, 40, 2, signs=[1])
    D = sd.learn_dictionary(X + 1, 11, positive_codes=True, fit_intercept=fit_intercept, random_state=0)
    assert compute_recovery_rate(atoms, D, 0.985) >= 0.9


def test_learning_recovers_rare_foreground_on_background_of_equal_rank(rng):
    foreground, atoms = make_planted_signals(rng, 600, 16, 24, 2)
    background = 0.1 * make_planted_signals(rng, 29_400, 16, 24, 2)[0]
    D = sd.learn_dictionary(np.vstack([foreground, background]), 20, random_state=0)
    assert compute_recovery_rate(atoms, D) > 0.9
