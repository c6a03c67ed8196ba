"""Selection of signals as initial or replacement atoms."""

import numpy as np
from scipy.sparse import csr_array

from .._arrays import compute_safe_reciprocal
from .._parallel import limit_blas_threads, raise_if_cancelled
from .batch_reading import read_scaled_signals
from .structure import UNSTRUCTURED_CODES, CodeStructure, split_atom_indices
from .training_set import MIN_DIVISOR, TrainingSet, scale_to_unit_peak
from .updates import normalize_rows

TYPICAL_COMPONENT_COUNT = 16
"""The approximate `n_atoms` up to which atoms represent physical, possibly rare, components (stains)."""
_MIN_CANDIDATE_SIGNALS = 1 << 15
"""The minimum size of the sample from which initial atoms are drawn."""
_CANDIDATE_SIGNALS_PER_ATOM = 16
"""Candidate sample size per atom for large `n_atoms`, which bounds the initialization cost."""
_DIVERSE_SAMPLE_ELEMENTS = 1 << 14
"""Bounds the sample for adaptive sampling, which makes one pass per atom."""
_MIN_DIVERSE_SAMPLE_SIGNALS = 64
"""The minimum sample size for adaptive sampling. Applies for large `n_features`."""
_CANDIDATES_PER_ATOM = 16
"""The number of candidates per atom in adaptive sampling.

A lower count would miss the single-component signals, and a higher count would select noise.
"""
_REUSE_PENALTY = 1e6
"""Multiplies the sampling key of a selected signal, giving it the lowest priority for other parents."""
_NEIGHBORS_PER_GROUP_ATOM = 4
"""The size of the neighborhood of a local PCA, per atom. Fewer neighbors would give noisy directions."""
_MIN_SQUARED_DISTANCE = 1e-3
"""Smaller squared distances of unit signals from a subspace are noise, and do not affect the selection."""
MIN_GROUP_CANDIDATES = 1024
"""The minimum number of signals from which the atoms of groups are initialized."""


def make_initial_atoms(
    training_set: TrainingSet,
    n_atoms: int,
    seed: int,
    *,
    init: np.ndarray | None = None,
    fixed_atoms: np.ndarray | None = None,
    positive: bool = False,
    structure: CodeStructure = UNSTRUCTURED_CODES,
) -> np.ndarray:
    """Return `fixed_atoms`, followed by the other rows of `init`, or else random signals, at unit norm."""
    rng = np.random.default_rng(seed)
    n_fixed = 0 if fixed_atoms is None else len(fixed_atoms)
    if init is not None:
        rows = init[n_fixed:]
    elif structure.atom_groups is None or n_fixed == n_atoms:
        rows = _draw_initial_rows(training_set, n_atoms - n_fixed, rng)
    else:
        candidate_rows = _draw_initial_rows(training_set, max(n_atoms, MIN_GROUP_CANDIDATES), rng)
        rows = fit_group_subspaces(candidate_rows, structure.atom_groups[n_fixed:])
    rows = rows.astype(np.result_type(rows, training_set.dtype), copy=False)
    atoms = make_unit_atoms(rows, positive, rng, training_set.n_threads)
    return atoms if fixed_atoms is None or n_fixed == 0 else np.vstack([fixed_atoms, atoms])


