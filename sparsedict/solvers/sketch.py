"""Sketches of a dictionary: its atoms' coordinates in a low-dimensional orthonormal basis.

A sketch provides warm starts and bounds for screening. For any orthonormal P,
``|b·r| ≤ |Pb·Pr| + ‖b⊥‖·‖r⊥‖``. If P captures most of the atoms' energy, that bound excludes most atoms at a
fraction of the cost of a product, and ``Pb·Pr`` alone approximates their ranking.
"""

import functools

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import as_readonly, make_aligned_zeros
from .._kernels.passes.preparation import quantize_sketch
from .._kernels.products import FEATURE_BLOCK_SIZE
from .._kernels.quantization import INT8_BIAS, QuantizedRows
from .._kernels.simd import ATOM_ALIGNMENT
from .._parallel import make_slices, parallel_map
from ..projections import MatrixProjection, Projection, find_range, find_smallest_range
from . import thresholds
from .normalization import EPSILON
from .prepared import PreparedAtoms, allocate_quantized_rows

_N_SAMPLED_ATOMS = 192
"""The number of atoms from which a pass estimates the sketch's selectivity."""
_PROJECTION_BLOCK_SIZE = 192
"""The number of rows per task when projecting."""
_QUANTIZATION_BLOCK_SIZE = 2048
"""The number of rows per task when quantizing, which costs less per row than projecting."""
_N_RANGE_FINDER_ROWS = 1024
"""The number of atoms that the range finder samples, which bounds its cost."""
_MAX_ATOM_NORM = 1e15
"""For norms outside (1 / _MAX_ATOM_NORM, _MAX_ATOM_NORM), squared coordinates exceed the float32 range."""
_FLAT_SPECTRUM_FACTOR = 2
"""The threshold on n_features times the atoms' mean squared cosine, below which the spectrum is flat."""


class PanelProjection(MatrixProjection):
    """A projection by the kernels' matrix product, whose rounding error has a known bound.

    Its `n_dims` is a multiple of `ATOM_ALIGNMENT`, and `apply` takes contiguous rows in the atoms' precision,
    which may be padded.

    Attributes
    ----------
    error_bound : float
        A bound on the error in a unit vector's coordinates, from rounding the products and the directions.
    """

    def __init__(self, directions: np.ndarray, dtype: np.dtype) -> None:
        super().__init__("range", directions)
        self._basis = PreparedAtoms(directions, dtype)
        orthogonality_error = np.linalg.norm(
            self._basis.correlate_rows(self._basis.get_unit_atoms()) - np.eye(self.n_dims)
        )
        n_roundings = min(self.n_features, FEATURE_BLOCK_SIZE) + self.n_features // FEATURE_BLOCK_SIZE + 4
        self.error_bound = float(
            orthogonality_error + np.sqrt(self.n_dims) * n_roundings * EPSILON[dtype] / 2
        )

    def apply(self, X: ArrayLike, *, n_threads: int | None = None) -> np.ndarray:
        input_vectors = np.asarray(X)
        out = make_aligned_zeros((len(input_vectors), self.n_dims), self._basis.dtype)
        parallel_map(
            lambda row_slice: self._basis.correlate_rows(input_vectors[row_slice], out[row_slice]),
            make_slices(len(input_vectors), _PROJECTION_BLOCK_SIZE),
            n_threads or 1,
        )
        return out


class AtomSketch:
    """A projection, and the projected atoms.

    Attributes
    ----------
    sample_indices : ndarray
        An evenly spaced sample of the atoms, from which a pass estimates the sketch's selectivity.
    """

    def __init__(self, projection: Projection, atoms: PreparedAtoms, inverse_full_norms: np.ndarray) -> None:
        self.projection = projection
        self.atoms = atoms
        self.size = projection.n_dims
        self.sample_indices = np.linspace(0, atoms.n_atoms - 1, _N_SAMPLED_ATOMS).astype(np.intp)
        self._inverse_full_norms = inverse_full_norms

    @functools.cached_property
    def sampled_atoms(self) -> PreparedAtoms:
        return PreparedAtoms(self.atoms.atoms[self.sample_indices], self.atoms.dtype)

    def quantize_coordinates(
        self, coordinates: np.ndarray, inverse_norms: np.ndarray, is_int8: bool, n_threads: int, bias: int = 0
    ) -> QuantizedRows:
        """Quantize the rows of `coordinates`, scaled by the `inverse_norms` of the unprojected vectors."""
        assert isinstance(self.projection, PanelProjection), (
            "safe screening needs a bound on the rounding error"
        )
        out, error_bound = (
            allocate_quantized_rows(len(coordinates), self.size, is_int8),
            self.projection.error_bound,
        )
        coordinates, inverse_norms = as_readonly(coordinates), as_readonly(inverse_norms)
        parallel_map(
            lambda row_slice: quantize_sketch(
                coordinates[row_slice], row_slice.start, inverse_norms, is_int8, bias, error_bound, out
            ),
            make_slices(len(coordinates), _QUANTIZATION_BLOCK_SIZE),
            n_threads,
        )
        return out

    def get_quantized_atoms(self, is_int8: bool, n_threads: int) -> QuantizedRows:
        return self.atoms.get_or_build(
            ("quantized_sketch", is_int8),
            lambda: self.quantize_coordinates(
                self.atoms.rows, self._inverse_full_norms, is_int8, n_threads, INT8_BIAS
            ),
        )


def find_principal_sketch(atoms: PreparedAtoms, sketch_sizes: list[int], n_threads: int) -> AtomSketch | None:
    """Return the principal sketch, trying `sketch_sizes` in order until one captures `TARGET_SKETCH_ENERGY`.

    Return None if no size captures `MIN_SKETCH_ENERGY`.
    """
    is_in_range = (
        1 / _MAX_ATOM_NORM < atoms.norms.max() < _MAX_ATOM_NORM
        and atoms.inverse_norms.max() <= _MAX_ATOM_NORM
    )
    if not is_in_range or _has_flat_spectrum(atoms):
        return None
    rng = np.random.default_rng(0)
    directions, energy_fraction = find_smallest_range(
        lambda sketch_size: find_range(atoms.atoms, sketch_size, rng, n_threads, n_rows=_N_RANGE_FINDER_ROWS),
        sketch_sizes,
        thresholds.TARGET_SKETCH_ENERGY,
        thresholds.MIN_SKETCH_ENERGY,
    )
    if energy_fraction < thresholds.MIN_SKETCH_ENERGY:
        return None
    projection = PanelProjection(directions.matrix, atoms.dtype)
    coordinates = projection.apply(atoms.rows, n_threads=n_threads)
    return AtomSketch(projection, PreparedAtoms(coordinates, atoms.dtype, borrow=True), atoms.inverse_norms)


def _has_flat_spectrum(atoms: PreparedAtoms) -> bool:
    """Return whether sampled atoms have a mean squared cosine near 1/n_features, as for a flat spectrum."""
    left_indices, right_indices = np.random.default_rng(0).choice(
        atoms.n_atoms, (2, ATOM_ALIGNMENT), replace=False
    )
    cosines = PreparedAtoms(atoms.atoms[left_indices], atoms.dtype).correlate_rows(
        atoms.get_unit_atoms(right_indices)
    )
    return bool((cosines**2).mean() < _FLAT_SPECTRUM_FACTOR / atoms.n_features)
