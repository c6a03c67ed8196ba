"""The base class of projections."""

import abc
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import limit_blas_threads, make_slices, parallel_map

_MIN_ROWS_PER_TASK = 256
"""The minimum number of rows in a thread's task."""
_ELEMENTS_PER_TASK = 1 << 18
"""The target number of elements in a thread's task."""


class Projection(abc.ABC):
    """A linear map T from `n_features` to `n_dims` values, applied to rows.

    Attributes
    ----------
    kind : str
        A kind of `random_projection`, or "range" for principal directions that are estimated from data.
    n_features, n_dims : int
        The input and output dimensions.
    gain : float
        The expected ``‖Tx‖²/‖x‖²``: ``n_dims/n_features`` where T has orthonormal rows, else 1.

    Examples
    --------
    >>> import sparsedict as sd
    >>> T = sd.random_projection(8, 2, random_state=0)
    >>> T.n_dims, T.gain
    (2, 0.25)
    """

    def __init__(self, kind: str, n_features: int, n_dims: int) -> None:
        self.kind = kind
        self.n_features = n_features
        self.n_dims = n_dims
        self.gain = n_dims / n_features if kind in ("orthogonal", "fast", "range") else 1.0

    def apply(self, X: ArrayLike, *, n_threads: int | None = None) -> np.ndarray:
        """Return the projections of the rows of `X`.

        Parameters
        ----------
        X : array of shape (n_signals, n_features)
            The signals. For a one-dimensional `X`, the result is one-dimensional.
        n_threads : int, optional
            The number of threads; by default the number of available cores.

        Returns
        -------
        ndarray of shape (n_signals, n_dims)
            ``X @ T.T``.

        Examples
        --------
        >>> import numpy as np
        >>> import sparsedict as sd
        >>> T = sd.random_projection(8, 2, random_state=0)
        >>> T.apply(np.ones((3, 8))).shape
        (3, 2)
        """
        return self._map_rows(self._apply_rows, X, "X", self.n_features, self.n_dims, n_threads)

    def adjoint(self, Y: ArrayLike, *, n_threads: int | None = None) -> np.ndarray:
        """Apply the adjoint, which maps the rows of `Y` back to the signal space.

        Parameters
        ----------
        Y : array of shape (n_signals, n_dims)
            The projected signals. For a one-dimensional `Y`, the result is one-dimensional.
        n_threads : int, optional
            The number of threads; by default the number of available cores.

        Returns
        -------
        ndarray of shape (n_signals, n_features)
            ``Y @ T``.

        Examples
        --------
        >>> import numpy as np
        >>> import sparsedict as sd
        >>> T = sd.random_projection(8, 2, random_state=0)
        >>> T.adjoint(np.ones((3, 2))).shape
        (3, 8)
        """
        return self._map_rows(self._apply_adjoint_rows, Y, "Y", self.n_dims, self.n_features, n_threads)

    def __repr__(self) -> str:
        return f"Projection(kind={self.kind!r}, n_features={self.n_features}, n_dims={self.n_dims})"

    @abc.abstractmethod
    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that define the map, keyed by constructor parameter."""

    @abc.abstractmethod
    def _apply_rows(self, X: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _apply_adjoint_rows(self, Y: np.ndarray) -> np.ndarray: ...

    def _map_rows(
        self,
        map_function: Callable[[np.ndarray], np.ndarray],
        input_rows: ArrayLike,
        parameter_name: str,
        n_input_dims: int,
        n_output_dims: int,
        n_threads: int | None,
    ) -> np.ndarray:
        input_matrix = _checks.check_matrix(input_rows, parameter_name, allow_complex=True)
        if input_matrix.shape[1] != n_input_dims:
            raise ValueError(
                f"{parameter_name} must have {n_input_dims} columns for this projection, "
                f"but has {input_matrix.shape[1]}"
            )
        out = np.empty((len(input_matrix), n_output_dims), _checks.get_working_dtype(input_matrix.dtype))

        def map_block(row_slice: slice) -> None:
            input_block = np.ascontiguousarray(input_matrix[row_slice], out.dtype)
            _checks.check_finite_rows(input_block, parameter_name, row_slice.start)
            if np.iscomplexobj(input_block):  # The map is real, so it applies to each component separately.
                out.real[row_slice] = map_function(input_block.real.copy())
                out.imag[row_slice] = map_function(input_block.imag.copy())
            else:
                out[row_slice] = map_function(input_block)

        with limit_blas_threads():
            parallel_map(
                map_block,
                make_slices(
                    len(input_matrix), max(_MIN_ROWS_PER_TASK, _ELEMENTS_PER_TASK // self.n_features)
                ),
                _checks.check_n_threads(n_threads),
            )
        return out[0] if np.ndim(input_rows) == 1 else out
