"""Files written by release 0.2.0 must open or resume. See tests/data/make_release_fixtures.py."""

import dataclasses
import json
import os
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash

import sparsedict as sd
from sparsedict.storage.checkpoints import load_checkpoint, save_checkpoint
from sparsedict.storage.models import compute_model_digest

MODEL_NAMES = [
    "plain",
    "patches",
    "rectangular",
    "large-patches",
    "matrix-projection",
    "transform-projection",
    "hierarchy",
    "filters",
]
ENCODE_ARGUMENTS = {
    "lasso.h5": ("matrices/0.npy", "plain", {}),
    "constrained.h5": ("matrices/0.npy", "plain", {"max_l1": 1.0}),
    "nnls.h5": ("matrices/0.npy", "plain", {"nnls": True}),
    "projected.h5": ("matrices/0.npy", "transform-projection", {}),
    "hierarchy.h5": ("matrices/0.npy", "hierarchy", {}),
    "rgba.h5": ("rgba.png", "patches", {"stride": 2}),
    "nodata.h5": ("nodata.tif", "patches", {}),
    "filters.h5": ("wave.npy", "filters", {}),
    "sharded": ("images", "patches", {"sharded": True}),
}
MATRICES = [f"matrices/{index}.npy" for index in range(3)]


@pytest.fixture(autouse=True)
def expected(root, tmp_path, monkeypatch):
    """Extract the fixtures into the working directory, and return the values that 0.2.0 computed."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(root / "tests/data/release-0.2.0.tar.xz") as archive:
        archive.extractall(filter="data")
    relocate_job_directories()
    with np.load("expected.npz") as arrays:
        yield arrays


def relocate_job_directories():
    """Replace each hash of absolute paths by the one that 0.2.0 would have computed in this directory."""
    root_text = json.dumps(os.path.realpath(os.curdir))[1:-1]
    relocated_hashes = {
        archived_hash: xxhash.xxh3_128_hexdigest(text.replace("<root>", root_text).encode())
        for archived_hash, text in json.loads(Path("hashed_text.json").read_text()).items()
    }
    for path in list(Path("jobs").glob("*.partial/*")):
        if (content := path.read_bytes()).startswith(b"{"):
            for archived_hash, relocated_hash in relocated_hashes.items():
                content = content.replace(archived_hash.encode(), relocated_hash.encode())
            path.write_bytes(content)
        path.rename(path.with_stem(relocated_hashes.get(path.stem, path.stem)))


def read_hdf5_contents(path):
    """Return every dataset and attribute in the file at `path`, keyed by its name."""
    contents = {}

    def add_item(name, item):
        contents.update({f"{name}@{key}": value for key, value in item.attrs.items()})
        if isinstance(item, h5py.Dataset):
            contents[name] = item[()]

    with h5py.File(path) as file:
        add_item("", file)
        file.visititems(add_item)
    del contents["@format_version"]  # The only entry that a later release changes.
    return contents


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_keeps_its_digest_and_reconstructions(expected, name):
    model = sd.load(f"models/{name}.h5")
    assert compute_model_digest(model) == expected[f"digest/{name}"]
    reconstruction = model.decode(model.encode(expected[f"signals/{name}"]))
    np.testing.assert_allclose(reconstruction, expected[f"reconstruction/{name}"], atol=0.05)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_saved_with_the_same_names_and_values(name):
    sd.save("copy.h5", sd.load(f"models/{name}.h5"))
    np.testing.assert_equal(read_hdf5_contents("copy.h5"), read_hdf5_contents(f"models/{name}.h5"))


@pytest.mark.parametrize("name", ENCODE_ARGUMENTS)
def test_codes_load_and_decode(expected, run_command, name):
    path = f"codes/{name}"
    np.testing.assert_array_equal(sd.load_codes(path).toarray(), expected[path])
    prefix = f"details/{name}/"
    expected_details = {key.removeprefix(prefix): expected[key] for key in expected if key.startswith(prefix)}
    np.testing.assert_equal(sd.load_details(path), expected_details)
    assert f"RMS error {expected[f'rmse/{name}']:.4g}" in run_command(f"info {path}")
    if Path("decoded", name).exists():
        sd.decode_file(path, "signals.h5")
        with h5py.File("signals.h5") as actual, h5py.File(f"decoded/{name}") as released:
            np.testing.assert_allclose(actual["signals"], released["signals"], atol=1e-5)
        return
    output_paths = sd.decode_file(path, "output")
    released_paths = sorted(Path(f"decoded/{name}.files").iterdir())
    assert [path.name for path in output_paths] == [path.name for path in released_paths]
    for paths in zip(output_paths, released_paths, strict=True):
        if name == "filters.h5":
            np.testing.assert_allclose(*map(np.load, paths), atol=1e-5)
        else:
            (actual,), (released,) = map(sd.read_pages, paths)
            np.testing.assert_allclose(actual.pixels, released.pixels, rtol=0, atol=1)
            np.testing.assert_equal(tuple(actual)[1:], tuple(released)[1:])


@pytest.mark.parametrize("name", ENCODE_ARGUMENTS)
def test_codes_are_written_with_the_same_names(name):
    source, model_name, options = ENCODE_ARGUMENTS[name]
    sd.encode_file(source, name, f"models/{model_name}.h5", **options)
    for file_name in [f"{name}/index.h5", f"{name}/shard-00000.h5"] if name == "sharded" else [name]:
        actual, released = read_hdf5_contents(file_name), read_hdf5_contents(f"codes/{file_name}")
        assert actual.keys() >= released.keys()
        assert actual["settings@dictionary"] == released["settings@dictionary"]


@pytest.mark.parametrize(
    ("source", "name", "model_name", "options"),
    [
        (MATRICES, "matrices.h5", "plain", {}),
        (MATRICES, "sharded", "plain", {"sharded": True}),
        ("images", "images.h5", "patches", {}),
        ("stack.npy", "stack.h5", "large-patches", {"stride": 1, "axes": "NYX"}),
    ],
)
def test_interrupted_encode_reuses_its_finished_shard(source, name, model_name, options):
    (shard_path,) = Path(f"jobs/{name}.partial").glob("*.piece")
    with h5py.File(shard_path, "r+") as shard:
        shard["codes/residual_norm"][:] = -1  # marks the rows that are not encoded a second time
        n_finished = len(shard["codes/residual_norm"])
    sd.encode_file(source, f"jobs/{name}", f"models/{model_name}.h5", **options)
    sd.encode_file(source, name, f"models/{model_name}.h5", **options)
    residual_norm = sd.load_details(f"jobs/{name}")["residual_norm"]
    assert np.count_nonzero(residual_norm == -1) == n_finished < len(residual_norm)
    np.testing.assert_allclose(
        sd.load_codes(f"jobs/{name}").toarray(), sd.load_codes(name).toarray(), rtol=1e-3, atol=0.02
    )
    assert not Path(f"jobs/{name}.partial").exists()


@pytest.mark.parametrize(
    ("name", "n_atoms", "options", "step_counts"),
    [
        ("flat.h5", 8, {"alpha": 0.5, "max_steps": 9, "tol": 0.0}, [4]),
        ("tree.h5", (2, 8), {"max_steps": 4}, [4, 2]),
    ],
)
def test_interrupted_learn_resumes_from_its_checkpoint(name, n_atoms, options, step_counts):
    checkpoint = load_checkpoint(Path(f"jobs/{name}.partial/learner.piece"))
    assert [progress.step for progress in checkpoint] == step_counts
    reported_steps = []
    model = sd.learn_file(
        MATRICES, f"jobs/{name}", n_atoms, progress=lambda step, _: reported_steps.append(step), **options
    )
    assert reported_steps[0] == sum(step_counts) + 1
    for level, progress in zip(getattr(model, "levels", [model]), checkpoint, strict=True):
        assert len(level.history["objective"]) == options["max_steps"]
        np.testing.assert_array_equal(
            level.history["objective"][: progress.step], progress.history["objective"]
        )


@pytest.mark.parametrize("name", ["flat.h5", "tree.h5"])
def test_checkpoint_is_saved_with_the_same_names_and_values(name):
    path = Path(f"jobs/{name}.partial/learner.piece")
    save_checkpoint(Path("copy.h5"), load_checkpoint(path))
    actual, released = read_hdf5_contents("copy.h5"), read_hdf5_contents(path)
    np.testing.assert_equal({key: actual[key] for key in released}, released)


def test_checkpoint_stores_every_field_of_progress():
    (progress,) = load_checkpoint(Path("jobs/flat.h5.partial/learner.piece"))
    distinct_values = {
        field.name: np.full(3, index) if isinstance(getattr(progress, field.name), np.ndarray) else index
        for index, field in enumerate(dataclasses.fields(progress), start=1)
    }
    save_checkpoint(Path("copy.h5"), [dataclasses.replace(progress, **distinct_values)])
    np.testing.assert_equal(dataclasses.asdict(*load_checkpoint(Path("copy.h5"))), distinct_values)


def test_interrupted_denoise_keeps_its_finished_outputs(run_command):
    modification_times = {path: path.stat().st_mtime_ns for path in Path("jobs/denoised").iterdir()}
    assert len(modification_times) == 22
    run_command("denoise images -o jobs/denoised --sigma 5 --passes 0")
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert len(list(Path("jobs/denoised").iterdir())) == 24
    assert not Path("jobs/.denoised.partial").exists()


@pytest.mark.parametrize(
    ("name", "item_name", "attribute", "index"),
    [
        ("lasso.h5", "codes", "shape", 0),
        ("lasso.h5", "codes", "shape", 1),
        ("lasso.h5", "settings", "signal_shape", 0),
        ("rgba.h5", "inputs/shape", None, (0, 0)),
        ("rgba.h5", "inputs/shape", None, (0, 2)),
        ("rgba.h5", "inputs/frame", None, 0),
        ("filters.h5", "inputs/shape", None, (0, 0)),
        ("sharded/index.h5", "shards", "shape", 1),
        ("sharded/index.h5", "inputs/shape", None, (5, 1)),
    ],
)
def test_impossible_declared_size_is_rejected(name, item_name, attribute, index):
    with h5py.File(f"codes/{name}", "r+") as file:
        container, key = (file[item_name].attrs, attribute) if attribute else (file[item_name], ...)
        values = container[key]
        values[index] = 10**12
        container[key] = values
    with pytest.raises(sd.FileFormatError, match="is damaged"):
        sd.load_inputs(f"codes/{name}")


def test_consistently_enlarged_datasets_are_rejected_on_open():
    with h5py.File("codes/lasso.h5", "r+") as file:
        group = file["codes"]
        group.attrs["shape"] = (10**15, 8)
        for name in group.keys() - {"data", "indices"}:
            group[name].resize(10**15 + (name == "indptr"), axis=0)
    with pytest.raises(sd.FileFormatError, match="far more than the file stores"):
        sd.top_signals("codes/lasso.h5")
