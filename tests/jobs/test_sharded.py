"""Directories of shards: writing, reading, merging and replacing them."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.sparse import csr_array, vstack

import sparsedict as sd
from sparsedict.jobs import encode_context, patch_coding, tasks
from sparsedict.jobs.examples import read_signals

ENCODE = "encode x.npy -d d.h5"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(encode_context, "_MAX_BLOCK_VALUES", 1)


@pytest.fixture
def encoded_matrix(run_command, small_blocks, patches):
    """Encode a matrix as five shards in `codes`, and as `codes.h5`."""
    np.save("x.npy", patches[:600])
    sd.save("d.h5", sd.Dictionary(patches[600:640], alpha=0.1))
    assert (
        run_command(f"{ENCODE} -o codes --sharded").split(":")[1]
        == run_command(f"{ENCODE} -o codes.h5").split(":")[1]
    )
    assert sorted(os.listdir("codes")) == ["index.h5", *(f"shard-0000{index}.h5" for index in range(5))]


def load_codes_and_details(path, rows=None):
    return sd.load_codes(path, rows).toarray(), sd.load_details(path, rows)


def test_moved_shard_directory_matches_single_file(encoded_matrix, run_command):
    Path("else where").mkdir()
    Path("codes").rename(moved_path := "else where/renamed")
    for rows in (None, slice(127, 129), slice(128, 256), slice(500, 3, -9), slice(9, 2), slice(600, None)):
        np.testing.assert_equal(
            load_codes_and_details(moved_path, rows), load_codes_and_details("codes.h5", rows)
        )
    assert run_command("info", moved_path).splitlines()[-1] == run_command("info codes.h5").splitlines()[-1]
    run_command("merge -o merged.h5", moved_path)
    np.testing.assert_equal(load_codes_and_details("merged.h5"), load_codes_and_details("codes.h5"))
    with h5py.File(sd.decode_file(moved_path, "decoded.h5")[0]) as file:
        np.testing.assert_allclose(
            file["signals"], sd.load_codes(moved_path) @ sd.load(moved_path).atoms, atol=1e-6
        )
    run_command("plot -o codes.png", moved_path)
    run_command("encode x.npy -o again.h5 -d", moved_path)
    assert not Path("codes.partial").exists()


def test_shard_is_a_standalone_codes_file(encoded_matrix):
    shard_codes = []
    for path in sorted(Path("codes").glob("shard-*.h5")):
        with h5py.File(path) as file:
            group = file["codes"]
            shard_codes.append(
                csr_array((group["data"], group["indices"], group["indptr"]), group.attrs["shape"])
            )
            np.testing.assert_array_equal(file["dictionary/atoms"], sd.load("d.h5").atoms)
    assert (vstack(shard_codes) != sd.load_codes("codes.h5")).nnz == 0
    np.testing.assert_equal(
        load_codes_and_details("codes/shard-00001.h5"), load_codes_and_details("codes.h5", slice(128, 256))
    )


def test_large_dictionary_is_stored_only_in_index(encoded_matrix, run_command, monkeypatch):
    monkeypatch.setattr("sparsedict.storage.shards._SMALL_MODEL_BYTES", 0)
    run_command(f"{ENCODE} -o lean --sharded --nonzero 1")
    assert sd.load_codes("lean/shard-00000.h5").nnz == 128
    assert sd.load("lean").n_atoms == 40
    with pytest.raises(sd.FileFormatError, match="specify its directory"):
        sd.load("lean/shard-00000.h5")


def modify_coefficient(path):
    with h5py.File(path, "r+") as file:  # HDF5's checksums remain valid.
        file["codes/data"][0] += 1


@pytest.mark.parametrize(
    "corrupt_shard",
    [
        Path.unlink,
        modify_coefficient,
        lambda path: os.truncate(path, 999),
        lambda path: shutil.copy("codes/shard-00001.h5", path),
    ],
    ids=["missing", "altered", "truncated", "swapped"],
)
def test_readers_report_corrupt_shard(encoded_matrix, run_command, corrupt_shard):
    corrupt_shard(Path("codes/shard-00002.h5"))
    for load_function in (sd.load_codes, sd.load_details, sd.pool_codes, sd.top_signals):
        with pytest.raises(sd.FileFormatError, match=r"shard-00002\.h5"):
            load_function("codes")
    for command_line in ("info codes", "merge codes -o out.h5", "decode codes -o out.h5"):
        assert "shard-00002.h5" in run_command(command_line, fails=True)
    assert not Path("out.h5").exists()
    np.testing.assert_equal(
        load_codes_and_details("codes", slice(256)), load_codes_and_details("codes.h5", slice(256))
    )


def test_overwrite_replaces_only_directories_of_shards(encoded_matrix, run_command):
    assert "--overwrite" in run_command(f"{ENCODE} -o codes --sharded", fails=True)
    assert "is a directory" in run_command(f"{ENCODE} -o codes --overwrite", fails=True)
    assert "is a file" in run_command(f"{ENCODE} -o codes.h5 --sharded --overwrite", fails=True)
    assert "contains an input" in run_command(
        "encode x.npy -d codes -o codes --sharded --overwrite", fails=True
    )
    for command in ("merge", "decode"):
        assert "also an input" in run_command(
            f"{command} codes -o codes/shard-00003.h5 --overwrite", fails=True
        )
    with pytest.raises(FileExistsError, match="contains codes"):
        sd.save("codes/index.h5", sd.load("d.h5"))
    Path("codes/notes.txt").write_text("mine")
    assert "notes.txt" in run_command(f"{ENCODE} -o codes --sharded --overwrite", fails=True)
    Path("codes/notes.txt").unlink()
    np.save("x.npy", np.load("x.npy")[:50])
    run_command(f"{ENCODE} -o codes --sharded --overwrite")
    assert sorted(os.listdir("codes")) == ["index.h5", "shard-00000.h5"]
    Path("empty").mkdir()
    assert "has no index.h5" in run_command("info empty", fails=True)
    run_command("encode x.npy x.npy -d d.h5 -o empty --sharded")
    np.testing.assert_array_equal(
        load_codes_and_details("empty")[0], np.tile(load_codes_and_details("codes")[0], (2, 1))
    )


@pytest.mark.parametrize("last_renamed", ["shard-00003.h5", "index.h5", "replaced", "codes"])
def test_kill_during_publication_keeps_old_output_and_shards(
    encoded_matrix, run_command, monkeypatch, last_renamed
):
    def rename_and_interrupt(source, target, replace=os.replace):
        replace(source, target)
        if Path(target).name == last_renamed and not Path("job snapshot").exists():
            shutil.copytree("codes.partial", "job snapshot")  # The state that SIGKILL would leave.
            if Path("codes").exists():
                shutil.copytree("codes", "codes snapshot")
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", rename_and_interrupt)
        patch.setattr(os, "rename", rename_and_interrupt)
        run_command(f"{ENCODE} -o codes --sharded --overwrite", fails=True)
    np.testing.assert_equal(load_codes_and_details("codes"), load_codes_and_details("codes.h5"))
    for name, snapshot in (("codes.partial", "job snapshot"), ("codes", "codes snapshot")):
        shutil.rmtree(name, ignore_errors=True)
        if Path(snapshot).exists():
            Path(snapshot).rename(name)
    if last_renamed != "codes":
        monkeypatch.delattr(tasks.RowsTask, "write_codes")  # Encoding anything again would fail.
    run_command(f"{ENCODE} -o codes --sharded --overwrite")
    np.testing.assert_equal(load_codes_and_details("codes"), load_codes_and_details("codes.h5"))
    assert not Path("codes.partial").exists()


def test_images_that_span_shards_keep_alpha_and_missing_values(run_command, small_blocks, rng, monkeypatch):
    monkeypatch.setattr("sparsedict.io.series.IN_MEMORY_BYTES", 0)
    Path("in").mkdir()
    volume = rng.integers(1, 256, (40, 16, 16, 2), np.uint8)
    volume[7:30, 3:6, :, 0] = 0
    tags = [(42113, "s", 0, "0", True)]  # The GDAL_NODATA tag.
    tifffile.imwrite(
        "in/v.tif",
        volume,
        photometric="minisblack",
        extrasamples=[2],
        extratags=tags,
        metadata={"axes": "ZYXS"},
    )
    D = sd.Dictionary(np.eye(8), n_nonzero=8, preprocessing=sd.Preprocessing((2, 2, 2)))
    assert sd.encode_file("in", "codes", D, sharded=True) == sd.encode_file("in", "codes.h5", D)
    assert len(os.listdir("codes")) > 3
    np.testing.assert_equal(load_codes_and_details("codes"), load_codes_and_details("codes.h5"))
    np.testing.assert_array_equal(tifffile.imread(sd.decode_file("codes", "decoded")[0]), volume)
    assert "only part of v.tif" in run_command("decode codes/shard-00001.h5 -o part", fails=True)


@pytest.fixture
def thumbnails(run_command, rng):
    """Write small gray and color images of mixed shapes, with partly identical metadata."""
    Path("small").mkdir()
    for index in range(40):
        shape = [(12, 9), (8, 8, 3), (12, 9, 4)][index % 3]
        image = Image.fromarray(rng.integers(0, 256, shape, np.uint8))
        image.save(
            f"small/{index:02}.png", dpi=(100 + index % 4,) * 2, icc_profile=b"profile %d" % (index % 2)
        )
    sd.save("d.h5", sd.Dictionary(rng.standard_normal((80, 16))))


def test_batching_small_images_preserves_codes_and_metadata(thumbnails, monkeypatch):
    calls, encode = [], sd.Dictionary.encode_without_warning

    def count_and_encode(*arguments, **options):
        calls.append(1)
        return encode(*arguments, **options)

    monkeypatch.setattr(sd.Dictionary, "encode_without_warning", count_and_encode)
    batched = sd.encode_file("small", "batched", "d.h5", stride=3, sharded=True)
    assert len(calls) < 10
    monkeypatch.setattr(patch_coding, "_SLAB_BATCHES_PER_BLOCK", 1 << 30)
    unbatched = sd.encode_file("small", "unbatched.h5", "d.h5", stride=3)
    assert len(calls) > 90
    assert batched.rmse == pytest.approx(unbatched.rmse)
    np.testing.assert_allclose(
        load_codes_and_details("batched")[0], load_codes_and_details("unbatched.h5")[0], atol=1e-9
    )
    for name in ("input", "row", "position", "mean"):
        np.testing.assert_array_equal(sd.load_details("batched")[name], sd.load_details("unbatched.h5")[name])
    sd.merge_codes("batched", "merged.h5")
    for codes in ("batched", "merged.h5"):
        for path in sd.decode_file(codes, "decoded", overwrite=True)[::3]:
            with Image.open(path) as decoded, Image.open(f"small/{path.name}") as original:
                assert (decoded.info, decoded.mode) == (original.info, original.mode)


@pytest.mark.parametrize("sharded", [False, True])
def test_pooling_and_ranking_match_dense_references(run_command, small_blocks, rng, monkeypatch, sharded):
    monkeypatch.setattr("sparsedict.storage.codes_file._MAX_BLOCK_ROWS", 50)
    arrays = [rng.integers(-6, 7, (count, 5)) * [1.0, 1, 1, 1, 0] for count in (170, 1, 29, 100)]
    arrays[1][:] = [0, 0, 0, 0, 9]
    for index, array in enumerate(arrays):
        np.save(f"{index}.npy", array)
    sd.encode_file([f"{index}.npy" for index in range(4)], "codes", np.eye(5), 2.5, sharded=sharded)
    W = sd.load_codes("codes").toarray()
    inputs = sd.load_inputs("codes")
    assert inputs["stop"].tolist() == [170, 171, 200, 300]
    for how, pool in {"max": np.max, "mean": np.mean, "sum": np.sum, "count": np.count_nonzero}.items():
        expected = [pool(abs(block), axis=0) for block in np.split(W, inputs["start"][1:])]
        np.testing.assert_allclose(sd.pool_codes("codes", how), expected)
    rows, coefficients = sd.top_signals("codes", 70)
    order = np.argsort(-abs(W), axis=0, kind="stable")[:70]
    np.testing.assert_array_equal(coefficients.T, np.take_along_axis(W, order, axis=0))
    np.testing.assert_array_equal(rows, np.where(coefficients == 0, -1, order.T))
    np.testing.assert_array_equal(
        read_signals(Path("codes"), np.array([9, 2]), Path("0.npy")), arrays[0][[9, 2]]
    )
    with pytest.raises(ValueError, match="how"):
        sd.pool_codes("codes", "median")


def test_plot_top_signals_shows_source_patches(thumbnails, run_command):
    run_command("encode small -d d.h5 -o codes --sharded")
    rows, coefficients = (values[5] for values in sd.top_signals("codes", 3))
    details = sd.load_details("codes")
    figure = sd.plots.plot_top_signals("codes", 5, 3, source="small")
    for axes, row, coefficient in zip(figure.axes[1:], rows, coefficients, strict=True):
        plane, y, x = details["position"][row]
        patch = np.atleast_3d(Image.open(f"small/{details['input'][row]}"))[y : y + 4, x : x + 4, plane]
        patch = patch - patch.mean()
        np.testing.assert_allclose(axes.images[0].get_array()[..., 0], 0.5 + 0.5 * patch / abs(patch).max())
        assert axes.get_title() == f"row {row}\n{coefficient:+.3g}"
    run_command("plot codes -o top.png --atom 0,5 --top 2")
    assert "0 to 79" in run_command("plot codes -o other.png --atom 80", fails=True)
    assert "is not in the input" in run_command(
        "plot codes -o other.png --atom 5 --input small/00.png", fails=True
    )
