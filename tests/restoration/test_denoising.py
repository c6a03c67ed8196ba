import numpy as np
import pytest
import skimage.data
from reference import compute_psnr
from scipy.ndimage import gaussian_filter
from skimage.restoration import denoise_nl_means

import sparsedict as sd
from sparsedict.learning.limits import MAX_ATOMS
from sparsedict.restoration import tile_sizes
from sparsedict.restoration.dictionary_stage import make_dct_atoms
from sparsedict.restoration.limits import MAX_PASSES, MAX_PATCH_VALUES

GRAY, COLOR = skimage.data.camera()[80:208, 180:308], skimage.data.chelsea()[80:176, 120:216]


def compute_rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a, float) - b) ** 2))


@pytest.mark.parametrize("clean", [GRAY, COLOR], ids=["gray", "color"])
def test_denoise_stages_outperform_non_local_means_without_bias(rng, clean):
    noisy = rng.normal(clean, 20)
    restored = sd.denoise(noisy, n_threads=3)
    initial_estimate = sd.denoise(noisy, sigma=20, passes=0)
    baseline = denoise_nl_means(noisy, 5, 6, 12, sigma=20, channel_axis=-1 if clean.ndim == 3 else None)
    assert (
        compute_psnr(restored, clean) - 0.3
        > compute_psnr(initial_estimate, clean)
        > compute_psnr(baseline, clean)
    )
    np.testing.assert_allclose(restored.mean(axis=(0, 1)), clean.mean(axis=(0, 1)), atol=0.5)
    np.testing.assert_array_equal(restored, sd.denoise(noisy, n_threads=1))


@pytest.mark.parametrize(
    ("pixel_dtype", "scale"), [(np.uint8, 1), (np.uint16, 257), (np.float32, 1 / 255), (">f8", 1e-9)]
)
def test_denoise_preserves_dtype_and_scale(rng, pixel_dtype, scale):
    noisy = (rng.normal(GRAY, 15).clip(0, 255) * scale).astype(pixel_dtype)
    restored = sd.denoise(noisy, 15 * scale, random_state=0)
    assert (restored.dtype, restored.shape) == (noisy.dtype, noisy.shape)
    assert compute_psnr(restored / scale, GRAY) > 30


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((3000,), "auto"),
        ((1500, 2), 1),
        ((1, 2000), "auto"),
        ((3, 900), "auto"),
        ((6, 40, 40), 0),
        ((24, 20, 22), "auto"),
        ((3, 40, 40), None),
        ((4, 32, 32, 2), -1),
    ],
)
def test_denoise_supports_all_dimensions_and_channel_axes(rng, shape, channel_axis):
    clean = gaussian_filter(rng.normal(size=shape), 4)
    clean /= clean.std()
    restored = sd.denoise(rng.normal(clean, 0.3), channel_axis=channel_axis)
    assert restored.shape == shape
    assert compute_rmse(restored, clean) < 0.15


@pytest.mark.parametrize("shape", [(8,), (9,), (33,), (8, 8), (2, 8), (9, 7), (8, 2, 5)])
@pytest.mark.parametrize("sigma", [None, 1])
def test_denoise_does_not_increase_error_on_minimum_shapes(rng, shape, sigma):
    noisy = rng.normal(50, 1, shape)
    assert compute_rmse(sd.denoise(noisy, sigma), 50) <= compute_rmse(noisy, 50)


def test_photon_model_outperforms_white_model_on_counts(rng):
    clean = GRAY / 255 * 10
    counts = rng.poisson(clean).astype(np.float32)
    restored = sd.denoise(counts)
    assert compute_rmse(restored, clean) < 0.97 * compute_rmse(
        sd.denoise(counts, compute_rmse(counts, clean)), clean
    )
    assert restored.mean() == pytest.approx(clean.mean(), rel=0.02)


def test_denoise_removes_correlated_noise(rng):
    clean = skimage.data.camera()[:160, 100:260]
    noise = gaussian_filter(rng.normal(size=clean.shape), 0.8)
    assert compute_rmse(sd.denoise(clean + 8 * noise / noise.std()), clean) < 5.5


def test_joint_denoising_outperforms_channelwise_at_high_noise(rng):
    noisy = rng.normal(COLOR, 70)
    channelwise_estimate = np.dstack([sd.denoise(noisy[..., channel], 70, passes=2) for channel in range(3)])
    assert compute_rmse(sd.denoise(noisy, 70, passes=2), COLOR) < 0.92 * compute_rmse(
        channelwise_estimate, COLOR
    )


