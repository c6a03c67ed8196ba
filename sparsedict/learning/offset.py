"""The shared offset of the signals, which is subtracted for learning and represented by one atom.

An offset makes all signals nearly parallel, and every atom then contains a component of the offset. However,
the mean signal also contains the mean of the codes, which must not be subtracted. The offset is therefore
estimated by shrinking the mean with Breiman's non-negative garrote, which is continuous in the data.
"""

from typing import NamedTuple

import numpy as np

from .._arrays import compute_safe_reciprocal
from .._parallel import limit_blas_threads
from .conditioning import estimate_mean
from .robust import compute_robust_scales, estimate_norm_limit
from .training_set import MIN_DIVISOR, TrainingSet, scale_to_unit_peak
from .updates import normalize_rows

_SCREENING_SAMPLE_SIZE = 1024
"""The size of the sample whose mean determines whether `estimate_mean` must run on a larger sample."""
_USAGE_SAMPLE_SIZE = 1024
"""Bounds the matrix of correlations from which the usage of the atoms of `init` is estimated."""
_GRAM_SAMPLE_SIZE = 256
"""Bounds the size of the Gram matrix from which the spectrum and the skewness are estimated."""
_PRINCIPAL_SUBSPACE_SIZE = 16
"""Bounds the cost of the subspace iteration. A steep spectrum has most of its energy in this subspace."""
_HARMLESS_ENERGY = 0.4
"""The squared norm of an offset that does not bias the atoms, in units of the variance per atom."""
_ENERGY_PER_SKEWNESS = 6
"""Converts `skewness` to the squared norm of the codes' mean, in units of the variance per atom."""
_DENSE_CODE_ATOM_COUNT = 12
"""Non-negative codes on fewer atoms are too dense for `skewness` to reveal their mean."""
_ALIGNED_MEAN_ENERGY = 20
"""The squared norm of the mean, relative to the variance, that codes can explain if `alignment` is 1."""
_MIN_OFFSET_ATOM_COSINE = 0.99
"""Cosine similarity to the offset above which a specified atom is treated as the offset atom."""


class Offset(NamedTuple):
    """The part of the mean signal that is subtracted for learning."""

    vector: np.ndarray
    mean_fraction: float  # the ratio of `vector` to the mean signal
    min_atom_norm: float  # the RMS norm that an average atom explains

    @property
    def needs_atom(self) -> bool:
        """Whether `vector` has more energy than an average atom explains."""
        return bool(np.square(self.vector / self.min_atom_norm).sum() > 1)


def estimate_offset(training_set: TrainingSet, weighted_set: TrainingSet, n_atoms: int) -> Offset | None:
    """Return the offset of `training_set`, or None if it is zero. `weighted_set` has the robust weights."""
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(weighted_set.sample_indices(_SCREENING_SAMPLE_SIZE, rng))
    if weighted_set.scales is not None:  # Exclude outliers, since their robust scales also reduce the offset.
        sample_indices = sample_indices[weighted_set.scales[sample_indices] == 1]
    if len(sample_indices) <= 2 * min(n_atoms, _PRINCIPAL_SUBSPACE_SIZE):
        return None
    sample = training_set.select_signals(sample_indices)
    signal_scale = sample.norms.max()
    sample_mean = sample.compute_mean(np.ones(len(sample)))
    centered_sample = sample.select_signals(np.arange(min(len(sample), _GRAM_SAMPLE_SIZE)))
    centered_sample = centered_sample.subtract_center(sample_mean)
    # A large offset masks outliers from `weighted_set`, so the centered signals are weighted again.
    norms = centered_sample.norms / signal_scale
    scales = compute_robust_scales(norms, estimate_norm_limit(norms, np.sign(norms)))
    variance = float(np.square(scales * norms).mean())
    energy_per_atom = variance / n_atoms
    mean_energy = np.square(sample_mean / signal_scale).sum()
    # Sampling noise adds `variance / len(sample)` to `mean_energy` on average, and rarely twice as much.
    retained_energy = _HARMLESS_ENERGY * energy_per_atom + 2 * variance / len(sample)
    if variance == 0 or mean_energy <= retained_energy:
        return None
    unit_variance_rows = centered_sample[:].rows * (scales / (signal_scale * variance**0.5))[:, None]
    retained_energy += variance * _estimate_code_mean_energy(unit_variance_rows, sample_mean, n_atoms)
    if mean_energy <= retained_energy:
        return None
    mean = estimate_mean(training_set, n_atoms, robust=True)
    mean_energy = np.square(mean / signal_scale).sum()
    if mean_energy <= retained_energy:
        return None
    mean_fraction = float(1 - retained_energy / mean_energy)
    return Offset(mean_fraction * mean, mean_fraction, float(signal_scale) * energy_per_atom**0.5)


def clip_offset(vector: np.ndarray, *, positive_codes: bool) -> np.ndarray:
    """Return the projection of `vector` onto the multiples of non-negative atoms that the codes allow."""
    scaled_vector = scale_to_unit_peak(vector)
    is_mostly_negative = scaled_vector @ abs(scaled_vector) < 0
    return np.minimum(vector, 0) if is_mostly_negative and not positive_codes else np.maximum(vector, 0)


