"""Reading third-party HDF5 files: plain datasets, netCDF-4 variables and sparse matrices."""

import dataclasses
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np
from scipy.sparse import csc_array, csr_array

from .errors import InvalidContentError, check_read_memory
from .lazy import Region, normalize_region, view_as_standard_dtype
from .packing import PACKING_ATTRIBUTES, Packing, decode_text
from .variables import Variable, encode_attributes, read_metadata

_STRUCTURAL_ATTRIBUTE_PREFIXES = (
    "DIMENSION_", "REFERENCE_LIST", "_Netcdf4", "_nc3_strict", "MATLAB_", "encoding-",
)  # fmt: skip
"""Attributes that describe the structure of the input file, and would be incorrect in an output."""
DIMENSION_ONLY_NAME = "This is a netCDF dimension but not a netCDF variable."


def list_arrays(file: h5py.File) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """Return the shapes of the numeric arrays in `file` by name, and the names of the coordinate variables.

    Sparse matrices and the targets of external links are included.
    """
    array_shapes: dict[str, tuple[int, ...]] = {}
    coordinate_names: set[str] = set()

    def visit_object(name: str, hdf5_object: Any) -> None:
        # Skip MATLAB's internal groups, and the component datasets of sparse matrices.
        if name.startswith("#") or name.rpartition("/")[0] in array_shapes:
            return
        if isinstance(hdf5_object, h5py.Group) and (matrix := _open_sparse_group(hdf5_object)):
            array_shapes[name] = matrix.shape
        elif (
            isinstance(hdf5_object, h5py.Dataset)
            and hdf5_object.ndim >= 1
            and hdf5_object.dtype.kind in "biufcV"
        ):
            array_shapes[name] = hdf5_object.shape
            referenced_names = " ".join(
                decode_text(hdf5_object.attrs.get(attribute_name, ""))
                for attribute_name in ("bounds", "coordinates")
            )
            coordinate_names.update(referenced_names.split(), [name] if hdf5_object.is_scale else [])

    def visit_link(name: str, link: Any) -> None:
        if isinstance(link, h5py.ExternalLink):
            # A broken link is listed too, so that another array is not silently selected instead.
            if (hdf5_object := file.get(name)) is None:
                array_shapes[name] = ()
            visit_object(name, hdf5_object)
            if isinstance(hdf5_object, h5py.Group):
                hdf5_object.visititems(
                    lambda member_name, member: visit_object(f"{name}/{member_name}", member)
                )

    file.visititems(visit_object)
    file.visititems_links(visit_link)
    return array_shapes, coordinate_names


def is_anndata(file: h5py.File) -> bool:
    """Return whether `file` is an AnnData file."""
    return decode_text(file.attrs.get("encoding-type")) == "anndata" or ("obs" in file and "var" in file)


def is_packed(hdf5_object: Any) -> bool:
    """Return whether `hdf5_object` is a numeric variable that follows the CF conventions."""
    if not isinstance(hdf5_object, h5py.Dataset) or hdf5_object.dtype.kind not in "iuf":
        return False
    return "_NCProperties" in hdf5_object.file.attrs or any(
        name in hdf5_object.attrs for name in PACKING_ATTRIBUTES
    )


def open_array(hdf5_object: Any) -> Any:
    """Return a dataset or a sparse group as a lazy array of unpacked values; None for any other group."""
    if isinstance(hdf5_object, h5py.Group):
        return _open_sparse_group(hdf5_object)
    if not is_packed(hdf5_object):
        return hdf5_object
    return Packing(
        hdf5_object.dtype, _read_attributes(hdf5_object), _get_default_fill(hdf5_object)
    ).unpack_array(hdf5_object)


def _get_default_fill(dataset: h5py.Dataset) -> Any:
    has_fill = dataset.dtype.kind in "iuf" and dataset.dtype.itemsize > 1 and dataset.fillvalue != 0
    return dataset.fillvalue.item() if has_fill else None


def _read_attributes(hdf5_object: Any) -> dict[str, Any]:
    scale_attributes = (
        ("CLASS", "NAME") if isinstance(hdf5_object, h5py.Dataset) and hdf5_object.is_scale else ()
    )
    attributes = {}
    for name in hdf5_object.attrs:
        if not name.startswith(_STRUCTURAL_ATTRIBUTE_PREFIXES) and name not in scale_attributes:
            try:
                attributes[name] = hdf5_object.attrs[name]
            except OSError, TypeError:
                continue  # NumPy has no equivalent of some HDF5 types.
    return attributes


def _get_scale(dimension: Any) -> Any:
    """Return the first dimension scale that is attached to `dimension`, or None."""
    try:
        return dimension[0] if len(dimension) else None
    except RuntimeError:  # Copying a dataset to another file leaves dangling references to its scales.
        return None


