"""Find the nearest neighbors of query images in a directory, by cosine similarity of pooled sparse codes."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from matplotlib.figure import Figure

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", nargs="?", type=Path, help="the images to search (default: sample tiles)")
parser.add_argument("queries", nargs="*", help="image names in the directory (default: six, evenly spaced)")
parser.add_argument("-n", "--matches", type=int, default=6, help="the number of matches per query")
parser.add_argument("--keep", dest="cache_directory", type=Path, help="a directory that caches the codes")
parser.add_argument("-o", "--output", default="similar_images.png")
arguments = parser.parse_args()
if arguments.matches < 1:
    parser.error(f"--matches must be at least 1, but is {arguments.matches}")


def write_tiles(image_directory):
    for name in ("brick", "grass", "gravel", "moon", "page", "text"):
        (image_directory / name).mkdir(parents=True)
        tiles = sd.extract_patches(getattr(skimage.data, name)(), 80, stride=80).reshape(-1, 80, 80)
        for index, tile in enumerate(tiles[:15]):
            sd.write_pages(image_directory / name / f"{index}.png", [sd.Page(tile.astype(np.uint8))])
    return image_directory


def plot_image(axes, pixels, title):
    pixels = pixels[:: 1 + len(pixels) // 256, :: 1 + len(pixels) // 256].astype(float)
    pixels = pixels.mean(axis=2) if pixels.ndim == 3 and pixels.shape[2] != 3 else pixels
    axes.imshow((pixels - pixels.min()) / (np.ptp(pixels) or 1), cmap="gray")
    axes.set_title(title, fontsize=8, parse_math=False)


with tempfile.TemporaryDirectory() as temporary_directory:
    image_directory = arguments.directory or write_tiles(Path(temporary_directory, "tiles"))
    dictionary_path, codes_path = (
        Path(arguments.cache_directory or temporary_directory, name) for name in ("dictionary.h5", "codes")
    )
    if not dictionary_path.exists():
        sd.learn_file(image_directory, dictionary_path, 256, alpha=0.25, max_steps=40)
    if not codes_path.exists():
        print(sd.encode_file(image_directory, codes_path, dictionary_path, stride=4, sharded=True))

    inputs = sd.load_inputs(codes_path)
    names = inputs["input"].tolist()
    if unknown_names := [name for name in arguments.queries if name not in names]:
        parser.error(
            f"query {unknown_names[0]!r} is not an encoded image; specify a name such as {names[0]!r}"
        )
    query_indices = [names.index(name) for name in arguments.queries]
    query_indices = query_indices or np.unique(np.linspace(0, len(names) - 1, 6).astype(int))

    # The square root prevents the most frequent atoms from dominating the similarity.
    pooled_codes = sd.pool_codes(codes_path, "mean")
    features = sd.Preprocessing(normalize=True).apply(np.sqrt(pooled_codes)).signals
    # An image's characteristic atom is the one whose feature exceeds the mean by the largest margin.
    characteristic_atoms = (features[query_indices] - features.mean(axis=0)).argmax(axis=1)
    top_rows, _ = sd.top_signals(codes_path, n=1)

    n_images_per_row = min(arguments.matches + 1, len(names))
    figure = Figure(figsize=(1.7 * (n_images_per_row + 1), 1.9 * len(query_indices)), layout="constrained")
    axes_grid = figure.subplots(len(query_indices), n_images_per_row + 1, squeeze=False)
    atoms = sd.load(dictionary_path).atoms
    for row_axes, query_index, atom in zip(axes_grid, query_indices, characteristic_atoms, strict=True):
        similarity = features @ features[query_index]
        ranked_indices = [
            query_index,
            *(
                image_index
                for image_index in np.argsort(-similarity)[:n_images_per_row]
                if image_index != query_index
            ),
        ][:n_images_per_row]
        print(
            f"{names[query_index]!r} is similar to",
            ", ".join(repr(names[image_index]) for image_index in ranked_indices[1:]),
        )
        if (row := top_rows[atom, 0]) >= 0:
            details = sd.load_details(codes_path, slice(row, row + 1))
            position = details["position"][0, 1:].tolist()
            print(f"  characteristic atom {atom} peaks in {details['input'][0]!r} at {position}")
        plot_image(row_axes[0], atoms[atom].reshape(8, 8, -1), f"characteristic atom {atom}")
        for axes, image_index in zip(row_axes[1:], ranked_indices, strict=True):
            pixels = sd.read_pages(image_directory / names[image_index])[inputs["page"][image_index]].pixels
            label = "query" if image_index == query_index else f"{similarity[image_index]:.2f}"
            plot_image(axes, pixels, f"{ascii(names[image_index])[1:-1][-24:]}\n{label}")
    for axes in axes_grid.flat:
        axes.set_axis_off()
figure.savefig(arguments.output)
