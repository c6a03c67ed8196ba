"""Benchmarks of the group, joint and complex lasso and of joint OMP, against SPAMS, scikit-learn and SPORCO.

Run ``python benchmarks/structured.py DATA [NAME...]``. A peer's iteration count is the smallest tested count
at which 90% of its codes reach the gap, so that it spends no time on stopping tests or on excess accuracy.
"""

import argparse
import warnings

import numpy as np
import scipy.sparse
import spams
import threadpoolctl
from common import (
    BenchmarkData,
    compute_residual_norms,
    format_rates,
    make_sparse_signals,
    register_benchmark,
    time_interleaved,
)
from sklearn.linear_model import MultiTaskLasso

import sparsedict as sd

TOL = 1e-4
GROUP_SIZE = 8
MIN_CONVERGED_FRACTION = 0.9
ITERATION_COUNTS = [round(10 * 1.5**exponent) for exponent in range(14)]


def compute_block_gaps(X, D, codes, alpha, rows_per_block=1, atoms_per_block=1):
    """Return the relative duality gap of each group of rows, for a penalty on blocks of the codes."""
    dtype = np.result_type(X, D, np.float64)
    X, D, W = X.astype(dtype), D.astype(dtype), scipy.sparse.csr_array(codes).toarray().astype(dtype)
    R, n_groups = X - W @ D, len(X) // rows_per_block

    def compute_block_norms(matrix):
        blocks = matrix.reshape(n_groups, rows_per_block, -1, atoms_per_block)
        return np.sqrt((abs(blocks) ** 2).sum(axis=(1, 3)))

    dual_scales = alpha / np.maximum(alpha, compute_block_norms(R @ D.conj().T).max(axis=1))
    sq_errors, signal_products = (np.vecdot(Y, R).real.reshape(n_groups, -1).sum(axis=1) for Y in (R, X))
    primal_objectives = sq_errors / 2 + alpha * compute_block_norms(W).sum(axis=1)
    return 1 - (dual_scales * signal_products - dual_scales**2 * sq_errors / 2) / primal_objectives


def compare_convex_coders(label, X, encode, peers, compute_gaps, n_peer_signals):
    """Yield one table row per peer. Each peer is ``solve(X, n_iterations)``, run on `n_peer_signals` rows."""
    peer_signals = X[:n_peer_signals]
    for peer_name, solve_with_peer in peers.items():
        for n_iterations in ITERATION_COUNTS:
            peer_gaps = compute_gaps(peer_signals, solve_with_peer(peer_signals, n_iterations))
            if np.mean(peer_gaps <= TOL) >= MIN_CONVERGED_FRACTION:
                break
        (seconds, peer_seconds), (codes, _) = time_interleaved(
            lambda: encode(X).codes,
            lambda solve=solve_with_peer, count=n_iterations: solve(peer_signals, count),
            repeats=3,
            time_budget=1,
        )
        yield (
            label,
            *format_rates(len(X), seconds, peer_seconds * len(X) / len(peer_signals), peer_name),
            f"{codes.nnz / len(X):.0f} non-zeros; worst gap {compute_gaps(X, codes).max():.0e}; after "
            f"{n_iterations} iterations the peer misses {TOL:.0e} on {np.mean(~(peer_gaps <= TOL)):.0%}",
        )


def solve_with_fista(X, D, alpha, n_iterations, **options):
    initial_codes = np.zeros((len(D), len(X)), X.dtype, order="F")
    return spams.fistaFlat(
        X.T,
        D.T,
        initial_codes,
        loss="square",
        lambda1=alpha,
        max_it=n_iterations,
        it0=n_iterations + 1,
        tol=0.0,
        compute_gram=D.shape[0] <= 2 * D.shape[1],
        numThreads=1,
        **options,
    ).T


def solve_with_admm(X, D, n_iterations, alpha=0.0, joint_alpha=None):
    from sporco.admm import bpdn  # Imported on first use, because only two benchmarks need it.

    options = {"MaxMainIter": n_iterations, "RelStopTol": 0.0, "FastSolve": True}
    if joint_alpha is None:
        return bpdn.BPDN(D.T, X.T, alpha, bpdn.BPDN.Options(options)).solve().T
    return bpdn.BPDNJoint(D.T, X.T, 0.0, joint_alpha, bpdn.BPDNJoint.Options(options)).solve().T


def compare_group_lasso(label, X, D, alpha, atoms_per_group, n_peer_signals):
    X, D, groups = X.astype(float), D.astype(float), np.arange(len(D)) // atoms_per_group
    return compare_convex_coders(
        f"Group lasso, {label}, groups of {atoms_per_group}",
        X,
        lambda X: sd.group_lasso(X, D, alpha, groups, tol=TOL, n_threads=1),
        {
            "SPAMS": lambda X, n_iterations: solve_with_fista(
                X, D, alpha, n_iterations, regul="group-lasso-l2", size_group=atoms_per_group
            )
        },
        lambda X, codes: compute_block_gaps(X, D, codes, alpha, atoms_per_block=atoms_per_group),
        n_peer_signals,
    )


