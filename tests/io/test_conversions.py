"""A conversion keeps the axes, the spacing, the variable name and the header, or is rejected."""

from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile
from PIL import Image
from scipy.io import netcdf_file, wavfile
from spectral.io import envi

import sparsedict as sd
from sparsedict.io.arrays import StoredArray, is_array_file
from sparsedict.io.derived import make_derived_series
from sparsedict.io.lazy import load_array
from sparsedict.io.reading import read_series
from sparsedict.io.series import Series
from sparsedict.io.spacing import get_spacing
from sparsedict.io.writing import check_writable, write_series

pytestmark = pytest.mark.usefixtures("run_command")
STACK = np.random.default_rng(0).integers(0, 999, (2, 5, 8, 9), np.int16)
STEPS = {"T": (3.0, "s"), "Z": (2.0, "um"), "Y": (0.5, "um"), "X": (0.25, "um")}


def read_file(name, axes=""):
    if is_array_file(Path(name)):
        array = StoredArray.from_file(name)
        return array.as_series(axes or array.axes)
    return read_series(Path(name))[0]


def convert_file(source, target, axes=""):
    write_series(target, [read_file(source, axes)], overwrite=False)
    return target


def write_imagej(path):
    metadata = {"axes": "TZYX", "unit": "micron", "spacing": 2, "finterval": 3}
    tifffile.imwrite(
        path, STACK.astype("u2"), imagej=True, byteorder=">", resolution=(4, 2), metadata=metadata
    )


def write_ome(path):
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2}
    tifffile.imwrite(path, STACK, metadata={"axes": "TZYX", "TimeIncrement": 3} | sizes)


def write_nifti(path):
    image = nibabel.Nifti1Image(STACK.T.astype("f4"), np.eye(4))
    image.header.set_zooms((0.25, 0.5, 2, 3))
    image.header.set_xyzt_units("micron", "sec")
    image.to_filename(path)


def write_netcdf3(path):
    with netcdf_file(path, "w") as file:
        file.title = "survey"
        for name, length, (step, unit) in zip(
            ("time", "z", "y", "x"), STACK.shape, STEPS.values(), strict=True
        ):
            file.createDimension(name, None if name == "time" else length)
            coordinate = file.createVariable(name, "d", (name,))
            coordinate[:], coordinate.units = 10 + step * np.arange(length), unit
        variable = file.createVariable("heat", "h", ("time", "z", "y", "x"))
        variable[:] = 2 * STACK - 10
        variable.scale_factor, variable.add_offset, variable.units = 0.5, 5.0, "K"
        variable._FillValue = np.int16(-999)


WRITERS = {"a.tif": write_imagej, "a.ome.tif": write_ome, "a.nii": write_nifti, "a.nc": write_netcdf3}


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii.gz", ".h5", ".nc", ".npz", ".mat"])
@pytest.mark.parametrize("source", WRITERS)
def test_conversion_keeps_axes_and_spacing(source, suffix):
    WRITERS[source](source)
    series = read_file(convert_file(source, f"b{suffix}"))
    np.testing.assert_array_equal(load_array(series.reorder_axes("TZYX").data), STACK)
    for letter, (value, unit) in STEPS.items():
        assert get_spacing(series)[letter].convert_to(unit) == pytest.approx(value)


def test_other_readers_see_converted_axes_and_spacing():
    write_imagej("a.tif")
    header = nibabel.load(convert_file("a.tif", "b.nii")).header
    assert (header.get_data_shape(), header.get_zooms()) == ((9, 8, 5, 2), (0.25, 0.5, 2, 3))
    assert header.get_xyzt_units() == ("micron", "sec")
    with tifffile.TiffFile(convert_file("b.nii", "c.tif")) as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("TZYX", (4, 2))
        assert [file.imagej_metadata[key] for key in ("unit", "spacing", "finterval")] == ["um", 2, 3]
    with tifffile.TiffFile(convert_file("a.tif", "d.ome.tif")) as file:
        assert (file.series[0].kind, file.is_imagej) == ("ome", False)


def test_nifti_slice_becomes_an_upright_image_and_rgb_becomes_a_vector(rng):
    pixels = rng.integers(0, 256, (6, 7, 3), np.uint8)
    Image.fromarray(pixels).save("rgb.png")
    assert nibabel.load(convert_file("rgb.png", "rgb.nii")).shape == (7, 6, 1, 1, 3)
    np.testing.assert_array_equal(sd.read_image(convert_file("rgb.nii", "back.png")), pixels)
    image = nibabel.Nifti1Image(pixels[..., 0].T, np.diag([0.5, 2, 1, 1]))
    image.header.set_xyzt_units("mm")
    image.to_filename("a.nii")
    with Image.open(convert_file("a.nii", "a.png")) as png:
        np.testing.assert_array_equal(png, pixels[..., 0])
        assert png.info["dpi"] == pytest.approx((50.8, 12.7))
    for name in ("a.jpg", "a.webp"):
        with pytest.raises(ValueError, match=r"cannot hold the spacing X 0\.5 mm, Y 2 mm"):
            convert_file("a.nii", name)


