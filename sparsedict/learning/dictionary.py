"""`learn_dictionary`: validation, defaults, and the choice between exact and sketched learning."""

import dataclasses
from concurrent.futures import Executor

import numpy as np
from numpy.typing import ArrayLike

from .. import _checks
from ..coding.options import SOLVERS
from ..models.dictionary import Dictionary
from ..models.preprocessing import Preprocessing
from ..projections import Projection
from .batch_schedule import BatchSchedule, get_max_batch_size
from .initialization import make_initial_atoms
from .learner import Callback, DictionaryLearner
from .limits import check_atom_count, check_step_count
from .pixel_atoms import SIGNALS_PER_PIXEL_ATOM, fit_pixel_atoms
from .progress import Progress
from .projections import make_projections
from .remote_sample import call_with_signals
from .row_readers import RowReader
from .seeds import draw_seed
from .settings import (
    DEFAULT_TOL,
    METHODS,
    LearningSettings,
    check_atoms_per_signal,
    check_code_structure,
    check_fixed_atoms,
    check_init,
    check_learning_memory,
)
from .sketching import find_sketch, learn_on_sketch
from .structure import compute_group_norms
from .training_input import open_training_input
from .training_set import TrainingSet

_DEFAULT_ONLINE_STEPS = 1000
_DEFAULT_FULL_BATCH_STEPS = 100
_TYPICAL_STEPS_TO_CONVERGE = 100
"""The step count assumed in the cost model of `find_sketch`."""
_MIN_PIXEL_ATOM_SIGNALS = 100_000
"""The minimum sample for fitting `pixel_atoms`, whose error is part of every reconstruction."""


