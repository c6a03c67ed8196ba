import itertools

import numpy as np
import pytest
from reference import normalize_rows

import sparsedict as sd


def test_mutual_coherence_includes_pairs_across_blocks(rng):
    D = rng.standard_normal((2300, 30))
    cosines = abs(normalize_rows(D) @ normalize_rows(D).T - np.eye(len(D)))
    assert sd.mutual_coherence(D) == pytest.approx(cosines.max())
    D[2299] = -3 * D[0]
    assert sd.mutual_coherence(D) == pytest.approx(1)


def test_mutual_coherence_of_complex_atoms_is_modulus_of_hermitian_product():
    fourier_atoms = np.fft.fft(np.eye(16))
    assert sd.mutual_coherence(fourier_atoms) == pytest.approx(0, abs=1e-12)
    assert sd.mutual_coherence(np.vstack([fourier_atoms, 1j * np.eye(1, 16)])) == pytest.approx(1 / 4)


def test_theorems_reject_complex_inputs():
    D = np.eye(4)
    with pytest.raises(TypeError, match=r"D must .* real"):
        sd.keeps_scale_indifference(1j * D, sd.random_projection(4, 2, random_state=0), 1)
    with pytest.raises(TypeError, match=r"D must .* real"):
        sd.distance_bounds(sd.lasso(D, D, 0.1), 1j * D, [[0, 1]])
    with pytest.raises(TypeError, match=r"codes must .* real"):
        sd.distance_bounds(sd.omp(1j * D, D, n_nonzero=1), D, [[0, 1]])


def test_theorem_2_condition_implies_independent_projected_atoms():
    D, large_projection, small_projection = (
        np.eye(400)[:10],
        *(sd.random_projection(400, size, random_state=0) for size in (200, 3)),
    )
    assert sd.keeps_scale_indifference(D, large_projection, 2)
    assert not sd.keeps_scale_indifference(D, small_projection, 2)
    # Two 2-sparse signals can project to multiples of each other only if four atoms become dependent.
    for T, rank in ((large_projection, 4), (small_projection, 3)):
        assert {
            np.linalg.matrix_rank(T.apply(D[list(atom_indices)]))
            for atom_indices in itertools.combinations(range(10), 4)
        } == {rank}


def test_theorem_3_bounds_hold_and_are_tight(rng):
    atoms, T = normalize_rows(rng.standard_normal((12, 600))), sd.random_projection(600, 300, random_state=0)
    X = rng.uniform(1, 3, (40, 3)) * rng.choice([-1, 1], (40, 3)) @ atoms[:3] + 0.002 * rng.standard_normal(
        (40, 600)
    )
    D, pairs = normalize_rows(T.apply(atoms)), np.array(list(itertools.combinations(range(40), 2)))
    differences = X[pairs[:, 0]] - X[pairs[:, 1]]
    squared_distances = (differences**2).sum(axis=1)
    distortion = abs(squared_distances * T.gain / (T.apply(differences) ** 2).sum(axis=1) - 1).max()
    lower, upper = sd.distance_bounds(
        sd.lasso(T.apply(X), D, 0.05), D, pairs, gain=T.gain, distortion=distortion
    )
    assert ((lower <= squared_distances) & (squared_distances <= upper)).all()
    assert 50 < np.isfinite(upper).sum() < len(pairs) / 2
    assert np.median((upper / np.maximum(lower, 1e-9))[np.isfinite(upper)]) < 4
