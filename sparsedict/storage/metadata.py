"""The metadata of encoded series: ICC profiles as datasets, and all other fields as JSON."""

import base64
import functools
import json
from typing import Any

import h5py
import numpy as np
import xxhash

from .datasets import BufferedAppender, append_rows, read_dataset
from .input_table import InputEntry

_JSON_CACHE_SIZE = 16
"""The number of cached JSON documents. Consecutive inputs from the same device share one document."""


class MetadataWriter:
    """Writes metadata to an input table. Duplicates, as in images from one camera, are stored once."""

    def __init__(self, table_group: h5py.Group) -> None:
        self._table = table_group
        self._json_appender = BufferedAppender(table_group, "metadata")
        self._n_bytes = 0
        self._range_by_index: dict[int, tuple[int, int]] = {}
        self._range_by_digest: dict[bytes, tuple[int, int]] = {}
        self._profile_name_by_digest: dict[bytes, str] = {}

    def add_metadata(self, entry_index: int, metadata: dict[str, Any]) -> None:
        """Store `metadata` for the entry at `entry_index`."""
        json_fields = dict(metadata)
        if icc_profile := json_fields.pop("icc_profile", None):
            dataset_name = f"icc_profile/{entry_index}"
            stored_name = self._profile_name_by_digest.setdefault(
                xxhash.xxh3_128_digest(icc_profile), dataset_name
            )
            if stored_name == dataset_name:
                append_rows(
                    self._table,
                    dataset_name,
                    np.frombuffer(icc_profile, np.uint8),
                    final=True,
                    compression="gzip",
                )
            else:
                self._table.id.links.create_hard(dataset_name.encode(), self._table.id, stored_name.encode())
        if json_fields:
            json_document = json.dumps(json_fields, default=_encode_bytes).encode()
            if (digest := xxhash.xxh3_128_digest(json_document)) not in self._range_by_digest:
                self._range_by_digest[digest] = (self._n_bytes, self._n_bytes + len(json_document))
                self._json_appender.add_rows(np.frombuffer(json_document, np.uint8))
                self._n_bytes += len(json_document)
            self._range_by_index[entry_index] = self._range_by_digest[digest]

    def write_ranges(self, n_entries: int) -> None:
        """Flush the JSON, and write the byte range of each of the table's `n_entries` entries."""
        if self._range_by_index:
            self._json_appender.flush_rows()
            byte_ranges = np.array(
                [self._range_by_index.get(entry_index, (0, 0)) for entry_index in range(n_entries)], np.int64
            )
            append_rows(self._table, "metadata_range", byte_ranges, final=True)


class MetadataReader:
    """Reads metadata from an input table."""

    def __init__(self, table_group: h5py.Group) -> None:
        self._table = table_group
        self._ranges = (
            read_dataset(table_group, "metadata_range") if "metadata_range" in table_group else None
        )
        self._profiles = table_group.get("icc_profile", {})
        self._is_version_1 = table_group.file.attrs["format_version"] == 1
        self._read_json = functools.lru_cache(_JSON_CACHE_SIZE)(
            lambda start, stop: read_dataset(table_group, "metadata", slice(start, stop)).tobytes()
        )

    def read_metadata(self, entry_index: int, input_entry: InputEntry) -> dict[str, Any]:
        """Return the metadata of `input_entry`, which is at `entry_index` in the table."""
        metadata: dict[str, Any] = {}
        if self._ranges is not None and (
            json_document := self._read_json(*self._ranges[entry_index].tolist())
        ):
            metadata = json.loads(json_document, object_hook=_decode_bytes)
        elif (
            self._is_version_1 and f"alpha/{entry_index}" in self._table
        ):  # Version 1 stores alpha as the last band.
            metadata = {"alpha_band": input_entry.shape[-1] - 1}
        if str(entry_index) in self._profiles:
            metadata["icc_profile"] = read_dataset(self._profiles, str(entry_index)).tobytes()
        return metadata


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(value).decode()}


def _decode_bytes(json_object: dict[str, Any]) -> Any:
    return base64.b64decode(json_object["base64"]) if json_object.keys() == {"base64"} else json_object
