import shutil

import h5py
import numpy as np
import pytest
import reference
import scipy.sparse
import tifffile

import sparsedict as sd
from sparsedict.storage.checkpoints import load_checkpoint
from sparsedict.storage.datasets import BufferedAppender
from sparsedict.storage.models import compute_model_digest


@pytest.fixture
def codes_path(tmp_path, patches):
    np.save(tmp_path / "x.npy", patches[:300])
    sd.encode_file(tmp_path / "x.npy", tmp_path / "codes.h5", patches[300:340], 0.1)
    return tmp_path / "codes.h5"


def test_dictionary_round_trips_through_a_file(tmp_path, patches):
    D = sd.learn_dictionary(patches, 8, projection=10, positive_codes=True, max_steps=3)
    sd.save(tmp_path / "d.h5", D)
    loaded = sd.load(tmp_path / "d.h5")
    np.testing.assert_equal(
        *(
            (model.atoms, model.pixel_atoms, model.history, model.alpha, model.positive)
            for model in (loaded, D)
        )
    )


def test_codes_file_is_readable_with_h5py_alone(codes_path, patches):
    with h5py.File(codes_path) as file:
        group = file["codes"]
        matrix = scipy.sparse.csr_array(
            (group["data"][:], group["indices"][:], group["indptr"][:]), group.attrs["shape"]
        )
        assert (file.attrs["format_version"], group["indptr"].dtype) == (3, np.int64)
        assert (group.attrs["encoding-type"], group.attrs["encoding-version"]) == ("csr_matrix", "0.1.0")
        np.testing.assert_allclose(
            group["gap"],
            reference.compute_gap(patches[:300], file["dictionary/atoms"][:], matrix, 0.1),
            atol=1e-12,
        )
        assert (
            file.visititems(lambda name, item: name if not getattr(item, "fletcher32", True) else None)
            is None
        )


@pytest.mark.parametrize(
    "rows",
    [slice(5, 9), slice(-4, None), slice(None, None, 7), slice(200, 3, -9), slice(9, 2), slice(290, 999)],
    ids=str,
)
def test_load_codes_returns_the_specified_rows(codes_path, rows):
    np.testing.assert_array_equal(
        sd.load_codes(codes_path, rows).toarray(), sd.load_codes(codes_path).toarray()[rows]
    )
    np.testing.assert_array_equal(sd.load_details(codes_path, rows)["row"], np.arange(300)[rows])


def test_version_1_files_open(root, tmp_path):
    codes_path, hierarchy = root / "tests/data/codes-v1.h5", sd.load(root / "tests/data/hierarchy-v1.h5")
    assert [level.atoms.shape for level in hierarchy.levels] == [(2, 4), (4, 8)]
    assert sd.load(codes_path).projection.n_dims == 12
    assert sd.load_codes(codes_path).shape == (16, 16)
    ramp = np.add.outer(8 * np.arange(16), 4 * np.arange(16))
    np.testing.assert_allclose(sd.read_image(sd.decode_file(codes_path, tmp_path)[0]), ramp, atol=2)


def test_version_1_pages_and_matrices_decode_completely(root, tmp_path):
    ramp = np.arange(8 * 6 * 4, dtype=np.uint8).reshape(8, 6, 4)
    expected = [
        (ramp[..., :3], ramp[..., 3], b"profile"),
        (ramp[..., 0] * np.uint16(100), ramp[..., 1], None),
    ]
    pages = sd.read_pages(sd.decode_file(root / "tests/data/pages-v1.h5", tmp_path)[0])
    np.testing.assert_equal([tuple(page) for page in pages], expected)
    assert sd.load_details(root / "tests/data/pages-v1.h5")["page"].tolist() == [0] * 36 + [1] * 12
    with h5py.File(sd.decode_file(root / "tests/data/matrix-v1.h5", tmp_path / "x.h5")[0]) as file:
        np.testing.assert_allclose(file["signals"], np.arange(24).reshape(6, 2, 2))


def test_version_1_checkpoint_resumes(root):
    (progress,) = load_checkpoint(root / "tests/data/checkpoint-v1.h5")
    X = np.cos(np.outer(np.arange(50), np.arange(6)))
    D = sd.learn_dictionary(X, 4, alpha=0.1, batch_size=10, max_steps=12, tol=0, resume=progress)
    assert len(D.history["objective"]) == 12
    np.testing.assert_array_equal(D.history["objective"][:9], progress.history["objective"])


def test_failed_save_preserves_the_existing_file(tmp_path):
    sd.save(tmp_path / "d.h5", sd.Dictionary(np.eye(2)))
    with pytest.raises(TypeError):
        sd.save(tmp_path / "d.h5", sd.Dictionary(np.eye(3), history={"unstorable": np.array([object()])}))
    np.testing.assert_array_equal(sd.load(tmp_path / "d.h5").atoms, np.eye(2))
    assert [path.name for path in tmp_path.iterdir()] == ["d.h5"]


