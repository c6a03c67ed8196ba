"""The inputs and outputs of the coding kernels.

Kernels solve a normalized problem, in which the signal and every atom have unit norm. Atom j then has the
penalty lam·penalty_weights[j]·|w| + ½·ridge[j]·w². An omitted input is an empty array.
"""

import math
from typing import NamedTuple

import numpy as np

from .jit import jit_inline, jit_kernel
from .simd import broadcast_as, compare_greater, count_bits, disable_unrolling, keep_first_lanes, load16

# The problem types. LASSO has a fixed lam; MAX_ERROR, MAX_L1 and SUM_TO_ONE search for the lam that satisfies
# a bound.
LASSO, MAX_ERROR, MAX_L1, NNLS, SUM_TO_ONE = range(5)
# The status codes that a kernel returns.
PAUSED, SUPPORT_FULL, OUTPUT_FULL = range(3)
# The indices into `OutputBuffers.flags`.
INTERRUPTED, OUT_OF_RANGE = range(2)

MAX_MULTIPLICATIONS_PER_CALL = 2e9
"""A kernel returns after this many multiplications, about 0.1 s, so that Python can handle Ctrl-C."""
MAX_LAM = 1e30
"""The clipping limit of lam, which keeps thresholds finite in float32.

`MAX_LAM` represents any lam above λmax, and its reciprocal represents 0.
"""
MIN_CERTIFIED_LAM = 1e-6
"""The minimum lam at which float64 can resolve the lasso's duality gap to the default tolerance."""
_MAX_FLOAT32_NORM = 1e30
"""The maximum signal norm for float32 products, eight orders of magnitude below float32's overflow."""


class AtomArrays(NamedTuple):
    """The dictionary, in the layouts that the kernels read."""

    rows: np.ndarray  # the unnormalized atoms, zero-padded
    inverse_norms: np.ndarray  # 1/norm, or 0 for a zero atom
    panels: np.ndarray  # the unit atoms as columns, for matrix products; optional
    gram: np.ndarray  # the Gram matrix of the unit atoms; optional


class PenaltyArrays(NamedTuple):
    """The penalty of the normalized problem, and the lasso solver's options."""

    penalty_weights: np.ndarray  # each atom's ℓ1 penalty, as a multiple of lam
    ridge: np.ndarray
    unpenalized_indices: np.ndarray  # the indices of the atoms whose penalty weight is zero
    alpha: float  # a signal's lam is alpha divided by its norm
    negation_factor: float  # −1, or 1 for non-negative codes: max(c, negation_factor·c) is |c| or c
    tol: float
    epsilon: float  # the machine epsilon of the working precision
    problem_type: int
    gap_safe: bool
    input_epsilon: float = 0.0  # the input's machine epsilon, if the working precision is higher
    gram_rule: int = -1  # the static rule of `safe_regions` to evaluate from the Gram matrix, or −1


class SignalArrays(NamedTuple):
    """A batch of signals, with one row or entry per signal in each field."""

    rows: np.ndarray  # the signals, with zeros at unobserved entries
    norm: np.ndarray
    observed: np.ndarray
    bound: np.ndarray  # the bound on the normalized residual norm or ℓ1 norm


class OmpStoppingCriteria(NamedTuple):
    """OMP's stopping criteria, and the conditions under which an atom is eligible."""

    n_nonzero: int
    epsilon: float  # the machine epsilon of the working precision
    dependence_threshold: float  # an atom with a smaller orthogonal_sq_norm counts as linearly dependent
    min_correlation: float  # −inf, or 0 for non-negative codes


class CodeArrays(NamedTuple):
    """Sparse codes. Code i has `nnz[i]` entries in `indices` and `data`, starting at `offsets[i]`."""

    offsets: np.ndarray
    nnz: np.ndarray
    indices: np.ndarray
    data: np.ndarray


