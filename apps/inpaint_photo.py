"""Mask text and a third of the pixels, inpaint them, and save the clean, masked and restored images."""

import argparse

import numpy as np
import skimage.data
from PIL import Image, ImageDraw
from skimage.metrics import peak_signal_noise_ratio as psnr

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="an image file (default: a scikit-image sample)")
parser.add_argument("-o", "--output", default="inpaint_photo.png")
arguments = parser.parse_args()

clean = sd.read_image(arguments.image) if arguments.image else skimage.data.camera()[50:306, 130:386]
text_mask = Image.new("1", clean.shape[1::-1])
ImageDraw.Draw(text_mask).text((8, 8), "Sparse codes fill the gaps\n" * 12, fill=1, font_size=20)
mask = np.array(text_mask) | (np.random.default_rng(0).random(clean.shape[:2]) < 1 / 3)
masked_image = clean.copy()
masked_image[mask] = 0
restored = sd.inpaint(masked_image, mask)

print(f"{mask.mean():.0%} missing; {psnr(clean, masked_image):.1f} dB -> {psnr(clean, restored):.1f} dB")
sd.write_pages(arguments.output, [sd.Page(np.hstack([clean, masked_image, restored]))])
