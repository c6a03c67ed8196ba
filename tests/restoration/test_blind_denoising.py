"""Blind denoising of inputs whose noise is weak, non-uniform, correlated, or spread over many channels."""

import io

import numpy as np
import pytest
import skimage.data
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.signal import resample_poly

import sparsedict as sd
from sparsedict.restoration.noise import estimate_noise_model
from sparsedict.restoration.validation import compute_step_sizes

PHOTO = skimage.data.camera()[100:228, 200:328].astype(float)
TIMES = np.arange(8000) / 16000
CHIRP = 5000 * np.sin(2 * np.pi * (200 * TIMES + 300 * TIMES**2))


def compute_error_ratio(noisy, clean, region=..., **options):
    """Return the rms error of the denoised `region`, divided by the rms error of `noisy`."""
    denoised = sd.denoise(noisy, passes=1, n_threads=1, **options)
    denoised_error, noisy_error = (
        np.linalg.norm((array - 1.0 * clean)[region]) for array in (denoised, noisy)
    )
    return denoised_error / noisy_error


def make_blurred_noise(rng, shape, blur_sigma):
    noise = gaussian_filter(rng.normal(size=shape), blur_sigma, axes=(0, 1))
    return noise / noise.std()


def make_cube(rng, n_bands):
    spectra = 3000 + 100 * rng.normal(size=(4, n_bands)).cumsum(axis=1)
    abundances = abs(gaussian_filter(rng.normal(size=(40, 40, 4)), 1, axes=(0, 1)))
    return abundances / abundances.sum(axis=2, keepdims=True) @ spectra


@pytest.mark.parametrize(("sigma", "blur_sigma"), [(2, 0), (3, 0.7)])
@pytest.mark.parametrize("name", ["chelsea", "coins", "gravel", "immunohistochemistry"])
def test_light_noise_does_not_cause_texture_removal(rng, name, sigma, blur_sigma):
    clean = getattr(skimage.data, name)()[20:148, 120:248]
    noisy = np.rint(clean + sigma * make_blurred_noise(rng, clean.shape, blur_sigma)).clip(0, 255)
    assert compute_error_ratio(noisy.astype(np.uint8), clean) < 10 ** (0.3 / 20)


def test_film_grain_shared_by_channels_is_preserved(rng):
    grain = 2 * make_blurred_noise(rng, (128, 128, 1), 0.5)
    photograph = np.rint(
        gaussian_filter(skimage.data.coffee()[:128, :128], 3, axes=(0, 1), output=float) + grain
    )
    assert sd.estimate_noise(photograph) == 0


@pytest.mark.parametrize("quiet_rows", [8, 40, 160])
@pytest.mark.parametrize("blur_sigma", [0, 0.7])
def test_quiet_region_does_not_disable_denoising(rng, quiet_rows, blur_sigma):
    clean = np.vstack([np.zeros((quiet_rows, 128)), PHOTO])
    noise = np.vstack(
        [rng.integers(-1, 2, (quiet_rows, 128)), 30 * make_blurred_noise(rng, PHOTO.shape, blur_sigma)]
    )
    assert compute_error_ratio(clean + noise, clean, np.s_[quiet_rows:]) < 0.8


@pytest.mark.parametrize("sigma_ratio", [1.5, 3, 5])
def test_region_with_weaker_noise_does_not_set_global_level(rng, sigma_ratio):
    sigma_map = np.where(np.arange(128) < 32, 20 / sigma_ratio, 20)[:, None]
    assert compute_error_ratio(rng.normal(PHOTO, sigma_map), PHOTO, np.s_[32:]) < 0.55


def test_detail_in_quiet_region_is_preserved(rng):
    clean = np.vstack([PHOTO / 4, PHOTO])
    noisy = np.vstack([rng.normal(PHOTO / 4, 0.2), rng.normal(PHOTO, 20)])
    errors = sd.denoise(noisy, passes=1) - clean
    assert errors[:96].std() < 0.6
    assert errors[128:].std() < 11


@pytest.mark.parametrize("blur_sigma", [3, 6])
def test_ragged_padding_does_not_disable_denoising(rng, blur_sigma):
    is_inside = make_blurred_noise(rng, PHOTO.shape, blur_sigma) > -0.3
    assert compute_error_ratio(is_inside * rng.normal(PHOTO, 20), is_inside * PHOTO, is_inside) < 0.8


