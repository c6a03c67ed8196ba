"""The contract of every coder, with each solver that it supports."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pytest
import reference
import scipy.optimize
from reference import normalize_rows, to_dense

import sparsedict as sd


def check_lasso(X, D, result, regularization):
    # Rounding to float32 can invalidate a code's residual as a dual point, but not its objective.
    float64_encoding = result if X.dtype == np.float64 else sd.lasso(X.astype(float), D, regularization)
    assert reference.compute_gap(X, D, float64_encoding.codes, regularization).max() <= 1e-8
    np.testing.assert_allclose(
        *(
            reference.compute_objective(X, D, encoding.codes, regularization)
            for encoding in (result, float64_encoding)
        ),
        rtol=1e-6,
    )


def check_error_bound(X, D, result, regularization):
    norms, errors = (
        np.linalg.norm(X.astype(float), axis=1),
        np.linalg.norm(X - to_dense(result.codes) @ D, axis=1),
    )
    np.testing.assert_allclose(errors, np.minimum(norms, 0.8 * norms), rtol=1e-4)
    for i in np.flatnonzero(norms):
        assert reference.compute_gap(X[[i]], D, result.codes[[i]], result.alpha[i]) < 2e-4


def check_l1_ball(X, D, result, regularization):
    W = to_dense(result.codes)
    R = X - W @ D
    assert (abs(W).sum(axis=1) <= regularization).all()
    frank_wolfe_gap = regularization * abs(R @ D.T).max(axis=1) - (R * (W @ D)).sum(axis=1)
    assert (frank_wolfe_gap <= 1e-4 * (X.astype(float) ** 2).sum(axis=1)).all()


def check_omp(X, D, result, regularization):
    if len(D) <= 64:
        expected = np.array([reference.solve_omp(x, D, 2) for x in X[:4]])
        errors = np.linalg.norm(X[:4] - expected @ D, axis=1)
        assert (result.residual_norm[:4] <= errors + 1e-5 * np.linalg.norm(X[:4].astype(float), axis=1)).all()
    check_least_squares(X, D, result)


def check_least_squares(X, D, result):
    """Assert that each residual is orthogonal to the atoms of its code."""
    W = to_dense(result.codes)
    residual_correlations = (X - W @ D) @ D.T / np.maximum(np.linalg.norm(D.astype(float), axis=1), 1e-30)
    assert abs(residual_correlations[W != 0]).max(initial=0) <= 1e-4 * abs(X).max()


def check_joint_omp(X, D, result, regularization):
    """Assert that each group shares at most 2 atoms, which fit it at least as well as any single atom."""
    check_least_squares(X, D, result)
    unit_atoms = normalize_rows(D[D.any(axis=1)].astype(float))
    for rows in reference.list_blocks(result.codes.shape, group_size=make_group_sizes(X))[0]:
        assert len(set(result.codes[rows].indices)) <= 2
        max_gain = ((X[rows] @ unit_atoms.T) ** 2).sum(axis=0).max()
        sq_norm, sq_error = (X[rows].astype(float) ** 2).sum(), (result.residual_norm[rows] ** 2).sum()
        assert sq_error <= sq_norm * (1 + 1e-5) - max_gain


def check_positive_omp(X, D, result, regularization):
    W = to_dense(result.codes)
    assert W.min() >= 0
    assert (W > 0).sum(axis=1).max() <= 3
    residual_correlations = (X - W @ D) @ D.T / np.maximum(np.linalg.norm(D.astype(float), axis=1), 1e-30)
    assert abs(residual_correlations[W != 0]).max(initial=0) <= 1e-4 * abs(X).max()
    max_correlations = np.maximum(X @ reference.normalize_rows(D[D.any(axis=1)].astype(float)).T, 0).max(
        axis=1
    )
    sq_norms = (X.astype(float) ** 2).sum(axis=1)
    assert (result.residual_norm.astype(float) ** 2 <= sq_norms * (1 + 1e-5) - max_correlations**2).all()


def check_multipass_omp(X, D, result, regularization):
    """Assert that each code is a least-squares fit on at most 4 atoms, and no worse than OMP with 3."""
    X, D = X.astype(float), D.astype(float)
    for x, code in zip(X, to_dense(result.codes), strict=True):
        support = normalize_rows(D[code != 0])
        assert len(support) <= 4
        optimal_fit = np.linalg.lstsq(support.T, x)[0] @ support
        np.testing.assert_allclose(code @ D, optimal_fit, atol=1e-5 * np.linalg.norm(x))
    greedy_errors = sd.omp(X, D, n_nonzero=3).residual_norm
    assert np.linalg.norm(result.residual_norm) <= np.linalg.norm(greedy_errors) + 1e-5 * np.linalg.norm(X)


def check_nnls(X, D, result, regularization):
    assert to_dense(result.codes).min() >= 0
    atoms = reference.normalize_rows(D[D.any(axis=1)].astype(float))
    for x, error in zip(X[:4].astype(float), result.residual_norm, strict=False):
        optimum = scipy.optimize.nnls(atoms.T, x, maxiter=10**5)[0]
        assert error <= np.linalg.norm(x - optimum @ atoms) + 1e-6 * np.linalg.norm(x)


def check_simplex(X, D, result, regularization):
    W = to_dense(result.codes)
    assert W.min() >= 0
    np.testing.assert_allclose(W.sum(axis=1), 1, rtol=4 * np.finfo(X.dtype).eps)
    correlations = (X - W @ D) @ D.T
    frank_wolfe_gap = correlations.max(axis=1) - (correlations * W).sum(axis=1)
    assert (
        frank_wolfe_gap.max()
        <= (1e-6 if X.dtype == np.float32 else 1e-10) * (D.astype(float) ** 2).sum(1).max()
    )


@dataclasses.dataclass
class Coder:
    encode: Callable  # (X, D, level, **options), where level is on the scale of X
    check: Callable
    solvers: str  # separated by spaces
    is_homogeneous: bool = True  # whether scaling a signal scales its code


def compute_error_bounds(X):
    return 0.8 * np.linalg.norm(np.nan_to_num(np.atleast_2d(X).real.astype(float), posinf=0), axis=1)


def make_lasso_encoder(screening="auto"):
    return functools.partial(sd.lasso, screening=screening)


def encode_sketched(X, D, regularization, solver="exact", **options):
    assert solver == "exact"
    return sd.sketched_lasso(X, sd.sketch_dictionary(D, random_state=0), regularization, **options)


def make_group_sizes(X):
    """Return sizes that split the rows of X into groups of 3 and a remainder."""
    n_signals = len(np.atleast_2d(X))
    return np.diff([*range(0, n_signals, 3), n_signals])


def make_group_labels(D):
    """Return labels that interleave the atoms of D in groups of about 3."""
    n_atoms = len(np.asarray(D))
    return np.arange(n_atoms) % (n_atoms // 3 + 1)


def encode_rotated(X, D, regularization, **options):
    """Solve the complex lasso for i·X and i·D, whose codes are those of the real lasso."""
    complex_X, complex_D = (
        rows.astype("F" if rows.dtype.char in "ef" else "D") for rows in map(np.asarray, (X, D))
    )
    with np.errstate(invalid="ignore"):
        encoding = sd.lasso(1j * complex_X, 1j * complex_D, regularization, **options)
    assert not encoding.codes.data.imag.any()
    return dataclasses.replace(encoding, codes=encoding.codes.real)


def make_block_coder(encode, make_options):
    """Return the entry of a block coder, whose structure is ``make_options(X, D, regularization)``."""

    def encode_with_structure(X, D, regularization, **options):
        return encode(X, D, regularization, **make_options(X, D, regularization), **options)

    def check_block_codes(X, D, result, regularization):
        # As in check_lasso, float32 codes are checked by their objective.
        is_float64, options = X.dtype == np.float64, make_options(X, D, regularization)
        float64_codes = (
            result if is_float64 else encode_with_structure(X.astype(float), D, regularization)
        ).codes
        assert reference.compute_group_gap(X, D, float64_codes, regularization, **options).max() <= 1e-8
        options.pop("positive", None)
        objective, min_objective = (
            ((X - W @ D) ** 2).sum() / 2
            + reference.compute_group_penalties(W, regularization, **options).sum()
            for W in map(to_dense, (result.codes, float64_codes))
        )
        assert objective <= min_objective * (1 + 1e-4)

    return Coder(encode_with_structure, check_block_codes, "block_gram block_direct")


ACTIVE_SET_SOLVERS = "gram direct working_sets"
OMP_SOLVERS = "across_signals gram batched batched_int8"
CODERS = {
    "lasso": Coder(
        make_lasso_encoder(), check_lasso, f"across_signals gram_int8 sketch {ACTIVE_SET_SOLVERS}"
    ),
    "screened": Coder(make_lasso_encoder(screening="st3"), check_lasso, f"sketch {ACTIVE_SET_SOLVERS}"),
    "gap_safe": Coder(make_lasso_encoder(screening="gap_safe"), check_lasso, ACTIVE_SET_SOLVERS),
    "path": Coder(
        lambda X, D, regularization, **options: sd.lasso_path(
            X, D, [regularization, 3 * regularization], **options
        )[0],
        check_lasso,
        f"across_signals {ACTIVE_SET_SOLVERS}",
    ),
    "sketched": Coder(encode_sketched, check_lasso, "exact"),
    "max_error": Coder(
        lambda X, D, regularization, **options: sd.lasso_constrained(
            X, D, max_error=compute_error_bounds(X), **options
        ),
        check_error_bound,
        f"across_signals {ACTIVE_SET_SOLVERS}",
    ),
    "max_l1": Coder(
        lambda X, D, regularization, **options: sd.lasso_constrained(X, D, max_l1=regularization, **options),
        check_l1_ball,
        f"across_signals {ACTIVE_SET_SOLVERS}",
    ),
    "omp": Coder(
        lambda X, D, regularization, **options: sd.omp(X, D, n_nonzero=2, **options), check_omp, OMP_SOLVERS
    ),
    "positive omp": Coder(
        lambda X, D, regularization, **options: sd.omp(X, D, n_nonzero=3, positive=True, **options),
        check_positive_omp,
        OMP_SOLVERS,
    ),
    "multipass omp": Coder(
        lambda X, D, regularization, **options: sd.omp(X, D, n_nonzero=4, method="multipass", **options),
        check_multipass_omp,
        "multipass",
    ),
    "positive multipass omp": Coder(
        lambda X, D, regularization, **options: sd.omp(
            X, D, n_nonzero=3, positive=True, method="multipass", **options
        ),
        check_positive_omp,
        "multipass",
    ),
    "nnls": Coder(
        lambda X, D, regularization, **options: sd.nnls(X, D, **options),
        check_nnls,
        "across_signals gram direct",
    ),
    "simplex": Coder(
        lambda X, D, regularization, **options: sd.nnls(X, D, sum_to_one=True, **options),
        check_simplex,
        "across_signals gram direct",
        is_homogeneous=False,
    ),
    "group lasso": make_block_coder(sd.group_lasso, lambda X, D, alpha: {"groups": make_group_labels(D)}),
    "positive sparse group lasso": make_block_coder(
        sd.group_lasso,
        lambda X, D, alpha: {"groups": make_group_labels(D), "l1": alpha / 2, "positive": True},
    ),
    "joint lasso": make_block_coder(sd.joint_lasso, lambda X, D, alpha: {"group_size": make_group_sizes(X)}),
    "complex lasso": make_block_coder(encode_rotated, lambda X, D, alpha: {}),
    "joint omp": Coder(
        lambda X, D, regularization, **options: sd.joint_omp(
            X, D, make_group_sizes(X), n_nonzero=2, **options
        ),
        check_joint_omp,
        "gram batched",
    ),
}
SHAPES = {
    "across_signals": (20, 12),
    "gram": (40, 12),
    "direct": (300, 12),
    "batched": (60, 12),
    "working_sets": (1200, 12),
    "exact": (1200, 12),
    "gram_int8": (512, 256),
    "batched_int8": (1024, 64),
    "multipass": (600, 64),
    "sketch": (1100, 192),
    "block_gram": (40, 12),
    "block_direct": (100, 12),
}
"""(n_atoms, n_features) for each solver. The int8 and sketch solvers have their smallest planned shape."""


@pytest.fixture(params=CODERS)
def any_coder(request):
    return CODERS[request.param]


@pytest.fixture(
    params=[(name, solver) for name in CODERS for solver in CODERS[name].solvers.split()], ids="-".join
)
def case(request):
    return request.param


@pytest.fixture
def solver(case):
    return case[1]


@pytest.fixture
def coder(case, solver):
    """The coder with its solver forced."""
    return dataclasses.replace(
        CODERS[case[0]], encode=functools.partial(CODERS[case[0]].encode, solver=solver)
    )


@pytest.fixture
def problem(solver, rng, dtype):
    n_atoms, n_features = SHAPES[solver]
    rows = rng.standard_normal((12 + n_atoms, n_features))
    if solver == "sketch":
        rows = rng.standard_normal(rows.shape).cumsum(axis=1)  # a decaying spectrum
    X, D = np.split(normalize_rows(rows).astype(dtype), [12])
    return X, D


def encode_and_check(coder, X, D, regularization=0.1):
    result = coder.encode(X, D, regularization)
    assert result.converged.all()
    assert result.codes.shape == (len(X), len(D))
    assert result.codes.dtype == X.dtype
    result.codes.check_format()
    assert result.codes.has_canonical_format
    assert result.codes.data.all()
    errors = np.linalg.norm(X - to_dense(result.codes) @ D, axis=1)
    np.testing.assert_allclose(
        result.residual_norm,
        errors,
        rtol=1e-4,
        atol=1e-6 * max(abs(X).max(), (abs(result.codes) @ abs(D)).max()),
    )
    coder.check(X, D, result, regularization)
    return result


def test_forced_solver_agrees_with_an_independent_check_without_fallback(coder, solver, problem):
    result = encode_and_check(coder, *problem)
    assert result.codes.nnz > 0
    assert solver in (result.solver, "exact")


def test_coder_handles_duplicate_negated_nearly_equal_and_zero_atoms(coder, problem, rng):
    X, D = problem
    base_atoms = D[: max(12, len(D) // 5)]
    encode_and_check(
        coder,
        X,
        np.vstack(
            [
                base_atoms,
                base_atoms,
                -base_atoms,
                base_atoms + 1e-7 * rng.standard_normal(base_atoms.shape),
                0 * base_atoms,
            ]
        ).astype(D.dtype),
    )


def test_coder_handles_ties_between_sign_atoms(coder, problem):
    X, D = problem
    encode_and_check(coder, np.vstack([np.sign(X), np.ones_like(X[:1])]), np.sign(D), 0.25)


def test_coder_handles_low_rank_atoms(coder, problem):
    X, D = problem
    encode_and_check(coder, X[:, :4] @ D[:4], D[:, :4] @ D[:4])


def test_coder_handles_atom_norms_over_six_decades(coder, problem, rng):
    X, D = problem
    encode_and_check(coder, X, (D * 10 ** rng.uniform(-3, 3, (len(D), 1))).astype(D.dtype))


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_codes_scale_with_signals(coder, problem, scale):
    X, D = problem
    atoms = D if coder.is_homogeneous else D * X.dtype.type(scale)
    scaled_encoding = coder.encode(X * X.dtype.type(scale), atoms, 0.1 * scale)
    assert scaled_encoding.converged.all()
    fit, unscaled_encoding = to_dense(scaled_encoding.codes) @ atoms / scale, coder.encode(X, D, 0.1)
    np.testing.assert_allclose(fit, to_dense(unscaled_encoding.codes) @ D, atol=2e-4)
    if coder.check not in (check_nnls, check_simplex):  # whose codes are not unique
        np.testing.assert_allclose(
            to_dense(scaled_encoding.codes) / scale, to_dense(unscaled_encoding.codes), atol=2e-4
        )


def test_zero_signal_gets_an_empty_code(coder, problem):
    X, D = problem
    X[1] = 0
    assert encode_and_check(coder, X, D).codes[[1]].nnz == 0 or not coder.is_homogeneous


def test_coder_accepts_one_signal(coder, problem):
    X, D = problem
    encode_and_check(coder, X[:1], D)
    assert coder.encode(X[0], D, 0.1).codes.shape == (1, len(D))


def test_empty_input_returns_empty_codes(any_coder):
    D = np.eye(3)
    empty_encoding = any_coder.encode(D[:0], D, 0.1)
    assert (empty_encoding.codes.shape, empty_encoding.converged.shape) == ((0, len(D)), (0,))


def test_coder_accepts_one_atom(coder, solver, dtype):
    if solver == "sketch":
        pytest.skip("a sketch needs many atoms")
    encode_and_check(coder, np.array([[3, 1], [2, 0]], dtype), np.array([[2, 0]], dtype))


def test_threads_do_not_change_results(coder, problem, rng):
    _, D = problem
    X = rng.standard_normal((700, D.shape[1])).astype(D.dtype)
    serial_encoding, parallel_encoding = (coder.encode(X, D, 0.3, n_threads=count) for count in (1, 2))
    assert (serial_encoding.codes != parallel_encoding.codes).nnz == 0
    np.testing.assert_array_equal(serial_encoding.residual_norm, parallel_encoding.residual_norm)


def make_readonly(array):
    return np.frombuffer(array.astype(float).tobytes()).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.uint8,
        np.uint16,
        lambda a: a.astype(">f8"),
        lambda a: np.asfortranarray(a, float),
        lambda a: a.repeat(2, 1)[:, ::2],
        make_readonly,
        np.ndarray.tolist,
    ],
)
def test_coder_accepts_any_dtype_and_layout(any_coder, rng, convert):
    X, D = rng.integers(0, 200, (2, 20, 6))
    converted_X, original_X = convert(X), X.copy()
    result = any_coder.encode(converted_X, convert(D), 0.5 if any_coder is CODERS["max_l1"] else 500)
    expected = any_coder.encode(
        X.astype(float), D.astype(float), 0.5 if any_coder is CODERS["max_l1"] else 500
    )
    assert result.codes.dtype == np.float64
    np.testing.assert_allclose(to_dense(result.codes), to_dense(expected.codes), atol=1e-9)
    np.testing.assert_array_equal(converted_X, original_X)


def test_codes_are_float32_only_if_no_input_is_float64(any_coder):
    single, double, half = np.eye(3, dtype=">f4"), np.eye(3), np.eye(3, dtype="f2")
    dtypes = [
        any_coder.encode(X, D, 0.1).codes.dtype
        for X, D in [
            (single, single),
            (single, double),
            (double, sd.Dictionary(single)),
            (half, single),
            (half, half),
        ]
    ]
    assert dtypes == [np.float32, np.float64, np.float64, np.float32, np.float32]


@pytest.mark.parametrize(
    ("X", "D", "options", "message"),
    [
        ([[1, 1], [1, np.nan]], np.eye(2), {}, "X contains NaN or infinity, first in row 1"),
        (np.eye(2), [[np.inf, 0]], {}, "contains NaN or infinity"),
        (np.ones((5, 3)), np.ones((3, 7)), {}, "transposed"),
        (np.ones((2, 2, 2)), np.eye(2), {}, "X must be 2-D"),
        (np.eye(2), np.ones((0, 2)), {}, "no atoms"),
        (np.eye(2), np.eye(2), {"n_threads": 0}, "n_threads must be at least 1"),
    ],
)
def test_bad_input_raises_an_error_naming_the_cause(any_coder, X, D, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        any_coder.encode(X, D, 0.1, **options)


@pytest.mark.parametrize(
    "name",
    [
        "sketched",
        "screened",
        "max_error",
        "max_l1",
        "positive omp",
        "multipass omp",
        "nnls",
        "simplex",
        "positive sparse group lasso",
    ],
)
def test_real_only_coder_refuses_complex_signals(name):
    with pytest.raises((ValueError, TypeError), match="complex"):
        CODERS[name].encode(np.eye(2) * 1j, np.eye(2), 0.1)


@pytest.mark.parametrize("n_atoms", [3, 100, 3000])
def test_nonfinite_value_is_reported_with_its_row_index(any_coder, rng, n_atoms):
    X = rng.standard_normal((9000, 4))
    X[8765, 2] = np.inf
    with pytest.raises(ValueError, match="first in row 8765"):
        any_coder.encode(X, rng.standard_normal((n_atoms, 4)), 0.1)
