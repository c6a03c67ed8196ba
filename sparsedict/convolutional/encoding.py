"""Convolutional codes and their reconstruction."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csr_array

from .. import _checks
from .._parallel import parallel_map
from ._layout import Activations, ConvolutionLayout, get_region
from ._low_frequencies import evaluate_spline
from ._synthesis import TileSynthesizer, get_exclusive_slices, to_segments
from ._tiling import PositionTiling


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ConvolutionalEncoding:
    """The convolutional codes of one signal.

    Attributes
    ----------
    codes : csr_array of shape (n_filters, n_positions)
        Entry (k, t) is the coefficient of filter k with its first element at position t, where t is a
        C-order index into `positions_shape`.
    gap : float
        The relative duality gap over all filters and positions.
    converged : bool
        Whether `gap` is at most the requested `tol`.
    residual_norm : float
        The Euclidean norm of the signal minus `reconstruct()`, over the observed samples.
    alpha : float
        The weight of the l1 penalty.
    filters : ndarray of shape (n_filters, *filter_shape)
        The filters that `codes` refers to.
    shape : tuple of int
        The shape of the signal.
    boundary : {"valid", "wrap"}
        The boundary condition; see `conv_lasso`.
    low_frequencies : ndarray or None
        The coefficients of the cubic B-spline that `Filters.encode` subtracted before coding.
    knot_spacing : tuple of int, or None
        The distance between that spline's knots along each axis, in samples.

    Examples
    --------
    >>> import sparsedict as sd
    >>> result = sd.conv_lasso([0, 0, 3.0, 4.0, 0], [[0.6, 0.8]], alpha=1.0)
    >>> result.codes.toarray().round(2), result.converged
    (array([[0., 0., 4., 0.]]), True)
    """

    codes: csr_array
    gap: float
    converged: bool
    residual_norm: float
    alpha: float
    filters: np.ndarray
    shape: tuple[int, ...]
    boundary: str = "valid"
    low_frequencies: np.ndarray | None = None
    knot_spacing: tuple[int, ...] | None = None

    @property
    def positions_shape(self) -> tuple[int, ...]:
        """The number of positions along each axis of the signal."""
        return self._layout.positions_shape

    @property
    def _layout(self) -> ConvolutionLayout:
        return ConvolutionLayout.from_shapes(self.shape, self.filters.shape, self.boundary)

    def occurrences(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and coefficients of the non-zeros of filter `index`.

        Parameters
        ----------
        index : int
            The index of the filter.

        Returns
        -------
        positions : ndarray of shape (n_occurrences, n_axes)
            The coordinates of the filter's first element.
        weights : ndarray of shape (n_occurrences,)
            The coefficient at each position.

        Examples
        --------
        >>> import numpy as np, sparsedict as sd
        >>> image = np.zeros((6, 8))
        >>> image[1:3, 4:6] = 2.0
        >>> positions, weights = sd.conv_lasso(image, np.ones((1, 2, 2)), alpha=0.4).occurrences(0)
        >>> positions, weights.round(2)
        (array([[1, 4]]), array([1.9]))
        """
        filter_codes = self.codes[[index]]
        return np.column_stack(
            np.unravel_index(filter_codes.indices, self.positions_shape)
        ), filter_codes.data

    def reconstruct(self, n_threads: int | None = None) -> np.ndarray:
        """Return the sum of the filters convolved with their codes, plus the low-frequency spline, if any.

        Parameters
        ----------
        n_threads : int, optional
            The number of threads. The default is all available cores.

        Returns
        -------
        ndarray
            The reconstruction, with the shape of the signal.

        Examples
        --------
        >>> import sparsedict as sd
        >>> sd.conv_lasso([0, 0, 3.0, 4.0, 0], [[0.6, 0.8]], alpha=1.0).reconstruct().round(2)
        array([0. , 0. , 2.4, 3.2, 0. ])
        """
        layout, dtype = self._layout, self.codes.dtype
        if self.low_frequencies is None or self.knot_spacing is None:
            signal = np.zeros(self.shape, dtype)
        else:
            signal = evaluate_spline(self.low_frequencies, self.knot_spacing, self.shape)
        canonical_signal = layout.to_canonical_signal(signal)
        tiling = PositionTiling(layout, convert_csr_to_activations(self.codes, layout))
        synthesizer = TileSynthesizer(layout, layout.max_tile_shape, layout.halo, _checks.FLOAT64)
        segments = to_segments(layout.to_canonical_filters(self.filters), _checks.FLOAT64)

        def reconstruct_tile(tile_index: int) -> None:
            tile = tiling.get_tile(tile_index)
            activations = tiling.gather_activations(tiling.find_neighbors(tile))
            window = synthesizer.synthesize_window(tile, activations, 1.0, segments)
            exclusive_samples = window[get_exclusive_slices(tile, layout)]
            output_region = get_region(canonical_signal, tile.origin, exclusive_samples.shape[1:])
            output_region += exclusive_samples.reshape(output_region.shape)

        parallel_map(reconstruct_tile, range(len(tiling)), _checks.check_n_threads(n_threads))
        return signal

    def __repr__(self) -> str:
        return f"ConvolutionalEncoding({self.codes.nnz} non-zeros for shape {self.shape}, gap {self.gap:.1e})"


def convert_activations_to_csr(
    activation_blocks: Sequence[Activations], layout: ConvolutionLayout, dtype: np.dtype
) -> csr_array:
    """Return the entries of `activation_blocks` as a code matrix of shape (n_filters, n_positions)."""
    codes_shape = (layout.n_filters, math.prod(layout.positions_shape))
    index_dtype = np.int32 if max(codes_shape) < 1 << 31 else np.int64
    matrix_indices = np.hstack(
        [
            np.array(layout.to_matrix_indices(activations.keys), index_dtype)
            for activations in activation_blocks
        ]
    )
    coefficients = np.concatenate(
        [activations.coefficients for activations in activation_blocks], dtype=dtype
    )
    codes = coo_array((coefficients, tuple(matrix_indices)), shape=codes_shape).tocsr()
    codes.eliminate_zeros()
    return codes


def convert_csr_to_activations(codes: csr_array, layout: ConvolutionLayout) -> Activations:
    """Return the non-zeros of the code matrix `codes` as activations."""
    codes, expected_shape = csr_array(codes), (layout.n_filters, math.prod(layout.positions_shape))
    if codes.shape != expected_shape:
        raise ValueError(f"codes must have shape {expected_shape}, but has shape {codes.shape}")
    keys = np.empty(codes.nnz, np.int64)
    for filter_index in range(layout.n_filters):
        row_slice = slice(codes.indptr[filter_index], codes.indptr[filter_index + 1])
        keys[row_slice] = layout.from_matrix_indices(filter_index, codes.indices[row_slice])
    return Activations(keys, codes.data)
