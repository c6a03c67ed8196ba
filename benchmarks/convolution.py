"""Benchmarks of convolutional coding and learning against SPORCO and alphacsc, and robustness sweeps."""

import functools
import time
import tracemalloc

import numpy as np
import scipy.fft
import scipy.signal
from common import format_duration, format_durations, register_benchmark, time_call, time_interleaved

import sparsedict as sd

PEER_OBJECTIVE_OPTIONS = {"highpass": False, "robust": False}
"""The arguments with which `learn_filters` minimizes the same objective as the peer libraries."""


def import_sporco():
    """Import and return SPORCO, limited to one FFT thread."""
    import sporco.admm.cbpdn
    import sporco.dictlrn.cbpdndl
    import sporco.fft
    import sporco.signal
    import sporco.util

    sporco.fft.pyfftw_threads = 1
    return sporco


def apply_highpass(image):
    return import_sporco().signal.tikhonov_filter(image / 255, 5, 16)[1].astype(np.float32)


def compute_circular_gap(image, filters, code_maps, alpha):
    spectra = scipy.fft.rfftn(filters.astype(float), image.shape)
    residual = image - scipy.fft.irfftn(
        (spectra * scipy.fft.rfftn(code_maps.astype(float), image.shape)).sum(axis=0), image.shape
    )
    correlations = scipy.fft.irfftn(spectra.conj() * scipy.fft.rfftn(residual), image.shape)
    dual_point = residual / max(abs(correlations).max() / alpha, 1)
    primal = (residual**2).sum() / 2 + alpha * abs(code_maps).sum(dtype=float)
    return 1 - ((dual_point * image).sum() - (dual_point**2).sum() / 2) / primal


def time_sporco_to_gap(image, filters, alpha, tol):
    """Run SPORCO to a gap of `tol`. Return its time without the gap checks, its iteration count and gap."""
    solver_class = import_sporco().admm.cbpdn.ConvBPDN
    options = solver_class.Options({"MaxMainIter": 20, "RelStopTol": 0, "FastSolve": True})
    seconds, solver = time_call(
        lambda: solver_class(np.moveaxis(filters, 0, -1), image, alpha, options, dimK=0, dimN=image.ndim)
    )
    while True:
        solve_seconds, code_maps = time_call(solver.solve)
        seconds += solve_seconds
        gap = compute_circular_gap(
            image, filters, np.moveaxis(code_maps.reshape(*image.shape, -1), -1, 0), alpha
        )
        if gap <= tol or solver.k >= 1000:
            return seconds, solver.k, gap


def compute_total_objective(signals, filters, alpha, **options):
    results = [sd.conv_lasso(signal, filters, alpha, **options) for signal in signals]
    return sum(result.residual_norm**2 / 2 + alpha * abs(result.codes.data).sum() for result in results)


def measure_time_to_objective(signals, filters, alpha, **options):
    """Return the median learning time over three seeds to reach the objective of `filters`, and its value."""
    target_objective, times = compute_total_objective(signals, filters, alpha, **options), []
    positive = options.get("positive", False)
    for seed in range(3):
        states, start_time = [], time.perf_counter()
        sd.learn_filters(
            signals,
            len(filters),
            filters.shape[1:],
            alpha=alpha,
            positive=positive,
            **PEER_OBJECTIVE_OPTIONS,
            max_steps=150,
            tol=0,
            random_state=seed,
            n_threads=1,
            callback=lambda state, states=states, start_time=start_time: states.append(
                (time.perf_counter() - start_time, state.filters)
            ),
        )
        evaluated_states = [*states[:12], *states[12::4]]
        times.append(
            next(
                (
                    seconds
                    for seconds, learned_filters in evaluated_states
                    if compute_total_objective(signals, learned_filters, alpha, **options) <= target_objective
                ),
                np.inf,
            )
        )
    return float(np.median(times)), target_objective


