"""Upper limits on atom and step counts.

The checks need no data, so a job can call them before it reads its input.
"""

from collections.abc import Sequence

import numpy as np

from .. import _checks

MAX_ATOMS = 1 << 19
"""The maximum number of atoms in a model, over all its levels: 8 times a large model of 65,536 atoms."""
MAX_STEPS = 1_000_000
"""The maximum number of steps or iterations: 1,000 times the default of online learning."""


def check_atom_count(n_atoms: int, name: str = "n_atoms") -> int:
    """Return `n_atoms` as an int. Raise ValueError unless it is between 1 and `MAX_ATOMS`."""
    n_atoms = _checks.check_int(n_atoms, name)
    if n_atoms > MAX_ATOMS:
        raise ValueError(f"{name}={n_atoms:,} exceeds the limit of {MAX_ATOMS:,} atoms; specify fewer")
    return n_atoms


def check_level_atom_counts(n_atoms: int | Sequence[int], name: str = "n_atoms") -> list[int]:
    """Return the atom count of each level. Raise ValueError if their sum exceeds `MAX_ATOMS`.

    An int specifies a single level.
    """
    atom_counts = [check_atom_count(count, name) for count in np.atleast_1d(n_atoms).tolist()]
    if not atom_counts:
        raise ValueError(f"{name}={n_atoms!r} is empty; specify at least one level")
    if sum(atom_counts) > MAX_ATOMS:
        raise ValueError(
            f"{name}={tuple(atom_counts)} sums to {sum(atom_counts):,}, which exceeds the limit of "
            f"{MAX_ATOMS:,} atoms over all levels; specify fewer"
        )
    return atom_counts


def check_step_count(n_steps: int, name: str = "max_steps") -> int:
    """Return `n_steps` as an int. Raise ValueError unless it is between 1 and `MAX_STEPS`."""
    n_steps = _checks.check_int(n_steps, name)
    if n_steps > MAX_STEPS:
        raise ValueError(f"{name}={n_steps:,} exceeds the limit of {MAX_STEPS:,}; specify a smaller value")
    return n_steps
