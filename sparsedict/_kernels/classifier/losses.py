"""The classifier's losses and their derivatives with respect to the scores."""

from typing import NamedTuple

import numpy as np

from ..jit import jit_kernel

_MIN_LOGISTIC_CURVATURE = 1e-14
"""The lower bound of `curvature`, which keeps the Hessian positive definite where the sigmoid saturates."""


class LossState(NamedTuple):
    """Each sample's score, and the derivatives of its loss at that score."""

    scores: np.ndarray
    signed_dual: np.ndarray  # the negative first derivative
    curvature: np.ndarray  # the second derivative


@jit_kernel
def evaluate_squared_hinge(labels: np.ndarray, sample_weight: np.ndarray, state: LossState) -> float:
    """Write the derivatives of the squared hinge loss to `state`, and return the total loss."""
    scores, signed_dual, curvature = state
    loss = 0.0
    for i in range(len(labels)):
        slack = max(1.0 - labels[i] * scores[i], 0.0)
        signed_dual[i] = 2.0 * sample_weight[i] * slack * labels[i]
        curvature[i] = 2.0 * sample_weight[i] if slack > 0 else 0.0
        loss += sample_weight[i] * slack * slack
    return loss


@jit_kernel
def evaluate_logistic(
    labels: np.ndarray, sample_weight: np.ndarray, state: LossState, exponentials: np.ndarray
) -> float:
    """Write the derivatives of the logistic loss to `state`, given `exponentials` = exp(−|scores|).

    Return the total loss without the terms log(1 + exponentials), which the caller adds.
    """
    scores, signed_dual, curvature = state
    loss = 0.0
    for i in range(len(labels)):
        margin, max_probability = labels[i] * scores[i], 1.0 / (1.0 + exponentials[i])
        min_probability = exponentials[i] * max_probability
        signed_dual[i] = sample_weight[i] * (min_probability if margin > 0 else max_probability) * labels[i]
        curvature[i] = sample_weight[i] * (min_probability * max_probability + _MIN_LOGISTIC_CURVATURE)
        loss += sample_weight[i] * max(-margin, 0.0)
    return loss
