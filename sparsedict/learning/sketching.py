"""Learning on a sketch: project the signals once, learn in that subspace, then fit full-size atoms."""

import dataclasses

import numpy as np

from ..models.dictionary import Dictionary
from ..projections import MatrixProjection, find_range, find_smallest_range
from .batch_schedule import get_max_batch_size
from .initialization import make_unit_atoms
from .learner import Callback, DictionaryLearner
from .pixel_atoms import SIGNALS_PER_PIXEL_ATOM, fit_pixel_atoms
from .progress import Progress
from .remote_sample import call_with_signals
from .seeds import RandomStream, make_rng
from .training_set import TrainingSet

_MIN_SKETCH_SIZE = 256
"""The minimum sketch dimension, below which distinct atoms become too coherent."""
_INITIAL_COMPRESSION = 16
"""Ratio of `n_features` to the smallest candidate sketch size."""
_MIN_DIMS_PER_NONZERO = 4
"""OMP needs several dimensions per non-zero to identify the atoms of a signal."""
_MIN_COMPRESSION = 4
"""Minimum of `n_features / sketch_size` that justifies the approximation error."""
_MIN_SPEEDUP = 2
"""Minimum ratio of exact to sketched multiplication counts that justifies the approximation error."""
_MIN_RETAINED_ENERGY = 0.6
"""The fraction of the signals' energy that a sketch must retain for its codes to be representative."""
_SIGNALS_PER_DIMENSION = 8
"""The size of the range finder's sample per sketch dimension, which avoids overfitting."""
_N_VALIDATION_SIGNALS = 256
"""The number of additional signals on which the range finder measures the retained energy."""
_MIN_REGRESSION_SIGNALS = 4096
"""The minimum sample for fitting the full-size atoms, whose cost is negligible at this size."""
_RELATIVE_RIDGE = 1.5
"""Ridge penalty divided by the mean squared signal norm. Energy outside the sketch is mostly noise."""


