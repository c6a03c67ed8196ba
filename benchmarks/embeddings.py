"""Plot the held-out fraction of variance unexplained (FVU) against CPU time, on GPT-2's token embeddings.

Every learner uses one thread, and evaluation is excluded from its time. Curves are saved in a JSON file, and
the plot includes those of earlier runs. On AMD CPUs, set OPENBLAS_CORETYPE=Haswell for SPAMS's OpenBLAS.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import scipy.sparse
import spams
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors import safe_open
from threadpoolctl import threadpool_limits

import sparsedict as sd

N_HELD_OUT = 2000
CHECKPOINT_GROWTH_FACTOR = 1.4
FIRST_CHECKPOINT_SECONDS = 1.0
PEER_BATCH_SIZE = 512
SPAMS_TIME_FRACTIONS = (0, 0.1, 0.33, 1)
"""The intended duration of each SPAMS run, relative to the time limit. The first run calibrates the steps."""
LEARNING_RATES = (1e-3, 3e-3, 1e-2)
ADAM_MEAN_DECAY = 0.9
ADAM_VARIANCE_DECAY = 0.999
ADAM_EPSILON = 1e-8
DECAY_TIME_FRACTION = 0.2
"""The learning rate falls linearly to zero over this final fraction of the time limit."""


class CurveRecorder:
    """Records `[cpu_seconds, *evaluate_model()]` at geometrically spaced times, in `points`."""

    def __init__(self, time_limit):
        self.time_limit, self.points = time_limit, []
        self._start_time, self._next_checkpoint = time.process_time(), FIRST_CHECKPOINT_SECONDS

    @property
    def elapsed_seconds(self):
        return time.process_time() - self._start_time

    def record_point(self, evaluate_model):
        seconds = self.elapsed_seconds
        self.points.append([seconds, *evaluate_model()])
        self._start_time = time.process_time() - seconds
        self._next_checkpoint = min(CHECKPOINT_GROWTH_FACTOR * seconds, self.time_limit)

    def record_point_if_due(self, evaluate_model):
        """Record a point if a checkpoint is due, and return whether that point reaches `time_limit`."""
        if self.elapsed_seconds < self._next_checkpoint:
            return False
        self.record_point(evaluate_model)
        return self.points[-1][0] >= self.time_limit


class TopKAutoencoder:
    """A TopK sparse autoencoder (Gao et al., 2024) without the auxiliary loss, trained by Adam.

    The encoder starts as a multiple of the decoder, whose rows have unit norm. The inputs must be centered.
    Only the encoder's forward pass is a dense product; the decoder and all gradients use the sparse codes.
    """

    def __init__(self, X_sample, n_atoms, n_nonzero, rng):
        self.n_nonzero, self.n_steps = n_nonzero, 0
        self.decoder = rng.standard_normal((n_atoms, X_sample.shape[1]), np.float32)
        self.decoder /= np.linalg.norm(self.decoder, axis=1, keepdims=True)
        self.encoder, self.encoder_bias = self.decoder.copy(), np.zeros(n_atoms, np.float32)
        self.decoder_bias = np.zeros(X_sample.shape[1], np.float32)
        reconstruction = self.encode_signals(X_sample) @ self.decoder
        self.encoder *= (reconstruction * X_sample).sum() / np.square(reconstruction).sum()
        self.parameters = [self.encoder, self.encoder_bias, self.decoder, self.decoder_bias]
        self.moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in self.parameters]

    def encode_signals(self, X):
        activations = X @ self.encoder.T + self.encoder_bias
        indices = np.argpartition(activations, -self.n_nonzero, axis=1)[:, -self.n_nonzero :]
        coefficients = np.maximum(np.take_along_axis(activations, indices, axis=1), 0)
        indptr = np.arange(len(X) + 1) * self.n_nonzero
        return scipy.sparse.csr_array((coefficients.ravel(), indices.ravel(), indptr), activations.shape)

    def compute_errors(self, X, codes):
        return codes @ self.decoder + self.decoder_bias - X

    def compute_gradients(self, X):
        """Return the gradients of half the summed squared error on `X`, in the order of `parameters`."""
        codes = self.encode_signals(X)
        errors, code_gradient = self.compute_errors(X, codes), codes.copy()
        supports = codes.indices.reshape(len(X), -1)
        products = [self.decoder[support] @ error for support, error in zip(supports, errors, strict=True)]
        code_gradient.data = np.concatenate(products) * (codes.data > 0)
        decoder_gradient = codes.T @ errors
        decoder_gradient -= np.vecdot(decoder_gradient, self.decoder)[:, None] * self.decoder
        return code_gradient.T @ X, code_gradient.sum(axis=0), decoder_gradient, errors.sum(axis=0)

    def run_step(self, X, learning_rate):
        self.n_steps += 1
        bias_correction = (1 - ADAM_VARIANCE_DECAY**self.n_steps) ** 0.5 / (1 - ADAM_MEAN_DECAY**self.n_steps)
        gradients = self.compute_gradients(X)
        # The moments are decayed sums, not means, and `gradient` is a buffer, which saves memory passes.
        step_size = learning_rate * bias_correction * (1 - ADAM_MEAN_DECAY) / (1 - ADAM_VARIANCE_DECAY) ** 0.5
        for parameter, gradient, moments in zip(self.parameters, gradients, self.moments, strict=True):
            first_moment, second_moment = moments
            first_moment *= ADAM_MEAN_DECAY
            first_moment += gradient
            second_moment *= ADAM_VARIANCE_DECAY
            second_moment += np.square(gradient, out=gradient)
            np.sqrt(second_moment, out=gradient)
            gradient += ADAM_EPSILON
            np.divide(first_moment, gradient, out=gradient)
            gradient *= step_size
            parameter -= gradient
        self.decoder /= np.sqrt(np.vecdot(self.decoder, self.decoder))[:, None]


def load_embeddings():
    """Return the training and held-out embeddings, centered and scaled to a mean squared norm of 1."""
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as file:
        X = np.random.default_rng(0).permutation(file.get_tensor("wte.weight"))
    X -= X[N_HELD_OUT:].mean(axis=0)
    X /= np.sqrt(np.vecdot(X, X).mean())
    return X[N_HELD_OUT:], X[:N_HELD_OUT]


def compute_fvu(X, errors):
    return float(np.square(errors).sum() / np.square(X - X.mean(axis=0)).sum())


def compute_omp_fvu(X, atoms, n_nonzero, positive=False):
    """Return the FVU of `X` with exact OMP codes on `atoms`."""
    codes = sd.omp(X, atoms, n_nonzero=n_nonzero, positive=positive, n_threads=1).codes
    return compute_fvu(X, X - codes @ atoms)


def measure_sparsedict(X_train, X_test, n_atoms, n_nonzero, time_limit):
    """Return the curves of default runs with signed and with non-negative codes."""

    def measure_curve(positive):
        options = {"n_nonzero": n_nonzero, "positive_codes": positive, "random_state": 0, "n_threads": 1}
        # A short run loads the compiled kernels.
        sd.learn_dictionary(X_train[: 2 * n_atoms], n_atoms, max_steps=2, **options)
        recorder = CurveRecorder(time_limit)

        def record_progress(progress):
            return recorder.record_point_if_due(
                lambda: [compute_omp_fvu(X_test, progress.atoms, n_nonzero, positive)]
            )

        model = sd.learn_dictionary(X_train, n_atoms, callback=record_progress, **options)
        if recorder.elapsed_seconds < time_limit:
            recorder.record_point(lambda: [compute_omp_fvu(X_test, model.atoms, n_nonzero, positive)])
        return recorder.points

    return {"sparsedict": measure_curve(False), "sparsedict, non-negative codes": measure_curve(True)}


def measure_spams(X_train, X_test, n_atoms, n_nonzero, time_limit):
    """Return the curve of `spams.trainDL` with OMP codes, from separate runs of increasing length.

    Resuming one run after each checkpoint would be quicker, but gives SPAMS a much higher FVU.
    """
    options = {"K": n_atoms, "mode": 3, "lambda1": n_nonzero, "batchsize": PEER_BATCH_SIZE, "numThreads": 1}
    points, n_steps = [], 2
    for time_fraction in SPAMS_TIME_FRACTIONS:
        if points:
            n_steps = max(round(n_steps * time_fraction * time_limit / points[-1][0]), n_steps + 1)
        start_time = time.process_time()
        atoms = spams.trainDL(X_train.T, iter=n_steps, verbose=False, **options).T
        points.append([time.process_time() - start_time, compute_omp_fvu(X_test, atoms, n_nonzero)])
    return {"SPAMS": points}


def measure_autoencoder(X_train, X_test, n_atoms, n_nonzero, time_limit):
    """Return the curves for the one of `LEARNING_RATES` that gives the lowest final FVU on `X_test`."""

    def measure_curve(learning_rate):
        recorder, rng = CurveRecorder(time_limit), np.random.default_rng(0)
        model = TopKAutoencoder(X_train[:PEER_BATCH_SIZE], n_atoms, n_nonzero, rng)

        def evaluate_model():
            errors = model.compute_errors(X_test, model.encode_signals(X_test))
            return compute_fvu(X_test, errors), compute_omp_fvu(X_test, model.decoder, n_nonzero)

        while not recorder.record_point_if_due(evaluate_model):
            decay = min(max(1 - recorder.elapsed_seconds / time_limit, 0) / DECAY_TIME_FRACTION, 1)
            indices = (model.n_steps * PEER_BATCH_SIZE + np.arange(PEER_BATCH_SIZE)) % len(X_train)
            model.run_step(X_train[indices], decay * learning_rate)
        print(f"{learning_rate=}: FVU {recorder.points[-1][1]:.4f} after {model.n_steps} steps", flush=True)
        return np.array(recorder.points)

    points = min(map(measure_curve, LEARNING_RATES), key=lambda points: points[-1, 1])
    return {
        "TopK autoencoder": points[:, [0, 1]].tolist(),
        "TopK autoencoder's atoms, with OMP codes": points[:, [0, 2]].tolist(),
    }


def plot_curves(curves, title, output_path):
    figure = Figure(figsize=(7, 4.8), layout="constrained")
    axes = figure.subplots()
    for label, points in sorted(curves.items(), key=lambda item: -item[1][-1][1]):
        color = {"sparsedict": "navy", "SPAMS": "gray"}.get(label.split(",")[0], "darkorange")
        axes.plot(*np.transpose(points), "o--" if "," in label else "o-", color=color, ms=3, label=label)
    axes.set(xscale="log", xlabel="CPU seconds, one thread", ylabel="held-out FVU", title=title)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(output_path, dpi=100)


LEARNERS = {"sparsedict": measure_sparsedict, "spams": measure_spams, "autoencoder": measure_autoencoder}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", nargs="*", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--atoms", type=int, default=2048)
    parser.add_argument("--nonzero", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30, help="the CPU time limit of each run")
    parser.add_argument("--curves", type=Path, default="embeddings.json", help="the file of saved curves")
    parser.add_argument("-o", "--output", default=Path(__file__).parents[1] / "docs" / "embeddings.png")
    arguments = parser.parse_args()

    title = f"GPT-2 token embeddings, {arguments.atoms:,} atoms, {arguments.nonzero} non-zeros"
    curves_by_title = json.loads(arguments.curves.read_text()) if arguments.curves.exists() else {}
    curves, datasets = curves_by_title.setdefault(title, {}), load_embeddings()
    for name in arguments.learners:
        with threadpool_limits(1):
            curves |= LEARNERS[name](*datasets, arguments.atoms, arguments.nonzero, arguments.seconds)
        arguments.curves.write_text(json.dumps(curves_by_title))
    for label, points in curves.items():
        print(f"{label}:", ", ".join(f"{fvu:.3f} at {seconds:.1f} s" for seconds, fvu in points))
    plot_curves(curves, title, arguments.output)
