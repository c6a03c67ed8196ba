import numpy as np
import pytest
import skimage.data
from reference import normalize_rows

import sparsedict as sd


@pytest.fixture(scope="session")
def large_patches():
    """Signals, and a dictionary that is large and coherent enough to be screened through its sketch."""

    def sample_unit_patches(image, count):
        rows = np.random.default_rng(0).permutation(sd.extract_patches(image, 16, 4))[:count]
        return normalize_rows(rows - rows.mean(axis=1, keepdims=True)).astype(np.float32)

    return sample_unit_patches(skimage.data.coffee()[:, :, 1], 150), sd.Dictionary(
        sample_unit_patches(skimage.data.camera(), 5000)
    )
