import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import LogisticRegression

import sparsedict as sd
from sparsedict.exceptions import ConvergenceWarning


@pytest.fixture
def imbalanced_dataset(rng):
    X = rng.standard_normal((150, 20))
    return X, X[:, 0] + 0.5 * rng.standard_normal(150) > 1


@pytest.mark.parametrize("loss", ["squared_hinge", "logistic"])
@pytest.mark.parametrize("make_matrix", [np.array, scipy.sparse.csr_array])
def test_sample_weight_equals_sample_repetition(imbalanced_dataset, rng, loss, make_matrix):
    X, y = imbalanced_dataset
    counts = rng.integers(0, 4, len(y))
    options = {"loss": loss, "alpha": 2, "l2": 0.1, "tol": 1e-10}
    weighted = sd.SparseLinearClassifier(**options).fit(make_matrix(X), y, sample_weight=counts)
    repeated = sd.SparseLinearClassifier(**options).fit(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(weighted.decision_function(X), repeated.decision_function(X), atol=1e-4)


def test_balanced_classes_match_scikit_learn(imbalanced_dataset):
    reference_model = LogisticRegression(alpha=2, class_weight="balanced", tol=1e-10).fit(*imbalanced_dataset)
    model = sd.SparseLinearClassifier("logistic", 0, 2, class_weight="balanced", tol=1e-10).fit(
        *imbalanced_dataset
    )
    np.testing.assert_allclose(model.coef_, reference_model.coef_, atol=1e-4)


def test_max_iter_limits_working_set_rounds(rng):
    X = rng.standard_normal((100, 1000))
    with pytest.warns(ConvergenceWarning):
        assert sd.SparseLinearClassifier(max_iter=1).fit(X, X[:, 0] > 0).n_iter_ == 1


@pytest.mark.parametrize("weights", [np.zeros(150), -np.ones(150), np.ones(3)])
def test_invalid_sample_weight_is_rejected(imbalanced_dataset, weights):
    with pytest.raises(ValueError, match="sample_weight"):
        sd.SparseLinearClassifier().fit(*imbalanced_dataset, sample_weight=weights)
