"""Learning of large dictionaries, which warms up with sparse single-pass OMP codes."""

import numpy as np
import pytest

import sparsedict as sd
from sparsedict.storage.checkpoints import load_checkpoint, save_checkpoint

N_ATOMS = 1536
N_FEATURES = 256


@pytest.fixture(scope="module")
def planted_problem():
    """Return noisy signals that are sums of four atoms each, and the atoms."""
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((N_ATOMS, N_FEATURES), np.float32)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    X = 0.01 * rng.standard_normal((20_000, N_FEATURES), np.float32)
    for _ in range(4):
        X += atoms[rng.integers(N_ATOMS, size=len(X))] * rng.uniform(0.5, 1.5, (len(X), 1))
    return X, atoms


def test_omp_warm_up_recovers_planted_atoms(planted_problem):
    X, atoms = planted_problem
    model = sd.learn_dictionary(X, N_ATOMS, n_nonzero=4, max_steps=80, random_state=0)
    assert np.mean(abs(atoms @ model.atoms.T).max(axis=1) > 0.99) > 0.98


def test_omp_warm_up_resumes_from_checkpoint_on_other_thread_count(planted_problem, tmp_path):
    X, states = planted_problem[0][:4000], []
    options = {"n_nonzero": 16, "max_steps": 5, "batch_size": 256, "random_state": 0}
    expected = sd.learn_dictionary(X, N_ATOMS, n_threads=1, callback=states.append, **options)
    assert np.ceil(expected.history["n_nonzero"] / 8).tolist() == [1, 1, 1, 1, 2]
    assert expected.n_nonzero == 16
    save_checkpoint(tmp_path / "checkpoint.h5", [states[1]])
    [progress] = load_checkpoint(tmp_path / "checkpoint.h5")
    resumed = sd.learn_dictionary(X, N_ATOMS, n_threads=2, resume=progress, **options)
    np.testing.assert_array_equal(resumed.atoms, expected.atoms)


def test_omp_warm_up_ignores_missing_values(planted_problem, rng):
    X = planted_problem[0][:1000]
    observed = rng.random(X.shape) < 0.9
    options = {"n_nonzero": 8, "max_steps": 2, "batch_size": 64, "observed": observed, "random_state": 0}
    model = sd.learn_dictionary(np.where(observed, X, np.nan), N_ATOMS, **options)
    np.testing.assert_array_equal(model.atoms, sd.learn_dictionary(X, N_ATOMS, **options).atoms)
