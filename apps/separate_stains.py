"""Estimate the stain colors of a slide, and plot the concentration of each stain.

By the Beer–Lambert law a pixel's optical density is a non-negative combination of the stain colors,
and most pixels contain few stains. The colors are therefore the atoms of a non-negative dictionary
(Vahadane et al., 2016).
"""

import argparse

import numpy as np
import skimage.data
from matplotlib.figure import Figure

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("slide", nargs="?", help="an RGB image (default: scikit-image's stained slide)")
parser.add_argument("--stains", type=int, default=2)
parser.add_argument("--alpha", type=float, default=0.01, help="larger values yield more similar colors")
parser.add_argument("--maps", help="also write the concentrations to this TIFF file, one page per stain")
parser.add_argument("-o", "--output", default="separate_stains.png")
arguments = parser.parse_args()

slide = sd.read_image(arguments.slide) if arguments.slide else skimage.data.immunohistochemistry()
if slide.ndim != 3 or slide.shape[2] != 3:
    parser.error(f"{arguments.slide} is not an RGB image")
background_intensity = np.percentile(slide, 95, axis=(0, 1))  # The intensity of unstained glass.
transmittance = np.clip(slide / background_intensity, 1 / 256, 1).astype(np.float32)
density = -np.log(transmittance).reshape(-1, 3)

options = {"alpha": arguments.alpha, "positive_codes": True, "positive_atoms": True, "random_state": 0}
stains = sd.learn_dictionary(density, arguments.stains, **options).atoms
stains = stains[np.argsort(-stains[:, 0])]  # Hematoxylin has the highest red density.
# With fixed colors, NNLS yields concentrations without the shrinkage bias of the l1 penalty.
result = sd.nnls(density, stains)
concentration_maps = result.codes.toarray().T.reshape(len(stains), *slide.shape[:2])

figure = Figure(figsize=(4 * (len(stains) + 1), 7.6), layout="constrained")
image_axes, concentration_axes = figure.subplots(2, len(stains) + 1)
image_axes[0].imshow(transmittance)
image_axes[0].set_title("Slide")
concentration_axes[0].imshow(np.exp(-np.tensordot(concentration_maps, stains, (0, 0))))
concentration_axes[0].set_title("Reconstruction")
for column, (stain, concentration) in enumerate(zip(stains, concentration_maps, strict=True), 1):
    print(f"stain {column}: optical density (R, G, B) = ({stain[0]:.2f}, {stain[1]:.2f}, {stain[2]:.2f})")
    image_axes[column].imshow(np.exp(-concentration[:, :, None] * stain))
    image_axes[column].set_title(f"Stain {column} alone")
    figure.colorbar(concentration_axes[column].imshow(concentration, cmap="magma"), shrink=0.8)
    concentration_axes[column].set_title(f"Concentration of stain {column}")
for axes in (*image_axes, *concentration_axes):
    axes.set_axis_off()
print(f"explained optical density: {1 - (result.residual_norm**2).sum() / (density**2).sum():.1%}")
figure.savefig(arguments.output, dpi=80)
if arguments.maps:
    sd.write_pages(arguments.maps, [sd.Page(concentration) for concentration in concentration_maps])
