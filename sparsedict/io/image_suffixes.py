"""The extensions of the formats that Pillow handles. This module does not import Pillow."""

NETPBM_SUFFIXES = (".pgm", ".ppm", ".pbm", ".pnm")
PILLOW_FORMATS_BY_SUFFIX = {
    ".png": "PNG",
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), "JPEG"),
    ".bmp": "BMP",
    ".gif": "GIF",
    ".webp": "WEBP",
    ".avif": "AVIF",
    **dict.fromkeys(NETPBM_SUFFIXES, "PPM"),
}
PILLOW_SUFFIXES = tuple(PILLOW_FORMATS_BY_SUFFIX)
