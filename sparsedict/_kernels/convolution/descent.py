"""Coordinate descent with Nesterov momentum on a tile's working set.

Updates are applied to the residual, not through a Gram matrix: an atom covers a few SIMD vectors of the
residual, whereas its Gram row has hundreds of scattered entries.
"""

from typing import Any, NamedTuple

import numpy as np

from ..jit import jit_function, jit_inline, jit_single_caller
from ..simd import compute_maximum, load_scalar, pop_lowest_bit
from .atoms import (
    TileGeometry,
    Triple,
    add_atom,
    add_masked_atom,
    compute_observed_energy,
    correlate_atom,
    locate_atom,
    make_key,
)
from .correlation import CorrelationMaxima

_RESTART_RATIO = 1.5
"""Momentum restarts when the KKT violation exceeds its running minimum by this factor."""
_MIN_CURVATURE = 1e-30
"""The lower bound of an atom's observed energy, which prevents division by zero in float32."""


class NormalizedFilters(NamedTuple):
    """Unit-norm filters, and the penalty that corresponds to them."""

    segments: np.ndarray
    segment_offsets: np.ndarray
    norm: np.ndarray
    """Each filter's norm before normalization."""
    threshold: np.ndarray
    """Each filter's soft threshold, `alpha / norm`."""
    negation_factor: float
    """−1 for signed codes and 1 for non-negative codes: alpha bounds `max(c, negation_factor * c)`."""
    alpha: float
    alias_offsets: np.ndarray
    """If the tile spans a whole period, the offsets at which its buffer repeats the same samples."""
    alias_masks: np.ndarray
    """For each position, a bit mask of the `alias_offsets` at which its atom overlaps the buffer."""


class TileWorkingSet(NamedTuple):
    """The atoms that coordinate descent updates, as parallel arrays, and the state of the momentum."""

    offset: np.ndarray
    filter_index: np.ndarray
    coefficient: np.ndarray
    previous_coefficient: np.ndarray
    """The coefficients after the previous sweep."""
    previous_residual: np.ndarray


class TileDescentSettings(NamedTuple):
    """The stopping criteria and the candidate selection for one update of a tile."""

    tolerance: float
    """A tile whose KKT violation is at most `tolerance * alpha` is not updated."""
    reduction: float
    """Descent stops at this fraction of the initial KKT violation."""
    max_sweeps: int
    cell_shape: Triple
    """At most one atom per cell of this shape enters the working set."""


@jit_single_caller
def _load_support(
    keys: np.ndarray,
    coefficients: np.ndarray,
    coefficient_scale: float,
    geometry: TileGeometry,
    filters: NormalizedFilters,
    maxima: CorrelationMaxima,
    working_set: TileWorkingSet,
) -> None:
    """Initialize `working_set` with the atoms `keys`, rescaling `coefficients` for unit-norm filters."""
    for i in range(len(keys)):
        offset, filter_index = locate_atom(keys[i], geometry)
        working_set.offset[i], working_set.filter_index[i] = offset, filter_index
        working_set.coefficient[i] = coefficients[i] / coefficient_scale * filters.norm[filter_index]
        if maxima.filter_index[offset] == filter_index:
            maxima.correlation[offset] = 0  # Prevents _add_candidates from adding a duplicate.


@jit_single_caller
def _compute_slackness(
    filters: NormalizedFilters, residual: np.ndarray, working_set: TileWorkingSet, n_atoms: int
) -> float:
    """Return the complementary slackness violation of the support, relative to its l1 penalty."""
    penalty = correlation_sum = 0.0
    for i in range(n_atoms):
        filter_index, coefficient = working_set.filter_index[i], working_set.coefficient[i]
        penalty += abs(coefficient) * filters.threshold[filter_index]
        correlation_sum += coefficient * correlate_atom(
            filters.segments, filter_index, filters.segment_offsets, residual, working_set.offset[i]
        )
    return 1 - correlation_sum / penalty if penalty > 0 else 0.0