@register_benchmark("convolution")
def benchmark_convolutional_coding(data):
    image = apply_highpass(data.load_images("set12")[0][:256, :256])
    filters = np.moveaxis(import_sporco().util.convdicts()["G:12x12x36"], -1, 0).astype(np.float32)
    for alpha in (0.2, 0.05):

        def encode_image(n_threads=1, tol=1e-2, alpha=alpha):
            return sd.conv_lasso(image, filters, alpha, boundary="wrap", tol=tol, n_threads=n_threads)

        (one_thread_seconds, two_thread_seconds, default_tol_seconds), (result, *_) = time_interleaved(
            encode_image, lambda: encode_image(2), lambda: encode_image(tol=None)
        )
        gap = compute_circular_gap(image, filters, result.codes.toarray().reshape(-1, *image.shape), alpha)
        peer_seconds, n_steps, peer_gap = time_sporco_to_gap(image, filters, alpha, 1e-2)
        yield (
            f"Coding 256×256, 36 filters of 12×12, alpha {alpha}, to a gap of 0.01",
            *format_durations(one_thread_seconds, peer_seconds, "SPORCO"),
            f"gap {gap:.4f} against {peer_gap:.4f} after {n_steps} steps; "
            f"{format_duration(default_tol_seconds)} to 0.001; "
            f"two threads {one_thread_seconds / two_thread_seconds:.2f}×",
        )


@register_benchmark("masked_convolution")
def benchmark_masked_coding(data):
    image = data.load_images("set12")[0][:256, :256].astype(np.float32)
    model = sd.learn_filters([image], 32, (8, 8), random_state=0)
    for missing_fraction in (0.01, 0.5):
        observed = np.random.default_rng(0).random(image.shape) >= missing_fraction
        (masked_seconds, unmasked_seconds), (result, _) = time_interleaved(
            functools.partial(model.encode, image, 1, observed=observed),
            functools.partial(model.encode, image, 1),
        )
        rms_error = np.sqrt(np.square(result.reconstruct() - image)[~observed].mean())
        yield (
            f"Coding 256×256 with {missing_fraction:.0%} of the pixels missing, 32 filters of 8×8",
            *format_durations(masked_seconds, unmasked_seconds, "no mask"),
            f"gap {result.gap:.0e}; RMS error of the missing pixels {rms_error:.1f}",
        )


@register_benchmark("filter_learning")
def benchmark_filter_learning(data):
    images = [apply_highpass(image[64:192, 64:192]) for image in data.load_images("set12")[:5]]
    solver_class = import_sporco().dictlrn.cbpdndl.ConvBPDNDictLearn
    # With default settings, the consensus update converges much faster here than SPORCO's default update.
    options = solver_class.Options({"MaxMainIter": 100}, dmethod="cns")
    initial_filters = np.random.default_rng(0).standard_normal((8, 8, 64), np.float32)
    peer_seconds, filters = time_call(
        lambda: solver_class(initial_filters, np.stack(images, -1), 0.1, options, dmethod="cns").solve()
    )
    seconds, target_objective = measure_time_to_objective(
        images, np.moveaxis(filters.squeeze(), -1, 0), 0.1, boundary="wrap"
    )
    default_seconds, model = time_call(
        lambda: sd.learn_filters(
            images, 64, (8, 8), alpha=0.1, random_state=0, n_threads=1, **PEER_OBJECTIVE_OPTIONS
        )
    )
    relative_excess = compute_total_objective(images, model, 0.1, boundary="wrap") / target_objective - 1
    yield (
        "Learning 64 filters of 8×8 on five images, to the objective of SPORCO's 100 steps",
        *format_durations(seconds, peer_seconds, "SPORCO"),
        f"a default run takes {format_duration(default_seconds)}, and ends {relative_excess:+.1%} from it",
    )


