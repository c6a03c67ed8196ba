"""Checkpoints of filter learning: a model file with the additional group "run_state".

The string keys in this module are stored names, and are independent of the field names of the state.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ..convolutional._layout import Activations, concatenate_activations
from ..io.errors import translate_read_errors
from ..learning.filters.progress import FilterIterate, FilterProgress, FilterRunState, FilterSchedule
from ..models.filters import Filters
from .container import create_file, open_file
from .datasets import append_rows, read_attributes, read_dataset
from .models import load, write_model


def save_filter_checkpoint(path: Path, progress: FilterProgress) -> None:
    """Write `progress` to `path`, replacing the previous checkpoint."""
    seed, fingerprint, iterate, schedule = progress.run_state
    activation_keys, coefficients = concatenate_activations(iterate.activations)
    datasets = {
        "filters": iterate.filters,
        "extrapolated_filters": iterate.extrapolated_filters,
        "intercept": iterate.intercept,
        "activation_keys": activation_keys,
        "activation_coefficients": coefficients,
        "activation_counts": np.array(
            [len(crop_activations.keys) for crop_activations in iterate.activations], np.int64
        ),
        "growth_sizes": np.array(schedule.growth_sizes, np.int64),
        "held_out_objectives": np.array(schedule.held_out_objectives, np.float64),
    }
    with create_file(path, "filters", overwrite=True) as file:
        write_model(file, progress.model)
        group = file.create_group("run_state")
        group.attrs.update(
            {
                "seed": seed,
                "fingerprint": fingerprint,
                "training_objective": iterate.training_objective,
                "steps_since_restart": iterate.steps_since_restart,
                "last_reseeding_step": schedule.last_reseeding_step,
                "final_stage_start": schedule.final_stage_start,
            }
        )
        for name, array in datasets.items():
            append_rows(group, name, array)


def load_filter_checkpoint(path: Path) -> FilterProgress:
    """Return the state that `save_filter_checkpoint` wrote to `path`."""
    with open_file(path, "filters") as file, translate_read_errors(path):
        group = file["run_state"]
        stored_fields: dict[str, Any] = read_attributes(group) | {
            name: read_dataset(group, name) for name in group
        }
        crop_starts = np.cumsum(stored_fields["activation_counts"][:-1])
        key_blocks = np.split(stored_fields["activation_keys"], crop_starts)
        coefficient_blocks = np.split(stored_fields["activation_coefficients"], crop_starts)
        iterate = FilterIterate(
            filters=stored_fields["filters"],
            extrapolated_filters=stored_fields["extrapolated_filters"],
            intercept=stored_fields["intercept"],
            training_objective=stored_fields["training_objective"],
            steps_since_restart=stored_fields["steps_since_restart"],
            activations=tuple(map(Activations, key_blocks, coefficient_blocks, strict=True)),
        )
        schedule = FilterSchedule(
            growth_sizes=tuple(stored_fields["growth_sizes"].tolist()),
            held_out_objectives=tuple(stored_fields["held_out_objectives"].tolist()),
            last_reseeding_step=stored_fields["last_reseeding_step"],
            final_stage_start=stored_fields["final_stage_start"],
        )
        run_state = FilterRunState(stored_fields["seed"], stored_fields["fingerprint"], iterate, schedule)
    model = load(path)
    assert isinstance(model, Filters)
    return FilterProgress(model, run_state)
