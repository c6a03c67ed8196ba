"""A dictionary's default structured sparsity: groups of atoms, or groups of signals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from .._arrays import as_readonly
from ..coding._structured import check_group_penalty
from ..coding.options import REAL_CODER_OPTIONS


class SparsityStructure(NamedTuple):
    """The attributes of `Dictionary` that select `group_lasso`, `joint_lasso` or `joint_omp`."""

    groups: np.ndarray | None = None
    group_weights: np.ndarray | None = None
    l1: float = 0.0
    group_size: int | None = None

    def complete_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `options` completed with this structure.

        The structure is not added if `options` specify another structure, or select a coder that has no
        structured variant.
        """
        if not options.keys().isdisjoint(("groups", "group_size", *REAL_CODER_OPTIONS)):
            return dict(options)
        if self.group_size is not None:
            return {**options, "group_size": self.group_size}
        if self.groups is None or "alpha" not in options:
            return dict(options)
        default_options = {"groups": self.groups, "weights": self.group_weights, "l1": self.l1 or None}
        return {name: value for name, value in default_options.items() if value is not None} | dict(options)


def check_structure(
    groups: ArrayLike | None, group_weights: ArrayLike | None, l1: float, group_size: int | None, n_atoms: int
) -> SparsityStructure:
    """Return the validated structure of a dictionary of `n_atoms` atoms, with read-only copies of arrays."""
    l1 = _checks.check_nonnegative_float(l1, "l1")
    if groups is None:
        if group_weights is not None or l1:
            raise ValueError("group_weights and l1 apply to groups of atoms; specify groups")
        return SparsityStructure(
            group_size=None if group_size is None else _checks.check_int(group_size, "group_size")
        )
    if group_size is not None:
        raise ValueError(f"groups cannot be combined with group_size={group_size}; specify only one")
    check_group_penalty(1.0, groups, group_weights, l1, 0.0, False, n_atoms)
    return SparsityStructure(
        as_readonly(np.array(groups, np.int64)),
        None if group_weights is None else as_readonly(np.array(group_weights, np.float64)),
        l1,
    )
