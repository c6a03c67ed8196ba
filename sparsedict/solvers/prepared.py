"""Atoms in the layouts that kernels read. Each layout is built on first use and then cached."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
from scipy.sparse import csr_array

from .. import _checks
from .._arrays import (
    as_contiguous,
    as_readonly,
    make_aligned_empty,
    make_aligned_zeros,
    make_empty_placeholder,
    round_up,
    view_as_real,
)
from .._kernels import products
from .._kernels.problem import AtomArrays
from .._kernels.quantization import INT8_BIAS, Int8Panels, QuantizedRows, quantize_rows
from .._kernels.simd import ATOM_ALIGNMENT, FEATURE_ALIGNMENT, PANEL_BYTES
from .._parallel import count_tasks, make_slices, map_even_slices, parallel_map
from .._rows import get_csr_arrays

NO_INT8_PANELS = Int8Panels(
    make_empty_placeholder(3, np.int32),
    make_empty_placeholder(1, np.float32),
    make_empty_placeholder(1, np.float32),
    0.0,
)

_GRAM_BLOCK_SIZE = ATOM_ALIGNMENT
"""The number of Gram rows per task. Rounding depends on it, so it is the same for every thread count."""
_MULTIPLICATIONS_PER_ELEMENT_COST = 8
"""The number of matrix-product multiplications that cost as much as one element of a pass over memory."""
_PACKING_PASS_COUNT = 3
"""The cost of quantizing or packing an array, in passes over its elements."""


def allocate_quantized_rows(
    n_rows: int, n_features: int, is_int8: bool, should_clear: bool = True
) -> QuantizedRows:
    """Allocate rows of int8 or int16 values, zero if `should_clear`, with their quantization parameters."""
    row_bytes = round_up(n_features if is_int8 else 2 * n_features, 4 * FEATURE_ALIGNMENT)
    quantized_values = (make_aligned_zeros if should_clear else make_aligned_empty)(
        (n_rows, row_bytes), np.int8
    )
    quantization_steps, quantization_errors, tail_norm = np.zeros((3, n_rows), np.float32)
    return QuantizedRows(
        quantized_values,
        quantized_values.view(np.int32),
        quantization_steps,
        quantization_errors,
        np.zeros((n_rows, 1 + row_bytes // (4 * FEATURE_ALIGNMENT)), np.int32),
        tail_norm,
    )


def quantize_unit_rows(
    padded_vectors: np.ndarray, inverse_norms: np.ndarray, is_int8: bool, n_threads: int, bias: int = 0
) -> QuantizedRows:
    """Scale the rows of `padded_vectors` to unit norm, and quantize them to int8 or int16."""
    out = allocate_quantized_rows(len(padded_vectors), padded_vectors.shape[1], is_int8, should_clear=False)
    padded_vectors, inverse_norms = as_readonly(padded_vectors), as_readonly(inverse_norms)

    def quantize_block(row_slice: slice) -> None:
        out.integers[row_slice] = 0
        quantize_rows(padded_vectors, inverse_norms, row_slice.start, row_slice.stop, is_int8, bias, out)

    n_rows, n_features = padded_vectors.shape
    map_even_slices(quantize_block, n_rows, _PACKING_PASS_COUNT * n_features, n_threads)
    return out


def pack_panels(rows: np.ndarray, scales: np.ndarray, n_features: int, n_threads: int) -> np.ndarray:
    """Return the first `n_features` of `rows` as the columns of panels, multiplied by `scales` unless empty.

    The columns are padded with zeros to a multiple of `ATOM_ALIGNMENT`.
    """
    n_lanes = PANEL_BYTES // rows.itemsize
    panel_count = round_up(len(rows), ATOM_ALIGNMENT) // n_lanes
    panels = make_aligned_empty((panel_count, n_features, n_lanes), rows.dtype)
    panels[len(rows) // n_lanes :] = 0

    def pack_block(panel_slice: slice) -> None:
        row_slice = slice(panel_slice.start * n_lanes, panel_slice.stop * n_lanes)
        products.pack_panels(rows[row_slice], scales[row_slice], panels[panel_slice])

    map_even_slices(pack_block, panel_count, _PACKING_PASS_COUNT * n_features * n_lanes, n_threads)
    return as_readonly(panels)


class AtomCache:
    """A read-only copy of a model's atoms, which caches their `PreparedAtoms` in each precision.

    Coders find a model's `AtomCache` in its attribute `atom_cache`.

    Parameters
    ----------
    atoms : ndarray of shape (n_atoms, n_features)
    n_unprojected_features : int, optional
        The feature count of raw signals, if `atoms` encode projected signals. Used in error messages.
    n_threads, borrow
        As in `PreparedAtoms`. Borrowed atoms must not be modified while the cache is in use.
    """

    def __init__(
        self,
        atoms: np.ndarray,
        n_unprojected_features: int | None = None,
        n_threads: int = 1,
        borrow: bool = False,
    ) -> None:
        dtype = _checks.get_working_dtype(atoms.dtype)
        prepared_atoms = PreparedAtoms(atoms, dtype, "atoms", n_threads, borrow)
        self.atoms = prepared_atoms.atoms
        self.n_unprojected_features = n_unprojected_features
        self._by_dtype = {prepared_atoms.dtype: prepared_atoms}

    def get_prepared(self, dtype: np.dtype) -> PreparedAtoms:
        """Return the atoms prepared in `dtype`."""
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = PreparedAtoms(self.atoms, dtype)
        return self._by_dtype[dtype]


class PreparedAtoms:
    """Atoms in one precision. `atoms` is copied unless `borrow` is set and `atoms` has the required layout.

    Complex atoms have `rows`, `atoms`, the norms, residuals and reconstructions, but no panels, Gram matrix
    or quantized layouts.

    Two threads may build the same layout concurrently. Their results are equal, so no lock is needed.

    Attributes
    ----------
    rows : ndarray
        The atoms, padded with zero features. `atoms` is the view without the padding.
    norms, inverse_norms : ndarray
        The inverse norm of a zero atom is 0.
    penalty_weights : ndarray
        Under an unweighted ℓ1 penalty, unit atom j has the weight ``penalty_weights[j] * weight_scale``.
    arrays : AtomArrays
        The kernels' view, without panels or a Gram matrix.
    """

    def __init__(
        self, atoms: np.ndarray, dtype: np.dtype, name: str = "D", n_threads: int = 1, borrow: bool = False
    ) -> None:
        self.n_atoms, self.n_features = n_atoms, n_features = atoms.shape
        if n_atoms == 0:
            raise ValueError(f"{name} has no atoms: its shape is {atoms.shape}")
        is_aligned = n_features % FEATURE_ALIGNMENT == 0
        padded_atoms = (
            as_contiguous(atoms, dtype) if borrow and is_aligned else _pad_atoms(atoms, dtype, n_threads)
        )
        self.dtype, self.rows = dtype, as_readonly(padded_atoms)
        self.atoms = self.rows if is_aligned else self.rows[:, :n_features]
        atom_scales = np.empty((3, n_atoms))
        self.weight_scale = _compute_atom_scales(view_as_real(self.rows), atom_scales, n_threads)
        atom_scales.setflags(write=False)
        self.norms, self.inverse_norms, self.penalty_weights = atom_scales[0], atom_scales[1], atom_scales[2]
        if self.weight_scale != self.weight_scale:  # NaN
            _checks.check_finite_rows(self.norms, name)
        self.n_padded_atoms = round_up(n_atoms, ATOM_ALIGNMENT)
        self.arrays = AtomArrays(self.rows, self.inverse_norms, *_make_layout_placeholders(dtype))
        self._cache: dict[Hashable, Any] = {}

    def get_or_build[Value](self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the cached value for `key`, calling `build` on a cache miss."""
        if key not in self._cache:
            self._cache[key] = build()
        return cast(Value, self._cache[key])

    def get_unit_atoms(self, indices: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return the atoms at `indices`, scaled to unit norm."""
        return self.atoms[indices] * self.inverse_norms[indices, None].astype(self.dtype)

    def compute_residuals(self, signals: np.ndarray, codes: csr_array) -> np.ndarray:
        """Return ``signals - codes @ atoms``, with rows padded like the atoms'."""
        out = make_aligned_zeros((len(signals), self.rows.shape[1]), self.dtype)
        out[:, : self.n_features] = signals
        self._add_reconstructions(codes, -1.0, out)
        return out

    def reconstruct_signals(self, codes: csr_array) -> np.ndarray:
        """Return ``codes @ atoms``."""
        out = make_aligned_zeros((codes.shape[0], self.rows.shape[1]), self.dtype)
        self._add_reconstructions(codes, 1.0, out)
        return out[:, : self.n_features]

    def correlate_rows(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the products of contiguous `rows` with the unit atoms, in `n_padded_atoms` columns."""
        if out is None:
            out = make_aligned_zeros((len(rows), self.n_padded_atoms), self.dtype)
        products.correlate_rows(as_readonly(rows), self._get_panels(), out)
        return out

    def get_arrays_with_panels(self, n_threads: int = 1) -> AtomArrays:
        return AtomArrays(self.rows, self.inverse_norms, self._get_panels(n_threads), self.arrays.gram)

    def get_arrays_with_gram(self, n_threads: int) -> AtomArrays:
        return self._cache.get("gram") or self.get_or_build("gram", lambda: self._build_gram(n_threads))

    def get_quantized_atoms(self, is_int8: bool, n_threads: int) -> tuple[QuantizedRows, float]:
        """Return the quantized unit atoms, and an upper bound on their norms."""

        def quantize_atoms() -> tuple[QuantizedRows, float]:
            quantized_atoms = quantize_unit_rows(self.rows, self.inverse_norms, is_int8, n_threads, INT8_BIAS)
            return quantized_atoms, 1 + float(quantized_atoms.error.max())

        return self.get_or_build(("quantized", is_int8), quantize_atoms)

    def get_int8_panels(self, n_threads: int) -> Int8Panels:
        """Return the int8 unit atoms as the columns of panels."""

        def pack_int8_panels() -> Int8Panels:
            quantized_atoms, max_norm = self.get_quantized_atoms(True, n_threads)
            words, no_scales = quantized_atoms.words, make_empty_placeholder(1, np.float64)
            panels = pack_panels(words, no_scales, words.shape[1], n_threads)
            padded_parameters = np.zeros((2, self.n_padded_atoms), np.float32)
            padded_parameters[:, : self.n_atoms] = quantized_atoms.step, quantized_atoms.error
            quantization_steps, quantization_errors = as_readonly(padded_parameters)
            return Int8Panels(panels, quantization_steps, quantization_errors, max_norm)

        return self.get_or_build("int8_panels", pack_int8_panels)

    def _add_reconstructions(self, codes: csr_array, factor: float, out: np.ndarray) -> None:
        """Add ``factor * codes @ rows`` to `out`."""
        if self.dtype.kind == "c":
            out += factor * (codes @ self.rows)
        else:
            products.add_reconstructions(*get_csr_arrays(codes), self.rows, factor, out)

    def _get_panels(self, n_threads: int = 1) -> np.ndarray:
        """Return the unit atoms as the columns of panels, the packed operand of the matrix product."""
        return self.get_or_build(
            "panels", lambda: pack_panels(self.rows, self.inverse_norms, self.n_features, n_threads)
        )

    def _build_gram(self, n_threads: int) -> AtomArrays:
        panels, n_atoms = self._get_panels(n_threads), self.n_atoms
        gram = make_aligned_empty((self.n_padded_atoms,) * 2, self.dtype)
        gram[n_atoms:], gram[:, n_atoms:] = 0, 0
        inverse_norms = self.inverse_norms[:, None].astype(self.dtype)

        def compute_gram_block(row_slice: slice) -> None:
            """Compute the Gram rows `row_slice` up to the diagonal, and mirror them to the upper triangle."""
            lower_panels = panels[: -(-row_slice.stop // panels.shape[2])]
            unit_atoms = as_readonly(self.atoms[row_slice] * inverse_norms[row_slice])
            products.correlate_rows(unit_atoms, lower_panels, gram[row_slice])
            if row_slice.start:
                transpose_buffer = np.empty((FEATURE_ALIGNMENT, _GRAM_BLOCK_SIZE), self.dtype)
                aligned_stop = round_up(row_slice.stop, FEATURE_ALIGNMENT)
                products.mirror_rows(gram, row_slice.start, aligned_stop, transpose_buffer)

        n_multiplications = n_atoms * self.rows.size // 2
        n_threads = count_tasks(n_multiplications // _MULTIPLICATIONS_PER_ELEMENT_COST, n_threads)
        parallel_map(compute_gram_block, make_slices(n_atoms, _GRAM_BLOCK_SIZE)[::-1], n_threads)
        return AtomArrays(self.rows, self.inverse_norms, panels, as_readonly(gram))


@functools.cache
def _make_layout_placeholders(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return the empty `panels` and `gram` of an `AtomArrays` that has neither layout."""
    return make_empty_placeholder(3, dtype), make_empty_placeholder(2, dtype)


def _pad_atoms(atoms: np.ndarray, dtype: np.dtype, n_threads: int) -> np.ndarray:
    """Return a copy of `atoms` in `dtype`, zero-padded to a multiple of `FEATURE_ALIGNMENT` features."""
    n_atoms, n_features = atoms.shape
    padded_atoms = make_aligned_empty((n_atoms, round_up(n_features, FEATURE_ALIGNMENT)), dtype)

    def copy_block(row_slice: slice) -> None:
        padded_atoms[row_slice, n_features:] = 0
        np.copyto(padded_atoms[row_slice, :n_features], atoms[row_slice])

    map_even_slices(copy_block, n_atoms, n_features, n_threads)
    return padded_atoms


def _compute_atom_scales(rows: np.ndarray, atom_scales: np.ndarray, n_threads: int) -> float:
    """Run `products.compute_atom_scales` on threads. `atom_scales` has one row for each of its outputs."""
    if n_threads == 1 or count_tasks(rows.size, n_threads) == 1:
        return products.compute_atom_scales(rows, atom_scales[0], atom_scales[1], atom_scales[2])
    block_weight_scales = map_even_slices(
        lambda block: _compute_atom_scales(rows[block], atom_scales[:, block], 1),
        len(rows),
        rows.shape[1],
        n_threads,
    )
    if any(map(math.isnan, block_weight_scales)):
        return math.nan
    _, inverse_norms, penalty_weights = atom_scales
    penalty_weights[:] = inverse_norms
    return products.normalize_penalty_weights(penalty_weights, inverse_norms)
