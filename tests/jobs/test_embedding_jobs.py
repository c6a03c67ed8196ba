"""Encoding and decoding shard directories, token arrays and matrices of 64-bit integers."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import sparsedict as sd
from sparsedict.jobs.preview import read_preview, subtract_offset_as_float64

MODEL = sd.Dictionary(np.eye(8, dtype=np.float32), n_nonzero=8)


@pytest.fixture(autouse=True)
def shard_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shards").mkdir()


def write_shards(rng, shapes):
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    for index, array in enumerate(arrays):
        np.save(f"shards/{index}.npy", array)
    return arrays


@pytest.mark.parametrize(
    ("shapes", "layout", "expected_shape"),
    [
        ([(5, 8), (3, 8)], None, (8, 8)),
        ([(5, 2, 4), (3, 2, 4)], None, (8, 2, 4)),
        ([(2, 5, 8), (3, 5, 8)], "tokens", (5, 5, 8)),
        ([(2, 5, 8), (3, 4, 8)], "tokens", (22, 8)),
    ],
)
def test_decode_concatenates_matrices_as_npy_or_hdf5(rng, shapes, layout, expected_shape):
    expected = np.concatenate([array.ravel() for array in write_shards(rng, shapes)]).reshape(expected_shape)
    sd.encode_file("shards", "codes.h5", MODEL, layout=layout)
    np.testing.assert_allclose(np.load(sd.decode_file("codes.h5", "x.npy")[0]), expected, 1e-5, strict=True)
    with h5py.File(sd.decode_file("codes.h5", "x.h5")[0]) as file:
        np.testing.assert_array_equal(file["signals"][()], np.load("x.npy"), strict=True)


def test_model_encodes_each_token_as_a_row(rng):
    X, observed = rng.standard_normal((2, 5, 8)), rng.random((2, 5, 8)) < 0.8
    codes = MODEL.encode(X, observed=observed).codes
    np.testing.assert_allclose(codes.toarray(), (X * observed).reshape(10, 8), atol=1e-9)


@pytest.mark.parametrize("corruption", ["truncated", "mismatched"])
@pytest.mark.parametrize("is_removed", [False, True])
def test_invalid_shard_is_named_and_finished_work_is_reused(rng, run_command, corruption, is_removed):
    arrays = write_shards(rng, [(20, 8)] * 3)

    def interrupt_job(completed_count, total_count):
        if completed_count == 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sd.encode_file("shards", "codes", MODEL, sharded=True, progress=interrupt_job)
    finished_times = {path.stat().st_mtime_ns for path in Path("codes.partial").glob("*.piece")}
    invalid_path = Path("shards/2.npy")
    if corruption == "truncated":
        invalid_path.write_bytes(invalid_path.read_bytes()[:300])
    else:
        np.save(invalid_path, np.ones((20, 7), np.float32))
    with pytest.raises(ValueError, match=r"2\.npy"):
        sd.encode_file("shards", "codes", MODEL, sharded=True)
    assert "2.npy" in run_command("info shards", fails=True)
    invalid_path.unlink()
    arrays.pop()
    if not is_removed:
        arrays.append(rng.standard_normal((20, 8), np.float32))
        np.save(invalid_path, arrays[-1])
    assert f"{20 * len(arrays)} signals of 8 features" in run_command("info shards")
    sd.encode_file("shards", "codes", MODEL, sharded=True)
    assert {Path(f"codes/shard-0000{index}.h5").stat().st_mtime_ns for index in (0, 1)} <= finished_times
    np.testing.assert_allclose(sd.load_codes("codes").toarray(), np.concatenate(arrays), 1e-5)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("offset_removal", ["center", "intercept", None])
def test_wide_integer_matrix_is_not_rounded_before_its_offset_is_removed(rng, dtype, offset_removal):
    deviations = rng.integers(0, 100, (6, 8))
    X = deviations.astype(dtype) + dtype(2**62)
    np.save("x.npy", X)
    model = MODEL.replace(
        preprocessing=sd.Preprocessing(center=offset_removal == "center"),
        intercept=np.full(8, 2.0**62) if offset_removal == "intercept" else None,
    )
    summary = sd.encode_file("x.npy", "codes.h5", model)
    if offset_removal:
        expected = deviations - (deviations.mean(axis=1, keepdims=True) if offset_removal == "center" else 0)
        np.testing.assert_allclose(sd.load_codes("codes.h5").toarray(), expected, atol=1e-9)
    reconstruction = np.load(sd.decode_file("codes.h5", "decoded.npy")[0])
    assert summary.rmse == pytest.approx(np.sqrt(np.mean((reconstruction - 2.0**62 - deviations) ** 2)))
    input_preview, decoded_preview = read_preview(Path("codes.h5"), Path("x.npy"))
    np.testing.assert_array_equal(subtract_offset_as_float64(input_preview, 2**62 + 1), deviations[:4].T - 1)
    np.testing.assert_array_equal(subtract_offset_as_float64(decoded_preview, 2**62 + 1), -1)


def test_summary_omits_errors_whose_squares_overflow(rng):
    np.save("image.npy", 1e300 * rng.random((8, 8)))
    summary = sd.encode_file("image.npy", "codes.h5", np.eye(4), n_nonzero=1, patch_size=2)
    assert (summary.n_signals, summary.rmse, summary.psnr) == (16, None, None)
