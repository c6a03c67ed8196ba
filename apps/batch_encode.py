"""Learn a dictionary from a file of signals, encode the file, and load the last codes. A rerun resumes."""

import argparse
from pathlib import Path

import h5py
import numpy as np
import skimage.data

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "source", nargs="?", help="a matrix file or a directory (default: patches of a sample image)"
)
parser.add_argument("-o", "--output", type=Path, default="batch_encode", help="the output directory")
arguments = parser.parse_args()

arguments.output.mkdir(exist_ok=True)
signals_path, dictionary_path, codes_path = (
    arguments.output / f"{name}.h5" for name in ("signals", "dictionary", "codes")
)
if not arguments.source and not signals_path.exists():
    with h5py.File(signals_path, "x") as file:
        file["patches"] = sd.extract_patches(skimage.data.camera().astype(np.float32), 8, stride=2)

if not dictionary_path.exists():
    sd.learn_file(arguments.source or signals_path, dictionary_path, 128, max_steps=50)
if not codes_path.exists():
    print(sd.encode_file(arguments.source or signals_path, codes_path, dictionary_path))

rows = slice(-3, None)
details = sd.load_details(codes_path, rows)
for name, row, nnz in zip(
    details["input"], details["row"], np.diff(sd.load_codes(codes_path, rows).indptr), strict=True
):
    print(f"{name}, row {row}: {nnz} non-zeros")
