"""The preprocessing of raw signals, and its inverse."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import (
    as_contiguous,
    compute_safe_reciprocal,
    is_wide_integer,
    subtract_before_rounding,
    view_as_real,
)
from .._rows import compute_row_norms
from ..projections import Projection


class PreprocessedSignals(NamedTuple):
    """Preprocessed signals, with the means and norms that were removed."""

    signals: np.ndarray
    mean: np.ndarray | None  # (n_signals, channels)
    norm: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The steps that are applied to signals before coding, in order. The default is the identity.

    Parameters
    ----------
    patch_size : int or tuple of int, optional
        The size of the patches extracted from files. An int is the side of a square in an image. A tuple has
        a length for each axis: ``(64,)`` for a signal, ``(6, 6, 6)`` for a volume. A square is always
        stored as an int; `patch_shape` is always a tuple.
    channels : int, default 1
        The number of values per sample or pixel. They vary fastest within a row.
    center : bool, default False
        Subtract each signal's mean, channel by channel.
    projection : Projection, optional
        Map the centered signals to fewer dimensions.
    normalize : bool, default False
        Scale each signal to unit norm.

    Examples
    --------
    >>> import sparsedict as sd
    >>> steps = sd.Preprocessing(center=True, normalize=True)
    >>> signals, mean, norm = steps.apply([[1.0, 1.0, 3.0, 3.0]])
    >>> signals
    array([[-0.5, -0.5,  0.5,  0.5]])
    >>> steps.restore(signals, mean, norm)
    array([[1., 1., 3., 3.]])
    """

    patch_size: int | tuple[int, ...] | None = None
    channels: int = 1
    center: bool = False
    projection: Projection | None = None
    normalize: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", _checks.check_int(self.channels, "channels"))
        if self.patch_size is None:
            return
        axis_lengths = (
            np.ravel(self.patch_size).tolist() if np.ndim(self.patch_size) else [self.patch_size] * 2
        )
        patch_shape = tuple(_checks.check_int(length, "patch_size") for length in axis_lengths)
        if not patch_shape:
            raise ValueError("patch_size must have a length for at least one axis")
        is_square = len(patch_shape) == 2 and patch_shape[0] == patch_shape[1]
        object.__setattr__(self, "patch_size", patch_shape[0] if is_square else patch_shape)

    @property
    def patch_shape(self) -> tuple[int, ...] | None:
        """A patch's length on each axis, without its channels."""
        return (self.patch_size, self.patch_size) if isinstance(self.patch_size, int) else self.patch_size

    def apply(
        self, X: ArrayLike, n_threads: int = 1, observed: np.ndarray | None = None
    ) -> PreprocessedSignals:
        """Preprocess the rows of X.

        Parameters
        ----------
        X : array of shape (n_signals, n_features)
            Raw signals, real or complex.
        n_threads : int, default 1
            The number of threads that compute the projection and the norms.
        observed : array of bool, optional
            False where a value is missing. Means and norms are computed from the observed values, and
            missing values, which may be NaN, become zero.

        Returns
        -------
        signals : ndarray
            The preprocessed signals.
        mean : ndarray of shape (n_signals, channels), or None
        norm : ndarray of shape (n_signals,), or None
        """
        signals = _checks.check_matrix(X, "X", allow_complex=True)
        if not (self.center and is_wide_integer(signals.dtype)):
            signals = as_contiguous(signals, _checks.get_working_dtype(signals.dtype))
        if signals.shape[1] % self.channels:
            raise ValueError(f"X has {signals.shape[1]} features, not a multiple of {self.channels} channels")
        if observed is not None:
            observed = _checks.check_mask(observed, "observed", signals.shape)
            signals = np.where(observed, signals, 0)
        mean = norm = None
        if self.center:
            signals, mean = self._subtract_means(signals, observed)
        if self.projection:
            signals = self.projection.apply(signals, n_threads=n_threads)
        if self.normalize:
            norm = compute_row_norms(view_as_real(signals), n_threads).astype(signals.real.dtype)
            signals = signals * compute_safe_reciprocal(norm)[:, None]
        return PreprocessedSignals(signals, mean, norm)

    def restore(self, rows: np.ndarray, mean: np.ndarray | None, norm: np.ndarray | None) -> np.ndarray:
        """Multiply `rows` by `norm` and add `mean`, in place.

        Parameters
        ----------
        rows : ndarray of shape (n_signals, n_features)
            Reconstructions with all features, even if `projection` is set.
        mean, norm : ndarray or None
            The means and norms that `apply` returned.

        Returns
        -------
        ndarray
            `rows`, in the signals' original units.
        """
        if norm is not None:
            rows *= norm[:, None]
        if mean is not None:
            rows += self._broadcast_channels(mean, rows)
        return rows

    def _subtract_means(
        self, signals: np.ndarray, observed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        channel_shape = (len(signals), signals.shape[1] // self.channels, self.channels)
        # Subtract `first_sample` before computing the mean, so that a constant patch becomes exactly zero.
        if observed is None:
            first_sample = signals[:, : self.channels]
            signals = subtract_before_rounding(signals, self._broadcast_channels(first_sample, signals))
            shifted_means = np.einsum("ipc->ic", signals.reshape(channel_shape))
            shifted_means *= 1 / channel_shape[1]
            signals -= self._broadcast_channels(shifted_means, signals)
        else:
            observed_by_channel = observed.reshape(channel_shape)
            first_sample = np.take_along_axis(
                signals.reshape(channel_shape), observed_by_channel.argmax(axis=1)[:, None], axis=1
            )[:, 0]
            signals = (
                subtract_before_rounding(signals, self._broadcast_channels(first_sample, signals)) * observed
            )
            shifted_means = np.einsum("ipc->ic", signals.reshape(channel_shape))
            shifted_means /= np.maximum(observed_by_channel.sum(axis=1), 1)
            signals -= self._broadcast_channels(shifted_means, signals) * observed
        return signals, first_sample + shifted_means

    def _broadcast_channels(self, channel_values: np.ndarray, signals: np.ndarray) -> np.ndarray:
        return (
            channel_values
            if self.channels == 1
            else np.tile(channel_values, signals.shape[1] // self.channels)
        )
