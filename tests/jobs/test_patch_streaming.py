"""`learn_file` with `n_epochs`, on the patches at all positions of images and arrays."""

import dataclasses
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import sparsedict as sd
from sparsedict.jobs.inputs import find_inputs
from sparsedict.jobs.patch_reader import open_patch_reader

OPTIONS = {"n_epochs": 1, "buffer_size": 4000, "n_threads": 1}
PHOTO_PATCH_COUNT = 90 * 103 + 73 * 84


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_reader(source, patch_shape, axes=None, channels=None, allow_missing=True):
    sources = find_inputs(source, axes=axes).sources
    return open_patch_reader(
        sources, [], patch_shape, channels, center=False, allow_missing=allow_missing, n_threads=1
    )


def sort_rows(rows):
    return rows[np.lexsort(rows.T)]


def extract_all_patches(array, patch_shape):
    window_shape = patch_shape + array.shape[len(patch_shape) :]
    return np.lib.stride_tricks.sliding_window_view(array, window_shape).reshape(-1, np.prod(window_shape))


@pytest.mark.parametrize(
    ("shape", "axes", "patch_shape"),
    [((300,), "T", (7,)), ((20, 31, 3), "YXC", (4, 5)), ((9, 8, 7), "ZYX", (2, 3, 4))],
)
def test_patch_reader_returns_every_patch_once(rng, shape, axes, patch_shape):
    array = rng.standard_normal(shape, np.float32)
    np.save("x.npy", array)
    reader = pickle.loads(pickle.dumps(open_reader("x.npy", patch_shape, axes)))
    patches = reader.read_signals(np.arange(reader.shape[0])).rows
    np.testing.assert_array_equal(sort_rows(patches), sort_rows(extract_all_patches(array, patch_shape)))
    np.testing.assert_array_equal(reader.read_signals(np.r_[3, 50:60]).rows, patches[np.r_[3, 50:60]])


def test_patch_reader_covers_the_frames_and_slabs_of_a_large_array():
    array = np.arange(2 * 2100 * 1024, dtype=np.float32).reshape(2, 2100, 1024)
    np.save("x.npy", array)
    reader = open_reader("x.npy", (2, 1024), "NYX")
    first_values = reader.read_signals(np.arange(reader.shape[0])).rows[:, 0]
    np.testing.assert_array_equal(np.sort(first_values), array[:, :-1, 0].ravel())


def test_patch_reader_unifies_channels_and_skips_unusable_files(photos, caplog):
    Image.new("L", (3, 3)).save(photos / "tiny.png")
    assert open_reader(photos, (8, 8)).shape == (PHOTO_PATCH_COUNT, 192)
    assert open_reader(photos, (8, 8), channels=1).shape == (90 * 103 + 3 * 73 * 84, 64)
    assert "tiny.png" in caplog.text


@pytest.mark.parametrize("allow_missing", [True, False])
def test_patch_reader_replaces_patches_with_too_many_missing_values(rng, allow_missing):
    image = rng.integers(1, 255, (40, 40), np.uint8)
    image[:, :15] = 0
    tifffile.imwrite("x.tif", image, extratags=[(42113, "s", 0, "0", True)])
    reader = open_reader("x.tif", (4, 4), allow_missing=allow_missing)
    signals = reader.read_signals(np.arange(reader.shape[0]))
    assert (signals.rows > 0).mean(axis=1).min() == (0.5 if allow_missing else 1)
    np.testing.assert_array_equal(signals.observed, signals.rows > 0 if allow_missing else None)
    normalized_signals = dataclasses.replace(reader, is_normalized=True).read_signals(np.arange(100))
    np.testing.assert_allclose(np.linalg.norm(normalized_signals.rows, axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"fit_intercept": True, "project": 20, "projection_kind": "range"}, {"n_atoms": (4, 16)}],
    ids=["dictionary", "projection", "hierarchy"],
)
def test_epoch_over_all_patches_is_as_good_as_a_sample(photos, caplog, options):
    options = {"n_atoms": 16, "max_steps": 8} | options
    with caplog.at_level(logging.INFO, "sparsedict"):
        sampled_model = sd.learn_file(photos, "sampled.h5", n_threads=1, **options)
        assert "specify --epochs" in caplog.text
        streamed_model = sd.learn_file(photos, "streamed.h5", **OPTIONS, **options)
    assert f"drawn from {PHOTO_PATCH_COUNT:,} patches" in caplog.messages[-1]
    assert all(level.history["n_signals"].sum() >= PHOTO_PATCH_COUNT for level in streamed_model.level_models)
    expected = sd.evaluate_dictionary(sampled_model, photos).explained_variance
    assert sd.evaluate_dictionary(streamed_model, photos).explained_variance > expected - 0.01


@pytest.mark.parametrize("n_atoms", [8, (2, 8)], ids=str)
def test_damaged_image_is_named_and_the_stream_resumes_after_its_repair(photos, n_atoms):
    options = OPTIONS | {"n_atoms": n_atoms, "max_steps": 8}
    expected = sd.learn_file(photos, "expected.h5", **options)
    path = Path(photos / "camera.PNG")
    content, completed_steps = path.read_bytes(), []

    def damage_image(step, _):
        completed_steps.append(step)
        if step == 3:
            Image.new("L", (30, 30)).save(path)

    with pytest.raises(ValueError, match=r"camera\.PNG"):
        sd.learn_file(photos, "out.h5", progress=damage_image, **options)
    path.write_bytes(content)
    resumed = sd.learn_file(photos, "out.h5", progress=damage_image, **options)
    assert completed_steps == list(range(1, len(completed_steps) + 1))
    np.testing.assert_array_equal(resumed.pixel_atoms, expected.pixel_atoms)
