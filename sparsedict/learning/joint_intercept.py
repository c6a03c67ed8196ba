"""The intercept under non-negative codes, which is estimated jointly with a pilot dictionary.

The mean signal is the intercept plus the mean code times the atoms. Subtracting the whole mean rotates each
of n atoms by about 1/√n radians. The method of optimal directions (MOD) separates the two terms. Its update
solves for the atoms and the intercept simultaneously, since a shift of the intercept nearly cancels a
rotation of the atoms, and alternating updates would converge slowly.

Pilot dictionaries also decide whether a dictionary of non-negative atoms has an atom for the offset.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._parallel import limit_blas_threads
from ..coding.registry import make_coder
from ..models.dictionary import Dictionary
from ..problems.signals import Signals
from .conditioning import apply_robust_weights
from .initialization import make_initial_atoms, make_unit_atoms
from .penalty import estimate_min_alpha
from .span_reduction import encode_in_span
from .training_set import TrainingSet

_MAX_PILOT_ATOMS = 32
"""The maximum `n_atoms` for which a pilot dictionary is learned.

With more atoms, subtracting the codes' mean rotates an atom only by an angle whose cosine exceeds 0.98.
"""
_MAX_COMPARED_ATOMS = 64
"""Bounds the cost of `is_offset_atom_beneficial`, whose codes are dense if the offset is large."""
_MIN_POSITIVE_CODE_OBJECTIVE_RATIO = 1.3
"""An offset atom must divide the objective by this ratio. It rarely does so for a mixture without offset."""
_MIN_SIGNED_CODE_OBJECTIVE_RATIO = 1.4
"""The required ratio for signed codes, which are sparser after subtracting the mean of a mixture."""
_PILOT_SAMPLE_SIZE = 1024
"""Provides at least 32 signals per atom of the pilot dictionary in `refine_intercept`."""
_PILOT_STEPS = 32
"""The number of MOD updates of the pilot dictionary."""
_WARM_UP_STEPS = 16
"""The number of initial steps with a fixed intercept, which codes on the initial atoms cannot determine."""
_INTERCEPT_DAMPING = 0.3
"""The Levenberg-Marquardt damping of the intercept, which is collinear with codes of constant sum."""
_PILOT_ALPHA_RATIO = 2
"""The ratio of the pilot's alpha to the minimum default alpha. Sparser codes have more accurate supports."""
_NONZERO_PENALTY = 4
"""The penalty per non-zero in units of alpha², which rejects an intercept that makes the codes dense."""
_GRAM_RIDGE = 1e-3
"""Keeps the Gram matrix of a support invertible if its atoms are linearly dependent."""


class _PilotFit(NamedTuple):
    """The best iterate of a pilot dictionary, in units of the largest norm of the centered sample."""

    objective: float
    intercept_shift: np.ndarray


def refine_intercept(
    training_set: TrainingSet, intercept: np.ndarray, n_atoms: int, *, positive_atoms: bool, robust: bool
) -> np.ndarray:
    """Return the intercept that fits `training_set` with non-negative codes, starting from `intercept`."""
    if n_atoms > _MAX_PILOT_ATOMS:
        return intercept
    if (sample := _draw_pilot_sample(training_set, intercept, n_atoms, robust)) is None:
        return intercept
    pilot_fit = _fit_pilot(sample, n_atoms, positive_codes=True, positive_atoms=positive_atoms)
    return np.asarray(intercept + float(sample.norms.max()) * pilot_fit.intercept_shift)


def is_offset_atom_beneficial(
    training_set: TrainingSet, offset: np.ndarray, n_atoms: int, *, positive_codes: bool
) -> bool:
    """Return whether `offset` and ``n_atoms - 1`` non-negative atoms fit better than `n_atoms` atoms alone.

    The mean of a dense mixture resembles an offset, but an offset atom would then displace a component. The
    result is False if no pilot dictionaries can be learned.
    """
    if not 1 < n_atoms <= _MAX_COMPARED_ATOMS:
        return False
    if (sample := _draw_pilot_sample(training_set, offset, n_atoms, robust=True)) is None:
        return False
    fit_pilot = functools.partial(_fit_pilot, sample, positive_codes=positive_codes, positive_atoms=True)
    uncentered_objective = fit_pilot(n_atoms, restored_offset=offset).objective
    min_ratio = _MIN_POSITIVE_CODE_OBJECTIVE_RATIO if positive_codes else _MIN_SIGNED_CODE_OBJECTIVE_RATIO
    return min_ratio * fit_pilot(n_atoms - 1).objective < uncentered_objective


