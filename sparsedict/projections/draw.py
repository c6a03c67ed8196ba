"""Random projections."""

from collections.abc import Sequence

import numpy as np

from .. import _checks
from .._parallel import limit_blas_threads, make_slices
from .base import Projection
from .maps import MatrixProjection, TransformProjection

KINDS = ("orthogonal", "gaussian", "sign", "sparse", "fast")


def random_projection(
    n_features: int, n_dims: int, kind: str = "orthogonal", random_state: _checks.RandomState = None
) -> Projection:
    """Draw a random linear map from `n_features` to `n_dims` dimensions.

    Parameters
    ----------
    n_features, n_dims : int
        The input and output dimensions.
    kind : {"orthogonal", "gaussian", "sign", "sparse", "fast"}
        "orthogonal" has orthonormalized Gaussian rows. "fast" has the orthonormal rows of a subsampled DCT,
        and stores no matrix. The other kinds have independent entries, divided by ``√n_dims``: standard
        normal for "gaussian", ±1 for "sign", and ±√3 with probability 1/3 and otherwise 0 for "sparse".
    random_state : int or Generator, optional
        The seed or generator. Equal seeds produce equal projections.

    Returns
    -------
    Projection
        The map, with `apply` and `adjoint`.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> T = sd.random_projection(100, 20, random_state=0)
    >>> T.apply(np.ones((5, 100))).shape
    (5, 20)
    """
    kind = _checks.check_choice(kind, "kind", KINDS)
    if kind in ("orthogonal", "fast"):
        return orthogonal_blocks(n_features, [n_dims], kind, random_state)[0]
    matrix_shape = (_checks.check_int(n_dims, "n_dims"), _checks.check_int(n_features, "n_features"))
    _checks.check_available_memory(
        16 * matrix_shape[0] * matrix_shape[1], f"a projection of shape {matrix_shape}"
    )
    rng = _checks.check_random_state(random_state)
    matrix = rng.standard_normal(matrix_shape) if kind == "gaussian" else np.zeros(matrix_shape)
    while not matrix.any():  # resample if all entries are 0, which is possible for kind="sparse"
        matrix = rng.choice(
            [-1.0, 1.0] if kind == "sign" else np.sqrt(3) * np.array([-1, 0, 0, 0, 0, 1]), matrix_shape
        )
    matrix /= np.sqrt(n_dims)
    return MatrixProjection(kind, matrix)


def orthogonal_blocks(
    n_features: int, n_dims: Sequence[int], kind: str = "orthogonal", random_state: _checks.RandomState = None
) -> list[Projection]:
    """Draw several projections, all of whose rows are mutually orthonormal.

    Parameters
    ----------
    n_features : int
        The input dimension.
    n_dims : sequence of int
        The output dimension of each projection. ``sum(n_dims)`` must not exceed `n_features`.
    kind : {"orthogonal", "fast"}
        As in `random_projection`.
    random_state : int or Generator, optional
        The seed or generator. Equal seeds produce equal projections.

    Returns
    -------
    list of Projection
        One projection for each entry of `n_dims`.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> first, second = sd.orthogonal_blocks(10, [3, 4], random_state=0)
    >>> np.allclose(second.apply(first.adjoint(np.eye(3))), 0)
    True
    """
    kind = _checks.check_choice(kind, "kind", ("orthogonal", "fast"))
    block_ends = np.cumsum([_checks.check_int(block_size, "n_dims") for block_size in n_dims])
    if block_ends[-1] > _checks.check_int(n_features, "n_features"):
        raise ValueError(
            f"n_dims requires {block_ends[-1]} orthogonal directions, but n_features is {n_features}"
        )
    rng = _checks.check_random_state(random_state)
    if kind == "fast":
        signs, frequencies = (
            rng.choice([-1, 1], n_features),
            rng.choice(n_features, block_ends[-1], replace=False),
        )
        return [
            TransformProjection(kind, signs, np.sort(block))
            for block in np.split(frequencies, block_ends[:-1])
        ]
    _checks.check_available_memory(
        32 * n_features * int(block_ends[-1]), f"a projection of shape ({block_ends[-1]}, {n_features})"
    )
    with limit_blas_threads():
        basis = _orthonormalize_columns(rng.standard_normal((n_features, block_ends[-1])))
    return [MatrixProjection(kind, block) for block in np.split(basis.T, block_ends[:-1])]


def _orthonormalize_columns(directions: np.ndarray) -> np.ndarray:
    """Orthonormalize the columns of `directions` in place by block Gram–Schmidt.

    KeyboardInterrupt is handled between blocks.
    """
    for column_slice in make_slices(directions.shape[1], 256):
        previous_directions, direction_block = (
            directions[:, : column_slice.start],
            directions[:, column_slice],
        )
        # The second orthogonalization pass removes the rounding error of the first pass.
        for _ in range(2 if column_slice.start else 0):
            direction_block = direction_block - previous_directions @ (
                previous_directions.T @ direction_block
            )
        q_factor, r_factor = np.linalg.qr(direction_block)
        # Fixing the signs of R's diagonal makes the directions Haar-distributed.
        directions[:, column_slice] = q_factor * np.sign(np.diag(r_factor))
    return directions
