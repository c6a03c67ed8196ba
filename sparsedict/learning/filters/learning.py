"""`learn_filters`: its validation, its initialization and its result."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from ... import _checks
from ...convolutional.validation import check_filter_limits
from ...models.filters import Filters, estimate_value_range
from ..history import HISTORY_KEYS, make_history
from ..limits import check_step_count
from ..seeds import RandomStream, draw_seed, make_reseeding_rng, make_rng
from ._baseline import get_finest_knot_spacing
from ._crops import CropSampler, RawCrop
from ._learner import FilterLearner
from ._noise import estimate_alpha
from ._scheduler import DEFAULT_TOL, StageScheduler
from ._training_crops import CropPreprocessor
from .progress import FilterProgress, FilterRunState

DEFAULT_MAX_STEPS = 500
_INITIAL_SAMPLE_COUNT = 1 << 17
"""The initial size of the training sample, per channel."""
_MAX_SAMPLE_COUNT = 1 << 21
"""The maximum size of the training sample, per channel, which bounds the memory use."""
_BYTES_PER_FILTER_VALUE = 400
"""The partial sums and the conjugate gradient vectors amount to about 50 float64 copies of the filters."""


def learn_filters(
    signals: Sequence[Any],
    n_filters: int,
    shape: int | Sequence[int],
    *,
    alpha: float | None = None,
    positive: bool = False,
    highpass: bool | None = None,
    robust: bool = True,
    observed: Sequence[Any] | None = None,
    max_steps: int | None = None,
    tol: float = DEFAULT_TOL,
    random_state: _checks.RandomState = None,
    n_threads: int | None = None,
    callback: Callable[[FilterProgress], object] | None = None,
    resume: FilterProgress | None = None,
) -> Filters:
    """Learn unit-norm filters that minimize the objective of `conv_lasso` over `signals`.

    The initial filters are the medoids of a sample of windows, which represent the most frequent waveforms.
    Learning starts on a random sample of crops from all signals. The sample is quadrupled whenever the
    objective of its held-out windows converges, until growth no longer improves that objective or the sample
    has about two million samples per channel. The last steps also train on the held-out windows.

    Parameters
    ----------
    signals : sequence of arrays
        The training signals, which may differ in size. They may be memory maps, or be loaded when the
        sequence is indexed. Integer and float64 signals are processed in float64.
    n_filters : int
        The number of filters, at most 16,384.
    shape : tuple of int
        The shape of a filter, with as many axes as a signal and at most 1,048,576 values. Along a channel
        axis it equals the length of the signals.
    alpha : float, optional
        The weight of the l1 penalty, which is stored in the result. The default is estimated from the scale
        and noise level of `signals`.
    positive : bool
        Whether to constrain the codes to be non-negative.
    highpass : bool, optional
        Whether to subtract the low frequencies before learning. The result's `encode` then subtracts them
        too, and reconstruction adds them back. By default the cutoff is selected from `signals`, so that no
        offset or drift affects the filters. True selects the highest cutoff; False subtracts nothing.
    robust : bool
        Whether to downweight windows whose norm is far above the typical norm, such as artifacts, and to
        denoise multichannel filters by shrinking their singular values. With False, every window has the
        same weight in the objective, and the filters are not denoised.
    observed : sequence of arrays, optional
        For each signal, a boolean array that is False at missing samples, as in `conv_lasso`, or None if the
        signal is complete. Missing samples may have any value, including NaN.
    max_steps : int, optional
        The maximum number of steps: 500 by default, and at most 1,000,000.
    tol : float
        Stop when the objective of the held-out windows has ceased to decrease by more than this fraction.
        With 0, all `max_steps` steps are run.
    random_state : int or Generator, optional
        The seed. The same seed yields the same filters for any `n_threads`.
    n_threads : int, optional
        The number of threads. The default is all available cores.
    callback : callable, optional
        Called with a `FilterProgress` after each step. Returning True stops learning.
    resume : FilterProgress, optional
        A state that `callback` received. With the same signals and arguments, the result is identical to
        that of the uninterrupted run. The state's seed replaces `random_state`.

    Returns
    -------
    Filters
        The model, with `filters` of shape (n_filters, *shape), `alpha` and `history`.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> rng = np.random.default_rng(0)
    >>> waveform = np.hanning(16) * np.sin(np.arange(16))
    >>> signal = np.convolve(rng.random(5000) < 0.01, waveform)
    >>> model = sd.learn_filters([signal], 1, (16,), random_state=0)
    >>> correlation = np.correlate(model.filters[0], waveform, "full") / np.linalg.norm(waveform)
    >>> bool(abs(correlation).max() > 0.99)
    True
    """
    n_filters, shape = _checks.check_int(n_filters, "n_filters"), _check_shape(shape)
    check_filter_limits(n_filters, shape)
    alpha = None if alpha is None else _checks.check_nonnegative_float(alpha, "alpha", positive=True)
    positive, tol = _checks.check_bool(positive, "positive"), _checks.check_nonnegative_float(tol, "tol")
    highpass = None if highpass is None else _checks.check_bool(highpass, "highpass")
    max_steps = DEFAULT_MAX_STEPS if max_steps is None else check_step_count(max_steps)
    robust, n_threads = _checks.check_bool(robust, "robust"), _checks.check_n_threads(n_threads)
    _checks.check_callback(callback)
    if not isinstance(resume, FilterProgress | None):
        raise TypeError(f"resume must be a FilterProgress, not {type(resume).__name__}")
    _check_sequence(signals, "signals", shape)
    if observed is not None:
        _check_sequence(observed, "observed", shape)
        if len(observed) != len(signals):
            raise ValueError(
                f"observed must have one mask per signal ({len(signals)}), but has {len(observed)}"
            )
    _checks.check_available_memory(
        _BYTES_PER_FILTER_VALUE * n_filters * math.prod(shape),
        f"learning {n_filters} filters of shape {shape}",
    )

    seed = resume.run_state.seed if resume else draw_seed(random_state)
    sampler = CropSampler(signals, observed, n_filters, shape, make_rng(seed, RandomStream.SHUFFLE))
    layout = sampler.layout
    if not (raw_crops := sampler.read_crops(_INITIAL_SAMPLE_COUNT)):
        raise ValueError(
            f"signals must contain a non-constant crop of shape {layout.signal_shape}, but has none"
        )
    supports_highpass = any(get_finest_knot_spacing(layout))
    if highpass and not supports_highpass:
        raise ValueError(f"highpass=True requires a convolution axis with several taps, but shape={shape}")
    fingerprint = _compute_fingerprint(
        raw_crops, [len(signals), n_filters, shape, alpha, positive, highpass, robust]
    )
    if resume and resume.run_state.fingerprint != fingerprint:
        raise ValueError(
            "resume is the state of a run with other signals, observed, n_filters, shape, alpha, positive, "
            "highpass or robust; specify the arguments of that run"
        )
    preprocessor = CropPreprocessor(sampler, raw_crops, highpass, robust)
    signal_scale, noise_std = preprocessor.scale, preprocessor.noise_std
    learner = FilterLearner(
        layout,
        preprocessor.initial_crops,
        noise_std=noise_std,
        positive=positive,
        robust=robust,
        fit_intercept=supports_highpass and highpass is not False,
        dtype=sampler.dtype,
        n_threads=n_threads,
    )
    alpha = (
        alpha
        or estimate_alpha(
            [crop.target for crop in learner.crops],
            [crop.sample_weights for crop in learner.crops],
            layout.filter_span,
            noise_std,
        )
        * signal_scale
    )
    learner.alpha = alpha / signal_scale
    scheduler = StageScheduler(learner, sampler, preprocessor, seed, _MAX_SAMPLE_COUNT, max_steps, tol)
    history_records: list[Any] = []
    sample_sizes: list[float] = []
    if resume:
        history_records += zip(*(resume.history[key] for key in HISTORY_KEYS), strict=True)
        sample_sizes += resume.history["n_signals"].tolist()
        scheduler.restore_state(resume.run_state)
    else:
        learner.initialize_filters(make_reseeding_rng(seed, 0))
    value_range = estimate_value_range([crop.observed_values for crop in raw_crops])
    channel_axis = max(layout.channel_axes, default=None) if layout.convolution_axes else None

    def build_model() -> Filters:
        filters = layout.from_canonical_filters(learner.compute_model_filters())
        return Filters(
            filters.astype(sampler.dtype, order="C"),
            alpha=alpha,
            positive=positive,
            knot_spacing=preprocessor.knot_spacing,
            channel_axis=channel_axis,
            spread=value_range,
            history=make_history(history_records) | {"n_signals": np.array(sample_sizes, np.float64)},
        )

    for objective, n_reseeded in scheduler.run_steps(len(history_records) + 1):
        n_samples = learner.n_samples
        history_records.append(
            (objective * signal_scale * signal_scale / n_samples, learner.n_nonzero / n_samples, n_reseeded)
        )
        sample_sizes.append(n_samples)
        if callback:
            run_state = FilterRunState(seed, fingerprint, learner.get_iterate(), scheduler.schedule)
            if _checks.is_stop_request(callback(FilterProgress(build_model(), run_state))):
                break
    if not learner.n_nonzero:
        raise ValueError(f"every code is empty at alpha={alpha:.3g}, so nothing was learned; decrease alpha")
    return build_model()


def _compute_fingerprint(crops: Sequence[RawCrop], arguments: Sequence[object]) -> str:
    """Return a hash of `arguments` and of the observed samples of `crops`."""
    hasher = xxhash.xxh3_128(repr(arguments).encode())
    for crop in crops:
        hasher.update(crop.observed_values.tobytes())
    return hasher.hexdigest()


def _check_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = [shape] if isinstance(shape, numbers.Number) else shape
    if np.ndim(lengths) != 1 or not len(lengths):  # type: ignore[arg-type]
        raise TypeError(f"shape must be a tuple of lengths, not {shape!r}")
    return tuple(_checks.check_int(length, "shape") for length in lengths)  # type: ignore[union-attr]


def _check_sequence(arrays: Any, name: str, filter_shape: tuple[int, ...]) -> None:
    if isinstance(arrays, str | bytes) or not (hasattr(arrays, "__len__") and hasattr(arrays, "__getitem__")):
        raise TypeError(f"{name} must be a sequence of arrays, not {type(arrays).__name__}")
    if isinstance(arrays, np.ndarray) and arrays.ndim <= len(filter_shape):
        raise ValueError(
            f"{name} must be a sequence with one array per signal, but is an array of shape {arrays.shape}; "
            f"for a single signal, pass [{'signal' if name == 'signals' else 'mask'}]"
        )
