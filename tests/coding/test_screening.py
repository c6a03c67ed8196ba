import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import normalize_rows, to_dense

import sparsedict as sd
from sparsedict.coding.lasso import LassoCoder
from sparsedict.problems.signals import Signals
from sparsedict.solvers.correlation_pass import CorrelationPass
from sparsedict.solvers.static_screening import apply_static_rule

RULES = ["st1", "st2", "st3", "dome", "edpp"]
seeds, ratios = st.integers(0, 10**6), st.floats(0.05, 0.999)


def make_coherent_problem(seed, n_atoms=60, noise_scale=None):
    """Return unit vectors around one direction, for which the rules discard atoms."""
    rng = np.random.default_rng(seed)
    rows = normalize_rows(rng.standard_normal((n_atoms + 1, 6)) * (noise_scale or rng.uniform(0.2, 2)) + 1)
    return rng, rows[:1], rows[1:]


@pytest.mark.parametrize("rule", [*RULES, "gap_safe", "auto"])
@given(
    seeds,
    ratios,
    st.sampled_from([np.float32, np.float64]),
    st.booleans(),
    st.sampled_from([0, 0.3]),
    st.booleans(),
    st.sampled_from([60, 700]),
)
def test_no_rule_drops_an_atom_of_the_solution(rule, seed, ratio, dtype, positive, l2, is_atom, n_atoms):
    rng, X, D = make_coherent_problem(seed, n_atoms)
    D = (D * rng.uniform(0.3, 3, (len(D), 1))).astype(dtype)
    X = D[:1].copy() if is_atom else (7 * X).astype(dtype)
    options = {"positive": positive, "l2": l2, "weights": rng.uniform(0.5, 2, len(D))}
    alpha = ratio * (abs(X @ D.T) / options["weights"]).max()
    exact = sd.lasso(X.astype(float), D.astype(float), alpha, screening="none", **options).codes
    assert reference.compute_gap(X, D, exact, alpha, **options) < 1e-8
    if rule in RULES:
        assert sd.screen(X, D, alpha, rule, **options)[to_dense(exact) != 0].all()
    assert (
        reference.compute_gap(X, D, sd.lasso(X, D, alpha, screening=rule, **options).codes, alpha, **options)
        < 1e-4
    )


@pytest.mark.parametrize("rule", RULES)
@given(seeds, ratios)
def test_rule_matches_the_published_formula(rule, seed, ratio):
    _, X, D = make_coherent_problem(seed)
    alpha = ratio * abs(X @ D.T).max()
    score = reference.compute_screening_scores(X[0], D, alpha, rule)
    is_decisive = abs(score - 1) > 1e-5
    np.testing.assert_array_equal(sd.screen(X, D, alpha, rule)[0, is_decisive], score[is_decisive] >= 1)


@given(seeds, ratios)
def test_st3_dominates_st2_and_st2_dominates_st1_at_high_lam_max(seed, ratio):
    _, X, D = make_coherent_problem(seed)
    lam_max = abs(X @ D.T).max()
    st1, st2, st3 = (sd.screen(X, D, ratio * lam_max, rule) for rule in RULES[:3])
    assert (st3 <= st2).all()
    assert lam_max <= np.sqrt(3) / 2 or (st2 <= st1).all()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("n_atoms", [200, 3000])
def test_solver_excludes_the_atoms_that_a_rule_discards(monkeypatch, rule, n_atoms):
    _, X, D = make_coherent_problem(0, n_atoms, noise_scale=2)
    alpha = 0.9 * abs(X @ D.T).max()
    result = sd.lasso(X, D, alpha, screening=rule)
    assert result.n_screened[0] == (~sd.screen(X, D, alpha, rule)).sum() > n_atoms / 2

    def apply_unsafe_rule(*arguments):
        screening = apply_static_rule(*arguments)
        survivors = screening.candidates.survivors
        bits = np.where(np.arange(n_atoms) == result.codes.indices[0], np.uint64(0), survivors.bits)
        bits.setflags(write=False)
        candidates = screening.candidates._replace(survivors=survivors._replace(bits=bits))
        return screening._replace(candidates=candidates, survivor_counts=screening.survivor_counts - 1)

    for module in ("active_set", "working_sets"):
        monkeypatch.setattr(f"sparsedict.solvers.{module}.apply_static_rule", apply_unsafe_rule)
    assert result.codes.indices[0] not in sd.lasso(X, D, alpha, screening=rule).codes.indices


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "options", [{}, {"positive": True}, {"l2": 0.1}, {"weights": np.linspace(0.5, 2, 70)}]
)
def test_rule_on_the_gram_matrix_equals_screen_and_preserves_the_optimum(rng, dtype, rule, options):
    X, D = (
        ((rng.standard_normal((n, 6)) * 2 + 1) * rng.uniform(0.7, 1.5, (n, 1))).astype(dtype)
        for n in (40, 70)
    )
    alpha = 0.8 * float(np.median(abs(X @ D.T).max(axis=1)))
    result = sd.lasso(X, D, alpha, screening=rule, solver="gram", **options)
    expected = (~sd.screen(X, D, alpha, rule, **options)).sum(axis=1)
    np.testing.assert_array_equal(result.n_screened, expected)
    assert ((expected > 0) & (expected < len(D))).any()
    assert reference.compute_gap(X, D, result.codes, alpha, **options).max() < 1e-4


