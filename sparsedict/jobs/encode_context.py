"""The state that all tasks of an encode job share."""

import contextlib
import dataclasses
import functools
import pickle
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .. import _checks
from .._arrays import is_wide_integer, subtract_before_rounding
from .._parallel import raise_if_cancelled
from ..coding.options import REAL_CODER_OPTIONS
from ..models.intercept import subtract_intercept
from ..models.preprocessing import Preprocessing
from ..models.protocol import Model, RowModel, is_row_model
from ..problems.encoding import Encoding
from ..storage.input_table import InputTotals
from ..storage.models import load
from .precision import decode_rows, encode_rows, get_sample_dtype

if TYPE_CHECKING:
    from ..convolutional.encoding import ConvolutionalEncoding
    from ..models.filters import Filters

MODEL_FILE_NAME = "model.job"
"""The copy of the model, in the job directory, that an executor's workers load."""
_MAX_BLOCK_VALUES = 1 << 22
"""The maximum of `n_signals * n_features` in a block, which bounds the memory of a task."""
_MAX_BLOCK_PRODUCTS = 1 << 34
"""The maximum of `n_signals * n_atoms * n_features` in a block, which bounds the work lost on a crash."""
_MIN_BLOCK_SIGNALS = 64
"""The minimum signal count of a block, which amortizes the fixed cost of a solver call."""


class TaskInputError(Exception):
    """A task's input is invalid. Each argument is one error message. The remaining tasks still run."""