@pytest.mark.parametrize(("up", "down"), [(1, 1), (3, 2), (3, 1), (6, 1)])
def test_resampled_audio_is_denoised(rng, up, down):
    noisy, clean = (resample_poly(signal, up, down)[:16000] for signal in (rng.normal(CHIRP, 500), CHIRP))
    assert compute_error_ratio(noisy, clean) < 0.55


@pytest.mark.parametrize("frequency", [700, 1300, 1760, 2400, 4000, 6500])
def test_steady_tone_does_not_mask_white_noise(rng, frequency):
    noisy = rng.normal(5000 * np.sin(2 * np.pi * frequency * TIMES), 500)
    assert sd.estimate_noise(noisy) == pytest.approx(500, rel=0.1)


def test_clean_harmonic_signal_is_preserved():
    harmonics = np.arange(1, 25)[:, None]
    clean = (np.sin(2 * np.pi * harmonics * 311 * TIMES + harmonics**2) / harmonics).sum(axis=0)
    assert np.std(sd.denoise(clean, passes=1) - clean) < 0.01 * clean.std()


@pytest.mark.parametrize(("shape", "blur_sigma"), [((64, 64), 0.45), ((64, 64), 1), ((24, 24, 12), 0.45)])
def test_stationary_gaussian_texture_is_not_noise(rng, shape, blur_sigma):
    clean = 500 * make_blurred_noise(rng, shape, blur_sigma)
    assert compute_error_ratio(rng.normal(clean, 40), clean) < 1.03


def test_white_noise_between_strong_pulses_is_removed(rng):
    clean = 100 * np.exp(-(((np.arange(8000) % 190 - 95) / 4) ** 2))
    assert compute_error_ratio(rng.normal(clean, 1), clean) < 0.6


def test_varying_noise_is_removed_almost_as_well_as_with_sigma_map(rng):
    sigma_map = np.linspace(8, 32, 128) * np.ones((128, 1))
    noisy = rng.normal(PHOTO, sigma_map)
    blind_ratio, map_ratio, scalar_ratio = (
        compute_error_ratio(noisy, PHOTO, sigma=sigma) for sigma in (None, sigma_map, 20)
    )
    assert map_ratio < 0.8 * scalar_ratio
    assert blind_ratio < 1.2 * map_ratio
    assert "varying with position" in estimate_noise_model(noisy[..., None], None).properties


@pytest.mark.parametrize("map_shape", [(48, 64), (3, 48, 64)])
def test_sigma_map_leaves_its_zeros_unchanged(rng, map_shape):
    sigma_map = np.broadcast_to(10.0 * (np.arange(64) >= 24), map_shape)
    noisy = rng.normal(np.stack([PHOTO[:48, :64]] * 3), sigma_map)
    denoised = sd.denoise(noisy, sigma_map, channel_axis=0, passes=0)
    np.testing.assert_array_equal(denoised[..., :24], noisy[..., :24])
    assert np.std(denoised - PHOTO[:48, :64]) < 4


@pytest.mark.parametrize(
    ("sigma_map", "message"),
    [(np.ones((5, 5)), "sigma must have"), (-np.ones((128, 128)), "non-negative"), (PHOTO * np.nan, "sigma")],
)
def test_invalid_sigma_map_is_rejected(sigma_map, message):
    with pytest.raises(ValueError, match=message):
        sd.denoise(PHOTO, sigma_map)


@pytest.mark.parametrize("n_bands", [12, 150])
def test_cube_with_unequal_band_noise_matches_specified_sigma(rng, n_bands):
    clean, sigmas = make_cube(rng, n_bands), rng.uniform(10, 80, n_bands)
    noisy = rng.normal(clean, sigmas)
    blind_ratio, specified_ratio = (
        compute_error_ratio(noisy, clean, sigma=sigma, channel_axis=-1) for sigma in (None, sigmas)
    )
    assert blind_ratio < 1.06 * specified_ratio < 0.5


