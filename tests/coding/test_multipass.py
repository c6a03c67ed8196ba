"""Multipass OMP: its accuracy relative to exact OMP, its determinism and its options."""

import functools

import numpy as np
import pytest
from reference import normalize_rows, to_dense

import sparsedict as sd
from sparsedict.coding.omp import OmpCoder

multipass_omp = functools.partial(sd.omp, method="multipass", solver="multipass")


def compute_mean_sq_error(X, D, encoding):
    return np.mean((X - to_dense(encoding.codes) @ D) ** 2)


def make_planted_signals(rng, D, n_signals, n_nonzero):
    """Return `(X, codes)`, where each code has `n_nonzero` positive coefficients."""
    codes = np.zeros((n_signals, len(D)), D.dtype)
    for code in codes:
        code[rng.choice(len(D), n_nonzero, replace=False)] = rng.uniform(0.5, 1.5, n_nonzero)
    return codes @ D, codes


@pytest.fixture
def atoms(rng, dtype):
    """Unit atoms whose counts of atoms and features both need padding."""
    return normalize_rows(rng.standard_normal((3100, 250))).astype(dtype)


@pytest.mark.parametrize("positive", [False, True])
def test_error_is_within_one_percent_of_exact_omp(rng, atoms, positive):
    X = rng.standard_normal((100, 250)).astype(atoms.dtype)
    encoding = multipass_omp(X, atoms, n_nonzero=20, positive=positive)
    exact_encoding = sd.omp(X, atoms, n_nonzero=20, positive=positive)
    assert (encoding.solver, encoding.codes.nnz) == ("multipass", 100 * 20)
    assert compute_mean_sq_error(X, atoms, encoding) < 1.01 * compute_mean_sq_error(X, atoms, exact_encoding)
    assert (encoding.codes.data > 0).all() == positive


@pytest.mark.parametrize("n_nonzero", [16, 30])
def test_planted_codes_are_recovered_without_spurious_atoms(rng, atoms, n_nonzero):
    codes = make_planted_signals(rng, atoms, 50, 16)[1]
    encoding = multipass_omp((codes @ atoms.astype(float)).astype(atoms.dtype), atoms, n_nonzero=n_nonzero)
    assert (encoding.solver, encoding.codes.nnz) == ("multipass", 50 * 16)
    np.testing.assert_allclose(to_dense(encoding.codes), codes, atol=100 * np.finfo(atoms.dtype).eps)


def test_code_is_independent_of_the_other_signals(rng, atoms):
    X = np.vstack([rng.standard_normal((60, 250)), make_planted_signals(rng, atoms, 60, 12)[0]])
    X, dictionary = rng.permutation(X).astype(atoms.dtype), sd.Dictionary(atoms)
    codes = sd.omp(X, atoms, n_nonzero=12, method="multipass").codes
    for rows in (slice(0, 1), slice(5, 12), slice(90, 120)):
        assert (sd.omp(X[rows], dictionary, n_nonzero=12, method="multipass").codes != codes[rows]).nnz == 0


def test_duplicate_atoms_resolve_to_the_lowest_index(rng, atoms):
    X = rng.standard_normal((30, 250)).astype(atoms.dtype)
    encoding = multipass_omp(X, np.vstack([atoms[:700], -atoms[:700], 2 * atoms[:700]]), n_nonzero=8)
    assert encoding.codes.indices.max() < 700


def test_tied_coordinates_resolve_to_the_lowest_indices(dtype):
    encoding = multipass_omp(np.ones(300, dtype), np.eye(300, dtype=dtype), n_nonzero=10)
    assert encoding.codes.indices.tolist() == list(range(10))


@pytest.mark.parametrize("n_active_features", [1, 2, 3, 250])
def test_signal_equal_to_an_atom_does_not_overflow_int16_sums(rng, atoms, n_active_features):
    atoms[:40] = np.sign(atoms[:40]) * (
        np.arange(250) // n_active_features == np.arange(40)[:, None] % (250 // n_active_features)
    )
    encoding = multipass_omp(np.vstack([atoms[:40], -atoms[:40]]), atoms, n_nonzero=1)
    assert encoding.residual_norm.max() < 1e-5


def test_unresolvable_supports_fall_back_to_exact_omp(rng):
    D = 1 + 1e-4 * rng.standard_normal((100, 30))
    X = rng.standard_normal((5, 30))
    encoding = multipass_omp(X, D, n_nonzero=5)
    assert encoding.solver == "batched"
    np.testing.assert_allclose(encoding.residual_norm, sd.omp(X, D, n_nonzero=5).residual_norm)


def test_small_dictionary_uses_exact_omp(rng):
    X, D = rng.standard_normal((30, 16)), rng.standard_normal((100, 16))
    assert (sd.omp(X, D, n_nonzero=4, method="multipass").codes != sd.omp(X, D, n_nonzero=4).codes).nnz == 0


def test_error_decreases_with_n_passes(rng, atoms):
    X = rng.standard_normal((50, 250)).astype(atoms.dtype)
    coders = [OmpCoder(16, solver="multipass", method="multipass", n_passes=count) for count in (1, 2, 6)]
    errors = [compute_mean_sq_error(X, atoms, coder(X, atoms, 1)) for coder in coders]
    assert errors[0] > errors[1] > errors[2]


def test_dictionary_encode_accepts_method(rng, atoms):
    X = rng.standard_normal((10, 250)).astype(atoms.dtype)
    encoding = sd.Dictionary(atoms, n_nonzero=16).encode(X, method="multipass")
    assert (encoding.codes != sd.omp(X, atoms, n_nonzero=16, method="multipass").codes).nnz == 0
    with pytest.raises(ValueError, match="method cannot be combined with alpha"):
        sd.Dictionary(atoms).encode(X, alpha=0.1, method="multipass")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "multipass", "max_error": 0.1}, "does not support max_error"),
        ({"method": "multipass", "observed": np.eye(3, dtype=bool)}, r"missing values \(observed\)"),
        ({"method": "multipass", "solver": "gram"}, "solver must be"),
        ({"solver": "multipass"}, "solver must be"),
        ({"method": "fast"}, "method must be"),
    ],
)
def test_unsupported_options_are_rejected_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        sd.omp(np.eye(3), np.eye(3), n_nonzero=1, **options)


def test_empty_input_returns_empty_codes(atoms):
    assert multipass_omp(atoms[:0], atoms, n_nonzero=3).codes.shape == (0, len(atoms))


def test_encode_file_accepts_method(rng, tmp_path):
    X, D = rng.standard_normal((40, 64), np.float32), rng.standard_normal((3100, 64), np.float32)
    np.save(tmp_path / "signals.npy", X)
    sd.encode_file(tmp_path / "signals.npy", tmp_path / "codes.h5", D, n_nonzero=8, method="multipass")
    expected = sd.omp(X, D, n_nonzero=8, method="multipass").codes
    np.testing.assert_array_equal(sd.load_codes(tmp_path / "codes.h5").indices, expected.indices)
