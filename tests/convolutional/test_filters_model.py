import numpy as np
import pytest

import sparsedict as sd
from sparsedict.models.protocol import Model


@pytest.fixture
def model():
    filters = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    return sd.Filters(filters, alpha=2.0, knot_spacing=[3], spread=100.0)


@pytest.mark.parametrize(
    ("dtype", "offset"), [("f8", 1e7), ("f8", 1e10), ("i4", 10**9), (">i8", -(2**62)), ("u8", 2**63 + 1)]
)
def test_encode_with_float32_filters_is_independent_of_offset(model, dtype, offset):
    detail = np.random.default_rng(1).integers(0, 100, 200).astype(dtype)
    expected = model.encode(detail, tol=1e-7)
    result = model.encode((detail + offset).astype(dtype), tol=1e-7)
    assert result.converged
    assert result.alpha == expected.alpha
    assert result.low_frequencies.dtype == np.float64
    np.testing.assert_allclose(result.codes.toarray(), expected.codes.toarray(), atol=0.01)
    rounding_error = 8 * np.spacing(abs(float(offset)))
    np.testing.assert_allclose(
        result.reconstruct() - offset, expected.reconstruct(), atol=0.01 + rounding_error
    )


def test_encode_does_not_overflow_near_the_float32_maximum(model):
    signal, scale = np.random.default_rng(1).uniform(8, 15, 200).astype("f4"), 2.0**124
    expected, result = model.encode(signal, alpha=1.0), model.encode(signal * scale, alpha=scale)
    assert result.converged
    np.testing.assert_allclose(result.reconstruct() / scale, expected.reconstruct(), rtol=1e-6)


def test_encode_warns_once_and_encode_without_warning_does_not(model):
    signal = np.random.default_rng(1).standard_normal(30, np.float32)
    with pytest.warns(sd.ConvergenceWarning) as records:
        expected = model.encode(signal, alpha=0.5, tol=1e-14)
    assert [record.filename for record in records] == [__file__]
    result = model.encode_without_warning(signal, alpha=0.5, tol=1e-14)
    assert (result.gap, result.converged) == (expected.gap, False)


def test_filters_implement_the_model_protocol(model):
    assert isinstance(model, Model)
    assert model.describe_atoms() == "4 filters of shape (6,), float32, for alpha 2"
    assert model.resolve_options({"tol": 0.1, "n_nonzero": None}) == {"tol": 0.1}
    with pytest.raises(ValueError, match="n_nonzero cannot be combined with filters"):
        model.resolve_options({"n_nonzero": 3})


@pytest.mark.parametrize(("dtype", "offset", "fill_value"), [("f4", 1000, np.nan), ("i8", 2**60, -(2**63))])
@pytest.mark.parametrize("knot_spacing", [(2, 2, 0), (16, 16, 0)])
def test_encode_ignores_missing_values_and_interpolates_low_frequencies(
    rng, knot_spacing, dtype, offset, fill_value
):
    model = sd.Filters(rng.standard_normal((2, 4, 4, 2)), alpha=50.0, knot_spacing=knot_spacing, spread=100.0)
    ramp = 1000 * np.indices((60, 50, 2)).sum(axis=0)
    signal, observed = ramp.astype(dtype) + offset, rng.random(ramp.shape) > 0.1
    observed[20:40, 15:35, 0] = False
    expected = model.encode(signal, observed=observed)
    result = model.encode(np.where(observed, signal, fill_value), observed=observed)
    assert (result.converged, result.alpha) == (True, expected.alpha)
    np.testing.assert_array_equal(result.reconstruct(), expected.reconstruct())
    np.testing.assert_allclose(result.reconstruct() - offset, ramp, atol=0.1 * ramp.max())


def test_encode_interpolates_from_a_single_observed_sample(model):
    result = model.encode(np.full(1000, 7.0), observed=np.arange(1000) == 999)
    np.testing.assert_allclose(result.reconstruct(), 7)


def test_default_alpha_is_continuous_and_monotonic_in_the_value_range():
    model, range_ratios = sd.Filters([[1e-9]], alpha=2.0, spread=1.0), np.geomspace(1 / 300, 300, 200)
    alphas = np.array([model.encode([0, 0, ratio, ratio]).alpha for ratio in range_ratios])
    log_slopes = np.diff(np.log(alphas)) / np.diff(np.log(range_ratios))
    assert 0 <= log_slopes.min() <= log_slopes.max() < 4
    log_distances = abs(np.log(range_ratios))
    np.testing.assert_allclose(alphas[log_distances < np.log(10)], 2)
    np.testing.assert_allclose((alphas / range_ratios)[log_distances > np.log(50)], 2)
