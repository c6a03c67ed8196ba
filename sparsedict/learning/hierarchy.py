"""`learn_hierarchy`: top-down learning of a tree of dictionaries."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike

from .. import _checks
from .._parallel import make_slices
from ..models.dictionary import Dictionary
from ..models.hierarchy import Hierarchy, check_branching, encode_level
from ..models.preprocessing import Preprocessing
from ..problems.signals import Signals
from ..projections import MatrixProjection, Projection
from .batch_schedule import BatchSchedule, get_typical_batch_size
from .conditioning import apply_robust_weights, apply_sample_weight, estimate_intercept
from .initialization import make_initial_atoms
from .learner import DictionaryLearner
from .limits import check_level_atom_counts, check_step_count
from .pixel_atoms import fit_pixel_atoms
from .progress import Progress
from .projections import make_projections
from .row_readers import RowReader
from .seeds import draw_seed
from .settings import DEFAULT_TOL, check_atoms_per_signal, check_learning_memory
from .signal_source import load_all_signals, open_signal_source
from .training_set import TrainingSet, Transform

DEFAULT_MAX_STEPS = 60
_TOP_LEVEL_ALPHA = 0.23
"""A higher alpha near the root activates few parents, which reduces the encoding cost of lower levels."""
_BOTTOM_LEVEL_ALPHA = 0.11
"""The alpha that Xiang, Xu and Ramadge use for the leaf level."""


def learn_hierarchy(
    X: ArrayLike | RowReader,
    n_atoms: Sequence[int] = (64, 2048),
    n_dims: Sequence[int] = (200, 500),
    alphas: Sequence[float] = (_TOP_LEVEL_ALPHA, _BOTTOM_LEVEL_ALPHA),
    random_state: _checks.RandomState = None,
    *,
    cumulative: bool = False,
    projection_kind: str = "orthogonal",
    positive_codes: bool = False,
    fit_intercept: bool = False,
    sample_weight: ArrayLike | None = None,
    robust: bool = True,
    max_steps: int = DEFAULT_MAX_STEPS,
    n_epochs: int | None = None,
    buffer_size: int | None = None,
    n_threads: int | None = None,
    callback: Callable[[Sequence[Progress]], object] | None = None,
    resume: Sequence[Progress] = (),
) -> Hierarchy:
    """Learn a tree of dictionaries on mutually orthogonal projections of the rows of X.

    Parameters
    ----------
    X : array, sparse matrix, h5py.Dataset or memory map of shape (n_signals, n_features)
        The training signals. They are scaled to unit norm, so the result is scale-invariant. A dataset or
        memory map of any size is streamed in shuffled blocks.
    n_atoms : sequence of int
        The number of atoms per level. Each is a multiple of the previous one, and their sum is at most
        524,288.
    n_dims : sequence of int
        The number of new coordinates per level. Their sum is at most the number of features.
    alphas : sequence of float
        The ℓ1 penalty per level, for projected signals of unit norm.
    random_state : int or Generator, optional
        The same value gives the same hierarchy, on any number of threads.
    cumulative : bool
        Include in each level the coordinates of the levels above it.
    projection_kind : {"orthogonal", "range"}
        Random directions, or the directions of highest energy, from a randomized range finder. The top
        level uses the leading directions, so use "range" with ``cumulative=True``.
    positive_codes : bool
        Constrain the codes to be non-negative.
    fit_intercept : bool
        Subtract the mean signal before scaling to unit norm, and store it as the result's `intercept`.
    sample_weight : array of shape (n_signals,), optional
        As in `learn_dictionary`.
    robust : bool
        Omit outliers and background that resemble white noise, and down-weight outliers in the intercept.
        False gives every signal the same weight.
    max_steps : int
        The maximum number of steps per level, at most 1,000,000.
    n_epochs : int, optional
        The minimum number of passes over X per level, which takes precedence over `max_steps`.
    buffer_size : int, optional
        As in `learn_dictionary`.
    n_threads : int, optional
        By default all available cores.
    callback : callable, optional
        Called after each step with the `Progress` of each level so far. Returning True ends that level.
    resume : sequence of Progress
        Resume from the callback's argument in an earlier call, which must have had the same other
        arguments.

    Returns
    -------
    Hierarchy
        The levels, each with its projection and alpha.

    References
    ----------
    Z. J. Xiang, H. Xu and P. J. Ramadge, "Learning Sparse Representations of High Dimensional Data on
    Large Scale Dictionaries", NIPS 2011.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> X = np.random.default_rng(0).standard_normal((200, 12))
    >>> sd.learn_hierarchy(X, (2, 8), (4, 8), (0.3, 0.1), random_state=0, max_steps=3)
    Hierarchy(n_atoms=(2, 8), n_dims=(4, 8))
    """
    if not (
        np.ndim(n_atoms) == np.ndim(n_dims) == np.ndim(alphas) == 1
        and len(n_atoms) == len(n_dims) == len(alphas)
    ):
        raise ValueError(f"{n_atoms=}, {n_dims=} and {alphas=} must be sequences with one entry per level")
    n_atoms = check_level_atom_counts(n_atoms)
    check_branching(n_atoms)
    alphas = [_checks.check_nonnegative_float(alpha, "alphas", positive=True) for alpha in alphas]
    positive_codes = _checks.check_bool(positive_codes, "positive_codes")
    max_steps = check_step_count(max_steps)
    n_epochs = None if n_epochs is None else _checks.check_int(n_epochs, "n_epochs")
    kind = _checks.check_choice(projection_kind, "projection_kind", ("orthogonal", "range"))
    _checks.check_callback(callback)
    n_threads = _checks.check_n_threads(n_threads)
    robust = _checks.check_bool(robust, "robust")
    if X.is_complex if isinstance(X, RowReader) else getattr(getattr(X, "dtype", None), "kind", "") == "c":
        raise TypeError("X is complex, but a hierarchy needs real signals; use learn_dictionary")
    seed = resume[0].seed if resume else draw_seed(random_state)
    source = open_signal_source(
        X, None, sample_weight, n_atoms[-1], method="online", buffer_size=buffer_size, seed=seed
    )
    if source is None:
        training_set = apply_sample_weight(load_all_signals(X, None, n_threads), sample_weight)
    else:
        training_set = source.load_sample(n_threads)
    check_atoms_per_signal(n_atoms[-1], training_set)
    max_batch_size = min(get_typical_batch_size(n_atoms[-1]), len(training_set))
    check_learning_memory(sum(n_atoms), training_set.n_features, max_batch_size, training_set.dtype)
    intercept = None
    if _checks.check_bool(fit_intercept, "fit_intercept"):
        intercept = estimate_intercept(training_set, n_atoms[-1], robust=robust)
        training_set = training_set.subtract_center(intercept)
        training_set.check_has_nonzero_signals()
    if robust and source is not None:
        training_set = _apply_transform(training_set, functools.partial(_zero_atypical_signals, n_atoms[-1]))
    elif robust:
        training_set = apply_robust_weights(training_set, n_atoms[-1]).select_typical_signals()
    projections = make_projections(training_set, n_dims, kind, seed)
    if _checks.check_bool(cumulative, "cumulative"):
        projections = _accumulate_projections(projections)

    training_set = _apply_transform(training_set, TrainingSet.normalize_signals)
    all_indices = np.arange(len(training_set))
    levels: list[Dictionary] = []
    level_codes: list[scipy.sparse.csr_array] = []
    level_progress: list[Progress] = []
    step_callback = (lambda progress: callback([*level_progress, progress])) if callback else None
    for depth, projection in enumerate(projections):
        parent_codes = level_codes[-1] if level_codes else None
        projected_rows = _project_to_unit_norm(training_set, projection)
        level_training_set = TrainingSet(Signals(projected_rows, parents=parent_codes), n_threads)
        level_training_set.transforms = (
            *training_set.transforms,
            functools.partial(_make_level_training_set, tuple(levels), projection),
        )
        coder_options = {"alpha": alphas[depth], "positive": positive_codes}
        learner = DictionaryLearner(
            n_atoms[depth], coder_options, n_threads=n_threads, source=source, n_epochs=n_epochs or 0
        )
        if depth < len(resume):
            progress = resume[depth]
        else:
            initial_atoms = make_initial_atoms(level_training_set, n_atoms[depth], seed + depth)
            progress = learner.initialize_progress(level_training_set, initial_atoms, seed + depth)
        batch_size = get_typical_batch_size(n_atoms[depth])
        level_steps = count_level_steps(n_atoms[depth], len(source or training_set), max_steps, n_epochs)
        progress = learner.run_steps(
            level_training_set, progress, batch_size, level_steps, DEFAULT_TOL, step_callback
        )
        level_progress.append(progress)
        level = learner.make_dictionary(progress).replace(
            preprocessing=Preprocessing(projection=projection, normalize=True)
        )
        codes = encode_level(level, projected_rows, parent_codes, n_threads).codes
        if codes.nnz == 0:
            raise ValueError(
                f"every code of level {depth} is empty at alphas[{depth}]={alphas[depth]}; specify a lower "
                "value, since the signals are scaled to unit norm"
            )
        level_codes.append(codes)
        pixel_atoms = fit_pixel_atoms(training_set, all_indices, codes, level.pixel_atoms)
        levels.append(level.replace(pixel_atoms=pixel_atoms))
    prior_atoms = np.vstack([level.pixel_atoms for level in levels]) / len(levels)
    all_codes = scipy.sparse.hstack(level_codes, format="csr")
    pixel_atoms = fit_pixel_atoms(training_set, all_indices, all_codes, prior_atoms)
    return Hierarchy(tuple(levels), pixel_atoms, intercept=intercept)


def get_default_levels(n_features: int, n_levels: int) -> tuple[list[int], list[float]]:
    """Return default `n_dims` and `alphas`. Each level has twice the coordinates of the previous one."""
    n_dims = [max(1, (n_features << depth) // (2**n_levels - 1)) for depth in range(n_levels)]
    return n_dims, np.geomspace(_BOTTOM_LEVEL_ALPHA, _TOP_LEVEL_ALPHA, n_levels)[::-1].tolist()


def count_level_steps(n_atoms: int, n_signals: int, max_steps: int, n_epochs: int | None) -> int:
    """Return `max_steps`, increased to the steps that `n_epochs` requires of a level with `n_atoms`."""
    schedule = BatchSchedule(n_atoms, n_signals, get_typical_batch_size(n_atoms))
    return max(max_steps, schedule.count_steps_for_epochs(n_epochs) if n_epochs else 0)


def _apply_transform(sample: TrainingSet, transform: Transform) -> TrainingSet:
    """Return ``transform(sample)``, with `transform` recorded so that it applies to each streamed buffer."""
    transformed_sample = transform(sample)
    transformed_sample.transforms = (*sample.transforms, transform)
    return transformed_sample


def _zero_atypical_signals(n_atoms: int, training_set: TrainingSet) -> TrainingSet:
    """Return a copy in which the signals that `select_typical_signals` omits are zero, and are thus skipped.

    A stream identifies signals by their index in a buffer, so a transform cannot remove signals.
    """
    if not training_set.norms.any():
        return training_set
    weighted_set = apply_robust_weights(training_set, n_atoms)
    typical_indices = weighted_set.sample_indices(len(weighted_set), np.random.default_rng(0))
    rows = np.zeros((len(weighted_set), weighted_set.n_features), weighted_set.dtype)
    for block in make_slices(len(typical_indices), get_typical_batch_size(n_atoms)):
        rows[typical_indices[block]] = weighted_set[typical_indices[block]].rows
    return TrainingSet(Signals(rows), training_set.n_threads)


def _project_to_unit_norm(training_set: TrainingSet, projection: Projection) -> np.ndarray:
    return training_set.project_signals(projection).normalize_signals()[:].rows


def _make_level_training_set(
    upper_levels: Sequence[Dictionary], projection: Projection, training_set: TrainingSet
) -> TrainingSet:
    """Return the `projection` of `training_set` at unit norm, with the parent codes of `upper_levels`."""
    parent_codes, n_threads = None, training_set.n_threads
    for level_model in upper_levels:
        assert level_model.projection
        projected_rows = _project_to_unit_norm(training_set, level_model.projection)
        parent_codes = encode_level(level_model, projected_rows, parent_codes, n_threads).codes
    return TrainingSet(
        Signals(_project_to_unit_norm(training_set, projection), parents=parent_codes), n_threads
    )


def _accumulate_projections(projections: list[Projection]) -> list[Projection]:
    """Return projections that each stack the rows of `projections` up to their own level."""
    projection_matrices = [projection.get_arrays()["matrix"] for projection in projections]
    return [
        MatrixProjection(projections[0].kind, np.vstack(projection_matrices[: depth + 1]))
        for depth in range(len(projections))
    ]
