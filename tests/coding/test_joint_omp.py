"""Joint OMP and complex OMP, against an exhaustive search for the best atom in each step."""

import itertools

import numpy as np
import pytest

import sparsedict as sd

GROUP_SIZES = [3, 1, 8, 1, 2, 11, 4]


def solve_joint_omp_naively(X, D, group_sizes, n_nonzero, max_errors=None):
    """Return dense codes, from one least-squares fit per group, step and candidate atom."""
    dtype = np.result_type(X, D, np.float64)
    X, D, codes = X.astype(dtype), D.astype(dtype), np.zeros((len(X), len(D)), dtype)
    for start, stop in itertools.pairwise(np.cumulative_sum(group_sizes, include_initial=True)):
        signals, support = X[start:stop], []
        while len(support) < n_nonzero:
            errors = np.linalg.norm(signals - codes[start:stop] @ D, axis=1)
            if max_errors is not None and (errors <= max_errors[start:stop]).all():
                break
            supports = [[*support, atom] for atom in range(len(D)) if atom not in support]
            candidate_atoms = D[np.array(supports)]
            fits = signals @ np.linalg.pinv(candidate_atoms)
            best_index = np.linalg.norm(signals - fits @ candidate_atoms, axis=(1, 2)).argmin()
            support = supports[best_index]
            codes[start:stop, support] = fits[best_index]
    return codes


def draw_rows(rng, shape, dtype):
    rows = rng.standard_normal(shape)
    return (rows + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else rows).astype(dtype)


def assert_codes_close(actual_codes, expected_codes):
    tolerance = 2000 * np.finfo(actual_codes.dtype).eps * abs(expected_codes).max()
    np.testing.assert_allclose(actual_codes.toarray(), expected_codes, rtol=0, atol=tolerance)


@pytest.fixture(params=[np.float32, np.float64, np.complex64, np.complex128])
def signal_dtype(request):
    return request.param


@pytest.fixture(params=["gram", "batched"])
def solver(request):
    return request.param


@pytest.fixture
def problem(rng, signal_dtype):
    return draw_rows(rng, (sum(GROUP_SIZES), 13), signal_dtype), draw_rows(rng, (70, 13), signal_dtype)


def test_joint_omp_matches_exhaustive_search(problem, solver):
    X, D = problem
    result = sd.joint_omp(X, D, GROUP_SIZES, n_nonzero=5, solver=solver)
    expected_codes = solve_joint_omp_naively(X, D, GROUP_SIZES, 5)
    assert_codes_close(result.codes, expected_codes)
    np.testing.assert_allclose(
        result.residual_norm, np.linalg.norm(X - expected_codes @ D, axis=1), rtol=1e-5
    )
    assert (result.codes.dtype, result.residual_norm.dtype) == (X.dtype, X.real.dtype)
    assert result.solver == solver
    assert result.gap is None
    assert result.codes.has_canonical_format


@pytest.mark.parametrize("n_nonzero", [None, 3])
def test_joint_omp_stops_when_all_signals_meet_max_error(problem, solver, rng, n_nonzero):
    X, D = problem
    max_errors = rng.uniform(0.5, 0.9, len(X)) * np.linalg.norm(X, axis=1)
    result = sd.joint_omp(X, D, GROUP_SIZES, n_nonzero=n_nonzero, max_error=max_errors, solver=solver)
    assert_codes_close(result.codes, solve_joint_omp_naively(X, D, GROUP_SIZES, n_nonzero or 13, max_errors))
    assert result.converged.all()


@pytest.mark.parametrize("solver", ["exact", "gram", "batched"])
def test_joint_omp_on_groups_of_one_equals_omp(problem, solver):
    X, D = problem
    expected_codes = sd.omp(X, D, n_nonzero=4).codes.toarray()
    assert_codes_close(sd.joint_omp(X, D, 1, n_nonzero=4, solver=solver).codes, expected_codes)


@pytest.mark.parametrize(
    ("signal_type", "atom_type"), [(complex, complex), (complex, float), (float, complex)]
)
def test_omp_codes_complex_signals_or_atoms(rng, signal_type, atom_type):
    X, D = draw_rows(rng, (5, 16), signal_type), draw_rows(rng, (30, 16), atom_type)
    assert_codes_close(sd.omp(X, D, n_nonzero=4).codes, solve_joint_omp_naively(X, D, [1] * 5, 4))