@register_benchmark("waveform_learning")
def benchmark_waveform_learning(data):
    from alphacsc import BatchCDL  # Requires NumPy 2.3 or older.

    with np.load(data.directory / "signals" / "ecg_208.npz") as file:
        ecg = file["ecg"].astype(np.float32)
    peer = BatchCDL(8, 128, reg=1.0, lmbd_max="fixed", rank1=False, n_iter=5, random_state=0, verbose=0)
    BatchCDL(2, 16, rank1=False, n_iter=1, verbose=0).fit(
        ecg[None, None, :2000].astype(float)
    )  # Triggers compilation.
    peer_seconds, _ = time_call(lambda: peer.fit(ecg[None, None].astype(float)))
    seconds, target_objective = measure_time_to_objective(
        [ecg], peer.D_hat_[:, 0].astype(np.float32), 1.0, positive=True
    )
    default_seconds, model = time_call(
        lambda: sd.learn_filters(
            [ecg], 8, 128, alpha=1.0, positive=True, random_state=0, n_threads=1, **PEER_OBJECTIVE_OPTIONS
        )
    )
    relative_excess = compute_total_objective([ecg], model, 1.0, positive=True) / target_objective - 1
    yield (
        "Learning 8 filters of 128 on an ECG, to the objective of alphacsc's 5 steps",
        *format_durations(seconds, peer_seconds, "alphacsc"),
        f"a default run takes {format_duration(default_seconds)}, and ends {relative_excess:+.1%} from it",
    )


