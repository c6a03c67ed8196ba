"""Learning with default settings, on data with outliers, offsets and missing values."""

import numpy as np
import pytest
import reference
import scipy.sparse
from reference import normalize_rows

import sparsedict as sd


def make_planted_signals(rng, n_signals, n_atoms, n_features, n_nonzero):
    atoms = normalize_rows(rng.standard_normal((n_atoms, n_features)))
    support = rng.random((n_signals, n_atoms)).argsort(axis=1) < n_nonzero
    X = (support * rng.uniform(0.5, 1.5, support.shape) * rng.choice([-1, 1], support.shape)) @ atoms
    return (X + 0.01 * rng.standard_normal(X.shape)).astype(np.float32), atoms


def compute_recovery_rate(atoms, learned_atoms, min_cosine=0.9):
    return (abs(atoms @ np.transpose(learned_atoms)).max(axis=1) > min_cosine).mean()


@pytest.mark.parametrize("options", [{}, {"n_nonzero": 10}], ids=str)
def test_learning_recovers_embedding_atoms(rng, options):
    X, atoms = make_planted_signals(rng, 6000, 512, 128, 10)
    states = []
    D = sd.learn_dictionary(X, 512, max_steps=50, random_state=0, callback=states.append, **options)
    assert compute_recovery_rate(atoms, D.atoms) > 0.9
    assert (states[37].warm_up_alpha > 0) == ("n_nonzero" in options)
    assert states[-1].warm_up_alpha == 0
    resumed = sd.learn_dictionary(X, 512, max_steps=50, resume=states[37], **options)
    np.testing.assert_array_equal(resumed.atoms, D.atoms)


@pytest.mark.parametrize(
    ("n_outliers", "magnitude", "brightness"), [(8, 200, 0), (100, 1e6, 0), (8, 100, 50)]
)
def test_default_alpha_ignores_outliers(rng, n_outliers, magnitude, brightness):
    X = make_planted_signals(rng, 4000, 30, 20, 3)[0] + brightness
    clean_alpha = sd.learn_dictionary(X, 30, max_steps=1, random_state=0).alpha
    for artifacts in (rng.standard_normal((n_outliers, 20)), 10):
        X[:n_outliers] = magnitude * artifacts
        assert sd.learn_dictionary(X, 30, max_steps=1, random_state=0).alpha == pytest.approx(
            clean_alpha, rel=0.05
        )


@pytest.mark.parametrize("options", [{}, {"n_nonzero": 3}], ids=str)
def test_learning_excludes_rare_artifacts(rng, options):
    X, atoms = make_planted_signals(rng, 4000, 30, 20, 3)
    X[:8] = 200 * rng.standard_normal((8, 20))
    assert (
        compute_recovery_rate(atoms, sd.learn_dictionary(X, 30, random_state=0, **options).atoms, 0.98) > 0.9
    )


def test_ksvd_minimizes_lasso_objective(rng):
    X, atoms = make_planted_signals(rng, 2000, 30, 20, 3)
    ksvd, batch = (
        sd.learn_dictionary(X, 30, alpha=0.15, method=method, random_state=0) for method in ("ksvd", "batch")
    )
    assert compute_recovery_rate(atoms, ksvd.atoms, 0.98) > 0.9
    assert ksvd.history["objective"][-1] < 1.02 * batch.history["objective"][-1]


def make_slide(rng, n_pixels, foreground_fraction):
    """Return background noise pixels, of which `foreground_fraction` mix two stains, and the stains."""
    stains = normalize_rows(np.array([[0.62, 0.72, 0.3], [0.1, 0.97, 0.14]]))
    concentrations = rng.gamma(2, 0.4, (n_pixels, 2)) * (rng.random((n_pixels, 2)) < 0.6)
    concentrations[rng.random(n_pixels) > foreground_fraction] = 0
    return np.maximum(concentrations @ stains + 0.005 * rng.standard_normal((n_pixels, 3)), 0), stains


@pytest.mark.parametrize("seed", range(3))
def test_stopping_rule_continues_until_rare_foreground_is_learned(rng, seed):
    X, stains = make_slide(rng, 65_536, 0.002)
    D = sd.learn_dictionary(
        X, 2, alpha=0.1, positive_codes=True, positive_atoms=True, max_steps=400, random_state=seed
    )
    assert compute_recovery_rate(stains, D.atoms, 0.995) == 1


@pytest.mark.parametrize(
    "options", [{}, {"n_nonzero": 3}, {"method": "batch"}, {"method": "ksvd", "n_nonzero": 3}], ids=str
)
def test_learning_recovers_atoms_with_missing_values(rng, options):
    X, atoms = make_planted_signals(rng, 4000, 48, 32, 3)
    observed = rng.random(X.shape) > 0.4
    X[~observed] = np.nan
    D = sd.learn_dictionary(X, 48, observed=observed, max_steps=60, random_state=0, **options)
    assert compute_recovery_rate(atoms, D.atoms, 0.98) > 0.9


def test_default_alpha_is_not_inflated_by_missing_values(patches, rng):
    X = patches[:2000] + 20
    unmasked_alpha = sd.learn_dictionary(X, 8, max_steps=1).alpha
    masked_alpha = sd.learn_dictionary(X, 8, observed=rng.random(X.shape) < 0.7, max_steps=1).alpha
    assert 0.7 * unmasked_alpha < masked_alpha < unmasked_alpha


