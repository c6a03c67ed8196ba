"""Validation of the sizes that a codes file declares against its stored data, before any allocation."""

import math
from collections.abc import Sequence

import h5py

from ..io.errors import InvalidContentError
from .datasets import get_checked_dataset
from .input_table import InputEntry

_MAX_VALUES_PER_ENCODED_VALUE = 2
"""The maximum ratio of input values to encoded values. It allows for an unencoded alpha channel."""


def check_codes_shape(file: h5py.File, n_atoms: int) -> None:
    """Raise InvalidContentError if `n_atoms` or the signal shape contradicts the model in `file`, if any."""
    if "dictionary" not in file:
        return
    n_stored_atoms, n_features = _get_model_shape(file)
    if n_atoms != n_stored_atoms:
        raise InvalidContentError(
            f"its codes have {n_atoms:,} columns, but its model has {n_stored_atoms:,} atoms"
        )
    signal_shape = file["settings"].attrs.get("signal_shape")
    if signal_shape is not None and math.prod(signal_shape.tolist()) != n_features:
        raise InvalidContentError(
            f"it declares signal_shape={signal_shape.tolist()}, but its model has {n_features:,} features"
        )


def check_input_entries(file: h5py.File, input_entries: Sequence[InputEntry], n_signals: int) -> None:
    """Raise InvalidContentError if any of `input_entries` exceeds the size that `n_signals` codes encode."""
    if input_entry := next(
        (input_entry for input_entry in input_entries if not 0 <= input_entry.frame <= input_entry.page), None
    ):
        raise InvalidContentError(
            f"{input_entry.name} declares frame {input_entry.frame:,} on page {input_entry.page:,}"
        )
    if "shard" in file["settings"].attrs:
        return  # A shard stores the shape of a whole input, but only a subset of the input's codes.
    if "convolutional" in file["settings"].attrs:  # Positions with an all-zero code have no row.
        n_encoded_values = sum(input_entry.totals.n_values for input_entry in input_entries)
    else:
        n_encoded_values = n_signals * _get_model_shape(file)[1]
    for shape in {input_entry.shape for input_entry in input_entries}:
        if min(shape) < 0 or math.prod(shape) > _MAX_VALUES_PER_ENCODED_VALUE * n_encoded_values:
            raise InvalidContentError(
                f"it declares an input of shape {shape}, but its codes represent {n_encoded_values:,} values"
            )


def _get_model_shape(file: h5py.File) -> tuple[int, int]:
    """Return the atom count of the model in `file`, and the number of values in one of its raw signals."""
    group = file["dictionary"]
    dataset_name = "filters" if "filters" in group else "pixel_atoms" if "pixel_atoms" in group else "atoms"
    n_atoms, *atom_shape = get_checked_dataset(group, dataset_name).shape
    return n_atoms, math.prod(atom_shape)
