"""Check the coders on seeded random and degenerate problems: python benchmarks/stress.py [COUNT]

A code is wrong if it has converged=True but fails an independent float64 optimality check.
"""

import argparse
import collections
import warnings

import numpy as np
from common import compute_gap

import sparsedict as sd

ATOM_FAMILIES = [
    "gaussian",
    "signs",
    "small integers",
    "duplicates",
    "near duplicates",
    "low rank",
    "coherent",
    "norms",
    "smooth",
    "zeros",
]
SCREENINGS = ["auto", "auto", "none", "gap_safe", "st1", "st2", "st3", "dome", "edpp"]


def generate_atoms(rng, atom_family, n_atoms, n_features):
    D = rng.standard_normal((n_atoms, n_features))
    if atom_family == "signs":
        return np.sign(D)
    if atom_family == "small integers":
        return rng.integers(-1, 3, (n_atoms, n_features)).astype(float)
    if atom_family in ("duplicates", "near duplicates"):
        noise = 10.0 ** rng.integers(-9, -2) * D * (atom_family != "duplicates")
        return D[rng.integers(0, max(1, n_atoms // 3), n_atoms)] * rng.choice([-1, 1], (n_atoms, 1)) + noise
    if atom_family == "low rank":
        return D[:, : max(1, n_features // 3)] @ rng.standard_normal((max(1, n_features // 3), n_features))
    if atom_family == "coherent":
        return 1 + D * 10.0 ** rng.uniform(-2, 0)
    if atom_family == "norms":
        return D * 10.0 ** rng.uniform(-3, 3, (n_atoms, 1))
    if atom_family == "smooth":
        return np.exp(
            -(((np.linspace(0, 1, n_features) - rng.random((n_atoms, 1))) / max(0.1, 1 / n_features)) ** 2)
        )
    return D * (rng.random((n_atoms, 1)) < 0.7) if atom_family == "zeros" else D


def generate_problem(seed):
    rng = np.random.default_rng(seed)
    n_atoms = int(
        rng.choice([1, 2, 5, 17, 64, 130, 600, 2500], p=[0.05, 0.05, 0.15, 0.2, 0.2, 0.2, 0.1, 0.05])
    )
    n_features, atom_family = int(rng.choice([1, 2, 3, 8, 20, 33, 64])), rng.choice(ATOM_FAMILIES)
    n_features *= 4 if seed % 50 == 37 else 1  # Large supports use other solvers, but are slow.
    D = generate_atoms(rng, atom_family, n_atoms, n_features)
    sparse_signal = rng.standard_normal((1, 3)) @ D[rng.integers(0, n_atoms, 3)]
    X = np.vstack(
        [rng.standard_normal((int(rng.choice([1, 9])), n_features)), np.ones(n_features), D[0], sparse_signal]
    )
    dtype = rng.choice(["float32", "float64"])
    X = X / np.maximum(np.linalg.norm(X, axis=1, keepdims=True), 1e-30) if rng.random() < 0.7 else X
    X = X * 10.0 ** rng.choice([0, 0, 0, -20, 20])
    return rng, atom_family, X.astype(dtype), D.astype(dtype)


def compute_primal_and_dual(X, D, W, alpha, l2=0, weights=1, positive=False, observed=True):
    X, D = X.astype(float) * observed, D.astype(float)
    R = (X - W @ D) * observed
    C = R @ D.T - l2 * W
    dual_scale = 1 / np.maximum(
        1, ((C if positive else abs(C)) / (np.reshape(alpha, (-1, 1)) * weights)).max(1)
    )
    squared_norms = (R**2).sum(1) + l2 * (W**2).sum(1)
    primal = squared_norms / 2 + alpha * (weights * abs(W)).sum(1)
    return np.where(positive & (W < 0).any(1), np.inf, primal), dual_scale * (X * R).sum(
        1
    ) - dual_scale**2 * squared_norms / 2


def check_lasso(rng, X, D, model):
    options = {"positive": bool(rng.random() < 0.25)}
    if rng.random() < 0.2 and len(D) <= 600:  # a ridge term can make every atom active
        options["l2"] = 10.0 ** rng.uniform(-4, 1)
    if rng.random() < 0.2:
        options["weights"] = 10.0 ** rng.uniform(-1, 1, len(D))
    if rng.random() < 0.15:
        options["observed"] = rng.random(X.shape) < 0.7
    alpha_max = abs(X.astype(float) @ D.T).max() or 1.0
    alpha, screening = (
        alpha_max * rng.choice([1.0, 0.9, 0.5, 0.1, 1e-2, 1e-4, 1e-6]),
        str(rng.choice(SCREENINGS)),
    )
    if rng.random() < 0.8:
        result = sd.lasso(X, model, alpha, screening=screening, n_threads=1, **options)
    else:
        result = sd.lasso_path(
            X, model, [alpha, 1.1 * alpha, 4 * alpha], screening=screening, n_threads=1, **options
        )[0]
    W = result.codes.toarray().astype(float)
    primal, dual = compute_primal_and_dual(X, D, W, alpha, **options)
    tol = 1e-4 if X.dtype == np.float32 else 1e-8
    if X.dtype == np.float32 and (primal - dual > tol * primal).any():
        # Any code yields a valid dual bound, and a float64 solution yields a tight one.
        float64_result = sd.lasso(X.astype(float), D.astype(float), alpha, n_threads=1, **options)
        dual = np.maximum(
            dual, compute_primal_and_dual(X, D, float64_result.codes.toarray(), alpha, **options)[1]
        )
    # Allow for the rounding error of this check's products, relative to alpha.
    atom_norms = np.linalg.norm(D.astype(float), axis=1)
    rounding_error = 1e-14 * (alpha_max + abs(W) @ atom_norms * atom_norms.max()) / alpha
    return result.converged, primal - dual <= (tol + rounding_error) * primal


def check_constrained(rng, X, D, model):
    norms = np.linalg.norm(X.astype(float), axis=1)
    is_error_constrained = rng.random() < 0.5
    bound = norms * (
        rng.choice([1.5, 0.9, 0.3, 0.05])
        if is_error_constrained
        else rng.choice([0, 0.1, 1, 3]) / (abs(D).max() or 1)
    )
    result = sd.lasso_constrained(
        X, model, n_threads=1, **{"max_error" if is_error_constrained else "max_l1": bound}
    )
    W = result.codes.toarray().astype(float)
    R, l1 = X - W @ D, abs(W).sum(1)
    error, max_correlation = np.linalg.norm(R, axis=1), abs(R @ D.T).max(1)
    tol = 1e-3 if X.dtype == np.float32 else 1e-5
    if not is_error_constrained:
        excess = np.minimum(bound * max_correlation - ((X - R) * R).sum(1), error**2 / 2)
        return result.converged, (l1 <= bound * (1 + 1e-6)) & (excess <= tol * norms**2)
    l1_lower_bound = ((X - R) * R).sum(1) / np.where(max_correlation > 0, max_correlation, np.inf)
    rounding_error = (
        10 * np.finfo(X.dtype).eps * (norms * abs(D).max() + l1 * (D.astype(float) ** 2).sum(1).max())
    )
    is_optimal = (
        (l1 == 0)
        | (l1 - l1_lower_bound <= (tol + rounding_error / np.maximum(result.alpha, 1e-100)) * l1)
        | (error < tol * norms)
    )
    return result.converged | ~is_feasible(X, D, bound), ~result.converged | (
        (error <= bound + 0.01 * tol * norms) & is_optimal
    )


def is_feasible(X, D, bound):
    least_squares_fit = np.linalg.lstsq(normalize_rows(D).T, X.T.astype(float), rcond=1e-2)[
        0
    ].T @ normalize_rows(D)
    return np.linalg.norm(X - least_squares_fit, axis=1) < 0.99 * bound


def normalize_rows(D):
    return D / np.maximum(np.linalg.norm(D.astype(float), axis=1, keepdims=True), 1e-300)


def check_omp(rng, X, D, model):
    norms, n_nonzero = np.linalg.norm(X.astype(float), axis=1), int(rng.choice([1, 3, 10, 100]))
    bound = norms * rng.choice([0.5, 0.1, 1e-3]) if rng.random() < 0.5 else None
    result = sd.omp(
        X, model, n_threads=1, **({"n_nonzero": n_nonzero} if bound is None else {"max_error": bound})
    )
    W = result.codes.toarray().astype(float)
    R = X - W @ D
    error = np.linalg.norm(R, axis=1)
    rounding_error = 100 * np.finfo(X.dtype).eps * (norms + abs(W) @ np.linalg.norm(D, axis=1))
    is_correct = (abs(error - result.residual_norm) <= rounding_error) & (
        abs(R @ normalize_rows(D).T * (W != 0)).max(1) <= rounding_error
    )
    if bound is None:
        return result.converged, is_correct & ((W != 0).sum(1) <= n_nonzero)
    return result.converged | ~is_feasible(X, D, bound), is_correct & (
        ~result.converged | (error <= bound + rounding_error)
    )


def check_convolution(rng, X, D, _):
    """Reshape `D` to filters with one to three axes, and check the gap on their convolution matrix."""
    ndim, positive = rng.integers(1, 4), bool(rng.random() < 0.3)
    filter_shape = rng.integers(1, (24, 6, 4)[ndim - 1], ndim)
    signal_shape = filter_shape + rng.integers(0, (150, 14, 6)[ndim - 1], ndim) * (rng.random(ndim) < 0.8)
    filters, signal = np.resize(D[:6], (min(len(D), 6), *filter_shape)), np.resize(X, signal_shape)
    filters = filters / (abs(filters).max() or 1)  # Tiny filter values would overflow the codes.
    boundary = str(rng.choice(["valid", "wrap"]))
    positions_shape = np.where(
        (boundary == "wrap") & (signal_shape > filter_shape), signal_shape, signal_shape - filter_shape + 1
    )
    padded = np.pad(
        filters.astype(float), [(0, 0), *((0, pad_length) for pad_length in signal_shape - filter_shape)]
    )
    axes, x = tuple(range(ndim)), signal.ravel().astype(float)
    convolution_matrix = np.array(
        [
            np.roll(padded_filter, position, axes).ravel()
            for padded_filter in padded
            for position in np.ndindex(*positions_shape)
        ]
    )
    alpha = (abs(convolution_matrix @ x).max() or 1) * 10 ** rng.uniform(-2.5, 0.1)
    result = sd.conv_lasso(signal, filters, alpha, boundary=boundary, positive=positive)
    coefficients = result.codes.reshape(1, -1)
    gaps = compute_gap(x[None], convolution_matrix, coefficients, alpha, positive=positive)
    return np.array([result.converged]), (gaps <= 1e-3 + 1e-9) & (not positive or coefficients.min() >= 0)


def check_seed(seed):
    """Solve problem `seed`. Return the coder's name, the atom family, and converged and correct masks."""
    rng, atom_family, X, D = generate_problem(seed)
    checker = rng.choice(
        [check_lasso, check_constrained, check_omp, check_convolution], p=[0.5, 0.15, 0.15, 0.2]
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sd.ConvergenceWarning)
        converged, is_correct = checker(rng, X, D, sd.Dictionary(D) if rng.random() < 0.5 else D)
    return checker.__name__.removeprefix("check_"), f"{atom_family}, {X.dtype}", converged, is_correct


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100_000, help="the number of problems")
    code_counts, seeds = collections.Counter(), collections.defaultdict(list)
    for seed in range(parser.parse_args().count):
        coder, atom_family, converged, is_correct = check_seed(seed)
        for verdict, mask in (
            ("all", converged | True),
            ("unconverged", ~converged),
            ("WRONG", converged & ~is_correct),
        ):
            code_counts[coder, verdict] += int(mask.sum())
            if verdict != "all" and mask.any():
                seeds[verdict, coder, atom_family].append(seed)
    for key, matching_seeds in sorted(seeds.items()):
        print(*key, f"{len(matching_seeds)} problems, seeds {matching_seeds[:5]}", sep=" | ")
    for key, n_codes in sorted(code_counts.items()):
        print(*key, f"{n_codes} codes", sep=" | ")
    raise SystemExit(any(verdict == "WRONG" for verdict, *_ in seeds))


if __name__ == "__main__":
    main()