@pytest.mark.parametrize(
    ("name", "shape", "axes", "metadata", "loss"),
    [
        ("a.nii", (2, 4, 5), "IYX", {}, "axes IYX"),
        ("a.ome.tif", (2, 4, 5), "NYX", {}, "axes NYX"),
        ("a.nii", (4, 5), "YX", {"spacing": [[0.1, "degree"]] * 2}, "the spacing"),
        ("a.hdr", (2, 4, 5), "ZYX", {}, "axes ZYX"),
        ("a.pgm", (4, 5, 3), "YXS", {}, "3 band"),
        ("a.ppm", (4, 5), "YX", {}, "1 band"),
        ("a.pbm", (4, 5), "YX", {}, "more than two gray levels"),
        ("a.webp", (1, 20000), "YX", {}, "a side of more than"),
        ("a.mat", (4, 5), "YX", {"variable": "_hidden"}, "the variable name"),
        ("a.wav", (4, 5), "YX", {}, "values that have no sample rate"),
    ],
)
def test_lossy_format_is_rejected(name, shape, axes, metadata, loss):
    with pytest.raises(ValueError, match=f"cannot hold {loss}"):
        check_writable(name, [Series(np.zeros(shape, np.uint8), axes, metadata)])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.nii", "a.hdr", "a.h5", "a.nc", "a.npy", "a.mat"])
def test_existing_output_is_not_replaced_without_overwrite(name):
    Path(name).write_text("original")
    with pytest.raises(FileExistsError):
        write_series(name, [Series(np.zeros((4, 5), np.uint8), "YX")], overwrite=False)
    assert Path(name).read_text() == "original"


def test_npy_output_is_rejected_if_it_would_lose_voxel_spacing():
    write_nifti("a.nii")
    with pytest.raises(ValueError, match=r"a\.npy cannot hold the spacing X 0\.25 um.*; use \.npz"):
        convert_file("a.nii", "a.npy")
    assert not Path("a.npy").exists()


def test_variable_name_survives_every_container():
    scipy.io.savemat("0.mat", {"heat": STACK})
    source = "0.mat"
    for target in ("1.h5", "2.npz", "3.nc", "4.mat"):
        source = convert_file(source, target, "TZYX")
        assert StoredArray.from_file(target).dataset == "heat"


def test_matlab_v73_array_keeps_its_orientation():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"] = STACK.T
        file["x"].attrs["MATLAB_class"] = np.bytes_("int16")
    np.testing.assert_array_equal(
        scipy.io.loadmat(convert_file("a.mat", "b.mat", "XYZT"), spmatrix=False)["x"], STACK
    )


def test_sample_rate_survives_hdf5():
    wavfile.write("a.wav", 44100, STACK.reshape(-1, 2))
    sample_rate, samples = wavfile.read(convert_file(convert_file("a.wav", "b.h5"), "c.wav"))
    assert sample_rate == 44100
    np.testing.assert_array_equal(samples, STACK.reshape(-1, 2))


def test_wav_tags_survive(rng):
    samples, tags = rng.integers(0, 256, 51, np.uint8), b"LIST\x12\0\0\0INFOINAM\6\0\0\0title\0"
    wavfile.write("a.wav", 8000, samples)
    content = Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(
        b"RIFF" + (len(content) + len(tags) - 8).to_bytes(4, "little") + content[8:36] + tags + content[36:]
    )
    content = Path(convert_file("a.wav", "b.wav")).read_bytes()
    assert (content[-len(tags) :], int.from_bytes(content[4:8], "little")) == (tags, len(content) - 8)
    np.testing.assert_array_equal(wavfile.read("b.wav")[1], samples)
    assert Path(convert_file("b.wav", "c.wav")).read_bytes() == content


@pytest.mark.parametrize(("pixels_per_cm", "is_calibrated"), [(118, False), (20000, True)])
def test_print_resolution_is_not_a_calibration(pixels_per_cm, is_calibrated):
    tifffile.imwrite("a.tif", STACK[0, 0], resolution=(pixels_per_cm,) * 2, resolutionunit="centimeter")
    assert bool(get_spacing(read_file("a.tif"))) == is_calibrated
    zooms = nibabel.load(convert_file("a.tif", "a.nii")).header.get_zooms()
    assert zooms == pytest.approx((10 / pixels_per_cm,) * 2)


