"""Single-threaded benchmarks of denoising and inpainting against peer libraries."""

import functools

import numpy as np
import skimage.data
from common import compute_psnr, format_duration, register_benchmark, time_call
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage.restoration import inpaint_biharmonic

import sparsedict as sd

denoise_serially = functools.partial(sd.denoise, n_threads=1)

MAX_TOLERATED_LOSS = 0.3
"""The loss in decibels above which blind denoising counts as damage."""


def run_block_matching(noisy, sigma, *, volume=False):
    """Denoise `noisy` with bm3d for a grayscale or color image, or with bm4d if `volume`."""
    import bm3d
    import bm4d

    profile = bm4d.BM4DProfile() if volume else bm3d.BM3DProfile()
    profile.num_threads = 1
    method = bm4d.bm4d if volume else bm3d.bm3d if noisy.ndim == 2 else bm3d.bm3d_rgb
    return 255 * method(noisy / 255, sigma / 255, profile)


def evaluate_method(method, degraded_inputs, clean):
    """Return the mean time and the mean PSNR of `method` on `degraded_inputs`, after a warm-up."""
    method(degraded_inputs[0])
    runs = [time_call(functools.partial(method, degraded_input)) for degraded_input in degraded_inputs]
    psnr_values = [
        compute_psnr(result, reference) for (_, result), reference in zip(runs, clean, strict=True)
    ]
    return np.mean([seconds for seconds, _ in runs]), np.mean(psnr_values)


def format_row(label, our_metrics, peer_name, peer_metrics):
    ratio = f"{peer_metrics[0] / our_metrics[0]:.1f}×"
    return (
        label,
        format_duration(our_metrics[0]),
        f"{peer_name} {format_duration(peer_metrics[0])}",
        ratio,
        f"{our_metrics[1]:.2f} dB against {peer_metrics[1]:.2f}",
    )


def add_gaussian_noise(clean, sigma):
    return [np.random.default_rng(seed).normal(image, sigma) for seed, image in enumerate(clean)]


def compare_denoisers(label, clean, sigma, variants, *, volume=False):
    noisy = add_gaussian_noise(clean, sigma)
    peer_metrics = evaluate_method(
        functools.partial(run_block_matching, sigma=sigma, volume=volume), noisy, clean
    )
    for variant, options in variants.items():
        our_metrics = evaluate_method(
            functools.partial(denoise_serially, **{"sigma": sigma} | options), noisy, clean
        )
        yield format_row(
            f"Denoising {label}, σ = {sigma}{variant}",
            our_metrics,
            "bm4d" if volume else "bm3d",
            peer_metrics,
        )


@register_benchmark("denoising")
def benchmark_denoising(data):
    variants = {"": {}, ", `passes=0`": {"passes": 0}, " estimated": {"sigma": None}}
    yield from compare_denoisers("Set12", data.load_images("set12"), 25, variants)


@register_benchmark("denoising_threads")
def benchmark_denoising_threads(data):
    clean = data.load_images("set12")
    one_thread_metrics, two_thread_metrics = (
        evaluate_method(
            functools.partial(sd.denoise, sigma=25, n_threads=n_threads), add_gaussian_noise(clean, 25), clean
        )
        for n_threads in (1, 2)
    )
    yield format_row("Denoising Set12 on two threads", two_thread_metrics, "one thread", one_thread_metrics)


@register_benchmark("colour_denoising")
def benchmark_color_denoising(data):
    yield from compare_denoisers("Kodak in colour", data.load_images("kodak"), 25, {"": {}})


@register_benchmark("other_noise_levels")
def benchmark_noise_levels(data):
    for sigma in (15, 50):
        yield from compare_denoisers("Set12", data.load_images("set12"), sigma, {"": {}})
        yield from compare_denoisers("Kodak in colour", data.load_images("kodak"), sigma, {"": {}})


