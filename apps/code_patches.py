"""Learn a dictionary from one image, encode the patches of another, and save the reconstruction."""

import argparse

import numpy as np
import skimage.data
from skimage.metrics import peak_signal_noise_ratio

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="an image file (default: a scikit-image sample)")
parser.add_argument("-o", "--output", default="code_patches.png")
arguments = parser.parse_args()

image = sd.read_image(arguments.image) if arguments.image else skimage.data.camera()
image = np.atleast_3d(image).mean(axis=2, dtype=np.float32)
preprocessing = sd.Preprocessing(center=True, normalize=True)

training_patches = sd.extract_patches(skimage.data.astronaut().mean(axis=2, dtype=np.float32), 8, stride=2)
D = sd.learn_dictionary(
    preprocessing.apply(training_patches).signals, 256, alpha=0.1, max_steps=100, random_state=0
)

patches, mean, norm = preprocessing.apply(sd.extract_patches(image, 8, stride=4))
result = sd.lasso(patches, D, alpha=0.1)
reconstruction = sd.assemble_patches(
    preprocessing.restore(result.codes @ D.atoms, mean, norm), image.shape, 8, stride=4
)

psnr = peak_signal_noise_ratio(image, reconstruction, data_range=image.max())
mean_nnz = result.codes.nnz / len(patches)
print(f"{psnr:.1f} dB, {mean_nnz:.1f} non-zeros per patch, gap {result.gap.max():.0e}")
sd.plots.plot_reconstruction(D, image, reconstruction).savefig(arguments.output)
