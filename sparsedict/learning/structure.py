"""The structure of the codes that a dictionary is learned for: complex, group-sparse or jointly sparse.

The learner reads a complex signal as interleaved real and imaginary parts. Norms, means and weights are the
same in this real view, so only the coder and the dictionary update use complex arithmetic.

Jointly encoded signals have equal `group_labels`. In a batch, each group is a run of consecutive signals.
"""

import dataclasses
import math

import numpy as np

from .. import _arrays


@dataclasses.dataclass(frozen=True, eq=False)
class CodeStructure:
    """The coefficients that are zero or non-zero together.

    Attributes
    ----------
    is_complex : bool
        Whether atoms and codes are complex, and the training signals are real views of complex signals.
    atom_groups : ndarray, optional
        For the group lasso, one integer label per atom.
    group_size : int or ndarray, optional
        For a joint coder, the number of signals in every group, or in each group.
    group_weights : ndarray, optional
        For the group lasso, the factor of each group's penalty.
    l1 : float
        For the sparse group lasso, the ℓ1 penalty, in the signals' original units.
    """

    is_complex: bool = False
    atom_groups: np.ndarray | None = None
    group_size: int | np.ndarray | None = None
    group_weights: np.ndarray | None = None
    l1: float = 0.0

    @property
    def is_unstructured(self) -> bool:
        """Whether the coefficients are real, and each is penalized separately."""
        return not self.is_complex and self.atom_groups is None and self.group_size is None

    @property
    def alpha_factor(self) -> float:
        """The multiplier of the default alpha: the ratio of a coefficient block's norm to one real entry."""
        return math.sqrt((1 + self.is_complex) * self.mean_signal_group_size * self.atom_group_sizes.mean())

    @property
    def mean_signal_group_size(self) -> float:
        """The mean number of signals that are encoded jointly."""
        return 1.0 if self.group_size is None else float(np.mean(self.group_size))

    @property
    def atom_group_sizes(self) -> np.ndarray:
        """The number of atoms in each group, or ``[1]`` without `atom_groups`."""
        if self.atom_groups is None:
            return np.ones(1, np.intp)
        return np.unique_counts(self.atom_groups).counts

    def compute_max_empty_code_norm(self, alpha: float | None) -> float:
        """Return the norm up to which a signal, or a group of jointly encoded signals, has an empty code.

        The norm of a signal's correlations with a group of n unit atoms is at most √n times the signal's
        norm. The result is 0 if `alpha` is None, as for OMP.
        """
        min_weight = 1.0 if self.group_weights is None else float(self.group_weights.min())
        return (alpha or 0.0) * min_weight / math.sqrt(self.atom_group_sizes.max())

    def view_atoms(self, real_rows: np.ndarray) -> np.ndarray:
        """Return `real_rows` as complex atoms if `is_complex`, and otherwise unchanged."""
        return view_as_complex(real_rows) if self.is_complex else real_rows


UNSTRUCTURED_CODES = CodeStructure()


def view_as_real(array: np.ndarray) -> np.ndarray:
    """Return a complex `array` with its parts interleaved along the last axis, and a real one unchanged."""
    return _arrays.view_as_real(_make_last_axis_contiguous(array)) if array.dtype.kind == "c" else array


def view_as_complex(array: np.ndarray) -> np.ndarray:
    """Return the complex array whose `view_as_real` is the float32 or float64 `array`."""
    return _make_last_axis_contiguous(array).view(np.result_type(array, np.complex64))


def split_atom_indices(atom_groups: np.ndarray) -> list[np.ndarray]:
    """Return the increasing indices of the atoms with each label of `atom_groups`."""
    _, _, group_indices, group_sizes = np.unique_all(atom_groups)
    return np.split(np.argsort(group_indices, kind="stable"), np.cumsum(group_sizes[:-1]))


def compute_group_norms(norms: np.ndarray, group_labels: np.ndarray | None) -> np.ndarray:
    """Return the Frobenius norm of each signal's group, or `norms` if `group_labels` is None."""
    if group_labels is None:
        return norms
    group_indices = np.unique_inverse(group_labels).inverse_indices
    group_norms = np.zeros(group_indices.max(initial=0) + 1)
    np.hypot.at(group_norms, group_indices, norms)
    return group_norms[group_indices]


def shuffle_groups(group_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random permutation of the signals in which equal `group_labels` are consecutive."""
    unique_labels, group_indices = np.unique_inverse(group_labels)
    return np.argsort(rng.permutation(len(unique_labels))[group_indices], kind="stable")


def find_group_starts(group_labels: np.ndarray) -> np.ndarray:
    """Return the first index of each run of equal `group_labels`, followed by ``len(group_labels)``."""
    is_start = np.ones(len(group_labels) + 1, bool)
    is_start[1:-1] = group_labels[1:] != group_labels[:-1]
    return np.flatnonzero(is_start)


def find_group_boundary(group_labels: np.ndarray | None, index: int) -> int:
    """Return the smallest index >= `index` that is a boundary between runs of equal `group_labels`."""
    if group_labels is not None:
        while 0 < index < len(group_labels) and group_labels[index] == group_labels[index - 1]:
            index += 1
    return index


def _make_last_axis_contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.strides[-1] == array.itemsize else np.ascontiguousarray(array)