@jit_single_caller
def _add_candidates(
    maxima: CorrelationMaxima,
    min_correlation: float,
    geometry: TileGeometry,
    cell_shape: Triple,
    working_set: TileWorkingSet,
    n_atoms: int,
) -> int:
    """Append each cell's maximal atom above `min_correlation` to `working_set`, and return its new size."""
    shape, stride = geometry.shape, geometry.stride
    for z0 in range(0, shape[0], cell_shape[0]):
        for y0 in range(0, shape[1], cell_shape[1]):
            for x0 in range(0, shape[2], cell_shape[2]):
                max_correlation, best_offset = min_correlation, -1
                for z in range(z0, min(z0 + cell_shape[0], shape[0])):
                    for y in range(y0, min(y0 + cell_shape[1], shape[1])):
                        row_start = z * stride[0] + y * stride[1]
                        for offset in range(row_start + x0, row_start + min(x0 + cell_shape[2], shape[2])):
                            correlation = load_scalar(maxima.correlation, offset)
                            best_offset = offset if correlation > max_correlation else best_offset
                            max_correlation = compute_maximum(max_correlation, correlation)
                if best_offset >= 0:
                    working_set.offset[n_atoms] = best_offset
                    working_set.filter_index[n_atoms] = int(maxima.filter_index[best_offset])
                    working_set.coefficient[n_atoms] = 0
                    n_atoms += 1
    return n_atoms


@jit_single_caller
def _shuffle_working_set(working_set: TileWorkingSet, n_atoms: int) -> None:
    """Apply a Fisher–Yates shuffle, driven by a linear congruential generator seeded with `n_atoms`.

    Consecutive atoms then rarely overlap, which permits instruction-level parallelism between updates.
    """
    offsets, indices, coefficients = working_set.offset, working_set.filter_index, working_set.coefficient
    rng_state = n_atoms
    for i in range(n_atoms - 1, 0, -1):
        rng_state = (rng_state * 1103515245 + 12345) & 0x7FFFFFFF
        j = (rng_state * (i + 1)) >> 31
        offsets[i], offsets[j] = offsets[j], offsets[i]
        indices[i], indices[j] = indices[j], indices[i]
        coefficients[i], coefficients[j] = coefficients[j], coefficients[i]


@jit_inline
def _add_to_residual(
    filters: NormalizedFilters,
    filter_index: int,
    coefficient: float,
    residual: np.ndarray,
    offset: int,
    mask: np.ndarray | None,
) -> None:
    """Add `coefficient` times filter `filter_index` to the observed samples of `residual` at `offset`."""
    segments, segment_offsets = filters.segments, filters.segment_offsets
    if mask is None:
        add_atom(segments, filter_index, segment_offsets, coefficient, residual, offset)
    else:
        add_masked_atom(segments, filter_index, segment_offsets, coefficient, residual, offset, mask)


@jit_inline
def _sweep_coordinates(
    filters: NormalizedFilters,
    residual: np.ndarray,
    mask: np.ndarray | None,
    working_set: TileWorkingSet,
    n_atoms: int,
    symmetric: bool,
) -> float:
    """Minimize over each coefficient in turn, and return the maximum KKT violation relative to alpha.

    If `symmetric`, a backward sweep follows the forward sweep. The curvature of a coordinate is the observed
    energy of its atom. If `mask` is None, the curvature is the constant 1, which the compiler eliminates.
    """
    segments, segment_offsets = filters.segments, filters.segment_offsets
    violation = residual.dtype.type(0)
    for step in range(2 * n_atoms - 1 if symmetric else n_atoms):
        i = min(step, 2 * n_atoms - 2 - step)
        filter_index, offset = load_scalar(working_set.filter_index, i), load_scalar(working_set.offset, i)
        old_value, curvature = load_scalar(working_set.coefficient, i), residual.dtype.type(1)
        if mask is not None:
            observed_energy = compute_observed_energy(segments, filter_index, segment_offsets, mask, offset)
            curvature = compute_maximum(observed_energy, _MIN_CURVATURE)
        correlation = correlate_atom(segments, filter_index, segment_offsets, residual, offset)
        unpenalized = curvature * old_value + correlation
        threshold = load_scalar(filters.threshold, filter_index)
        new_value = compute_maximum(unpenalized - threshold, 0)
        if filters.negation_factor < 0:
            new_value -= compute_maximum(-unpenalized - threshold, 0)
        new_value /= curvature
        if new_value != old_value:
            working_set.coefficient[i] = new_value
            decrement = old_value - new_value
            gradient_change = abs(decrement) * curvature * load_scalar(filters.norm, filter_index)
            violation = compute_maximum(violation, gradient_change)
            _add_to_residual(filters, filter_index, decrement, residual, offset, mask)
            alias_mask = np.uint64(
                load_scalar(filters.alias_masks, offset) if len(filters.alias_masks) else 0
            )
            while alias_mask:
                j, alias_mask = pop_lowest_bit(alias_mask)
                alias_offset = offset + filters.alias_offsets[j]
                _add_to_residual(filters, filter_index, decrement, residual, alias_offset, mask)
    return violation / filters.alpha


