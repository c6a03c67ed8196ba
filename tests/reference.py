"""Naive reference implementations."""

import numpy as np
import scipy.optimize
import scipy.sparse


def to_dense(codes):
    return np.asarray(codes.toarray() if scipy.sparse.issparse(codes) else codes, np.float64)


def normalize_rows(X):
    return X / np.linalg.norm(X, axis=1, keepdims=True)


def compute_objective(X, D, codes, alpha, l2=0, weights=1, observed=True, positive=False):
    X, D, W = np.asarray(X, float), np.asarray(D, float), to_dense(codes)
    R = np.where(observed, X - W @ D, 0)
    return 0.5 * (R**2).sum(1) + alpha * (weights * abs(W)).sum(1) + 0.5 * l2 * (W**2).sum(1)


def compute_gap(X, D, codes, alpha, l2=0, weights=1, observed=True, positive=False):
    """Return the relative duality gap at the rescaled residual."""
    X, D, W = np.where(observed, np.asarray(X, float), 0), np.asarray(D, float), to_dense(codes)
    R = np.where(observed, X - W @ D, 0)
    C = R @ D.T - l2 * W
    scale = 1 / np.maximum(1, ((C if positive else abs(C)) / (alpha * weights)).max(1))
    dual = scale * (X * R).sum(1) - 0.5 * scale**2 * ((R**2).sum(1) + l2 * (W**2).sum(1))
    primal = compute_objective(X, D, W, alpha, l2, weights, observed)
    assert not positive or (W >= 0).all()
    return (primal - dual) / np.maximum(primal, 1e-300)


def solve_lasso(x, D, alpha, l2=0, weights=1, positive=False, max_sweeps=3000):
    """Solve the lasso by cyclic coordinate descent."""
    D, r, w = np.asarray(D, float), np.array(x, float), np.zeros(len(D))
    thresholds = alpha * weights * np.ones(len(D))
    for _ in range(max_sweeps):
        previous = w.copy()
        for j, atom in enumerate(D):
            if atom.any():
                r += w[j] * atom
                c = atom @ r
                shrunk = max(c - thresholds[j], 0) - (not positive) * max(-c - thresholds[j], 0)
                w[j] = shrunk / (atom @ atom + l2)
                r -= w[j] * atom
        if abs(w - previous).max() <= 1e-14 * abs(w).max():
            break
    return w


def solve_omp(x, D, n_nonzero, max_error=0):
    """Run OMP by solving least squares for every candidate atom in each step."""
    x, D = np.asarray(x, float), np.asarray(D, float)

    def fit_support(support):
        w = np.zeros(len(D))
        # Atoms that are nearly in the span of the others add nothing.
        norms = np.maximum(np.linalg.norm(D[support], axis=1), 1e-300)
        w[support] = np.linalg.lstsq(D[support].T / norms, x, rcond=1e-6)[0] / norms
        return np.linalg.norm(x - w @ D), w

    support, error, w = [], np.linalg.norm(x), np.zeros(len(D))
    while len(support) < min(n_nonzero, len(D)) and error > max_error:
        support.append(min(set(range(len(D))) - set(support), key=lambda j: fit_support([*support, j])[0]))
        error, w = fit_support(support)
    return w


def compute_screening_scores(x, D, alpha, rule):
    """Return each atom's score under the published test, for unit x and atoms. Below 1 discards it."""
    c = D @ x
    lam_max = abs(c).max()
    lam_max_atom = D[abs(c).argmax()] * np.sign(c[abs(c).argmax()])
    rho = np.sqrt(max(1 / lam_max**2 - 1, 0)) * (lam_max / alpha - 1)
    if rule == "dome":

        def compute_extent(t):
            boundary = -lam_max * t + np.sqrt(1 - lam_max**2) * np.sqrt(np.maximum(1 - t**2, 0))
            return (1 / alpha - 1 / lam_max) * np.where(t <= -lam_max, 1, boundary)

        return np.maximum(
            c / alpha + compute_extent(D @ lam_max_atom), -c / alpha + compute_extent(-D @ lam_max_atom)
        )
    v = (1 / alpha - 1 / lam_max) * (x - lam_max * lam_max_atom)
    center, radius = {
        "st1": (x / alpha, 1 / alpha - 1 / lam_max),
        "st2": (x / lam_max, 2 * rho),
        "st3": (x / alpha - (lam_max / alpha - 1) * lam_max_atom, rho),
        "edpp": (x / lam_max + v / 2, np.linalg.norm(v) / 2),
    }[rule]
    return abs(D @ center) + radius