def test_hdf5_attributes_survive_denoising(run_command):
    with h5py.File("a.h5", "w") as file:
        file["scan/raw"] = STACK[0]
        file["scan/raw"].attrs.update(element_size_um=[2, 0.5, 0.25], note="é", preview=STACK[0])
        file["scan"].attrs["operator"], file.attrs["year"] = "A", 2020
    run_command("denoise a.h5 --sigma 0 -o b.h5")
    with h5py.File("b.h5") as file:
        assert (file.attrs["year"], file["scan"].attrs["operator"]) == (2020, "A")
        np.testing.assert_equal(
            dict(file["scan/raw"].attrs), {"element_size_um": [2, 0.5, 0.25], "note": "é"}
        )
        np.testing.assert_array_equal(file["signals"], STACK[0])
    assert nibabel.load(convert_file("b.h5", "c.nii", "ZYX")).header.get_zooms() == (0.25, 0.5, 2)


def test_netcdf3_round_trips_through_the_commands(run_command):
    write_netcdf3("a.nc")
    assert "heat" in run_command("info a.nc")
    run_command("denoise a.nc --sigma 0 -o b.nc")
    sd.encode_file("a.nc", "c.h5", np.eye(4), patch_size=2, n_nonzero=4)
    for name in ("b.nc", *sd.decode_file("c.h5", "decoded")):
        with netcdf_file(name, mmap=False) as actual, netcdf_file("a.nc", mmap=False) as expected:
            assert (actual.title, actual.dimensions) == (b"survey", expected.dimensions)
            for key, variable in expected.variables.items():
                np.testing.assert_array_equal(actual.variables[key].data, variable.data, strict=True)
                np.testing.assert_equal(actual.variables[key]._attributes, variable._attributes)


@pytest.mark.parametrize("name", ["a.nc", "a.nii"])
def test_reported_error_includes_the_quantization_of_packed_outputs(name):
    levels = STACK[0, 0] % 3
    with h5py.File("a.nc", "w") as file:
        file.create_dataset("v", data=levels).attrs.update(scale_factor=0.1, add_offset=7.0)
    image = nibabel.Nifti1Image(levels, np.eye(4))
    image.header.set_slope_inter(0.1, 7)
    image.to_filename("a.nii")
    summary = sd.encode_file(name, "c.h5", np.eye(4), patch_size=2, n_nonzero=1)
    (path,) = sd.decode_file("c.h5", "decoded")
    errors = load_array(read_file(path, "YX").data) - load_array(read_file(name, "YX").data)
    assert summary.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


def test_netcdf4_keeps_its_coordinates():
    write_ome("a.ome.tif")
    with h5py.File(convert_file(convert_file("a.ome.tif", "b.nc"), "c.nc")) as file:
        assert [dimension[0].name for dimension in file["signals"].dims] == ["/time", "/z", "/y", "/x"]
        assert (file["z"][1], file["z"].attrs["units"]) == (2, "um")


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
def test_envi_round_trips_through_the_commands(run_command, interleave):
    cube = STACK.reshape(10, 8, 9)
    fields = {"wavelength": list(range(400, 409)), "map info": ["UTM", 1, 1, 5e5, 4e6, 30, 20, 33, "North"]}
    Path("cubes").mkdir()
    envi.save_image("cubes/a.hdr", cube, interleave=interleave, byteorder=1, metadata=fields)
    Path("cubes/radiance.hdr").write_text("#?RADIANCE")
    run_command("denoise cubes --sigma 0 -o denoised")
    assert "also an input" in run_command(
        "denoise cubes/a.hdr --sigma 0 -o cubes/a.img.hdr --overwrite", fails=True
    )
    sd.encode_file("cubes/a.hdr", "c.h5", np.eye(9), n_nonzero=9)
    for path in (Path("denoised/a.hdr"), *sd.decode_file("c.h5", "decoded")[-1:]):
        assert envi.read_envi_header(str(path)) == envi.read_envi_header("cubes/a.hdr")
        assert path.with_suffix(".img").read_bytes() == Path("cubes/a.img").read_bytes()
    np.testing.assert_array_equal(np.load(convert_file("cubes/a.hdr", "a.npy")), cube)
    sd.decode_file("c.h5", "maps.hdr", maps=True)
    assert envi.read_envi_header("maps.hdr").keys() & fields.keys() == {"map info"}


@pytest.mark.parametrize("source", WRITERS)
def test_derived_series_keeps_the_spacing(source):
    WRITERS[source](source)
    target = f"maps{source[1:]}"
    write_series(target, [make_derived_series(read_file(source), 3, np.float32)], overwrite=False)
    series = read_file(target, "TZYXC")
    assert (series.shape[series.axes.index("Z")], len(series.bands)) == (5, 3)
    assert get_spacing(series)["Z"].convert_to("um") == pytest.approx(2)