@jit_function
def _sweep_masked_coordinates(
    filters: NormalizedFilters,
    residual: np.ndarray,
    mask: np.ndarray,
    working_set: TileWorkingSet,
    n_atoms: int,
    symmetric: bool,
) -> float:
    """Run `_sweep_coordinates` with `mask`, not inlined, to avoid register spills in the unmasked loop."""
    return _sweep_coordinates(filters, residual, mask, working_set, n_atoms, symmetric)


@jit_inline
def _apply_momentum(values: np.ndarray, previous_values: np.ndarray, n_values: int, momentum: float) -> None:
    """Extrapolate `values` away from `previous_values`, and save the original values in `previous_values`."""
    factor = values.dtype.type(momentum)
    for i in range(n_values):
        value = values[i]
        values[i] = value + factor * (value - previous_values[i])
        previous_values[i] = value


@jit_single_caller
def _run_descent(
    filters: NormalizedFilters,
    residual: np.ndarray,
    mask: np.ndarray,
    working_set: TileWorkingSet,
    n_atoms: int,
    target_violation: float,
    max_sweeps: int,
) -> None:
    """Run sweeps with Nesterov momentum until the KKT violation is at most `target_violation`."""
    sweeps_since_restart, min_violation, symmetric = 0, np.inf, False
    for sweep in range(1, max_sweeps + 1):
        if len(mask):
            violation = _sweep_masked_coordinates(filters, residual, mask, working_set, n_atoms, symmetric)
        else:
            violation = _sweep_coordinates(filters, residual, None, working_set, n_atoms, symmetric)
        if violation <= target_violation or sweep == max_sweeps:
            return
        if violation > _RESTART_RATIO * min_violation:
            # With momentum, forward-only sweeps can enter a limit cycle, which symmetric sweeps prevent.
            sweeps_since_restart, min_violation, symmetric = 0, violation, True
        min_violation = min(min_violation, violation)
        momentum = sweeps_since_restart / (sweeps_since_restart + 3)
        # The residual is affine in the coefficients, so the same extrapolation applies to both.
        _apply_momentum(working_set.coefficient, working_set.previous_coefficient, n_atoms, momentum)
        _apply_momentum(residual, working_set.previous_residual, len(residual), momentum)
        sweeps_since_restart += 1


@jit_single_caller
def update_coefficients(
    keys: np.ndarray,
    coefficients: np.ndarray,
    coefficient_scale: float,
    geometry: TileGeometry,
    filters: NormalizedFilters,
    maxima: CorrelationMaxima,
    max_correlation: float,
    settings: TileDescentSettings,
    residual: np.ndarray,
    mask: np.ndarray,
    working_set: TileWorkingSet,
    new_keys: np.ndarray,
    new_coefficients: np.ndarray,
) -> Any:
    """Run coordinate descent on the support `keys` and the KKT violators in `maxima`.

    Return the initial KKT violation, and the number of entries written to `new_keys` and `new_coefficients`.
    That number is −1 if the violation is within `settings.tolerance`. `mask` has the layout of `residual`,
    and is 1 at observed samples and 0 elsewhere. It is empty if no sample is missing.
    """
    _load_support(keys, coefficients, coefficient_scale, geometry, filters, maxima, working_set)
    slackness = _compute_slackness(filters, residual, working_set, len(keys))
    violation = max(max_correlation / filters.alpha - 1, 0.0) + max(slackness, 0.0)
    if violation <= settings.tolerance:
        return violation, -1
    n_atoms = _add_candidates(maxima, filters.alpha, geometry, settings.cell_shape, working_set, len(keys))
    _shuffle_working_set(working_set, n_atoms)
    target_violation = settings.reduction * max(min(violation, 1.0), settings.tolerance)
    _run_descent(filters, residual, mask, working_set, n_atoms, target_violation, settings.max_sweeps)
    nnz = 0
    for i in range(n_atoms):
        filter_index, coefficient = working_set.filter_index[i], working_set.coefficient[i]
        if coefficient != 0:
            new_keys[nnz] = make_key(working_set.offset[i], filter_index, geometry)
            new_coefficients[nnz] = coefficient_scale * coefficient / filters.norm[filter_index]
            nnz += 1
    return violation, nnz
