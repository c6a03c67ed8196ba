"""Assignment of the atoms of a lasso dictionary to groups, by their co-activation.

The group lasso cannot exchange atoms between groups, so it stalls if a group contains atoms of several
subspaces. The lasso does not constrain atoms to groups, and the atoms in one subspace are active in the same
signals. This is the separation principle of independent subspace analysis.
"""

import numpy as np
from scipy.sparse import csr_array

from .._arrays import compute_safe_reciprocal
from .structure import split_atom_indices

_MIN_RELATIVE_ACTIVITY = 0.25
"""An atom is inactive if its mean absolute coefficient is below this fraction of the average atom's."""


def sort_atoms_into_groups(codes: csr_array, atom_groups: np.ndarray, n_fixed: int) -> np.ndarray:
    """Return a permutation of the atoms that gives co-active atoms equal labels in `atom_groups`.

    The affinity of two atoms is the correlation between their columns of ``abs(codes)``. Each group starts
    from the unassigned atom with the highest affinity to any atom, and greedily adds the atom with the
    highest total affinity to its members. The first `n_fixed` atoms keep their indices.
    """
    magnitudes, (n_signals, n_atoms) = abs(codes).astype(np.float64), codes.shape
    second_moments, means = csr_array(magnitudes.T @ magnitudes) / n_signals, magnitudes.mean(axis=0)
    inverse_stds = compute_safe_reciprocal(np.sqrt(np.maximum(second_moments.diagonal() - means**2, 0)))

    def compute_affinities(atom_index: int) -> np.ndarray:
        entry_slice = slice(*second_moments.indptr[atom_index : atom_index + 2])
        covariances = -means[atom_index] * means
        covariances[second_moments.indices[entry_slice]] += second_moments.data[entry_slice]
        covariances[atom_index] = 0
        return np.asarray(covariances * inverse_stds * inverse_stds[atom_index])

    max_affinities = np.array([compute_affinities(atom_index).max() for atom_index in range(n_atoms)])
    permutation = np.arange(n_atoms)
    is_assigned = permutation < n_fixed
    # An inactive fixed atom, such as the offset atom, has no affinities, so its group is filled last.
    is_inactive_fixed = is_assigned & (means < _MIN_RELATIVE_ACTIVITY * means.mean())
    for atom_indices in sorted(
        split_atom_indices(atom_groups), key=lambda indices: (is_inactive_fixed[indices[0]], -len(indices))
    ):
        group_affinities = np.zeros(n_atoms)
        for atom_index in atom_indices:
            if atom_index >= n_fixed:
                scores = max_affinities if atom_index == atom_indices[0] else group_affinities
                permutation[atom_index] = np.where(is_assigned, -np.inf, scores).argmax()
            is_assigned[permutation[atom_index]] = True
            group_affinities += compute_affinities(int(permutation[atom_index]))
    return permutation
