"""The options that `encode_file` passes to its coders."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import sparsedict as sd


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": np.float32(0.5), "l2": 0.1, "positive": np.True_, "tol": 1e-6, "solver": "saddle"},
        {"n_nonzero": np.int64(3), "max_error": 1.0},
        {"max_error": 2.0, "constrained": True},
        {"max_l1": 1.0},
        {"nnls": True, "sum_to_one": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_resumed_job_with_options_matches_in_memory_codes(tmp_path, rng, options):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    signals, model = rng.standard_normal((40, 8)), sd.Dictionary(rng.standard_normal((12, 8)))
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path, rows in zip(paths, np.split(signals, 2), strict=True):
        np.save(path, rows)
    with pytest.raises(KeyboardInterrupt):
        sd.encode_file(paths, tmp_path / "codes.h5", model, progress=raise_interrupt, **options)
    with ThreadPoolExecutor(1) as executor:
        sd.encode_file(paths, tmp_path / "codes.h5", model, executor=executor, **options)
    expected_codes = model.encode(signals, **options).codes.toarray()
    np.testing.assert_allclose(sd.load_codes(tmp_path / "codes.h5").toarray(), expected_codes, atol=1e-4)


def test_three_axis_safetensors_are_encoded_as_tokens(tmp_path):
    activations = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    input_paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for path in input_paths:
        safetensors.numpy.save_file({"activations": activations}, path)
    sd.encode_file(input_paths, tmp_path / "codes.h5", np.eye(4), n_nonzero=4)
    sd.decode_file(tmp_path / "codes.h5", tmp_path / "decoded.npy")
    np.testing.assert_allclose(np.load(tmp_path / "decoded.npy"), np.vstack([activations] * 2), atol=1e-6)
