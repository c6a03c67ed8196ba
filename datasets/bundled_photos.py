"""Write grayscale patches of scikit-image's freely licensed sample images to the HDF5 dataset X."""

import argparse
from pathlib import Path

import h5py
import skimage.data

import sparsedict as sd

IMAGE_NAMES = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "grass.png",
    "gravel.png",
    "rocket.jpg",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=8, help="the patch size in pixels")
parser.add_argument("--count", type=int, default=100_000, help="the number of patches")
parser.add_argument("-o", "--output", default="patches.h5", help="the output file, which must not exist")
arguments = parser.parse_args()

paths = [Path(skimage.data.data_dir) / name for name in IMAGE_NAMES]
patches = sd.sample_patches(paths, arguments.size, arguments.count, channels=1, random_state=0)
with h5py.File(arguments.output, "x") as file:
    file["X"] = patches.reshape(-1, arguments.size, arguments.size) / 255
    file.attrs["credit"] = "CC0 and public-domain photos from scikit-image: " + ", ".join(IMAGE_NAMES)
