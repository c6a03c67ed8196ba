"""Add noise to an image, denoise it with estimated sigma, and save the clean, noisy and restored images."""

import argparse

import numpy as np
import skimage.data
from skimage.metrics import peak_signal_noise_ratio as psnr

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="an 8-bit image file (default: a scikit-image sample)")
parser.add_argument("--sigma", type=float, default=25, help="the standard deviation of the added noise")
parser.add_argument("-o", "--output", default="denoise_photo.png")
arguments = parser.parse_args()

clean = sd.read_image(arguments.image) if arguments.image else skimage.data.chelsea()
noisy = np.random.default_rng(0).normal(clean, arguments.sigma).round().clip(0, 255).astype(np.uint8)
restored = sd.denoise(noisy, random_state=0)

print(f"sigma {sd.estimate_noise(noisy):.1f}; {psnr(clean, noisy):.1f} dB -> {psnr(clean, restored):.1f} dB")
sd.write_pages(arguments.output, [sd.Page(np.hstack([clean, noisy, restored]))])
