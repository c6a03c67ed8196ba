"""Data, timing and independent checks that the benchmarks share."""

import functools
import time
from pathlib import Path

import numpy as np
import scipy.sparse

import sparsedict as sd

BENCHMARKS, SWEEPS = {}, {}


def register_benchmark(name, registry=BENCHMARKS):
    """Return a decorator that registers a generator under the command-line `name`.

    The generator yields table rows: (workload, sparsedict result, peer result, ratio, quality report).
    """
    return lambda function: registry.setdefault(name, function)


def register_sweep(name):
    """Return a decorator that registers a benchmark on problem shapes that were not used for tuning."""
    return register_benchmark(name, SWEEPS)


def time_interleaved(*calls, repeats=5, time_budget=6):
    """Return the median time and the result of each of `calls`, run in alternation after a warm-up.

    Each is timed `repeats` times, or until `time_budget` seconds have elapsed, but at least twice.
    """
    results, times = [call() for call in calls], [[] for _ in calls]
    start_time = time.perf_counter()
    while len(times[0]) < repeats and (len(times[0]) < 2 or time.perf_counter() - start_time < time_budget):
        for call, call_times in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            call_times.append(time.perf_counter() - start)
    return [float(np.median(call_times)) for call_times in times], results


def time_call(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compute_objective(X, D, codes, alpha):
    W = scipy.sparse.csr_array(codes).astype(float)
    return ((X - W @ D.astype(float)) ** 2).sum(axis=1) / 2 + alpha * abs(W).sum(axis=1)


def compute_gap(X, D, codes, alpha, observed=True, positive=False):
    W, X, D = scipy.sparse.csr_array(codes).astype(float), X.astype(float), D.astype(float)
    R = (X - W @ D) * observed
    correlations = (block @ D.T for block in np.array_split(R, 1 + len(R) * len(D) // 10**7))
    dual_scale = alpha / np.maximum(
        alpha,
        np.concatenate(
            [(correlation if positive else abs(correlation)).max(axis=1) for correlation in correlations]
        ),
    )
    squared_norms = (R**2).sum(axis=1)
    primal = squared_norms / 2 + alpha * abs(W).sum(axis=1)
    return (primal - dual_scale * (X * R).sum(axis=1) + dual_scale**2 * squared_norms / 2) / np.maximum(
        primal, 1e-300
    )


def format_gaps(gaps, peer_gaps, dtype):
    tol = 1e-4 if dtype == np.float32 else 1e-8
    return f"worst gap {gaps.max():.0e}; the peer misses {tol:.0e} on {np.mean(~(peer_gaps <= tol)):.1%}"


def compute_residual_norms(X, D, codes, observed=True):
    return np.linalg.norm((X - scipy.sparse.csr_array(codes) @ D.astype(float)) * observed, axis=1)


def compute_psnr(image, reference):
    return 10 * np.log10(255**2 / np.mean((np.clip(image, 0, 255) - reference.astype(float)) ** 2))


def format_rates(n_signals, seconds, peer_seconds, peer_name="SPAMS"):
    return (
        f"{n_signals / seconds:,.0f}/s",
        f"{peer_name} {n_signals / peer_seconds:,.0f}/s",
        f"{peer_seconds / seconds:.1f}×",
    )


def format_duration(seconds):
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"


def format_durations(seconds, peer_seconds, peer_name="SPAMS"):
    return (
        format_duration(seconds),
        f"{peer_name} {format_duration(peer_seconds)}",
        f"{peer_seconds / seconds:.1f}×",
    )


def make_sparse_signals(n_features, n_atoms, n_signals, n_nonzero, dtype=np.float32):
    """Return `(X, D, alpha)`: noisy sums of `n_nonzero` random atoms, and an alpha for that sparsity."""
    rng, normalization = np.random.default_rng(0), sd.Preprocessing(normalize=True)
    D = normalization.apply(rng.standard_normal((n_atoms, n_features), dtype)).signals
    X = 0.1 * np.sqrt(n_nonzero / n_features) * rng.standard_normal((n_signals, n_features))
    for _ in range(n_nonzero):
        X += D[rng.integers(0, n_atoms, n_signals)] * rng.uniform(0.5, 1.5, (n_signals, 1))
    return normalization.apply(X.astype(dtype)).signals, D, float(0.2 / np.sqrt(n_nonzero))


class BenchmarkData:
    """The data sets in `directory`. Atoms are derived from the Kodak images, and signals from Set12."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.get_learned_atoms = functools.cache(self._learn_atoms)

    def load_images(self, name):
        return [sd.read_image(path) for path in sorted((self.directory / name).glob("*.png"))]

    def load_labeled_dataset(self, name):
        with np.load(self.directory / "sets" / f"{name}.npz") as file:
            return file["X"].reshape(len(file["X"]), -1), file["y"].ravel()

    def sample_patches(self, name, patch_size, n_patches, channels=1, seed=0):
        """Return `n_patches` centered unit-norm patches from the image set `name`."""
        rows = sd.sample_patches(
            self.directory / name,
            patch_size,
            n_patches + n_patches // 10 + 16,
            channels=channels,
            random_state=seed,
        )
        rows = sd.Preprocessing(channels=channels, center=True, normalize=True).apply(rows).signals
        return np.ascontiguousarray(rows[rows.any(axis=1)][:n_patches])

    def _learn_atoms(self, patch_size, n_atoms, alpha):
        D = sd.learn_dictionary(
            self.sample_patches("kodak", patch_size, 100_000),
            n_atoms,
            alpha=alpha,
            max_steps=80,
            random_state=0,
        )
        return np.array(D.atoms)

    def load_workload(self, name):
        """Return `(X, D, alpha)` for the workload `name`: "small", "medium" or "large"."""
        if name == "small":
            return self.sample_patches("set12", 8, 20_000), self.get_learned_atoms(8, 256, 0.15), 0.15
        if name == "medium":
            return self.sample_patches("set12", 16, 2000), self.get_learned_atoms(16, 1024, 0.1), 0.1
        return self.sample_patches("set12", 16, 4000), self.sample_patches("kodak", 16, 16_384), 0.15
