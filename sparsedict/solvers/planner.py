"""Selection of solvers and methods by cost heuristics. The selection does not affect exact results."""

import functools
import math

import numpy as np

from .._arrays import round_up
from .._kernels.integer_products import HAS_FAST_INT8, INT8_MULTIPLY_ADDS_PER_FMA, WORDS_PER_BLOCK
from .._kernels.problem import OmpStoppingCriteria
from .._kernels.products import TILE_ROWS
from .._kernels.simd import ATOM_ALIGNMENT
from .._resources import get_available_memory
from . import thresholds
from .batch import Batch
from .names import STATIC_RULES
from .normalization import NormalizedLasso
from .plan import Deferral, Plan, Step
from .sketch import AtomSketch, find_principal_sketch

_LAM_SAMPLE_SIZE = 256
"""The approximate number of signals from which the median lam is estimated."""


def plan_lasso(
    batch: Batch, problem: NormalizedLasso, screening: str, solver: str, n_alphas: int, has_warm_start: bool
) -> Plan:
    """Return the plan for any form of the lasso.

    `solver` is "exact" for the fastest solver, "saddle" to prefer a sketch, or the name of a solver to force.
    """
    if solver in ("exact", "saddle"):
        solver_name = _select_lasso_solver(batch, problem, screening, solver == "saddle", n_alphas)
    elif unmet_requirement := _find_unmet_lasso_requirement(solver, batch, problem, screening):
        raise ValueError(f"solver={solver!r} requires {unmet_requirement}")
    else:
        solver_name = solver if len(batch) else "direct"

    if solver_name == "across_signals":
        fallback_solver = "gram" if batch.observed is None else "direct"
        return Plan((Step(solver_name), Step(fallback_solver, Deferral.FAILED_CHECK)))
    max_support = _compute_max_support(batch, problem) if problem.has_ridge else math.inf
    if solver_name not in ("working_sets", "sketch"):
        if screening in STATIC_RULES and solver_name == "direct":
            return _make_plan(Step(solver_name, None, screening, max_support, select_sketch(batch)))
        return _make_unsketched_plan(solver_name, screening, max_support)

    sketch = select_sketch(batch, is_required=solver == "sketch") if solver_name == "sketch" else None
    if solver == "sketch" and sketch is None:
        raise ValueError(
            f"solver='sketch' requires at least {thresholds.MIN_ATOMS_SKETCH} atoms of at least "
            f"{thresholds.MIN_FEATURES_SKETCH} features, with a decaying spectrum"
        )
    n_atoms, n_features = batch.atoms.atoms.shape
    has_many_atoms = n_atoms >= thresholds.MIN_ATOM_FEATURE_RATIO_FOR_SKETCHED_PASS * n_features
    is_pass_sketched = has_many_atoms and screening != "none" and batch.parents is None
    plan = _make_plan(
        Step(
            "working_sets", None, screening, max_support, select_sketch(batch) if is_pass_sketched else None
        ),
        Step("gram", Deferral.LARGE_SUPPORT, max_support=max_support),
        Step("direct", Deferral.TINY_LAM),
    )
    return plan._replace(warm_start_sketch=None if has_warm_start else sketch)


def _make_plan(*steps: Step) -> Plan:
    """Return a plan of `steps`, followed by the fallback steps for `DENSE_SUPPORT` and `FAILED_CHECK`."""
    return Plan((*steps, Step("newton", Deferral.DENSE_SUPPORT), Step("direct", Deferral.FAILED_CHECK)))


@functools.lru_cache(maxsize=32)
def _make_unsketched_plan(solver: str, screening: str, max_support: float) -> Plan:
    return _make_plan(Step(solver, None, screening, max_support))


