"""The data types that the planner passes to the solvers, and that the solvers return."""

import enum
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from .._kernels.problem import ReportArrays
from .codes import CsrCodes
from .sketch import AtomSketch


class Deferral(enum.Enum):
    """The reason for which a solver defers signals to a later step of the plan."""

    FAILED_CHECK = enum.auto()
    """The code failed its optimality check."""
    DENSE_SUPPORT = enum.auto()
    """The support exceeded `Step.max_support`."""
    LARGE_SUPPORT = enum.auto()
    """The supports are large enough to amortize a Gram matrix."""
    TINY_LAM = enum.auto()
    """The constraint requires lam <= `MIN_CERTIFIED_LAM`, which the working-set solver cannot certify."""

    @property
    def has_warm_start(self) -> bool:
        """Whether the next solver is warm-started from the current codes."""
        return self in (Deferral.LARGE_SUPPORT, Deferral.TINY_LAM)


class Step(NamedTuple):
    """One solver of a plan, with its settings."""

    solver: str
    handles: Deferral | None = None  # None for the first step, which processes all signals
    screening: str = "none"
    max_support: float = math.inf
    screening_sketch: AtomSketch | None = None
    n_passes: int | None = None  # the multipass OMP pass count; None derives it from `n_nonzero`


class Plan(NamedTuple):
    """An ordered list of solvers. Each later step solves the signals that earlier steps deferred to it."""

    steps: tuple[Step, ...]
    warm_start_sketch: AtomSketch | None = None
    needs_probe: bool = False  # whether to skip steps[0] if its success rate on a sample is low


class Solution(NamedTuple):
    """A solver's codes and the terms of their certificates."""

    codes: CsrCodes
    report: ReportArrays
    deferred: Mapping[Deferral, np.ndarray] = MappingProxyType({})  # row indices, never an empty array


def defer_unconverged(codes: CsrCodes, report: ReportArrays) -> Solution:
    """Return a `Solution` that defers every signal for which `report.converged` is False."""
    if np.count_nonzero(report.converged) == len(report.converged):
        return Solution(codes, report)
    return Solution(codes, report, {Deferral.FAILED_CHECK: np.flatnonzero(~report.converged)})
