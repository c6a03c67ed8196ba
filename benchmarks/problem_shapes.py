"""Benchmarks on the problem shapes of stains, spectra and embeddings, and of screening on patches."""

import numpy as np
import scipy.optimize
import skimage.data
import spams
from coders import compare_lasso, compare_omp
from common import (
    compute_residual_norms,
    format_duration,
    format_durations,
    format_rates,
    make_sparse_signals,
    register_benchmark,
    time_interleaved,
)

import sparsedict as sd


def make_stain_problem(n_stains):
    """Return a million optical densities from a stained slide, and `n_stains` standard stain vectors."""
    slide = np.tile(skimage.data.immunohistochemistry(), (2, 2, 1)).reshape(-1, 3)[:1_000_000]
    stains = np.float32([[0.65, 0.70, 0.29], [0.27, 0.57, 0.78], [0.07, 0.99, 0.11]])[:n_stains]
    return -np.log(np.maximum(slide, 1) / np.float32(255)), stains / np.linalg.norm(
        stains, axis=1, keepdims=True
    )


@register_benchmark("small")
def benchmark_small_dictionaries(data):
    for n_stains in (2, 3):
        yield compare_lasso(
            f"Stains: non-negative, 3 × {n_stains}",
            *make_stain_problem(n_stains),
            0.01,
            positive=True,
            repeats=9,
        )
    yield compare_lasso("Lasso, 8 × 12", *make_sparse_signals(8, 12, 200_000, 2), repeats=9)
    yield compare_lasso(
        "Non-negative lasso, 200 × 12", *make_sparse_signals(200, 12, 50_000, 3), positive=True, repeats=9
    )


@register_benchmark("single")
def benchmark_single_signal(data):
    X, D, alpha = data.load_workload("small")
    rows, dictionary = [x[None] for x in X[:1000]], sd.Dictionary(D)
    times, _ = time_interleaved(
        lambda: [sd.lasso(x, D, alpha, n_threads=1) for x in rows],
        lambda: [spams.lasso(x.T, D=D.T, lambda1=alpha, numThreads=1) for x in rows],
        lambda: [sd.lasso(x, dictionary, alpha) for x in rows],
        repeats=9,
    )
    our_seconds, peer_seconds, dictionary_seconds = (seconds / len(rows) for seconds in times)
    yield (
        "One signal, 64 × 256",
        *format_durations(our_seconds, peer_seconds),
        f"{format_duration(dictionary_seconds)} on a `Dictionary`",
    )


@register_benchmark("embeddings")
def benchmark_embeddings(data):
    for shape in ((384, 4096, 2000, 20), (128, 4096, 2000, 16), (768, 16_384, 1000, 32)):
        label = "OMP, {} × {:,}, {:,} signals of {}".format(*shape)
        yield compare_omp(label, *make_sparse_signals(*shape)[:2], shape[3], repeats=3)


def load_token_problem(directory):
    """Return 2,000 held-out token embeddings, and 8,192 atoms that were learned from the other embeddings.

    `directory` must contain GPT-2's `wte.weight` as gpt2_wte.npy. The atoms are cached in the same directory.
    """
    embeddings = np.random.default_rng(0).permutation(np.load(directory / "gpt2_wte.npy"))
    atoms_path = directory / "gpt2_wte_atoms.npy"
    if not atoms_path.exists():
        dictionary = sd.learn_dictionary(
            embeddings[2000:], 8192, n_nonzero=32, max_steps=12, tol=0, random_state=0
        )
        np.save(atoms_path, dictionary.atoms)
    return embeddings[:2000], np.load(atoms_path)