def _select_lasso_solver(
    batch: Batch, problem: NormalizedLasso, screening: str, prefers_sketch: bool, n_alphas: int
) -> str:
    n_signals, (n_atoms, n_features) = len(batch.rows), batch.atoms.atoms.shape
    if n_signals == 0:
        return "direct"
    if batch.parents is None:
        if (
            n_signals >= thresholds.MIN_SIGNALS_SIMD_BATCH
            and _should_solve_across_signals(batch, is_omp=False)
            and not _find_unmet_lasso_requirement("across_signals", batch, problem, screening)
        ):
            return "across_signals"
        if batch.observed is None and is_gram_amortized(batch, n_alphas):
            max_atoms = max(
                thresholds.MAX_ATOMS_CACHED_GRAM, thresholds.MAX_ATOM_FEATURE_RATIO_FOR_GRAM * n_features
            )
            if n_atoms <= min(max_atoms, thresholds.MAX_ATOMS_GRAM):
                return (
                    "gram_int8"
                    if n_alphas == 1 and _is_int8_gram_faster(batch, problem, screening)
                    else "gram"
                )
        if n_atoms <= thresholds.MAX_ATOMS_DIRECT or problem.is_least_squares:
            return "direct"
    if prefers_sketch:
        min_features, max_lam = (
            thresholds.MIN_FEATURES_PREFERRED_SKETCH_START,
            thresholds.MAX_LAM_PREFERRED_SKETCH_START,
        )
    else:
        min_features, max_lam = thresholds.MIN_FEATURES_SKETCH_START, thresholds.MAX_LAM_SKETCH_START
    is_sketch_faster = (
        n_features >= min_features
        and n_alphas == 1
        and (prefers_sketch or (screening == "auto" and batch.parents is None))
        and not _find_unmet_lasso_requirement("sketch", batch, problem, screening)
        and _estimate_median_lam(batch, problem) <= max_lam
    )
    return "sketch" if is_sketch_faster else "working_sets"


def _find_unmet_lasso_requirement(
    solver: str, batch: Batch, problem: NormalizedLasso, screening: str
) -> str | None:
    """Return the first condition that prevents `solver` from solving `problem`, or None."""
    if solver in ("working_sets", "sketch"):
        if problem.is_least_squares:
            return "an l1 penalty or bound"
    elif batch.parents is not None:
        return "a flat dictionary, not a level of a hierarchy"
    if solver == "across_signals":
        if screening not in ("auto", "none"):
            return f"screening='auto' or 'none', not {screening!r}"
        if problem.has_unpenalized_atoms and not problem.is_least_squares:
            return "positive weights"
    if solver in ("gram_int8", "sketch") and problem.constraint is not None:
        return "alpha, not a bound"
    if solver == "gram_int8" and screening != "auto":
        return f"screening='auto', not {screening!r}"
    return _find_unmet_shape_requirement(solver, batch)


def _find_unmet_shape_requirement(solver: str, batch: Batch) -> str | None:
    n_atoms, n_features = batch.atoms.atoms.shape
    if solver in ("gram", "gram_int8", "batched_int8", "sketch") and batch.observed is not None:
        return "signals with no missing values (observed=None)"
    if solver in ("gram", "gram_int8") and n_atoms > thresholds.MAX_ATOMS_GRAM:
        return f"at most {thresholds.MAX_ATOMS_GRAM} atoms, but there are {n_atoms}"
    if solver == "across_signals" and n_atoms > thresholds.MAX_ATOMS_FORCED_SIMD_BATCH:
        return f"at most {thresholds.MAX_ATOMS_FORCED_SIMD_BATCH} atoms, but there are {n_atoms}"
    if solver.endswith("int8") and n_features > thresholds.MAX_FEATURES_INT8:
        return f"at most {thresholds.MAX_FEATURES_INT8} features, but there are {n_features}"
    return None


def _should_solve_across_signals(batch: Batch, is_omp: bool) -> bool:
    """Return whether `n_atoms` and `n_features` are within the thresholds for SIMD across signals."""
    n_atoms, n_features = batch.atoms.atoms.shape
    max_features = thresholds.MAX_FEATURES_SIMD_BATCH
    max_low_dim_atoms, max_elements = (
        thresholds.MAX_ATOMS_LOW_DIM_SIMD_BATCH,
        thresholds.MAX_ELEMENTS_LOW_DIM_SIMD_BATCH,
    )
    if batch.observed is not None and is_omp:
        max_low_dim_atoms = thresholds.MAX_ATOMS_MASKED_OMP_SIMD_BATCH
        max_elements = thresholds.MAX_ELEMENTS_MASKED_OMP_SIMD_BATCH
    elif batch.observed is not None:
        max_features = thresholds.MAX_FEATURES_MASKED_LASSO_SIMD_BATCH
    return (n_atoms <= thresholds.MAX_ATOMS_SIMD_BATCH and n_features <= max_features) or (
        n_atoms <= max_low_dim_atoms and n_atoms * n_features <= max_elements
    )


