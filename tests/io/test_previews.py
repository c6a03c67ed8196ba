"""Outputs contain no embedded copy of the input's pixels, and no reference to an input file."""

import base64
import io
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from sparsedict.io.lazy import load_array
from sparsedict.io.reading import read_series
from sparsedict.io.series import Series
from sparsedict.io.writing import write_series

pytestmark = pytest.mark.usefixtures("run_command")
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 20, 3), np.uint8)
Image.fromarray(PIXELS[::-1]).save(_buffer := io.BytesIO(), "JPEG")
THUMBNAIL = _buffer.getvalue()
BASE64_THUMBNAIL = base64.b64encode(THUMBNAIL).decode()
XMP = (
    '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<Description xmlns:xmp="urn:xmp" xmlns:GImage="urn:image" xmp:Rating="5" '
    f'GImage:Data="{BASE64_THUMBNAIL}"><xmp:Thumbnails><image>{BASE64_THUMBNAIL}</image></xmp:Thumbnails>'
    f"<xmp:Other>{base64.encodebytes(THUMBNAIL).decode()}</xmp:Other>"
    '</Description></x:xmpmeta><?xpacket end="w"?>'
).encode()


def convert_file(source, target):
    """Convert `source` to `target`, assert that it has no thumbnail, and return its content."""
    write_series(target, read_series(Path(source)), overwrite=True)
    content = Path(target).read_bytes()
    for expected_text in (
        THUMBNAIL[-60:],
        BASE64_THUMBNAIL[-110:-80].encode(),
        THUMBNAIL[-20:].hex().encode(),
    ):
        assert expected_text not in content
    return content


def make_exif_with_ifd1():
    ifd0 = struct.pack("<IHHHI4sI", 8, 1, ExifTags.Base.Make, 2, 4, b"Cam\0", 26)
    ifd1 = struct.pack("<HHHIIHHIII", 2, 0x201, 4, 1, 56, 0x202, 4, 1, len(THUMBNAIL), 0)
    return b"Exif\0\0II*\0" + ifd0 + ifd1 + THUMBNAIL


def make_exif_with_maker_note():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Make: "Cam", ExifTags.IFD.Exif: {ExifTags.Base.MakerNote: THUMBNAIL[2:]}})
    return exif.tobytes()


