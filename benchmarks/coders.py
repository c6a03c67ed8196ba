"""Benchmarks of each coder against its equivalents in SPAMS and scikit-learn."""

import numpy as np
import spams
from common import (
    compute_gap,
    compute_objective,
    compute_residual_norms,
    format_gaps,
    format_rates,
    register_benchmark,
    time_interleaved,
)
from sklearn.decomposition import sparse_encode

import sparsedict as sd

WORKLOAD_LABELS = {"small": "8×8, 256 atoms", "medium": "16×16, 1,024 atoms", "large": "16×16, 16,384 atoms"}


def compare_lasso(label, X, D, alpha, positive=False, **timing_options):
    # SPAMS requires Fortran order, which the transpose of a C-ordered array has.
    times, (our_codes, peer_codes) = time_interleaved(
        lambda: sd.lasso(X, D, alpha, positive=positive, n_threads=1).codes,
        lambda: spams.lasso(X.T, D=D.T, lambda1=alpha, pos=positive, numThreads=1),
        **timing_options,
    )
    return (
        label,
        *format_rates(len(X), *times),
        format_gaps(
            *(compute_gap(X, D, codes, alpha, positive=positive) for codes in (our_codes, peer_codes.T)),
            X.dtype,
        ),
    )


def compare_omp(label, X, D, n_nonzero=None, max_error=0.0, **timing_options):
    times, (our_codes, peer_codes) = time_interleaved(
        lambda: sd.omp(X, D, n_nonzero=n_nonzero, max_error=max_error or None, n_threads=1).codes,
        lambda: spams.omp(X.T, D.T, L=n_nonzero or X.shape[1], eps=max_error**2, lambda1=0.0, numThreads=1),
        **timing_options,
    )
    quality_report = (
        f"residual {compute_residual_norms(X, D, our_codes).mean():.4f} "
        f"against {compute_residual_norms(X, D, peer_codes.T).mean():.4f}"
    )
    return label, *format_rates(len(X), *times), quality_report


def compare_masked_lasso(label, X, D, alpha, **timing_options):
    observed = np.random.default_rng(0).random(X.shape) < 0.7
    # SPAMS scales its penalty by the fraction of observed values.
    observed = observed[0][np.argsort(np.random.default_rng(1).random(X.shape), axis=1)]
    times, (our_codes, peer_codes) = time_interleaved(
        lambda: sd.lasso(X, D, alpha, observed=observed, n_threads=1).codes,
        lambda: spams.lassoMask(X.T, D.T, observed.T, lambda1=alpha / observed.mean(), numThreads=1),
        **timing_options,
    )
    return (
        label,
        *format_rates(len(X), *times),
        format_gaps(
            *(compute_gap(X, D, codes, alpha, observed) for codes in (our_codes, peer_codes.T)), X.dtype
        ),
    )


def compare_masked_omp(label, X, D, n_nonzero, **timing_options):
    observed = np.random.default_rng(0).random(X.shape) < 0.7
    times, codes = time_interleaved(
        lambda: sd.omp(X, D, n_nonzero=n_nonzero, observed=observed, n_threads=1).codes,
        lambda: spams.ompMask(X.T, D.T, observed.T, L=n_nonzero, eps=0.0, lambda1=0.0, numThreads=1).T,
        **timing_options,
    )
    quality_report = " against ".join(
        f"{compute_residual_norms(X, D, solver_codes, observed).mean():.4f}" for solver_codes in codes
    )
    return label, *format_rates(len(X), *times), f"residual {quality_report}"


def compare_constrained_lasso(label, X, D, constraint_name, bound, **timing_options):
    mode, lambda1 = (1, bound**2) if constraint_name == "max_error" else (0, bound)
    times, codes = time_interleaved(
        lambda: sd.lasso_constrained(X, D, n_threads=1, **{constraint_name: bound}).codes,
        lambda: spams.lasso(X.T, D=D.T, lambda1=lambda1, mode=mode, numThreads=1).T,
        **timing_options,
    )
    summaries = (
        f"ℓ1 {abs(solver_codes).sum() / len(X):.4f}, "
        f"residual {compute_residual_norms(X, D, solver_codes).mean():.4f}"
        for solver_codes in codes
    )
    return label, *format_rates(len(X), *times), " against ".join(summaries)


def compare_lasso_path(label, X, D, alphas, **timing_options):
    times, codes = time_interleaved(
        lambda: sd.lasso_path(X, D, alphas, n_threads=1)[-1].codes,
        lambda: [spams.lasso(X.T, D=D.T, lambda1=alpha, numThreads=1) for alpha in alphas][-1].T,
        **timing_options,
    )
    return (
        label,
        *format_rates(len(X), *times),
        format_gaps(*(compute_gap(X, D, solver_codes, alphas[-1]) for solver_codes in codes), X.dtype),
    )


