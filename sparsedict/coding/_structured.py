"""The validation that the group, joint and complex lasso share."""

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..problems.encoding import Encoding
from ..problems.group_penalty import GroupPenalty
from ..solvers.batch import Batch
from ..solvers.names import BLOCK_SCREENINGS, BLOCK_SOLVERS

_SOLVER_CHOICES = ("exact", *BLOCK_SOLVERS)


def check_group_penalty(
    alpha: float,
    groups: ArrayLike,
    weights: ArrayLike | None,
    l1: float,
    l2: float,
    positive: bool,
    n_atoms: int,
) -> GroupPenalty:
    """Validate the group lasso's options other than `alpha`, which must be a result of `check_alpha`."""
    atom_labels = _checks.check_integer_vector(groups, "groups")
    if len(atom_labels) != n_atoms:
        raise ValueError(f"groups must have one label for each atom ({n_atoms}), but has {len(atom_labels)}")
    distinct_labels, group_indices = np.unique(atom_labels, return_inverse=True)
    return GroupPenalty(
        alpha,
        group_indices,
        _check_group_weights(weights, distinct_labels),
        _checks.check_nonnegative_float(l1, "l1"),
        _checks.check_nonnegative_float(l2, "l2"),
        _checks.check_bool(positive, "positive"),
    )


def _check_group_weights(weights: ArrayLike | None, distinct_labels: np.ndarray) -> np.ndarray:
    """Return the weight of each of the sorted `distinct_labels`."""
    if weights is None:
        return np.ones(len(distinct_labels))
    weight_array = _checks.check_real_array(weights, "weights")
    if distinct_labels[0] >= 0 and weight_array.shape == (int(distinct_labels[-1]) + 1,):
        weight_array = weight_array[distinct_labels]
    return _checks.check_nonnegative_vector(weight_array, "weights", len(distinct_labels), "group")


def check_structured_inputs(batch: Batch, penalty: GroupPenalty, problem_name: str) -> None:
    """Raise ValueError if `batch` or `penalty` has a feature that the block solver does not support."""
    if batch.observed is not None:
        raise ValueError(f"missing values (observed) cannot be combined with {problem_name}")
    if batch.parents is not None:
        raise ValueError(f"a hierarchy cannot be combined with {problem_name}")
    if batch.rows.dtype.kind == "c":
        if penalty.positive:
            raise ValueError("positive=True cannot be combined with complex X or D")
        if penalty.l1:
            raise ValueError(f"l1={penalty.l1} cannot be combined with complex X or D")


def encode_structured(
    batch: Batch,
    penalty: GroupPenalty,
    row_boundaries: np.ndarray | None,
    tol: float | None,
    screening: str,
    solver: str,
    problem_name: str,
) -> Encoding:
    """Validate the solver's options, and run the block solver. `problem_name` is used in error messages."""
    check_structured_inputs(batch, penalty, problem_name)
    _checks.check_choice(screening, f"for {problem_name}, screening", BLOCK_SCREENINGS)
    _checks.check_choice(solver, f"for {problem_name}, solver", _SOLVER_CHOICES)
    tol = _checks.check_tol(tol, batch.rows.dtype)
    from ..solvers.blocks import solve_blocks  # Imported on first use, to reduce the start-up time.

    return solve_blocks(batch, penalty, row_boundaries, tol, screening, solver)
