"""A model's intercept is subtracted before preprocessing, and is restored by every decoder."""

import dataclasses
import pickle

import numpy as np
import pytest
import tifffile

import sparsedict as sd
from sparsedict.jobs.examples import read_signals
from sparsedict.storage.models import compute_model_digest

N_FEATURES = 12


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
def test_intercept_is_subtracted_before_preprocessing(rng, center, normalize, is_masked):
    X, intercept = rng.standard_normal((9, N_FEATURES)), 50 * rng.standard_normal(N_FEATURES)
    observed = rng.random(X.shape) < 0.8 if is_masked else None
    preprocessing = sd.Preprocessing(center=center, normalize=normalize)
    baseline = sd.Dictionary(rng.standard_normal((20, N_FEATURES)), preprocessing=preprocessing, alpha=0.1)
    model = baseline.replace(intercept=intercept)
    expected = baseline.encode(X, observed=observed)
    shifted_signals = np.where(observed, X + intercept, np.nan) if is_masked else X + intercept
    encoding = model.encode(shifted_signals, observed=observed)
    np.testing.assert_allclose(encoding.codes.toarray(), expected.codes.toarray(), atol=1e-9)
    np.testing.assert_allclose(model.decode(encoding), baseline.decode(expected) + intercept, atol=1e-9)


@pytest.mark.parametrize(
    ("dtype", "base", "intercept"),
    [(np.float32, 2**23, 2**23 + 0.25), (np.int64, -(2**62), -(2.0**62)), (np.uint64, 2**63, 2.0**63)],
)
def test_intercept_is_subtracted_before_rounding(dtype, base, intercept):
    X = np.array([[base + 1, base - 3]], dtype)
    model = sd.Dictionary(np.eye(2, dtype=np.float32), intercept=[intercept] * 2, n_nonzero=2)
    codes = model.encode(X).codes
    assert codes.dtype == (np.float32 if dtype is np.float32 else np.float64)
    np.testing.assert_array_equal(codes.toarray(), np.array([[1, -3]]) - (intercept - base))


@pytest.mark.parametrize("intercept", [[1.0], [[1.0, 2.0]], 1.0, [1.0, np.nan]])
def test_dictionary_rejects_invalid_intercept(intercept):
    with pytest.raises(ValueError, match="intercept"):
        sd.Dictionary(np.eye(2), intercept=intercept)


@pytest.mark.parametrize("kind", ["dictionary", "hierarchy"])
def test_intercept_is_preserved_by_pickle_and_save(rng, tmp_path, kind):
    X, intercept = rng.standard_normal((50, N_FEATURES)), rng.standard_normal(N_FEATURES)
    baseline = sd.Dictionary(X[:4], alpha=0.1)
    if kind == "hierarchy":
        baseline = sd.Hierarchy([baseline], baseline.atoms)
    model = dataclasses.replace(baseline, intercept=intercept)
    assert compute_model_digest(model) != compute_model_digest(baseline)
    sd.save(tmp_path / "model.h5", model)
    expected = baseline.decode(baseline.encode(X)) + intercept
    for copy in (pickle.loads(pickle.dumps(model)), sd.load(tmp_path / "model.h5")):
        assert compute_model_digest(copy) == compute_model_digest(model)
        np.testing.assert_allclose(copy.decode(copy.encode(X + intercept)), expected, atol=1e-9)


def test_hierarchy_rejects_a_level_with_an_intercept():
    level = sd.Dictionary(np.eye(2), alpha=0.1, intercept=[1.0, 2.0])
    with pytest.raises(ValueError, match="levels must have no intercept"):
        sd.Hierarchy([level], level.atoms)


@pytest.mark.parametrize("shape", [(30, N_FEATURES), (5, 6, N_FEATURES)])
@pytest.mark.parametrize("sharded", [False, True])
def test_file_jobs_apply_the_intercept(rng, tmp_path, run_command, shape, sharded):
    intercept = 1e9 * rng.standard_normal(N_FEATURES)
    X = rng.standard_normal(shape) + intercept
    np.save("x.npy", X)
    model = sd.Dictionary(np.eye(N_FEATURES, dtype=np.float32), intercept=intercept, n_nonzero=4)
    summary = sd.encode_file("x.npy", "codes", model, sharded=sharded)
    reconstruction = np.load(sd.decode_file("codes", "decoded.npy")[0])
    np.testing.assert_allclose(
        reconstruction - X, model.decode(model.encode(X)).reshape(shape) - X, atol=1e-5
    )
    assert summary.rmse == pytest.approx(np.sqrt(np.mean((reconstruction - X) ** 2)), rel=1e-5)
    assert summary.rmse < 1
    assert "intercept subtracted" in run_command("info codes")
    np.testing.assert_allclose(
        read_signals(tmp_path / "codes", np.arange(2), tmp_path / "x.npy"),
        (X - intercept).reshape(-1, N_FEATURES)[:2],
    )


@pytest.mark.parametrize("is_projected", [False, True])
def test_patches_equal_to_the_intercept_have_zero_codes_despite_missing_values(rng, tmp_path, is_projected):
    pattern = rng.integers(1, 200, (4, 4))
    image = (np.tile(pattern, (3, 3)) + 2**30).astype(np.int32)
    image[1, 2] = image[7, 7] = 0
    tifffile.imwrite(tmp_path / "image.tif", image, extratags=[(42113, "s", 0, "0", True)])
    projection = sd.random_projection(16, 16, random_state=0) if is_projected else None
    preprocessing = sd.Preprocessing(4, center=True, projection=projection, normalize=True)
    model = sd.Dictionary(
        np.eye(16, dtype=np.float32), preprocessing=preprocessing, intercept=pattern.ravel(), alpha=0.1
    )
    summary = sd.encode_file(tmp_path / "image.tif", tmp_path / "codes.h5", model)
    assert (summary.n_nonzero, summary.rmse) == (0, 0)
    (path,) = sd.decode_file(tmp_path / "codes.h5", tmp_path / "decoded.tif")
    np.testing.assert_array_equal(tifffile.imread(path), image)


def test_plot_model_draws_the_intercept():
    figure = sd.plots.plot_model(sd.Dictionary(np.eye(3), intercept=[1.0, 2.0, 4.0]))
    assert [axes.get_title() for axes in figure.axes] == ["3 atoms", "Intercept, from 1 to 4"]


def test_denoise_uses_the_intercept_of_the_dictionary(rng):
    stripes = np.tile([0.0, 1.0], (32, 16))
    noisy_image = stripes + 0.1 * rng.standard_normal(stripes.shape)
    atoms = np.repeat(np.eye(4), 4, axis=1)  # Constant along each row, and so orthogonal to the stripes.
    model = sd.Dictionary(atoms, intercept=stripes[:4, :4].ravel())
    estimate = sd.denoise(noisy_image, sigma=0.1, dictionary=model, passes=0, n_threads=1)
    assert np.std(estimate - stripes) < 0.05