def _draw_initial_rows(training_set: TrainingSet, n_atoms: int, rng: np.random.Generator) -> np.ndarray:
    """Return `n_atoms` signals: `n_diverse` by adaptive sampling, and the rest weighted by norm."""
    parents = training_set.signals.parents
    n_candidates = max(_MIN_CANDIDATE_SIGNALS, _CANDIDATE_SIGNALS_PER_ATOM * n_atoms)
    sample_indices = (
        training_set.sample_indices(n_candidates, rng) if parents is None else np.arange(len(training_set))
    )
    sampling_weights = scale_to_unit_peak(training_set.norms[sample_indices])
    selected_indices = sample_signals_for_atoms(sampling_weights, np.arange(n_atoms), n_atoms, parents, rng)
    rows = read_scaled_signals(training_set, sample_indices[selected_indices], 1.0, training_set.dtype).rows
    rows[selected_indices < 0] = 0
    # `n_diverse` decreases for large `n_atoms`, since random signals then include the rare components.
    n_diverse = min(
        n_atoms,
        TYPICAL_COMPONENT_COUNT**2 // n_atoms if n_atoms else 0,
        training_set.n_features,
        len(sample_indices),
    )
    if parents is None and n_diverse:
        sample_size = max(_DIVERSE_SAMPLE_ELEMENTS // training_set.n_features, _MIN_DIVERSE_SAMPLE_SIGNALS)
        with limit_blas_threads():
            sample = training_set.sample_signals(sample_size, rng)
            rows[-n_diverse:] = select_diverse_rows(sample.rows, n_diverse, rng)
    return rows


def make_unit_atoms(
    rows: np.ndarray, positive: bool, rng: np.random.Generator, n_threads: int = 1
) -> np.ndarray:
    """Return `rows` at unit norm, clipped at zero if `positive`. Zero rows get a random direction."""
    atoms, is_zero = normalize_rows(rows, positive, n_threads)
    if n_zero_rows := np.count_nonzero(is_zero):
        noise = rng.standard_normal((n_zero_rows, atoms.shape[1])).astype(atoms.dtype)
        atoms[is_zero], _ = normalize_rows(abs(noise) if positive else noise, False, n_threads)
    return atoms


def select_diverse_rows(rows: np.ndarray, n_selected: int, rng: np.random.Generator) -> np.ndarray:
    """Return `n_selected` of `rows` by adaptive sampling: by squared distance from the selected span.

    The selection includes rare components, whereas sampling by norm would duplicate a frequent component.
    """
    residuals, selected_indices = scale_to_unit_peak(rows), []
    squared_norms = np.einsum("ij,ij->i", residuals, residuals) + MIN_DIVISOR
    for _ in range(n_selected):
        squared_distances = np.einsum("ij,ij->i", residuals, residuals) + MIN_DIVISOR
        probabilities = squared_distances / squared_distances.sum()
        candidate_indices = rng.choice(len(rows), _CANDIDATES_PER_ATOM, p=probabilities)
        # The candidate at the largest angle to the span is the least likely to be a mixture.
        best_index = candidate_indices[
            (squared_distances[candidate_indices] / squared_norms[candidate_indices]).argmax()
        ]
        direction = residuals[best_index] / np.sqrt(squared_distances[best_index])
        residuals -= np.outer(residuals @ direction, direction)
        selected_indices.append(best_index)
    return rows[selected_indices]


def sample_signals_for_atoms(
    sampling_weights: np.ndarray,
    atom_indices: np.ndarray,
    n_atoms: int,
    parents: csr_array | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a signal index for each of `atom_indices`, or -1 where no signal remains.

    Signals are drawn without replacement, in proportion to `sampling_weights`. In a hierarchy, an atom is
    drawn from the signals whose codes in `parents` use its parent atom.
    """
    # Efraimidis-Spirakis sampling: the smallest exponential keys are a weighted sample without replacement.
    n_signals = len(sampling_weights)
    sampling_keys = np.where(
        sampling_weights > 0,
        rng.exponential(size=n_signals) * compute_safe_reciprocal(sampling_weights),
        np.inf,
    )
    signal_indices = np.full(len(atom_indices), -1)
    if parents is None:
        sampling_groups = [(np.arange(len(atom_indices)), np.arange(n_signals))]
    else:
        parent_codes_csc, parent_indices = parents.tocsc(), atom_indices // (n_atoms // parents.shape[1])
        sampling_groups = [
            (
                np.flatnonzero(parent_indices == j),
                parent_codes_csc.indices[parent_codes_csc.indptr[j] : parent_codes_csc.indptr[j + 1]],
            )
            for j in np.unique(parent_indices)
        ]
    for output_indices, candidate_indices in sampling_groups:
        n_group_atoms = len(output_indices)
        if len(candidate_indices) > n_group_atoms > 0:
            candidate_indices = candidate_indices[
                np.argpartition(sampling_keys[candidate_indices], n_group_atoms)[:n_group_atoms]
            ]
        candidate_indices = candidate_indices[np.argsort(sampling_keys[candidate_indices])[:n_group_atoms]]
        candidate_indices = candidate_indices[np.isfinite(sampling_keys[candidate_indices])]
        signal_indices[output_indices[: len(candidate_indices)]] = candidate_indices
        sampling_keys[candidate_indices] *= _REUSE_PENALTY
    return signal_indices


def fit_group_subspaces(candidate_rows: np.ndarray, atom_groups: np.ndarray) -> np.ndarray:
    """Return one row per label of `atom_groups`: for each group, a local PCA of `candidate_rows`.

    A group's rows are the principal directions of the nearest neighbors of one candidate, which probably lie
    in one subspace. Unrelated signals would mix several subspaces, which is a poor local minimum. As in
    k-means++, the selection favors candidates that are distant from the previous groups' subspaces. It also
    favors low indices in `candidate_rows`. Rows are zero where a group has more atoms than principal
    directions.
    """
    unit_rows, is_zero = normalize_rows(candidate_rows, False, 1)
    rows = np.zeros((len(atom_groups), unit_rows.shape[1]), unit_rows.dtype)
    priorities, squared_distances = ~is_zero / np.arange(1, len(unit_rows) + 1), np.ones(len(unit_rows))
    with limit_blas_threads():
        for atom_indices in split_atom_indices(atom_groups):
            raise_if_cancelled()
            center_index = np.argmax(priorities * np.maximum(squared_distances, _MIN_SQUARED_DISTANCE) ** 2)
            priorities[center_index] = 0
            similarity_order = np.argsort(-abs(unit_rows @ unit_rows[center_index]), kind="stable")
            neighbors = unit_rows[similarity_order[: _NEIGHBORS_PER_GROUP_ATOM * len(atom_indices)]]
            basis = np.linalg.svd(neighbors, full_matrices=False).Vh[: len(atom_indices)]
            # Non-negative codes require the sign that correlates with the neighbors.
            basis[basis @ neighbors.sum(axis=0) < 0] *= -1
            rows[atom_indices[: len(basis)]] = basis
            projected_energies = np.square(unit_rows @ basis.T).sum(axis=1)
            squared_distances = np.minimum(squared_distances, 1 - projected_energies)
    return rows
