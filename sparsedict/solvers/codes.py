"""Conversion of sparse codes between the kernels' arrays and SciPy's CSR format."""

import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays import as_readonly, make_empty_placeholder
from .._kernels.problem import CodeArrays, copy_codes

MAX_INT32_ENTRIES = 2**31 - 1
"""The maximum nnz for an int32 `indptr`; a larger nnz requires int64."""
_EMPTY_CSR_ATTRIBUTES = vars(csr_array((1, 1)))


class CsrCodes(NamedTuple):
    """The codes of consecutive signals in CSR form."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    is_in_range: bool = True  # False if a coefficient may have overflowed, or underflowed to zero

    @classmethod
    def from_scipy(cls, codes: csr_array, is_in_range: bool = True) -> CsrCodes:
        return cls(codes.indptr, codes.indices.astype(np.int32, copy=False), codes.data, is_in_range)

    def to_scipy(self, n_atoms: int) -> csr_array:
        """Return a canonical CSR array. Raise ValueError if a coefficient has overflowed."""
        codes_shape = (len(self.indptr) - 1, n_atoms)
        if self.is_in_range and self.indptr.itemsize == 4:
            # Bypass `csr_array.__init__`, which is slower than encoding one signal. This is the only use of
            # SciPy's private attributes; a test checks equivalence with the constructor.
            codes = csr_array.__new__(csr_array)
            codes.__dict__ = attributes = _EMPTY_CSR_ATTRIBUTES.copy()
            attributes["indptr"], attributes["indices"], attributes["data"], _ = self
            attributes["_shape"] = codes_shape
            return codes
        if not np.isfinite(self.data).all():
            raise ValueError(f"the codes overflow {self.data.dtype}: X is too large relative to the atoms")
        codes = csr_array((self.data, self.indices, self.indptr), shape=codes_shape)
        codes.eliminate_zeros()
        return codes

    def view_rows(self, row_indices: slice | np.ndarray = slice(None)) -> CodeArrays:
        """Return the codes of `row_indices` in the kernels' format, without copying the entries."""
        row_offsets = self.indptr[:-1][row_indices].astype(np.int64)
        return CodeArrays(
            as_readonly(row_offsets),
            as_readonly(self.indptr[1:][row_indices] - row_offsets),
            as_readonly(self.indices),
            as_readonly(self.data),
        )

    def take_rows(self, row_indices: np.ndarray) -> CsrCodes:
        """Return a copy of the codes of `row_indices`."""
        return merge_codes([(np.arange(len(row_indices)), self.view_rows(row_indices))], self.is_in_range)

    def replace_rows(self, row_indices: np.ndarray, replacement_codes: CsrCodes) -> CsrCodes:
        """Return the codes with `replacement_codes` at the sorted indices `row_indices`."""
        if len(row_indices) == len(self.indptr) - 1:
            return replacement_codes
        retained_row_indices = np.delete(np.arange(len(self.indptr) - 1), row_indices)
        code_blocks = [
            (retained_row_indices, self.view_rows(retained_row_indices)),
            (row_indices, replacement_codes.view_rows()),
        ]
        return merge_codes(code_blocks, self.is_in_range and replacement_codes.is_in_range)


def merge_codes(code_blocks: list[tuple[np.ndarray, CodeArrays]], is_in_range: bool) -> CsrCodes:
    """Assemble `(row_indices, codes)` blocks that together cover every row once."""
    row_nnz = np.zeros(1 + sum(len(row_indices) for row_indices, _ in code_blocks), np.int64)
    for row_indices, codes in code_blocks:
        row_nnz[1:][row_indices] = codes.nnz
    indptr = np.cumsum(row_nnz)
    atom_indices, coefficients = (
        np.empty(indptr[-1], np.int32),
        np.empty(indptr[-1], code_blocks[0][1].data.dtype),
    )
    for row_indices, codes in code_blocks:
        copy_codes(codes, indptr[row_indices], atom_indices, coefficients)
    return CsrCodes(
        indptr.astype(np.int32) if len(coefficients) <= MAX_INT32_ENTRIES else indptr,
        atom_indices,
        coefficients,
        is_in_range,
    )


@functools.cache
def make_cold_start(dtype: np.dtype) -> CodeArrays:
    """Return the placeholder that specifies a cold start (all-zero initial codes)."""
    return CodeArrays(
        make_empty_placeholder(1, np.int64),
        make_empty_placeholder(1, np.int64),
        make_empty_placeholder(1, np.int32),
        make_empty_placeholder(1, dtype),
    )
