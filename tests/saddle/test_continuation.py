"""Continuation in the l1 weight of the linear classifier, on separable data."""

import numpy as np
import pytest
import scipy.sparse
from reference import normalize_rows

from sparsedict.saddle.classifier.columns import make_data_operator
from sparsedict.saddle.classifier.newton import BinaryProblem
from sparsedict.saddle.classifier.working_sets import fit_problems


@pytest.mark.parametrize(
    ("alpha", "l2", "max_damped_steps"), [(1e-4, 0, 70), (1e-4, 1e-5, 70), (0, 1e-5, 115)]
)
def test_small_penalty_converges_with_few_damped_steps(rng, alpha, l2, max_damped_steps):
    """Without continuation, each of these problems takes more than 150 damped Newton steps."""
    X = normalize_rows(rng.exponential(size=(200, 250)) * (rng.random((200, 250)) < 0.05))
    scores = X[:, :60] @ rng.standard_normal(60)
    labels = np.where(scores > np.median(scores), 1.0, -1.0)
    problem = BinaryProblem(labels, np.ones(200), "squared_hinge", alpha, l2, True, np.zeros(250))
    gaps, _ = fit_problems([problem], make_data_operator(scipy.sparse.csc_array(X)), 1e-6, 100, 1)
    assert problem.alpha == alpha
    assert gaps[0] <= 1e-6
    assert problem.needs_continuation
    assert problem.n_damped_steps < max_damped_steps
