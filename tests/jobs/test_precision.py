"""Jobs on samples whose detail is below the float32 resolution of their offset."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import skimage.data
import tifffile

import sparsedict as sd
from sparsedict.jobs import encode_context

DETAIL = skimage.data.camera()[100:148, 200:248]
IMAGES = {
    "float64": 1e7 + DETAIL / 510,
    "int32": -(10**9) + DETAIL.astype(np.int32) // 8,
    "uint64": 10**15 + DETAIL.astype(np.uint64) // 8,
    "tiny": 1e-60 * (1e7 + DETAIL / 510),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_identity_model(**steps):
    return sd.Dictionary(
        np.eye(16, dtype=np.float32), preprocessing=sd.Preprocessing(4, **steps), n_nonzero=16
    )


def compute_rmse(decoded, original):
    """Return the RMS difference, subtracting integers exactly."""
    return np.sqrt(np.mean((decoded.astype(object) - original.astype(object)).astype(np.float64) ** 2))


def encode_and_measure(image, model, **options):
    """Return the summary of encoding `image`, and the RMS error of the decoded file."""
    tifffile.imwrite("image.tif", image)
    summary = sd.encode_file("image.tif", "codes.h5", model, overwrite=True, **options)
    (path,) = sd.decode_file("codes.h5", "decoded", overwrite=True)
    return summary, compute_rmse(tifffile.imread(path), image)


@pytest.mark.parametrize("stride", [4, 3])
@pytest.mark.parametrize("name", IMAGES)
def test_patches_keep_detail_with_float32_codes(name, stride, monkeypatch):
    if stride == 3:
        monkeypatch.setattr(encode_context, "_MAX_BLOCK_VALUES", 1)  # Disables batching.
    image, model = IMAGES[name], make_identity_model(center=True, normalize=True)
    for n_nonzero, max_relative_error in ((16, 1e-3), (4, 0.5)):
        summary, rmse = encode_and_measure(image, model, stride=stride, n_nonzero=n_nonzero)
        assert rmse < max_relative_error * (image - image.min()).std()
        assert summary.rmse == pytest.approx(rmse, rel=1e-3, abs=0)
    assert sd.load_codes("codes.h5").dtype == np.float32


def test_uncentered_patches_keep_detail():
    summary, rmse = encode_and_measure(IMAGES["int32"], make_identity_model())
    assert summary.rmse == rmse == 0


def test_summary_reports_rounding_of_integers_beyond_float64():
    image = 2**62 + DETAIL.astype(np.int64)
    summary, rmse = encode_and_measure(image, make_identity_model(center=True))
    assert summary.rmse == pytest.approx(rmse)
    assert summary.psnr != np.inf


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("center", [False, True])
def test_directory_may_mix_narrow_and_wide_samples(sharded, center):
    images = {"a.tif": DETAIL, "b.tif": IMAGES["int32"], "c.tif": DETAIL.astype(np.uint16)}
    Path("images").mkdir()
    for name, image in images.items():
        tifffile.imwrite(f"images/{name}", image)
    sd.encode_file("images", "codes", make_identity_model(center=center, normalize=center), sharded=sharded)
    for path in sd.decode_file("codes", "decoded"):
        np.testing.assert_array_equal(tifffile.imread(path), images[path.name])


def test_nodata_does_not_affect_wide_samples():
    image = IMAGES["float64"].copy()
    image[5:7, 9] = -1e300
    tifffile.imwrite("image.tif", image, extratags=[(42113, "s", 0, "-1e300")])
    sd.encode_file("image.tif", "codes.h5", make_identity_model(center=True, normalize=True))
    decoded = tifffile.imread(sd.decode_file("codes.h5", "decoded")[0])
    np.testing.assert_allclose(decoded, image, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_matrix_summary_is_error_of_decoded_signals(rng, dtype):
    signals = (1e6 + 3 * rng.standard_normal((200, 16))).astype(dtype)
    np.save("signals.npy", signals)
    atoms = np.linalg.qr(rng.standard_normal((16, 16)))[0].astype(np.float32)
    model = sd.Dictionary(atoms, preprocessing=sd.Preprocessing(center=True))
    summary = sd.encode_file("signals.npy", "codes.h5", model, n_nonzero=15)
    with h5py.File(sd.decode_file("codes.h5", "decoded.h5")[0]) as file:
        assert summary.rmse == pytest.approx(compute_rmse(file["signals"][()], signals), rel=1e-3)


def test_learned_atoms_do_not_depend_on_offset_or_scale():
    models = []
    for name, image in (("plain", DETAIL), ("offset", (1e10 + DETAIL.astype(np.float64)) * 2.0**-200)):
        tifffile.imwrite(f"{name}.tif", image)
        models.append(sd.learn_file(f"{name}.tif", f"{name}.h5", 8, patch_size=4, max_steps=2))
    assert models[1].atoms.dtype == np.float32
    np.testing.assert_allclose(models[1].atoms, models[0].atoms, atol=1e-3)


def test_filters_learn_and_encode_detail_under_offset():
    image = 10**9 + DETAIL.astype(np.int32) // 4
    tifffile.imwrite("image.tif", image)
    model = sd.learn_file("image.tif", "filters.h5", 6, convolutional=True, patch_size=6, max_steps=4)
    summary, rmse = encode_and_measure(image, model)
    assert summary.rmse == pytest.approx(rmse)
    assert rmse == pytest.approx(encode_and_measure(image - 10**9, model)[1], rel=0.01)
    assert rmse < 0.3 * image.std()
    assert model.filters.dtype == sd.load_codes("codes.h5").dtype == np.float32


@pytest.mark.parametrize("command", ["denoise --passes 0 --sigma {sigma}", "inpaint --mask mask.npy"])
@pytest.mark.parametrize("name", ["float64", "int32"])
def test_restoration_keeps_detail(run_command, command, name):
    image = IMAGES[name]
    tifffile.imwrite("image.tif", image)
    np.save("mask.npy", np.eye(len(image), dtype=bool))
    run_command(f"{command.format(sigma=image.std() / 20)} image.tif -o restored.tif")
    assert compute_rmse(tifffile.imread("restored.tif"), image) < 0.2 * image.std()


@pytest.mark.parametrize("is_full_precision", [False, True])
def test_resume_reuses_wide_shard_only_if_marked_as_full_precision(is_full_precision):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    tifffile.imwrite("image.tif", IMAGES["int32"])
    model = make_identity_model(center=True)
    with pytest.raises(KeyboardInterrupt):
        sd.encode_file("image.tif", "codes.h5", model, progress=raise_interrupt)
    (shard_path,) = Path("codes.h5.partial").glob("*.piece")
    with h5py.File(shard_path, "r+") as shard:
        shard["codes/residual_norm"][:] = -1  # Marks the rows, to detect their reuse.
        if not is_full_precision:
            del shard["settings"].attrs["full_precision"]  # As release 0.2.0 wrote it.
    sd.encode_file("image.tif", "codes.h5", model)
    assert (sd.load_details("codes.h5")["residual_norm"] == -1).all() == is_full_precision


@pytest.mark.parametrize("offset", [np.int64(-(2**52)), np.uint64(2**63 + 2**60)])
@pytest.mark.parametrize("kind", ["dictionary", "filters"])
def test_codes_do_not_depend_on_64_bit_integer_offset(offset, kind):
    model = make_identity_model(center=True, normalize=True)
    if kind == "filters":
        model = sd.Filters(np.float32([[[1, -1], [1, -1]]]), alpha=20, knot_spacing=(4, 4))
    for name, image in (("plain", DETAIL.astype(offset.dtype)), ("offset", DETAIL + offset)):
        tifffile.imwrite(f"{name}.tif", image)
        sd.encode_file(f"{name}.tif", f"{name}.h5", model)
    expected_codes = sd.load_codes("plain.h5").toarray()
    assert expected_codes.any()
    np.testing.assert_array_equal(sd.load_codes("offset.h5").toarray(), expected_codes)