def test_spectral_anomaly_survives_subspace_projection(rng):
    clean = make_cube(rng, 100)
    clean[20, 20, 50] += 20 * 30
    denoised = sd.denoise(rng.normal(clean, 30), channel_axis=-1, passes=0)
    assert abs(denoised - clean)[20, 20, 50] < 0.5 * 20 * 30


@pytest.mark.parametrize("n_frames", [2, 3, 20])
def test_static_texture_of_time_series_is_not_noise(rng, n_frames):
    clean = (3600 + 500 * make_blurred_noise(rng, (17, 21, 6), 0.45))[..., None] * np.ones(n_frames)
    assert compute_error_ratio(rng.normal(clean, 40), clean, channel_axis=-1) < 1.2 / np.sqrt(n_frames) + 0.05


def test_step_size_shrinks_for_grain_and_for_excess_residual(rng):
    residuals = rng.normal(size=(1, 40, 40)).astype(np.float32)
    residuals[0, 30:] *= 10
    step_sizes = compute_step_sizes(residuals, np.ones((1, 1, 1), np.float32), [0.25], 1, 1)
    np.testing.assert_allclose(step_sizes[0, :25], 0.75)
    assert step_sizes[0, 33:].mean() < 0.05


def compress_as_jpeg(image, quality):
    jpeg_buffer = io.BytesIO()
    Image.fromarray(np.rint(image).clip(0, 255).astype(np.uint8)).save(jpeg_buffer, "JPEG", quality=quality)
    return np.array(Image.open(jpeg_buffer))


@pytest.mark.parametrize("quality", [75, 85, 95])
@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "immunohistochemistry"])
def test_clean_jpeg_is_not_camera_noise(name, quality):
    photograph = compress_as_jpeg(getattr(skimage.data, name)(), quality)
    np.testing.assert_array_equal(sd.denoise(photograph, passes=0), photograph)


def test_homogeneous_luma_floor_without_chroma_noise_is_preserved():
    photograph = compress_as_jpeg(skimage.data.hubble_deep_field()[571:731, 497:657], 75)
    assert np.std(sd.denoise(photograph, passes=0) - 1.0 * photograph) < 1


def test_camera_noise_in_jpeg_is_removed(rng):
    clean = gaussian_filter(skimage.data.coffee()[:192, 100:292], 2, axes=(0, 1), output=float) * 0.8 + 25
    luma_noise, chroma_noise = (
        make_blurred_noise(rng, (192, 192, n_channels), blur_sigma)
        for n_channels, blur_sigma in [(1, 0.6), (3, 2)]
    )
    assert compute_error_ratio(compress_as_jpeg(clean + 3 * luma_noise + 2 * chroma_noise, 95), clean) < 0.75


@pytest.mark.parametrize("blur_sigma", [0, 1])
@pytest.mark.parametrize("n_channels", [1, 3])
def test_finely_ragged_padding_is_excluded_from_denoising(rng, blur_sigma, n_channels):
    clean = skimage.data.chelsea()[80:208, 120:248, :n_channels]
    is_inside = make_blurred_noise(rng, clean.shape[:2], blur_sigma) > -0.3
    denoised = sd.denoise(is_inside[..., None] * rng.normal(clean, 15), passes=0)
    assert np.std((denoised - clean)[is_inside]) < 0.7 * 15
    assert not denoised[~is_inside].any()


@pytest.mark.parametrize("name", ["grass", "gravel"])
def test_imputation_does_not_turn_texture_into_noise(rng, name):
    clean = getattr(skimage.data, name)()[:128, :128]
    is_missing = make_blurred_noise(rng, clean.shape, 1) < -0.3
    assert sd.estimate_noise(clean, missing=is_missing) == sd.estimate_noise(clean * ~is_missing) == 0


@pytest.mark.parametrize(("sigma", "blur_sigma"), [(2, 0), (4, 0.7)])
def test_light_noise_does_not_cause_removal_of_sensor_grain(rng, sigma, blur_sigma):
    clean = skimage.data.hubble_deep_field()
    noisy = np.rint(clean + sigma * make_blurred_noise(rng, clean.shape, blur_sigma)).clip(0, 255)
    noise_model = estimate_noise_model(noisy, None)
    assert compute_error_ratio(noisy[:256, :256], clean[:256, :256], sigma=noise_model) < 10 ** (0.3 / 20)