@register_benchmark("long_signals")
def benchmark_long_signals(data):
    with np.load(data.directory / "signals" / "ecg_208.npz") as file:
        ecg = file["ecg"].astype(np.float32)
    photos = np.hstack(data.load_images("kodak")).mean(axis=2, dtype=np.float32)
    for label, tile, repeats, shape in (
        ("An hour at 44.1 kHz, 16 filters of 64", np.diff(ecg), (1470,), (64,)),
        ("24 megapixels, 32 filters of 8×8", photos, (12, 1), (8, 8)),
    ):
        model = sd.learn_filters([tile], 16 * len(shape), shape, random_state=0)
        signal = np.tile(tile, repeats)
        tenth_size_seconds, _ = time_call(functools.partial(model.encode, signal[: len(signal) // 10]))
        seconds, _ = time_call(functools.partial(model.encode, signal))
        tracemalloc.start()  # Tracing slows allocation, so this run is not timed.
        result = model.encode(signal)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        code_bytes = result.codes.data.nbytes + result.codes.indices.nbytes
        quality_report = (
            f"{format_duration(tenth_size_seconds)} for a tenth; gap {result.gap:.0e}; "
            f"{(peak_bytes - code_bytes) / 1e6:.0f} MB beyond the "
            f"input and {code_bytes / 1e6:.0f} MB of codes"
        )
        yield f"{label}, two threads", format_duration(seconds), "", "", quality_report


def make_waveforms(ndim):
    """Return three unit-norm waveforms with `ndim` axes. One of them has a non-zero mean."""
    if ndim == 1:
        times, window = np.arange(32), np.hanning(32)
        bump = np.exp(-0.5 * ((times - 16) / 2) ** 2)
        waveforms = [window * np.sin(0.6 * times), bump, window * np.sign(np.sin(1.4 * times))]
    else:
        y, x = np.mgrid[-3:4, -3:4]
        window = np.exp(-(x**2 + y**2) / 8)
        waveforms = [window * np.sin(1.5 * x), window**3, window * np.cos(2 * y + x)]
    return np.array([waveform / np.linalg.norm(waveform) for waveform in waveforms])


def make_recording(
    rng,
    ndim,
    *,
    n_channels=1,
    noise_std=0.03,
    event_rate=0.12,
    offset=0.0,
    drift=0.0,
    outlier_kind="burst",
    outlier_fraction=0.0,
    outlier_scale=30.0,
    missing_fraction=0.0,
):
    """Return `(signal, observed, true_filters)`, with channels first.

    `event_rate` is the number of events per waveform and filter size. Events have norms from 1 to 2. The
    outliers, of `outlier_scale` times that norm, affect `outlier_fraction` of the filter-sized blocks.
    """
    waveforms, shape = make_waveforms(ndim), (20_000,) if ndim == 1 else (192, 192)
    patterns = rng.standard_normal((3, n_channels))
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True)
    events = (rng.random((3, *shape)) < event_rate / waveforms[0].size) * rng.uniform(1, 2, (3, *shape))
    sources = [scipy.signal.convolve(*pair, "same") for pair in zip(events, waveforms, strict=True)]
    signal = rng.normal(np.tensordot(patterns.T, sources, 1), noise_std)
    signal += offset * np.linspace(1, 2, n_channels).reshape(-1, *[1] * ndim)
    signal += drift * np.sin(np.linspace(0, 3 * np.pi, shape[-1]))
    for _ in range(round(outlier_fraction * signal[0].size / waveforms[0].size)):
        block_shape = (1,) * ndim if outlier_kind == "spike" else waveforms.shape[1:]
        origin = rng.integers(np.subtract(shape, block_shape))
        block = signal[:, *map(slice, origin, origin + block_shape, strict=True)]
        outlier = np.ones(block.shape) if outlier_kind == "step" else rng.standard_normal(block.shape)
        block += 1.5 * outlier_scale * outlier / np.linalg.norm(outlier)
    observed = rng.random(signal.shape) >= missing_fraction
    true_filters = list(map(np.multiply.outer, patterns, waveforms, strict=True))
    return np.where(observed, signal, np.nan).astype(np.float32), observed, true_filters


def measure_waveform_recovery(ndim, seed, **settings):
    """Return the minimum over the true filters of the maximum correlation with a learned filter."""
    signal, observed, true_filters = make_recording(np.random.default_rng(seed), ndim, **settings)
    shape = (len(signal), 40) if ndim == 1 else (len(signal), 9, 9)
    masks = None if observed.all() else [observed]
    model = sd.learn_filters([signal], 3, shape, observed=masks, random_state=seed, n_threads=1)
    return min(
        max(
            abs(scipy.signal.correlate(learned, true_filter)[len(signal) - 1]).max()
            for learned in model.filters
        )
        for true_filter in true_filters
    )


ROBUSTNESS_SWEEPS = [
    ("offset", [0, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 100, 10_000], {}),
    ("drift", [0.01, 0.03, 0.1, 0.3, 1, 10], {}),
    ("noise_std", [0, 0.01, 0.05, 0.1, 0.15, 0.2], {}),
    ("event_rate", [0.005, 0.02, 0.06, 0.25], {}),
    ("n_channels", [2, 4, 8, 16, 30, 64], {"noise_std": 0.1}),
    ("outlier_fraction", [0.002, 0.01, 0.02, 0.05, 0.1], {}),
    *(
        ("outlier_scale", [1, 2, 3, 5, 10, 200, 1e20], {"outlier_kind": kind, "outlier_fraction": 0.05})
        for kind in ("burst", "spike", "step")
    ),
    (
        "outlier_scale",
        [3, 10, 200],
        {"outlier_fraction": 0.05, "n_channels": 16, "noise_std": 0.1, "offset": 1},
    ),
    ("missing_fraction", [0.01, 0.1, 0.3, 0.5], {"offset": 1}),
]
"""Each entry is an argument of `make_recording`, its values, and the arguments that are fixed."""


@register_benchmark("filter_robustness")
def benchmark_filter_robustness(data, seeds=(400, 401, 402)):
    for ndim in (1, 2):
        for name, sweep_values, settings in ROBUSTNESS_SWEEPS:
            correlations = np.array(
                [
                    [measure_waveform_recovery(ndim, seed, **settings, **{name: value}) for seed in seeds]
                    for value in sweep_values
                ]
            )
            medians = zip(sweep_values, np.median(correlations, axis=1), strict=True)
            yield (
                ", ".join(
                    [
                        f"Filters in {ndim}-D over {name}",
                        *(f"{key} {value}" for key, value in settings.items()),
                    ]
                ),
                f"worst correlation {correlations.min():.2f}",
                "",
                "",
                "medians " + ", ".join(f"{value:g}: {median:.2f}" for value, median in medians),
            )
