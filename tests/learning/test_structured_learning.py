from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import normalize_rows
from scipy.sparse import csr_array

import sparsedict as sd
from sparsedict.learning.atom_grouping import sort_atoms_into_groups
from sparsedict.learning.batch_coding import make_batch_coder
from sparsedict.learning.batch_reading import BatchReader
from sparsedict.learning.redundancy import find_redundant_atoms, find_redundant_groups
from sparsedict.learning.statistics import compute_batch_statistics
from sparsedict.learning.structure import CodeStructure, shuffle_groups, view_as_complex, view_as_real
from sparsedict.learning.updates import update_atoms_sequentially
from sparsedict.problems.signals import Signals

N_ATOMS, N_FEATURES = 24, 20
ATOM_GROUPS = 10 * (np.arange(N_ATOMS) % 8) - 3
"""Labels of groups of three atoms. Neither the labels nor the atoms of a group are consecutive."""


def draw_normal(rng, shape, is_complex):
    return (
        view_as_complex(rng.standard_normal((shape[0], 2 * shape[1])))
        if is_complex
        else rng.normal(size=shape)
    )


def draw_supports(rng, n_supports, n_candidates, n_selected):
    return rng.random((n_supports, n_candidates)).argsort(axis=1) < n_selected


def make_planted_signals(rng, support, is_complex=False):
    atoms = draw_normal(rng, (N_ATOMS, N_FEATURES), is_complex)
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    X = (draw_normal(rng, support.shape, is_complex) * support) @ atoms
    return X + 0.01 * draw_normal(rng, X.shape, is_complex), atoms


def make_structured_problem(rng, kind, n_signals):
    """Return planted signals and atoms of `kind`, and the options that learn them."""
    if kind.startswith("complex"):
        support, options = draw_supports(rng, n_signals, N_ATOMS, 3), {}
    elif kind == "group_lasso":
        support, options = np.tile(draw_supports(rng, n_signals, 8, 1), 3), {"groups": ATOM_GROUPS}
    else:
        group_sizes = np.resize([2, 7, 3], n_signals // 4)
        support = np.repeat(draw_supports(rng, len(group_sizes), N_ATOMS, 3), group_sizes, axis=0)
        options = {"group_size": group_sizes}
    options |= {"n_nonzero": 3} if kind.endswith("omp") else {"alpha": 0.25}
    return *make_planted_signals(rng, support, kind.startswith("complex")), options


def compute_recovered_fraction(learned_atoms, atoms):
    return np.mean(abs(learned_atoms.conj() @ atoms.T).max(axis=0) > 0.98)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("complex_lasso", "online"),
        ("complex_lasso", "batch"),
        ("complex_omp", "online"),
        ("complex_omp", "ksvd"),
        ("joint_lasso", "online"),
        ("joint_omp", "online"),
        ("joint_omp", "ksvd"),
    ],
)
def test_structured_learning_recovers_planted_atoms(rng, kind, method):
    X, atoms, options = make_structured_problem(rng, kind, 4000 if method == "online" else 1500)
    D = sd.learn_dictionary(X, N_ATOMS, method=method, random_state=0, n_threads=1, **options)
    assert D.atoms.dtype == X.dtype
    np.testing.assert_allclose(np.linalg.norm(D.atoms, axis=1), 1)
    assert compute_recovered_fraction(D.atoms, atoms) > 0.95


@pytest.mark.parametrize(("method", "n_active_groups"), [("online", 2), ("batch", 1)])
def test_group_lasso_learning_recovers_planted_subspaces(rng, method, n_active_groups):
    group_support = draw_supports(rng, 4000 if method == "online" else 1500, 8, n_active_groups)
    X, atoms = make_planted_signals(rng, np.tile(group_support, 3))
    D = sd.learn_dictionary(X, N_ATOMS, groups=ATOM_GROUPS, method=method, random_state=0, n_threads=1)
    np.testing.assert_array_equal(D.groups, ATOM_GROUPS)
    learned_bases, planted_bases = (
        np.linalg.qr(rows.reshape(3, 8, N_FEATURES).transpose(1, 2, 0))[0] for rows in (D.atoms, atoms)
    )
    principal_cosines = np.linalg.svdvals(learned_bases.mT[:, None] @ planted_bases)
    assert principal_cosines.min(axis=2).max(axis=0).min() > 0.98