def is_gram_amortized(batch: Batch, n_alphas: int = 1) -> bool:
    """Return whether the atoms are reused or `n_alphas * len(batch)` solves amortize the Gram matrix."""
    n_solves = n_alphas * len(batch.rows)
    return batch.reuses_atoms or thresholds.MAX_ATOM_SOLVE_RATIO_FOR_GRAM * n_solves >= batch.atoms.n_atoms


def _is_int8_gram_faster(batch: Batch, problem: NormalizedLasso, screening: str) -> bool:
    n_atoms, n_features = batch.atoms.atoms.shape
    if (
        not HAS_FAST_INT8
        or len(batch.rows) < thresholds.MIN_SIGNALS_INT8_GRAM
        or n_atoms < thresholds.MIN_ATOMS_INT8_GRAM
        or n_features < thresholds.MIN_FEATURES_INT8_GRAM
        or _find_unmet_lasso_requirement("gram_int8", batch, problem, screening)
    ):
        return False
    if n_features >= thresholds.MIN_FEATURES_LOW_LAM_INT8_GRAM:
        return _estimate_median_lam(batch, problem) >= thresholds.MIN_LAM_INT8_GRAM
    return _estimate_median_lam(batch, problem) * n_atoms >= thresholds.MIN_LAM_TIMES_ATOMS_INT8_GRAM