def make_offset_atom(vector: np.ndarray, *, positive_atoms: bool) -> np.ndarray:
    """Return the unit atom along the offset `vector`, which is non-negative with `positive_atoms`."""
    direction = scale_to_unit_peak(abs(vector) if positive_atoms else vector)
    return np.asarray(direction * compute_safe_reciprocal(np.linalg.norm(direction, keepdims=True)))


def add_offset_atom(fixed_atoms: np.ndarray, offset_atom: np.ndarray, n_atoms: int) -> np.ndarray | None:
    """Return `fixed_atoms` including `offset_atom`, or None if that would leave no atom to learn."""
    if (_compute_cosines(fixed_atoms, offset_atom) > _MIN_OFFSET_ATOM_COSINE).any():
        return fixed_atoms
    if len(fixed_atoms) + 1 >= n_atoms:
        return None
    return np.vstack([fixed_atoms, offset_atom.astype(fixed_atoms.dtype)])


def relocate_displaced_atom(
    init: np.ndarray, leading_atoms: np.ndarray, centered_set: TrainingSet, atom_groups: np.ndarray | None
) -> np.ndarray:
    """Return `init` with its least useful atom overwritten by the atom that the offset atom displaces.

    The offset atom is ``leading_atoms[-1]``. The least useful atom is parallel to the offset, or else
    explains the least energy of `centered_set` in codes with one non-zero.
    With `atom_groups`, only atoms of the same group are exchanged.
    """
    offset_index = len(leading_atoms) - 1
    candidate_indices = np.arange(offset_index, len(init))
    if atom_groups is not None:
        candidate_indices = candidate_indices[atom_groups[candidate_indices] == atom_groups[offset_index]]
    candidate_atoms = normalize_rows(init[candidate_indices], False, 1)[0]
    rows = scale_to_unit_peak(centered_set.sample_signals(_USAGE_SAMPLE_SIZE, np.random.default_rng(0)).rows)
    with limit_blas_threads():
        energies = np.square(rows.astype(candidate_atoms.dtype) @ candidate_atoms.T)
    usage = np.bincount(energies.argmax(axis=1), energies.max(axis=1), len(candidate_atoms))
    usage[_compute_cosines(candidate_atoms, leading_atoms[-1]) > _MIN_OFFSET_ATOM_COSINE] = -1
    updated_init = init.copy()
    updated_init[candidate_indices[usage.argmin()]] = init[offset_index]
    return updated_init


def _compute_cosines(atoms: np.ndarray, unit_vector: np.ndarray) -> np.ndarray:
    return np.asarray(atoms @ unit_vector * compute_safe_reciprocal(np.linalg.norm(atoms, axis=1)))


def _estimate_code_mean_energy(centered_rows: np.ndarray, mean: np.ndarray, n_atoms: int) -> float:
    """Return the squared norm of a mean that the codes could explain. `centered_rows` have unit variance.

    Sparse non-negative codes make the inner products of the rows skewed. Dense non-negative codes occur at
    small `n_atoms`, and their mean lies in the span of the atoms. The mean of images is aligned with their
    principal subspace, and the optimal atoms include a fraction of that mean that increases with `steepness`.
    """
    n_rows, n_features = centered_rows.shape
    rows, direction = centered_rows.astype(np.float32), scale_to_unit_peak(mean)
    with limit_blas_threads():
        gram = rows @ rows.T
        basis = np.linalg.qr(rows.T @ (gram @ gram[:, : min(n_atoms, _PRINCIPAL_SUBSPACE_SIZE)])).Q
        # The fractions of the mean's energy and of the variance that lie in the principal subspace.
        mean_overlap = np.square(direction @ basis).sum() / np.square(direction).sum()
        variance_overlap = np.square(rows @ basis).sum() / n_rows
    # `alignment` is 0 up to `chance_overlap`, twice the expected overlap of a random direction. A random
    # direction rarely exceeds this threshold.
    chance_overlap = 2 * basis.shape[1] / n_features
    alignment = variance_overlap * (1 - chance_overlap / max(mean_overlap, chance_overlap))
    np.fill_diagonal(gram, 0)
    squared_gram = gram * gram
    cubed_gram = squared_gram * gram
    skewness = max(float(cubed_gram.sum()) / max(float(abs(cubed_gram).sum()), MIN_DIVISOR), 0)
    # The effective rank (Σλ)²/Σλ² of the covariance, where Σλ = 1 and Σλ² is the mean of `squared_gram`.
    effective_rank = n_rows * (n_rows - 1) / max(float(squared_gram.sum()), MIN_DIVISOR)
    steepness = max(min(n_atoms, n_features) / effective_rank, 1)
    sparse_code_energy = _ENERGY_PER_SKEWNESS * skewness / n_atoms
    dense_code_energy = mean_overlap**4 * (_DENSE_CODE_ATOM_COUNT / n_atoms) ** 3 / n_atoms
    return float(sparse_code_energy + dense_code_energy + _ALIGNED_MEAN_ENERGY * steepness * alignment**4)
