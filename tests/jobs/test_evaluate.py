"""`evaluate_dictionary` returns the statistics of the codes, from any source and for any block size."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import sparsedict as sd
from sparsedict.jobs.evaluation_statistics import EvaluationAccumulator

N_FEATURES = 8


@pytest.fixture
def signals(rng):
    """Sorted signals, so that the means of their blocks differ."""
    return np.sort(rng.standard_normal((60, N_FEATURES)), axis=0) + 1e9


@pytest.fixture
def model(rng):
    atoms = np.vstack([rng.standard_normal((11, N_FEATURES)), np.zeros(N_FEATURES)])
    return sd.Dictionary(atoms, intercept=np.full(N_FEATURES, 1e9), n_nonzero=2)


@pytest.mark.parametrize("source_kind", ["array", "tokens", "memmap", "h5py", "path", "token_path", "shards"])
def test_evaluation_matches_the_codes(tmp_path, signals, model, source_kind):
    np.save(tmp_path / "x.npy", signals)
    np.save(tmp_path / "tokens.npy", signals.reshape(6, 10, -1))
    (tmp_path / "shards").mkdir()
    for index, shard in enumerate(np.split(signals, [7, 40])):
        np.save(tmp_path / f"shards/{index}.npy", shard)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        sources = {
            "array": signals,
            "tokens": signals.reshape(6, 10, -1),
            "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
            "h5py": file.create_dataset("x", data=signals),
            "path": str(tmp_path / "x.npy"),
            "token_path": [tmp_path / "tokens.npy"],
            "shards": tmp_path / "shards",
        }
        evaluation = sd.evaluate_dictionary(model, sources[source_kind])
    encoding = model.encode(signals)
    mean_squared_error = np.mean((signals - model.decode(encoding)) ** 2)
    expected_frequencies = (encoding.codes.toarray() != 0).mean(axis=0)
    variance = (signals - 1e9).var(axis=0).mean()
    assert evaluation.explained_variance == pytest.approx(1 - mean_squared_error / variance)
    np.testing.assert_allclose(evaluation.atom_frequencies, expected_frequencies)
    assert evaluation.n_dead_atoms == np.count_nonzero(expected_frequencies == 0) >= 1
    assert (evaluation.n_signals, evaluation.mean_nonzero) == (60, 2)
    assert evaluation.nonzero_histogram.tolist() == [0, 0, 60]


def test_array_is_read_in_blocks_and_errors_name_the_row(rng):
    X, model = rng.standard_normal((1100, 4096), np.float32), sd.Dictionary(np.ones((1, 4096)), n_nonzero=1)
    progress_calls = []
    sd.evaluate_dictionary(model, X, progress=lambda *counts: progress_calls.append(counts))
    assert len(progress_calls) > 1
    assert progress_calls[-1] == (1100, 1100)
    X[1090, 3] = np.nan
    with pytest.raises(ValueError, match="row 1090"):
        sd.evaluate_dictionary(model, X)


def test_variance_excludes_missing_values(rng, signals, model):
    observed = rng.random(signals.shape) < 0.7
    observed[:20, 0] = False
    accumulator = EvaluationAccumulator(model.n_atoms, N_FEATURES)
    for rows, mask in zip(np.split(signals, 3), np.split(observed, 3), strict=True):
        accumulator.add_block(np.where(mask, rows, np.nan), mask, model.encode(rows), rows + 1)
    squared_deviation = np.ma.array(signals - 1e9, mask=~observed).var(axis=0) @ observed.sum(axis=0)
    expected = 1 - observed.sum() / squared_deviation
    assert accumulator.make_evaluation().explained_variance == pytest.approx(expected)


def test_image_is_evaluated_on_its_patches_without_empty_patches(rng, tmp_path):
    image = rng.integers(1, 255, (14, 12)).astype(np.uint8)
    image[:4, :4] = image[5, 5] = 0
    tifffile.imwrite(tmp_path / "image.tif", image, extratags=[(42113, "s", 0, "0", True)])
    evaluation = sd.evaluate_dictionary(np.eye(16), tmp_path / "image.tif", n_nonzero=16)
    assert evaluation.n_signals == 4 * 3 - 1
    assert evaluation.explained_variance == pytest.approx(1)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.ones((3, 5)), {}, r"shape \(3, 5\)"),
        (np.ones((0, N_FEATURES)), {}, "non-empty"),
        (np.ones((3, N_FEATURES)), {"dataset": "x"}, "omit dataset"),
    ],
)
def test_evaluate_rejects_invalid_arguments(model, X, options, message):
    with pytest.raises(ValueError, match=message):
        sd.evaluate_dictionary(model, X, **options)


def test_evaluate_command_prints_the_statistics_and_writes_a_figure(run_command, signals, model):
    np.save("x.npy", signals)
    sd.save("model.safetensors", model)
    output = run_command("evaluate model.safetensors x.npy --nonzero 3 -o figure.png")
    expected = sd.evaluate_dictionary(model, signals, n_nonzero=3)
    assert f"{expected.explained_variance:.4f}" in output
    assert f"{expected.n_dead_atoms} of 12" in output
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")
