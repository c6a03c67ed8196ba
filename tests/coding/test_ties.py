"""A signal's code does not depend on the number of signals in the call: ties go to the lowest atom index."""

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from reference import normalize_rows

import sparsedict as sd

ROW_COUNTS = (1, 5, 23, 24, 120)
"""On both sides of the planner's thresholds, so that every solver for a given dictionary runs."""

CODERS = {
    "lasso": lambda X, D, **options: sd.lasso(X, D, 0.15, **options),
    "max_error": lambda X, D, **options: sd.lasso_constrained(X, D, max_error=0.85, **options),
    "max_l1": lambda X, D, **options: sd.lasso_constrained(X, D, max_l1=0.6, **options),
    "omp": lambda X, D, **options: sd.omp(X, D, n_nonzero=4, **options),
    "positive_lasso": lambda X, D, **options: sd.lasso(X, D, 0.15, positive=True, **options),
    "positive_omp": lambda X, D, **options: sd.omp(X, D, n_nonzero=4, positive=True, **options),
    "nnls": sd.nnls,
    "sum_to_one": lambda X, D, **options: sd.nnls(X, D, sum_to_one=True, **options),
}
DUPLICATE_FACTORS = {
    "lasso": (1, -1),
    "max_error": (1, -1),
    "max_l1": (1, -1),
    "omp": (1, -1, 3.7, -0.013),
    "positive_lasso": (1,),
    "positive_omp": (1, 3.7, 0.013),
    "nnls": (1, 3.7, 0.013),
    "sum_to_one": (1,),
}
"""The multiples of an atom that tie with it under each coder."""
SOLVERS = {
    "lasso": ("across_signals", "gram", "gram_int8", "direct", "working_sets", "sketch"),
    "max_error": ("across_signals", "gram", "direct", "working_sets"),
    "omp": ("across_signals", "gram", "batched", "batched_int8"),
    "nnls": ("across_signals", "gram", "direct"),
}
SOLVERS |= {
    "positive_lasso": SOLVERS["lasso"],
    "max_l1": SOLVERS["max_error"],
    "positive_omp": SOLVERS["omp"],
    "sum_to_one": SOLVERS["nnls"],
}


def make_problem(rng, dtype, n_atoms, n_features):
    """Return unit signals that are noisy positive mixtures, and unit atoms."""
    D = normalize_rows(rng.standard_normal((n_atoms, n_features)))
    X = D[rng.integers(n_atoms, size=(max(ROW_COUNTS), 3))].sum(axis=1)
    return normalize_rows(X + 0.3 * normalize_rows(rng.standard_normal(X.shape))).astype(dtype), D.astype(
        dtype
    )


def append_duplicates(rng, D, factors, n_duplicates):
    originals = D[rng.permutation(n_duplicates) % len(D)]
    return np.vstack([D, originals * rng.choice(factors, (n_duplicates, 1)).astype(D.dtype)])


def assert_same_codes(encoding, expected):
    """Assert that the codes equal the first rows of `expected`, with zeros for any further atoms."""
    codes = encoding.codes.toarray()
    assert encoding.converged.all()
    assert not codes[:, expected.shape[1] :].any()
    np.testing.assert_allclose(codes[:, : expected.shape[1]], expected[: len(codes)], atol=1e-3)


def select_omp_support(x, D, n_nonzero):
    """Return the support of order-recursive OMP with ties to the lowest index, by least squares."""
    support = []
    for _ in range(n_nonzero):
        subsets = [D[[*support, j]].T for j in range(len(D))]
        errors = np.array([np.linalg.norm(x - A @ np.linalg.lstsq(A, x)[0]) for A in subsets])
        support.append(np.argmax(errors <= errors.min() + 1e-9))
        if errors.min() < 1e-9:
            break
    return sorted(support)


@pytest.mark.parametrize("shape", [(8, 20, 16), (40, 64, 90), (30, 48, 2500)], ids=str)
@pytest.mark.parametrize("coder", CODERS)
def test_duplicates_of_higher_index_stay_unused(rng, dtype, coder, shape):
    n_atoms, n_features, n_duplicates = shape
    X, D = make_problem(rng, dtype, n_atoms, n_features)
    expected = CODERS[coder](X, D).codes.toarray()
    D = append_duplicates(rng, D, DUPLICATE_FACTORS[coder], n_duplicates)
    for row_count in ROW_COUNTS[: 4 if n_duplicates > 1000 else None]:
        assert_same_codes(CODERS[coder](X[:row_count], D), expected)


@pytest.mark.parametrize(
    ("coder", "solver"), [(coder, solver) for coder in CODERS for solver in SOLVERS[coder]]
)
def test_forced_solver_selects_lowest_duplicate(rng, dtype, coder, solver):
    # The sketch solver needs many features and a low rank, and int8 OMP falls back unless atoms are many.
    n_atoms, n_features = {"sketch": (12, 512), "batched_int8": (600, 64)}.get(solver, (12, 64))
    X, D = make_problem(rng, dtype, n_atoms, n_features)
    expected = CODERS[coder](X, D).codes.toarray()
    D = append_duplicates(rng, D, DUPLICATE_FACTORS[coder], 40 if solver == "across_signals" else 1100)
    encoding = CODERS[coder](X, D, solver=solver)
    assert_same_codes(encoding, expected)
    # SIMD across signals passes a lasso with ties to its fallback.
    assert solver in encoding.solver or (solver == "across_signals" and "omp" not in coder)