class SurvivorBitmap(NamedTuple):
    """The atoms that a static screening rule retains for each signal."""

    bits: np.ndarray  # uint64, of shape (ceil(n_signals/64), n_atoms)
    bit_index: np.ndarray  # for each signal, 64·(row of `bits`) + bit position


class ReportArrays(NamedTuple):
    """The solver's diagnostics, with one entry per signal of the batch."""

    residual_norm: np.ndarray
    converged: np.ndarray
    gap: np.ndarray
    n_screened: np.ndarray
    lam: np.ndarray  # for a constrained problem: the initial lam on input, and the final lam on output


class OutputBuffers(NamedTuple):
    """The CSR buffers to which a kernel appends the codes of consecutive signals."""

    indptr: np.ndarray  # entry i + 1 receives the nnz of code i; the caller takes the cumulative sum
    indices: np.ndarray
    data: np.ndarray
    flags: np.ndarray


@jit_inline
def compute_lam(alpha: float, norm: float) -> float:
    """Return the normalized penalty weight alpha/norm, clipped to [1/MAX_LAM, MAX_LAM]."""
    return max(min(alpha / norm, MAX_LAM), 1 / MAX_LAM)


@jit_inline
def get_data_epsilon(penalty: PenaltyArrays) -> float:
    """Return the larger of the machine epsilons of the input and of the working precision."""
    return max(penalty.epsilon, penalty.input_epsilon)


@jit_inline
def is_safe_in_float32(norm: float) -> bool:
    """Return whether float32 products with a signal of this `norm` neither overflow nor underflow."""
    return norm == 0 or 1 / _MAX_FLOAT32_NORM < norm < _MAX_FLOAT32_NORM


@jit_inline
def is_survivor(survivors: SurvivorBitmap, row: int, atom: int) -> bool:
    """Return whether static screening retains `atom` for the signal `row`."""
    bit_index = survivors.bit_index[row]
    return survivors.bits[bit_index >> 6, atom] >> np.uint64(bit_index & 63) & np.uint64(1) != 0


@jit_inline
def compute_index_mask(n_indices: int) -> int:
    """Return a bitmask of at least four low bits that can represent any index below `n_indices`."""
    mask = 15
    while mask < n_indices - 1:
        mask = 2 * mask + 1
    return mask


@jit_inline
def round_to_float32(coefficient: float, output_scale: float) -> float:
    """Return a normalized `coefficient` with the error of storing coefficient·output_scale in float32."""
    return np.float64(np.float32(coefficient * output_scale)) / output_scale


@jit_inline
def write_code(
    out: OutputBuffers,
    n_entries: int,
    support: np.ndarray,
    coefficients: np.ndarray,
    nnz: int,
    inverse_norms: np.ndarray,
    signal_norm: float,
) -> None:
    """Append a normalized code to `out` at `n_entries`, in the input's units and sorted by atom index."""
    for i in range(nnz):
        rank = 0
        for start in range(0, nnz, 16):
            disable_unrolling()
            indices = keep_first_lanes(load16(support, start), nnz - start, support[i])
            rank += count_bits(compare_greater(broadcast_as(support[i], indices), indices))
        entry = np.uint64(n_entries + rank)
        out.indices[entry] = support[i]
        out.data[entry] = coefficients[i] * (inverse_norms[support[i]] * signal_norm)
        if not 0 < abs(out.data[entry]) < math.inf:
            out.flags[OUT_OF_RANGE] = 1


@jit_kernel
def copy_codes(codes: CodeArrays, target_offsets: np.ndarray, indices: np.ndarray, data: np.ndarray) -> None:
    """Copy code i into `indices` and `data` at `target_offsets[i]`."""
    for i in range(len(target_offsets)):
        for offset in range(codes.nnz[i]):
            source_index, target_index = (
                np.uint64(codes.offsets[i] + offset),
                np.uint64(target_offsets[i] + offset),
            )
            indices[target_index] = codes.indices[source_index]
            data[target_index] = codes.data[source_index]
