"""Checkpoints: the state of an unfinished learning run, with one HDF5 group per level.

The string keys in this module are part of the file format, and are independent of `Progress`'s field names.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..io.errors import translate_read_errors
from ..learning.progress import Progress
from .container import create_file, open_file
from .datasets import append_rows, read_attributes, read_dataset


def save_checkpoint(path: Path, levels: Sequence[Progress]) -> None:
    """Write the learner's state for each of `levels` to `path`, replacing the previous checkpoint."""
    with create_file(path, "checkpoint", overwrite=True) as file:
        for level_index, progress in enumerate(levels):
            _write_progress(file.create_group(str(level_index)), progress)


def load_checkpoint(path: Path) -> list[Progress]:
    """Return the learner's state for each level in the checkpoint at `path`."""
    with open_file(path, "checkpoint") as file, translate_read_errors(path):
        return [_read_progress(file[str(level_index)]) for level_index in range(len(file))]


def _write_progress(group: h5py.Group, progress: Progress) -> None:
    group.attrs.update(
        {
            "seed": progress.seed,
            "unit": progress.unit,
            "n_seen": progress.n_seen,
            "warm_up_alpha": progress.warm_up_alpha,
            "warm_up_nonzero": progress.warm_up_nonzero,
            "stage_start": progress.stage_start,
            "explained_variance": progress.explained_variance,
        }
    )
    datasets = {
        "atoms": progress.atoms,
        "latest": progress.latest,
        "usage": progress.usage,
        "idle": progress.idle,
        "born": progress.born,
        "records": progress.records,
        "checks": progress.checks,
        "sketched_atoms": progress.sketched_atoms,
        "common_part": progress.common_part,
        "batch_sizes": progress.batch_sizes,
        "intercept": progress.intercept,
        "stream_position": progress.stream_position,
    }
    for name, dataset_values in datasets.items():
        append_rows(group, name, dataset_values)


def _read_progress(group: h5py.Group) -> Progress:
    stored_fields: dict[str, Any] = read_attributes(group) | {
        name: read_dataset(group, name) for name in group
    }
    return Progress(
        atoms=stored_fields["atoms"],
        latest=stored_fields["latest"],
        seed=stored_fields["seed"],
        unit=stored_fields["unit"],
        usage=stored_fields["usage"],
        idle=stored_fields["idle"],
        born=stored_fields["born"],
        n_seen=stored_fields["n_seen"],
        records=stored_fields["records"],
        checks=stored_fields["checks"],
        # Format version 1 stores none of the remaining fields, so they have defaults.
        warm_up_alpha=stored_fields.get("warm_up_alpha", 0.0),
        warm_up_nonzero=stored_fields.get("warm_up_nonzero", 0),
        stage_start=stored_fields.get("stage_start", 0),
        sketched_atoms=stored_fields.get("sketched_atoms", np.empty(0)),
        common_part=stored_fields.get("common_part", np.empty(0)),
        # Format version 2 stores none of the remaining fields, so they have defaults.
        batch_sizes=stored_fields["batch_sizes"]
        if "batch_sizes" in stored_fields
        else _estimate_batch_sizes(stored_fields),
        intercept=stored_fields.get("intercept", np.empty(0)),
        stream_position=stored_fields.get("stream_position", np.zeros(2, np.int64)),
        explained_variance=stored_fields.get("explained_variance", np.nan),
    )


def _estimate_batch_sizes(stored_fields: dict[str, Any]) -> np.ndarray:
    """Return equal batch sizes that sum to the stored number of signals."""
    return np.diff(
        np.linspace(0, stored_fields["n_seen"], len(stored_fields["records"]) + 1).astype(np.int64)
    )
