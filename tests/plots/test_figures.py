import io

import matplotlib
import numpy as np
import pytest

import sparsedict as sd

RAMP = np.add.outer(np.arange(8), 2 * np.arange(8))
LARGE_OFFSETS = [np.float64(1e15), np.int32(2**30), np.int64(-(2**62)), np.uint64(2**63 + 2**32 - 9)]


def make_identity_model(patch_shape):
    return sd.Dictionary(np.eye(4), n_nonzero=4, preprocessing=sd.Preprocessing(patch_shape, center=True))


@pytest.mark.parametrize("title", [r"a$_\x$", "$5 to $6"])
def test_title_is_not_parsed_as_math(title):
    figure = sd.plots.plot_reconstruction(make_identity_model(2), RAMP, RAMP, title)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    assert f">{title}</text>" in svg.getvalue()


@pytest.mark.parametrize("offset", LARGE_OFFSETS, ids=lambda offset: offset.dtype.name)
def test_image_keeps_its_contrast_at_a_large_offset(offset):
    image = offset + RAMP.astype(offset.dtype)
    figure = sd.plots.plot_reconstruction(make_identity_model(2), image + 1, image)
    np.testing.assert_allclose(figure.axes[1].images[0].get_array(), RAMP / RAMP.max())
    np.testing.assert_allclose(figure.axes[2].images[0].get_array(), np.maximum(RAMP - 1, 0) / RAMP.max())


@pytest.mark.parametrize("offset", LARGE_OFFSETS, ids=lambda offset: offset.dtype.name)
def test_curve_is_drawn_relative_to_a_large_offset(offset):
    signal = offset + RAMP.ravel().astype(offset.dtype)
    axes = sd.plots.plot_reconstruction(make_identity_model((4,)), signal, signal).axes[1]
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), RAMP.ravel())
    assert axes.get_ylabel() == f"value relative to {offset}"


@pytest.mark.parametrize("offset", LARGE_OFFSETS, ids=lambda offset: offset.dtype.name)
def test_encoded_input_is_not_rounded_before_its_offset_is_removed(tmp_path, offset):
    source, codes_path = tmp_path / "image.npy", tmp_path / "codes.h5"
    np.save(source, RAMP.astype(offset.dtype))
    sd.encode_file(source, codes_path, make_identity_model(2), axes="YX")
    np.save(source, offset + RAMP.astype(offset.dtype))
    image = sd.plots.plot_input(codes_path, source).axes[1].images[0].get_array()
    np.testing.assert_allclose(image, RAMP / RAMP.max())
    patch = sd.plots.plot_top_signals(codes_path, 0, 1, source=source).axes[1].images[0].get_array()
    np.testing.assert_allclose(patch[..., 0], RAMP[:2, :2] / 3)


def test_save_figure_replaces_a_file_only_with_overwrite(tmp_path):
    figure, path = sd.plots.plot_model(make_identity_model(2)), tmp_path / "atoms.pdf"
    path.write_text("existing")
    with pytest.raises(FileExistsError):
        sd.plots.save_figure(figure, path, overwrite=False)
    assert path.read_text() == "existing"
    sd.plots.save_figure(figure, path, overwrite=True)
    assert path.read_bytes().startswith(b"%PDF")
