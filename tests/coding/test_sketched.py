import numpy as np
import pytest
import reference
import scipy.fft
import skimage.data
from reference import normalize_rows

import sparsedict as sd


@pytest.fixture(scope="module")
def long_patches():
    X = np.random.default_rng(0).permutation(sd.extract_patches(skimage.data.camera()[:, 150:400], 24, 6))
    return normalize_rows(X - X.mean(axis=1, keepdims=True)).astype(np.float32)


def compute_median_excess(X, D, result, alpha=0.1):
    return np.median(
        reference.compute_objective(X, D, result.codes, alpha)
        / reference.compute_objective(X, D, sd.lasso(X, D, alpha).codes, alpha)
        - 1
    )


def test_each_refinement_lowers_the_objective_and_only_certify_reports_a_gap(long_patches):
    X, D = long_patches[:60], long_patches[60:]
    sketch = sd.sketch_dictionary(D, random_state=0)
    assert sketch.size == 256
    raw, refit, certified = (
        sd.sketched_lasso(X, sketch, 0.1, refine=refine) for refine in ("none", "refit", "certify")
    )
    assert (
        0.03
        > compute_median_excess(X, D, raw)
        > compute_median_excess(X, D, refit)
        >= compute_median_excess(X, D, certified) - 1e-7
    )
    assert reference.compute_gap(X, D, certified.codes, 0.1).max() < 1e-4
    for result in (raw, refit):
        assert np.isnan(result.gap).all()
        assert not result.converged.any()
        np.testing.assert_allclose(
            result.residual_norm, np.linalg.norm(X - result.codes @ D, axis=1), rtol=1e-4
        )


def test_a_flat_spectrum_gives_good_codes_by_default(long_patches):
    basis = scipy.fft.dct(np.eye(24), norm="ortho", axis=0)
    X, D = long_patches[:30], np.kron(basis, basis)
    assert (
        compute_median_excess(
            X, D, sd.sketched_lasso(X, sd.sketch_dictionary(D, random_state=0), 0.1, refine="none")
        )
        < 1e-6
    )
    from_signals = sd.sketch_dictionary(D, 256, random_state=0, signals=long_patches[30:])
    assert compute_median_excess(X, D, sd.sketched_lasso(X, from_signals, 0.1, refine="refit")) < 0.01
    with pytest.warns(UserWarning, match="poor"):
        sd.sketch_dictionary(D, 64, random_state=0)
