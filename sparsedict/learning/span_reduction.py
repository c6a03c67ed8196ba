"""Exact dimension reduction of a batch to the span of a dictionary with few atoms."""

import dataclasses
from collections.abc import Callable

import numpy as np

from .._parallel import limit_blas_threads, make_slices, parallel_map
from .._rows import compute_row_norms
from ..models.dictionary import Dictionary
from ..problems.encoding import Encoding
from ..problems.signals import Signals
from ..solvers.prepared import PreparedAtoms
from ..solvers.thresholds import MIN_FEATURES_FOR_SPAN_REDUCTION, MIN_FEATURES_PER_ATOM_FOR_SPAN_REDUCTION

_RANK_TOL = 1e-12
"""Eigenvalues of the Gram matrix below this fraction of the largest are rounding error."""
_ROWS_PER_BLOCK = 192
"""A constant block size, so that rounding does not depend on the thread count."""


def encode_in_span(
    coder: Callable[[Signals, Dictionary, int], Encoding], signals: Signals, D: Dictionary, n_threads: int
) -> Encoding:
    """Apply `coder` to an equivalent problem of at most `D.n_atoms + 1` dimensions.

    The reduction applies if `D.n_features` is at least `min_features` and `signals.observed` is None. No code
    changes a signal's component orthogonal to the span of `D`, so one coordinate, the norm, represents that
    component. `coder` selects the solver for the reduced problem by its normal rules.
    """
    min_features = max(MIN_FEATURES_FOR_SPAN_REDUCTION, MIN_FEATURES_PER_ATOM_FOR_SPAN_REDUCTION * D.n_atoms)
    if D.n_features < min_features or signals.observed is not None:
        return coder(signals, D, n_threads)
    dtype, atoms = signals.rows.dtype, D.atoms.astype(np.float64)
    with limit_blas_threads():
        eigenvalues, eigenvectors = np.linalg.eigh(atoms @ atoms.T)
        is_nonzero = eigenvalues > _RANK_TOL * eigenvalues[-1]
        singular_values, eigenvectors = np.sqrt(eigenvalues[is_nonzero]), eigenvectors[:, is_nonzero]
        basis = PreparedAtoms((eigenvectors / singular_values).T @ atoms, dtype)
    rank = len(singular_values)
    coordinates = np.empty((len(signals), rank + 1), dtype)

    def project_block(row_slice: slice) -> None:
        rows = np.ascontiguousarray(signals.rows[row_slice])
        coordinates[row_slice, :rank] = span_coordinates = np.ascontiguousarray(
            basis.correlate_rows(rows)[:, :rank]
        )
        coordinates[row_slice, rank] = np.sqrt(
            np.maximum(compute_row_norms(rows) ** 2 - compute_row_norms(span_coordinates) ** 2, 0)
        )

    parallel_map(project_block, make_slices(len(signals), _ROWS_PER_BLOCK), n_threads)
    reduced_atoms = Dictionary(np.pad(eigenvectors * singular_values, ((0, 0), (0, 1))).astype(dtype))
    return coder(dataclasses.replace(signals, rows=coordinates), reduced_atoms, n_threads)
