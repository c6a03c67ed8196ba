"""Matrices of signals in each supported file format."""

import errno
import os
import stat
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import sparsedict as sd


@pytest.fixture
def X(rng):
    return rng.integers(0, 100, (50, 16))


@pytest.fixture
def D(rng):
    return rng.standard_normal((24, 16))


def write_dataset(path, name, values, **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)


def write_matlab(path, X):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({"X": X.astype(float), "labels": np.ones((1, len(X))), "#refs#/a": np.eye(3)})


def write_anndata(path, matrix):
    with h5py.File(path, "w") as file:
        file.attrs["encoding-type"] = "anndata"
        file.update({f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")})
        file["X"].attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
        file["obsm/X_umap"] = np.ones((matrix.shape[0], 2))


def write_packed(path, X):
    with h5py.File(path, "w") as file:
        file["x"] = (2 * X + 20).astype(np.uint8).view(np.int8)
        file["x"].attrs.update(scale_factor=0.5, add_offset=-10.0, _FillValue=np.int8(-1), _Unsigned="true")


def write_virtual(path, source, name="x"):
    layout = h5py.VirtualLayout((50, 16), "f8")
    layout[:] = h5py.VirtualSource(source, name, (50, 16))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def write_link(path, source):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(source, "x")


MATRIX_WRITERS = {
    "rows.h5ad": lambda path, X: write_anndata(path, scipy.sparse.csr_array(X)),
    "columns.h5ad": lambda path, X: write_anndata(path, scipy.sparse.csc_array(X)),
    "packed.nc": write_packed,
    "v5.mat": lambda path, X: scipy.io.savemat(path, {"X": X, "y": X[:, 0], "note": "text"}),
    "sparse.mat": lambda path, X: scipy.io.savemat(path, {"X": scipy.sparse.csc_array(X * 1.0)}),
    "archive.npz": lambda path, X: np.savez_compressed(path, X=X, y=X[:, 0]),
    "sparse.npz": lambda path, X: scipy.sparse.save_npz(path, scipy.sparse.csc_array(X)),
    "big-endian.h5": lambda path, X: write_dataset(path, "x", X.astype(">i2")),
    "compressed.hdf5": lambda path, X: write_dataset(
        path, "a/b/x", X.astype("u1"), chunks=(7, 3), compression="gzip", shuffle=True
    ),
    "half.data": lambda path, X: write_dataset(path, "x", X.astype("f2")),
    "stack.h5": lambda path, X: write_dataset(path, "x", X.reshape(-1, 2, 4, 2)),
    "columns.h5": lambda path, X: write_dataset(path, "x", X.T),
    "matlab.mat": write_matlab,
    "fortran.npy": lambda path, X: np.save(path, np.asfortranarray(X.astype(">f8"))),
}


@pytest.mark.parametrize("name", MATRIX_WRITERS)
def test_each_format_gives_the_same_codes(tmp_path, X, D, name):
    MATRIX_WRITERS[name](tmp_path / name, X)
    sd.encode_file(tmp_path / name, tmp_path / "c.h5", D, 20)
    codes = sd.load_codes(tmp_path / "c.h5")
    assert (codes != sd.lasso(X, D, 20).codes).nnz == 0
    sd.decode_file(tmp_path / "c.h5", tmp_path / "decoded.h5")
    with h5py.File(tmp_path / "decoded.h5") as file:
        assert file["signals"].shape == ((50, 2, 4, 2) if name == "stack.h5" else X.shape)
        np.testing.assert_allclose(file["signals"][:].reshape(X.shape), codes @ D, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "encode_in_memory"),
    [
        ({"n_nonzero": 3}, lambda X, D: sd.omp(X, D, n_nonzero=3)),
        ({"max_error": 50}, lambda X, D: sd.omp(X, D, max_error=50)),
        ({"max_error": 50, "constrained": True}, lambda X, D: sd.lasso_constrained(X, D, max_error=50)),
        ({"max_l1": 9}, lambda X, D: sd.lasso_constrained(X, D, max_l1=9)),
        ({"alpha": 20, "l2": 1, "positive": True}, lambda X, D: sd.lasso(X, D, 20, l2=1, positive=True)),
        ({"alpha": 20, "solver": "saddle"}, lambda X, D: sd.lasso(X, D, 20)),
    ],
)
def test_blockwise_file_coding_matches_each_coder(tmp_path, monkeypatch, X, D, options, encode_in_memory):
    monkeypatch.setattr("sparsedict.jobs.encode_context._MAX_BLOCK_VALUES", 1)
    np.save(tmp_path / "x.npy", np.tile(X, (3, 1)))
    sd.encode_file([tmp_path / "x.npy"] * 2, tmp_path / "c.h5", D, **options)
    np.testing.assert_allclose(
        sd.load_codes(tmp_path / "c.h5").toarray(),
        np.tile(encode_in_memory(X, D).codes.toarray(), (6, 1)),
        atol=1e-7,
    )


def test_atom_matrix_is_read_as_rows_or_columns(run_command, X, D):
    np.save("x.npy", X)
    np.save("sklearn.npy", D)
    write_dataset("spams.h5", "D", D.T)
    for name in ("sklearn.npy", "spams.h5"):
        run_command(f"encode x.npy --dictionary {name} -o c.h5 --alpha 20 --overwrite")
        assert (sd.load_codes("c.h5") != sd.lasso(X, D, 20).codes).nnz == 0
    assert "--alpha or --nonzero" in run_command("encode x.npy -d spams.h5 -o other.h5", fails=True)


def test_ambiguous_input_error_lists_the_choices(run_command, X, photos):
    write_dataset("two.h5", "train", X)
    write_dataset("two.h5", "more/test", X.T)
    assert "--dataset NAME (dataset=): more/test (16, 50), train (50, 16)" in run_command(
        "learn two.h5 -o d.h5", fails=True
    )
    assert "rows for 16 signals of 50 values or columns for 50" in run_command(
        "learn two.h5 --dataset more/test --atoms 20 -o d.h5", fails=True
    )
    assert "20 atoms of 16" in run_command(
        "learn two.h5 --dataset more/test --layout columns --atoms 20 -o d.h5"
    )
    np.save("square.npy", np.eye(16, 64))
    assert "8 or 4" in run_command("encode photos -d square.npy -o c.h5", fails=True)
    run_command("encode photos -d square.npy --patch-size 4 -o c.h5")


def test_learning_samples_across_a_sorted_file(tmp_path):
    np.save(tmp_path / "sorted.npy", np.eye(8, dtype=np.uint8).repeat(20_000, axis=0))
    D = sd.learn_file(tmp_path / "sorted.npy", tmp_path / "d.h5", 8, alpha=0.1, n_samples=3000)
    assert (abs(D.atoms).max(axis=0) > 0.99).all()


def test_missing_data_is_not_read_as_zeros(run_command):
    with h5py.File("empty.h5", "w") as file:
        file.create_dataset("x", (10**10, 64), "f4", chunks=(8, 64))
    layout = h5py.VirtualLayout((4, 4), "f4")
    layout[:] = h5py.VirtualSource("gone.h5", "x", (4, 4))
    with h5py.File("virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert "far more than the file stores" in run_command("learn empty.h5 -o d.h5", fails=True)
    assert "gone.h5, which is missing" in run_command("learn virtual.h5 -o d.h5", fails=True)


@pytest.mark.parametrize("write_reference", [write_virtual, write_link])
def test_files_behind_links_are_inputs(run_command, X, D, write_reference):
    Path("data").mkdir()
    write_dataset("data/raw.h5", "x", X)
    write_reference("data/middle.h5", "raw.h5")
    write_reference("data/top.h5", "middle.h5")
    os.symlink("data/top.h5", "alias.h5")
    np.save("D.npy", D)
    for name in ("raw", "middle"):
        assert "also an input" in run_command(
            f"encode data/top.h5 -d D.npy --alpha 9 -o data/{name}.h5 --overwrite", fails=True
        )
    sd.encode_file("alias.h5", "c.h5", D, 20)
    assert (sd.load_codes("c.h5") != sd.lasso(X, D, 20).codes).nnz == 0
    with pytest.raises(ValueError, match="the input changed"):
        sd.encode_file("data/top.h5", "other.h5", D, 20, progress=lambda *_: os.utime("data/raw.h5", (1, 1)))
    with h5py.File("data/raw.h5", "r+") as file:
        file.move("x", "renamed")
    assert "raw.h5 has no dataset 'x'" in run_command("learn data/top.h5 -o d.h5", fails=True)


def test_input_errors_state_their_cause(run_command, X):
    write_dataset("short.h5", "x", X[:30])
    write_virtual("virtual.h5", "short.h5")
    write_dataset(
        "plugin.h5", "x", None, shape=(4, 4), dtype="f4", compression=32015, allow_unknown_filter=True
    )
    write_packed("holes.nc", np.where(X[7, 0] == X, 117.5, X)[7:])
    np.save("nan.npy", np.where(np.arange(9000)[:, None] == 8765, np.nan, np.ones(4)))
    np.savetxt("table.csv", X, delimiter=",")
    for name, cause in {
        "virtual.h5": "smaller than the mapped region",
        "plugin.h5": "filter 32015 (Zstandard)",
        "holes.nc": "missing values",
        "nan.npy": "first in row 8765",
        "table.csv": "text tables",
    }.items():
        output = run_command(f"learn {name} -o d.h5 --atoms 2 --samples 20", fails=True)
        assert cause in output
        assert "damaged" not in output
    exec(output.split('"')[1])
    np.testing.assert_array_equal(np.load("table.npy"), X)


@pytest.mark.skipif(os.name != "posix", reason="uses flock")
def test_encode_works_without_file_locks_or_directory_fsync(run_command, X, D, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def fail_directory_fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    expected = sd.omp(X, D, n_nonzero=16).codes
    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr("os.fsync", fail_directory_fsync)
    np.save("x.npy", X)
    sd.encode_file("x.npy", "c.h5", D, n_nonzero=10**21)
    np.testing.assert_allclose(sd.load_codes("c.h5") @ D, expected @ D, atol=1e-6)
    assert sorted(os.listdir()) == ["c.h5", "x.npy"]


def test_file_that_is_open_without_a_lock_is_not_damaged(run_command, X, D):
    write_dataset("x.h5", "x", X)
    with h5py.File("x.h5", locking=False):
        assert sd.encode_file("x.h5", "c.h5", D, 20).n_signals == len(X)