def learn_dictionary(
    X: ArrayLike | RowReader,
    n_atoms: int,
    *,
    alpha: float | None = None,
    n_nonzero: int | None = None,
    method: str = "online",
    solver: str = "exact",
    projection: Projection | int | None = None,
    projection_kind: str = "orthogonal",
    observed: ArrayLike | None = None,
    init: ArrayLike | Dictionary | None = None,
    batch_size: int | None = None,
    max_steps: int | None = None,
    n_epochs: int | None = None,
    buffer_size: int | None = None,
    tol: float = DEFAULT_TOL,
    positive_codes: bool = False,
    positive_atoms: bool = False,
    fit_intercept: bool = False,
    sample_weight: ArrayLike | None = None,
    fixed_atoms: ArrayLike | Dictionary | None = None,
    robust: bool = True,
    groups: ArrayLike | None = None,
    group_weights: ArrayLike | None = None,
    l1: float = 0.0,
    group_size: ArrayLike | None = None,
    random_state: _checks.RandomState = None,
    n_threads: int | None = None,
    callback: Callback | None = None,
    resume: Progress | None = None,
    executor: Executor | None = None,
) -> Dictionary:
    """Learn unit-norm atoms that minimize the mean of ``½‖x − wD‖² + alpha·‖w‖₁`` over the rows of X.

    Parameters
    ----------
    X : array, sparse matrix, h5py.Dataset or memory map of shape (n_signals, n_features)
        The training signals. Sparse rows are densified one batch at a time. A dataset or memory map of any
        size is streamed in shuffled blocks. A dense X may be complex, and then gives complex atoms.
    n_atoms : int
        At most 524,288. Without `init`, also at most the largest of 8,192, n_features and 10·n_signals.
    alpha : float, optional
        The ℓ1 penalty. The default follows the data's scale and noise level, gives sparse codes, and is
        stored in the result.
    n_nonzero : int, optional
        Learn for OMP with this many non-zeros per signal, instead of for the lasso. Unless `init` is
        specified, a warm-up stage uses the lasso, at an alpha that gives sparse codes. Online learning of
        at least 1,536 atoms with 256 features starts with sparser OMP codes, and ends with multipass OMP.
    method : {"online", "batch", "ksvd"}
        A step of "online" uses `batch_size` signals. The others use all of X, except that a step of "ksvd"
        on a streamed X uses half a shuffle buffer. "ksvd" also updates each atom's coefficients together
        with the atom, and encodes by OMP unless `alpha` is specified.
    solver : {"exact", "saddle"}
        "saddle" learns on the signals' leading principal directions, then fits full-size atoms. Where
        that cannot save time, as below 1,024 features, it is the same as "exact".
    projection : Projection or int, optional
        Learn on projected signals; an int creates a projection to that many dimensions. The result's
        `atoms` are projected too, and its `pixel_atoms` are not.
    projection_kind : str
        For an int `projection`: a kind of `random_projection`, or "range" for the directions of highest
        energy, from a randomized range finder.
    observed : bool array shaped like X or like one signal, optional
        False where a value is missing. X may contain any value there, including NaN. Not supported with
        `groups` or `group_size`. With a complex X, it requires OMP.
    init : array of shape (n_atoms, n_features), optional
        The initial atoms. By default they are randomly sampled signals. With `robust`, the atom for a large
        offset replaces the least used of these atoms.
    batch_size : int, optional
        By default batches start at four signals per atom, within 256 to 2,048, and grow to 4,096. They
        are never smaller than `n_atoms`.
    max_steps : int, optional
        At most 1,000,000. By default 1,000 for "online", and otherwise 100.
    n_epochs : int, optional
        The minimum number of passes over X, which takes precedence over `tol` and `max_steps`. With
        ``tol=0`` and no `max_steps`, learning ends after these passes.
    buffer_size : int, optional
        The number of signals in the shuffle buffer of a streamed X. By default it fills 128 MiB, and at
        least four per atom. If it is specified, an array in memory is streamed too.
    tol : float
        Stop when the relative decrease of the held-out objective over the second half of the run is less
        than `tol`. Zero runs all `max_steps` steps.
    positive_codes, positive_atoms : bool
        Constrain the codes, or the atoms, to be non-negative.
    fit_intercept : bool
        Subtract the mean signal, and store it as the result's `intercept`. With both `positive_codes` and
        `positive_atoms`, subtract the baseline of each feature instead.
    sample_weight : array of shape (n_signals,), optional
        Non-negative weights. Small integers are equivalent to repeating the signals, and other weights
        are approximated by resampling.
    fixed_atoms : array of shape (n_fixed, n_features), optional
        Atoms that come first in the result and never change, whatever their norms. `n_atoms` includes
        them, and they replace the first rows of `init`.
    robust : bool
        Down-weight signals whose norm far exceeds the typical norm, and learn on signals without their
        shared offset, which gets one atom if it is large. False minimizes the plain objective.
    groups : int array of shape (n_atoms,), optional
        Learn for `group_lasso`, with this label per atom.
    group_weights : array of shape (n_groups,), optional
        The `weights` of `group_lasso`.
    l1 : float
        The ℓ1 penalty of `group_lasso`, in addition to the penalty on `groups`.
    group_size : int or int array, optional
        Learn for `joint_lasso` or, with `n_nonzero`, for `joint_omp`: consecutive signals form groups of
        this size, or of these sizes, that share their atoms. `sample_weight` must be constant in a group.
    random_state : int or Generator, optional
        The same value gives the same atoms, on any number of threads.
    n_threads : int, optional
        By default all available cores, and one thread per task of an executor.
    callback : callable, optional
        Called with a `Progress` after each step. Returning True stops learning.
    resume : Progress, optional
        Resume from this state of an earlier call, which must have had the same other arguments.
    executor : concurrent.futures.Executor, optional
        Encodes each batch in shards. With a Dask executor, the signals are sent to the workers only once.

    Returns
    -------
    Dictionary
        The atoms, with the coder options that they were learned for and the learning history.

    References
    ----------
    J. Mairal, F. Bach, J. Ponce and G. Sapiro, "Online Learning for Matrix Factorization and Sparse
    Coding", JMLR 11, 2010.

    M. Aharon, M. Elad and A. Bruckstein, "K-SVD: An Algorithm for Designing Overcomplete Dictionaries for
    Sparse Representation", IEEE Transactions on Signal Processing 54(11), 2006.

    Examples
    --------
    >>> import numpy as np
    >>> import sparsedict as sd
    >>> rng = np.random.default_rng(0)
    >>> atoms = np.linalg.qr(rng.standard_normal((8, 8)))[0]
    >>> X = rng.laplace(size=(2000, 8)) ** 3 @ atoms
    >>> D = sd.learn_dictionary(X, 8, random_state=0)
    >>> bool(abs(D.atoms @ atoms.T).max(axis=0).min() > 0.99)
    True
    """
    n_atoms = check_atom_count(n_atoms)
    max_steps = None if max_steps is None else check_step_count(max_steps)
    n_epochs = None if n_epochs is None else _checks.check_int(n_epochs, "n_epochs")
    solver = _checks.check_choice(solver, "solver", SOLVERS)
    tol = _checks.check_nonnegative_float(tol, "tol")
    _checks.check_callback(callback)
    settings = LearningSettings(
        n_atoms=n_atoms,
        alpha=alpha,
        n_nonzero=n_nonzero,
        method=method,
        positive_codes=positive_codes,
        positive_atoms=positive_atoms,
        fit_intercept=fit_intercept,
        robust=robust,
        structure=check_code_structure(
            n_atoms, groups=groups, group_weights=group_weights, l1=l1, group_size=group_size
        ),
    )
    if fixed_atoms is not None and projection is not None:
        raise ValueError("fixed_atoms cannot be combined with projection, which would change them")
    thread_count = _checks.check_n_threads(n_threads)
    rng = _checks.check_random_state(random_state)
    seed = draw_seed(rng) if resume is None else resume.seed
    training_set, source, is_complex = open_training_input(
        X,
        n_atoms,
        observed=observed,
        sample_weight=sample_weight,
        group_size=group_size,
        method=method,
        buffer_size=buffer_size,
        seed=seed,
        n_threads=thread_count,
        executor=executor,
    )
    if is_complex:
        if projection is not None:
            raise ValueError("projection requires a real X, but X is complex; omit projection")
        structure = dataclasses.replace(settings.structure, is_complex=True)
        settings = dataclasses.replace(settings, structure=structure)
    n_signals = len(training_set if source is None else source)
    batch_size = check_batch_size(batch_size, method, n_signals)
    batch_size = batch_size if source is None else source.resolve_batch_size(batch_size)
    max_steps = resolve_max_steps(
        BatchSchedule(n_atoms, n_signals, batch_size), method, max_steps=max_steps, n_epochs=n_epochs, tol=tol
    )
    if init is None:
        check_atoms_per_signal(n_atoms, training_set)
    max_batch_size = min(batch_size or get_max_batch_size(n_atoms), len(training_set))
    training_set, unprojected_set, projection, intercept, learner, progress = call_with_signals(
        _initialize_run,
        training_set,
        settings,
        seed,
        max_batch_size,
        projection=projection,
        projection_kind=projection_kind,
        init=init,
        fixed_atoms=fixed_atoms,
        resume=resume,
    )

    sketch = None
    if solver == "saddle" and (resume is None or resume.sketched_atoms.size):
        n_steps = min(max_steps, _TYPICAL_STEPS_TO_CONVERGE) if tol else max_steps
        n_encodings = n_steps * BatchSchedule(n_atoms, n_signals, batch_size).typical_size
        sketch = call_with_signals(find_sketch, training_set, learner, n_encodings, seed)
    learner = dataclasses.replace(
        learner, executor=executor, n_task_threads=n_threads or 1, source=source, n_epochs=n_epochs or 0
    )
    if sketch:
        progress = learn_on_sketch(
            training_set, learner, sketch, progress, resume, batch_size, max_steps, tol, callback
        )
    elif resume is not None and resume.sketched_atoms.size:
        raise ValueError(
            f"resume is from learning on a sketch, but these arguments with {solver=} use none; specify the "
            "same solver and arguments as before"
        )
    else:
        progress = learner.run_steps(training_set, resume or progress, batch_size, max_steps, tol, callback)
    if not progress.history["n_nonzero"].any():
        raise ValueError(
            f"every code is empty with alpha={learner.alpha}, {positive_codes=} and {positive_atoms=}, so "
            "nothing was learned; specify a lower alpha, or allow negative values"
        )

    D = learner.make_dictionary(progress)
    if projection is None:
        return D if intercept is None else D.replace(intercept=intercept)
    return call_with_signals(_add_pixel_atoms, unprojected_set, D, projection, intercept, seed)


