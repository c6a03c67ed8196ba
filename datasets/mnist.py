"""Convert MNIST's idx files, optionally gzipped, to HDF5 with the datasets X and y."""

import argparse
import gzip
from pathlib import Path

import h5py
import numpy as np


def read_idx(path, n_dims):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    header_size = 4 + 4 * n_dims
    if content[:4] != bytes([0, 0, 8, n_dims]) or len(content) < header_size:
        raise SystemExit(f"{path} is not an idx file of {'images' if n_dims == 3 else 'labels'}")
    shape = np.frombuffer(content[4:header_size], ">u4").astype(int)
    if len(content) - header_size != shape.prod():
        raise SystemExit(
            f"{path} has {len(content) - header_size} data bytes, but its header declares {shape.prod()}"
        )
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", type=Path)
parser.add_argument("labels", type=Path)
parser.add_argument("-o", "--output", default="mnist.h5", help="the output file, which must not exist")
arguments = parser.parse_args()

images, labels = read_idx(arguments.images, 3), read_idx(arguments.labels, 1)
if len(images) != len(labels):
    raise SystemExit(f"{arguments.images} has {len(images)} images, but there are {len(labels)} labels")
with h5py.File(arguments.output, "x") as file:
    file["X"], file["y"] = images, labels
    file.attrs["credit"] = "MNIST: Yann LeCun, Corinna Cortes and Christopher Burges"
