import dataclasses

import numpy as np
import pytest
import scipy.interpolate
import scipy.signal
import skimage.data

import sparsedict as sd
from sparsedict.convolutional import _low_frequencies
from sparsedict.learning.filters import _learner, _windows, learning


def make_planted_signals(shape, size, n_signals=4, n_waveforms=3, signed=True, seed=0):
    rng = np.random.default_rng(seed)
    waveforms = np.array([w / np.linalg.norm(w) for w in rng.standard_normal((n_waveforms, *shape))])

    def make_signal():
        signs = rng.choice([-1, 1] if signed else [1], (n_waveforms, *size))
        code_maps = (rng.random(signs.shape) < 0.1 / np.prod(shape)) * rng.uniform(1, 2, signs.shape) * signs
        clean = sum(map(scipy.signal.convolve, code_maps, waveforms, strict=True))
        return (clean + 0.02 * rng.standard_normal(clean.shape)).astype("f4")

    return [make_signal() for _ in range(n_signals)], waveforms


def compute_min_correlation(filters, waveforms):
    return min(max(abs(scipy.signal.correlate(f, w)).max() for f in filters) for w in waveforms)


@pytest.mark.parametrize(
    ("shape", "size"), [((32,), (5000,)), ((16, 3), (6000, 1)), ((7, 7), (64, 80)), ((4, 3, 4), (20, 24, 22))]
)
def test_learn_filters_recovers_planted_waveforms_with_defaults(shape, size):
    signals, waveforms = make_planted_signals(shape, size)
    model = sd.learn_filters(signals, 3, shape, random_state=0)
    assert model.filters.shape == (3, *shape)
    assert model.filters.dtype == np.float32
    np.testing.assert_allclose([np.linalg.norm(f) for f in model.filters], 1, atol=1e-5)
    assert compute_min_correlation(model.filters, waveforms) > 0.98
    assert model.knot_spacing is None


def test_learn_filters_centers_filters_with_positive_codes():
    signals, waveforms = make_planted_signals((16,), (5000,), n_waveforms=1, signed=False)
    model = sd.learn_filters(signals, 1, 48, positive=True, random_state=0)
    assert scipy.signal.correlate(model.filters[0], waveforms[0]).max() > 0.98
    assert abs(model.filters[0] ** 2 @ np.arange(48) - 23.5) < 7
    assert model.encode(signals[0]).codes.data.min() > 0


def test_learn_filters_is_independent_of_thread_count_and_scale():
    signals, _ = make_planted_signals((7, 7), (64, 80))
    model = sd.learn_filters(signals, 3, (7, 7), max_steps=12, random_state=0, n_threads=1)
    for scale, n_threads in [(1.0, 3), (2.0**70, 1), (2.0**-70, 1)]:
        scaled = [signal * np.float32(scale) for signal in signals]
        scaled_model = sd.learn_filters(scaled, 3, (7, 7), max_steps=12, random_state=0, n_threads=n_threads)
        np.testing.assert_array_equal(scaled_model.filters, model.filters)
        assert scaled_model.alpha == pytest.approx(model.alpha * scale)


def test_learn_filters_reads_a_subset_after_validation(monkeypatch):
    monkeypatch.setattr(learning, "_INITIAL_SAMPLE_COUNT", 10_000)
    monkeypatch.setattr(learning, "_MAX_SAMPLE_COUNT", 30_000)
    signals, waveforms = make_planted_signals((32,), (1000,), n_signals=100)
    read_indices = []

    class LazySignals:
        def __len__(self):
            return len(signals)

        def __getitem__(self, index):
            read_indices.append(index)
            return signals[index][: 1000 - index]

    assert (
        compute_min_correlation(sd.learn_filters(LazySignals(), 3, (32,), random_state=0).filters, waveforms)
        > 0.98
    )
    assert 100 + 20 < len(read_indices) < 100 + 40
    assert max(read_indices[100:]) > 80