@pytest.mark.parametrize("kind", ["complex_lasso", "group_lasso", "joint_lasso"])
def test_history_records_the_structured_objective(rng, kind):
    X, atoms, options = make_structured_problem(rng, kind, 120)
    D = sd.learn_dictionary(X, N_ATOMS, method="batch", init=atoms, max_steps=1, robust=False, **options)
    W = sd.Dictionary(atoms).encode(X, **options).codes.toarray()
    if kind == "group_lasso":
        block_norms = np.linalg.norm(W.reshape(len(X), 3, 8), axis=1)
    else:
        group_sizes = options.get("group_size", np.ones(len(X), int))
        block_norms = np.sqrt(np.add.reduceat(abs(W) ** 2, np.cumsum(group_sizes) - group_sizes))
    expected = (0.5 * np.linalg.norm(X - W @ atoms) ** 2 + options["alpha"] * block_norms.sum()) / len(X)
    assert D.history["objective"][0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", ["complex_omp", "group_lasso", "joint_omp"])
def test_structured_learning_is_reproducible_across_threads_workers_and_resumption(rng, kind, monkeypatch):
    monkeypatch.setattr("sparsedict._parallel._MIN_ELEMENTS_PER_TASK", 1 << 10)
    X, _, options = make_structured_problem(rng, kind, 2400)

    def learn_atoms(**run_options):
        return sd.learn_dictionary(
            X, N_ATOMS, batch_size=301, max_steps=12, random_state=0, **options, **run_options
        ).atoms

    states = []
    expected = learn_atoms(n_threads=1, callback=states.append)
    assert states[4].atoms.dtype == X.dtype
    np.testing.assert_array_equal(learn_atoms(n_threads=3), expected)
    np.testing.assert_array_equal(learn_atoms(n_threads=1, resume=states[4]), expected)
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_allclose(learn_atoms(executor=executor), expected, atol=1e-4)


def test_reseeding_replaces_whole_atom_groups(rng):
    X, atoms, options = make_structured_problem(rng, "group_lasso", 600)
    # The signals are zero in the added feature, so the atoms along it are unused.
    X, init = np.pad(X, ((0, 0), (0, 1))), np.pad(atoms, ((0, 0), (0, 1)))
    init[[2, 10, 18, 5]] = np.eye(N_FEATURES + 1)[-1]
    states = []
    sd.learn_dictionary(
        X, N_ATOMS, method="batch", init=init, max_steps=2, random_state=0, callback=states.append, **options
    )
    np.testing.assert_array_equal(np.flatnonzero(states[0].born), [2, 10, 18])


def test_sorting_groups_coactive_atoms_and_retains_fixed_atoms(rng):
    planted_groups = rng.permutation(ATOM_GROUPS)
    is_active = draw_supports(rng, 500, 8, 2)[:, (planted_groups + 3) // 10]
    codes = csr_array(rng.standard_normal(is_active.shape) * is_active)
    permutation = sort_atoms_into_groups(codes, ATOM_GROUPS, 1)
    assert permutation[0] == 0
    np.testing.assert_array_equal(np.sort(permutation), np.arange(N_ATOMS))
    assert (np.ptp(planted_groups[permutation].reshape(3, 8), axis=0) == 0).all()


def test_redundant_group_is_detected_in_any_basis(rng):
    atoms = np.linalg.qr(rng.standard_normal((40, N_ATOMS)))[0].T
    atoms[6::8] = np.linalg.qr(rng.standard_normal((3, 3)))[0] @ atoms[1::8]
    usage = np.where(np.arange(N_ATOMS) % 8 == 1, 0.5, 1.0)
    for n_fixed, expected in [(0, [1, 9, 17]), (2, [6, 14, 22])]:
        mask = find_redundant_groups(atoms, usage, ATOM_GROUPS, positive=False, n_threads=1, n_fixed=n_fixed)
        np.testing.assert_array_equal(np.flatnonzero(mask), expected)


def test_complex_duplicate_is_redundant_at_any_phase(rng):
    atoms = np.linalg.qr(draw_normal(rng, (12, 12), True))[0]
    atoms[7] = 1j * atoms[2]
    mask = find_redundant_atoms(sd.Dictionary(atoms), np.arange(12.0, 0, -1), 12, positive=False, n_threads=1)
    np.testing.assert_array_equal(np.flatnonzero(mask), [7])


@pytest.mark.parametrize("update_coefficients", [False, True])
def test_complex_updates_match_dense_reference(rng, update_coefficients):
    X, atoms, _ = make_structured_problem(rng, "complex_omp", 100)
    atoms = view_as_complex(normalize_rows(view_as_real(atoms + 0.1)))
    coder = make_batch_coder({"n_nonzero": 3}, CodeStructure(is_complex=True))
    signals, D = Signals(view_as_real(X)), sd.Dictionary(atoms)
    W = sd.omp(X, atoms, n_nonzero=3).codes.toarray()
    statistics, _ = compute_batch_statistics(coder, signals, D, 1)
    negative_gradient = view_as_complex(statistics.negative_gradient)[:, :N_FEATURES]
    np.testing.assert_allclose(negative_gradient, W.conj().T @ (X - W @ atoms), atol=1e-10)
    np.testing.assert_allclose(statistics.usage, (abs(W) ** 2).sum(axis=0))

    updated_atoms, _, _ = update_atoms_sequentially(
        coder, signals, D, np.zeros(N_ATOMS), n_threads=1, update_coefficients=update_coefficients
    )
    for j in range(N_ATOMS):
        partial_residuals = X - W @ atoms + np.outer(W[:, j], atoms[j])
        direction = W[:, j].conj() @ partial_residuals
        atoms[j] = direction / np.linalg.norm(direction)
        if update_coefficients:
            W[:, j] = (W[:, j] != 0) * (partial_residuals @ atoms[j].conj())
    np.testing.assert_allclose(updated_atoms, atoms, atol=1e-10)


def test_batches_contain_whole_signal_groups_across_passes(rng):
    group_sizes = rng.integers(1, 9, 30)
    group_labels = rng.permutation(np.repeat(np.arange(30), group_sizes))
    shuffled_indices = shuffle_groups(group_labels, rng)
    signals = Signals(np.arange(len(group_labels))[:, None], group_labels=group_labels)
    reader, read_indices = (
        BatchReader(signals.__getitem__, shuffled_indices, group_labels[shuffled_indices], 1),
        [],
    )
    for batch_size in range(1, 40):
        batch, indices = reader.read_batch(len(read_indices), batch_size)
        labels, label_counts = np.unique_counts(batch.group_labels)
        np.testing.assert_array_equal(label_counts, group_sizes[labels])
        np.testing.assert_array_equal(batch.rows[:, 0], indices)
        read_indices.extend(indices)
    np.testing.assert_array_equal(read_indices, np.resize(shuffled_indices, len(read_indices)))