def test_bit_flip_is_detected_or_has_no_effect(codes_path, tmp_path, rng):
    def read_contents(path):
        return sd.load_codes(path).toarray(), sd.load(path).atoms, sd.load_details(path)["gap"]

    expected, file_bytes, n_rejected = read_contents(codes_path), codes_path.read_bytes(), 0
    for offset in rng.integers(0, len(file_bytes), 150):
        (tmp_path / "flipped.h5").write_bytes(
            file_bytes[:offset] + bytes([file_bytes[offset] ^ 4]) + file_bytes[offset + 1 :]
        )
        try:
            np.testing.assert_equal(read_contents(tmp_path / "flipped.h5"), expected)
        except sd.FileFormatError:
            n_rejected += 1
    assert n_rejected > 30


def replace_atoms(file, **options):
    del file["dictionary/atoms"]
    file.create_dataset("dictionary/atoms", dtype="f4", **options)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.attrs.modify("format_version", 4), "upgrade sparsedict"),
        (lambda file: file.attrs.clear(), "not one that sparsedict wrote"),
        (lambda file: file.pop("dictionary"), "damaged"),
        (
            lambda file: replace_atoms(file, shape=(10**6, 10**6), chunks=(9, 9)),
            "far more than the file stores",
        ),
        (
            lambda file: replace_atoms(file, shape=(2, 2), external="elsewhere.bin"),
            "not a dataset of numbers or strings stored in this file",
        ),
        (lambda file: file.update(extra=h5py.ExternalLink("elsewhere.h5", "/")), "is a link"),
    ],
)
def test_load_rejects_corrupt_files(codes_path, corrupt_file, message):
    with h5py.File(codes_path, "r+") as file:
        corrupt_file(file)
    with pytest.raises(sd.FileFormatError, match=message):
        sd.load(codes_path)


def test_load_codes_rejects_truncated_foreign_and_model_files(codes_path, tmp_path):
    shutil.copy(codes_path, tmp_path / "truncated.h5")
    with open(tmp_path / "truncated.h5", "r+b") as stream:
        stream.truncate(5000)
    sd.save(tmp_path / "d.h5", sd.Dictionary(np.eye(2)))
    for name, message in [
        ("truncated.h5", "truncated"),
        ("x.npy", "not an HDF5 file"),
        ("d.h5", "contains dictionary, not codes"),
    ]:
        with pytest.raises(sd.FileFormatError, match=message):
            sd.load_codes(tmp_path / name)


def test_save_does_not_replace_a_codes_file(codes_path):
    with pytest.raises(FileExistsError, match="contains codes"):
        sd.save(codes_path, sd.load(codes_path))


@pytest.mark.parametrize("name", ["sharded-v2", "filters-v2.h5"])
def test_version_2_decodes_to_the_original_stack(root, tmp_path, name):
    stack = np.add.outer(np.arange(12) * 7, np.arange(14) ** 2 % 50) + np.arange(3)[:, None, None] * 20
    (path,) = sd.decode_file(root / "tests" / "data" / name, tmp_path / "decoded")
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(file.asarray(), stack)
        assert (file.series[0].axes, file.imagej_metadata["unit"]) == ("ZYX", "um")


def test_version_3_restores_the_intercept(root, tmp_path):
    path, intercept = root / "tests/data/intercept-v3.h5", [1e9 + 0.5, -2.0, 3.0]
    np.testing.assert_array_equal(sd.load(path).intercept, intercept)
    with h5py.File(path) as file:
        assert file["settings"].attrs["dictionary"] == compute_model_digest(sd.load(path))
    (output_path,) = sd.decode_file(path, tmp_path / "signals.npy")
    np.testing.assert_array_equal(np.load(output_path), np.diag([1.0, 2.0, 4.0]) + intercept)


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4")])
@pytest.mark.parametrize("n_rows", [3, 150_000])
def test_appender_keeps_the_widest_dtype(tmp_path, rng, dtypes, n_rows):
    blocks = [(1e9 + rng.random((n_rows, 2))).astype(dtype) for dtype in dtypes]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        appender = BufferedAppender(file, "mean")
        for block in blocks:
            appender.add_rows(block)
        appender.flush_rows()
        np.testing.assert_array_equal(file["mean"][()], np.concatenate(blocks), strict=True)


@pytest.mark.parametrize("name", ["d.mat", "d.h5ad", "d.h5.gz", "d.pkl"])
def test_save_rejects_an_extension_of_another_format(tmp_path, name):
    with pytest.raises(ValueError, match="written as HDF5"):
        sd.save(tmp_path / name, sd.Dictionary(np.eye(2)))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["d.h5", "d.HDF5", "d.v2.hdf", "d"])
def test_save_accepts_an_hdf5_extension_or_none(tmp_path, name):
    sd.save(tmp_path / name, sd.Dictionary(np.eye(2)))
    np.testing.assert_array_equal(sd.load(tmp_path / name).atoms, np.eye(2))


@pytest.mark.parametrize("name", ["codes/indptr", "inputs/name", "settings"])
def test_damage_message_has_no_library_text(codes_path, name):
    with h5py.File(codes_path, "r+") as file:
        del file[name]
    with pytest.raises(
        sd.FileFormatError, match=r"is damaged: a dataset or attribute is missing or invalid$"
    ):
        sd.load_details(codes_path)
