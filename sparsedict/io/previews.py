"""Removing thumbnails and other embedded images from metadata.

After denoising or inpainting, an embedded image would still show the original pixels. Containers that are
known to contain images are removed by name, and any other field is removed if it contains encoded binary
data. Photoshop resources, MPF frames and TIFF SubIFDs are never read, so they need no filter.
"""

import re
import struct
from typing import Any

from .errors import ignore_warnings

XMP_TAG = 700
IPTC_TAG = 33723
IMAGEJ_BYTE_COUNTS_TAG = 50838
IMAGEJ_DATA_TAG = 50839

_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|8BIM|data:image/|/9j/[2-4]|iVBORw0K"
)
"""Matches the signatures of JPEG, PNG, GIF, TIFF, Photoshop resources, data URLs, and base64 JPEG and PNG."""
_BASE64_LINES_PATTERN = re.compile(rb"[A-Za-z0-9+/]{60,}+(?:(?:\s|&#x?\w+;|\\n)++[A-Za-z0-9+/]{60,}+)*+")
_MAX_TOKEN_LENGTH = 128
"""The length of a hexadecimal SHA-512. A longer base64 or hexadecimal string is treated as binary data."""
_MAX_OPAQUE_BYTES = 64
"""The maximum size in bytes of a standard binary EXIF field, such as a version or a CFA pattern."""
_EXIF_TEXT_TAGS = {0x9286, 0x9C9B, 0x9C9C, 0x9C9D, 0x9C9E, 0x9C9F}  # UserComment and the Windows XP tags.
_EXIF_POINTER_TAGS = {273, 279, 324, 325, 330, 513, 514, 37500, 40965, 50740}
"""The tags that contain file offsets: strips, tiles, SubIFDs, JPEG, MakerNote, Interop and DNGPrivateData."""
_XMP_REMOVED_NAMES = {
    "Thumbnails", "HasExtendedXMP", "Directory", "MicroVideo", "MicroVideoOffset", "MotionPhoto",
    "RawFileName", "filePath",
}  # fmt: skip
"""XMP properties that contain previews, or refer to appended media or to the source file."""
_IPTC_IMAGE_DATASETS = {(2, 125), (2, 200), (2, 201), (2, 202)}  # The rasterized caption and the preview.
_IMAGEJ_RETAINED_TYPES = (b"info", b"labl", b"rang", b"luts", b"prop", b"roi ", b"over")
_IMAGEJ_SUBTYPE_FIELD = slice(48, 50)
_IMAGEJ_IMAGE_SUBTYPE = b"\0\4"


def has_embedded_image(value: str | bytes) -> bool:
    """Return whether `value` contains an image file's signature, or a base64 or hexadecimal payload."""
    content = value.encode(errors="replace") if isinstance(value, str) else value
    has_payload = any(len(match[0]) > _MAX_TOKEN_LENGTH for match in _BASE64_LINES_PATTERN.finditer(content))
    return has_payload or _IMAGE_SIGNATURE_PATTERN.search(content) is not None