def _initialize_run(
    training_set: TrainingSet,
    settings: LearningSettings,
    seed: int,
    max_batch_size: int,
    *,
    projection: Projection | int | None,
    projection_kind: str,
    init: ArrayLike | Dictionary | None,
    fixed_atoms: ArrayLike | Dictionary | None,
    resume: Progress | None,
) -> tuple[TrainingSet, TrainingSet, Projection | None, np.ndarray | None, DictionaryLearner, Progress]:
    """Return ``(training_set, unprojected_set, projection, intercept, learner, progress)`` before step 1.

    All estimates that read `training_set` must be computed in this function, since a Dask worker may store
    the signals.
    """
    n_atoms, structure, is_complex = settings.n_atoms, settings.structure, settings.structure.is_complex
    if training_set.signals.observed is not None:
        settings.check_supports_missing_values()
    if (intercept := settings.estimate_intercept(training_set)) is not None:
        intercept = settings.refine_center(training_set, intercept)
    training_set = training_set.subtract_center(intercept)
    training_set.check_has_nonzero_signals()
    unprojected_set = training_set if projection is None else settings.weight_signals(training_set)
    projection = _check_projection(projection, projection_kind, unprojected_set, seed)
    n_real_features = projection.n_dims if projection else training_set.n_features
    dictionary_shape = (n_atoms, n_real_features // 2 if is_complex else n_real_features)
    check_learning_memory(n_atoms, n_real_features, max_batch_size, training_set.dtype)
    if resume is not None and resume.atoms.shape != dictionary_shape:
        raise ValueError(
            f"resume has atoms of shape {resume.atoms.shape}, but X and n_atoms require {dictionary_shape}"
        )
    init = None if init is None else check_init(init, dictionary_shape, projection, is_complex=is_complex)
    fixed_atoms = check_fixed_atoms(fixed_atoms, dictionary_shape, training_set.dtype, is_complex=is_complex)
    if projection:
        training_set = training_set.project_signals(projection)
        if not training_set.norms.any():
            raise ValueError(
                f"X has nothing to learn from: projection maps its {projection.n_features} feature(s) to "
                "zero in every signal; specify another projection or random_state"
            )
    max_norm = compute_group_norms(training_set.norms, training_set.group_labels).max()
    if settings.max_empty_code_norm >= max_norm:
        raise ValueError(
            f"alpha={settings.alpha} is at least the largest signal norm, {max_norm:.3g}, so every code is "
            "empty; specify a lower alpha"
        )
    training_set, leading_atoms, init, _ = settings.condition_signals(
        training_set, fixed_atoms, init, refine_offset=True
    )
    initial_atoms = make_initial_atoms(
        training_set,
        n_atoms,
        seed,
        init=init,
        fixed_atoms=leading_atoms,
        positive=settings.positive_atoms,
        structure=structure,
    )
    learner = settings.make_learner(
        training_set, initial_atoms, len(leading_atoms), has_init=init is not None
    )
    progress = learner.initialize_progress(training_set, initial_atoms, seed)
    progress = dataclasses.replace(progress, common_part=leading_atoms[len(fixed_atoms) :].ravel())
    if intercept is not None:
        intercept = structure.view_atoms(intercept)
        projected_intercept = projection.apply(intercept[None])[0] if projection else intercept
        progress = dataclasses.replace(progress, intercept=projected_intercept)
    return training_set, unprojected_set, projection, intercept, learner, progress


def _add_pixel_atoms(
    unprojected_set: TrainingSet,
    D: Dictionary,
    projection: Projection,
    intercept: np.ndarray | None,
    seed: int,
) -> Dictionary:
    """Return `D` with `projection`, `intercept`, and the `pixel_atoms` that fit `unprojected_set`."""
    sample_size = max(_MIN_PIXEL_ATOM_SIGNALS, SIGNALS_PER_PIXEL_ATOM * D.n_atoms)
    regression_indices = unprojected_set.sample_indices(sample_size, np.random.default_rng(seed))
    projected_rows = unprojected_set.project_signals(projection, regression_indices)[:].rows
    codes = D.encode_without_warning(projected_rows, unprojected_set.n_threads).codes
    prior_atoms = projection.adjoint(D.atoms, n_threads=unprojected_set.n_threads)
    return D.replace(
        preprocessing=Preprocessing(projection=projection),
        pixel_atoms=fit_pixel_atoms(unprojected_set, regression_indices, codes, prior_atoms),
        intercept=intercept,
    )


def get_default_max_steps(method: str) -> int:
    """Return the default `max_steps` of `learn_dictionary` for `method`."""
    return _DEFAULT_ONLINE_STEPS if method == "online" else _DEFAULT_FULL_BATCH_STEPS


def resolve_max_steps(
    schedule: BatchSchedule, method: str, *, max_steps: int | None, n_epochs: int | None, tol: float
) -> int:
    """Return `max_steps` or its default, increased to the number of steps that `n_epochs` requires."""
    if n_epochs is None:
        return max_steps or get_default_max_steps(method)
    default_max_steps = get_default_max_steps(method) if tol else 0
    return max(max_steps or default_max_steps, schedule.count_steps_for_epochs(n_epochs))


def check_batch_size(batch_size: int | None, method: str, n_signals: int) -> int | None:
    """Return the fixed batch size that `batch_size` and `method` imply, or None for growing batches."""
    if _checks.check_choice(method, "method", METHODS) == "online":
        return None if batch_size is None else _checks.check_int(batch_size, "batch_size")
    if batch_size is not None:
        raise ValueError(f"{batch_size=} requires method='online'; {method=} uses all of X at each step")
    return n_signals


def _check_projection(
    projection: Projection | int | None, kind: str, training_set: TrainingSet, seed: int
) -> Projection | None:
    """Return `projection` as an object, creating one of `kind` if it is an int."""
    if projection is not None and training_set.signals.observed is not None:
        raise ValueError("observed cannot be combined with projection, which requires complete signals")
    if projection is not None and not isinstance(projection, Projection):
        return make_projections(training_set, [_checks.check_int(projection, "projection")], kind, seed)[0]
    if kind != "orthogonal":
        raise ValueError(f"projection_kind={kind!r} requires a size; specify an int as projection")
    return projection