def test_learn_filters_reports_objective_and_stops_on_callback():
    signals, _ = make_planted_signals((32,), (5000,))
    states = []
    model = sd.learn_filters(
        signals,
        3,
        (32,),
        alpha=0.2,
        tol=0,
        random_state=0,
        callback=lambda s: states.append(s) or s.step == 25,
    )
    assert [state.step for state in states] == list(range(1, 26))
    np.testing.assert_array_equal(states[-1].filters, model.filters)
    results = [model.encode(signal) for signal in signals]
    objective = sum(r.residual_norm**2 / 2 + 0.2 * abs(r.codes.data).sum() for r in results)
    assert states[-1].objective == pytest.approx(objective / sum(map(len, signals)), rel=0.01)
    zero_code_objective = np.square(signals).mean() / 2
    assert states[-1].objective < min(model.history["objective"][0], 0.3 * zero_code_objective)


def test_filters_reconstruct_low_frequencies_of_a_photograph():
    training_image = skimage.data.chelsea()[:150, :200]
    model = sd.learn_filters([training_image], 12, (6, 6, 3), max_steps=12, random_state=0)
    assert model.knot_spacing == (3, 3, 0)
    test_image = skimage.data.coffee()[100:201, 200:333]
    result = model.encode(test_image)
    error = model.decode(result) - test_image
    assert np.linalg.norm(error) == pytest.approx(result.residual_norm)
    assert np.sqrt((error**2).mean()) < 6
    assert result.codes.nnz < test_image.size / 4
    np.testing.assert_allclose(
        model.encode(test_image + 1000.0).reconstruct() - 1000, test_image + error, atol=0.5
    )


