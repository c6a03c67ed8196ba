"""The arguments of the learners for complex signals and for the group and joint coders."""

import numpy as np
import pytest
from reference import normalize_rows

import sparsedict as sd
from sparsedict.learning.conditioning import apply_sample_weight
from sparsedict.learning.training_set import TrainingSet

GROUPS = np.arange(8) // 2


@pytest.fixture
def complex_planted(rng):
    """Return 1,500 complex signals that each combine 2 of 12 atoms of 16 features, and the atoms."""
    atoms = normalize_rows(rng.standard_normal((12, 32))).view(complex)
    support = rng.random((1500, 12)).argsort(axis=1) < 2
    return support * np.exp(2j * np.pi * rng.random(support.shape)) @ atoms, atoms


def test_complex_learning_applies_intercept_weights_and_fixed_atoms(complex_planted, rng):
    X, atoms = complex_planted
    X[:50] = 100j * rng.standard_normal((50, 16))
    X[50:500], weights = 1j, np.repeat([1, 0, 1], [50, 450, 1000])
    D = sd.learn_dictionary(
        X + (1 + 2j), 13, fit_intercept=True, sample_weight=weights, fixed_atoms=atoms[:2], random_state=0
    )
    np.testing.assert_allclose(D.intercept, 1 + 2j, atol=0.05)
    np.testing.assert_array_equal(D.atoms[:2], atoms[:2])
    assert (abs(atoms.conj() @ D.atoms.T).max(axis=1) > 0.95).mean() > 0.9


def test_complex_learning_resumes_and_accepts_real_init(complex_planted):
    X, states = complex_planted[0].astype(np.complex64), []
    options = {"init": np.eye(12, 16, dtype=np.float32), "max_steps": 4, "random_state": 0}
    expected = sd.learn_dictionary(X, 12, callback=states.append, **options)
    assert expected.atoms.dtype == np.complex64
    np.testing.assert_array_equal(
        sd.learn_dictionary(X, 12, resume=states[1], **options).atoms, expected.atoms
    )


def test_complex_omp_learning_accepts_missing_values(rng):
    X = rng.standard_normal((300, 64)).view(complex)
    observed = rng.random(X.shape) > 0.1
    D = sd.learn_dictionary(
        np.where(observed, X, np.nan), 64, n_nonzero=1, observed=observed, max_steps=5, random_state=0
    )
    assert D.history["objective"][-1] < D.history["objective"][0]


def test_sample_weight_repeats_whole_groups():
    training_set = TrainingSet.from_arrays(np.arange(1.0, 7)[:, None], None, 1).assign_groups([2, 1, 3])
    signals = apply_sample_weight(training_set, [2, 2, 0, 1, 1, 1])[:]
    groups = [signals.rows[signals.group_labels == label, 0].tolist() for label in range(3)]
    assert (len(signals), groups) == (7, [[1, 2], [1, 2], [4, 5, 6]])


def test_group_weights_and_l1_define_objective(rng):
    X, init = rng.standard_normal((200, 6)), normalize_rows(rng.standard_normal((8, 6)))
    weights, options = np.array([0.5, 1, 2, 1]), {"alpha": 4.0, "groups": GROUPS, "l1": 1.0}
    D = sd.learn_dictionary(10 * X, 8, init=init, group_weights=weights, robust=False, max_steps=1, **options)
    encoding = sd.group_lasso(10 * X, init, weights=weights, **options)
    W = encoding.codes.toarray()
    penalties = 4 * np.linalg.norm(W.reshape(200, 4, 2), axis=2) @ weights + abs(W).sum(axis=1)
    expected_objective = np.mean(encoding.residual_norm**2 / 2 + penalties)
    assert D.history["objective"][0] == pytest.approx(expected_objective, rel=1e-3)
    np.testing.assert_equal((D.groups, D.group_weights, D.l1), (GROUPS, weights, 1.0))


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "options", [{"groups": GROUPS}, {"group_size": 4}, {"group_size": 4, "n_nonzero": 2}]
)
def test_estimator_encodes_with_learned_structure(rng, method_name, options):
    X, model = rng.laplace(size=(96, 12)), sd.DictionaryLearning(8, max_steps=2, random_state=0, **options)
    for _ in range(2):
        getattr(model, method_name)(X, sample_weight=np.repeat([1, 2], 48))
    support = model.transform(X) != 0
    blocks = support.reshape(96, 4, 2) if "groups" in options else support.reshape(24, 4, 8).swapaxes(1, 2)
    assert 0 < support.mean() < 1
    np.testing.assert_array_equal(blocks.all(axis=2), blocks.any(axis=2))


@pytest.mark.parametrize(
    ("scale", "options", "error_type", "message"),
    [
        (1, {"init": 1j * np.eye(8)}, TypeError, "init is complex128, but X is real"),
        (1, {"fixed_atoms": 1j * np.eye(1, 8)}, TypeError, "fixed_atoms is complex128"),
        (1j, {"positive_codes": True}, ValueError, "require a real X"),
        (1j, {"projection": 4}, ValueError, "projection requires a real X"),
        (1j, {"observed": np.arange(8) > 0}, ValueError, "observed .* a complex X .* specify n_nonzero"),
        (1, {"observed": np.arange(8) > 0, "groups": GROUPS}, ValueError, "observed .* omit groups"),
        (1, {"observed": np.arange(8) > 0, "group_size": 2}, ValueError, "observed .* omit group_size"),
        (1, {"groups": GROUPS[:7]}, ValueError, "groups"),
        (1, {"groups": GROUPS, "n_nonzero": 2}, ValueError, "n_nonzero=2; omit n_nonzero$"),
        (1, {"groups": GROUPS, "group_size": 2}, ValueError, "cannot be combined with group_size"),
        (1, {"l1": 0.1}, ValueError, "specify groups"),
        (1, {"group_size": 3}, ValueError, "group_size=3 does not divide"),
        (1, {"group_size": 2, "sample_weight": np.arange(8)}, ValueError, "changes at signal 1"),
    ],
)
def test_invalid_structure_options_raise_descriptive_errors(scale, options, error_type, message):
    with pytest.raises(error_type, match=message):
        sd.learn_dictionary(scale * np.eye(8), 8, **options)
