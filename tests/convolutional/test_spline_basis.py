import numpy as np
import pytest
from scipy.interpolate import BSpline

from sparsedict.convolutional._low_frequencies import evaluate_spline


@pytest.mark.parametrize(("n_samples", "step"), [(1, 1), (7, 1), (40, 8), (41, 8), (5, 100)])
def test_spline_equals_scipy_bspline(rng, n_samples, step):
    n_knots = (n_samples - 1) // step + 4
    coefficients = rng.standard_normal(n_knots)
    expected = BSpline(np.arange(-3, n_knots + 1.0) * step, coefficients, 3)(np.arange(n_samples) + 0.5)
    np.testing.assert_allclose(evaluate_spline(coefficients, [step], [n_samples]), expected, atol=1e-14)
