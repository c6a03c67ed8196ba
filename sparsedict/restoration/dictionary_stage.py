"""The dictionary stage: sparse codes of overlapping patches on adapted atoms (Elad and Aharon).

Arrays are in units of the noise's standard deviation.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from .._arrays import make_aligned_zeros
from .._kernels.restoration.patch_coding import add_decoded_patches
from .._parallel import make_slices, parallel_map, raise_if_cancelled
from .._rows import compute_row_norms, get_csr_arrays
from ..coding.registry import make_coder
from ..learning.updates import update_atoms_sequentially
from ..models.dictionary import Dictionary
from ..patches.grid import compute_flat_offsets
from ..problems.encoding import Coder
from ..problems.signals import Signals
from .flat_layout import FlatPatchLayout, make_task_slices
from .tile_sizes import filter_rows_in_parallel

_PATCH_SHAPES = {2: (8, 8), 3: (4, 4, 4)}
"""The patch shape of images and volumes, keyed by the number of spatial axes."""
_MIN_SIGNAL_PATCH_LENGTH = 4
"""The minimum patch length for a one-dimensional signal."""
_MAX_SIGNAL_PATCH_LENGTH = 128
"""The maximum patch length for a one-dimensional signal."""
_PATCHES_PER_BLOCK = 4096
"""The number of patches that a thread extracts and encodes per block."""

_CODING_ERROR_MARGIN = 0.92
"""The amount by which a patch's residual norm may exceed the expected norm of its noise."""
_LEARNING_ERROR_MARGIN = 1.7
"""The residual norm margin during learning. A larger margin reduces coding time and overfitting to noise."""
_BATCH_SIZE = 4500
"""The number of patches in a learning step."""
_MIN_PATCHES_PER_STEP = 200
"""The minimum number of training patches per learning step, which prevents overfitting on a small array."""
_MAX_NORM_FACTOR = 4
"""The clipping limit of a training patch's norm, relative to the `_NORM_QUANTILE` quantile of the norms."""
_NORM_QUANTILE = 0.9
"""The quantile of the training patches' norms that is the reference for clipping outliers."""
_PRIOR_ATOM_ENERGY = 2000
"""Each atom's initial sum of squared coefficients, which regularizes rarely selected atoms."""
_PRIOR_PATCHES_PER_FEATURE = 40
"""The number of training patches per feature at which `_PRIOR_ATOM_ENERGY` applies without scaling."""

_HALF_WEIGHT_NNZ = 4
"""The nnz at which a patch's aggregation weight is 0.5. The noise in a decoded patch increases with nnz."""
_UNSHARP_FILTER_SIZE = 3
"""The filter size of the unsharp mask, which compensates for the blur from patch averaging."""
_UNSHARP_GAIN = 0.25
"""The gain of the unsharp mask."""
_MAX_UNSHARP_CHANGE = 0.07
"""The maximum change of a value by the unsharp mask, in noise standard deviations."""
_NOISY_INPUT_WEIGHT = 0.012
"""The weight with which the noisy input is blended into the estimate, to restore low-contrast detail."""


