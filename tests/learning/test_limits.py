import numpy as np
import pytest

import sparsedict as sd
from sparsedict.learning.limits import MAX_ATOMS, MAX_STEPS, check_level_atom_counts, check_step_count


def test_limits_admit_large_models():
    assert check_level_atom_counts((256, 4096, 65_536)) == [256, 4096, 65_536]
    assert check_level_atom_counts(MAX_ATOMS) == [MAX_ATOMS]
    assert check_step_count(MAX_STEPS) == MAX_STEPS


@pytest.mark.parametrize(
    ("learn_model", "message"),
    [
        (lambda X: sd.learn_dictionary(X, 10**6), "n_atoms=1,000,000"),
        (lambda X: sd.learn_dictionary(X, 2, max_steps=10**9), "max_steps=1,000,000,000"),
        (lambda X: sd.learn_hierarchy(X, (MAX_ATOMS // 2, MAX_ATOMS), (2, 2)), "over all levels"),
        (lambda X: sd.learn_hierarchy(X, (2, 4), (2, 2), max_steps=10**9), "max_steps="),
    ],
)
def test_learners_check_limits_before_reading_signals(learn_model, message):
    with pytest.raises(ValueError, match=message):
        learn_model(np.full((3, 4), np.nan))


@pytest.mark.parametrize(
    ("estimator_type", "parameter"),
    [
        (sd.DictionaryLearning, "n_components"),
        (sd.DictionaryLearning, "max_steps"),
        (sd.DictionaryLearning, "max_iter"),
        (sd.HierarchicalDictionaryLearning, "n_components"),
        (sd.HierarchicalDictionaryLearning, "max_steps"),
        (sd.HierarchicalDictionaryLearning, "max_iter"),
        (sd.SparseLinearClassifier, "max_iter"),
    ],
)
def test_estimators_reject_counts_above_limits(estimator_type, parameter):
    with pytest.raises(ValueError, match=f"{parameter}=1,000,000,000 exceeds the limit"):
        estimator_type(**{parameter: 10**9}).fit(np.eye(4), [0, 1, 0, 1])


def test_partial_fit_rejects_atom_count_above_limit():
    with pytest.raises(ValueError, match="exceeds the limit"):
        sd.DictionaryLearning(10**12).partial_fit(np.eye(4))