def test_denoise_uses_per_channel_sigma(rng):
    clean = np.dstack([GRAY, GRAY.T, GRAY[::-1]])
    noisy = rng.normal(clean, [25, 5, 5])
    for sigma in (None, [25, 5, 5]):
        errors = np.std(sd.denoise(noisy, sigma, passes=2) - clean, axis=(0, 1))
        assert (errors < [10, 3.8, 3.8]).all()


@pytest.mark.parametrize("sigma", [None, 15])
def test_fourth_channel_is_denoised_only_if_noisy(rng, sigma):
    noisy = rng.normal(COLOR, 15)
    radius = np.hypot(*(np.indices(COLOR.shape[:2]) - 48))
    for alpha in (np.full(radius.shape, 255), 255 * (radius < 30), np.rint(255 - 3 * radius), radius):
        restored = sd.denoise(np.dstack([noisy, alpha]), sigma, passes=0)
        np.testing.assert_array_equal(restored[..., 3], alpha)
        assert compute_rmse(restored[..., :3], COLOR) < 8
    assert (
        compute_rmse(sd.denoise(np.dstack([noisy, rng.normal(radius, 15)]), sigma, passes=0)[..., 3], radius)
        < 5
    )


@pytest.mark.parametrize("value", [3e4, 4e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("sigma", [None, 10])
def test_outlier_is_preserved_without_affecting_other_pixels(rng, value, sigma):
    noisy = rng.normal(GRAY, 10).astype(np.float32)
    expected = compute_rmse(sd.denoise(noisy, sigma)[30:], GRAY[30:])
    noisy[4, 4] = value
    restored = sd.denoise(noisy, sigma)
    assert compute_rmse(restored[30:], GRAY[30:]) == pytest.approx(expected, rel=0.01)
    assert restored[4, 4] == pytest.approx(value, rel=0.01)
    assert compute_rmse(restored[5:12, :12], GRAY[5:12, :12]) < 12


def test_missing_values_are_preserved_and_ignored(rng):
    missing = rng.random(GRAY.shape) < 0.02
    missing[:, :40] = True
    noisy = rng.normal(GRAY, 15)
    nan_result, sentinel_result = (
        sd.denoise(np.where(missing, fill_value, noisy), missing=missing) for fill_value in (np.nan, -99)
    )
    assert np.isnan(nan_result[missing]).all()
    assert (sentinel_result[missing] == -99).all()
    np.testing.assert_array_equal(nan_result[~missing], sentinel_result[~missing])
    assert compute_rmse(nan_result[~missing], GRAY[~missing]) < 1.1 * compute_rmse(
        sd.denoise(noisy)[~missing], GRAY[~missing]
    )


def test_tiling_does_not_increase_error_at_tile_boundaries(rng, monkeypatch):
    clean = skimage.data.camera()[60:260, 150:350]
    noisy = rng.normal(clean, 20)
    untiled = sd.denoise(noisy, 20, passes=2)
    monkeypatch.setattr(tile_sizes, "_MAX_TILE_POSITIONS", 1)
    assert len(list(tile_sizes.make_restoration_tiles((200, 200, 1)))) == 4
    tiled = sd.denoise(noisy, 20, passes=2)
    for region in (np.s_[:], np.s_[99:101], np.s_[:, 99:101]):
        assert compute_rmse(tiled[region], clean[region]) < 1.05 * compute_rmse(
            untiled[region], clean[region]
        )


@pytest.mark.parametrize(
    "clean", [GRAY, COLOR, np.dstack([GRAY] * 3)], ids=["gray", "color", "gray as color"]
)
@pytest.mark.parametrize("n_channels", [1, 3])
def test_denoise_accepts_gray_and_color_dictionaries(rng, clean, n_channels):
    training_patches = sd.extract_patches(skimage.data.coffee()[::3, ::3, :n_channels], 6, 2)
    D = sd.learn_dictionary(
        sd.Preprocessing(channels=n_channels, center=True).apply(training_patches).signals,
        128,
        max_steps=8,
        random_state=0,
    )
    noisy = (
        rng.normal(clean, 20)
        if clean is COLOR
        else clean
        + np.atleast_3d(rng.normal(0, 20, GRAY.shape)).reshape(*GRAY.shape, *[1] * (clean.ndim - 2))
    )
    assert compute_psnr(sd.denoise(noisy, 20, dictionary=D), clean) > compute_psnr(noisy, clean) + 5


def test_large_offset_and_constant_padding_do_not_affect_estimates(rng):
    noisy = rng.normal(GRAY, 20)
    assert compute_psnr(sd.denoise(noisy + 2**30, 20, random_state=0) - 2**30, GRAY) > 29
    assert sd.estimate_noise(np.pad(noisy[:24, :24], 60)) > 15


def test_denoise_accepts_signal_dictionary(rng):
    clean = np.sin(np.arange(2000) / 7)
    atoms = sd.extract_patches(clean[:60], (24,))
    assert compute_rmse(sd.denoise(rng.normal(clean, 0.3), 0.3, dictionary=atoms, passes=0), clean) < 0.1


def test_learned_atoms_do_not_overfit_small_images(rng):
    tiles = [GRAY[top : top + 40, left : left + 40] for top in (0, 44, 88) for left in (0, 44, 88)]
    noisy = [rng.normal(tile, 25) for tile in tiles]
    learned_psnr, dct_psnr = (
        compute_psnr([sd.denoise(noisy_tile, 25, dictionary=atoms, passes=0) for noisy_tile in noisy], tiles)
        for atoms in (None, make_dct_atoms((8, 8)))
    )
    assert learned_psnr > dct_psnr - 0.05


def test_denoise_errors_name_invalid_argument():
    for arguments, message in [
        ({"array": np.ones((4, 4))}, "smaller than a patch"),
        ({"array": np.ones((9, 9, 9, 9))}, "1 to 3 axes"),
        ({"array": np.full((9, 9), np.nan)}, "NaN"),
        ({"sigma": -1}, "sigma"),
        ({"sigma": [1, 2]}, "one value for each channel"),
        ({"passes": -1}, "passes"),
        ({"passes": MAX_PASSES + 1}, f"passes must be at most {MAX_PASSES}"),
        ({"array": "not an array", "passes": 10**9}, "passes must be at most"),
        ({"dictionary": np.ones((1, MAX_PATCH_VALUES + 1))}, f"at most {MAX_PATCH_VALUES:,}"),
        ({"dictionary": np.ones((MAX_ATOMS + 1, 1))}, "atoms of dictionary"),
        ({"channel_axis": 2}, "channel_axis"),
        ({"missing": np.ones(3)}, "missing must have"),
        ({"dictionary": np.eye(7)}, "not a square"),
    ]:
        with pytest.raises(ValueError, match=message):
            sd.denoise(**{"array": GRAY} | arguments)


def test_values_below_dark_level_are_preserved(rng):
    counts = 100.0 + rng.poisson(GRAY / 255 * 40)
    counts[60:70, 60:70] = 20
    np.testing.assert_allclose(sd.denoise(counts, passes=0)[62:68, 62:68], 20, atol=1)


def test_weak_stationary_tone_is_preserved(rng):
    time = np.arange(16_000)
    tone = 0.15 * np.sin(1.1 * time)
    restored = sd.denoise(rng.normal(5 * np.sin(time / 200) + tone, 1), passes=1)
    assert restored @ tone / (tone @ tone) > 0.6


def demosaic_bayer(raw, color_indices, is_green_guided):
    """Interpolate the Bayer mosaic `raw`, per color or guided by green, and apply a display gamma."""

    def interpolate_color(values, color_index):
        return gaussian_filter(values * (color_indices == color_index), 0.6) / gaussian_filter(
            1.0 * (color_indices == color_index), 0.6
        )

    green = np.where(color_indices == 1, raw, interpolate_color(raw, 1))
    guide = green if is_green_guided else 0
    red, blue = (guide + interpolate_color(raw - guide, color_index) for color_index in (0, 2))
    return 255 * np.dstack([red, green, blue]).clip(0, 1) ** (1 / 2.2)


@pytest.mark.parametrize("is_green_guided", [False, True])
def test_denoise_improves_demosaicked_image(rng, is_green_guided):
    scene = (skimage.data.coffee()[:160, 100:260] / 255) ** 2.2
    color_indices = (np.indices(scene.shape[:2]) % 2).sum(axis=0)
    raw = np.take_along_axis(scene, color_indices[..., None], 2)[..., 0]
    clean = demosaic_bayer(raw, color_indices, is_green_guided)
    noisy = demosaic_bayer(rng.poisson(raw * 400) / 400, color_indices, is_green_guided)
    assert (
        compute_psnr(sd.denoise(noisy.round().astype(np.uint8), passes=1), clean)
        > compute_psnr(noisy, clean) + 2.8
    )