def test_learn_filters_returns_no_shifted_duplicates():
    signals, _ = make_planted_signals((16,), (5000,), n_waveforms=1)
    first_filter, second_filter = sd.learn_filters(signals, 2, (16,), random_state=0).filters
    assert abs(scipy.signal.correlate(first_filter, second_filter)).max() < 0.95


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"signals": []}, "non-constant signal"),
        ({"signals": [np.ones(50)]}, "non-constant signal"),
        ({"signals": np.arange(50.0)}, r"pass \[signal\]"),
        ({"signals": iter([np.arange(50.0)])}, "sequence"),
        ({"signals": [np.arange(50.0), np.full(50, np.nan)]}, r"signals\[1\] contains NaN"),
        ({"signals": [np.arange(50.0), np.arange(3.0)]}, r"signals\[1\] has shape"),
        ({"shape": (4, 4)}, "same number of axes"),
        ({"shape": (0,)}, "shape"),
        ({"n_filters": 0}, "n_filters"),
        ({"n_filters": 10**6}, "n_filters must be at most 16,384"),
        ({"shape": (2000, 2000)}, "at most 1,048,576 values"),
        ({"max_steps": 10**9}, "max_steps"),
        ({"n_filters": 2**14, "shape": (2**20,)}, "memory"),
        ({"alpha": 1e6}, "every code is empty"),
        ({"callback": 1}, "callback"),
        ({"robust": "yes"}, "robust"),
        ({"resume": 1}, "resume must be a FilterProgress"),
        ({"observed": np.ones(50, bool)}, r"pass \[mask\]"),
        ({"observed": [None, None]}, "one mask per signal"),
        ({"observed": [np.ones(49, bool)]}, r"observed\[0\] must have shape"),
        ({"observed": [np.zeros(50, bool)]}, "non-constant signal"),
    ],
)
def test_learn_filters_rejects_invalid_arguments(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.learn_filters(**{"signals": [np.sin(np.arange(50))], "n_filters": 2, "shape": (4,)} | overrides)


def test_low_frequencies_match_documented_spline_for_any_block_size(monkeypatch):
    signal = np.random.default_rng(0).standard_normal((203, 2)).cumsum(axis=0)
    model = sd.Filters(np.ones((1, 4, 2)), alpha=1e9, knot_spacing=(5, 0))
    single_block_result = model.encode(signal)
    spline = scipy.interpolate.BSpline(
        np.arange(len(single_block_result.low_frequencies) + 4) - 2, single_block_result.low_frequencies, 3
    )
    np.testing.assert_allclose(single_block_result.reconstruct(), spline((np.arange(203) + 0.5) / 5 + 1))
    monkeypatch.setattr(_low_frequencies, "_VALUES_PER_BLOCK", 30)
    np.testing.assert_allclose(model.encode(signal).reconstruct(), single_block_result.reconstruct())


@pytest.mark.parametrize(("return_value", "n_steps"), [(True, 1), (np.True_, 1), (7, 4), ([0], 4)])
def test_learn_filters_stops_only_when_callback_returns_true(return_value, n_steps):
    signals, _ = make_planted_signals((8,), (300,))
    model = sd.learn_filters(signals, 2, (8,), max_steps=4, random_state=0, callback=lambda _: return_value)
    assert len(model.history["objective"]) == n_steps


@pytest.mark.parametrize(
    ("dtype", "offset"), [("f8", 1e12), ("i4", 10**9), ("i8", -(2**62)), ("u8", 2**63 + 1)]
)
def test_learn_filters_with_highpass_is_independent_of_offset(dtype, offset):
    signals, _ = make_planted_signals((16,), (2000,), n_signals=1)
    detail = np.round(100 * (signals[0] - signals[0].min())).astype(dtype)
    expected, model = (
        sd.learn_filters([signal], 3, 16, highpass=True, max_steps=8, random_state=0)
        for signal in (detail, detail + offset)
    )
    np.testing.assert_allclose(model.filters, expected.filters, atol=1e-3)
    assert (model.alpha, model.spread) == pytest.approx((expected.alpha, expected.spread), rel=1e-3)


@pytest.mark.parametrize("offset", [0.01, 0.1, 0.3, 1000])
@pytest.mark.parametrize(("shape", "size"), [((32,), (5000,)), ((7, 7), (64, 80))])
def test_learn_filters_recovers_waveforms_with_any_offset(shape, size, offset):
    signals, waveforms = make_planted_signals(shape, size)
    model = sd.learn_filters([signal + offset for signal in signals], 3, shape, random_state=0)
    assert compute_min_correlation(model.filters, waveforms) > 0.98
    assert model.encode(signals[0] + offset).codes.nnz < 1.5 * model.encode(signals[0]).codes.nnz


@pytest.mark.parametrize("outlier_std", [3, 1e30])
def test_learn_filters_ignores_artifact_bursts_unless_robust_is_false(rng, outlier_std):
    signals, waveforms = make_planted_signals((32,), (5000,))
    for signal in signals:
        signal[1000:1200] += rng.normal(0, outlier_std, 200)
    robust_model, unweighted_model = (
        sd.learn_filters(signals, 3, 32, robust=robust, max_steps=30, random_state=0)
        for robust in (True, False)
    )
    assert compute_min_correlation(robust_model.filters, waveforms) > 0.98
    assert compute_min_correlation(unweighted_model.filters, waveforms) < 0.9


@pytest.mark.parametrize("outlier_norm", [3, 4.5, 7.5])
@pytest.mark.parametrize("outlier_kind", ["burst", "spike", "step"])
@pytest.mark.parametrize(("shape", "size"), [((32,), (5000,)), ((7, 7), (64, 80))])
def test_learn_filters_ignores_frequent_moderate_outliers(rng, shape, size, outlier_kind, outlier_norm):
    signals, waveforms = make_planted_signals(shape, size)
    outlier_shape = np.ones_like(shape) if outlier_kind == "spike" else shape
    for signal in signals:
        for _ in range(round(0.04 * signal.size / np.prod(shape))):
            origin = rng.integers(size)
            outlier = rng.standard_normal(shape) if outlier_kind == "burst" else np.ones(outlier_shape)
            signal[*map(slice, origin, origin + outlier_shape, strict=True)] += (
                outlier_norm * outlier / np.linalg.norm(outlier)
            )
    model = sd.learn_filters(signals, 3, shape, random_state=0)
    # A weak 2-D step has nearly the norm of two overlapping events, so it retains weight and biases a filter.
    is_weak_2d_step = (len(shape), outlier_kind, outlier_norm) == (2, "step", 3)
    assert compute_min_correlation(model.filters, waveforms) > (0.9 if is_weak_2d_step else 0.97)


def test_learn_filters_ignores_bursts_on_many_noisy_channels(rng):
    waveform = np.outer(rng.standard_normal(16), np.hanning(32) * np.sin(0.6 * np.arange(32)))
    waveform /= np.linalg.norm(waveform)
    signal = rng.normal(scipy.signal.convolve(1.5 * (rng.random((1, 7969)) < 0.01), waveform), 0.1)
    signal.reshape(16, -1, 40)[:, ::8] += rng.normal(0, 5, (16, 25, 40))
    model = sd.learn_filters([signal + 1], 1, (16, 40), random_state=0)
    assert model.alpha == pytest.approx(3 * 0.1, rel=0.25)
    assert compute_min_correlation(model.filters, [waveform]) > 0.9


def test_learn_filters_retains_rare_events_in_heavy_tailed_noise(rng):
    waveform, events = np.hanning(32) * np.sin(0.6 * np.arange(32)), np.zeros(20_000)
    waveform /= np.linalg.norm(waveform)
    events[rng.choice(len(events), 10)] = 2
    signal = rng.laplace(np.convolve(events, waveform), 0.03)
    model = sd.learn_filters([signal], 1, 40, random_state=0)
    assert compute_min_correlation(model.filters, [waveform]) > 0.97


@pytest.mark.parametrize("amplitude", [0.3, 10])
def test_learn_filters_and_encode_remove_a_strong_drift(amplitude):
    signals, waveforms = make_planted_signals((7, 7), (90, 120))
    drift = amplitude * np.sin(np.arange(126) / 20)
    model = sd.learn_filters([signal + drift for signal in signals], 3, (7, 7), random_state=0)
    assert compute_min_correlation(model.filters, waveforms) > 0.98
    assert min(model.knot_spacing) > 7
    assert model.encode(signals[0] + drift).codes.nnz < 1.2 * model.encode(signals[0]).codes.nnz


@pytest.mark.parametrize("length", [41, 203, 40_000])
def test_coarse_low_frequencies_equal_the_least_squares_spline(rng, length):
    signal = rng.standard_normal((length, 2)).cumsum(axis=0)
    result = sd.Filters(np.ones((1, 4, 2)), alpha=1e9, knot_spacing=(10, 0)).encode(signal)
    knots = 10.0 * np.arange(-3, len(result.low_frequencies) + 1)
    design_matrix = scipy.interpolate.BSpline.design_matrix(np.arange(length) + 0.5, knots, 3)
    np.testing.assert_allclose(design_matrix.T @ (signal - result.reconstruct()), 0, atol=0.02)


@pytest.mark.parametrize("n_channels", [1, 8, 64])
def test_default_alpha_equals_noise_floor_for_any_channel_count(rng, n_channels):
    signal = rng.normal(0, 0.5, (n_channels, 4000))
    model = sd.learn_filters([signal], 2, (n_channels, 40), max_steps=1, random_state=0)
    assert model.alpha == pytest.approx(3 * 0.5, rel=0.1)


def test_learn_filters_is_independent_of_missing_values(rng):
    signals, waveforms = make_planted_signals((32,), (5000,))
    masks = [rng.random(signal.shape) > 0.2 for signal in signals]
    masks[0][1000:3000], masks[1][:] = False, False
    nan_model, sentinel_model = (
        sd.learn_filters(
            [
                np.where(mask, signal + 5, np.float32(fill_value))
                for signal, mask in zip(signals, masks, strict=True)
            ],
            3,
            32,
            observed=masks,
            random_state=0,
        )
        for fill_value in (np.nan, -3e38)
    )
    assert compute_min_correlation(nan_model.filters, waveforms) > 0.97
    np.testing.assert_equal(dataclasses.asdict(nan_model), dataclasses.asdict(sentinel_model))


def test_learn_filters_resumes_exactly_from_each_stage(monkeypatch, rng):
    monkeypatch.setattr(learning, "_INITIAL_SAMPLE_COUNT", 3000)
    signals, _ = make_planted_signals((16,), (1500,), n_signals=6)
    options = {"n_filters": 3, "shape": 16, "observed": [rng.random(1515) > 0.1, *[None] * 5]}
    states = []
    expected = sd.learn_filters(signals, **options, random_state=0, callback=states.append)
    assert len(set(expected.history["n_signals"])) > 1
    for state in [*states[::4], *states[-2:]]:
        model = sd.learn_filters(signals, **options, resume=state)
        np.testing.assert_equal(dataclasses.asdict(model), dataclasses.asdict(expected))
    with pytest.raises(ValueError, match="resume is the state of a run with other signals"):
        sd.learn_filters([2 * signal for signal in signals], **options, resume=states[0])


def test_learn_filters_stops_early_on_noise(rng):
    model = sd.learn_filters([rng.standard_normal(20_000)], 16, 32, random_state=0)
    assert len(model.history["objective"]) < 30


@pytest.mark.parametrize("n_events", [6, 30, 200])
def test_learn_filters_retains_events_at_any_rate(rng, n_events):
    waveform, events = np.hanning(32) * np.sin(0.6 * np.arange(32)), np.zeros(20_000)
    waveform /= np.linalg.norm(waveform)
    events[rng.choice(len(events), n_events)] = 3
    model = sd.learn_filters([rng.normal(np.convolve(events, waveform), 0.03)], 1, 40, random_state=0)
    assert compute_min_correlation(model.filters, [waveform]) > 0.99


def test_learn_filters_denoises_low_rank_filters_unless_robust_is_false(rng):
    waveform = np.outer(rng.standard_normal(64), np.hanning(32) * np.sin(0.6 * np.arange(32)))
    waveform /= np.linalg.norm(waveform)
    signal = rng.normal(scipy.signal.convolve(2.0 * (np.arange(4000)[None] % 100 == 50), waveform), 0.1)
    denoised_model, plain_model = (
        sd.learn_filters([signal], 1, (64, 40), robust=robust, random_state=0) for robust in (True, False)
    )
    assert compute_min_correlation(denoised_model.filters, [waveform]) > 0.98
    assert compute_min_correlation(plain_model.filters, [waveform]) < 0.95


def test_learn_filters_escapes_a_local_minimum_and_resumes_exactly(monkeypatch, rng):
    waveforms = np.zeros((4, 16, 32))
    for index, waveform in enumerate(waveforms):  # The waveforms are on disjoint channels.
        waveform[4 * index : 4 * index + 4] = rng.standard_normal((4, 32))
        waveform /= np.linalg.norm(waveform)
    # The third initial filter is the weak fourth waveform, which is a local minimum.
    initial_filters = [waveforms[[0, 1, 3], :, None, None]]
    code_maps = np.reshape([1.5, 1.5, 1.5, 0.7], (4, 1, 1)) * (rng.random((4, 1, 12_000)) < 0.004)
    signals = [rng.normal(sum(map(scipy.signal.convolve, code_maps, waveforms, strict=True)), 0.1)]
    select_seed_windows = _learner.select_seed_windows
    monkeypatch.setattr(
        _learner,
        "select_seed_windows",
        lambda *arguments: initial_filters.pop() if initial_filters else select_seed_windows(*arguments),
    )
    states = []
    expected = sd.learn_filters(signals, 3, (16, 32), random_state=0, callback=states.append)
    assert compute_min_correlation(expected.filters, waveforms[:3]) > 0.9
    for state in states[5:12:3]:
        model = sd.learn_filters(signals, 3, (16, 32), resume=state)
        np.testing.assert_equal(dataclasses.asdict(model), dataclasses.asdict(expected))


@pytest.mark.parametrize("window_shape", [(1, 1, 8), (1, 5, 5), (3, 4, 5)])
def test_strided_windows_are_distinct_at_crop_borders(rng, window_shape):
    crop = rng.standard_normal((2, 7, 11, 16))
    energies = _windows.compute_strided_energies(crop, window_shape)
    windows = _windows.read_strided_windows([crop], [energies], np.arange(energies.size), window_shape)
    assert len(np.unique(windows, axis=0)) == energies.size
