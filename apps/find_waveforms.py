"""Find the waveforms that recur in a signal, and plot where each occurs."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.io import wavfile

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("signal", nargs="?", help="a WAV or .npy file (default: a simulated recording)")
parser.add_argument("--waveforms", type=int, default=3, help="the number of filters to learn")
parser.add_argument("--length", type=int, default=64, help="the filter length, in samples")
parser.add_argument("--highpass", action="store_true", default=None, help="subtract baseline drift")
parser.add_argument("--shown", dest="n_plotted", type=int, default=3000, help="the number of samples to plot")
parser.add_argument("-o", "--output", default="find_waveforms.png")
arguments = parser.parse_args()


def simulate_recording(n_samples=60_000):
    """Return spikes, bursts and chirps at random, possibly overlapping times, plus Gaussian noise."""
    rng, t = np.random.default_rng(0), np.linspace(-1, 1, 50)
    waveforms = [
        -8 * t * np.exp(-40 * t**2),
        np.cos(25 * t) * np.exp(-5 * t**2),
        np.sin(5 * (t + 1) ** 2) * (1 - t**2) / 2,
    ]
    events = (rng.random((3, n_samples)) < 1 / 300) * rng.uniform(1, 2, (3, n_samples))
    clean = sum(
        np.convolve(event_train, waveform, "same")
        for event_train, waveform in zip(events, waveforms, strict=True)
    )
    return clean + 0.1 * rng.standard_normal(n_samples)


if arguments.signal is None:
    signal = simulate_recording()
else:
    is_wav = arguments.signal.lower().endswith(".wav")
    signal = wavfile.read(arguments.signal)[1] if is_wav else np.load(arguments.signal)
signal = signal.reshape(len(signal), -1).astype(np.float32)  # channels last

filter_shape = (arguments.length, signal.shape[1])
model = sd.learn_filters(
    [signal], arguments.waveforms, filter_shape, highpass=arguments.highpass, random_state=0
)
result = model.encode(signal)

figure = Figure(figsize=(12, 1.3 * (model.n_filters + 1.5)), layout="constrained")
axes_grid = figure.subplots(model.n_filters + 1, 2, width_ratios=(1, 7), sharex="col")
axes_grid[0, 0].set_axis_off()
axes_grid[0, 1].plot(signal[: arguments.n_plotted, 0], color="silver", linewidth=0.7, label="signal")
axes_grid[0, 1].plot(
    result.reconstruct()[: arguments.n_plotted, 0], color="black", linewidth=0.7, label="reconstruction"
)
axes_grid[0, 1].legend(loc="upper right", ncols=2)
for index, (waveform_axes, event_axes) in enumerate(axes_grid[1:]):
    positions, coefficients = result.occurrences(index)
    centers = positions[:, 0] + arguments.length // 2
    # An event between two samples has a non-zero at both, so adjacent non-zeros count as one event.
    n_events = np.count_nonzero(np.diff(centers, prepend=-np.inf) > arguments.length / 8)
    print(f"waveform {index}: {n_events:,} occurrences")
    waveform_axes.plot(model.filters[index], color=f"C{index}")
    waveform_axes.set_yticks([])
    is_plotted = centers < arguments.n_plotted
    event_axes.vlines(centers[is_plotted], 0, coefficients[is_plotted], color=f"C{index}")
    event_axes.axhline(0, color="silver", linewidth=0.7)
    event_axes.set_ylabel("coefficient")
axes_grid[-1, 1].set_xlabel("sample")
explained_variance = 1 - result.residual_norm**2 / np.square(signal - signal.mean(axis=0), dtype=float).sum()
print(f"explained variance: {explained_variance:.1%}")
figure.savefig(arguments.output, dpi=80)
