"""Construction of the projections that reduce the dimension of the training signals.

A projection is either random, or spans the dominant subspace that a randomized range finder estimates.
"""

from collections.abc import Sequence

import numpy as np

from .. import _checks
from ..projections import (
    KINDS,
    MatrixProjection,
    Projection,
    find_range,
    orthogonal_blocks,
    random_projection,
)
from .seeds import RandomStream, make_rng
from .training_set import TrainingSet

PROJECTION_KINDS = (*KINDS, "range")
ORTHOGONAL_KINDS = ("orthogonal", "fast", "range")
"""The kinds with orthonormal rows, which cannot have more dimensions than their input."""
_OVERSAMPLING_FACTOR = 1.5
"""With this oversampling, the range finder's leading directions are nearly the principal directions."""
_OVERSAMPLING_DIMS = 8
"""The additive oversampling, since `_OVERSAMPLING_FACTOR` alone is insufficient for small `n_dims`."""
_MIN_SAMPLE_ROWS = 4096
"""The minimum size of the range finder's sample, whose cost is negligible at this size."""
_SAMPLE_ROWS_PER_DIM = 4
"""The sample must have several rows per direction, or the directions overfit the sample."""
_BYTES_PER_SAMPLE_ELEMENT = 16
"""The range finder allocates up to two float64 copies of the sample."""


def make_projections(
    training_set: TrainingSet, n_dims: Sequence[int], kind: str, seed: int
) -> list[Projection]:
    """Return one projection for each of `n_dims`. Several projections are mutually orthogonal.

    For ``kind="range"``, the first projection has the directions of highest energy.
    """
    kind = _checks.check_choice(kind, "projection_kind", PROJECTION_KINDS)
    n_features = training_set.n_features
    cumulative_dims = np.cumsum([_checks.check_int(projection_size, "n_dims") for projection_size in n_dims])
    total_dims = int(cumulative_dims[-1])
    if kind in ORTHOGONAL_KINDS and total_dims > n_features:
        raise ValueError(
            f"projection_kind={kind!r} needs {total_dims} orthogonal directions, but X has only "
            f"{n_features} feature(s); specify a smaller projection"
        )
    if kind != "range":
        if len(n_dims) == 1:
            return [random_projection(n_features, n_dims[0], kind, seed)]
        return orthogonal_blocks(n_features, n_dims, kind, seed)
    rng = make_rng(seed, RandomStream.RANGE_FINDER)
    oversampled_dims = min(int(_OVERSAMPLING_FACTOR * total_dims) + _OVERSAMPLING_DIMS, n_features)
    n_rows = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_DIM * oversampled_dims)
    _checks.check_available_memory(
        _BYTES_PER_SAMPLE_ELEMENT * n_rows * n_features, f"finding {total_dims:,} directions"
    )
    sample = training_set.sample_signals(n_rows, rng)
    basis, _ = find_range(sample.rows, oversampled_dims, rng, training_set.n_threads)
    return [
        MatrixProjection(kind, rows) for rows in np.split(basis.matrix[:total_dims], cumulative_dims[:-1])
    ]
