"""A model's preprocessing and projection in HDF5.

The strings in this module are part of the file format, and are independent of the classes' field names.
"""

import h5py
import numpy as np

from ..models.preprocessing import Preprocessing
from ..projections import MatrixProjection, Projection, TransformProjection
from .datasets import append_rows, read_attributes, read_dataset, write_attributes


def write_preprocessing(model_group: h5py.Group, preprocessing: Preprocessing) -> None:
    """Write `preprocessing` to the subgroup "preprocessing" of `model_group`."""
    group = model_group.create_group("preprocessing")
    write_attributes(
        group,
        {
            # The side of a square patch is also stored as a scalar, as in version 1.
            "patch_size": preprocessing.patch_size if isinstance(preprocessing.patch_size, int) else None,
            "channels": preprocessing.channels,
            "center": preprocessing.center,
            "normalize": preprocessing.normalize,
            "patch_shape": preprocessing.patch_shape,
        },
    )
    if preprocessing.projection:
        projection_group = group.create_group("projection")
        projection_group.attrs["kind"] = preprocessing.projection.kind
        for name, array in get_projection_datasets(preprocessing.projection).items():
            append_rows(projection_group, name, array)


def read_preprocessing(model_group: h5py.Group) -> Preprocessing:
    """Return the preprocessing in the subgroup "preprocessing" of `model_group`."""
    group = model_group["preprocessing"]
    attributes = read_attributes(group)
    return Preprocessing(
        patch_size=attributes.get("patch_shape", attributes.get("patch_size")),
        channels=attributes["channels"],
        center=bool(attributes["center"]),
        projection=_read_projection(group["projection"]) if "projection" in group else None,
        normalize=bool(attributes["normalize"]),
    )


def format_preprocessing(preprocessing: Preprocessing) -> str:
    """Return the text that represents `preprocessing` in a model's digest."""
    projection = preprocessing.projection
    projection_text = projection and (
        f"Projection(kind={projection.kind!r}, n_features={projection.n_features}, "
        f"n_dims={projection.n_dims})"
    )
    return (
        f"Preprocessing(patch_size={preprocessing.patch_size!r}, channels={preprocessing.channels!r}, "
        f"center={preprocessing.center!r}, projection={projection_text}, "
        f"normalize={preprocessing.normalize!r})"
    )


def get_projection_datasets(projection: Projection) -> dict[str, np.ndarray]:
    """Return the arrays that define `projection`, keyed by dataset name."""
    if isinstance(projection, TransformProjection):
        return {"signs": projection.signs, "frequencies": projection.frequencies}
    assert isinstance(projection, MatrixProjection)
    return {"matrix": projection.matrix}


def _read_projection(group: h5py.Group) -> Projection:
    kind = str(group.attrs["kind"])
    if "matrix" in group:
        return MatrixProjection(kind, read_dataset(group, "matrix"))
    return TransformProjection(kind, read_dataset(group, "signs"), read_dataset(group, "frequencies"))
