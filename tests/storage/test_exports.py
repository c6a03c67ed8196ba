"""Exports of a dictionary as .npy, .npz and safetensors."""

import numpy as np
import pytest
import safetensors.numpy

import sparsedict as sd
from sparsedict.storage.models import compute_model_digest

ATOMS = np.arange(24, dtype=np.float32).reshape(3, 8) ** 2


@pytest.mark.parametrize("name", ["model.npz", "model.NPZ", "model.safetensors"])
def test_export_round_trips_and_is_accepted_by_the_commands(rng, run_command, name):
    preprocessing = sd.Preprocessing((4,), channels=2, center=True, normalize=True)
    intercept = 1e9 + rng.random(8)
    model = sd.Dictionary(ATOMS, intercept=intercept, preprocessing=preprocessing, alpha=0.1, positive=True)
    sd.save(name, model)
    if name.endswith("safetensors"):
        arrays = safetensors.numpy.load_file(name)
    else:
        with np.load(name) as archive:
            arrays = dict(archive)
    np.testing.assert_array_equal(arrays["atoms"], ATOMS, strict=True)
    np.testing.assert_array_equal(arrays["intercept"], intercept, strict=True)
    np.save("x.npy", rng.random((5, 8)))
    run_command(f"encode x.npy -d {name} -o codes.h5")
    assert {compute_model_digest(sd.load(path)) for path in (name, "codes.h5")} == {
        compute_model_digest(model)
    }
    assert "intercept subtracted" in run_command(f"info {name}")
    assert "written" in run_command(f"plot {name} -o atoms.svg")


def test_npy_export_is_the_matrix_of_atoms(tmp_path):
    sd.save(tmp_path / "atoms.npy", sd.Dictionary(ATOMS, alpha=0.1))
    np.testing.assert_array_equal(np.load(tmp_path / "atoms.npy"), ATOMS, strict=True)
    np.testing.assert_array_equal(sd.load(tmp_path / "atoms.npy").atoms, ATOMS, strict=True)


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("d.npy", sd.Dictionary(ATOMS, intercept=np.ones(8)), "intercept"),
        ("d.npy", sd.Dictionary(ATOMS, preprocessing=sd.Preprocessing(center=True)), "preprocessing"),
        ("d.npz", sd.Dictionary(ATOMS, pixel_atoms=2 * ATOMS), "pixel_atoms"),
        ("d.npz", sd.Hierarchy([sd.Dictionary(ATOMS, alpha=0.1)], ATOMS), "Hierarchy"),
        ("d.safetensors", sd.Filters(ATOMS), "Filters"),
    ],
)
def test_save_rejects_a_format_that_would_omit_required_content(tmp_path, name, model, message):
    with pytest.raises(ValueError, match=f"cannot store .*{message}"):
        sd.save(tmp_path / name, model)
    assert not any(tmp_path.iterdir())


def test_load_reads_arrays_that_another_program_wrote(tmp_path):
    safetensors.numpy.save_file({"atoms": ATOMS, "intercept": ATOMS[1]}, tmp_path / "d.safetensors")
    np.testing.assert_array_equal(sd.load(tmp_path / "d.safetensors").intercept, ATOMS[1], strict=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": ATOMS}, 'no array named "atoms"'),
        ({"atoms": ATOMS[None]}, "must be 2-D"),
        ({"atoms": ATOMS, "intercept": np.ones(3)}, "intercept has 3 values"),
        ({"atoms": ATOMS, "sparsedict": "{"}, "is damaged"),
    ],
)
def test_load_rejects_an_invalid_export(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(sd.FileFormatError, match=message):
        sd.load(tmp_path / "d.npz")