@register_benchmark("lasso")
def benchmark_lasso(data):
    X, D, alpha = data.load_workload("small")
    yield compare_lasso(f"Lasso, {WORKLOAD_LABELS['small']}", X, D, alpha, repeats=9)
    yield compare_lasso("The same in float64", X.astype(float), D.astype(float), alpha, repeats=9)
    (seconds, peer_seconds), codes = time_interleaved(
        lambda: sd.lasso(X, D, alpha, n_threads=1).codes,
        lambda: sparse_encode(X[:2000], D, algorithm="lasso_lars", alpha=alpha),
    )
    quality_report = format_gaps(
        compute_gap(X, D, codes[0], alpha), compute_gap(X[:2000], D, codes[1], alpha), X.dtype
    )
    yield (
        "The same, float32",
        *format_rates(len(X), seconds, peer_seconds * len(X) / 2000, "scikit-learn"),
        quality_report,
    )
    yield compare_lasso(f"Lasso, {WORKLOAD_LABELS['medium']}", *data.load_workload("medium"), repeats=9)


@register_benchmark("large")
def benchmark_large_dictionary(data):
    X, D, _ = data.load_workload("large")
    for alpha in (0.15, 0.5):
        yield compare_lasso(
            f"Lasso, {WORKLOAD_LABELS['large']}, alpha {alpha}", X, D, alpha, repeats=3, time_budget=15
        )


@register_benchmark("omp")
def benchmark_omp(data):
    for name in ("small", "medium"):
        yield compare_omp(
            f"OMP, 10 atoms, {WORKLOAD_LABELS[name]}", *data.load_workload(name)[:2], 10, repeats=9
        )
    yield compare_omp(
        f"OMP to error 0.3, {WORKLOAD_LABELS['small']}", *data.load_workload("small")[:2], max_error=0.3
    )


@register_benchmark("variants")
def benchmark_lasso_variants(data):
    X, D, alpha = data.load_workload("small")
    yield compare_lasso("Non-negative lasso", X, D, alpha, positive=True)
    for name, bound in (("max_error", 0.4), ("max_l1", 1.2)):
        yield compare_constrained_lasso(f"Lasso with `{name}={bound}`", X, D, name, bound)
    yield compare_lasso_path("Path of 10 alphas", X[:4000], D, np.geomspace(0.6, alpha, 10))
    yield compare_masked_lasso("Lasso, 30% of values missing", X[:4000], D, 0.1)
    yield compare_masked_omp("OMP, 30% of values missing", X[:4000], D, 10)


@register_benchmark("sketch")
def benchmark_sketched_lasso(data):
    X, D = data.sample_patches("set12", 64, 512), sd.Dictionary(data.sample_patches("kodak", 64, 16_384))
    sketch, refine_modes = sd.sketch_dictionary(D, 512, random_state=0), ("none", "refit", "certify")
    calls = [
        lambda refine=refine: sd.sketched_lasso(X, sketch, 0.05, refine=refine, n_threads=1)
        for refine in refine_modes
    ]
    (exact_seconds, *times), results = time_interleaved(
        lambda: sd.lasso(X, D, 0.05, n_threads=1), *calls, repeats=2
    )
    exact_objective, *sketched_objectives = (
        compute_objective(X, D.atoms, result.codes, 0.05) for result in results
    )
    for refine, seconds, objective in zip(refine_modes, times, sketched_objectives, strict=True):
        quality_report = f"median objective excess {np.median(objective / exact_objective - 1):z.2%}"
        yield (
            f"Sketch of 512, 64×64, 16,384 atoms, `{refine}`",
            *format_rates(len(X), seconds, exact_seconds, "`lasso`"),
            quality_report,
        )


@register_benchmark("hierarchy")
def benchmark_hierarchy(data):
    X_train, X = data.sample_patches("kodak", 16, 100_000), data.sample_patches("set12", 16, 4000)
    tree = sd.learn_hierarchy(X_train, (256, 32_768), (80, 176), (0.3, 0.15), random_state=0, max_steps=6)
    flat_dictionary = sd.Dictionary(X_train[:32_768])
    times, results = time_interleaved(
        lambda: tree.encode(X, n_threads=1), lambda: sd.lasso(X, flat_dictionary, 0.15, n_threads=1)
    )
    residuals = (
        compute_residual_norms(X, atoms, encoding.codes).mean()
        for atoms, encoding in zip((tree.pixel_atoms, flat_dictionary.atoms), results, strict=True)
    )
    yield (
        "Hierarchy, 16×16, 256 parents, 32,768 leaves",
        *format_rates(len(X), *times, "flat `lasso`"),
        "residual in pixels {:.2f} against {:.2f}".format(*residuals),
    )
