import numpy as np
import pytest
import reference
import skimage.data

import sparsedict as sd

OPTIONS = {"alpha": 0.05, "max_steps": 12, "tol": 0, "random_state": 0}


@pytest.fixture(scope="module")
def large_patches():
    X = np.random.default_rng(0).permutation(sd.extract_patches(skimage.data.camera(), 32, 9))
    return sd.Preprocessing(center=True, normalize=True).apply(X.astype(np.float32)).signals


def test_sketched_learning_matches_exact_objective(large_patches):
    X_train, X_test = large_patches[200:], large_patches[:200]
    states = []
    D = sd.learn_dictionary(X_train, 768, solver="saddle", callback=states.append, **OPTIONS)
    assert states[0].sketched_atoms.shape == (768, 256)
    assert states[0].atoms.shape == D.atoms.shape == (768, 1024)
    np.testing.assert_allclose(np.linalg.norm(D.atoms, axis=1), 1, rtol=1e-5)
    sketched_objective, exact_objective = (
        reference.compute_objective(X_test, model.atoms, model.encode(X_test).codes, 0.05).mean()
        for model in (D, sd.learn_dictionary(X_train, 768, **OPTIONS))
    )
    assert sketched_objective < 1.005 * exact_objective
    resumed = sd.learn_dictionary(X_train, 768, solver="saddle", resume=states[9], n_threads=1, **OPTIONS)
    np.testing.assert_array_equal(resumed.atoms, D.atoms)
    with pytest.raises(ValueError, match="same solver"):
        sd.learn_dictionary(X_train, 768, resume=states[9], **OPTIONS)


def test_saddle_solver_falls_back_to_exact_without_speedup(patches, rng, monkeypatch):
    monkeypatch.setattr("sparsedict.learning.sketching._MIN_SKETCH_SIZE", 32)
    flat_spectrum = rng.standard_normal((500, 256), np.float32)
    for X, alpha in ((patches[:500], 0.2), (flat_spectrum, 3)):
        options = OPTIONS | {"alpha": alpha}
        atoms = [
            sd.learn_dictionary(X, 128, solver=solver, **options).atoms for solver in ("saddle", "exact")
        ]
        np.testing.assert_array_equal(*atoms)
