"""Metadata survives decode and denoise."""

from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

import sparsedict as sd

GEO_TAGS = [
    (33550, "d", 3, (30, 30, 0)),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633)),
]
GREEN_COLORMAP = np.outer([0, 1, 0], np.arange(256) * 257).astype(np.uint16)


@pytest.fixture(params=["decode", "denoise"])
def run_round_trip(request, run_command):
    """Return a function that passes a file through a command without changing its values."""

    def process_file(name, output=None):
        output = f"out/{output or name}"
        if request.param == "decode":
            sd.encode_file(name, "c.h5", np.eye(16), patch_size=4, n_nonzero=16, overwrite=True)
            run_command(f"decode c.h5 -o {output}")
        else:
            run_command(f"denoise {name} -o {output} --sigma 0")
        return output

    return process_file


def read_tiff_fields(path):
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        names = ("photometric", "extrasamples", "bitspersample", "colormap", "resolution", "resolutionunit")
        return {name: getattr(page, name) for name in names} | {
            "series": [(series.kind, series.axes, series.asarray()) for series in file.series],
            "imagej": file.imagej_metadata,
            "geo": file.geotiff_metadata,
            "artist": page.tags.valueof("Artist"),
        }


IMAGEJ_METADATA = {
    "axes": "ZCYX",
    "unit": "um",
    "spacing": 0.5,
    "Labels": list("abcdefgh"),
    "Ranges": (0.0, 9.0) * 2,
}
TIFF_CASES = {
    "hyperstack": (
        (4, 2, 9, 10),
        "u2",
        {"imagej": True, "byteorder": ">", "resolution": (8, 4), "metadata": IMAGEJ_METADATA},
    ),
    "one directory": ((6, 9, 10), "u2", {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}}),
    "display table": ((9, 10), "u1", {"imagej": True, "colormap": GREEN_COLORMAP}),
    "ramp palette": ((9, 10), "u1", {"photometric": "palette", "colormap": GREEN_COLORMAP}),
    "georeferenced": (
        (9, 10),
        "i2",
        {"byteorder": ">", "extratags": [*GEO_TAGS, (315, "s", 0, "A")], "compression": "lzw"},
    ),
    "infrared": ((9, 10, 4), "u2", {"photometric": "rgb", "extrasamples": [0]}),
    "premultiplied": ((9, 10, 5), "u1", {"photometric": "rgb", "extrasamples": [1, 0]}),
    "planar bands": ((7, 9, 10), "f4", {"photometric": "minisblack", "planarconfig": "separate"}),
    "12 bits, white is zero": ((9, 10), "u2", {"bitspersample": 12, "photometric": "miniswhite"}),
    "two OME images": (
        (2, 5, 9, 10),
        "u1",
        {"ome": True, "metadata": {"axes": "CZYX", "PhysicalSizeZ": 0.5}},
    ),
}


@pytest.mark.parametrize("case", TIFF_CASES)
def test_tiff_fields_survive(run_round_trip, rng, case):
    shape, dtype, options = TIFF_CASES[case]
    values = rng.integers(0, 256 if dtype == "u1" else 4096, shape).astype(dtype)
    tifffile.imwrite("a.tif", values, **options)
    if options.get("ome"):
        with tifffile.TiffWriter("a.tif", ome=True) as file:
            for image in (values, values[:, :, 1:]):
                file.write(image, metadata=options["metadata"])
    output = run_round_trip("a.tif", "b.tif")
    actual, expected = read_tiff_fields(output), read_tiff_fields("a.tif")
    for (*names, output_values), (*expected_names, expected_values) in zip(
        actual.pop("series"), expected.pop("series"), strict=True
    ):
        assert names == expected_names
        np.testing.assert_allclose(output_values, expected_values, atol=1e-3, strict=True)
    np.testing.assert_equal(actual, expected)
    assert ('PhysicalSizeZ="0.5"' in tifffile.tiffcomment(output)) == ("OME" in case)