@pytest.mark.parametrize("coder", CODERS)
def test_atoms_equal_on_observed_features_tie(rng, dtype, coder):
    X, D = make_problem(rng, dtype, 8, 24)
    observed = np.broadcast_to(np.arange(24) >= 4, X.shape)
    expected = CODERS[coder](X, D, observed=observed).codes.toarray()
    D = append_duplicates(rng, D, DUPLICATE_FACTORS[coder], 16)
    D[8:, :4] = rng.standard_normal((16, 4)) * np.linalg.norm(D[8:], axis=1, keepdims=True)
    for row_count in ROW_COUNTS:
        assert_same_codes(CODERS[coder](X[:row_count], D, observed=observed[:row_count]), expected)


@pytest.mark.parametrize("screening", ["none", "st3", "dome", "edpp", "gap_safe"])
def test_screening_keeps_lowest_duplicate(rng, dtype, screening):
    X, D = make_problem(rng, dtype, 400, 32)
    expected = sd.lasso(X, D, 0.3).codes.toarray()
    assert_same_codes(
        sd.lasso(X[:30], append_duplicates(rng, D, (1, -1), 800), 0.3, screening=screening), expected
    )


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_duplicate_with_lower_penalty_is_no_tie(row_count):
    X, D = np.tile([2.0, 0.0], (row_count, 1)), [[1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]
    assert_same_codes(sd.lasso(X, D, 1, weights=[1, 0.999, 1]), np.tile([0, 1.001, 0], (row_count, 1)))
    assert_same_codes(sd.lasso(X, D, 1, l2=2), np.tile([0.25, 0.25, 0], (row_count, 1)))


@pytest.mark.parametrize("dictionary", ["dct", "hadamard", "signs", "many_signs"])
def test_omp_selects_lowest_index_among_distinct_tied_atoms(rng, dtype, dictionary):
    if dictionary == "dct":
        basis = scipy.fft.dct(np.eye(5), norm="ortho", axis=0)
        images = rng.integers(2, size=(12, 5, 5))
        X, D = (images + images.mT).reshape(12, 25), np.kron(basis, basis)
    elif dictionary == "hadamard":
        X, D = rng.integers(-2, 3, (12, 32)), scipy.linalg.hadamard(32)
    else:
        X, D = rng.choice([-1, 1], (12, 24)), rng.choice([-1, 1], (30 if dictionary == "signs" else 150, 24))
    expected = [select_omp_support(x, D, 4) for x in X]
    X, D = np.tile(X, (10, 1)).astype(dtype), D.astype(dtype)
    for row_count in ROW_COUNTS:
        codes = sd.omp(X[:row_count], D, n_nonzero=4).codes[:12]
        assert codes.tolil().rows.tolist() == expected[:row_count]
    for solver in SOLVERS["omp"][len(D) > 64 :]:
        assert sd.omp(X[:12], D, n_nonzero=4, solver=solver).codes.tolil().rows.tolist() == expected


def test_omp_completes_basis_with_lowest_index(rng, dtype):
    """In the last step every independent atom gives an exact fit."""
    X, D = rng.standard_normal((24, 4)).astype(dtype), rng.standard_normal((12, 4)).astype(dtype)
    expected = [select_omp_support(x, D.astype(float), 4) for x in X.astype(float)]
    for row_count in ROW_COUNTS:
        assert sd.omp(X[:row_count], D, n_nonzero=4).codes.tolil().rows.tolist() == expected[:row_count]


@pytest.mark.parametrize("sum_to_one", [False, True])
@pytest.mark.parametrize("shape", [(12, 3), (140, 40)], ids=str)
def test_underdetermined_nnls_is_independent_of_row_count(rng, dtype, shape, sum_to_one):
    D = rng.random(shape).astype(dtype)
    X = (rng.dirichlet(np.ones(len(D)), max(ROW_COUNTS)) @ D).astype(dtype)
    expected = np.vstack([sd.nnls(x, D, sum_to_one=sum_to_one).codes.toarray() for x in X])
    for row_count in ROW_COUNTS:
        assert_same_codes(sd.nnls(X[:row_count], D, sum_to_one=sum_to_one), expected)


@pytest.mark.parametrize(
    "options", [{"transform_alpha": 0.15}, {"transform_n_nonzero_coefs": 4}], ids=["lasso", "omp"]
)
def test_sparse_coder_transform_is_independent_of_row_count(rng, dtype, options):
    X, D = make_problem(rng, dtype, 8, 20)
    coder = sd.SparseCoder(append_duplicates(rng, D, (1, -1), 16), **options).fit(X)
    expected = coder.transform(X)
    assert not expected[:, 8:].any()
    for row_count in ROW_COUNTS:
        codes = coder.transform(X[:row_count])
        np.testing.assert_array_equal(codes != 0, expected[:row_count] != 0)
