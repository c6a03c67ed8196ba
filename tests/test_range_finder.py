import numpy as np
import pytest

import sparsedict as sd
from sparsedict.projections import find_range


def test_range_finder_approximates_the_principal_directions_in_order(patches, rng):
    projection, energy = find_range(patches, 16, rng, 1)
    energies = (projection.apply(patches) ** 2).sum(axis=0)
    optimal_energies = np.linalg.svd(patches, compute_uv=False)[:16] ** 2
    assert (np.cumsum(energies) > 0.9 * np.cumsum(optimal_energies)).all()
    assert energy == pytest.approx(energies.sum() / (patches**2).sum(), abs=0.05)


@pytest.mark.parametrize(("n_rows", "rank", "size"), [(200, 3, 20), (5, 5, 20), (200, 40, 40), (9, 0, 4)])
def test_range_finder_is_orthonormal_at_any_rank(rng, dtype, n_rows, rank, size):
    rows = (rng.standard_normal((n_rows, rank)) @ rng.standard_normal((rank, 40))).astype(dtype)
    projection, energy = find_range(rows, size, rng, 2)
    np.testing.assert_allclose(projection.matrix @ projection.matrix.T, np.eye(size), atol=1e-5)
    assert energy == pytest.approx(1, abs=1e-5)


def test_a_large_projection_is_orthonormal():
    matrix = sd.random_projection(600, 600, random_state=0).matrix
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(600), atol=1e-12)
