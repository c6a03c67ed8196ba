"""The conversion of the block solver's coefficients to CSR codes of the input atoms."""

import numpy as np

from ..jit import jit_function
from ..problem import OutputBuffers
from ..simd import compare_nonzero, load16, load_scalar, pop_lowest_bit
from .arrays import BlockBasis
from .linear_algebra import store_scalar

_EVEN_BITS = np.uint64(0x5555)
"""The bitmask of the lanes with real parts, in a vector of 16 interleaved real and imaginary parts."""


@jit_function
def write_codes(
    basis: BlockBasis,
    atom_indices: np.ndarray,
    coefficients: np.ndarray,
    signal_norm: float,
    dense_code: np.ndarray,
    out: OutputBuffers,
    n_entries: int,
    signal_nnz: np.ndarray,
) -> int:
    """Append the codes of one problem to `out` at `n_entries`, and return the new number of entries.

    A complex coefficient occupies two entries of `out`, which have the same atom index.
    """
    n_parts = 1 + basis.is_complex
    for signal in range(len(coefficients) // basis.columns_per_signal):
        for part in range(basis.columns_per_signal):
            column_coefficients = coefficients[signal * basis.columns_per_signal + part]
            for i in range(len(atom_indices)):
                atom, coefficient = atom_indices[i], column_coefficients[i] * signal_norm
                entry, stop = load_scalar(basis.indptr, atom), load_scalar(basis.indptr, atom + 1)
                while entry < stop:
                    offset = load_scalar(basis.indices, entry) * basis.columns_per_signal + part
                    dense_code[np.uint64(offset)] += coefficient * load_scalar(basis.data, entry)
                    entry += 1
        first_entry = n_entries
        for start in range(0, len(dense_code), 16):
            nonzero_bits = compare_nonzero(load16(dense_code, start))
            if basis.is_complex:
                real_bits = (nonzero_bits | nonzero_bits >> np.uint64(1)) & _EVEN_BITS
                nonzero_bits = real_bits | real_bits << np.uint64(1)
            while nonzero_bits:
                lane, nonzero_bits = pop_lowest_bit(nonzero_bits)
                store_scalar(out.indices, n_entries, (start + lane) >> (n_parts - 1))
                store_scalar(out.data, n_entries, load_scalar(dense_code, start + lane))
                store_scalar(dense_code, start + lane, 0.0)
                n_entries += 1
        signal_nnz[signal] = (n_entries - first_entry) // n_parts
    return n_entries
