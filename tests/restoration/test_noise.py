import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw

import sparsedict as sd
from sparsedict.restoration.noise import estimate_noise_model
from sparsedict.restoration.noise_model import ChannelNoise

CAMERA = skimage.data.camera()[:256, 128:384]


def render_text_page():
    page = Image.new("L", (200, 200), 255)
    for top in range(2, 190, 14):
        ImageDraw.Draw(page).text((2, top), f"Sphinx of black quartz, judge {top} vows", fill=0, font_size=11)
    return np.array(page)


def make_star_field():
    return 200 * (np.random.default_rng(0).random((128, 128)) < 0.01) * np.linspace(0.1, 1, 128)


CLEAN_IMAGE_FACTORIES = {
    "text": render_text_page,
    "bilevel text": lambda: render_text_page() > 127,
    "grass": lambda: skimage.data.grass()[:200, :200],
    "gravel": lambda: skimage.data.gravel()[:200, :200],
    "stars": make_star_field,
    "ramp": lambda: np.add.outer(np.arange(99.0), np.arange(99) / 3),
    "dither": lambda: np.indices((64, 64)).sum(axis=0) % 2 * 255,
    "stripes": lambda: np.tile(np.sin(np.arange(90) * 1.3), (70, 1)),
    "constant": lambda: np.full((20, 20), 7, np.uint8),
}


@pytest.mark.parametrize("name", CLEAN_IMAGE_FACTORIES)
def test_clean_images_are_returned_unchanged(name):
    clean = CLEAN_IMAGE_FACTORIES[name]()
    np.testing.assert_array_equal(sd.denoise(clean), clean, strict=True)


@pytest.mark.parametrize("name", ["text", "grass", "stars"])
def test_denoise_does_not_increase_weak_noise(rng, name):
    clean = CLEAN_IMAGE_FACTORIES[name]()
    noisy = rng.normal(clean, 3).clip(0, 255)
    assert np.mean((sd.denoise(noisy, passes=2) - clean) ** 2) <= np.mean((noisy - clean) ** 2)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_estimate_noise_excludes_opaque_alpha(rng, scale):
    noisy = np.dstack([*rng.normal(CAMERA, 12, (3, 256, 256)), np.full(CAMERA.shape, 255)])
    assert sd.estimate_noise(scale * noisy) / scale == pytest.approx(12, rel=0.04)


@pytest.mark.parametrize("sentinel", [-9999, np.finfo(float).min])
def test_estimate_noise_ignores_scattered_sentinels(rng, sentinel):
    noisy = rng.normal(CAMERA / 4, 3)
    noisy[rng.random(noisy.shape) < 0.2] = sentinel
    assert sd.estimate_noise(noisy) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(("peak", "read_noise"), [(1, 0), (30, 0), (30, 2)])
def test_noise_model_recovers_photon_gain(rng, peak, read_noise):
    values = 500 + 7 * rng.normal(rng.poisson(CAMERA / 255 * peak), read_noise)
    (noise,) = estimate_noise_model(values[..., None], None).channels.values()
    assert noise.gain == pytest.approx(7, rel=0.15)


@pytest.mark.parametrize("mean", [0.3, 2, 40])
def test_inverse_stabilization_is_unbiased(rng, mean):
    noise = ChannelNoise(center=5.0, sigma=5**0.5, gain=1.0)
    stabilized = noise.stabilize_variance(rng.poisson(mean, 200_000))
    assert noise.invert_stabilization(stabilized.mean(keepdims=True))[0] == pytest.approx(mean, rel=0.04)


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
def test_grain_of_clean_photograph_is_preserved(rng, name):
    clean = getattr(skimage.data, name)()
    np.testing.assert_array_equal(sd.denoise(clean), clean, strict=True)
    assert sd.estimate_noise(rng.normal(clean, 3).round()) == pytest.approx(3.4, rel=0.12)


def test_estimate_noise_detects_weak_noise_in_smooth_image(rng):
    assert sd.estimate_noise(rng.normal(CLEAN_IMAGE_FACTORIES["ramp"](), 1.5).round()) == pytest.approx(
        1.5, rel=0.1
    )


def test_raw_counts_in_narrow_range_have_unit_gain(rng):
    counts = rng.poisson(skimage.data.moon()[160:352, 160:352] / 10)
    noise_model = estimate_noise_model(counts[..., None], None)
    (noise,) = noise_model.channels.values()
    assert (noise.gain, noise.sigma**2) == pytest.approx((1, noise.center + noise_model.offsets[0]))
