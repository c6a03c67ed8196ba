"""Find the frequencies that several short, noisy records share, although samples are missing.

Each record is a sum of a few complex sinusoids, with its own amplitudes and phases: the Doppler shifts at the
antennas of a radar, or the vibration modes at several sensors. Missing samples raise the periodogram's
sidelobes above the weak lines. OMP subtracts each line with its sidelobes, and joint OMP also combines the
records, so it finds lines that are below the noise of one record.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import maximum_filter1d

import sparsedict as sd

OVERSAMPLING = 16
"""The number of atoms per Fourier bin. A line between two atoms leaves a residual of at most −25 dB."""
SIMULATED_LEVELS_DB = np.array([10, 3, -6, -12])
"""The power of each simulated line per sample, relative to the noise."""
N_SIMULATED_RECORDS = 8
"""The number of antennas of the simulated radar."""
N_SIMULATED_SAMPLES = 96
"""The number of pulses per simulated record, of which half are missing."""

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "records",
    nargs="?",
    help="a .npy file with one record per row, and NaN for missing samples (default: simulated radar echoes)",
)
parser.add_argument("--lines", type=int, default=4, help="the number of lines; a real sinusoid has two")
parser.add_argument("-o", "--output", default="spectral_lines.png")
arguments = parser.parse_args()


def simulate_records(n_trials=200):
    """Return records of shape (n_trials, n_records, n_samples), and the line frequencies of each trial."""
    rng, n_lines = np.random.default_rng(0), len(SIMULATED_LEVELS_DB)
    # Each line has a random frequency in its own band, and a random phase in each record.
    bands = rng.permuted(np.tile(np.arange(n_lines), (n_trials, 1)), axis=1)
    line_frequencies = (bands + rng.uniform(0.05, 0.95, bands.shape)) / n_lines - 0.5
    phases = rng.uniform(0, 2 * np.pi, (n_trials, N_SIMULATED_RECORDS, n_lines))
    amplitudes = 10 ** (SIMULATED_LEVELS_DB / 20) * np.exp(1j * phases)
    records = amplitudes @ np.exp(2j * np.pi * line_frequencies[..., None] * np.arange(N_SIMULATED_SAMPLES))
    records += (rng.standard_normal(records.shape) + 1j * rng.standard_normal(records.shape)) / np.sqrt(2)
    records[..., rng.permutation(N_SIMULATED_SAMPLES)[: N_SIMULATED_SAMPLES // 2]] = np.nan
    return records, line_frequencies


def find_peaks(power_spectra):
    """Return the indices of the `arguments.lines` highest peaks of each row, at least a Fourier bin apart."""
    neighbor_maxima = maximum_filter1d(power_spectra, 2 * OVERSAMPLING + 1, mode="wrap")
    return np.argsort(-power_spectra * (power_spectra >= neighbor_maxima), axis=1)[:, : arguments.lines]


if arguments.records is None:
    records, true_frequencies = simulate_records()
else:
    records, true_frequencies = np.atleast_2d(np.load(arguments.records))[None], None
if records.ndim != 3:
    parser.error(f"{arguments.records} must have one record per row, but has shape {records.shape[1:]}")
n_trials, n_records, n_samples = records.shape
sample_times = np.flatnonzero(np.isfinite(records).all(axis=(0, 1)))
if not 0 < arguments.lines < len(sample_times):
    parser.error(f"--lines must be positive and below {len(sample_times)}, the samples that all records have")

# The atoms are sinusoids on a fine frequency grid, at the times of the observed samples.
frequencies = np.linspace(-0.5, 0.5, OVERSAMPLING * n_samples, endpoint=False)
atoms = np.exp(2j * np.pi * np.outer(frequencies, sample_times))
signals = records[..., sample_times].reshape(n_trials * n_records, -1)
amplitudes_by_method = {
    "periodogram": signals @ atoms.conj().T / len(sample_times),
    "OMP": sd.omp(signals, atoms, n_nonzero=arguments.lines).codes.toarray(),
    "joint OMP": sd.joint_omp(signals, atoms, n_records, n_nonzero=arguments.lines).codes.toarray(),
}

figure = Figure(figsize=(10, 7), layout="constrained")
method_axes = figure.subplots(len(amplitudes_by_method), sharex=True, sharey=True)
for axes, (method, amplitudes) in zip(method_axes, amplitudes_by_method.items(), strict=True):
    # Every method averages its power spectrum over the records of a trial.
    power_spectra = (abs(amplitudes) ** 2).reshape(n_trials, n_records, -1).mean(axis=1)
    peak_indices = find_peaks(power_spectra)
    axes.plot(frequencies, np.sqrt(power_spectra[0]), linewidth=0.8)
    axes.plot(frequencies[peak_indices[0]], np.sqrt(power_spectra[0, peak_indices[0]]), "o", label="estimate")
    axes.set(title=method, ylabel="amplitude")
    if true_frequencies is None:
        print(f"{method}: cycles per sample =", *(f"{f:.4f}" for f in np.sort(frequencies[peak_indices[0]])))
        continue
    axes.plot(true_frequencies[0], 10 ** (SIMULATED_LEVELS_DB / 20), "kx", label="truth")
    frequency_errors = abs(frequencies[peak_indices][:, None] - true_frequencies[..., None]).min(axis=2)
    detection_rates = (frequency_errors < 0.5 / n_samples).mean(axis=0)
    rate_descriptions = map("{:.0%} at {} dB".format, detection_rates, SIMULATED_LEVELS_DB, strict=True)
    print(f"{method}: lines found within half a Fourier bin:", ", ".join(rate_descriptions))
method_axes[0].legend(loc="upper right")
method_axes[-1].set_xlabel("cycles per sample")
figure.savefig(arguments.output, dpi=80)