def remove_previews(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the image `metadata` without embedded images and without a stale orientation."""
    filtered_metadata = dict(metadata)
    for key, filter_value in (("exif", _filter_exif), ("xmp", _filter_xmp), ("comment", _filter_text)):
        if key in filtered_metadata and (filtered_value := filter_value(filtered_metadata.pop(key))):
            filtered_metadata[key] = filtered_value
    if "text" in filtered_metadata:
        # The freedesktop.org "Thumb::" keys refer to the source file.
        text_entries = filtered_metadata["text"].items()
        filtered_metadata["text"] = {
            key: text for key, text in text_entries if _filter_text(text) and "Thumb::" not in key
        }
    if tiff_metadata := filtered_metadata.get("tiff"):
        filtered_metadata["tiff"] = tiff_metadata | {"tags": _filter_tiff_tags(tiff_metadata)}
        description = tiff_metadata.get("description", "")
        if has_embedded_image(description) or "<UUID" in description:  # OME refers to files by UUID.
            filtered_metadata["tiff"] |= {"description": "", "write_axes": True}
    return filtered_metadata


def _filter_text[Text: (str, bytes)](text: Text) -> Text | None:
    return None if has_embedded_image(text) else text


def _filter_exif(exif_bytes: bytes) -> bytes | None:
    """Rebuild EXIF from IFD0 and its Exif and GPS directories, without IFD1. Return None if it is corrupt."""
    from PIL import ExifTags, Image  # Imported on first use, to reduce the start-up time.

    source_exif, filtered_exif = Image.Exif(), Image.Exif()
    try:
        with ignore_warnings():
            source_exif.load(exif_bytes)
            filtered_exif.update(_filter_exif_directory(source_exif))
            for tag_code in {ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo} & source_exif.keys():
                filtered_exif[tag_code] = _filter_exif_directory(source_exif.get_ifd(tag_code))
            if filtered_exif.get(ExifTags.Base.Orientation, 1) != 1:
                del filtered_exif[ExifTags.Base.Orientation]
            return filtered_exif.tobytes() if filtered_exif else None
    except Exception:  # Corrupt EXIF raises various exception types; the pixels remain valid.
        return None


def _filter_exif_directory(directory: Any) -> dict[int, Any]:
    def is_retained(tag_code: int, tag_value: Any) -> bool:
        if (
            isinstance(tag_value, bytes)
            and len(tag_value) > _MAX_OPAQUE_BYTES
            and tag_code not in _EXIF_TEXT_TAGS
        ):
            return False
        is_image = isinstance(tag_value, str | bytes) and has_embedded_image(tag_value)
        return not is_image and tag_code not in _EXIF_POINTER_TAGS

    return {tag_code: value for tag_code, value in directory.items() if is_retained(tag_code, value)}


def _filter_xmp(packet: str | bytes) -> bytes | None:
    """Return the XMP `packet` without previews, binary payloads and rotation, or unchanged if it has none."""
    from xml.dom import minidom  # Imported on first use, to shorten the start-up of the commands.
    from xml.parsers.expat import ExpatError

    xmp_bytes = packet.encode() if isinstance(packet, str) else packet
    try:
        document = minidom.parseString(xmp_bytes.rstrip(b"\0"))
    except ExpatError, LookupError, ValueError:
        return _filter_text(xmp_bytes)

    def is_stale(name: str | None, text: str) -> bool:
        is_rotation = name == "Orientation" and text.strip() != "1"
        return name in _XMP_REMOVED_NAMES or is_rotation or has_embedded_image(text)

    original_xml = document.toxml()
    for element in document.getElementsByTagName("*"):
        for attribute in list(element.attributes.values()):
            if is_stale(attribute.localName, attribute.nodeValue or ""):
                element.removeAttribute(attribute.nodeName or "")
        text = "".join(child.nodeValue or "" for child in element.childNodes)
        if is_stale(element.localName, text) and element.parentNode:
            element.parentNode.removeChild(element)
    if document.toxml() != original_xml:
        xmp_bytes = "".join(node.toxml() for node in document.childNodes).encode()
    return _filter_text(xmp_bytes)


def _filter_iptc(iptc_bytes: bytes) -> bytes:
    """Return the envelope and application datasets of IPTC-IIM `iptc_bytes`, without the preview."""
    retained_datasets, offset = [], 0
    while iptc_bytes[offset : offset + 1] == b"\x1c" and offset + 5 <= len(iptc_bytes):
        record_number, dataset_number, length = struct.unpack_from(">BBH", iptc_bytes, offset + 1)
        start = offset + 5
        if length & 0x8000:  # An extended dataset: the low bits are the size of the length field.
            start += length & 0x7FFF
            length = int.from_bytes(iptc_bytes[offset + 5 : start])
        is_image = (record_number, dataset_number) in _IPTC_IMAGE_DATASETS or has_embedded_image(
            iptc_bytes[start:][:length]
        )
        if record_number <= 2 and not is_image:
            retained_datasets.append(iptc_bytes[offset : start + length])
        offset = start + length
    return b"".join(retained_datasets)


def _filter_imagej(byte_counts: bytes, content: bytes, byteorder: str) -> list[list[Any]]:
    """Return ImageJ's two metadata tags without image ROIs and plots.

    `content` is a header of (type, number of entries) pairs, then the entries; `byte_counts` has their sizes.
    """
    header_size, *entry_sizes = struct.unpack(f"{byteorder}{len(byte_counts) // 4}I", byte_counts)
    offset, remaining_sizes = header_size, iter(entry_sizes)
    header, retained_entries = content[:4], []
    for type_code, n_entries in struct.iter_unpack(f"{byteorder}II", content[4:header_size]):
        entry_type, type_entries = type_code.to_bytes(4), []
        for _, entry_size in zip(range(n_entries), remaining_sizes, strict=False):
            type_entries.append(content[offset : offset + entry_size])
            offset += entry_size
        if entry_type in (b"roi ", b"over"):
            type_entries = [
                roi
                for roi in type_entries
                if roi.startswith(b"Iout") and roi[_IMAGEJ_SUBTYPE_FIELD] != _IMAGEJ_IMAGE_SUBTYPE
            ]
        if entry_type in (b"info", b"labl", b"prop"):  # UTF-16 text, whose entries are positional.
            type_entries = [
                b"" if has_embedded_image(text.replace(b"\0", b"")) else text for text in type_entries
            ]
        if type_entries and entry_type in _IMAGEJ_RETAINED_TYPES:
            header += struct.pack(f"{byteorder}II", type_code, len(type_entries))
            retained_entries += type_entries
    serialized_blocks = [header, *retained_entries]
    byte_counts, content = (
        struct.pack(f"{byteorder}{len(serialized_blocks)}I", *map(len, serialized_blocks)),
        b"".join(serialized_blocks),
    )
    tags = [
        [IMAGEJ_BYTE_COUNTS_TAG, 4, len(serialized_blocks), byte_counts],
        [IMAGEJ_DATA_TAG, 1, len(content), content],
    ]
    return tags if retained_entries else []


def _filter_tiff_tags(tiff_metadata: dict[str, Any]) -> list[list[Any]]:
    """Filter the raw tags, each of which is [code, data type, count, value]."""
    contents_by_code = {tag[0]: tag[3] for tag in tiff_metadata["tags"]}
    retained_tags = []
    for tag_code, data_type, value_count, tag_value in tiff_metadata["tags"]:
        if tag_code in (XMP_TAG, IPTC_TAG):
            if content := _filter_xmp(tag_value) if tag_code == XMP_TAG else _filter_iptc(tag_value):
                retained_tags.append([tag_code, 1 if tag_code == XMP_TAG else 7, len(content), content])
        elif tag_code == IMAGEJ_DATA_TAG:
            try:
                retained_tags += _filter_imagej(
                    contents_by_code[IMAGEJ_BYTE_COUNTS_TAG], tag_value, tiff_metadata["byteorder"]
                )
            except KeyError, ValueError, struct.error:
                continue  # Corrupt ImageJ metadata cannot be inspected, so it is omitted.
        elif tag_code != IMAGEJ_BYTE_COUNTS_TAG and not (
            data_type in (1, 2, 7) and has_embedded_image(tag_value)
        ):
            retained_tags.append([tag_code, data_type, value_count, tag_value])
    return retained_tags
