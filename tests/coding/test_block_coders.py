"""The group, joint and complex lasso, against independent references."""

import numpy as np
import pytest
import reference
from reference import compute_group_gap, make_complex, normalize_rows

import sparsedict as sd
from sparsedict._kernels.blocks.arrays import EPOCHS, NEWTON_STEPS, ROUNDS
from sparsedict.coding._validation import make_batch
from sparsedict.coding.registry import compute_penalties, get_group_boundaries, make_coder
from sparsedict.problems.group_penalty import GroupPenalty
from sparsedict.solvers.blocks import solve_blocks

N_ATOMS = 30
LABELS = np.array([7, -2, 40, 7, 3, 3, 40, 7, 11, 5] * 3) + np.repeat([0, 0, 100], 10)
WEIGHTS = np.linspace(0.5, 2, 12)
ZERO_WEIGHTS = WEIGHTS * (np.arange(12) % 6 > 0)
VARIANTS = {
    "group": {"groups": LABELS},
    "weighted group": {"groups": LABELS, "weights": WEIGHTS},
    "sparse group": {"groups": LABELS, "l1": 0.5},
    "positive sparse group with ridge": {"groups": LABELS, "l1": 0.3, "l2": 0.1, "positive": True},
    "l1 only in some groups": {"groups": LABELS, "l1": 0.5, "weights": ZERO_WEIGHTS},
    "joint": {"group_size": [1, 2, 9]},
    "positive joint": {"group_size": 4, "positive": True},
    "weighted joint with ridge": {"group_size": 3, "weights": np.linspace(1, 2, N_ATOMS), "l2": 0.1},
    "complex": {"complex_inputs": "XD"},
    "complex signals": {"complex_inputs": "X", "l2": 0.1},
    "complex atoms": {"complex_inputs": "D", "weights": np.linspace(1, 2, N_ATOMS)},
    "complex group": {"complex_inputs": "XD", "groups": LABELS},
    "complex joint": {"complex_inputs": "XD", "group_size": 3},
    "joint with complex signals": {"complex_inputs": "X", "group_size": [5, 7]},
}
"""The options of each problem. `l1` is relative to alpha."""


@pytest.fixture
def problem(rng):
    return np.split(normalize_rows(rng.standard_normal((12 + N_ATOMS, 14))), [12])


def encode(X, D, alpha, **options):
    coder = sd.group_lasso if "groups" in options else sd.joint_lasso if "group_size" in options else sd.lasso
    return coder(X, D, alpha, **options)


