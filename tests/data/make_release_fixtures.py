"""Write release-0.2.0.tar.xz, the files of sparsedict 0.2.0 that every later release must open or resume.

Run it with version 0.2.0 on the import path: ``python make_release_fixtures.py OUTPUT.tar.xz``.

A job directory identifies its inputs by hashes of their absolute paths and modification times. The archive
keeps the times, and hashed_text.json has the text behind each hash with "<root>" for the directory, so
that a test can compute the hashes for wherever it extracts the archive.
"""

import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import xxhash
from PIL import Image, ImageCms

import sparsedict as sd

MODIFICATION_TIME = 1_700_000_000


def write_inputs():
    rng = np.random.default_rng(0)
    for directory in ("matrices", "images"):
        Path(directory).mkdir()
    for index in range(3):
        np.save(f"matrices/{index}.npy", rng.standard_normal((40, 16), np.float32))
    ramp = np.add.outer(3 * np.arange(24), 5 * np.arange(20))
    # Version 0.2.0 splits a directory into tasks by a hash of the file names.
    for index in range(24):
        pixels = ramp + rng.integers(0, 40, ramp.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/{index:02}.png")
    rgba = rng.integers(0, 256, (12, 8, 4), np.uint8)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(rgba).save("rgba.png", icc_profile=profile, dpi=(300, 300))
    elevation = ramp.astype(np.float32)
    elevation[3:5, 6:9] = -9999
    tifffile.imwrite("nodata.tif", elevation, extratags=[(42113, "s", 0, "-9999", True)])
    np.save("stack.npy", (np.indices((3, 96, 96)).sum(axis=0) // 4).astype(np.uint8))
    np.save("wave.npy", (np.sin(np.arange(400) / 3) + np.arange(400) / 100).astype(np.float32))


def write_models(expected):
    X = np.load("matrices/0.npy")
    learning_options = {"max_steps": 3, "random_state": 0}
    models = {
        "plain": sd.learn_dictionary(X, 8, alpha=0.5, **learning_options),
        "patches": sd.Dictionary(
            X[:20], n_nonzero=3, preprocessing=sd.Preprocessing(4, center=True, normalize=True)
        ),
        "rectangular": sd.Dictionary(
            abs(X[:8]), alpha=0.2, positive=True, preprocessing=sd.Preprocessing((2, 4), channels=2)
        ),
        "large-patches": sd.Dictionary(
            np.float32([np.arange(4096) // period % 2 - 0.5 for period in (1, 32, 2048)]),
            n_nonzero=1,
            preprocessing=sd.Preprocessing(64, center=True),
        ),
        "hierarchy": sd.learn_hierarchy(X, (2, 8), (4, 8), (0.3, 0.1), **learning_options),
        "filters": sd.learn_file("wave.npy", "wave.h5", 2, convolutional=True, patch_size=(8,), max_steps=2),
    }
    Path("wave.h5").unlink()
    for name, kind in (("matrix-projection", "gaussian"), ("transform-projection", "fast")):
        projection = sd.random_projection(16, 6, kind=kind, random_state=0)
        models[name] = sd.learn_dictionary(X, 8, alpha=0.2, projection=projection, **learning_options)
    for name, model in models.items():
        sd.save(f"models/{name}.h5", model)
        expected[f"digest/{name}"] = sys.modules["sparsedict.storage.models"].digest(model)
        signals = {"filters": np.load("wave.npy"), "large-patches": np.resize(X, (1, 4096))}.get(name, X)
        expected[f"signals/{name}"] = signals
        expected[f"reconstruction/{name}"] = model.decode(model.encode(signals))


CODES = {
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


def write_codes(expected):
    for name, (source, model_name, options) in CODES.items():
        path = f"codes/{name}"
        summary = sd.encode_file(source, path, f"models/{model_name}.h5", **options)
        expected[f"codes/{name}"] = sd.load_codes(path).toarray()
        expected[f"rmse/{name}"] = summary.rmse
        for column, values in sd.load_details(path).items():
            expected[f"details/{name}/{column}"] = values.astype(str) if column == "input" else values
        sd.decode_file(path, f"decoded/{name}" if source.startswith("matrices") else f"decoded/{name}.files")


def run_until_interrupt(function, *arguments, interrupt_at=1, **options):
    def raise_interrupt(n_completed, _):
        if n_completed >= interrupt_at:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        function(*arguments, progress=raise_interrupt, **options)
        raise AssertionError(f"{function.__name__}{arguments} was not interrupted")


def write_interrupted_jobs():
    from sparsedict.pipelines import learn, restore, restorers

    matrices = [f"matrices/{index}.npy" for index in range(3)]
    for source, name, model_name, options in (
        (matrices, "matrices.h5", "plain", {}),
        (matrices, "sharded", "plain", {"sharded": True}),
        ("images", "images.h5", "patches", {}),
        ("stack.npy", "stack.h5", "large-patches", {"stride": 1, "axes": "NYX"}),
    ):
        run_until_interrupt(sd.encode_file, source, f"jobs/{name}", f"models/{model_name}.h5", **options)
        # Tasks run ahead of the callback. Keep one shard, as after an earlier interrupt.
        for path in sorted(Path(f"jobs/{name}.partial").glob("*.piece"), key=os.path.getmtime)[1:]:
            path.unlink()

    learn._CHECKPOINT_SECONDS = 0
    learn.time = type("StoppedClock", (), {"monotonic": staticmethod(float)})  # a checkpoint at every step
    run_until_interrupt(
        sd.learn_file, matrices, "jobs/flat.h5", 8, alpha=0.5, max_steps=9, tol=0.0, interrupt_at=4
    )
    run_until_interrupt(sd.learn_file, matrices, "jobs/tree.h5", (2, 8), max_steps=4, interrupt_at=6)

    def get_archived_signature(path, get_signature=restore.stamp):
        if path.exists():
            os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))
        return get_signature(path)

    restore.stamp = get_archived_signature
    denoiser = restorers.Denoiser([5.0], 0, None, None)
    run_until_interrupt(
        restore.restore_files, Path("images"), Path("jobs/denoised"), denoiser, interrupt_at=22
    )


def strip_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFICATION_TIME, deep=False)


def main():
    assert sd.__version__ == "0.2.0"
    archive_path = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        root = os.path.realpath(directory)
        expected, hashed_text = {}, {}
        write_inputs()
        write_models(expected)
        write_codes(expected)
        np.savez("expected.npz", **expected)
        for path in Path().rglob("*"):
            os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))

        def record_hash(text, compute_hash=xxhash.xxh3_128_hexdigest):
            hashed_text[compute_hash(text)] = text.decode().replace(root, "<root>")
            return compute_hash(text)

        xxhash.xxh3_128_hexdigest = record_hash
        write_interrupted_jobs()
        Path("hashed_text.json").write_text(json.dumps(hashed_text, indent=1))
        assert not any(root.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=strip_owner)


if __name__ == "__main__":
    main()