def test_complex_omp_ignores_unobserved_values(rng):
    X, D = draw_rows(rng, (6, 20), complex), draw_rows(rng, (30, 20), complex)
    observed_mask = rng.random(X.shape) < 0.6
    expected_codes = np.vstack(
        [
            solve_joint_omp_naively(x[None, mask], D[:, mask], [1], 3)
            for x, mask in zip(X, observed_mask, strict=True)
        ]
    )
    result = sd.omp(np.where(observed_mask, X, np.nan), D, n_nonzero=3, observed=observed_mask)
    assert_codes_close(result.codes, expected_codes)
    for mask, encoding in ((observed_mask, result), (1, sd.omp(X, D, n_nonzero=3, solver="batched"))):
        errors = np.linalg.norm((X - encoding.codes @ D) * mask, axis=1)
        np.testing.assert_allclose(encoding.residual_norm, errors)


def test_joint_omp_selects_lowest_index_among_duplicate_atoms(problem, solver):
    X, D = problem
    phase = 1j if D.dtype.kind == "c" else -1
    redundant_atoms = np.vstack([0 * D[:1], D, 3 * phase * D, D])
    codes = sd.joint_omp(X, redundant_atoms, GROUP_SIZES, n_nonzero=5, solver=solver).codes
    expected_codes = np.pad(solve_joint_omp_naively(X, D, GROUP_SIZES, 5), ((0, 0), (1, 2 * len(D))))
    assert_codes_close(codes, expected_codes)


@pytest.mark.parametrize("signal_scale", [1e-20, 1e20])
def test_joint_omp_is_invariant_to_signal_and_atom_scales(problem, solver, rng, signal_scale):
    X, D = problem
    atom_scales = 10 ** rng.uniform(-3, 3, len(D)).astype(X.real.dtype)
    result = sd.joint_omp(X * signal_scale, D * atom_scales[:, None], GROUP_SIZES, n_nonzero=3, solver=solver)
    assert_codes_close(
        result.codes * (atom_scales / signal_scale), solve_joint_omp_naively(X, D, GROUP_SIZES, 3)
    )


def test_joint_omp_fits_weak_and_zero_signals_of_a_group(problem, solver):
    X, D = problem
    signals = X[:4] * np.array([[1], [1e-25], [0], [1]], X.dtype)
    codes = sd.joint_omp(signals, D, 4, n_nonzero=3, solver=solver).codes
    assert np.diff(codes.indptr).tolist() == [3, 3, 0, 3]
    assert_codes_close(codes[[1]], solve_joint_omp_naively(signals, D, [4], 3)[[1]])


def test_joint_omp_returns_empty_codes_when_no_atom_is_needed(problem, solver):
    X, D = problem
    signal_norms = sd.joint_omp(X, 0 * D, GROUP_SIZES, n_nonzero=2, solver=solver).residual_norm
    np.testing.assert_allclose(signal_norms, np.linalg.norm(X, axis=1), rtol=1e-6)
    for signals, max_error in ((X, signal_norms * 1.00001), (0 * X, 0)):
        result = sd.joint_omp(signals, D, GROUP_SIZES, max_error=max_error, solver=solver)
        assert result.codes.nnz == 0
        assert result.converged.all()
    for group_size in (3, []):
        assert sd.joint_omp(X[:0], D, group_size, max_error=1, solver=solver).codes.shape == (0, len(D))


def test_joint_omp_stops_at_rank_of_atoms(problem, solver, rng):
    X, D = problem
    low_rank_atoms = draw_rows(rng, (40, 4), D.dtype) @ D[:4]
    result = sd.joint_omp(X, low_rank_atoms, GROUP_SIZES, n_nonzero=1000, solver=solver)
    assert (np.diff(result.codes.indptr) == 4).all()
    expected_errors = np.linalg.norm(X - X @ np.linalg.pinv(D[:4]) @ D[:4], axis=1)
    np.testing.assert_allclose(result.residual_norm, expected_errors, rtol=1e-4)
    with pytest.warns(sd.ConvergenceWarning, match="30 of 30"):
        sd.joint_omp(X, low_rank_atoms, GROUP_SIZES, max_error=1e-3, solver=solver)


def test_joint_omp_stops_at_exact_fit(problem, solver, rng):
    D = problem[1]
    X = draw_rows(rng, (8, 2), D.dtype) @ D[[5, 9]]
    codes = sd.joint_omp(X, D, 8, max_error=0, solver=solver).codes
    assert set(codes.indices) == {5, 9}


