"""Sweeps of patch extraction, random projections and denoising."""

import numpy as np
import spams
from common import compute_psnr, format_durations, register_sweep, time_interleaved
from sklearn.feature_extraction.image import extract_patches_2d, reconstruct_from_patches_2d
from sklearn.random_projection import GaussianRandomProjection

import sparsedict as sd

TIMING_OPTIONS = {"repeats": 9, "time_budget": 0.5}


def _compare_patch_functions(image, patch_size):
    label = f"{'×'.join(map(str, image.shape))} {image.dtype}, size {patch_size}"
    times, (our_patches, peer_patches) = time_interleaved(
        lambda: sd.extract_patches(image, patch_size),
        lambda: extract_patches_2d(image, (patch_size, patch_size)),
        **TIMING_OPTIONS,
    )
    is_identical = np.array_equal(our_patches, peer_patches.reshape(our_patches.shape))
    yield (
        f"`extract_patches`: {label}",
        *format_durations(*times, "scikit-learn"),
        "identical" if is_identical else "DIFFERENT",
    )
    times, images = time_interleaved(
        lambda: sd.assemble_patches(our_patches, image.shape, patch_size),
        lambda: reconstruct_from_patches_2d(peer_patches, image.shape),
        **TIMING_OPTIONS,
    )
    quality_report = "error " + " against ".join(f"{abs(output - image).max():.0e}" for output in images)
    yield f"`assemble_patches`: {label}", *format_durations(*times, "scikit-learn"), quality_report


@register_sweep("patches")
def sweep_patches(data):
    photo = data.load_images("kodak")[0]
    for image, patch_size in (
        (photo[:33, :21, 0].astype(float), 3),
        (photo[:, :, 0].astype(np.float32), 2),
        (photo[:, :, 0].astype(float), 7),
        (photo[:301, :257].astype(np.float32), 11),
        (photo[:120, :130].astype(np.float32), 64),
    ):
        yield from _compare_patch_functions(image, patch_size)


def _compare_projection(X, n_dims, kind):
    times, results = time_interleaved(
        lambda: sd.random_projection(X.shape[1], n_dims, kind, 0).apply(X, n_threads=1),
        lambda: GaussianRandomProjection(n_dims, random_state=0).fit_transform(X),
        **TIMING_OPTIONS,
    )
    quality_report = "energy ratio " + " against ".join(
        f"{np.mean(output**2) * n_dims / X.shape[1]:.2f}" for output in results
    )
    return (
        f"`{kind}` projection: {len(X):,} signals, {X.shape[1]:,} to {n_dims}",
        *format_durations(*times, "scikit-learn"),
        quality_report,
    )


@register_sweep("projections")
def sweep_projections(data):
    for n_signals, n_features, n_dims in (
        (1, 64, 16),
        (1_000_000, 9, 3),
        (20_000, 777, 101),
        (2000, 12_288, 600),
    ):
        X = np.random.default_rng(0).standard_normal((n_signals, n_features), np.float32)
        for kind in ("gaussian", "fast") if n_features > 1000 else ("gaussian",):
            yield _compare_projection(X, n_dims, kind)


def make_dct_atoms(patch_size, n_frequencies):
    """Return the overcomplete 2-D DCT with `n_frequencies` per axis, without the constant atom."""
    cosines = np.cos(np.pi / n_frequencies * np.outer(np.arange(n_frequencies), np.arange(patch_size) + 0.5))
    cosines[1:] -= cosines[1:].mean(axis=1, keepdims=True)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    return np.kron(cosines, cosines)[1:].astype(np.float32)


def denoise_with_ksvd(noisy, sigma):
    """Denoise by Elad and Aharon's method, using SPAMS: ten approximate K-SVD steps on 40,000 patches."""
    patches = sd.extract_patches(noisy.astype(np.float32), 8)
    mean = patches.mean(axis=1, keepdims=True)
    patches -= mean
    D, sample = make_dct_atoms(8, 16), np.random.default_rng(0).permutation(patches)[:40_000]

    def encode_patches(X):
        return spams.omp(X.T, D.T, L=32, eps=64 * (1.15 * sigma) ** 2, lambda1=0.0, numThreads=1).tocsr()

    for _ in range(10):
        W = encode_patches(sample)
        R = sample - W.T @ D
        for j in np.flatnonzero(np.diff(W.indptr)):
            rows, w = W.indices[W.indptr[j] : W.indptr[j + 1]], W.data[W.indptr[j] : W.indptr[j + 1]]
            E = R[rows] + np.outer(w, D[j])
            D[j] = w @ E / np.linalg.norm(w @ E)
            R[rows] = E - np.outer(E @ D[j], D[j])
    return (
        64 * sd.assemble_patches(encode_patches(patches).T @ D + mean, noisy.shape, 8) + 30 / sigma * noisy
    ) / (64 + 30 / sigma)


@register_sweep("denoising")
def sweep_denoising(data):
    photo = data.load_images("kodak")[2].mean(axis=2)
    for clean, sigma in (
        (photo[:40, :57], 25),
        (photo[:301, :203], 5),
        (photo, 60),
        (np.tile(photo, (2, 3)), 15),
    ):
        noisy = np.random.default_rng(0).normal(clean, sigma)
        times, results = time_interleaved(
            lambda noisy=noisy, sigma=sigma: sd.denoise(noisy, sigma, passes=0, n_threads=1),
            lambda noisy=noisy, sigma=sigma: denoise_with_ksvd(noisy, sigma),
            **TIMING_OPTIONS,
        )
        quality_report = " against ".join(f"{compute_psnr(output, clean):.2f} dB" for output in results)
        yield (
            f"`denoise`, `passes=0`: {clean.shape[0]}×{clean.shape[1]}, σ = {sigma}",
            *format_durations(*times, "K-SVD on SPAMS"),
            quality_report,
        )