def choose_patch_shape(spatial_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the patch shape for `spatial_shape`. In 1-D, the patch length is a power of two near √length."""
    if len(spatial_shape) > 1:
        return _PATCH_SHAPES[len(spatial_shape)]
    patch_length = 2 ** int(math.log2(spatial_shape[0]) / 2)
    return (min(max(patch_length, _MIN_SIGNAL_PATCH_LENGTH), _MAX_SIGNAL_PATCH_LENGTH),)


def learn_atoms(
    noisy_plane: np.ndarray,
    patch_shape: tuple[int, ...],
    n_steps: int,
    rng: np.random.Generator,
    n_threads: int,
) -> Dictionary:
    """Adapt DCT atoms to the patches of `noisy_plane` by up to `n_steps` steps of approximate K-SVD."""
    layout = FlatPatchLayout(noisy_plane.shape, patch_shape, n_threads)
    flat_plane = layout.flatten_planes(noisy_plane[None])[0]
    coder, max_error = _make_omp_coder(layout.n_features, _LEARNING_ERROR_MARGIN)
    n_patches = math.prod(layout.grid_shape)
    patch_indices = rng.choice(n_patches, min(n_steps * _BATCH_SIZE, n_patches), replace=False)
    corner_offsets = np.ravel_multi_index(
        np.unravel_index(patch_indices, layout.grid_shape), noisy_plane.shape
    )

    def extract_block(block_slice: slice) -> np.ndarray:
        return layout.extract_centered_patches(flat_plane, corner_offsets[block_slice], max_error)[0]

    patches = np.vstack(
        parallel_map(extract_block, make_slices(len(corner_offsets), _PATCHES_PER_BLOCK), n_threads)
    )
    D = Dictionary(make_dct_atoms(layout.patch_shape))
    if len(patches) < _MIN_PATCHES_PER_STEP:
        return D
    patch_norms = compute_row_norms(patches)
    max_norm = _MAX_NORM_FACTOR * np.quantile(patch_norms, _NORM_QUANTILE)
    patches[patch_norms > max_norm] *= (max_norm / patch_norms[patch_norms > max_norm])[:, None]
    patch_batches = np.array_split(patches, max(1, round(len(patches) / _BATCH_SIZE)))
    atom_energies = np.full(
        D.n_atoms, _PRIOR_ATOM_ENERGY * (_PRIOR_PATCHES_PER_FEATURE * D.n_features / len(patches)) ** 2
    )
    for patch_batch in itertools.islice(
        itertools.cycle(patch_batches), min(n_steps, len(patches) // _MIN_PATCHES_PER_STEP)
    ):
        D = Dictionary(
            update_atoms_sequentially(
                coder, Signals(patch_batch), D, atom_energies, n_threads=n_threads, update_coefficients=True
            )[0]
        )
    return D


def denoise_patches(
    noisy_plane: np.ndarray, patch_shape: tuple[int, ...], D: Dictionary, n_threads: int
) -> np.ndarray:
    """Code each patch of `noisy_plane` on `D` by error-constrained OMP, and average overlapping patches."""
    layout = FlatPatchLayout(noisy_plane.shape, patch_shape, n_threads)
    flat_plane = layout.flatten_planes(noisy_plane[None])[0]
    coder, max_error = _make_omp_coder(layout.n_features, _CODING_ERROR_MARGIN)
    corner_offsets = compute_flat_offsets(
        noisy_plane.shape, [np.arange(n_positions) for n_positions in layout.grid_shape]
    )
    atoms = D.atom_cache.get_prepared(np.dtype(np.float32)).rows

    def accumulate_patches(task_slice: slice) -> tuple[int, np.ndarray]:
        start_offset, accumulators = layout.make_accumulators(corner_offsets[task_slice], 3)
        weighted_sums, weight_sums, weighted_means = accumulators
        patch_buffer = make_aligned_zeros((2, atoms.shape[1]), np.float32)
        for block_slice in make_slices(task_slice.stop - task_slice.start, _PATCHES_PER_BLOCK):
            raise_if_cancelled()
            block_corners = corner_offsets[task_slice][block_slice]
            patches, coded_indices, patch_means = layout.extract_centered_patches(
                flat_plane, block_corners, max_error
            )
            relative_offsets = block_corners - start_offset
            patch_weights = np.ones(len(relative_offsets), np.float32)
            if len(coded_indices):
                indptr, atom_indices, coefficients = get_csr_arrays(coder(patches, D, 1).codes)
                patch_weights[coded_indices] = _HALF_WEIGHT_NNZ / (_HALF_WEIGHT_NNZ + np.diff(indptr))
                coded_offsets, coded_weights = relative_offsets[coded_indices], patch_weights[coded_indices]
                add_decoded_patches(
                    indptr,
                    atom_indices,
                    coefficients,
                    atoms,
                    coded_offsets,
                    coded_weights,
                    layout.runs,
                    patch_buffer,
                    weighted_sums,
                )
            weight_sums[relative_offsets] = patch_weights
            weighted_means[relative_offsets] = patch_weights * patch_means
        return start_offset, accumulators

    task_slices = make_task_slices(len(corner_offsets), _PATCHES_PER_BLOCK)
    weighted_sums, weight_sums, weighted_means = layout.merge_accumulators(
        parallel_map(accumulate_patches, task_slices, n_threads), 3
    )
    decoded_sums, mean_sums, weight_totals = map(
        layout.unflatten_planes,
        (weighted_sums, layout.overlap_add(weighted_means), layout.overlap_add(weight_sums)),
    )

    def average_rows(row_slice: slice) -> np.ndarray:
        averaged_rows = (decoded_sums[row_slice] + mean_sums[row_slice]) / weight_totals[row_slice]
        return _sharpen_estimate(averaged_rows, noisy_plane[row_slice])

    return filter_rows_in_parallel(average_rows, noisy_plane.shape, _UNSHARP_FILTER_SIZE // 2, n_threads)


def make_dct_atoms(patch_shape: tuple[int, ...], redundancy: int = 2) -> np.ndarray:
    """Return an overcomplete DCT without its constant atom, with about `redundancy` atoms per feature."""
    axis_dct_bases = []
    for side_length in patch_shape:
        n_frequencies = int(side_length * redundancy ** (1 / len(patch_shape))) if side_length > 1 else 1
        cosines = np.cos(
            np.pi / n_frequencies * np.outer(np.arange(n_frequencies), np.arange(side_length) + 0.5)
        )
        cosines[1:] -= cosines[1:].mean(axis=1, keepdims=True)
        axis_dct_bases.append(cosines / np.linalg.norm(cosines, axis=1, keepdims=True))
    kronecker_product: Callable[..., np.ndarray] = np.kron
    return functools.reduce(kronecker_product, axis_dct_bases)[1:].astype(np.float32)


def _make_omp_coder(n_features: int, error_margin: float) -> tuple[Coder, float]:
    """Return an OMP coder for centered patches with unit noise, and its `max_error`."""
    max_error = math.sqrt(n_features - 1) + error_margin
    return make_coder(n_nonzero=n_features, max_error=max_error), max_error


def _sharpen_estimate(denoised_plane: np.ndarray, noisy_plane: np.ndarray) -> np.ndarray:
    """Apply a clipped unsharp mask to `denoised_plane`, and blend the result with `noisy_plane`."""
    from scipy.ndimage import uniform_filter

    high_pass_plane = denoised_plane - uniform_filter(denoised_plane, _UNSHARP_FILTER_SIZE)
    unsharp_correction = np.clip(_UNSHARP_GAIN * high_pass_plane, -_MAX_UNSHARP_CHANGE, _MAX_UNSHARP_CHANGE)
    return denoised_plane + unsharp_correction + _NOISY_INPUT_WEIGHT * (noisy_plane - denoised_plane)