def test_joint_omp_grows_workspace_for_large_supports(rng, signal_dtype, solver):
    X, D = draw_rows(rng, (130, 50), signal_dtype), draw_rows(rng, (90, 50), signal_dtype)
    result = sd.joint_omp(X, D, [2, 1, 120, 7], max_error=0, solver=solver)
    assert (np.diff(result.codes.indptr) >= 49).all()
    np.testing.assert_allclose(result.codes @ D, X, atol=1e-3)


def test_gram_solver_defers_only_ill_conditioned_groups(rng):
    atoms = np.array([[1, 0, 0, 0], [1, 1e-2, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], np.float32)
    subspace_masks = np.repeat([[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 0, 0]], [2, 3, 1, 2], axis=0)
    X = (rng.standard_normal((8, 4)) * subspace_masks).astype(np.float32)
    result = sd.joint_omp(X, atoms, [2, 3, 1, 2], n_nonzero=2, solver="gram")
    assert result.solver == "gram+batched"
    np.testing.assert_allclose(result.codes.toarray(), X @ np.linalg.inv(atoms.astype(float)), rtol=1e-5)
    assert result.residual_norm.max() < 1e-4


def test_joint_omp_codes_do_not_depend_on_threads_or_other_groups(rng, signal_dtype, solver):
    group_sizes = rng.integers(1, 9, 300)
    X, D = draw_rows(rng, (group_sizes.sum(), 10), signal_dtype), draw_rows(rng, (25, 10), signal_dtype)
    serial_codes, threaded_codes = (
        sd.joint_omp(X, D, group_sizes, n_nonzero=3, solver=solver, n_threads=n_threads).codes.toarray()
        for n_threads in (1, 3)
    )
    np.testing.assert_array_equal(serial_codes, threaded_codes)
    last_size = group_sizes[-1]
    assert_codes_close(
        sd.joint_omp(X[-last_size:], D, last_size, n_nonzero=3).codes, serial_codes[-last_size:]
    )


def test_joint_omp_builds_gram_matrix_only_for_many_groups(rng):
    X, D = draw_rows(rng, (2000, 32), float), draw_rows(rng, (256, 32), float)
    assert sd.joint_omp(X, D, 2, n_nonzero=4).solver == "gram"
    assert sd.joint_omp(X[:8], D, 8, n_nonzero=4).solver == "batched"


def test_joint_omp_accepts_any_dtype_and_layout(rng):
    X, D = rng.integers(0, 256, (6, 9)), draw_rows(rng, (20, 9), complex)
    expected_codes = solve_joint_omp_naively(X, D, [3, 3], 2)
    for signals in (
        X.astype(np.uint8),
        X.astype(">c16"),
        np.asfortranarray(X),
        np.repeat(X + 0j, 2, 1)[:, ::2],
    ):
        assert_codes_close(sd.joint_omp(signals, np.asfortranarray(D), 3, n_nonzero=2).codes, expected_codes)


def test_dictionary_encode_selects_joint_omp(rng):
    X, D = draw_rows(rng, (6, 9), float), draw_rows(rng, (20, 9), float)
    codes = sd.Dictionary(D).encode(X, n_nonzero=2, group_size=3).codes
    assert_codes_close(codes, solve_joint_omp_naively(X, D, [3, 3], 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 3}, "group_size=3 does not divide"),
        ({"group_size": [1, 2]}, "group_size must sum"),
        ({"n_nonzero": None}, "specify n_nonzero, max_error or both"),
        ({"max_error": [1, 2]}, "max_error"),
        ({"solver": "batched_int8"}, "solver"),
        ({"X": np.full((4, 4), np.nan)}, "X .*NaN"),
        ({"X": np.full((4, 4), complex(0, np.inf))}, "X .*infinity"),
    ],
)
def test_joint_omp_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        sd.joint_omp(**{"X": np.eye(4), "D": np.eye(4), "group_size": 2, "n_nonzero": 1} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positive": True}, "positive=True .* complex"),
        ({"method": "multipass"}, "multipass.* complex"),
        ({"solver": "across_signals"}, "complex X or D, solver"),
        ({"solver": "gram", "observed": np.eye(2, dtype=bool)}, "solver='gram' .* missing values"),
    ],
)
def test_complex_omp_rejects_unsupported_options(options, message):
    with pytest.raises(ValueError, match=message):
        sd.omp(1j * np.eye(2), np.eye(2), n_nonzero=1, **options)
