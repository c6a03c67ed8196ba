import tracemalloc

import numpy as np
import pytest
import scipy.signal
import skimage.data

import sparsedict as sd
from sparsedict.convolutional import _layout


def build_convolution_matrix(shape, filters, boundary):
    """Return the explicit dictionary, with one row per filter and position."""
    axis_lengths = list(zip(shape, filters.shape[1:], strict=True))
    positions = [n if boundary == "wrap" and span < n else n - span + 1 for n, span in axis_lengths]
    padded = np.pad(filters.astype(float), [(0, 0), *((0, n - span) for n, span in axis_lengths)])
    axes = tuple(range(len(shape)))
    return np.array(
        [
            np.roll(padded_filter, position, axes).ravel()
            for padded_filter in padded
            for position in np.ndindex(*positions)
        ]
    )


def compute_reference_gap(x, residual, correlations, coefficients, alpha, positive=False):
    primal = (residual**2).sum() / 2 + alpha * abs(coefficients).sum()
    dual_point = residual / max((correlations if positive else abs(correlations)).max() / alpha, 1)
    return primal, 1 - ((dual_point * x).sum() - (dual_point**2).sum() / 2) / primal


def assert_matches_dense_lasso(
    signal, filters, alpha, boundary="valid", positive=False, tol=1e-7, observed=None
):
    result = sd.conv_lasso(
        signal, filters, alpha, boundary=boundary, positive=positive, observed=observed, tol=tol
    )
    all_atoms = build_convolution_matrix(signal.shape, filters, boundary)
    observed_columns = slice(None) if observed is None else observed.ravel()
    atoms, x = all_atoms[:, observed_columns], signal.ravel()[observed_columns].astype(float)
    coefficients = result.codes.toarray().ravel().astype(float)
    residual = x - coefficients @ atoms
    primal, gap = compute_reference_gap(x, residual, atoms @ residual, coefficients, alpha, positive)
    assert result.converged
    assert gap <= tol + 1e-12
    assert result.gap == pytest.approx(gap, abs=1e-11)
    assert result.residual_norm == pytest.approx(np.linalg.norm(residual))
    assert not positive or coefficients.min() >= 0
    np.testing.assert_allclose(
        result.reconstruct().ravel(), coefficients @ all_atoms, atol=1e-5 * abs(x).max()
    )
    dense_result = sd.lasso(x, atoms, alpha, positive=positive)
    optimum = dense_result.residual_norm[0] ** 2 / 2 + alpha * abs(dense_result.codes.data).sum()
    assert primal == pytest.approx(optimum, rel=2 * tol)
    return result


