"""Convert a directory of labeled images to HDF5 with the datasets X (grayscale, in 0–1), y and classes.

The label is the subdirectory name, as in Yale B, or otherwise the prefix before "__" in the file
name, as in COIL.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np
from skimage.transform import resize
from skimage.util import img_as_float32

import sparsedict as sd
from sparsedict.io.sampling import find_series_files

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory")
parser.add_argument("--credit", required=True, help="the attribution of the data; see datasets/README.md")
parser.add_argument("--size", type=int, default=32, help="the output width and height in pixels")
parser.add_argument("--skip", default="*Ambient*", help="a glob to exclude (default: Yale B's unlit images)")
parser.add_argument("-o", "--output", default="images.h5", help="the output file, which must not exist")
arguments = parser.parse_args()

files = [file for file in find_series_files(arguments.directory) if not file.path.match(arguments.skip)]
labels = [Path(file.name).parent.name or file.path.stem.partition("__")[0] for file in files]
classes, y = np.unique(labels, return_inverse=True)
gray_images = (np.atleast_3d(img_as_float32(sd.read_image(file.path))).mean(axis=2) for file in files)
X = np.array([resize(image, (arguments.size, arguments.size)) for image in gray_images])
with h5py.File(arguments.output, "x") as file:
    file["X"], file["y"], file["classes"] = X, y, classes.tolist()
    file.attrs["credit"] = arguments.credit
