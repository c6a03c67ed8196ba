"""The settings of an encode job, which determine its codes."""

from typing import Any

import numpy as np

from .. import _checks
from ..models.protocol import Model, is_row_model
from ..patches.grid import Extent, check_extent
from ..storage.models import compute_model_digest
from .inputs import Inputs


def get_default_alpha(model: Model) -> float | None:
    """Return the default alpha for the signals of `model`, or None unless `model` normalizes them."""
    preprocessing = model.preprocessing
    if not preprocessing.normalize:
        return None
    from ..learning.penalty import get_relative_alpha  # Imported on first use, to reduce the start-up time.

    projection = preprocessing.projection
    return get_relative_alpha(projection.n_dims if projection else model.pixel_atoms.shape[1])


def _check_complex_job(model: Model, inputs: Inputs) -> None:
    """Raise ValueError unless `model` and the outputs of `inputs` can represent complex reconstructions."""
    if model.kind != "dictionary":
        raise ValueError(
            f"the input is complex, but the model is of kind {model.kind!r}; specify a Dictionary"
        )
    for source in inputs.sources:
        if source.array is None or source.array.dtype.kind != "c":
            raise ValueError(
                f"{source.path} has real samples, so it cannot be reconstructed from complex codes; specify "
                "real atoms and only real inputs, or convert it to a complex array"
            )


def make_stored_settings(
    model: Model, inputs: Inputs, options: dict[str, Any], stride: Extent | None
) -> dict[str, Any]:
    """Return the parameters that determine the codes, which the output stores and a resumed job must match.

    The keys are attribute names in the output file. Their order affects the hash in each shard name.
    """
    # An integer series does not select the float64 solver, because its patches are centered beforehand.
    input_dtypes = [matrix.array.dtype for matrix in inputs.matrices] + [
        source.array.dtype for source in inputs.sources if source.array and source.array.dtype.kind in "fc"
    ]
    solver_dtype = _checks.get_working_dtype(model.pixel_atoms.dtype, *input_dtypes)
    if solver_dtype.kind == "c":
        _check_complex_job(model, inputs)
    settings = options | {"dtype": solver_dtype.name, "dictionary": compute_model_digest(model)}
    if not is_row_model(model):
        settings["convolutional"] = True
    if inputs.matrices:
        return settings | {"signal_shape": list(inputs.matrices[0].signal_shape)}
    patch_size, patch_shape = model.preprocessing.patch_size, model.preprocessing.patch_shape
    assert patch_shape
    strides = patch_shape if stride is None else check_extent(stride, "stride", len(patch_shape))
    if np.greater(strides, patch_shape).any():
        raise ValueError(
            f"stride must be at most the patch size, {patch_size}, to cover every sample; got {stride}"
        )
    return settings | {
        "patch_size": patch_size if isinstance(patch_size, int) else list(patch_shape),
        "stride": list(strides) if len(set(strides)) > 1 else strides[0],
    }