def compare_joint_lasso(label, X, D, alpha, n_peer_signals, peer_names=("SPAMS", "scikit-learn", "SPORCO")):
    X, D = X.astype(float), D.astype(float)
    D /= np.linalg.norm(D, axis=1, keepdims=True)

    def solve_with_spams(X, n_iterations):
        # l1L2BCD solves the joint lasso for alpha = lambda1·√group_size/2.
        return spams.l1L2BCD(
            X.T,
            D.T,
            np.zeros((len(D), len(X)), order="F"),
            np.arange(0, len(X), GROUP_SIZE, dtype=np.int32),
            lambda1=2 * alpha / np.sqrt(GROUP_SIZE),
            itermax=n_iterations,
            tol=0.0,
            numThreads=1,
        ).T

    def solve_with_sklearn(X, n_iterations):
        # Its own stopping rule is a duality gap, relative to the squared norm of the signals.
        model = MultiTaskLasso(alpha / D.shape[1], fit_intercept=False, max_iter=n_iterations, tol=TOL / 8)
        return np.vstack([model.fit(D.T, Y.T).coef_ for Y in np.split(X, len(X) // GROUP_SIZE)])

    def solve_with_sporco(X, n_iterations):
        signal_groups = np.split(X, len(X) // GROUP_SIZE)
        return np.vstack([solve_with_admm(Y, D, n_iterations, joint_alpha=alpha) for Y in signal_groups])

    peers = {"SPAMS": solve_with_spams, "scikit-learn": solve_with_sklearn, "SPORCO": solve_with_sporco}
    return compare_convex_coders(
        f"Joint lasso, {label}, alpha {alpha:.2g}",
        X,
        lambda X: sd.joint_lasso(X, D, alpha, GROUP_SIZE, tol=TOL, n_threads=1),
        {name: peers[name] for name in peer_names},
        lambda X, codes: compute_block_gaps(X, D, codes, alpha, rows_per_block=GROUP_SIZE),
        n_peer_signals,
    )


def compare_complex_lasso(label, X, D, alpha, n_peer_signals):
    return compare_convex_coders(
        f"Complex lasso, {label}",
        X,
        lambda X: sd.lasso(X, D, alpha, tol=TOL, n_threads=1),
        {"SPORCO": lambda X, n_iterations: solve_with_admm(X, D.astype(X.dtype), n_iterations, alpha)},
        lambda X, codes: compute_block_gaps(X, D, codes, alpha),
        n_peer_signals,
    )


def compare_joint_omp(label, X, D, n_nonzero):
    group_starts = np.arange(0, len(X), GROUP_SIZE, dtype=np.int32)
    times, (codes, peer_codes) = time_interleaved(
        lambda: sd.joint_omp(X, D, GROUP_SIZE, n_nonzero=n_nonzero, n_threads=1).codes,
        lambda: spams.somp(X.T, D.T, group_starts, L=n_nonzero, eps=0.0, numThreads=1),
        time_budget=2,
    )
    return (
        f"Joint OMP, {label}, k {n_nonzero}",
        *format_rates(len(X), *times),
        f"residual {compute_residual_norms(X, D, codes).mean():.4f} "
        f"against {compute_residual_norms(X, D, peer_codes.T).mean():.4f}",
    )


def combine_to_complex(rows):
    """Return unit complex128 rows, whose real and imaginary parts are two different `rows`."""
    return (rows + 1j * np.roll(rows, 1, axis=0)).astype(complex) / np.sqrt(2)


@register_benchmark("structured")
def benchmark_structured_patches(data):
    X, D, alpha = data.load_workload("small")
    label = "8×8, 256 atoms"
    yield from compare_group_lasso(label, X[:4000], D, 0.2, 4, 64)
    yield from compare_joint_lasso(label, X[:4000], D, alpha * np.sqrt(GROUP_SIZE), 128)
    yield from compare_joint_lasso(label, X[:1600], D, 0.2, 64, ("SPAMS", "scikit-learn"))
    yield compare_joint_omp(label, X, D, 10)
    yield from compare_complex_lasso(f"{label}, real atoms", combine_to_complex(X[:4000]), D, alpha, 256)


@register_benchmark("structured-shapes")
def benchmark_structured_shapes(data):
    for n_features, n_atoms, n_signals, n_peer_signals in [(16, 32, 16_000, 512), (256, 4096, 384, 8)]:
        X, D, alpha = make_sparse_signals(n_features, n_atoms, n_signals, 4)
        label, alpha = f"{n_features} × {n_atoms:,}, planted", 2 * alpha
        yield from compare_group_lasso(label, X, D, alpha, 8, n_peer_signals // 4)
        yield from compare_joint_lasso(label, X, D, 1.5 * alpha, n_peer_signals, ("SPAMS", "scikit-learn"))
        yield compare_joint_omp(label, X, D, 8)
        yield from compare_complex_lasso(label, combine_to_complex(X), D, alpha, n_peer_signals)


def main():
    benchmarks = {
        "structured": benchmark_structured_patches,
        "structured-shapes": benchmark_structured_shapes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory with kodak/ and set12/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", choices=benchmarks, help="the benchmarks to run; all by default")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments.data)
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name in arguments.names or benchmarks:
            for row in benchmarks[name](data):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