def test_sparse_input_matches_dense_input(patches):
    X = np.where(abs(patches[:3000]) > 0.15, patches[:3000], 0)
    for learn_model in (
        lambda X: sd.learn_dictionary(
            X, 16, projection=20, projection_kind="range", max_steps=4, random_state=0
        ),
        lambda X: sd.learn_hierarchy(X, (4, 16), (10, 20), (0.3, 0.1), max_steps=2, random_state=0),
    ):
        np.testing.assert_allclose(
            learn_model(scipy.sparse.coo_matrix(X)).pixel_atoms, learn_model(X).pixel_atoms, atol=1e-3
        )


def test_learning_rejects_sizes_beyond_data_or_memory():
    X = np.ones((2000, 64), np.float32)
    with pytest.raises(ValueError, match="limit for 2,000 signals is 20,000"):
        sd.learn_dictionary(X, 10**5)
    with pytest.raises(ValueError, match="limit for 2,000 signals"):
        sd.learn_hierarchy(X, (10, 10**5), (8, 8), (0.3, 0.1))
    wide_signals = scipy.sparse.eye_array(2, 10**7)
    with pytest.raises(ValueError, match="GB of memory"):
        sd.DictionaryLearning(10**5).partial_fit(wide_signals)
    with pytest.raises(ValueError, match="GB of memory"):
        sd.learn_dictionary(wide_signals, 10**5)
    with pytest.raises(ValueError, match="GB of memory"):
        sd.learn_dictionary(wide_signals, 2, projection=10**6)


def test_range_projection_has_lower_error_than_random_projection(patches):
    def compute_error(kind):
        D = sd.learn_dictionary(
            patches, 32, projection=12, projection_kind=kind, max_steps=10, random_state=0
        )
        return np.linalg.norm(patches - D.decode(D.encode(patches)))

    assert compute_error("range") < 0.95 * compute_error("orthogonal")


@pytest.mark.parametrize("max_cholesky_atoms", [4096, 1])
def test_pixel_atoms_match_least_squares(rng, monkeypatch, max_cholesky_atoms):
    monkeypatch.setattr("sparsedict.learning.pixel_atoms._MAX_ATOMS_FOR_CHOLESKY", max_cholesky_atoms)
    X = rng.standard_normal((2500, 150))
    D = sd.learn_dictionary(X, 10, projection=20, max_steps=2, random_state=0)
    expected = np.linalg.lstsq(reference.to_dense(D.encode(X).codes), X)[0]
    np.testing.assert_allclose(D.pixel_atoms, expected, atol=2e-3)


def test_outlier_detection_retains_rare_foreground(rng):
    X, stains = make_slide(rng, 20_000, 0.03)
    D = sd.learn_dictionary(X, 2, positive_codes=True, positive_atoms=True, random_state=0)
    assert compute_recovery_rate(stains, D.atoms, 0.99) == 1


@pytest.mark.parametrize("options", [{"n_nonzero": 4}, {}])
def test_learning_recovers_atoms_despite_shared_offset(rng, options):
    atoms, offset = normalize_rows(rng.standard_normal((96, 64))), rng.standard_normal(64) / 2
    coefficients = rng.uniform(0.5, 1.5, (6000, 3)) * rng.choice([-1, 1], (6000, 3))
    X = np.einsum("ij,ijk->ik", coefficients, atoms[rng.integers(0, 96, (6000, 3))]) + offset
    D = sd.learn_dictionary(X.astype(np.float32), 97, random_state=0, **options)
    assert np.mean(abs(atoms @ D.atoms.T).max(axis=1) > 0.95) > 0.95


def test_reseeding_retains_atom_of_rare_stain(rng):
    stains = normalize_rows(np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]))
    concentrations = np.maximum(rng.standard_normal((50_000, 3)), 0) * (
        rng.random((50_000, 3)) < [1, 1, 0.03]
    )
    density = (concentrations @ stains + 0.005 * rng.standard_normal((50_000, 3))).astype(np.float32)
    for seed in range(6):
        D = sd.learn_dictionary(density, 3, positive_codes=True, positive_atoms=True, random_state=seed)
        assert (stains @ D.atoms.T).max(axis=1).min() > 0.99


@pytest.mark.parametrize("input_dtype", [np.float64, np.int32, np.uint64])
@pytest.mark.parametrize(
    "options",
    [{}, {"init": np.eye(2, 6, dtype=np.float32)}, {"projection": 6}, {"method": "ksvd"}],
    ids=["default", "float32 init", "projection", "ksvd"],
)
def test_learning_does_not_round_wide_input_to_float32(rng, input_dtype, options):
    def learn_atoms(X):
        return sd.learn_dictionary(X, 2, max_steps=3, random_state=0, **options).pixel_atoms

    # float32 has a spacing of 128 at this offset, so rounding would make all signals equal.
    X = 2.0**30 + 2**20 + rng.integers(-30, 31, (300, 6))
    atoms = learn_atoms(X.astype(input_dtype))
    assert atoms.dtype == np.float64
    np.testing.assert_array_equal(atoms, learn_atoms(X))
    assert not np.array_equal(atoms, learn_atoms(X.astype(np.float32).astype(np.float64)))
