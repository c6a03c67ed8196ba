"""Header fields that must survive: WAV formats, ENVI text, and the spacing in older codes files."""

import dataclasses
import struct
import wave
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from sparsedict.io.lazy import load_array
from sparsedict.io.listing import find_series_files
from sparsedict.io.reading import read_series
from sparsedict.io.sampling import sample_file_patches
from sparsedict.io.spacing import get_spacing
from sparsedict.io.writing import write_series
from sparsedict.jobs.inputs import find_inputs

ENVI_HEADER = b"ENVI\nsamples = 4\nlines = 3\nbands = 1\ndata type = 2\ninterleave = bsq\nbyte order = 0\n"


def write_cube(directory, header):
    np.arange(12, dtype="<i2").tofile(directory / "cube.img")
    (path := directory / "cube.hdr").write_bytes(header)
    return path


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_envi_text_survives_in_any_encoding(tmp_path, prefix, encoding):
    field = "wavelength units = µm, 50%41".encode(encoding)
    all_series = read_series(write_cube(tmp_path, prefix + ENVI_HEADER + field))
    assert_array_equal(load_array(all_series[0].data).ravel(), np.arange(12))
    write_series(tmp_path / "copy.hdr", all_series, overwrite=False)
    assert field in (tmp_path / "copy.hdr").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"byte order = 2", "'byte order' has the unsupported value '2'"),
        (b"data type = 99", "'data type' has the unsupported value '99'"),
        (b"samples = 4.5", "'samples' has the unsupported value '4.5'"),
        (b"major frame offsets = {2, 0}", "'major frame offsets' is not supported"),
        (b"wavelength = {1, 2", "does not end with '}'"),
    ],
)
def test_invalid_envi_header_is_listed_and_reported(tmp_path, line, message):
    path = write_cube(tmp_path, ENVI_HEADER + line)
    assert [file.path for file in find_series_files(tmp_path)] == [path]
    with pytest.raises(ValueError, match=message):
        read_series(path)


def test_envi_sidecar_of_tiff_is_skipped(tmp_path):
    tifffile.imwrite(tmp_path / "scene.tif", np.zeros((3, 4), np.int16))
    (tmp_path / "scene.tif.hdr").write_bytes(ENVI_HEADER + b"file type = TIFF")
    assert [file.name for file in find_series_files(tmp_path)] == ["scene.tif"]


def test_24_bit_wav_is_written_unchanged(tmp_path, rng):
    with wave.open(str(path := tmp_path / "input.wav"), "wb") as file:
        file.setparams((2, 3, 8000, 0, "NONE", ""))
        file.writeframes(rng.bytes(6 * 101))
    (series,) = read_series(path)
    write_series(tmp_path / "output.wav", [series], overwrite=False)
    assert (tmp_path / "output.wav").read_bytes() == path.read_bytes()
    assert_array_equal(series.cast_to_stored(np.array([200.0, 1e10, -1e10])), [256, 2**31 - 256, -(2**31)])


def test_large_wav_is_written_as_rf64(tmp_path, monkeypatch):
    samples = np.arange(9000, dtype=np.float32)
    np.savez(tmp_path / "x.npz", x=samples, x_axes="T", x_spacing=[0.01], x_spacing_units="s")
    all_series = find_inputs(tmp_path / "x.npz", axes="T").sources[0].read_all_series()
    monkeypatch.setattr("sparsedict.io.wav._MAX_CHUNK_SIZE", 30_000)
    write_series(path := tmp_path / "x.wav", all_series, overwrite=False)
    assert struct.unpack_from("<4s16xQ", path.read_bytes()) == (b"RF64", path.stat().st_size - 8)
    assert_array_equal(load_array(read_series(path)[0].data), samples)


@pytest.mark.parametrize("name", ["imagej.tif", "x.ome.tif", "x.nii"])
def test_spacing_is_derived_from_stored_header(tmp_path, name):
    path, volume = tmp_path / name, np.zeros((5, 6, 7), np.uint16)
    if name == "x.nii":
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([0.5, 2, 3, 1])), path)
    elif name == "imagej.tif":
        metadata = {"axes": "ZYX", "unit": "um", "spacing": 3}
        tifffile.imwrite(path, volume, imagej=True, resolution=(2, 0.5), metadata=metadata)
    else:
        sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 2, "PhysicalSizeZ": 3}
        tifffile.imwrite(path, volume, metadata={"axes": "ZYX"} | sizes)
    (series,) = read_series(path)
    old_metadata = {key: value for key, value in series.metadata.items() if key != "spacing"}
    write_series(tmp_path / "x.h5", [dataclasses.replace(series, metadata=old_metadata)], overwrite=False)
    output_series = find_inputs(tmp_path / "x.h5", axes=series.axes).sources[0].read_all_series()[0]
    steps = {letter: step.value for letter, step in get_spacing(output_series).items()}
    assert steps == {"X": 0.5, "Y": 2, "Z": 3}


def test_sampling_removes_offset_of_64_bit_integers(tmp_path, rng):
    image = 2**62 + np.arange(4).reshape(2, 2)
    image[0, 0] = -1
    tifffile.imwrite(path := tmp_path / "x.tif", image, extratags=[(42113, "s", 0, "-1", True)])
    patches = sample_file_patches(
        [path], read_series, (2, 2), 1, None, rng, 1, required_paths=[path], remove_offsets=True
    )
    assert_array_equal(patches, [[np.nan, 0, 1, 2]])


def test_inpaint_rejects_mask_that_fits_both_axis_orders(run_command, rng):
    image = rng.random((20, 20), np.float32)
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), "image.nii")
    mask = np.zeros(image.shape, bool)
    mask[3, 5:9] = True
    Image.fromarray(mask).save("mask.png")
    assert "both orders fit" in run_command("inpaint image.nii --mask mask.png -o out.nii", fails=True)
    np.save("mask.npy", mask)
    run_command("inpaint image.nii --mask mask.npy -o out.nii")
    assert_array_equal(nibabel.load("out.nii").get_fdata() != image, mask)


def test_directory_output_with_file_extension_is_rejected(run_command):
    Path("images").mkdir()
    Image.new("L", (16, 16)).save("images/a.png")
    assert "would be a directory" in run_command("denoise images -o result.png", fails=True)
