"""int8 products are exact on every instruction set, also for rows that could overflow 16-bit sums."""

import numpy as np
import pytest
from reference import normalize_rows

from sparsedict._kernels.integer_products import INT8_BIAS
from sparsedict._kernels.jit import jit_kernel
from sparsedict._kernels.quantization import correlate_int8
from sparsedict.solvers.prepared import PreparedAtoms, quantize_unit_rows


@jit_kernel
def call_correlate_int8(rows, atoms, out):
    correlate_int8(rows, len(out), atoms, out)


@pytest.mark.parametrize("n_features", [3, 64, 100, 768])
def test_int8_products_are_exact_and_within_the_error_bound(rng, n_features):
    indices = np.arange(n_features)
    patterns = np.array(
        [indices >= 0, indices == 0, indices < 2, indices < 64, indices % 4 < 2, (-1) ** indices], float
    )
    rows = normalize_rows(np.vstack([patterns, -patterns, rng.standard_normal((9, n_features))])).astype(
        np.float32
    )
    atoms = PreparedAtoms(rows, rows.dtype)
    panels, signals = atoms.get_int8_panels(1), quantize_unit_rows(atoms.rows, atoms.inverse_norms, True, 1)
    products = np.empty((len(rows), atoms.n_padded_atoms), np.float32)
    call_correlate_int8(signals, panels, products)
    products = products[:, : len(rows)]

    quantized_atoms = atoms.get_quantized_atoms(True, 1)[0]
    atom_integers = (quantized_atoms.integers[:, :n_features].astype(int) - INT8_BIAS).astype(np.int8)
    expected = (signals.integers[:, :n_features] * signals.step[:, None].astype(float)) @ (
        atom_integers * quantized_atoms.step[:, None].astype(float)
    ).T
    np.testing.assert_allclose(products, expected, atol=1e-6)
    assert (
        abs(products - rows @ rows.T) <= quantized_atoms.error + panels.max_norm * signals.error[:, None]
    ).all()
    assert signals.error.max() < 0.03