SHAPES = [
    ((60,), (7,)),
    ((90,), (20,)),
    ((9,), (8,)),
    ((12,), (12,)),
    ((30,), (1,)),
    ((40, 3), (5, 3)),
    ((2, 40), (2, 5)),
    ((14, 11), (3, 4)),
    ((14, 11), (5, 2)),
    ((10, 9, 2), (3, 3, 2)),
    ((7, 6, 8), (2, 3, 2)),
    ((5, 2, 4, 6), (2, 2, 3, 2)),
]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(_layout, "TILE_LENGTHS", dict.fromkeys(range(4), 1))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("boundary", ["valid", "wrap"])
@pytest.mark.parametrize(("shape", "filter_shape"), SHAPES)
def test_conv_lasso_matches_lasso_on_convolution_matrix(shape, filter_shape, boundary):
    rng = np.random.default_rng(len(shape) + shape[0])
    signal, filters = rng.standard_normal(shape), rng.standard_normal((3, *filter_shape))
    for positive in (False, True):
        assert_matches_dense_lasso(signal, filters, 1.0, boundary, positive)
    float32_result = assert_matches_dense_lasso(
        signal.astype("f4"), filters.astype("f4"), 1.0, boundary, tol=1e-4
    )
    assert float32_result.codes.dtype == float32_result.reconstruct().dtype == np.float32


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("boundary", ["valid", "wrap"])
@pytest.mark.parametrize(("shape", "filter_shape"), SHAPES)
def test_masked_conv_lasso_matches_lasso_on_observed_columns(shape, filter_shape, boundary):
    rng = np.random.default_rng(len(shape) + shape[0])
    observed, filters = rng.random(shape) > 0.3, rng.standard_normal((3, *filter_shape))
    observed[shape[0] // 2 :][: shape[0] // 3] = False
    signal = np.where(observed, rng.standard_normal(shape), rng.choice([np.nan, np.inf, -1e30], shape))
    assert_matches_dense_lasso(signal, filters, 1.0, boundary, positive=boundary == "wrap", observed=observed)
    assert_matches_dense_lasso(
        signal.astype("f4"), filters.astype("f4"), 1.0, boundary, tol=1e-4, observed=observed
    )


@pytest.mark.usefixtures("small_tiles")
def test_masked_conv_lasso_is_independent_of_mask_form_and_thread_count(rng):
    signal, filters = rng.standard_normal((30, 2, 40)), rng.standard_normal((3, 3, 2, 4))
    observed = np.ones((30, 40), bool)
    observed[5:12, 8:19] = False
    expected = sd.conv_lasso(signal, filters, 2.0, observed=observed[:, None].repeat(2, 1), n_threads=1)
    for mask in (observed, observed[:, None], np.asfortranarray(observed, np.uint8)):
        assert (
            sd.conv_lasso(signal, filters, 2.0, observed=mask, n_threads=3).codes != expected.codes
        ).nnz == 0


def test_masked_conv_lasso_accepts_empty_and_full_masks(rng):
    signal, filters = rng.standard_normal(50), rng.standard_normal((2, 5))
    result = sd.conv_lasso(signal * np.nan, filters, 0.5, observed=np.zeros(50, bool))
    assert (result.codes.nnz, result.gap, result.residual_norm, result.converged) == (0, 0, 0, True)
    result = sd.conv_lasso(signal, filters, 0.5, observed=np.ones(50, bool))
    assert (result.codes != sd.conv_lasso(signal, filters, 0.5).codes).nnz == 0


@pytest.mark.parametrize("boundary", ["valid", "wrap"])
def test_conv_lasso_handles_ties_duplicate_zero_and_unnormalized_filters(boundary):
    rng = np.random.default_rng(0)
    base_filters = rng.standard_normal((2, 6))
    filters = np.vstack(
        [
            base_filters,
            base_filters[0],
            -base_filters[1],
            np.zeros(6),
            base_filters[0] + 1e-7,
            1e-3 * base_filters[1],
            30 * base_filters[0][::-1],
        ]
    )
    result = assert_matches_dense_lasso(rng.standard_normal(50), filters, 0.5, boundary, tol=1e-6)
    assert result.codes[[4]].nnz == 0
    assert_matches_dense_lasso(np.ones((9, 9)), np.array([np.ones((3, 3)), np.eye(3)]), 0.1, boundary)
    assert_matches_dense_lasso(np.ones(80), np.eye(80), 0.1, boundary)


def test_conv_lasso_converges_with_highly_correlated_shifts():
    signal = np.random.default_rng(0).standard_normal(300).cumsum()
    assert_matches_dense_lasso(signal, np.hanning(40)[None], 0.5, tol=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_conv_lasso_is_scale_equivariant(scale):
    rng = np.random.default_rng(0)
    signal, filters = rng.standard_normal(200, "f4"), rng.standard_normal((3, 8), "f4")
    expected = sd.conv_lasso(signal, filters, 2.0, tol=1e-5).codes.toarray()
    scaled = sd.conv_lasso(signal * np.float32(scale), filters, 2 * scale, tol=1e-5).codes.toarray()
    np.testing.assert_allclose(scaled / scale, expected, atol=1e-3)


@pytest.mark.parametrize("exponent", [-1040, -1000, 1000, 1020])
def test_conv_lasso_gap_is_correct_at_the_float64_range_limits(exponent):
    rng = np.random.default_rng(0)
    signal, filters = rng.integers(-8, 8, 200).astype(float), rng.standard_normal((3, 8))
    filter_exponent = min(exponent, 0) // 100
    expected = sd.conv_lasso(signal, filters, 8.0)
    result = sd.conv_lasso(
        np.ldexp(signal, exponent),
        np.ldexp(filters, filter_exponent),
        np.ldexp(8.0, exponent + filter_exponent),
    )
    assert result.converged
    assert result.gap == pytest.approx(expected.gap, rel=1e-3)
    assert expected.gap > 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_conv_lasso_does_not_certify_a_clipped_alpha(dtype):
    # The optimum is near 0, whereas the empty code is optimal for any alpha above 1e-35.
    filters = np.array([[1, 0], [0, 1e-35]], dtype)
    with pytest.warns(sd.ConvergenceWarning):
        result = sd.conv_lasso(np.array([0, 1], dtype), filters, 1e-40)
    assert not result.converged
    assert result.gap > 0.9


def test_conv_lasso_certifies_float32_with_offset_orthogonal_to_filters():
    rng = np.random.default_rng(0)
    filters = np.array([[1, -2, 1, 0], [1, 1, -1, -1]], "f4")
    assert_matches_dense_lasso((1e4 + rng.standard_normal(60)).astype("f4"), filters, 0.5, tol=1e-4)


def test_conv_lasso_returns_empty_codes_when_alpha_exceeds_correlations():
    for signal, filters, alpha in [
        (np.zeros(9), [[1.0, 2]], 1),
        (np.ones(9), [[1.0, 2]], 3),
        (np.ones(9), [[0, 0]], 1),
    ]:
        result = sd.conv_lasso(signal, filters, alpha)
        assert (result.codes.nnz, result.codes.shape, result.gap, result.converged) == (0, (1, 8), 0, True)
        assert not result.reconstruct().any()


def test_conv_lasso_is_independent_of_dtype_and_memory_layout():
    image, filters = skimage.data.camera()[:30, :40], np.random.default_rng(0).standard_normal((2, 4, 4))
    expected = sd.conv_lasso(image.astype(float), filters, 50.0).codes
    for variant in (image, image.astype(">u2"), np.asfortranarray(image), image.repeat(2, 1)[:, ::2]):
        assert (sd.conv_lasso(variant, np.asfortranarray(filters), 50.0).codes != expected).nnz == 0


@pytest.mark.parametrize("boundary", ["valid", "wrap"])
def test_conv_lasso_is_independent_of_thread_count_with_many_tiles(boundary):
    image = np.diff(skimage.data.camera()[150:300, 200:400] / 255).astype("f4")
    filters = np.random.default_rng(0).standard_normal((7, 5, 6), "f4") / 5
    result, threaded_result = (
        sd.conv_lasso(image, filters, 0.05, boundary=boundary, n_threads=n) for n in (1, 3)
    )
    assert (result.codes != threaded_result.codes).nnz == 0
    code_maps = result.codes.toarray().reshape(7, *result.positions_shape).astype(float)
    pad = [(4, 0), (5, 0)] if boundary == "wrap" else [(4, 4), (5, 5)]
    mode = "wrap" if boundary == "wrap" else "constant"
    residual = image - sum(
        scipy.signal.convolve(np.pad(z, pad, mode), d.astype(float), "valid")
        for z, d in zip(code_maps, filters, strict=True)
    )
    np.testing.assert_allclose(result.reconstruct(), image - residual, atol=1e-6)
    extended = np.pad(residual, [(0, 4), (0, 5)], "wrap") if boundary == "wrap" else residual
    correlations = np.array([scipy.signal.correlate(extended, d.astype(float), "valid") for d in filters])
    assert result.gap == pytest.approx(
        compute_reference_gap(image, residual, correlations, code_maps, 0.05)[1], abs=1e-9
    )
    assert result.gap <= 1e-3


def test_conv_lasso_allocates_less_than_half_the_signal_size():
    rng = np.random.default_rng(0)
    signal, filters = 0.1 * rng.standard_normal(3_000_000, "f4"), rng.standard_normal((6, 16), "f4") / 4
    sd.conv_lasso(signal[:20_000], filters, 0.4)
    tracemalloc.start()
    result = sd.conv_lasso(signal, filters, 0.4, n_threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.codes.nnz > 1000
    assert peak < signal.nbytes / 2


def test_conv_lasso_warns_when_tol_is_unattainable():
    rng = np.random.default_rng(0)
    with pytest.warns(sd.ConvergenceWarning):
        result = sd.conv_lasso(
            rng.standard_normal(40, "f4"), rng.standard_normal((2, 5), "f4"), 0.1, tol=1e-14
        )
    assert not result.converged
    assert result.gap < 1e-4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"signal": [1.0, np.nan, 2, 3]}, "signal contains NaN"),
        ({"signal": np.ones(4, complex)}, "signal must .* real"),
        ({"signal": np.ones(1)}, "does not fit"),
        ({"signal": np.ones(0)}, "does not fit"),
        ({"signal": np.ones((4, 4))}, "same number of axes"),
        ({"signal": np.ones((3,) * 4), "filters": np.ones((1, 2, 2, 2, 2))}, "the maximum is 3"),
        ({"filters": [[np.inf, 1]]}, "filters contains NaN"),
        ({"filters": [1.0, 2.0]}, "n_filters"),
        ({"filters": np.ones((0, 2))}, "n_filters"),
        ({"signal": np.full(4, 1e30, "f4"), "filters": np.full((1, 2), 1e-20, "f4")}, "overflow"),
        ({"signal": np.full(4, 1e300), "filters": np.full((1, 2), 1e-20)}, "overflow"),
        ({"signal": np.full(4, 1e-300), "filters": np.full((1, 2), 1e100)}, "underflow"),
        ({"filters": np.ones((16_385, 2))}, "n_filters must be at most 16,384"),
        ({"filters": np.broadcast_to(1.0, (1, 2**20 + 1))}, "at most 1,048,576 values"),
        ({"signal": [1.0, np.nan, 2, 3], "observed": [0, 1, 1, 1]}, "signal contains NaN"),
        ({"observed": [True] * 3}, r"observed must have shape \(4,\).* \(3,\)"),
        ({"observed": [False]}, "observed must have shape"),
        ({"observed": [0, 1, 2, 1]}, "observed must .* True and False"),
        ({"alpha": 0}, "alpha must be .*positive"),
        ({"boundary": "same"}, "boundary must be one of"),
        ({"positive": "yes"}, "positive"),
        ({"tol": -1}, "tol"),
        ({"n_threads": 0}, "n_threads"),
    ],
)
def test_conv_lasso_rejects_invalid_arguments(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.conv_lasso(**{"signal": np.ones(4), "filters": np.ones((1, 2)), "alpha": 0.1} | overrides)