def compute_psnr(a, b, peak=255):
    return 10 * np.log10(peak**2 / np.mean((np.asarray(a, float) - b) ** 2))


def make_complex(rows):
    """Return complex rows of the same precision, whose imaginary parts are the shifted `rows`."""
    return rows + 1j * np.roll(rows, 1, axis=-1)


def list_blocks(shape, groups=None, group_size=1, weights=None):
    """Return the row slices of the signal groups, and the atom masks and weights of the atom groups."""
    labels = np.arange(shape[1]) if groups is None else np.asarray(groups)
    masks = np.unique(labels)[:, None] == labels
    sizes = [group_size] * (shape[0] // group_size) if np.isscalar(group_size) else group_size
    row_slices = [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]
    return row_slices, masks, np.ones(len(masks)) if weights is None else weights


def compute_block_norms(matrix, masks):
    return np.sqrt(masks @ (abs(matrix) ** 2).sum(axis=0))


def soft_threshold(matrix, threshold, positive):
    return np.sign(matrix) * np.maximum((matrix if positive else abs(matrix)) - threshold, 0)


def compute_group_penalties(W, alpha, l1=0, l2=0, **structure):
    """Return the sparse group penalty of each signal group of the dense codes W."""
    row_slices, masks, weights = list_blocks(W.shape, **structure)
    return np.array(
        [
            alpha * weights @ compute_block_norms(W[rows], masks)
            + (l1 * abs(W[rows]) + l2 / 2 * abs(W[rows]) ** 2).sum()
            for rows in row_slices
        ]
    )


def compute_group_gap(X, D, codes, alpha, l1=0, l2=0, positive=False, **structure):
    """Return, for each row, the relative duality gap of the group, joint or complex lasso."""
    dtype = np.result_type(X, D, float)
    X, D, W = X.astype(dtype), D.astype(dtype), codes.toarray().astype(dtype)
    assert not positive or (W >= 0).all()
    row_slices, masks, weights = list_blocks(W.shape, **structure)
    gaps = np.empty(len(X))
    for rows, penalty in zip(row_slices, compute_group_penalties(W, alpha, l1, l2, **structure), strict=True):
        R = X[rows] - W[rows] @ D
        C = R @ D.conj().T - l2 * W[rows]

        def compute_max_excess(scale, C=C):
            return (
                compute_block_norms(soft_threshold(scale * C, l1, positive), masks) - alpha * weights
            ).max()

        # The offset makes the sign change strict for groups whose weight is zero.
        is_feasible = compute_max_excess(1) <= 1e-300
        scale = (
            1
            if is_feasible
            else scipy.optimize.bisect(lambda s: compute_max_excess(s) - 1e-300, 0, 1, xtol=1e-15)
        )
        sq_error, sq_code_norm = np.vdot(R, R).real, np.vdot(W[rows], W[rows]).real
        dual = scale * np.vdot(X[rows], R).real - scale**2 / 2 * (sq_error + l2 * sq_code_norm)
        gaps[rows] = (sq_error / 2 + penalty - dual) / max(sq_error / 2 + penalty, 1e-300)
    return gaps


def solve_group_lasso(X, D, alpha, l1=0, l2=0, positive=False, **structure):
    """Solve the group, joint or complex lasso by FISTA with periodic restarts."""
    W = extrapolated_codes = np.zeros((len(X), len(D)), np.result_type(X, D))
    row_slices, masks, weights = list_blocks(W.shape, **structure)
    row_masks = np.array([np.isin(range(len(X)), range(len(X))[rows]) for rows in row_slices])
    step = 1 / (np.linalg.norm(D, 2) ** 2 + l2)
    for iteration in range(1500):
        gradient = (extrapolated_codes @ D - X) @ D.conj().T + l2 * extrapolated_codes
        V = soft_threshold(extrapolated_codes - step * gradient, step * l1, positive)
        norms = np.sqrt(row_masks @ abs(V) ** 2 @ masks.T) + 1e-100
        V *= row_masks.T @ np.maximum(1 - step * alpha * weights / norms, 0) @ masks
        W, extrapolated_codes = V, V + (iteration % 100) / (iteration % 100 + 3) * (V - W)
    return W