@pytest.mark.parametrize("n_atoms", [200, 3000])
def test_dynamic_screening_discards_90_percent_of_atoms(n_atoms):
    _, X, D = make_coherent_problem(0, n_atoms, noise_scale=2)
    counts = [
        sd.lasso(X, D, 0.9 * abs(X @ D.T).max(), screening=rule).n_screened[0]
        for rule in ("gap_safe", "none")
    ]
    assert counts[0] > 0.9 * n_atoms
    assert counts[1] == 0


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("alpha", [0.8, 0.5, 0.2])
def test_rules_on_real_patches_match_the_formulas_with_quantization_and_sketch(large_patches, rule, alpha):
    X, D = large_patches
    survivor_mask, result = sd.screen(X, D, alpha, rule), sd.lasso(X, D, alpha, screening=rule)
    # The solver retains the atoms that int8 products leave undecided.
    n_discarded = (~survivor_mask).sum(axis=1)
    assert (result.n_screened <= n_discarded).all()
    assert result.n_screened.mean() >= 0.5 * n_discarded.mean() - 0.1 * D.n_atoms
    assert reference.compute_gap(X, D.atoms, result.codes, alpha).max() < 1e-4
    atoms = normalize_rows(D.atoms.astype(float))
    for x, survivors in zip(normalize_rows(X[:40].astype(float)), survivor_mask, strict=False):
        if abs(atoms @ x).max() > alpha:
            score = reference.compute_screening_scores(x, atoms, alpha, rule)
            is_decisive = abs(score - 1) > 1e-3
            np.testing.assert_array_equal(survivors[is_decisive], score[is_decisive] >= 1)
        else:
            assert not survivors.any()


def test_screened_atoms_are_skipped_in_later_passes(large_patches, monkeypatch):
    X, D = large_patches
    X = X[D.n_atoms - sd.lasso(X, D, 0.6, screening="st3").n_screened < D.n_atoms // 32]
    passes, select = [], CorrelationPass._select_from_all_atoms

    def record_pass(self, operands, refinement, rows, selection):
        passes.append(len(rows))
        select(self, operands, refinement, rows, selection)

    monkeypatch.setattr(CorrelationPass, "_select_from_all_atoms", record_pass)
    result = sd.lasso(X, D, 0.6, screening="st3")
    assert result.codes.nnz > 10
    assert sum(passes) == len(X)  # only the pass that finds λmax visits all atoms


@pytest.fixture(scope="module")
def hierarchy(large_patches):
    """Two levels of patches, with 125 children per parent."""
    atoms = large_patches[1].atoms
    levels = [sd.Dictionary(atoms[:16], alpha=0.3), sd.Dictionary(atoms[16:2016], alpha=0.5)]
    return sd.Hierarchy(levels, atoms[:2016])


@pytest.mark.parametrize("rule", [*RULES, "gap_safe", "none"])
def test_screening_in_a_hierarchy_preserves_the_codes(large_patches, hierarchy, rule):
    X = large_patches[0]
    result, expected = hierarchy.encode(X, screening=rule), hierarchy.encode(X)
    assert expected.codes[:, 16:].nnz > 20
    np.testing.assert_allclose(to_dense(result.codes), to_dense(expected.codes), atol=1e-3)


@pytest.mark.parametrize("rule", RULES)
def test_rule_in_a_hierarchy_screens_among_the_children(large_patches, hierarchy, rule):
    X, (top, leaves) = large_patches[0][:40], hierarchy.levels
    result = hierarchy.encode(X, screening=rule)
    is_child = np.repeat(to_dense(result.codes)[:, :16] != 0, 125, axis=1)
    expected = (~sd.screen(X, top, top.alpha, rule)).sum(axis=1)
    for row in np.flatnonzero(is_child.any(axis=1)):
        expected[row] += (~sd.screen(X[row], leaves.atoms[is_child[row]], leaves.alpha, rule)).sum()
    # The solver retains the atoms that int8 products leave undecided.
    assert (result.n_screened <= expected + 1).all()
    assert result.n_screened.sum() > 0.85 * expected.sum()


@pytest.mark.parametrize("rule", ["auto", "st3"])
def test_sketch_screening_and_parents_combine(large_patches, hierarchy, rule):
    X, leaves = large_patches[0], hierarchy.levels[1]
    signals = Signals(X, parents=hierarchy.encode(X).codes[:, :16])
    result = LassoCoder(0.2, screening=rule, solver="sketch")(signals, leaves, 2)
    assert result.solver == "sketch"
    np.testing.assert_allclose(
        to_dense(result.codes), to_dense(LassoCoder(0.2)(signals, leaves, 2).codes), atol=1e-3
    )
