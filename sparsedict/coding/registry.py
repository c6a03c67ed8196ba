"""The registry of coders, and the construction of a coder from options."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from .. import _checks
from ..problems.encoding import Coder
from .options import CODER_SELECTORS, get_specified_options

CODERS = {
    "NNLS": (".nnls", "NnlsCoder"),
    "alpha": (".lasso", "LassoCoder"),
    "a constrained lasso": (".constrained", "ConstrainedCoder"),
    "OMP": (".omp", "OmpCoder"),
    "groups": (".group_lasso", "GroupLassoCoder"),
    "a joint lasso": (".joint_lasso", "JointLassoCoder"),
    "joint OMP": (".joint_omp", "JointOmpCoder"),
}
"""For each coder name, the module and the name of a dataclass whose fields are that coder's options.

A module is imported on first use, so that a command loads only the solvers of its coder.
"""

_STRUCTURED_VARIANTS = {
    "alpha": {"groups": "groups", "group_size": "a joint lasso"},
    "OMP": {"group_size": "joint OMP"},
}
"""For a key of `CODER_SELECTORS`, the options that select a structured variant, and the variant's name."""

_DISABLING_VALUES = {"l1": 0, "positive": False}
"""The option values that only cancel a model's default. A coder without the option accepts them."""
_REQUIRED_OPTIONS = {"l1": "groups", "method": "n_nonzero", "sum_to_one": "nnls"}
"""For an option of a single coder, the option that selects that coder."""


@functools.cache
def _import_coder(coder_name: str) -> tuple[Callable[..., Coder], frozenset[str]]:
    """Return the class of the coder `coder_name`, and the names of its fields."""
    module_name, class_name = CODERS[coder_name]
    coder_class = getattr(importlib.import_module(module_name, __package__), class_name)
    return coder_class, frozenset(field.name for field in dataclasses.fields(coder_class))


def make_coder(**options: Any) -> Coder:
    """Return the coder that `options` select. Raise ValueError for an option that it does not accept."""
    specified_options = get_specified_options(options, allow_arrays=True)
    for coder_name, selector_options in CODER_SELECTORS.items():
        if not specified_options.keys().isdisjoint(selector_options):
            variants = _STRUCTURED_VARIANTS.get(coder_name, {})
            coder_name = next((variants[name] for name in variants if name in specified_options), coder_name)
            coder_class, field_names = _import_coder(coder_name)
            if unsupported_names := [
                name
                for name, value in specified_options.items()
                if name not in field_names
                and name not in selector_options
                and not (name in _DISABLING_VALUES and value == _DISABLING_VALUES[name])
            ]:
                raise ValueError(
                    f"{' and '.join(unsupported_names)} cannot be combined with {coder_name}; "
                    + "; ".join(_format_remedy(name, specified_options) for name in unsupported_names)
                )
            return coder_class(
                **{name: value for name, value in specified_options.items() if name in field_names}
            )
    raise ValueError(f"specify one of {', '.join(sorted(set().union(*CODER_SELECTORS.values())))}")


def _format_remedy(option_name: str, specified_options: dict[str, Any]) -> str:
    """Return the remedy for the unsupported option `option_name`, which may be a model's default."""
    required_name = _REQUIRED_OPTIONS.get(option_name)
    if required_name and required_name not in specified_options:
        return f"{option_name}={specified_options[option_name]!r} requires {required_name}"
    if option_name in _DISABLING_VALUES:
        return f"specify {option_name}={_DISABLING_VALUES[option_name]}"
    return f"omit {option_name}"


def get_group_boundaries(coder: Coder, n_signals: int) -> np.ndarray | None:
    """Return the row boundaries of the signal groups of `coder`, or None if it codes each row separately.

    A caller that splits `n_signals` rows into blocks must split them only at these boundaries.
    """
    group_size = getattr(coder, "group_size", None)
    return None if group_size is None else _checks.check_group_size(group_size, n_signals)


def compute_penalties(coder: Coder, codes: csr_array) -> np.ndarray:
    """Return the float64 penalty of `coder` for each row of `codes`, or zeros if `coder` has no penalty.

    The penalty of a signal group is divided equally among its rows.
    """
    if hasattr(coder, "compute_penalties"):
        return np.asarray(coder.compute_penalties(codes))
    return np.zeros(codes.shape[0])
