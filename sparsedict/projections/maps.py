"""The two representations of a projection: a matrix, and a subsampled transform."""

import functools

import numpy as np

from .._arrays import as_readonly
from .base import Projection


class MatrixProjection(Projection):
    """A projection stored as its `matrix` T, of shape (n_dims, n_features)."""

    def __init__(self, kind: str, matrix: np.ndarray) -> None:
        super().__init__(kind, matrix.shape[1], matrix.shape[0])
        self.matrix = as_readonly(np.ascontiguousarray(matrix))

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {"matrix": self.matrix}

    @functools.cached_property
    def _float32_matrix(self) -> np.ndarray:
        return self.matrix.astype(np.float32, copy=False)

    def _get_matching_matrix(self, input_matrix: np.ndarray) -> np.ndarray:
        return self._float32_matrix if input_matrix.dtype == np.float32 else self.matrix

    def _apply_rows(self, X: np.ndarray) -> np.ndarray:
        return X @ self._get_matching_matrix(X).T

    def _apply_adjoint_rows(self, Y: np.ndarray) -> np.ndarray:
        return Y @ self._get_matching_matrix(Y)


class TransformProjection(Projection):
    """A subsampled randomized DCT: multiply by `signs`, apply the DCT-II, and select `frequencies`."""

    def __init__(self, kind: str, signs: np.ndarray, frequencies: np.ndarray) -> None:
        super().__init__(kind, len(signs), len(frequencies))
        self.signs, self.frequencies = (
            as_readonly(signs.astype(np.int8)),
            as_readonly(frequencies.astype(np.int64)),
        )

    def get_arrays(self) -> dict[str, np.ndarray]:
        return {"signs": self.signs, "frequencies": self.frequencies}

    def _apply_rows(self, X: np.ndarray) -> np.ndarray:
        import scipy.fft

        return scipy.fft.dct(X * self.signs, norm="ortho", overwrite_x=True)[:, self.frequencies]

    def _apply_adjoint_rows(self, Y: np.ndarray) -> np.ndarray:
        import scipy.fft

        dct_coefficients = np.zeros((len(Y), self.n_features), Y.dtype)
        dct_coefficients[:, self.frequencies] = Y
        return scipy.fft.idct(dct_coefficients, norm="ortho", overwrite_x=True) * self.signs
