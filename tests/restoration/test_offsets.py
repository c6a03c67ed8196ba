import numpy as np
import pytest
import skimage.data

import sparsedict as sd
from sparsedict.restoration.offsets import add_offset, subtract_offset

CLEAN = skimage.data.chelsea()[80:128, 120:168] // 2 + 60
INT64, UINT64 = np.iinfo(np.int64), np.iinfo(np.uint64)

with_channel_offsets = pytest.mark.parametrize(
    "offsets",
    [
        np.array([1e7, 0, -1e15]),
        np.array([10**9, -(10**9), 0], np.int32),
        np.array([2**62 + 1, INT64.min, 0], np.int64),
        np.array([2**62 + 1, -(2**60) - 7, 3], ">i8"),
        np.array([UINT64.max - 255, 2**63 - 128, 0], np.uint64),
        np.array([1, -1, 0], np.longdouble) / np.finfo(np.longdouble).eps / 16,
    ],
    ids=lambda offsets: offsets.dtype.str,
)


@pytest.fixture
def noisy(rng):
    return rng.normal(CLEAN, 8).round().astype(np.uint8)


def shift_channels(image, offsets):
    return (image + offsets).astype(offsets.dtype)


@with_channel_offsets
@pytest.mark.parametrize("sigma", [None, 8])
def test_denoise_commutes_with_channel_offsets(noisy, offsets, sigma):
    expected = sd.denoise(noisy.astype(float), sigma, passes=1)
    assert np.std(expected - CLEAN) < 5
    restored = sd.denoise(shift_channels(noisy, offsets), sigma, passes=1)
    assert restored.dtype == offsets.dtype
    np.testing.assert_allclose((restored - offsets).astype(float), expected, atol=0.51)


@with_channel_offsets
def test_estimate_noise_is_invariant_to_channel_offsets(noisy, offsets):
    assert sd.estimate_noise(shift_channels(noisy, offsets)) == pytest.approx(sd.estimate_noise(noisy))


@with_channel_offsets
def test_inpaint_commutes_with_channel_offsets(rng, offsets):
    mask = rng.random(CLEAN.shape[:2]) < 0.3
    corrupted = shift_channels(CLEAN, offsets)
    corrupted[mask] = 0
    restored = sd.inpaint(corrupted, mask)
    assert restored.dtype == offsets.dtype
    expected = sd.inpaint(CLEAN.astype(float), mask)
    np.testing.assert_allclose((restored - offsets).astype(float), expected, atol=0.51)


def test_denoise_centers_channel_without_nonconstant_blocks():
    signal = np.full(200_000, 1e7)
    signal[0] += 0.1  # only one block contains this sample
    assert abs(sd.denoise(signal, 1, passes=0) - 1e7).max() < 0.05


@pytest.mark.parametrize("limits", [INT64, UINT64], ids=["int64", "uint64"])
def test_offset_arithmetic_does_not_overflow(limits):
    extremes, offset = np.array([limits.min, limits.max], limits.dtype), limits.dtype.type(limits.max - 5)
    assert subtract_offset(extremes, offset).tolist() == [float(limits.min - int(offset)), 5]
    restored = add_offset(np.array([-2.6, 2.6, 6, np.inf]), offset)
    assert restored.tolist() == [limits.max - 8, limits.max - 2, limits.max, limits.max]
    restored = add_offset(np.array([-1e30, -6, -4]), limits.dtype.type(limits.min + 5))
    assert restored.tolist() == [limits.min, limits.min, limits.min + 1]