def _make_variable(dataset: h5py.Dataset) -> Variable:
    dimension_scales = [dataset] if dataset.is_scale and dataset.ndim == 1 else map(_get_scale, dataset.dims)
    dimensions = tuple(
        dimension.label if scale is None else PurePosixPath(scale.name or "").name
        for dimension, scale in zip(dataset.dims, dimension_scales, strict=True)
    )
    return Variable(dataset, dimensions, _read_attributes(dataset), _get_default_fill(dataset))


def read_array_metadata(file: h5py.File, name: str) -> dict[str, Any]:
    """Return the series metadata of the array `name`."""
    hdf5_object = file[name]
    is_matlab = "MATLAB_class" in hdf5_object.attrs
    metadata: dict[str, Any] = {"is_matlab_v73": True} if is_matlab else {}
    if not isinstance(hdf5_object, h5py.Dataset):
        return metadata
    scales_by_name = {
        PurePosixPath(scale.name or "").name: scale for scale in map(_get_scale, hdf5_object.dims) if scale
    }

    def find_variable(variable_name: str) -> Variable | None:
        dataset = scales_by_name.get(variable_name) or hdf5_object.parent.get(variable_name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
            return None
        is_dimension_only = decode_text(dataset.attrs.get("NAME")).startswith(DIMENSION_ONLY_NAME)
        return None if is_dimension_only else _make_variable(dataset)

    variable = _make_variable(hdf5_object)
    metadata |= read_metadata(variable, find_variable)
    group_names = map(str, PurePosixPath("/", name).parents)
    metadata["group_attributes"] = {
        group_name: encode_attributes(_read_attributes(file[group_name])) for group_name in group_names
    }
    if is_packed(hdf5_object):
        metadata |= Packing(hdf5_object.dtype, variable.attributes, variable.default_fill).make_metadata()
        metadata["is_netcdf"] = "_NCProperties" in file.attrs or file.filename.lower().endswith(".nc")
    return metadata


@dataclasses.dataclass(frozen=True)
class SparseGroup:
    """A CSR or CSC matrix in an HDF5 group. Indexing returns dense blocks."""

    data: h5py.Dataset
    indices: h5py.Dataset
    indptr: h5py.Dataset
    shape: tuple[int, int]
    is_csr: bool

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(view_as_standard_dtype(self.data).dtype)

    def __getitem__(self, region: Region) -> np.ndarray:
        row_slice, column_slice = normalize_region(region, self.shape)
        major_slice, minor_slice = (row_slice, column_slice) if self.is_csr else (column_slice, row_slice)
        dense_block: np.ndarray = self._read_major_slice(major_slice)[:, minor_slice].toarray()
        return dense_block if self.is_csr else dense_block.T

    def load_matrix(self) -> csr_array | csc_array:
        """Return the whole matrix in its stored format."""
        matrix = self._read_major_slice(slice(0, len(self.indptr) - 1))
        return matrix if self.is_csr else matrix.T

    def _read_major_slice(self, major_slice: slice) -> csr_array:
        indptr = self.indptr[major_slice.start : major_slice.stop + 1].astype(np.int64)
        check_read_memory(
            int(indptr[-1] - indptr[0]) * (self.dtype.itemsize + indptr.itemsize), self.data.name
        )
        entry_slice = slice(indptr[0], indptr[-1])
        matrix = csr_array(
            (
                view_as_standard_dtype(self.data)[entry_slice],
                self.indices[entry_slice].astype(np.int64),
                indptr - indptr[0],
            ),
            shape=(major_slice.stop - major_slice.start, self.shape[self.is_csr]),
        )
        matrix.check_format()
        return matrix


def _open_sparse_group(group: h5py.Group) -> SparseGroup | None:
    """Return the MATLAB, AnnData or h5sparse matrix in `group`, or None."""
    attributes = group.attrs
    if "MATLAB_sparse" in attributes and "data" in group:  # Columns are read as rows, as for dense arrays.
        shape = (len(group["jc"]) - 1, int(attributes["MATLAB_sparse"]))
        return SparseGroup(group["data"], group["ir"], group["jc"], shape, is_csr=True)
    sparse_format = decode_text(attributes.get("encoding-type", attributes.get("h5sparse_format")))[:3]
    if sparse_format not in ("csr", "csc"):
        return None
    n_rows, n_columns = map(int, attributes.get("shape", attributes.get("h5sparse_shape")))
    if len(group["indptr"]) != (n_rows if sparse_format == "csr" else n_columns) + 1:
        raise InvalidContentError(
            f"the indptr of {group.name} does not match its shape {(n_rows, n_columns)}"
        )
    component_datasets = (group["data"], group["indices"], group["indptr"])
    return SparseGroup(*component_datasets, (n_rows, n_columns), is_csr=sparse_format == "csr")
