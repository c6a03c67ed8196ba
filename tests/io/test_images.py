import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import sparsedict as sd


@pytest.fixture
def rgb_pixels(rng):
    return rng.integers(0, 256, (12, 20, 3), np.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_read_image_applies_exif_orientation(tmp_path, rgb_pixels, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"rotated{suffix}"
    exif[274] = orientation
    Image.fromarray(rgb_pixels).save(path, exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(sd.read_image(path), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "P", {}),
        ("a.gif", "P", {}),
        ("a.tif", "P", {}),
        ("a.jpg", "CMYK", {}),
        ("a.tif", "CMYK", {}),
        ("à b.TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("a.BMP", "RGB", {}),
        ("a.ppm", "RGB", {}),
        ("a.png", "1", {}),
        ("a.tif", "1", {}),
        ("misnamed.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_read_image_matches_pillow_colors(tmp_path, rgb_pixels, name, mode, options):
    Image.fromarray(rgb_pixels).convert(mode).save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as image:
        np.testing.assert_array_equal(
            sd.read_image(tmp_path / name), image.convert("L" if mode == "1" else "RGB")
        )


def test_read_image_keeps_16_bit_color(tmp_path, rng):
    pixels = rng.integers(0, 65536, (9, 10, 3), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    (tmp_path / "a.ppm").write_bytes(b"P6 10 9 65535\n" + pixels.astype(">u2").tobytes())
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.moveaxis(pixels, 2, 0),
        photometric="rgb",
        planarconfig="separate",
        byteorder=">",
    )
    for name in ("a.png", "a.ppm", "a.tif"):
        np.testing.assert_array_equal(sd.read_image(tmp_path / name), pixels, strict=True)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_write_pages_keeps_alpha_and_bit_depth(tmp_path, rng, suffix, dtype, channels):
    pixels, alpha = (
        rng.integers(0, np.iinfo(dtype).max, (9, 10, *trailing_shape), dtype)
        for trailing_shape in (channels, ())
    )
    sd.write_pages(tmp_path / f"a{suffix}", [sd.Page(pixels, alpha)])
    (page,) = sd.read_pages(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(np.dstack(page[:2]), np.dstack([pixels, alpha]), strict=True)
    with pytest.warns(UserWarning, match="alpha channel"):
        sd.read_image(tmp_path / f"a{suffix}")
    with pytest.raises(ValueError, match="cannot hold"):
        sd.write_pages(tmp_path / "a.jpg", [page])


def test_three_page_tiff_is_not_read_as_rgb(tmp_path, rng):
    stack = rng.random((3, 9, 10), np.float32)
    tifffile.imwrite(tmp_path / "a.tif", stack, photometric="minisblack")
    np.testing.assert_array_equal([page.pixels for page in sd.read_pages(tmp_path / "a.tif")], stack)
    np.testing.assert_array_equal(sd.read_image(tmp_path / "a.tif", page=2), stack[2])
    with pytest.warns(UserWarning, match="3 pages"):
        sd.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "name", ["truncated.png", "truncated.jpg", "truncated.tif", "truncated.gif", "truncated.bmp", "pages.tif"]
)
def test_truncation_error_names_the_file(tmp_path, rng, name):
    image, path = Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)), tmp_path / name
    image.save(
        path,
        **(
            {"save_all": True, "append_images": [image] * 2, "compression": "tiff_lzw"}
            if name == "pages.tif"
            else {}
        ),
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(sd.FileFormatError, match=name):
        sd.read_pages(path)


def test_pixel_limit_is_checked_before_decoding(tmp_path):
    for side_length in (13_100, 100_000):
        (tmp_path / "huge.pgm").write_bytes(f"P5 {side_length} {side_length} 255\n".encode())
        with pytest.raises(sd.FileFormatError, match=r"huge\.pgm has more than the limit of 170,000,000"):
            sd.read_image(tmp_path / "huge.pgm")