def _estimate_median_lam(batch: Batch, problem: NormalizedLasso) -> float:
    sampled_signal_norms = np.sort(batch.norms[:: max(1, len(batch) // _LAM_SAMPLE_SIZE)])
    return float(problem.compute_lams(sampled_signal_norms[len(sampled_signal_norms) // 2]))


def _compute_max_support(batch: Batch, problem: NormalizedLasso) -> float:
    """Return the support size from which Newton's method on the residual is faster than the active set."""
    if batch.parents is not None:
        return math.inf
    support_limit = max(
        batch.atoms.n_features + thresholds.NEWTON_SUPPORT_MARGIN, thresholds.MIN_SUPPORT_NEWTON
    )
    has_strong_ridge = np.median(problem.penalty.l2) >= thresholds.MIN_RIDGE_EARLY_NEWTON
    return min(support_limit, thresholds.MIN_SUPPORT_EARLY_NEWTON) if has_strong_ridge else support_limit


def plan_omp(batch: Batch, criteria: OmpStoppingCriteria, solver: str) -> Plan:
    """Return the plan for OMP. `solver` is "exact" for the fastest solver, or the name of one to force."""
    if solver == "exact":
        solver_name = _select_omp_solver(batch, criteria.n_nonzero)
        return _make_omp_plan(
            solver_name, solver_name == "batched_int8" and len(batch) >= thresholds.MIN_SIGNALS_INT8_PROBE
        )
    if unmet_requirement := _find_unmet_shape_requirement(solver, batch):
        raise ValueError(f"solver={solver!r} requires {unmet_requirement}")
    if solver == "across_signals" and criteria.n_nonzero > thresholds.MAX_OMP_STEPS_SIMD_BATCH:
        raise ValueError(
            f"solver={solver!r} requires n_nonzero of at most {thresholds.MAX_OMP_STEPS_SIMD_BATCH}"
        )
    return _make_omp_plan(solver, False)


def plan_multipass_omp(
    batch: Batch, criteria: OmpStoppingCriteria, solver: str, n_passes: int | None
) -> Plan:
    """Return the plan for ``method="multipass"``, which is exact OMP where multipass would not be faster.

    This choice changes the codes, so it depends on the problem's shape and not on the number of signals.
    """
    n_atoms, n_features = batch.atoms.atoms.shape
    min_atoms = thresholds.MIN_ATOMS_SINGLE_PASS if n_passes == 1 else thresholds.MIN_ATOMS_MULTIPASS
    is_multipass_faster = (
        HAS_FAST_INT8
        and n_atoms >= min_atoms
        and thresholds.MIN_FEATURES_MULTIPASS <= n_features <= thresholds.MAX_FEATURES_MULTIPASS
        and thresholds.MIN_FEATURE_NONZERO_RATIO_FOR_MULTIPASS * criteria.n_nonzero <= n_features
    )
    if solver == "multipass" or is_multipass_faster:
        return Plan((Step("multipass", n_passes=n_passes), Step("batched", Deferral.FAILED_CHECK)))
    return plan_omp(batch, criteria, solver)


@functools.cache
def _make_omp_plan(solver: str, needs_probe: bool) -> Plan:
    return Plan((Step(solver), Step("batched", Deferral.FAILED_CHECK)), needs_probe=needs_probe)


def _select_omp_solver(batch: Batch, n_steps: int) -> str:
    n_signals, (n_atoms, n_features) = len(batch.rows), batch.atoms.atoms.shape
    if (
        n_signals >= thresholds.MIN_SIGNALS_SIMD_BATCH
        and n_steps <= thresholds.MAX_OMP_STEPS_SIMD_BATCH
        and _should_solve_across_signals(batch, is_omp=True)
    ):
        return "across_signals"
    if batch.observed is not None:
        return "batched"
    uses_int8 = (
        HAS_FAST_INT8
        and thresholds.MIN_FEATURES_INT8 <= n_features <= thresholds.MAX_FEATURES_INT8
        and n_atoms >= thresholds.MIN_ATOMS_INT8_OMP
        and n_signals >= thresholds.MIN_SIGNALS_INT8_OMP
    )
    if batch.reuses_atoms and n_atoms <= thresholds.MAX_ATOMS_GRAM:
        return "gram"
    if _is_gram_omp_faster(batch, n_steps, uses_int8) and _has_memory_for_gram(batch):
        return "gram"
    return "batched_int8" if uses_int8 else "batched"


def _has_memory_for_gram(batch: Batch) -> bool:
    n_atoms = batch.atoms.n_atoms
    gram_bytes = n_atoms * n_atoms * batch.atoms.dtype.itemsize
    return (
        n_atoms <= thresholds.MAX_ATOMS_GRAM
        or gram_bytes <= thresholds.MAX_GRAM_MEMORY_FRACTION * get_available_memory()
    )


def _is_gram_omp_faster(batch: Batch, n_steps: int, uses_int8: bool) -> bool:
    """Return whether Gram OMP has a lower estimated cost per signal than batched OMP."""
    n_signals, (n_atoms, n_features) = max(len(batch.rows), 1), batch.atoms.atoms.shape
    product_cost = n_atoms * n_features
    build_cost = n_atoms * (product_cost / 2 + thresholds.GRAM_BUILD_COST_PER_ENTRY * n_atoms) / n_signals
    is_cached = n_atoms <= thresholds.MAX_ATOMS_CACHED_GRAM
    row_cost = thresholds.GRAM_ROW_COST_PER_ATOM if is_cached else thresholds.UNCACHED_GRAM_ROW_COST_PER_ATOM
    gram_step_cost = n_atoms * (row_cost + thresholds.GRAM_UPDATE_COST_PER_ATOM_AND_STEP * n_steps)
    if uses_int8:
        int8_product_cost = n_atoms * round_up(n_features, 4 * WORDS_PER_BLOCK)
        int8_speedup = thresholds.INT8_EFFICIENCY * INT8_MULTIPLY_ADDS_PER_FMA
        step_cost = int8_product_cost / int8_speedup + thresholds.INT8_SELECTION_COST_PER_ATOM * n_atoms
    else:
        # A matrix product costs the same for any number of signals up to a register tile.
        step_cost = (
            product_cost * max(1.0, TILE_ROWS / n_signals)
            + thresholds.BATCHED_SELECTION_COST_PER_ATOM * n_atoms
        )
    step_cost += thresholds.BATCHED_ORTHOGONALIZATION_COST_PER_FEATURE_AND_STEP * n_features * n_steps
    return build_cost + product_cost + n_steps * gram_step_cost < n_steps * (
        step_cost + thresholds.BATCHED_STEP_OVERHEAD
    )


def select_sketch(batch: Batch, is_required: bool = False) -> AtomSketch | None:
    """Return the atoms' principal sketch, or None if the spectrum is flat or a sketch would not save time.

    With `is_required`, the number of signals that amortize the sketch's cost is ignored.
    """
    atoms = batch.atoms
    sketch_size = round_up(atoms.n_features // thresholds.FEATURES_PER_SKETCH_DIRECTION, ATOM_ALIGNMENT)
    min_atoms = max(thresholds.MIN_ATOMS_SKETCH, thresholds.MIN_ATOMS_PER_SKETCH_DIRECTION * sketch_size)
    if atoms.n_features < thresholds.MIN_FEATURES_SKETCH or atoms.n_atoms < min_atoms:
        return None
    if not (
        is_required
        or batch.reuses_atoms
        or len(batch) >= thresholds.MIN_SIGNALS_PER_SKETCH_DIRECTION * sketch_size
    ):
        return None
    can_double = atoms.n_features >= thresholds.MIN_FEATURES_PER_DOUBLED_DIRECTION * 2 * sketch_size
    sketch_sizes = [sketch_size, 2 * sketch_size] if can_double else [sketch_size]
    return atoms.get_or_build("sketch", lambda: find_principal_sketch(atoms, sketch_sizes, batch.n_threads))


def should_switch_to_gram(batch: Batch, support_sizes: np.ndarray) -> bool:
    """Return whether working sets should defer signals with `support_sizes` to the Gram solver.

    Each round of working sets recomputes the Gram matrix of every support.
    """
    n_atoms, mean_support_size = batch.atoms.n_atoms, support_sizes.sum() / max(len(support_sizes), 1)
    return bool(
        mean_support_size >= thresholds.MIN_SUPPORT_GRAM_SWITCH
        and batch.parents is None
        and not _find_unmet_shape_requirement("gram", batch)
        and thresholds.GRAM_SWITCH_COST_RATIO * len(support_sizes) * mean_support_size**2 >= n_atoms**2
    )


def should_scan_panels(batch: Batch) -> bool:
    """Return whether the direct lasso solver reads the atoms in panels rather than row by row."""
    return (
        len(batch.rows) >= thresholds.MIN_SIGNALS_PANELS
        and batch.atoms.n_features <= thresholds.MAX_FEATURES_PANEL_SCAN
    )


def should_pack_omp_panels(batch: Batch) -> bool:
    """Return whether batched OMP reads the atoms in panels, which masked signals require."""
    return len(batch.rows) >= thresholds.MIN_SIGNALS_PANELS or batch.observed is not None


def should_use_int8_pass(n_features: int, lams: np.ndarray, max_inverse_weight: float, capacity: int) -> bool:
    """Return whether a correlation pass for working sets of `capacity` uses int8 rather than int16."""
    return bool(
        HAS_FAST_INT8
        and thresholds.MIN_FEATURES_INT8_PASS <= n_features <= thresholds.MAX_FEATURES_INT8
        and capacity <= thresholds.MAX_WORKING_SET_INT8_PASS
        and 2 * np.count_nonzero(lams >= thresholds.MIN_LAM_INT8_PASS * max_inverse_weight) >= len(lams)
    )


def should_visit_survivors(survivor_counts: np.ndarray, n_atoms: int, is_pass_sketched: bool) -> np.ndarray:
    """Return, for each signal, whether separate products with its survivors cost less than a full pass."""
    product_cost = (
        thresholds.SKETCHED_SINGLE_PRODUCT_COST if is_pass_sketched else thresholds.SINGLE_PRODUCT_COST
    )
    return survivor_counts <= n_atoms // product_cost