@register_benchmark("volume_denoising")
def benchmark_volume_denoising(data):
    import nibabel

    for path in sorted((data.directory / "volumes").glob("*.nii.gz")):
        volume = nibabel.load(path).get_fdata()
        center_slices = (
            slice((n - side) // 2, (n + side) // 2)
            for n, side in zip(volume.shape, (64, 64, 48), strict=True)
        )
        crop = volume[tuple(center_slices)] * (255 / volume.max())
        yield from compare_denoisers(
            f"64×64×48 of {path.name.split('.')[0]}", [crop], 20, {"": {}}, volume=True
        )


@register_benchmark("camera_noise")
def benchmark_camera_noise(data):
    for name in ("cc", "polyu"):
        directory = data.directory / "real_noise" / name
        noisy, clean = (
            [sd.read_image(path) for path in sorted(directory.glob(f"*_{kind}.*"))]
            for kind in ("real", "mean")
        )
        seconds, mean_psnr = evaluate_method(denoise_serially, noisy, clean)
        quality_report = f"{mean_psnr:.2f} dB, from {evaluate_method(np.asarray, noisy, clean)[1]:.2f}"
        yield f"Camera noise, {name}, no arguments", format_duration(seconds), "", "", quality_report
        yield format_gain_row(
            f"Camera noise, {name}, by image", list(map(compute_blind_gain, noisy, clean, strict=True))
        )


@register_benchmark("photon_noise")
def benchmark_poisson_noise(data):
    def denoise_with_anscombe(counts):
        D = np.maximum(run_block_matching(2 * np.sqrt(counts + 3 / 8), 1), 1.5**0.5)
        return D**2 / 4 - 1 / 8 + 1.5**0.5 * (1 / (4 * D) + 5 / (8 * D**3)) - 11 / (8 * D**2)

    clean = data.load_images("set12")[:7]
    for peak in (2, 10, 100):
        counts = [np.random.default_rng(0).poisson(image / 255 * peak).astype(float) for image in clean]
        our_metrics, peer_metrics = (
            evaluate_method(
                lambda image, method=method, peak=peak: method(image) * (255 / peak), counts, clean
            )
            for method in (denoise_serially, denoise_with_anscombe)
        )
        yield format_row(
            f"Photon counts, peak {peak}, no arguments", our_metrics, "Anscombe and bm3d", peer_metrics
        )


@register_benchmark("nearly_clean")
def benchmark_low_noise(data):
    text_image = Image.new("L", (512, 512), 255)
    ImageDraw.Draw(text_image).text(
        (4, 4), ("Pack my box with five dozen jugs. " * 3 + "\n") * 32, fill=0, font_size=12
    )
    for name, clean in {
        "text": np.array(text_image),
        "grass": skimage.data.grass(),
        "brick": skimage.data.brick(),
    }.items():
        for sigma in (0, 3):
            noisy = add_gaussian_noise([clean], sigma)[0].round().clip(0, 255).astype(np.uint8)
            denoise_serially(noisy)
            seconds, result = time_call(functools.partial(denoise_serially, noisy))
            noisy_rmse, denoised_rmse = (
                np.sqrt(np.mean((image - clean.astype(float)) ** 2)) for image in (noisy, result)
            )
            yield (
                f"Denoising {name}, σ = {sigma} estimated",
                format_duration(seconds),
                "",
                "",
                f"error {denoised_rmse:.2f}, from {noisy_rmse:.2f}",
            )


def crop_center(image, side):
    return image[tuple(slice(max(length - side, 0) // 2, (length + side) // 2) for length in image.shape[:2])]


def compute_blind_gain(noisy, clean, **options):
    """Return the error reduction of blind denoising in decibels, which is negative if the error grows."""
    restored = denoise_serially(noisy, **options)
    return 20 * np.log10(np.linalg.norm(noisy - 1.0 * clean) / np.linalg.norm(restored - 1.0 * clean))


def format_gain_row(label, gains):
    loss_count = sum(gain < -MAX_TOLERATED_LOSS for gain in gains)
    quality_report = (
        f"mean {np.mean(gains):+.2f} dB, worst {min(gains):+.2f}; "
        f"{loss_count} of {len(gains)} lose over {MAX_TOLERATED_LOSS} dB"
    )
    return label, "", "", "", quality_report


@register_benchmark("blind_denoising")
def benchmark_blind_denoising(data):
    """Report the mean and worst gain by content, noise level and correlation, on 8-bit crops of 192×192."""
    rng = np.random.default_rng(0)
    images_by_content = {
        "Kodak (held out)": data.load_images("kodak"),
        "Set12": data.load_images("set12"),
        "textures": [getattr(skimage.data, name)() for name in ("grass", "gravel", "brick", "text")],
    }
    for content, images in images_by_content.items():
        clean_crops = [crop_center(image, 192) for image in images]
        for sigma, blur_sigma in [(2, 0), (5, 0), (25, 0), (2, 1), (4, 0.7), (8, 1)]:
            gains = []
            for clean in clean_crops:
                noise = gaussian_filter(rng.normal(size=clean.shape), blur_sigma, axes=(0, 1))
                noisy = np.rint(clean + sigma * noise / noise.std()).clip(0, 255).astype(np.uint8)
                gains.append(compute_blind_gain(noisy, clean))
            correlation = f"blurred by {blur_sigma} px" if blur_sigma else "white"
            yield format_gain_row(f"No arguments, {content}, σ = {sigma}, {correlation}", gains)


@register_benchmark("blind_cube_denoising")
def benchmark_blind_cube_denoising(data):
    """Compare with denoising 10 principal components at known sigma, on Set12 images mixed into 198 bands."""
    rng = np.random.default_rng(0)
    abundances = np.dstack([crop_center(image, 100) for image in data.load_images("set12")]) / 255
    endmembers = gaussian_filter(rng.normal(size=(12, 198)), 6, axes=1) * np.geomspace(8000, 100, 12)[:, None]
    clean = abundances @ endmembers
    for max_sigma in (30, 300):
        sigmas = rng.uniform(max_sigma / 10, max_sigma, 198)
        noisy = rng.normal(clean, sigmas)
        band_means = noisy.mean(axis=(0, 1))
        whitened_cube = (noisy - band_means) / sigmas
        principal_axes = np.linalg.svd(whitened_cube.reshape(-1, 198), full_matrices=False)[2][:10]
        components = np.dstack([denoise_serially(whitened_cube @ axis, 1) for axis in principal_axes])
        reference_error = np.linalg.norm(components @ principal_axes * sigmas + band_means - clean)
        seconds, restored = time_call(functools.partial(denoise_serially, noisy, channel_axis=-1))
        gain = 20 * np.log10(reference_error / np.linalg.norm(restored - clean))
        label = f"No arguments, a synthetic 100×100×198 cube, σ of {max_sigma // 10} to {max_sigma} by band"
        yield label, format_duration(seconds), "", "", f"{gain:+.2f} dB on 10 components with σ known"


@register_benchmark("signal_denoising")
def benchmark_signal_denoising(data):
    import pywt

    def denoise_with_wavelets(noisy, sigma):
        coarse, *details = pywt.swt(noisy, "sym4", 5, trim_approx=True)
        return pywt.iswt([coarse, *(pywt.threshold(detail, 3 * sigma, "hard") for detail in details)], "sym4")

    with np.load(data.directory / "signals" / "ecg_208.npz") as file:
        clean = file["ecg"][: len(file["ecg"]) // 32 * 32].astype(float)
    for relative_sigma in (0.05, 0.1, 0.2, 0.5):
        sigma = relative_sigma * clean.std()
        (noisy,) = add_gaussian_noise([clean], sigma)
        denoise_serially(noisy)
        seconds, result = time_call(functools.partial(denoise_serially, noisy))
        gain_db = 20 * np.log10(
            np.linalg.norm(denoise_with_wavelets(noisy, sigma) - clean) / np.linalg.norm(result - clean)
        )
        quality_report = f"{gain_db:+.2f} dB on undecimated sym4 wavelets, thresholded at 3σ"
        yield (
            f"An ECG with noise of {relative_sigma:.0%} of its deviation, no arguments",
            format_duration(seconds),
            "",
            "",
            quality_report,
        )


@register_benchmark("inpainting")
def benchmark_inpainting(data):
    clean = data.load_images("set12")
    masks = [np.random.default_rng(seed).random(image.shape) < 0.5 for seed, image in enumerate(clean)]
    degraded_inputs = [(np.where(mask, 0.0, image), mask) for image, mask in zip(clean, masks, strict=True)]
    our_metrics = evaluate_method(lambda pair: sd.inpaint(*pair, n_threads=1), degraded_inputs, clean)
    peer_metrics = evaluate_method(lambda pair: inpaint_biharmonic(*pair), degraded_inputs, clean)
    yield format_row("Inpainting Set12, half missing", our_metrics, "biharmonic", peer_metrics)
