import numpy as np
import pytest

import sparsedict as sd


def test_preprocessing_centers_integer_pixels_per_channel_and_restores_them(rng):
    X, preprocessing = (
        rng.integers(0, 256, (5, 12), np.uint8),
        sd.Preprocessing(channels=3, center=True, normalize=True),
    )
    X[0] = 7
    signals, mean, norm = preprocessing.apply(X)
    np.testing.assert_allclose(mean, X.reshape(5, 4, 3).mean(axis=1))
    np.testing.assert_allclose(np.linalg.norm(signals, axis=1), [0, 1, 1, 1, 1])
    np.testing.assert_allclose(preprocessing.restore(signals, mean, norm), X, atol=1e-12)


def test_preprocessing_excludes_missing_values_from_mean_and_norm(rng):
    X = rng.normal(100, 5, (6, 12))
    observed = rng.random(X.shape) < 0.7
    observed[:, -4:] = True
    X[0] = 0.1
    preprocessing = sd.Preprocessing(channels=2, center=True, normalize=True)
    signals, mean, norm = preprocessing.apply(np.where(observed, X, np.nan), observed=observed)
    np.testing.assert_allclose(mean, X.reshape(6, 6, 2).mean(axis=1, where=observed.reshape(6, 6, 2)))
    np.testing.assert_allclose(np.linalg.norm(signals, axis=1), [0, 1, 1, 1, 1, 1])
    assert not signals[~observed].any()
    np.testing.assert_allclose(preprocessing.restore(signals, mean, norm)[observed], X[observed])


def test_preprocessing_converts_patch_size_to_patch_shape():
    shapes = [sd.Preprocessing(size).patch_shape for size in (None, 8, [64], np.array([2, 3, 4]))]
    assert shapes == [None, (8, 8), (64,), (2, 3, 4)]
    assert sd.Preprocessing((8, 8)) == sd.Preprocessing(8)


@pytest.mark.parametrize("offset", [np.int64(2**62), np.int64(-(2**63)), np.uint64(2**64 - 300)])
@pytest.mark.parametrize("observed", [None, np.arange(6) > 0])
def test_centering_keeps_the_detail_of_wide_integers(rng, offset, observed):
    detail, preprocessing = rng.integers(0, 256, (5, 6)), sd.Preprocessing(channels=2, center=True)
    actual = preprocessing.apply(detail.astype(offset.dtype) + offset, observed=observed).signals
    np.testing.assert_allclose(actual, preprocessing.apply(detail, observed=observed).signals, atol=1e-12)
    extremes = np.array([[np.iinfo(np.int64).min, np.iinfo(np.int64).max]])
    np.testing.assert_allclose(sd.Preprocessing(center=True).apply(extremes).signals, [[-(2.0**63), 2.0**63]])
