"""The convolutional model: filters, and the coding settings with which they were learned."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..coding.options import get_specified_options
from ..convolutional._low_frequencies import subtract_integer_offset
from ..convolutional.encoding import ConvolutionalEncoding
from ..convolutional.lasso import solve_conv_lasso, warn_if_unconverged
from ..convolutional.validation import CheckedSignal, check_filters, check_signal
from .preprocessing import Preprocessing
from .protocol import ModelKind

FILTER_OPTIONS = ("alpha", "positive", "tol")
"""The coding options that filters share with dictionaries."""
_MAX_CONTRAST_RATIO = 10
"""The ratio between value range and `spread` up to which `alpha` is used unscaled.

A ratio in this range is attributed to the signal's content, not to its units.
"""
_MIN_UNIT_RATIO = 50
"""The ratio between value range and `spread` from which `alpha` is multiplied by the full ratio.

Such a ratio indicates different units. For example, the ratio of uint16 to uint8 is 257.
"""
_RANGE_SAMPLE_SIZE = 1 << 15
_RANGE_QUANTILES = (0.001, 0.999)
"""The quantiles that delimit the value range, so that isolated outliers do not affect it."""


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Filters:
    """Convolutional filters and their default coding settings. Each parameter is also an attribute.

    Parameters
    ----------
    filters : array of shape (n_filters, *shape)
        Stored as float32 if the dtype is float32 or float16, and otherwise as float64. The limits are 16,384
        filters and 1,048,576 values per filter.
    alpha : float, optional
        The default weight of the l1 penalty in `encode`.
    positive : bool
        Whether `encode` constrains the codes to be non-negative by default.
    knot_spacing : sequence of int, optional
        If specified, `encode` subtracts the low frequencies, as a cubic B-spline whose knots are this many
        samples apart. It has one entry per filter axis, which is 0 for a channel axis. The spline is a
        least-squares fit if every spacing exceeds the filter length, and otherwise a weighted moving average.
    channel_axis : int, None or "auto"
        The channel axis of a filter, for plots and files. "auto" selects the last axis if a filter has 3 or
        4 axes and the last has at most 4 entries.
    spread : float, optional
        The value range of the signals for which `alpha` is intended. If a signal's range is more than 50
        times larger or smaller, as between 8-bit and 16-bit images, `encode` rescales `alpha` by that ratio.
        Up to a ratio of 10, `alpha` is unchanged, and in between it is interpolated continuously.
    history : dict of str to ndarray, optional
        One entry per learning step for "objective" and "n_nonzero", both per sample, "n_reseeded", and
        "n_signals", the number of samples per channel that the step coded.

    Examples
    --------
    >>> import sparsedict as sd
    >>> model = sd.Filters([[0.6, 0.8]], alpha=1.0)
    >>> model
    Filters(1 of shape (2,), float64)
    >>> model.decode(model.encode([0, 0, 3.0, 4.0, 0])).round(2)
    array([0. , 0. , 2.4, 3.2, 0. ])
    """

    kind: ClassVar[ModelKind] = "filters"
    intercept: ClassVar[None] = None

    filters: np.ndarray
    alpha: float | None
    positive: bool
    knot_spacing: tuple[int, ...] | None
    channel_axis: int | None
    spread: float | None
    history: dict[str, np.ndarray]

    def __init__(
        self,
        filters: ArrayLike,
        *,
        alpha: float | None = None,
        positive: bool = False,
        knot_spacing: Sequence[int] | None = None,
        channel_axis: int | str | None = "auto",
        spread: float | None = None,
        history: dict[str, np.ndarray] | None = None,
    ) -> None:
        filters = check_filters(filters)
        vars(self).update(
            filters=filters,
            alpha=None if alpha is None else _checks.check_nonnegative_float(alpha, "alpha", positive=True),
            positive=_checks.check_bool(positive, "positive"),
            knot_spacing=None
            if knot_spacing is None
            else _check_knot_spacing(knot_spacing, filters.ndim - 1),
            channel_axis=_checks.check_channel_axis(channel_axis, filters.shape[1:]),
            spread=None if spread is None else _checks.check_nonnegative_float(spread, "spread"),
            history=history or {},
        )

    @property
    def n_filters(self) -> int:
        """The number of filters."""
        return len(self.filters)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one filter."""
        return self.filters.shape[1:]

    @property
    def n_atoms(self) -> int:
        """The number of filters, under the name that all models share."""
        return self.n_filters

    @property
    def level_models(self) -> tuple[Self]:
        """The model itself, as its only level."""
        return (self,)

    @property
    def pixel_atoms(self) -> np.ndarray:
        """The filters as rows, flattened in the channels-last order of patches."""
        return self.channels_last.filters.reshape(self.n_filters, -1)

    @property
    def preprocessing(self) -> Preprocessing:
        """The patch shape and channel count that correspond to one filter."""
        *patch_shape, n_channels = self.channels_last.shape
        return Preprocessing(tuple(patch_shape), n_channels)

    @functools.cached_property
    def channels_last(self) -> Filters:
        """The equivalent model for signals with a trailing channel axis, which may have length 1."""
        filters, knot_spacing, axis = self.filters, self.knot_spacing, self.channel_axis
        if knot_spacing:
            knot_spacing = (*(step for index, step in enumerate(knot_spacing) if index != axis), 0)
        filters = filters[..., None] if axis is None else np.moveaxis(filters, axis + 1, -1)
        return dataclasses.replace(self, filters=filters, knot_spacing=knot_spacing, channel_axis=-1)

    def describe_atoms(self) -> str:
        """Return the shape and dtype of the filters, and their default alpha, as text."""
        description = f"{self.n_filters} filters of shape {self.shape}, {self.filters.dtype}"
        return f"{description}, for alpha {self.alpha:.4g}" if self.alpha else description

    def resolve_options(
        self, options: Mapping[str, Any], default_alpha: float | None = None
    ) -> dict[str, Any]:
        """Return the specified coding options. Raise ValueError for any that filters do not support.

        No alpha is added, because `encode` derives it from each signal. `default_alpha` is for dictionaries.
        """
        specified_options = get_specified_options(options)
        if unsupported_names := [name for name in specified_options if name not in FILTER_OPTIONS]:
            raise ValueError(
                f"{' and '.join(unsupported_names)} cannot be combined with filters, which support only "
                f"{', '.join(FILTER_OPTIONS)}"
            )
        return specified_options

    def encode(
        self,
        signal: ArrayLike,
        n_threads: int | None = None,
        *,
        alpha: float | None = None,
        boundary: str = "valid",
        positive: bool | None = None,
        observed: ArrayLike | None = None,
        tol: float | None = None,
    ) -> ConvolutionalEncoding:
        """Encode `signal` with the model's settings, after subtracting any low frequencies.

        Parameters
        ----------
        signal : array
            An array with as many axes as a filter. Integer and float64 signals are processed in float64,
            even with float32 filters.
        n_threads : int, optional
            The number of threads. The default is all available cores.
        alpha, boundary, positive, observed, tol : optional
            See `conv_lasso`. `alpha` and `positive` default to the model's attributes. The low frequencies
            are fitted to the observed samples, and are interpolated across missing regions.

        Returns
        -------
        ConvolutionalEncoding
            The codes and any low frequencies, which `reconstruct` adds back.

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> model = sd.Filters([[1.0, -1.0]], alpha=0.1, knot_spacing=[4])
        >>> result = model.encode(np.full(6, 100.0))
        >>> result.codes.nnz, result.reconstruct().round(6)
        (0, array([100., 100., 100., 100., 100., 100.]))
        """
        encoding = self.encode_without_warning(
            signal, n_threads, alpha=alpha, boundary=boundary, positive=positive, observed=observed, tol=tol
        )
        warn_if_unconverged(encoding)
        return encoding

    def encode_without_warning(
        self, signal: ArrayLike, n_threads: int | None = None, /, **options: Any
    ) -> ConvolutionalEncoding:
        """Run `encode` without a convergence warning, for callers that encode many signals and warn once."""
        checked_signal = check_signal(signal, self.shape, options.pop("observed", None))
        if options.get("alpha") is None:
            options["alpha"] = self._compute_default_alpha(checked_signal)
        if options.get("positive") is None:
            options["positive"] = self.positive
        return solve_conv_lasso(
            checked_signal, self.filters, n_threads=n_threads, knot_spacing=self.knot_spacing, **options
        )

    def _compute_default_alpha(self, signal: CheckedSignal) -> float:
        """Return `alpha` times a continuous, monotonic function of the range of `signal` over `spread`."""
        if self.alpha is None:
            raise ValueError("these filters have no default alpha; specify --alpha (alpha=)")
        samples = signal.values if signal.observed_mask is None else signal.values[signal.observed_mask]
        if not (
            self.spread and samples.size and (range_ratio := estimate_value_range([samples]) / self.spread)
        ):
            return self.alpha
        exponent = np.interp(
            abs(math.log(range_ratio)), np.log([_MAX_CONTRAST_RATIO, _MIN_UNIT_RATIO]), (0, 1)
        )
        return self.alpha * range_ratio ** float(exponent)

    def decode(self, encoding: ConvolutionalEncoding) -> np.ndarray:
        """Return `encoding.reconstruct()`, after checking that `encoding` refers to these filters.

        Parameters
        ----------
        encoding : ConvolutionalEncoding
            A result of `encode`.

        Returns
        -------
        ndarray
            The reconstruction, with the shape of the signal.

        Examples
        --------
        >>> import sparsedict as sd
        >>> model = sd.Filters([[1.0]], alpha=1.0)
        >>> model.decode(model.encode([3.0, 0.5]))
        array([2., 0.])
        """
        if not np.array_equal(encoding.filters, self.filters):
            raise ValueError(
                f"encoding.filters, of shape {encoding.filters.shape}, differs from the filters of {self!r}; "
                "decode with the model that produced encoding"
            )
        return encoding.reconstruct()

    def __repr__(self) -> str:
        return f"Filters({self.n_filters} of shape {self.shape}, {self.filters.dtype})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.filters, dtype, copy=copy)


def estimate_value_range(signals: Sequence[np.ndarray]) -> float:
    """Return the distance between the `_RANGE_QUANTILES` of a strided sample of `signals`."""
    stride = sum(signal.size for signal in signals) // _RANGE_SAMPLE_SIZE | 1
    sample, _ = subtract_integer_offset(np.concatenate([signal.flat[::stride] for signal in signals]), [0])
    return float(np.ptp(np.quantile(sample.astype(np.float64), _RANGE_QUANTILES)))


def _check_knot_spacing(knot_spacing: Sequence[int], n_axes: int) -> tuple[int, ...]:
    if np.shape(knot_spacing) != (n_axes,):
        raise ValueError(
            f"knot_spacing must have one entry per filter axis ({n_axes}), but is {knot_spacing}"
        )
    knot_intervals = tuple(_checks.check_int(step, "knot_spacing", 0) for step in knot_spacing)
    if not any(knot_intervals):
        raise ValueError(f"knot_spacing must be positive along at least one axis, but is {knot_intervals}")
    return knot_intervals
