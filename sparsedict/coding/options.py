"""The coding options that models, jobs and commands share.

The command line builds its flags from `OPTIONS` at start-up, so this module imports neither NumPy nor Numba.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ..solvers.names import OMP_METHODS
from ..solvers.names import SCREENINGS as SCREENINGS

SOLVERS = ("exact", "saddle")
REFINEMENTS = ("none", "refit", "certify")


class Option(NamedTuple):
    """A keyword of `Dictionary.encode` and `encode_file`, and the corresponding command-line flag."""

    name: str
    flag: str
    type: type | tuple[str, ...]  # float, int, bool, or a tuple of the valid strings
    help: str
    default: Any = None  # An option whose value equals `default` or is None counts as not specified.
    is_sequence: bool = False  # If True, the value is a sequence whose items have `type`.


OPTIONS = (
    Option("alpha", "--alpha", float, "The l1 penalty; by default the dictionary's alpha."),
    Option("n_nonzero", "--nonzero", int, "Code by OMP with at most this many atoms."),
    Option(
        "method", "--method", OMP_METHODS, "With --nonzero, multipass is faster and approximate.", "exact"
    ),
    Option("max_error", "--max-error", float, "Code by OMP until the error is at most this."),
    Option("constrained", "--constrained", bool, "Meet --max-error with the minimum l1 norm instead.", False),
    Option("max_l1", "--max-l1", float, "Code with at most this l1 norm."),
    Option("nnls", "--nnls", bool, "Code by non-negative least squares, with no penalty.", False),
    Option(
        "sum_to_one", "--sum-to-one", bool, "With --nnls, make each code's coefficients sum to one.", False
    ),
    Option("groups", "--groups", int, "Code by the group lasso, with one label per atom.", is_sequence=True),
    Option("weights", "--weights", float, "One penalty weight per atom, or per group.", is_sequence=True),
    Option("l1", "--l1", float, "With --groups, the sparse group lasso's l1 penalty."),
    Option("group_size", "--group-size", int, "Code this many consecutive signals with the same atoms."),
    Option("l2", "--l2", float, "The elastic net's ridge penalty.", 0),
    Option("positive", "--positive/--signed", bool, "Allow non-negative codes only; by default as learned."),
    Option("tol", "--tol", float, "The relative duality gap to reach."),
    Option("screening", "--screening", SCREENINGS, "The lasso's screening rule; auto by default.", "auto"),
    Option("solver", "--solver", SOLVERS, "saddle starts from a sketch, where that saves time.", "exact"),
    Option(
        "refine",
        "--refine",
        REFINEMENTS,
        "none and refit are faster, uncertified lasso codes from a sketch.",
        "certify",
    ),
)


CODER_SELECTORS = {
    "NNLS": ("nnls",),
    "alpha": ("alpha",),
    "a constrained lasso": ("max_l1", "constrained"),
    "OMP": ("n_nonzero", "max_error"),
}
"""The options that select each coder, in order of precedence. The keys name the coders in error messages."""
REAL_CODER_OPTIONS = ("nnls", "max_l1", "constrained")
"""The options that select a coder with no complex, group or joint variant."""

_ARRAY_OPTIONS = ("max_error", "max_l1", "group_size")
"""The options that may have one value per signal or signal group in memory, but are scalars in jobs."""
_SEQUENCE_OPTIONS = {option.name for option in OPTIONS if option.is_sequence}
_OPTION_DEFAULTS = {option.name: option.default for option in OPTIONS}
_SELECTING_OPTIONS = {name for names in CODER_SELECTORS.values() for name in names}


class CodingDefaults(Protocol):
    """The coding options that a model was learned with."""

    @property
    def alpha(self) -> float | None: ...
    @property
    def n_nonzero(self) -> int | None: ...
    @property
    def positive(self) -> bool: ...


def get_specified_options(options: Mapping[str, Any], allow_arrays: bool = False) -> dict[str, Any]:
    """Return the options that differ from their defaults, as Python scalars and lists.

    If `allow_arrays` is True, the values of `_ARRAY_OPTIONS` and `_SEQUENCE_OPTIONS` are not converted.
    """
    specified_options = {}
    for name, value in options.items():
        if allow_arrays and (name in _ARRAY_OPTIONS or name in _SEQUENCE_OPTIONS):
            if value is not None:
                specified_options[name] = value
            continue
        if name not in _OPTION_DEFAULTS:
            raise TypeError(f"{name} is not a coding option; the options are {', '.join(_OPTION_DEFAULTS)}")
        if name not in _SEQUENCE_OPTIONS and getattr(value, "ndim", 0) > 0:
            raise TypeError(f"{name} must be one value for all signals, not an array of shape {value.shape}")
        if name in _ARRAY_OPTIONS and isinstance(value, list | tuple):
            raise TypeError(f"{name} must be one value for all signals, not a sequence of {len(value)}")
        value = _convert_to_builtin(value)
        if value is not None and value != _OPTION_DEFAULTS[name]:
            specified_options[name] = value
    return specified_options


def _convert_to_builtin(value: Any) -> Any:
    """Return `value` with NumPy scalars converted to Python scalars, and sequences converted to lists."""
    if isinstance(value, list | tuple | range):
        return [_convert_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def complete_options(
    options: Mapping[str, Any], defaults: CodingDefaults, default_alpha: float | None = None
) -> dict[str, Any]:
    """Return the specified options, completed from `defaults` if they select no coder or sign constraint."""
    specified_options = get_specified_options(options, allow_arrays=True)
    if defaults.positive:
        specified_options.setdefault("positive", True)
    if not _SELECTING_OPTIONS.isdisjoint(specified_options):
        return specified_options
    if defaults.alpha is None and defaults.n_nonzero is not None:
        return specified_options | {"n_nonzero": defaults.n_nonzero}
    if defaults.alpha is None and default_alpha is None:
        raise ValueError(
            "the dictionary has no default sparsity: specify --alpha or --nonzero (alpha= or n_nonzero=)"
        )
    return specified_options | {"alpha": defaults.alpha or default_alpha}
