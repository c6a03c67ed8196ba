"""A sweep of convolutional coding against SPORCO, with filters learned using the default options."""

import numpy as np
from common import format_duration, format_durations, register_sweep, time_interleaved
from convolution import time_sporco_to_gap

import sparsedict as sd


@register_sweep("filters")
def sweep_convolution(data):
    photo = data.load_images("kodak")[3].astype(np.float32) / 255
    with np.load(data.directory / "signals" / "ecg_208.npz") as file:
        ecg = file["ecg"].astype(np.float32)
    video = np.stack(
        [
            photo[2 * frame_index : 2 * frame_index + 40, frame_index : frame_index + 40, 1]
            for frame_index in range(24)
        ]
    )
    for signal, n_filters, shape in (
        (ecg[:1000], 3, (9,)),
        (ecg[:20_000], 6, (50,)),
        (ecg[:30_000], 4, (700,)),
        (photo[:33, :47, 0], 5, (3, 3)),
        (photo[:150, :130, 1], 100, (6, 6)),
        (photo[:200, :200, 2], 12, (21, 21)),
        (video, 10, (5, 5, 5)),
    ):
        if signal.ndim > 1:
            signal = np.diff(signal)  # Removes the low frequencies.
        (learning_seconds,), (model,) = time_interleaved(
            lambda x=signal, n=n_filters, shape=shape: sd.learn_filters(
                [x], n, shape, random_state=0, n_threads=1
            ),
            repeats=2,
        )
        (seconds,), (result,) = time_interleaved(
            lambda x=signal, model=model: sd.conv_lasso(
                x, model, model.alpha, boundary="wrap", tol=1e-2, n_threads=1
            ),
            time_budget=1,
        )
        peer_seconds, n_steps, peer_gap = time_sporco_to_gap(signal, model.filters, model.alpha, 1e-2)
        label = f"`conv_lasso`: {signal.shape}, {n_filters} filters of {shape}"
        quality_report = (
            f"gap {result.gap:.4f} against {peer_gap:.4f} after {n_steps} steps; "
            f"learned in {format_duration(learning_seconds)}"
        )
        yield label, *format_durations(seconds, peer_seconds, "SPORCO"), quality_report