def _draw_pilot_sample(
    training_set: TrainingSet, center: np.ndarray, n_atoms: int, robust: bool
) -> TrainingSet | None:
    """Return a sample of `training_set` minus `center`, or None if it is too small or all zero."""
    sample_indices = training_set.sample_indices(_PILOT_SAMPLE_SIZE, np.random.default_rng(0))
    sample = training_set.select_signals(sample_indices).subtract_center(center)
    if len(sample) <= 2 * n_atoms or not sample.norms.any():
        return None
    return apply_robust_weights(sample, n_atoms) if robust else sample


def _fit_pilot(
    sample: TrainingSet,
    n_atoms: int,
    *,
    positive_codes: bool,
    positive_atoms: bool,
    restored_offset: np.ndarray | None = None,
) -> _PilotFit:
    """Fit `n_atoms` atoms and an intercept to `sample`, or only atoms to `sample` plus `restored_offset`."""
    signal_scale, signals, rng = float(sample.norms.max()), sample[:], np.random.default_rng(0)
    robust_scales = np.ones(len(sample)) if sample.scales is None else sample.scales
    observed_weights = 1.0 if signals.observed is None else signals.observed
    alpha = _PILOT_ALPHA_RATIO * estimate_min_alpha(sample, n_atoms) / signal_scale
    coder = make_coder(alpha=alpha, positive=positive_codes)
    rows = signals.rows.astype(np.float64) / signal_scale
    if restored_offset is None:
        intercept_shift, initialization_set = np.zeros(sample.n_features), sample
    else:
        intercept_shift = -restored_offset / signal_scale
        initialization_set = apply_robust_weights(sample.subtract_center(-restored_offset), n_atoms)
    atoms = make_initial_atoms(initialization_set, n_atoms, 0, positive=positive_atoms).astype(np.float64)
    best_fit = _PilotFit(np.inf, intercept_shift)
    with limit_blas_threads():
        for step in range(_PILOT_STEPS):
            centered_rows = (rows - np.outer(robust_scales, intercept_shift)) * observed_weights
            batch = Signals(centered_rows, signals.observed)
            codes = encode_in_span(coder, batch, Dictionary(atoms), sample.n_threads).codes.toarray()
            codes = _debias_codes(codes, atoms, alpha)
            residuals = (centered_rows - codes @ atoms) * observed_weights
            # MOD does not decrease this ℓ0-penalized objective monotonically, so the best iterate is kept.
            objective = np.square(residuals).sum() + _NONZERO_PENALTY * alpha**2 * np.count_nonzero(codes)
            if objective < best_fit.objective:
                best_fit = _PilotFit(float(objective), intercept_shift)
            updates_intercept = restored_offset is None and step >= _WARM_UP_STEPS
            design_matrix = np.column_stack([codes, robust_scales * updates_intercept])
            normal_matrix = design_matrix.T @ design_matrix
            normal_matrix[-1, -1] *= 1 + _INTERCEPT_DAMPING
            increments = np.linalg.lstsq(normal_matrix, design_matrix.T @ residuals)[0]
            atoms = make_unit_atoms(atoms + increments[:-1], positive_atoms, rng)
            intercept_shift = intercept_shift + increments[-1]
    return best_fit


def _debias_codes(codes: np.ndarray, atoms: np.ndarray, alpha: float) -> np.ndarray:
    """Return the least-squares coefficients on the supports of the lasso `codes`."""
    support_indices = np.argsort(-abs(codes), axis=1)[:, : np.count_nonzero(codes, axis=1).max()]
    coefficients = np.take_along_axis(codes, support_indices, axis=1)
    is_active = (coefficients != 0)[:, :, None]
    support_grams = (atoms @ atoms.T)[support_indices[:, :, None], support_indices[:, None, :]]
    support_grams = support_grams * (is_active & is_active.mT) + _GRAM_RIDGE * np.eye(is_active.shape[1])
    coefficients += np.linalg.solve(support_grams, alpha * np.sign(coefficients)[:, :, None])[:, :, 0]
    debiased_codes = np.zeros_like(codes)
    np.put_along_axis(debiased_codes, support_indices, coefficients, axis=1)
    return debiased_codes
