"""The signals that a job learns from: a sample in memory, or a reader of all signals."""

import dataclasses
from concurrent.futures import Executor
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import view_as_real
from ..learning.block_order import get_default_buffer_size
from ..learning.remote_sample import load_sample
from ..learning.row_readers import RowReader
from ..learning.signal_source import BufferLoader, SignalSource
from ..learning.training_set import TrainingSet
from ..models.preprocessing import Preprocessing
from ..projections import Projection
from .patch_reader import PatchReader, normalize_patches


@dataclasses.dataclass(frozen=True, eq=False)
class InputSignals:
    """Signals that are centered if `preprocessing` centers, and are divided by ``2**scale_exponent``.

    `observed`, `sample_weight` and `group_size` are the arguments of `learn_dictionary` for `signals`.
    """

    signals: np.ndarray | RowReader
    preprocessing: Preprocessing
    observed: Any = None
    sample_weight: ArrayLike | None = None
    group_size: ArrayLike | None = None
    scale_exponent: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.signals.signal_matrix_shape if isinstance(self.signals, RowReader) else self.signals.shape

    @property
    def is_complex(self) -> bool:
        return (
            self.signals.is_complex if isinstance(self.signals, RowReader) else np.iscomplexobj(self.signals)
        )

    @property
    def row_options(self) -> dict[str, Any]:
        """The specified arguments of the learner that describe the rows of `signals`."""
        options = {
            "observed": self.observed,
            "sample_weight": self.sample_weight,
            "group_size": self.group_size,
        }
        return {option_name: value for option_name, value in options.items() if value is not None}

    def load_sample(self, n_atoms: int, seed: int, n_threads: int, executor: Executor | None) -> TrainingSet:
        """Return the signals in memory, or one buffer of the reader, for `call_with_signals`.

        The training set of complex signals is their real view.
        """
        if not isinstance(self.signals, RowReader):
            observed = self.observed
            observed = observed.repeat(2, axis=1) if self.is_complex and observed is not None else observed
            return TrainingSet.from_arrays(view_as_real(self.signals), observed, n_threads)
        loader = BufferLoader.from_reader(self.signals, self.observed)
        source = SignalSource(loader, get_default_buffer_size(self.signals, n_atoms), None, seed)
        return load_sample(source, n_threads, executor)

    def normalize_signals(
        self, intercept: np.ndarray | None, projection: Projection | None, n_threads: int
    ) -> Self:
        """Return the input after `normalize_patches`, which may overwrite `signals`."""
        if isinstance(self.signals, np.ndarray):
            patches = normalize_patches(self.signals, self.observed, intercept, projection, n_threads)
            return dataclasses.replace(self, signals=patches)
        assert isinstance(self.signals, PatchReader)
        reader = dataclasses.replace(
            self.signals, is_normalized=True, intercept=intercept, projection=projection
        )
        return dataclasses.replace(self, signals=reader)

    def restore_scale(self, intercept: np.ndarray | None) -> np.ndarray | None:
        """Return `intercept`, which was estimated from `signals`, in the units of the input."""
        if intercept is None or not self.scale_exponent:
            return intercept
        return np.asarray(np.ldexp(intercept, self.scale_exponent))