def make_variant(name, X, D, alpha):
    options = dict(VARIANTS[name])
    complex_inputs = options.pop("complex_inputs", "")
    if "l1" in options:
        options["l1"] *= alpha
    return (
        make_complex(X) if "X" in complex_inputs else X,
        make_complex(D) if "D" in complex_inputs else D,
        options,
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_codes_equal_the_proximal_gradient_reference(problem, variant):
    X, D, options = make_variant(variant, *problem, 0.2)
    encoding = encode(X, D, 0.2, **options)
    expected_codes = reference.solve_group_lasso(X, D, 0.2, **options)
    np.testing.assert_allclose(encoding.codes.toarray(), expected_codes, atol=1e-5)
    assert 0 < encoding.codes.nnz == np.count_nonzero(expected_codes) < expected_codes.size
    np.testing.assert_allclose(encoding.residual_norm, np.linalg.norm(X - encoding.codes @ D, axis=1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_reported_gap_bounds_the_independent_gap(problem, variant):
    X, D, options = make_variant(variant, *problem, 0.1)
    encoding = encode(X, D, 0.1, tol=0.05, **options)
    expected_gaps = compute_group_gap(X, D, encoding.codes, 0.1, **options)
    assert expected_gaps.max() > 1e-6
    assert (expected_gaps <= encoding.gap + 1e-12).all()
    assert encoding.gap.max() <= 0.05
    gaps = sd.duality_gap(X, D, encoding.codes, 0.1, **options)
    if "l2" in options:  # duality_gap also tries a second dual point
        assert (gaps <= expected_gaps + 1e-12).all()
    else:
        np.testing.assert_allclose(gaps, expected_gaps, atol=1e-9)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("difficulty", ["tiny alpha", "coherent atoms"])
def test_ill_conditioned_problems_converge(problem, variant, difficulty):
    X, D = problem
    alpha = 1e-6 if difficulty == "tiny alpha" else 1e-3
    if difficulty == "coherent atoms":
        D = normalize_rows(
            np.exp(-((np.linspace(0, 1, 14) - np.linspace(0, 1, N_ATOMS)[:, None]) ** 2) / 0.05)
        )
    X, D, options = make_variant(variant, X, D, alpha)
    assert compute_group_gap(X, D, encode(X, D, alpha, **options).codes, alpha, **options).max() < 1e-7


@pytest.mark.parametrize("variant", ["group", "positive joint", "complex", "joint with complex signals"])
def test_codes_do_not_depend_on_the_solver_or_screening(problem, variant):
    X, D, options = make_variant(variant, *problem, 0.3)
    gram_encoding = encode(X, sd.Dictionary(D), 0.3, **options)
    direct_encoding = encode(X, D, 0.3, solver="block_direct", **options)
    assert (gram_encoding.solver, direct_encoding.solver) == ("block_gram", "block_direct")
    np.testing.assert_array_equal(gram_encoding.codes.toarray(), direct_encoding.codes.toarray())
    unscreened_encoding = encode(X, D, 0.3, screening="none", **options)
    np.testing.assert_allclose(unscreened_encoding.codes.toarray(), gram_encoding.codes.toarray(), atol=1e-6)
    assert not unscreened_encoding.n_screened.any()
    assert gram_encoding.n_screened.all()
    assert (gram_encoding.n_screened + np.diff(gram_encoding.codes.indptr) <= N_ATOMS).all()


def test_joint_codes_do_not_depend_on_other_groups_or_threads(rng):
    group_sizes = [*rng.integers(1, 9, 60), 70]
    X, D = rng.standard_normal((sum(group_sizes), 10)), rng.standard_normal((N_ATOMS, 10))
    codes = sd.joint_lasso(X, D, 2, group_sizes, n_threads=3).codes.toarray()
    signal_groups = np.split(X, np.cumsum(group_sizes)[:-1])
    separate_codes = [sd.joint_lasso(Y, D, 2, len(Y), n_threads=1).codes.toarray() for Y in signal_groups]
    np.testing.assert_array_equal(codes, np.vstack(separate_codes))


@pytest.mark.parametrize("positive", [False, True])
def test_groups_of_one_equal_the_lasso(problem, positive):
    X, D = problem
    options = {"weights": np.linspace(0, 2, N_ATOMS), "l2": 0.01, "positive": positive}
    expected_codes = sd.lasso(X, D, 0.1, **options).codes.toarray()
    for encoding in (
        sd.group_lasso(X, D, 0.1, range(N_ATOMS), **options),
        sd.joint_lasso(X, D, 0.1, 1, **options),
    ):
        np.testing.assert_allclose(encoding.codes.toarray(), expected_codes, atol=1e-6)


def test_complex_lasso_of_rotated_real_data_equals_the_rotated_lasso(problem, rng):
    X, D = problem
    signal_phases, atom_phases = (np.exp(1j * rng.uniform(0, 6, (len(rows), 1))) for rows in problem)
    encodings = sd.lasso_path(X * signal_phases, D * atom_phases, [0.1, 0.3])
    for encoding, alpha in zip(encodings, [0.1, 0.3], strict=True):
        expected_codes = sd.lasso(X, D, alpha).codes.toarray() * signal_phases / atom_phases.T
        np.testing.assert_allclose(encoding.codes.toarray(), expected_codes, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"positive": True}, {"l2": 0.1}])
def test_zero_weights_leave_groups_unpenalized(problem, options):
    X, D = problem
    options = options | {"groups": LABELS, "weights": ZERO_WEIGHTS}
    encoding = sd.group_lasso(X, D, 0.2, **options)
    np.testing.assert_allclose(
        encoding.codes.toarray(), reference.solve_group_lasso(X, D, 0.2, **options), atol=1e-5
    )
    assert sd.duality_gap(X, D, encoding.codes.astype(np.float32), 0.2, **options).max() < 1e-5
    assert sd.duality_gap(X, D, 0.5 * encoding.codes, 0.2, **options).min() > 1e-3


def test_weights_can_be_indexed_by_label():
    for weights in [1, 2], [9, 1, 9, 2]:
        codes = sd.group_lasso([5, 5], np.eye(2), 1, [3, 1], weights=weights).codes
        np.testing.assert_allclose(codes.toarray(), [[3, 4]])


def test_large_groups_and_supports_grow_the_workspace(rng):
    X, D = rng.standard_normal((3, 40)), rng.standard_normal((600, 40))
    for options in {"groups": np.arange(600) // 200}, {"groups": np.arange(600) // 10, "l1": 0.01, "l2": 50}:
        codes = sd.group_lasso(X, D, 1, **options).codes
        assert np.diff(codes.indptr).min() >= 200
        assert compute_group_gap(X, D, codes, 1, **options).max() <= 1e-8


@pytest.mark.parametrize("variant", ["joint", "positive joint", "complex"])
def test_first_of_duplicate_atoms_is_selected(problem, variant):
    X, D, options = make_variant(variant, *problem, 0.1)
    duplicates = D if "positive" in options else -D
    codes = encode(X, np.vstack([D, duplicates, D]), 0.1, **options).codes
    assert codes.indices.max() < N_ATOMS
    np.testing.assert_allclose(codes.toarray()[:, :N_ATOMS], encode(X, D, 0.1, **options).codes.toarray())


def test_duplicate_atom_with_the_lowest_weight_is_selected():
    codes = sd.joint_lasso([[5.0]], [[1.0], [1.0], [-1.0]], 1, 1, weights=[2, 3, 1]).codes
    np.testing.assert_allclose(codes.toarray(), [[0, 0, -4]])


def test_large_dictionary_with_long_atoms_needs_no_gram_matrix(rng):
    D = normalize_rows(rng.standard_normal((2100, 1100), np.float32))
    X, groups = rng.standard_normal((4, 12), np.float32) @ D[::175], np.arange(2100) // 3
    encoding = sd.group_lasso(X, D, 0.2, groups)
    assert encoding.solver == "block_direct"
    assert sd.duality_gap(X, D, encoding.codes, 0.2, groups=groups).max() <= 1e-4


def test_zero_dictionary_gives_empty_codes():
    encoding = sd.group_lasso(np.ones((2, 3)), np.zeros((4, 3)), 1, [0, 0, 1, 1])
    assert (encoding.codes.nnz, encoding.gap.max()) == (0, 0)


def test_unreachable_tolerance_warns_and_returns_good_codes(problem):
    with pytest.warns(sd.ConvergenceWarning):
        encoding = sd.group_lasso(*problem, 0.01, LABELS, tol=1e-30)
    assert compute_group_gap(*problem, encoding.codes, 0.01, groups=LABELS).max() < 1e-10


@pytest.mark.parametrize(
    ("signal_dtype", "atom_dtype", "code_dtype"), ["FFF", "FfF", "fFF", "FdD", "DfD", "dFD"]
)
def test_complex_codes_have_the_precision_of_the_inputs(signal_dtype, atom_dtype, code_dtype):
    encoding = sd.lasso(np.eye(2, dtype=signal_dtype), np.eye(2, dtype=atom_dtype), 0.25)
    assert (encoding.codes.dtype.char, encoding.residual_norm.dtype.char) == (code_dtype, code_dtype.lower())
    np.testing.assert_allclose(encoding.codes.toarray(), 0.75 * np.eye(2))


def test_well_conditioned_problems_need_few_rounds_and_epochs(rng):
    X, D = np.split(normalize_rows(rng.standard_normal((356, 64))), [100])
    work_counts, penalty = np.zeros(4, np.int64), GroupPenalty(0.2, np.arange(256) // 4, np.ones(64))
    solve_blocks(make_batch(X, D, 1), penalty, None, 1e-4, "auto", "exact", work_counts)
    assert len(X) < work_counts[ROUNDS] < 5 * len(X)
    assert work_counts[EPOCHS] < 30 * len(X)
    assert work_counts[NEWTON_STEPS] == 0


def test_registry_reports_signal_groups_and_penalties(problem):
    X, D = problem
    assert get_group_boundaries(make_coder(alpha=1, groups=LABELS), 12) is None
    assert get_group_boundaries(make_coder(alpha=1, group_size=[5, 7]), 12).tolist() == [0, 5, 12]
    for options in {"groups": LABELS, "l1": 0.1, "l2": 0.3}, {"group_size": 4}, {"l2": 0.3}:
        coder = make_coder(alpha=0.1, **options)
        codes = coder(X, D, 1).codes
        expected_penalty = reference.compute_group_penalties(codes.toarray(), 0.1, **options).sum()
        assert compute_penalties(coder, codes).sum() == pytest.approx(expected_penalty)
    assert not compute_penalties(make_coder(n_nonzero=2), codes).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, r"groups must have one label for each atom \(3\), but has 2"),
        ({"groups": [0, 0.5, 1]}, "groups must contain integers"),
        ({"groups": [[0, 1, 2]]}, "groups must be a 1-D sequence"),
        ({"groups": [0, 0, 1], "weights": [1, 1, 1]}, r"weights must have one value for each group \(2\)"),
        ({"groups": [0, 0, 1], "weights": [1, -1]}, "weights must be finite and non-negative"),
        ({"groups": [0, 0, 1], "l1": -1}, "l1 must be finite and non-negative"),
        ({"groups": [0, 0, 1], "screening": "st3"}, "screening must be one of .* not 'st3'"),
        ({"group_size": 2}, "group_size=2 does not divide the number of signals, 3"),
        ({"group_size": 0}, "group_size must be at least 1"),
        ({"group_size": 1.5}, "group_size must be an integer"),
        ({"group_size": [1, 1]}, "group_size must sum to the number of signals, 3, but sums to 2"),
        ({"group_size": [3, 0]}, "group_size must contain sizes of at least 1"),
        ({"solver": "block_gram"}, "for real X and D, solver must be one of"),
    ],
)
def test_invalid_options_raise_an_error_naming_them(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        encode(np.eye(3), np.eye(3), 0.1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"positive": True},
        {"observed": [True, False]},
        {"screening": "dome"},
        {"solver": "saddle"},
        {"l1": 0.1, "groups": [0, 0]},
    ],
)
def test_complex_data_refuses_unsupported_options_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        encode(1j * np.eye(2), np.eye(2), 0.1, **options)
