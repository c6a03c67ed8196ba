"""Removal of a shared offset under `positive_atoms`, `groups` and `init`."""

import numpy as np
import pytest
from reference import normalize_rows

import sparsedict as sd


def make_sparse_codes(rng, n_atoms, signs=(-1, 1)):
    support = rng.random((1500, n_atoms)).argsort(axis=1) < 2
    return support * rng.uniform(0.5, 1.5, support.shape) * rng.choice(signs, support.shape)


def make_signals(rng, codes, atoms, offset):
    return (codes @ atoms + offset + 0.01 * rng.standard_normal((len(codes), atoms.shape[1]))).astype("f4")


def compute_best_cosines(atoms, learned_atoms):
    return abs(atoms @ learned_atoms.T).max(axis=1)


@pytest.mark.parametrize(("positive_codes", "offset"), [(True, 0.6), (False, 0.6), (False, -0.6)])
def test_offset_does_not_rotate_positive_atoms(rng, positive_codes, offset):
    atoms = normalize_rows(rng.random((12, 48)) ** 6)
    X = make_signals(rng, make_sparse_codes(rng, 12, [1] if positive_codes else [-1, 1]), atoms, offset)
    D = sd.learn_dictionary(X, 13, positive_atoms=True, positive_codes=positive_codes, random_state=0)
    assert D.atoms.min() >= 0
    assert compute_best_cosines(atoms, D.atoms).min() > 0.97


def test_partial_fit_after_fit_retains_baseline_of_nonnegative_mixture(rng):
    atoms = normalize_rows(rng.random((12, 48)) ** 6)
    X = make_signals(rng, make_sparse_codes(rng, 12, [1]), atoms, 0.6)
    model = sd.DictionaryLearning(13, positive_code=True, positive_dict=True, random_state=0).fit(X)
    for _ in range(20):
        model.partial_fit(X)
    assert model.components_.min() >= 0
    assert compute_best_cosines(atoms, model.components_).min() > 0.97


@pytest.mark.parametrize("n_atoms", [12, 40])
def test_baseline_of_nonnegative_mixture_gets_no_offset_atom(rng, n_atoms):
    atoms = normalize_rows(rng.random((n_atoms, 100)) ** 3)
    codes = rng.dirichlet(np.full(12, 0.3), 1500) if n_atoms == 12 else make_sparse_codes(rng, n_atoms, [1])
    states = []
    sd.learn_dictionary(
        codes @ atoms,
        n_atoms,
        max_steps=1,
        callback=states.append,
        positive_atoms=True,
        positive_codes=True,
        random_state=0,
    )
    assert states[0].common_part.size == 0


def test_offset_atom_replaces_least_used_atom_of_init(rng):
    init = normalize_rows(rng.standard_normal((17, 32)))
    atoms = init[:16]
    X = make_signals(rng, make_sparse_codes(rng, 16), atoms, 1.0)
    D = sd.learn_dictionary(X, 17, init=init, random_state=0)
    assert D.atoms[0].mean() * np.sqrt(32) > 0.99
    assert (D.atoms[[16, *range(1, 16)]] * atoms).sum(axis=1).min() > 0.99


def test_offset_does_not_rotate_subspaces_of_groups(rng):
    bases = np.linalg.qr(rng.standard_normal((8, 32, 3))).Q.mT
    codes = make_sparse_codes(rng, 8).repeat(3, axis=1) * rng.standard_normal((1500, 24))
    X = make_signals(rng, codes, bases.reshape(24, 32), 1.0)
    D = sd.learn_dictionary(X, 27, groups=np.arange(27) // 3, random_state=0)
    learned_bases = np.linalg.qr(D.atoms.reshape(9, 3, 32).mT).Q
    overlaps = np.square(bases[:, None] @ learned_bases).sum(axis=(2, 3)) / 3
    assert overlaps.max(axis=1).min() > 0.95
