"""Projections, hierarchies, screening rules, the saddle-point solver and refinement modes in combination."""

import itertools

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import sparsedict as sd
from sparsedict.cli import main
from sparsedict.solvers.names import SCREENINGS

ALPHAS = (0.2, 0.1)
REFINEMENTS = ("certify", "refit", "none")
SOLVERS = ("exact", "saddle")


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def draw_low_rank_rows(n_rows, n_features, seed):
    basis = np.random.default_rng(0).standard_normal((8, n_features))
    rng = np.random.default_rng(seed)
    return normalize_rows(rng.standard_normal((n_rows, 8)) @ basis + rng.normal(0, 0.3, (n_rows, n_features)))


def make_model(is_projected, is_hierarchy, n_features=48, atom_counts=(6, 48), n_dims=32):
    levels = []
    for seed, (n_atoms, alpha) in enumerate(zip(atom_counts, ALPHAS, strict=True), start=1):
        atoms = draw_low_rank_rows(n_atoms, n_features, seed)
        projection = sd.random_projection(n_features, n_dims, random_state=seed) if is_projected else None
        levels.append(
            sd.Dictionary(
                normalize_rows(projection.apply(atoms)) if projection else atoms,
                preprocessing=sd.Preprocessing(projection=projection, normalize=True),
                alpha=alpha,
            )
        )
    if not is_hierarchy:
        return levels[-1]
    return sd.Hierarchy(levels, np.vstack([level.pixel_atoms for level in levels]))