def find_sketch(
    training_set: TrainingSet, learner: DictionaryLearner, n_encodings: int, seed: int
) -> MatrixProjection | None:
    """Return a projection on the signals' leading directions, or None if the speedup is insufficient.

    `n_encodings` is the expected number of signals that learning will encode, counting repetitions.
    """
    # The projection is real, and the regression encodes a sample that would split signal groups.
    is_supported = not learner.structure.is_complex and learner.structure.group_size is None
    if training_set.signals.observed is not None or learner.positive_atoms or not is_supported:
        return None
    rng = make_rng(seed, RandomStream.RANGE_FINDER)
    n_atoms, n_features = learner.n_atoms, training_set.n_features
    n_dims = max(
        _MIN_SKETCH_SIZE,
        n_features // _INITIAL_COMPRESSION,
        _MIN_DIMS_PER_NONZERO * learner.coder_options.get("n_nonzero", 0),
    )
    max_dims = min(
        n_features // _MIN_COMPRESSION, int(np.count_nonzero(training_set.norms)) // _SIGNALS_PER_DIMENSION
    )

    def is_sketch_faster(sketch_size: int) -> bool:
        # Multiplications in the range finder, the projection, learning, and the final regression.
        n_projected = 2 * _SIGNALS_PER_DIMENSION * sketch_size + min(len(training_set), n_encodings)
        sketched_cost = (
            sketch_size * (n_projected * n_features + n_encodings * n_atoms) + n_atoms**2 * n_features
        )
        return _MIN_SPEEDUP * sketched_cost <= n_encodings * n_atoms * n_features

    def find_directions(sketch_size: int) -> tuple[MatrixProjection, float]:
        n_rows = _SIGNALS_PER_DIMENSION * sketch_size
        sample = training_set.sample_signals(n_rows + _N_VALIDATION_SIGNALS, rng)
        return find_range(sample.rows, sketch_size, rng, training_set.n_threads, n_rows=n_rows)

    n_sizes = int(max_dims // n_dims).bit_length()
    if not (sketch_sizes := list(filter(is_sketch_faster, (n_dims << power for power in range(n_sizes))))):
        return None
    sketch, retained_energy = find_smallest_range(
        find_directions, sketch_sizes, _MIN_RETAINED_ENERGY, _MIN_RETAINED_ENERGY
    )
    return sketch if retained_energy >= _MIN_RETAINED_ENERGY else None


def learn_on_sketch(
    training_set: TrainingSet,
    learner: DictionaryLearner,
    sketch: MatrixProjection,
    initial_progress: Progress,
    resume: Progress | None,
    batch_size: int | None,
    max_steps: int,
    tol: float,
    callback: Callback | None,
) -> Progress:
    """Run `learner` on the signals projected by `sketch`. `callback` and the result get full-size atoms."""
    rng, n_threads = make_rng(initial_progress.seed, RandomStream.SKETCH_SAMPLE), training_set.n_threads
    max_encodings = max_steps * (batch_size or get_max_batch_size(learner.n_atoms))
    subset_size = max(_count_regression_signals(learner.n_atoms), max_encodings)
    # A streamed run excludes held-out signals from its batches by mapping their indices in `training_set`
    # to input rows. Projecting only a subset would renumber the signals and invalidate that mapping.
    if learner.source is not None:
        subset_size = len(training_set)
    subset_indices = np.sort(rng.permutation(len(training_set))[:subset_size])
    sketched_set = call_with_signals(
        TrainingSet.project_signals,
        training_set,
        sketch,
        subset_indices if subset_size < len(training_set) else None,
    )
    fixed_atoms = initial_progress.atoms[: learner.n_fixed]
    if resume is None:
        projected_atoms = sketch.apply(initial_progress.atoms)
        free_atoms = make_unit_atoms(
            projected_atoms[learner.n_fixed :], False, np.random.default_rng(initial_progress.seed)
        )
        atoms = np.vstack([projected_atoms[: learner.n_fixed], free_atoms])
        progress = dataclasses.replace(initial_progress, atoms=atoms, latest=atoms)
    else:
        progress = dataclasses.replace(resume, atoms=resume.sketched_atoms)

    def back_project_atoms(progress: Progress) -> Progress:
        atoms = sketch.adjoint(progress.atoms, n_threads=n_threads)
        atoms[: learner.n_fixed] = fixed_atoms
        return dataclasses.replace(progress, atoms=atoms, sketched_atoms=progress.atoms)

    step_callback = (lambda progress: callback(back_project_atoms(progress))) if callback else None
    progress = learner.run_steps(sketched_set, progress, batch_size, max_steps, tol, step_callback)
    D, progress = learner.make_dictionary(progress), back_project_atoms(progress)
    atoms = call_with_signals(
        _fit_full_size_atoms, training_set, sketched_set, subset_indices, D, progress.atoms, rng
    )
    free_atoms = make_unit_atoms(atoms[learner.n_fixed :], False, rng, n_threads)
    return dataclasses.replace(progress, atoms=np.vstack([fixed_atoms, free_atoms]))


def _count_regression_signals(n_atoms: int) -> int:
    return max(_MIN_REGRESSION_SIGNALS, SIGNALS_PER_PIXEL_ATOM * n_atoms)


def _fit_full_size_atoms(
    training_set: TrainingSet,
    sketched_set: TrainingSet,
    subset_indices: np.ndarray,
    D: Dictionary,
    prior_atoms: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Regress signals on their codes for `D`. `sketched_set` is the projection of rows `subset_indices`."""
    sample_indices = sketched_set.sample_indices(_count_regression_signals(D.n_atoms), rng)
    codes = D.encode_without_warning(sketched_set[sample_indices].rows, training_set.n_threads).codes
    signal_indices = subset_indices[sample_indices]
    ridge = _RELATIVE_RIDGE * float((training_set.norms[signal_indices] ** 2).mean())
    return fit_pixel_atoms(training_set, signal_indices, codes, prior_atoms, ridge)
