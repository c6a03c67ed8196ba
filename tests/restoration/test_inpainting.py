import numpy as np
import pytest
import skimage.data
from reference import compute_psnr
from scipy.ndimage import gaussian_filter, laplace, maximum_filter
from skimage.restoration import inpaint_biharmonic

import sparsedict as sd
from sparsedict.restoration import interpolation, tile_sizes

GRAY, COLOR = skimage.data.camera()[80:208, 180:308], skimage.data.astronaut()[80:176, 160:256]


@pytest.mark.parametrize("clean", [GRAY, COLOR], ids=["gray", "color"])
def test_inpaint_outperforms_biharmonic_and_preserves_observed_pixels(rng, clean):
    mask = rng.random(clean.shape[:2]) < 0.5
    mask[40:43] = True
    corrupted = clean.copy()
    corrupted[mask] = 255
    restored = sd.inpaint(corrupted, mask, n_threads=3)
    baseline = 255 * inpaint_biharmonic(corrupted, mask, channel_axis=-1 if clean.ndim == 3 else None)
    np.testing.assert_array_equal(restored[~mask], clean[~mask], strict=True)
    assert compute_psnr(restored, clean) > compute_psnr(baseline, clean) + 0.7
    np.testing.assert_array_equal(restored, sd.inpaint(corrupted, mask, n_threads=1))


def test_wide_holes_and_corners_are_biharmonic():
    mask = np.zeros(GRAY.shape, bool)
    mask[:12, :20] = mask[50:80, 60:90] = mask[-5:, :4] = mask[-3:, -7:] = True
    restored = sd.inpaint(np.where(mask, np.nan, GRAY), mask)
    np.testing.assert_allclose(restored, inpaint_biharmonic(GRAY.astype(float), mask), atol=0.05)


def test_inpaint_fills_hole_spanning_several_tiles(monkeypatch):
    monkeypatch.setattr(tile_sizes, "_MAX_TILE_POSITIONS", 1)
    monkeypatch.setitem(interpolation._MAX_DIRECT_UNKNOWNS, 2, 500)
    ramp = np.tile(np.linspace(0, 1, 640), (120, 1))
    mask = np.zeros(ramp.shape, bool)
    mask[:, 90:330] = True
    assert abs(sd.inpaint(ramp * ~mask, mask) - ramp).max() < 0.2


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [((900,), None), ((5, 400), 0), ((20, 18, 22), None), ((12, 12, 12, 2), 3), ((2, 300), None)],
)
def test_inpaint_supports_all_dimensions_and_channel_axes(rng, shape, channel_axis):
    clean = gaussian_filter(rng.normal(size=shape), 3)
    mask = rng.random(shape) < 0.4
    restored = sd.inpaint(clean * ~mask, mask, channel_axis=channel_axis)
    assert np.std((restored - clean)[mask]) < 0.1 * clean.std()


def test_outlier_does_not_affect_distant_pixels(rng):
    mask = rng.random(GRAY.shape) < 0.3
    mask[5, 5] = False
    outlier_image = GRAY.astype(np.float32)
    outlier_image[5, 5] = 3e38
    reference_psnr, outlier_psnr = (
        compute_psnr(sd.inpaint(image, mask)[50:], GRAY[50:])
        for image in (GRAY.astype(np.float32), outlier_image)
    )
    assert outlier_psnr == pytest.approx(reference_psnr, abs=0.1)


def test_inpaint_errors_name_invalid_argument():
    for array, mask, message in [
        (GRAY, np.ones((3, 3)), "mask must have"),
        (GRAY, np.ones_like(GRAY), "True for all values of channel 0"),
        (np.full((9, 9), np.inf), np.eye(9), "outside the mask"),
    ]:
        with pytest.raises(ValueError, match=message):
            sd.inpaint(array, mask)


@pytest.mark.parametrize("shape", [(40,), (17, 2), (9, 10, 11)])
def test_dilation_and_laplacian_match_scipy(rng, shape):
    plane = rng.standard_normal(shape)
    np.testing.assert_allclose(interpolation.compute_laplacian(plane), laplace(plane), atol=1e-12)
    mask = plane == plane.max()
    np.testing.assert_array_equal(interpolation.dilate_mask(mask, 3), maximum_filter(mask, 7))


def compute_psnr_gain(clean, mask):
    """Return the PSNR of `inpaint` minus that of scikit-image's biharmonic fill."""
    clean = clean.astype(float)
    return compute_psnr(sd.inpaint(clean * ~mask, mask), clean) - compute_psnr(
        inpaint_biharmonic(clean * ~mask, mask), clean
    )


@pytest.mark.parametrize("missing_fraction", [0.1, 0.5, 0.9])
def test_inpaint_preserves_shading_of_smooth_images(rng, missing_fraction):
    clean = skimage.data.cell()[260:388, 200:328]
    assert compute_psnr_gain(clean, rng.random(clean.shape) < missing_fraction) > 0


def test_holdout_validation_rejects_harmful_update(rng):
    clean = skimage.data.retina()[600:790, 600:790] @ [0.3, 0.59, 0.11]
    assert compute_psnr_gain(clean, rng.random(clean.shape) < 0.5) > -0.08


def test_isolated_holes_are_rarely_worse_than_biharmonic(rng):
    clean = skimage.data.camera()[100:356, 150:406].astype(float)
    mask = np.zeros((16, 16, 16, 16), bool)
    mask[:, 6:10, :, 6:10] = True
    mask = mask.reshape(clean.shape)
    hole_errors, baseline_errors = (
        np.square(inpaint_function(clean * ~mask, mask) - clean).reshape(16, 16, 16, 16).sum(axis=(1, 3))
        for inpaint_function in (sd.inpaint, inpaint_biharmonic)
    )
    assert hole_errors.sum() < 0.75 * baseline_errors.sum()
    assert np.mean(hole_errors > 1.25 * baseline_errors) < 0.1


def test_random_walk_is_no_worse_than_biharmonic(rng):
    assert compute_psnr_gain(rng.normal(size=4000).cumsum(), rng.random(4000) < 0.2) > -0.05
