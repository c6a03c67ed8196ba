import numpy as np
import pytest

import sparsedict as sd
from sparsedict.projections import KINDS

pytestmark = pytest.mark.parametrize("kind", KINDS)


def test_adjoint_identity(kind, rng, dtype):
    T = sd.random_projection(50, 20, kind, 0)
    X, Y = rng.standard_normal((7, 50)).astype(dtype), rng.standard_normal((7, 20)).astype(dtype)
    assert T.apply(X).dtype == T.adjoint(Y).dtype == dtype
    np.testing.assert_allclose(T.apply(X) @ Y.T, X @ T.adjoint(Y).T, atol=1e-4)
    np.testing.assert_allclose(T.apply(X[0]), T.apply(X)[0], atol=1e-5)


def test_norms_are_preserved_up_to_the_gain(kind, rng):
    X = np.vstack([rng.standard_normal((50, 2000)), np.eye(2000)[:50], np.ones(2000)])
    T = sd.random_projection(2000, 800, kind, 0)
    np.testing.assert_allclose((T.apply(X) ** 2).sum(1) / (X**2).sum(1) / T.gain, 1, atol=0.25)


def test_random_state_determines_the_projection(kind):
    first, repeated, reseeded = (
        sd.random_projection(30, 10, kind, seed).apply(np.eye(30)) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, reseeded)


def test_entries_follow_the_kind(kind):
    T = sd.random_projection(300, 100, kind, 0).apply(np.eye(300)).T
    if kind in ("orthogonal", "fast"):
        rows = np.vstack(
            [block.apply(np.eye(30)).T for block in sd.orthogonal_blocks(30, [5, 10, 15], kind, 0)]
        )
        np.testing.assert_allclose(rows @ rows.T, np.eye(30), atol=1e-12)
        with pytest.raises(ValueError, match="but n_features is 30"):
            sd.random_projection(30, 31, kind)
    else:
        assert (T == 0).mean() == pytest.approx(2 / 3 * (kind == "sparse"), abs=0.02)
        assert len(np.unique(T)) == {"sign": 2, "sparse": 3, "gaussian": T.size}[kind]


def test_a_stored_projection_gives_identical_results(kind, rng, tmp_path):
    T, X = sd.random_projection(30, 10, kind), rng.standard_normal((3, 30))
    sd.save(tmp_path / "d.h5", sd.Dictionary(np.eye(10), preprocessing=sd.Preprocessing(projection=T)))
    np.testing.assert_array_equal(sd.load(tmp_path / "d.h5").projection.apply(X), T.apply(X))


def test_wrong_feature_count_raises_an_error(kind):
    with pytest.raises(ValueError, match="X must have 5 columns for this projection, but has 4"):
        sd.random_projection(5, 2, kind).apply(np.eye(4))


def test_small_projection_is_never_zero(kind):
    assert all(sd.random_projection(2, 1, kind, seed).apply(np.eye(2)).any() for seed in range(30))