@dataclasses.dataclass
class EncodeContext:
    """A model with its settings. Pickling transfers the job directory's path instead of the model.

    Attributes
    ----------
    options : dict
        The keyword arguments of the model's `encode_without_warning`.
    settings : dict
        All parameters that determine the codes, keyed by their attribute names in the output file.
    solver_lock : context manager
        Serializes the solver calls of local tasks: one task uses all threads while other tasks perform I/O.
    """

    model: Model
    options: dict[str, Any]
    settings: dict[str, Any]
    job_directory: Path
    n_threads: int
    sharded: bool = False
    solver_lock: contextlib.AbstractContextManager[Any] = dataclasses.field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        pickled_settings = pickle.dumps((self.options, self.settings))  # Bytes are a hashable cache key.
        return _load_context, (pickled_settings, self.job_directory, self.n_threads, self.sharded)

    @functools.cached_property
    def block_size(self) -> int:
        """The number of values in a block of signals that is solved in one call."""
        n_atoms, n_features = self.model.pixel_atoms.shape
        return max(_MIN_BLOCK_SIGNALS * n_features, min(_MAX_BLOCK_VALUES, _MAX_BLOCK_PRODUCTS // n_atoms))

    @functools.cached_property
    def solver_dtype(self) -> np.dtype:
        return np.dtype(self.settings["dtype"])

    @functools.cached_property
    def has_signal_space_residuals(self) -> bool:
        """Whether the solver's atoms equal `pixel_atoms`, so that its residuals are reconstruction errors."""
        model = self.row_model
        return model.supports_missing_values and np.array_equal(np.asarray(model), model.pixel_atoms)

    @functools.cached_property
    def _supports_missing_values(self) -> bool:
        """Whether the coder accepts `observed`. Projections, sketches and the structured coders do not."""
        return self.row_model.supports_missing_values and self.options.keys().isdisjoint(
            ("refine", "groups", "group_size")
        )

    @functools.cached_property
    def group_size(self) -> int:
        """The number of consecutive signals that are coded jointly, or 1 if `options` has no `group_size`."""
        return _checks.check_int(self.options.get("group_size", 1), "group_size")

    @property
    def row_model(self) -> RowModel:
        assert is_row_model(self.model)
        return self.model

    def encode_rows(
        self, signals: np.ndarray, observed: np.ndarray | None = None, group_sizes: np.ndarray | None = None
    ) -> Encoding:
        """Encode `signals`, ignoring the values where `observed` is False.

        `group_sizes`, with one size per group of signals, replaces the option `group_size`.
        """
        model = self.row_model
        options = self.options if group_sizes is None else self.options | {"group_size": group_sizes}
        if observed is not None and not self._supports_missing_values:
            # The coder requires complete rows, so impute the intercept plus the mean of the row.
            channel_count = model.preprocessing.channels if model.preprocessing.center else 1
            centering = Preprocessing(channels=channel_count, center=True)
            shifted_signals = subtract_intercept(signals, model.intercept)
            signals = centering.restore(*centering.apply(shifted_signals, observed=observed))
            if model.intercept is not None:
                signals += model.intercept
            observed = None
        with self.solver_lock:
            raise_if_cancelled()
            return encode_rows(model, signals, self.solver_dtype, self.n_threads, observed, **options)

    def decode_rows(self, encoding: Encoding, stored_dtype: np.dtype) -> np.ndarray:
        """Reconstruct the rows of `encoding` in the precision that `decode_file` uses for `stored_dtype`."""
        return decode_rows(self.row_model, encoding, get_sample_dtype(stored_dtype, self.solver_dtype))

    def encode_frame(self, samples: np.ndarray, observed: np.ndarray | None = None) -> ConvolutionalEncoding:
        """Encode a whole signal, image or volume with filters. The last axis of `samples` is channels."""
        # Imported on first use, to reduce the start-up time.
        from ..convolutional.validation import fill_missing_samples

        filters, samples = cast("Filters", self.model).channels_last, fill_missing_samples(samples, observed)
        sample_dtype, offset = get_sample_dtype(samples.dtype, self.solver_dtype), None
        if filters.knot_spacing and (sample_dtype != self.solver_dtype or is_wide_integer(samples.dtype)):
            samples = samples if is_wide_integer(samples.dtype) else samples.astype(sample_dtype, copy=False)
            offset = samples.min(axis=tuple(range(samples.ndim - 1)))
            samples = subtract_before_rounding(samples, offset).astype(self.solver_dtype)
        else:
            samples = samples.astype(sample_dtype, copy=False)
        with self.solver_lock:
            raise_if_cancelled()
            encoding = filters.encode_without_warning(
                samples, self.n_threads, observed=observed, **self.options
            )
        if offset is None or encoding.low_frequencies is None:
            return encoding
        # B-splines are a partition of unity, so adding `offset` to the knots adds `offset` to the samples.
        return dataclasses.replace(
            encoding, low_frequencies=encoding.low_frequencies + offset.astype(np.float64)
        )

    def check_options(self) -> None:
        """Raise an error for invalid `options` before any work, by encoding an empty or all-zero input."""
        if self.solver_dtype.kind == "c":
            for option_name in self.options.keys() & REAL_CODER_OPTIONS:
                raise ValueError(
                    f"{option_name}={self.options[option_name]} requires real signals and atoms, but the "
                    "input or the dictionary is complex; specify --alpha or --nonzero (alpha= or n_nonzero=)"
                )
        if is_row_model(self.model):
            self.encode_rows(np.zeros((0, self.model.pixel_atoms.shape[1]), self.solver_dtype))
        else:
            self.encode_frame(np.zeros(cast("Filters", self.model).channels_last.shape, self.solver_dtype))


@functools.lru_cache(maxsize=1)
def _load_context(
    pickled_settings: bytes, job_directory: Path, n_threads: int, sharded: bool
) -> EncodeContext:
    """Rebuild an `EncodeContext` in a worker. The result is cached, so each worker loads the model once."""
    model = load(job_directory / MODEL_FILE_NAME)
    options, settings = pickle.loads(pickled_settings)
    solver_lock = contextlib.nullcontext()
    return EncodeContext(model, options, settings, job_directory, n_threads, sharded, solver_lock)


def compute_solver_totals(encoding: Encoding, row_slice: slice = slice(None)) -> InputTotals:
    """Return the solver names and the screening and sketching statistics of `row_slice` of `encoding`."""
    n_screened = 0 if encoding.n_screened is None else int(encoding.n_screened[row_slice].sum(dtype=np.int64))
    return InputTotals(
        n_screened=n_screened, sketch_size=int(encoding.sketch_size or 0), solver=encoding.solver or ""
    )