def test_read_image_interprets_photometric_and_extra_samples(run_command, rng):
    sample_counts = rng.integers(0, 4096, (9, 10), np.uint16)
    tifffile.imwrite("white.tif", sample_counts, bitspersample=12, photometric="miniswhite")
    np.testing.assert_array_equal(sd.read_image("white.tif"), 4095 - sample_counts)
    tifffile.imwrite("green.tif", sample_counts.astype("u1"), photometric="palette", colormap=GREEN_COLORMAP)
    np.testing.assert_array_equal(sd.read_image("green.tif"), sample_counts.astype("u1"))
    tifffile.imwrite("bands.tif", np.dstack([sample_counts] * 4), photometric="rgb", extrasamples=[0])
    assert sd.read_image("bands.tif").shape == (9, 10, 4)
    tifffile.imwrite("a.tif", np.dstack([sample_counts] * 4), photometric="rgb", extrasamples=[1])
    sd.write_pages("b.tif", [page._replace(pixels=page.pixels // 2) for page in sd.read_pages("a.tif")])
    assert read_tiff_fields("b.tif")["extrasamples"] == (1,)


def test_truncated_imagej_stack_is_rejected(run_command, rng):
    tifffile.imwrite("a.tif", rng.integers(0, 99, (6, 32, 32), np.uint8), imagej=True, truncate=True)
    assert len(sd.read_pages("a.tif")) == 6
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-2000])
    with pytest.raises(sd.FileFormatError, match="truncated"):
        sd.read_pages("a.tif")


def test_tiff_mask_is_copied_and_overview_is_omitted(run_round_trip, rng):
    pixels = rng.integers(0, 256, (16, 18), np.uint8)
    with tifffile.TiffWriter("a.tif") as file:
        file.write(pixels, metadata=None)
        file.write(pixels > 50, photometric="mask", subfiletype=4, metadata=None)
        file.write(pixels[::2, ::2], subfiletype=1, metadata=None)
    assert len(sd.read_pages("a.tif")) == 1
    with tifffile.TiffFile(run_round_trip("a.tif")) as file:
        np.testing.assert_equal([page.asarray() for page in file.pages], [pixels, pixels > 50])


def test_pgm_keeps_its_counts_and_range(run_round_trip, rng):
    sample_counts = rng.integers(0, 1024, (9, 10), np.uint16)
    Path("a.pgm").write_bytes(b"P5 10 9 1023\n" + sample_counts.astype(">u2").tobytes())
    output = run_round_trip("a.pgm")
    assert Path(output).read_bytes().split()[3] == b"1023"
    np.testing.assert_array_equal(sd.read_image(output), sample_counts)


@pytest.mark.parametrize("output", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_exif_and_dpi_survive(run_round_trip, rng, output):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Maker"})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 3200}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    Image.fromarray(rng.integers(0, 256, (12, 20, 3), np.uint8)).save("a.jpg", exif=exif, dpi=(300, 150))
    Path(run_round_trip("a.jpg", output)).rename(f"copy{output}")
    with Image.open(run_round_trip(f"copy{output}")) as image:
        output_exif = image.getexif()
        assert (image.size, output_exif.get(ExifTags.Base.Orientation, 1)) == ((12, 20), 1)
        assert output_exif[ExifTags.Base.Make] == "Maker"
        assert output_exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ISOSpeedRatings] == 3200
        assert output_exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"
        assert output == "a.webp" or np.allclose(np.float64(image.info["dpi"]), (150, 300), atol=0.1)


def test_16_bit_png_keeps_gamma_and_text(run_round_trip, rng):
    pixels = rng.integers(0, 65536, (9, 10, 3), np.uint16)
    png = imagecodecs.png_encode(pixels)
    with open("a.png", "wb") as stream:
        stream.write(png[:33])
        PngImagePlugin.putchunk(stream, b"gAMA", (45455).to_bytes(4))
        PngImagePlugin.putchunk(stream, b"tEXt", b"Title\0Moon")
        stream.write(png[33:])
    output = run_round_trip("a.png")
    with Image.open(output) as image:
        assert (image.info["gamma"], image.info["Title"]) == (0.45455, "Moon")
    np.testing.assert_array_equal(sd.read_image(output), pixels)


def test_nifti_keeps_header_and_scaling(run_round_trip, rng):
    image = nibabel.Nifti1Image(rng.integers(-99, 99, (9, 10, 8, 2), np.int16), np.diag([2, -1, 3.5, 1]))
    image.header.set_slope_inter(0.25, 7)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"note"))
    image.to_filename("a.nii.gz")
    output_image, input_image = nibabel.load(run_round_trip("a.nii.gz")), nibabel.load("a.nii.gz")
    assert output_image.header == input_image.header
    assert output_image.header.extensions == input_image.header.extensions
    np.testing.assert_array_equal(output_image.get_fdata(), input_image.get_fdata())