@pytest.mark.parametrize("target", ["b.jpg", "b.png", "b.webp", "b.tif"])
@pytest.mark.parametrize("source", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize("make_exif", [make_exif_with_ifd1, make_exif_with_maker_note])
def test_exif_previews_are_removed(make_exif, source, target):
    Image.fromarray(PIXELS).save(source, exif=make_exif())
    convert_file(source, target)
    with Image.open(target) as image:
        assert image.getexif()[ExifTags.Base.Make] == "Cam"


@pytest.mark.parametrize("target", ["b.jpg", "b.png", "b.tif"])
def test_writers_filter_metadata_from_old_codes_files(target):
    write_series(target, [Series(PIXELS, "YXS", {"exif": make_exif_with_ifd1()})], overwrite=False)
    assert THUMBNAIL not in Path(target).read_bytes()


@pytest.mark.parametrize("target", ["b.jpg", "b.png", "b.webp", "b.tif"])
def test_xmp_previews_are_removed(target):
    Image.fromarray(PIXELS).save("a.jpg", xmp=XMP)
    tifffile.imwrite("a.tif", PIXELS, extratags=[(700, "B", len(XMP), XMP)])
    for source in ("a.jpg", "a.tif"):
        assert b'xmp:Rating="5"' in convert_file(source, target)


def test_png_raw_profiles_are_removed():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Raw profile type 8bim", f"\n8bim\n{len(THUMBNAIL)}\n{THUMBNAIL.hex('\n', -36)}")
    chunks.add_text("Thumb::URI", "file:///a.png")
    chunks.add_text("Author", "A. Name")
    Image.fromarray(PIXELS).save("a.png", pnginfo=chunks)
    convert_file("a.png", "b.png")
    with Image.open("b.png") as image:
        assert image.text == {"Author": "A. Name"}


def test_corrupt_exif_does_not_reject_the_image():
    Image.fromarray(PIXELS).save("a.png", exif=b"Exif\0\0not a TIFF header")
    np.testing.assert_array_equal(read_series(Path("a.png"))[0].data, PIXELS)


def test_tiff_previews_are_removed_and_other_tags_survive():
    iptc = b"\x1c\x02\x78\0\x07caption\x1c\x02\xca" + struct.pack(">H", len(THUMBNAIL)) + THUMBNAIL
    tags = [(33723, 7, len(iptc), iptc), (34377, 1, len(THUMBNAIL), THUMBNAIL)]
    tags += [(65001, "s", 0, "lot 7"), (65002, "d", 2, (1.5, 2.5))]
    with tifffile.TiffWriter("a.tif") as file:
        file.write(PIXELS, extratags=tags, subifds=1, metadata=None, software="Scope")
        file.write(PIXELS[::2, ::2], subfiletype=1, metadata=None)
    assert b"caption" in convert_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        (page,) = file.pages
        assert (page.subifds, page.software) == (None, "Scope")
        assert (page.tags[65001].value, page.tags[65002].value) == ("lot 7", (1.5, 2.5))


@pytest.mark.parametrize("byteorder", "<>")
def test_imagej_image_overlays_are_removed(byteorder):
    outline = b"Iout".ljust(64, b"\0")
    image_roi = outline[:48] + b"\0\4" + outline[50:] + THUMBNAIL
    metadata = {"Overlays": [image_roi, outline], "ROI": image_roi, "Info": "note"}
    tifffile.imwrite("a.tif", PIXELS, imagej=True, byteorder=byteorder, metadata=metadata)
    convert_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert (file.imagej_metadata["Overlays"], file.imagej_metadata["Info"]) == ([outline], "note")


def test_binary_nifti_extensions_are_removed():
    image = nibabel.Nifti1Image(PIXELS, np.eye(4))
    for code, content in ((0, THUMBNAIL), (6, BASE64_THUMBNAIL.encode()), (6, b"a note")):
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension(code, content))
    image.to_filename("a.nii")
    convert_file("a.nii", "b.nii")
    assert [extension.content for extension in nibabel.load("b.nii").header.extensions] == [b"a note"]
    np.testing.assert_array_equal(nibabel.load("b.nii").dataobj, PIXELS)


@pytest.mark.parametrize("target", ["b.ome.tif", "b.tif"])
def test_member_of_a_multifile_ome_set_becomes_self_contained(rng, target):
    stack = rng.integers(0, 999, (2, 3, 8, 9), np.uint16)
    elements = "".join(f'<Channel ID="Channel:0:{c}" Name="dye {c}" SamplesPerPixel="1"/>' for c in (0, 1))
    for c in (0, 1):
        uuid = f'<UUID FileName="c{c}.ome.tif">urn:uuid:{c}</UUID>'
        elements += f'<TiffData FirstC="{c}" IFD="0" PlaneCount="3">{uuid}</TiffData>'
    for c in (0, 1):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{c}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            f'Type="uint16" SizeX="9" SizeY="8" SizeZ="3" SizeC="2" SizeT="1" PhysicalSizeZ="2.5">{elements}'
            "</Pixels></Image></OME>"
        )
        tifffile.imwrite(f"c{c}.ome.tif", stack[c], description=xml, metadata=None, ome=False, photometric=1)
    content = convert_file("c1.ome.tif", target)
    assert [text in content for text in (b"urn:uuid", b".ome.tif", b"dye 0", b"dye 1")] == [0, 0, 0, 1]
    (series,) = read_series(Path(target))
    assert (series.axes, series.metadata["spacing"][0]) == ("ZYX", [2.5, "um"])
    np.testing.assert_array_equal(load_array(series.data), stack[1])
