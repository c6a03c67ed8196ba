"""The entry points of the convolutional lasso, with input validation and low-frequency subtraction."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..exceptions import ConvergenceWarning
from ._layout import ConvolutionLayout
from ._low_frequencies import split_frequencies
from ._solver import ConvolutionalProblem, ConvolutionalSolver
from .encoding import ConvolutionalEncoding, convert_activations_to_csr
from .validation import CheckedSignal, check_filters, check_signal

DEFAULT_TOL = 1e-3


def conv_lasso(
    signal: ArrayLike,
    filters: ArrayLike,
    alpha: float,
    *,
    boundary: str = "valid",
    positive: bool = False,
    observed: ArrayLike | None = None,
    tol: float | None = None,
    n_threads: int | None = None,
) -> ConvolutionalEncoding:
    """Minimize ``½‖signal − Σₖ filterₖ ∗ codeₖ‖² + alpha·Σₖ‖codeₖ‖₁``.

    This is the lasso whose atoms are the filters at every position. Time and memory are linear in the size
    of `signal`, which may be a memory map.

    Parameters
    ----------
    signal : array
        An array with up to three convolution axes, and any number of channel axes.
    filters : array of shape (n_filters, *shape), or Filters
        `shape` has as many axes as `signal`. An axis along which the filters are as long as `signal` has one
        position, and is a channel axis. Filters need not have unit norm. The limits are 16,384 filters and
        1,048,576 values per filter. `signal` is coded without preprocessing, whereas `Filters.encode` first
        subtracts the low frequencies that were excluded from learning.
    alpha : float
        The weight of the l1 penalty. It must be positive.
    boundary : {"valid", "wrap"}
        With "valid", every atom lies entirely inside `signal`. With "wrap", `signal` is periodic.
    positive : bool
        Whether to constrain the codes to be non-negative.
    observed : boolean array, optional
        False at the missing samples of `signal`, which may have any value, including NaN. They are excluded
        from the objective, `gap` and `residual_norm`, and `reconstruct()` estimates them. The shape is that
        of `signal`; a mask for all channels may omit the channel axes, or have length 1 along them.
    tol : float, optional
        The target relative duality gap. The default is 1e-3.
    n_threads : int, optional
        The number of threads, which does not affect the result. The default is all available cores.

    Returns
    -------
    ConvolutionalEncoding
        The result, with `codes`, `gap`, `converged` and `reconstruct()`.

    Warns
    -----
    ConvergenceWarning
        If the gap remains above `tol`.

    References
    ----------
    B. Wohlberg, "Efficient Algorithms for Convolutional Sparse Representations", IEEE Transactions on Image
    Processing 25(1), 2016.

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> pulse = np.array([1.0, 2.0, -2.0]) / 3
    >>> signal = np.zeros(100)
    >>> signal[40:43] = 5 * pulse
    >>> result = sd.conv_lasso(signal, [pulse], alpha=0.5)
    >>> result.codes.indices, result.codes.data.round(2), result.converged
    (array([40], dtype=int32), array([4.5]), True)
    >>> signal[41] = np.nan
    >>> result = sd.conv_lasso(signal, [pulse], alpha=1e-3, observed=~np.isnan(signal))
    >>> result.reconstruct()[40:43].round(1)
    array([ 1.7,  3.3, -3.3])
    """
    filters = check_filters(filters)
    encoding = solve_conv_lasso(
        check_signal(signal, filters.shape[1:], observed),
        filters,
        alpha=alpha,
        boundary=boundary,
        positive=positive,
        tol=tol,
        n_threads=n_threads,
    )
    warn_if_unconverged(encoding)
    return encoding


def solve_conv_lasso(
    signal: CheckedSignal,
    filters: np.ndarray,
    *,
    alpha: float,
    positive: bool,
    n_threads: int | None,
    boundary: str = "valid",
    tol: float | None = None,
    knot_spacing: tuple[int, ...] | None = None,
) -> ConvolutionalEncoding:
    """Validate the options and solve the problem of `conv_lasso`, without emitting ConvergenceWarning.

    `filters` is a result of `check_filters`. With `knot_spacing`, the low frequencies of `signal` are
    subtracted before coding, and stored in the result.
    """
    layout = ConvolutionLayout.from_shapes(signal.values.shape, filters.shape, boundary)
    alpha = _checks.check_nonnegative_float(alpha, "alpha", positive=True)
    positive, n_threads = _checks.check_bool(positive, "positive"), _checks.check_n_threads(n_threads)
    tol = DEFAULT_TOL if tol is None else _checks.check_nonnegative_float(tol, "tol", positive=True)
    # float32 filters do not lower the precision of a float64 or integer signal.
    dtype = _checks.get_working_dtype(signal.values.dtype, filters.dtype)
    knots = None
    if knot_spacing:
        knots, detail = split_frequencies(
            signal.values, signal.observed_mask, knot_spacing, layout.filter_shape, dtype
        )
        signal = check_signal(
            detail, layout.filter_shape, signal.observed_mask, "signal minus its low frequencies"
        )
    problem = ConvolutionalProblem(
        layout,
        layout.to_canonical_signal(signal.values),
        None if signal.observed_mask is None else layout.to_canonical_signal(signal.observed_mask),
        layout.to_canonical_filters(filters),
        alpha,
        positive,
        signal.peak,
        dtype,
    )
    solver = ConvolutionalSolver(problem, n_threads)
    gap, residual_norm = solver.solve_problem(tol)
    codes = convert_activations_to_csr(solver.tiling.activations, layout, dtype)
    return ConvolutionalEncoding(
        codes,
        gap,
        gap <= tol,
        residual_norm,
        alpha,
        filters,
        layout.signal_shape,
        boundary,
        knots,
        knot_spacing,
    )


def warn_if_unconverged(encoding: ConvolutionalEncoding) -> None:
    """Emit a ConvergenceWarning, attributed to the public function's caller, unless `encoding` converged."""
    if not encoding.converged:
        message = (
            f"the duality gap of {encoding.gap:.2g} exceeds tol, so the codes have converged=False; "
            "specify a larger tol or alpha"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
