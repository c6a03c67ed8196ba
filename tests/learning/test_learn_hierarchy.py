import numpy as np
import pytest
import reference
from reference import normalize_rows, to_dense

import sparsedict as sd


@pytest.fixture(scope="module")
def hierarchy(patches):
    return sd.learn_hierarchy(
        patches[:4000], (8, 64, 1024), (12, 20, 32), (0.45, 0.2, 0.1), random_state=0, max_steps=6
    )


def test_level_codes_are_optimal_over_children_of_active_parents(hierarchy, patches):
    X = patches[5000:5200]
    encoding = hierarchy.encode(X)
    assert encoding.converged.all()
    assert encoding.gap.max() <= 1e-4
    candidate_mask = np.ones((len(X), 1), bool)
    for level, codes in zip(
        hierarchy.levels, np.split(to_dense(encoding.codes), [8, 72], axis=1), strict=True
    ):
        candidate_mask = candidate_mask.repeat(level.n_atoms // candidate_mask.shape[1], axis=1)
        assert codes.any()
        assert not codes[~candidate_mask].any()
        for x, w, is_candidate in zip(
            normalize_rows(level.projection.apply(X)), codes, candidate_mask, strict=True
        ):
            assert (
                not is_candidate.any()
                or reference.compute_gap(
                    x[None], level.atoms[is_candidate], w[None, is_candidate], level.alpha
                )
                < 1e-4
            )
        candidate_mask = codes != 0
    assert (np.diff(encoding.codes.indptr) == 0).any(), "some signal should have no parent"


def test_projections_are_mutually_orthogonal(hierarchy):
    rows = np.vstack([level.projection.matrix for level in hierarchy.levels])
    np.testing.assert_allclose(rows @ rows.T, np.eye(64), atol=1e-12)


def test_hierarchy_lowers_objectives_and_reconstructs_signals(hierarchy, patches):
    assert all(level.history["objective"][-1] < level.history["objective"][0] for level in hierarchy.levels)
    X = patches[5000:6000]
    assert np.linalg.norm(X - hierarchy.encode(X).codes @ hierarchy.pixel_atoms, axis=1).mean() < 0.85


def test_codes_are_independent_of_threads_scale_and_storage(hierarchy, patches, tmp_path):
    sd.save(tmp_path / "hierarchy.h5", hierarchy)
    X = patches[:3000]
    assert (
        sd.load(tmp_path / "hierarchy.h5").encode(4 * X, n_threads=1).codes
        != hierarchy.encode(X, n_threads=2).codes
    ).nnz == 0
    assert hierarchy.encode(np.zeros((2, 64))).codes.nnz == hierarchy.encode(X[:0]).codes.shape[0] == 0


def test_atoms_have_unit_norm_when_parents_have_few_signals(patches):
    hierarchy = sd.learn_hierarchy(
        patches[:20], (4, 128), (20, 30), (0.3, 0.1), random_state=0, cumulative=True
    )
    assert hierarchy.levels[1].n_features == 50
    np.testing.assert_allclose(np.linalg.norm(hierarchy.levels[1].atoms, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (((4, 10), (8, 8), (0.2, 0.1)), "multiple"),
        (((4, 8), (40, 40), (0.2, 0.1)), "only 64 feature"),
        (((4, 8), (8,), (0.2, 0.1)), "per level"),
        (((4,), (8,), (2,)), "empty"),
    ],
)
def test_invalid_levels_raise_descriptive_errors(patches, levels, message):
    with pytest.raises(ValueError, match=message):
        sd.learn_hierarchy(patches[:100], *levels)


def test_range_projection_has_lower_error_than_random_projection(patches):
    def learn_with_projection(kind):
        return sd.learn_hierarchy(
            patches[:4000],
            (8, 64),
            (8, 12),
            (0.3, 0.1),
            0,
            max_steps=6,
            cumulative=True,
            projection_kind=kind,
        )

    hierarchy, random_hierarchy, X = (
        learn_with_projection("range"),
        learn_with_projection("orthogonal"),
        patches[5000:5500],
    )
    errors = [np.linalg.norm(X - model.decode(model.encode(X))) for model in (hierarchy, random_hierarchy)]
    assert errors[0] < 0.95 * errors[1]
    top_level = hierarchy.levels[0]
    top_codes = hierarchy.encode(X).codes[:, :8]
    assert (
        reference.compute_gap(
            normalize_rows(top_level.projection.apply(X)), top_level.atoms, top_codes, 0.3
        ).max()
        < 1e-3
    )
