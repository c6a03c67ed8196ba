"""Summary statistics of a file of codes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from .._files import StrPath
from ..storage.codes import open_codes
from ..storage.codes_file import CodeCounts
from ..storage.input_table import UNKNOWN_SOLVER, InputEntry, InputTotals


@dataclasses.dataclass
class Summary:
    """Totals over all encoded signals, as `encode_file` returns them.

    Errors are measured on the output of `decode_file`, in the input's units, excluding no-data values.
    The errors are None if the sum of the squared values overflows float64.

    Attributes
    ----------
    n_signals, n_nonzero, n_unconverged : int
        The numbers of signals, of stored coefficients, and of codes with ``converged=False``, which
        missed their tolerance or bound or are uncertified.
    worst_gap : float or None
        The largest relative duality gap. None for OMP and for uncertified codes, which have no gap.
    screened_share : float or None
        The mean fraction of the atoms, from 0 to 1, that screening eliminated. None for OMP.
    sketch_size : int or None
        The dimension of the sketch, if the solver used one.
    rmse : float or None
        The root mean square error per value.
    relative_error : float or None
        ``‖x − x̂‖ / ‖x‖`` over all values.
    psnr : float or None
        For images and volumes, in dB. The peak is the largest value that unsigned samples can have,
        and otherwise the range of the file's values.
    convolutional : bool
        Whether the model is `Filters`. A signal is then a position with a non-zero coefficient.
    n_uncertified : int
        The number of codes from ``refine="none"`` or ``"refit"``, whose duality gap was not computed.
    solver : str or None
        The solvers that computed the codes, joined by "+" as in `Encoding.solver`. None for filters, and
        for files of release 0.2.0 or earlier; shards that such a release wrote are listed as "unknown".

    Examples
    --------
    >>> import numpy as np, sparsedict as sd
    >>> np.save("signals.npy", 4 * np.eye(4))
    >>> summary = sd.encode_file("signals.npy", "codes.h5", np.eye(4), alpha=1.0)
    >>> summary.n_nonzero, summary.relative_error
    (4, 0.25)
    """

    n_signals: int = 0
    n_nonzero: int = 0
    n_unconverged: int = 0
    worst_gap: float | None = None
    screened_share: float | None = None
    sketch_size: int | None = None
    rmse: float | None = None
    relative_error: float | None = None
    psnr: float | None = None
    convolutional: bool = False
    n_uncertified: int = 0
    solver: str | None = None

    def __str__(self) -> str:
        summary_phrases = [
            f"{self.n_signals:,} signals",
            f"{self.n_nonzero / max(self.n_signals, 1):.1f} non-zeros per signal",
        ]
        if self.convolutional:
            summary_phrases = [f"{self.n_nonzero:,} non-zeros at {self.n_signals:,} positions"]
        if self.worst_gap is not None:
            summary_phrases.append(f"worst gap {self.worst_gap:.1e}")
        if self.n_unconverged > self.n_uncertified:
            summary_phrases.append(f"{self.n_unconverged - self.n_uncertified:,} not converged")
        if self.n_uncertified:
            summary_phrases.append(f"{self.n_uncertified:,} uncertified")
        if self.solver:
            summary_phrases.append(f"solver {self.solver}")
        if self.screened_share is not None:
            summary_phrases.append(f"{self.screened_share:.1%} of atoms screened")
        if self.sketch_size:
            summary_phrases.append(f"sketch of {self.sketch_size:,} dimensions")
        if self.rmse is not None:
            summary_phrases.append(f"RMS error {self.rmse:.4g} ({self.relative_error:.2%})")
        if self.psnr is not None:
            summary_phrases.append(f"PSNR {self.psnr:.2f} dB")
        return ", ".join(summary_phrases)


def make_summary(
    code_counts: CodeCounts, input_entries: Sequence[InputEntry], n_atoms: int, settings: dict[str, Any]
) -> Summary:
    """Return the summary of `code_counts` and `input_entries`. The errors are None for format version 1."""
    summary = Summary(
        code_counts.n_signals,
        code_counts.n_nonzero,
        code_counts.n_unconverged,
        code_counts.max_gap,
        convolutional="convolutional" in settings,
        n_uncertified=code_counts.n_uncertified,
    )
    series_totals: list[InputTotals] = []
    for input_entry in input_entries:
        if input_entry.frame and series_totals:
            series_totals[-1] = series_totals[-1].merge_with(input_entry.totals)
        else:
            series_totals.append(input_entry.totals)
    overall_totals = functools.reduce(InputTotals.merge_with, series_totals)
    if overall_totals.solver not in ("", UNKNOWN_SOLVER) and not summary.convolutional:
        summary.solver = overall_totals.solver
    if overall_totals.n_values == 0:
        return summary
    if summary.worst_gap is not None and not summary.convolutional:
        summary.screened_share = overall_totals.n_screened / (summary.n_signals * n_atoms)
    summary.sketch_size = overall_totals.sketch_size or None
    if not math.isfinite(
        overall_totals.squared_error + overall_totals.squared_norm
    ):  # The sums overflowed float64.
        return summary
    summary.rmse = math.sqrt(overall_totals.squared_error / overall_totals.n_values)
    summary.relative_error = (
        math.sqrt(overall_totals.squared_error / overall_totals.squared_norm)
        if overall_totals.squared_norm
        else 0.0
    )
    if all("X" in input_entry.axes and "Y" in input_entry.axes for input_entry in input_entries):
        peak_normalized_error = sum(
            (math.sqrt(totals.squared_error) / (totals.range_max - totals.range_min)) ** 2
            for totals in series_totals
            if totals.range_max > totals.range_min
        )
        if peak_normalized_error:
            summary.psnr = 10 * math.log10(overall_totals.n_values / peak_normalized_error)
        elif not overall_totals.squared_error:  # The PSNR of an inexact constant image is undefined.
            summary.psnr = math.inf
    return summary


def summarize_codes_file(path: StrPath) -> Summary:
    """Return the summary of the codes at `path`. All codes are read, and their checksums verified."""
    with open_codes(path) as reader:
        return make_summary(
            CodeCounts.from_blocks(reader.iter_blocks()),
            reader.read_inputs(),
            reader.n_atoms,
            reader.settings,
        )
