"""Valid inputs are read exactly, and invalid inputs are rejected quickly, without a library's error text."""

import gzip
import io
import os
import struct
import zipfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from scipy.io import netcdf_file, wavfile

import sparsedict as sd
from sparsedict.io.arrays import StoredArray, is_array_file
from sparsedict.io.lazy import load_array
from sparsedict.io.listing import find_series_files
from sparsedict.io.reading import read_series
from sparsedict.io.series import Series
from sparsedict.io.writing import write_series

pytestmark = pytest.mark.usefixtures("run_command")


def read_values(name):
    if is_array_file(Path(name)):
        return StoredArray.from_file(name)[()]
    return load_array(read_series(Path(name))[0].data)


def test_listing_follows_links_once_and_prefers_real_names():
    for name in ("photos/day1/a.png", "archive/b.png", "unrelated.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    links = {
        "photos/day2": "../archive",
        "photos/alias": "day1",
        "photos/up": "..",
        "archive/back": "../photos",
    }
    for link, target in links.items():
        os.symlink(target, link)
    assert [file.name for file in find_series_files("photos")] == ["day1/a.png", "day2/b.png"]


@pytest.mark.parametrize("declared_size", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_piped_wav_is_read(rng, declared_size):
    samples = rng.integers(-999, 999, (50, 3), np.int16)
    wavfile.write(buffer := io.BytesIO(), 8000, samples)
    content = bytearray(buffer.getvalue())
    for offset in (4, 40):
        struct.pack_into("<I", content, offset, declared_size)
    Path("a.wav").write_bytes(content)
    np.testing.assert_array_equal(read_values("a.wav"), samples)


@pytest.mark.parametrize(
    ("dtype", "attributes", "missing_indices"),
    [
        ("i1", {"missing_value": np.int16(-9999)}, []),
        ("i2", {"missing_value": np.float32("nan")}, []),
        ("i2", {"missing_value": np.float32(1e20)}, []),
        ("i2", {"missing_value": np.float32(1.5)}, []),
        ("f4", {"missing_value": np.float64(1e-60)}, []),
        ("i2", {"missing_value": np.array([1e20, 9])}, [3]),
        ("i1", {"_FillValue": np.int16(241), "_Unsigned": "true"}, [2]),
    ],
)
def test_only_representable_sentinels_mask_values(dtype, attributes, missing_indices):
    values = np.array([0, 1, -15, 9], dtype)
    with h5py.File("v4.nc", "w") as hdf5_file, netcdf_file("v3.nc", "w") as netcdf3_file:
        hdf5_file.create_dataset("v", data=values).attrs.update(attributes)
        netcdf3_file.createDimension("n", 4)
        variable = netcdf3_file.createVariable("v", values.dtype, ("n",))
        variable[:] = values
        variable._attributes.update(attributes)
    for name in ("v3.nc", "v4.nc"):
        assert np.flatnonzero(np.isnan(read_values(name))).tolist() == missing_indices


def test_large_offsets_do_not_round_away_detail():
    detail = np.arange(64, dtype=np.int16).reshape(8, 8)
    image = nibabel.Nifti1Image(detail, np.eye(4))
    image.header.set_slope_inter(0.25, 2**26)
    image.to_filename("a.nii")
    with h5py.File("a.nc", "w") as file:
        file.create_dataset("v", data=detail).attrs.update(
            scale_factor=np.float32(0.25), add_offset=np.float32(2**26)
        )
    for name in ("a.nii", "a.nc"):
        np.testing.assert_array_equal(read_values(name) - 2**26, detail / 4)
    for tags in ([], [(42113, "s", 0, str(10**9))]):
        tifffile.imwrite("a.tif", detail.astype(np.int32) + 10**9, extratags=tags)
        patches = sd.sample_patches("a.tif", 2, 20, random_state=0)
        assert np.unique(patches - patches[:, :1], axis=0).tolist() == [[0, 1, 8, 9]]


def test_partly_written_dataset_is_valid():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**6, 64), "f4", chunks=(8, 64), fillvalue=7)[:8] = 1
    assert StoredArray.from_file("a.h5")[(slice(7, 9), slice(0, 1))].tolist() == [[1], [7]]


def write_huge_nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    header["vox_offset"] = 352
    content = header.binaryblock + bytes(100)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_huge_numpy(path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**4, 10**4)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    path.write_bytes(buffer.getvalue())
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", buffer.getvalue())


def write_huge_envi(path):
    path.write_text(
        "ENVI\nsamples=99999\nlines=99999\nbands=999\ndata type=4\nbyte order=0\ninterleave=bsq\n"
    )
    path.with_suffix(".img").write_bytes(bytes(8))


def write_huge_virtual_dataset(path):
    layout = h5py.VirtualLayout((10**12, 4), "f4")
    layout[:4] = h5py.VirtualSource("source.h5", "x", (4, 4))
    with h5py.File("source.h5", "w") as source, h5py.File(path, "w") as file:
        source["x"] = np.ones((4, 4))
        file.create_virtual_dataset("x", layout)


def write_huge_ome(path):
    tifffile.imwrite(path, np.zeros((2, 8, 8), np.uint8), metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="2"', 'SizeZ="2000000000"').encode())


def write_huge_tiff(path):
    tifffile.imwrite(path, np.zeros((8, 8), np.uint8), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["ImageLength"].overwrite(10**7)


HUGE_FILE_WRITERS = {
    "huge.tif": write_huge_tiff,
    "huge.nii": write_huge_nifti,
    "huge.nii.gz": write_huge_nifti,
    "huge.npy": write_huge_numpy,
    "huge.npz": write_huge_numpy,
    "huge.hdr": write_huge_envi,
    "huge.h5": write_huge_virtual_dataset,
    "huge.ome.tif": write_huge_ome,
}


@pytest.mark.parametrize("name", HUGE_FILE_WRITERS)
def test_impossible_size_is_rejected_from_the_header(run_command, name):
    HUGE_FILE_WRITERS[name](Path(name))
    output = run_command(f"info {name}", fails=True)
    assert "huge." in output
    assert "declare" in output


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".tif", ".nii", ".nii.gz", ".wav", ".h5", ".npy", ".npz", ".mat", ".nc"]
)
@pytest.mark.parametrize("size", [3, 30, 1000])
def test_truncation_error_has_no_library_text(rng, suffix, size):
    path, values = Path(f"a{suffix}"), rng.integers(0, 256, (64, 64), np.uint8)
    if suffix == ".nc":
        with netcdf_file(path, "w") as file:
            file.createDimension("n", 64)
            file.createVariable("v", "f", ("n", "n"))[:] = values
    else:
        write_series(path, [Series(values, "YX", {"sample_rate": 8000})], overwrite=False)
    os.truncate(path, size)
    with pytest.raises(sd.FileFormatError, match=path.name) as error_info:
        read_values(path)
    cause = error_info.value.__cause__
    assert (
        cause is None
        or type(cause).__module__.startswith("sparsedict")
        or str(cause) not in str(error_info.value)
    )
