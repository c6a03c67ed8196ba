"""The `demo` command."""

from pathlib import Path

import click

from .options import make_output_option, overwrite_option
from .reporting import print_line, show_progress

_TRAINING_IMAGES = ("astronaut.png", "brick.png", "chelsea.png", "coffee.png", "grass.png", "rocket.jpg")


@click.command()
@make_output_option("The output directory.", default="sparsedict-demo")
@overwrite_option
def demo(output: Path, overwrite: bool) -> None:
    """Learn from scikit-image's bundled images, encode another, and plot the result."""
    import tempfile
    import time

    import skimage.data

    import sparsedict as sd

    from .._files import check_output
    from ..plots import plot_reconstruction, save_figure

    image_directory = Path(skimage.data.data_dir)
    test_image_path = image_directory / "camera.png"
    dictionary_path, codes_path, figure_path = (
        output / name for name in ("dictionary.h5", "codes.h5", "demo.png")
    )
    for path in (dictionary_path, codes_path, figure_path):
        check_output(path, [], overwrite=overwrite)
    with show_progress("learning", "steps") as progress:
        D = sd.learn_file(
            [image_directory / name for name in _TRAINING_IMAGES],
            dictionary_path,
            channels=1,
            overwrite=overwrite,
            progress=progress,
        )
    start_time = time.perf_counter()
    summary = sd.encode_file(test_image_path, codes_path, D, stride=2, overwrite=overwrite)
    elapsed_seconds = time.perf_counter() - start_time
    with tempfile.TemporaryDirectory() as directory:
        reconstruction = sd.read_image(sd.decode_file(codes_path, directory)[0])
    title = f"Reconstruction, {summary.psnr:.1f} dB"
    figure = plot_reconstruction(D, sd.read_image(test_image_path), reconstruction, title)
    save_figure(figure, figure_path, overwrite=overwrite)
    print_line(f"PSNR:                 {summary.psnr:.1f} dB, from 8x8 patches with stride 2")
    print_line(f"non-zeros per patch:  {summary.n_nonzero / summary.n_signals:.1f} of {D.n_atoms}")
    print_line(f"maximum duality gap:  {summary.worst_gap:.1e}")
    print_line(f"patches per second:   {summary.n_signals / elapsed_seconds:,.0f}, from image file to HDF5")
    print_line(f"written:              {dictionary_path}, {codes_path}, {figure_path}")
