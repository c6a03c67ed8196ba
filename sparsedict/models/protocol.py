"""The interface that `Dictionary`, `Hierarchy` and `Filters` share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, Self, TypeIs, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from ..problems.encoding import Encoding
from .preprocessing import Preprocessing

type ModelKind = Literal["dictionary", "hierarchy", "filters"]


@runtime_checkable
class Model(Protocol):
    """Atoms, with the preprocessing and coding options that they were learned for."""

    @property
    def kind(self) -> ModelKind:
        """The name of the model's type in stored files."""

    @property
    def n_atoms(self) -> int:
        """The number of atoms."""

    @property
    def pixel_atoms(self) -> np.ndarray:
        """The atoms as rows, in the space of the raw signals."""

    @property
    def preprocessing(self) -> Preprocessing:
        """The patch shape, and the steps that precede coding."""

    @property
    def intercept(self) -> np.ndarray | None:
        """The vector that is subtracted from each raw signal before `preprocessing`, or None."""

    @property
    def level_models(self) -> Sequence[SingleLevelModel]:
        """The levels of a hierarchy, or a sequence that contains only this model."""

    def resolve_options(
        self, options: Mapping[str, Any], default_alpha: float | None = None
    ) -> dict[str, Any]:
        """Return `options` completed with the model's defaults. Raise ValueError for an unsupported option.

        `default_alpha` is used if neither the dictionary nor `options` selects a coder.
        """

    def encode_without_warning(self, X: ArrayLike, n_threads: int | None = None, /, **options: Any) -> Any:
        """Encode `X` without a convergence warning, for callers that encode many blocks and warn once."""

    def decode(self, encoding: Any, /) -> np.ndarray:
        """Reconstruct signals from the result of `encode`."""


class SingleLevelModel(Model, Protocol):
    """A model that was learned in one run: a `Dictionary` or `Filters`."""

    @property
    def history(self) -> dict[str, np.ndarray]:
        """Learning statistics, with one entry per step."""

    def describe_atoms(self) -> str:
        """Return the shape and dtype of the atoms, and their default sparsity, as text."""


class RowModel(Model, Protocol):
    """A model that codes each row of a matrix independently: a `Dictionary` or a `Hierarchy`."""

    @property
    def supports_missing_values(self) -> bool:
        """Whether coding accepts `observed`. A projection does not support missing values."""

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a copy whose preprocessing is replaced by `preprocessing`."""

    def encode_without_warning(
        self, X: ArrayLike, n_threads: int | None = None, /, **options: Any
    ) -> Encoding: ...


def is_row_model(model: Model) -> TypeIs[RowModel]:
    """Return whether `model` codes rows, as opposed to whole arrays by convolution."""
    return model.kind != "filters"
