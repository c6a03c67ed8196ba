"""The seed of a learning run, and the independent random streams derived from it."""

import enum

import numpy as np

from .. import _checks


class RandomStream(enum.IntEnum):
    """The purpose of a stream. Changing a value changes every result, and breaks exact resumption."""

    SHUFFLE = 1
    RANGE_FINDER = 2
    SKETCH_SAMPLE = 3
    SOURCE_SAMPLE = 11
    BLOCK_ORDER = 12
    BUFFER_SHUFFLE = 13


_RESEEDING_STREAM = 2


def draw_seed(random_state: _checks.RandomState) -> int:
    """Return a seed from `random_state` below 2**62, so that `seed + depth` cannot overflow int64."""
    return int(_checks.check_random_state(random_state).integers(2**62))


def make_rng(seed: int, stream: RandomStream) -> np.random.Generator:
    """Return the generator of `stream` for the run with `seed`."""
    return np.random.default_rng([seed, stream.value])


def make_reseeding_rng(seed: int, step: int) -> np.random.Generator:
    """Return the reseeding generator. It depends only on `seed` and `step`, so resuming is exact."""
    return np.random.default_rng([seed, step, _RESEEDING_STREAM])