@register_benchmark("multipass")
def benchmark_multipass_omp(data):
    X, D = load_token_problem(data.directory)
    (multipass_seconds, exact_seconds, peer_seconds), codes = time_interleaved(
        lambda: sd.omp(X, D, n_nonzero=32, method="multipass", n_threads=1).codes,
        lambda: sd.omp(X, D, n_nonzero=32, n_threads=1).codes,
        lambda: spams.omp(X.T, D.T, L=32, eps=0.0, lambda1=0.0, numThreads=1).T,
        repeats=3,
        time_budget=25,
    )
    multipass_error, exact_error, peer_error = (
        np.mean(compute_residual_norms(X, D, solver_codes) ** 2) for solver_codes in codes
    )
    for method, seconds, sq_error in (
        ("Multipass", multipass_seconds, multipass_error),
        ("Exact", exact_seconds, exact_error),
    ):
        yield (
            f"{method} OMP, GPT-2 token embeddings, 768 × 8,192, k 32",
            *format_rates(len(X), seconds, peer_seconds),
            f"squared residual {sq_error / peer_error:.4f} times the peer's",
        )


@register_benchmark("unmixing")
def benchmark_unmixing(data):
    rng, bands = np.random.default_rng(0), np.linspace(0, 1, 200)
    spectral_peaks = np.exp(
        -0.5 * ((bands - rng.random((100, 5, 1))) / rng.uniform(0.02, 0.15, (100, 5, 1))) ** 2
    )
    D = (
        0.4
        + rng.uniform(-0.2, 0.3, (100, 1)) * bands
        + (rng.uniform(-0.15, 0.15, (100, 5, 1)) * spectral_peaks).sum(axis=1)
    )
    X = np.einsum("ij,ijk->ik", rng.dirichlet(np.ones(4), 5000), D[rng.integers(0, 100, (5000, 4))])
    X += 0.005 * rng.standard_normal(X.shape)
    times, codes = time_interleaved(
        lambda: sd.nnls(X, D, sum_to_one=True, n_threads=1).codes,
        lambda: spams.decompSimplex(X.T, D.T, computeXtX=True, numThreads=1).T,
    )
    quality_report = "residual " + " against ".join(
        f"{compute_residual_norms(X, D, solver_codes).mean():.6f}" for solver_codes in codes
    )
    yield "Sum-to-one unmixing, 200 × 100, float64", *format_rates(len(X), *times), quality_report
    (our_seconds, peer_seconds), codes = time_interleaved(
        lambda: sd.nnls(X, D, n_threads=1).codes[:500],
        lambda: np.array([scipy.optimize.nnls(D.T, x)[0] for x in X[:500]]),
    )
    quality_report = "residual " + " against ".join(
        f"{compute_residual_norms(X[:500], D, solver_codes).mean():.6f}" for solver_codes in codes
    )
    yield (
        "NNLS on the same",
        *format_rates(len(X), our_seconds, peer_seconds * len(X) / 500, "SciPy"),
        quality_report,
    )


@register_benchmark("dense_codes")
def benchmark_dense_codes(data):
    rng = np.random.default_rng(0)
    X, D = rng.standard_normal((50, 64)), rng.standard_normal((5000, 64))
    (seconds,), (result,) = time_interleaved(lambda: sd.lasso(X, D, 0.01, l2=1000, n_threads=1))
    quality_report = f"{result.codes.nnz / len(X):,.0f} non-zeros per code; worst gap {result.gap.max():.0e}"
    yield (
        "Elastic net, `l2=1000`, 64 × 5,000, float64, per signal",
        format_duration(seconds / len(X)),
        "",
        "",
        quality_report,
    )


@register_benchmark("screening")
def benchmark_screening(data):
    X, D, _ = data.load_workload("large")
    rules = ("auto", "st1", "st2", "st3", "edpp", "dome")
    for alpha in (0.8, 0.5, 0.15):
        calls = [
            lambda rule=rule, alpha=alpha: sd.lasso(X, D, alpha, screening=rule, n_threads=1)
            for rule in ("none", *rules)
        ]
        (unscreened_seconds, *times), (_, *results) = time_interleaved(*calls, repeats=7, time_budget=12)
        for rule, seconds, result in zip(rules, times, results, strict=True):
            screening_report = f"{result.n_screened.mean() / len(D):.1%} screened"
            yield (
                f'`"{rule}"`, alpha {alpha}',
                *format_rates(len(X), seconds, unscreened_seconds, '`"none"`'),
                screening_report,
            )