def compute_relative_gaps(model, X, codes):
    """Return each signal's largest duality gap over the levels, after asserting the tree constraint."""
    level_boundaries = np.cumsum([level.n_atoms for level in model.level_models])[:-1]
    level_gaps, is_parent_active = [], np.ones((len(X), 1), bool)
    for level, W in zip(model.level_models, np.split(codes.toarray(), level_boundaries, 1), strict=True):
        is_allowed = np.repeat(is_parent_active, level.n_atoms // is_parent_active.shape[1], axis=1)
        assert not W[~is_allowed].any()
        signals = normalize_rows(X @ level.projection.matrix.T if level.projection else X)
        residuals = signals - W @ level.atoms
        max_correlations = (abs(residuals @ level.atoms.T) * is_allowed).max(axis=1)
        dual_points = residuals / np.maximum(max_correlations / level.alpha, 1)[:, None]
        primal_values = (residuals**2).sum(axis=1) / 2 + level.alpha * abs(W).sum(axis=1)
        dual_values = (1 - ((signals - dual_points) ** 2).sum(axis=1)) / 2
        level_gaps.append(1 - dual_values / primal_values)
        is_parent_active = W != 0
    return np.max(level_gaps, axis=0)


def run_command(*arguments):
    result = CliRunner().invoke(main, ["--traceback", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("is_hierarchy", [False, True])
@pytest.mark.parametrize("is_projected", [False, True])
def test_every_combination_gives_equal_codes_in_memory_and_in_files(tmp_path, is_projected, is_hierarchy):
    model, X = make_model(is_projected, is_hierarchy), draw_low_rank_rows(30, 48, seed=5)
    signals_path, model_path, codes_path = (tmp_path / name for name in ("x.npy", "model.h5", "codes.h5"))
    np.save(signals_path, X)
    sd.save(model_path, model)
    for screening, solver, refine in itertools.product(SCREENINGS, SOLVERS, REFINEMENTS):
        encoding = model.encode(X, 1, screening=screening, solver=solver, refine=refine)
        gaps = compute_relative_gaps(model, X, encoding.codes)
        assert gaps.max() < (0.2 if refine == "none" else 1e-6)
        assert (encoding.converged == (refine == "certify")).all()
        assert (np.isnan(encoding.gap) == (refine != "certify")).all()
        if refine != "certify" and (screening, solver) != ("st3", "saddle"):
            continue
        # The command calls `encode_file`.
        flags = ["--screening", screening, "--solver", solver, "--refine", refine, "--threads", 1]
        output = run_command(
            "encode", signals_path, "-d", model_path, "-o", codes_path, "--overwrite", *flags
        )
        np.testing.assert_allclose(sd.load_codes(codes_path).toarray(), encoding.codes.toarray(), atol=1e-9)
        assert f"solver {encoding.solver}," in output
        assert ("30 uncertified" in output) == (refine != "certify")


def test_saddle_solver_starts_from_a_sketch_in_a_hierarchy_with_each_rule():
    model = make_model(False, True, n_features=3072, atom_counts=(6, 1536))
    X = draw_low_rank_rows(8, 3072, seed=5)
    for screening in SCREENINGS:
        encoding = model.encode(X, 1, screening=screening, solver="saddle")
        assert "sketch" in encoding.solver
        assert encoding.sketch_size
        assert compute_relative_gaps(model, X, encoding.codes).max() < 1e-6


@pytest.mark.parametrize("refine", ["none", "refit"])
def test_uncertified_codes_equal_sketched_lasso_for_any_batch_size(refine):
    D, X = draw_low_rank_rows(300, 48, seed=1), draw_low_rank_rows(20, 48, seed=2)
    expected_codes = sd.sketched_lasso(X, sd.sketch_dictionary(D, random_state=0), 0.1, refine=refine).codes
    model = sd.Dictionary(D, alpha=0.1)
    for n_signals in (0, 1, 20):
        codes = model.encode(X[:n_signals], refine=refine).codes
        np.testing.assert_allclose(codes.toarray(), expected_codes[:n_signals].toarray(), atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_nonzero": 2}, "only to the plain lasso"),
        ({"solver": "gram"}, "solver='gram'"),
        ({"observed": np.arange(4) > 0}, "observed"),
        ({"refine": "polish"}, "refine must be one of"),
    ],
)
def test_refine_rejects_unsupported_options(options, message):
    with pytest.raises(ValueError, match=message):
        sd.Dictionary(np.eye(4), alpha=0.1).encode(np.ones(4), **{"refine": "none"} | options)


def test_uncertified_marks_persist_through_resuming_merging_and_info(tmp_path):
    model, input_paths = make_model(False, False), [tmp_path / "a.npy", tmp_path / "b.npy"]
    for seed, path in enumerate(input_paths):
        np.save(path, draw_low_rank_rows(10, 48, seed))

    def interrupt_job(n_completed, n_total):
        raise KeyboardInterrupt

    arguments = (input_paths, tmp_path / "codes", model)
    with pytest.raises(KeyboardInterrupt):
        sd.encode_file(*arguments, sharded=True, refine="none", progress=interrupt_job)
    for refine in ("refit", "certify"):
        with pytest.raises(ValueError, match="refine changed"):
            sd.encode_file(*arguments, sharded=True, refine=refine)
    summary = sd.encode_file(*arguments, sharded=True, refine="none")
    assert (summary.n_uncertified, summary.worst_gap, summary.solver) == (20, None, "sketch")
    assert sd.merge_codes(tmp_path / "codes", tmp_path / "merged.h5") == summary
    for name in ("codes", "merged.h5"):
        assert "20 uncertified, solver sketch" in run_command("info", tmp_path / name)
    with h5py.File(tmp_path / "merged.h5") as file:
        assert file["settings"].attrs["refine"] == "none"
        assert np.isnan(file["codes/gap"]).all()
        assert not file["codes/converged"][:].any()


def test_summary_names_the_solver_of_every_shard(tmp_path):
    model, input_paths = sd.Dictionary(np.eye(4), alpha=0.1), [tmp_path / "a.npy", tmp_path / "b.npy"]
    expected_names = []
    for n_signals, path in zip((1, 1000), input_paths, strict=True):
        np.save(path, X := draw_low_rank_rows(n_signals, 4, seed=0))
        expected_names.append(model.encode(X).solver)
    assert len(set(expected_names)) == 2
    summary = sd.encode_file(input_paths, tmp_path / "codes", model, sharded=True)
    assert summary.solver == "+".join(expected_names)
    assert sd.merge_codes(tmp_path / "codes", tmp_path / "merged.h5").solver == summary.solver
