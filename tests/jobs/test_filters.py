"""Learning, encoding and decoding files with convolutional filters."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
from PIL import Image
from reference import compute_psnr
from scipy.io import wavfile

import sparsedict as sd
from sparsedict.jobs.checkpointed_learning import PeriodicSaver


def test_saved_filters_keep_all_fields_and_reconstruction(tmp_path, rng):
    signal = rng.standard_normal((2, 600)).cumsum(axis=1) + 500
    model = sd.learn_filters([signal], 3, (2, 8), positive=True, highpass=True, max_steps=3, random_state=0)
    assert (model.channel_axis, model.knot_spacing) == (0, (0, 4))
    sd.save(tmp_path / "filters.h5", model)
    np.testing.assert_equal(dataclasses.asdict(sd.load(tmp_path / "filters.h5")), dataclasses.asdict(model))
    np.save(tmp_path / "stereo.npy", signal.T)
    sd.encode_file(tmp_path / "stereo.npy", tmp_path / "codes.h5", model)
    (output_path,) = sd.decode_file(tmp_path / "codes.h5", tmp_path / "decoded")
    np.testing.assert_allclose(np.load(output_path).T, model.encode(signal).reconstruct())


@pytest.mark.parametrize(("learn_flags", "encode_flags"), [("", ""), ("--grey", "--sharded")])
def test_commands_round_trip_images_with_filters(run_command, photos, learn_flags, encode_flags):
    opacity = np.arange(40 * 50, dtype=np.uint8).reshape(40, 50)
    Image.fromarray(np.dstack([skimage.data.coffee()[:40, :50], opacity])).save(photos / "clear.png")
    assert "Filters(12 of shape (8, 8" in run_command(
        f"learn photos --convolutional --atoms 12 --steps 8 -o f.h5 {learn_flags}"
    )
    summary = run_command(f"encode photos -d f.h5 -o codes {encode_flags}")
    assert summary.partition(": ")[2] in run_command("info codes")
    run_command("decode codes -o decoded")
    for name in ("camera.PNG", "sub folder/été 1.png", "clear.png"):
        (original,), (decoded,) = (
            sd.read_pages(photos / name),
            sd.read_pages(next(Path("decoded").glob(f"{name[:-3]}*"))),
        )
        assert compute_psnr(decoded.pixels, original.pixels) > 26
        np.testing.assert_equal(decoded.alpha, original.alpha)
    assert sd.pool_codes("codes").shape == (3, 12)
    for index, arguments in enumerate(
        ["f.h5", "codes", "codes --input photos/camera.PNG", "codes --atom 0 --input photos"]
    ):
        run_command(f"plot {arguments} -o {index}.png")
        assert np.asarray(Image.open(f"{index}.png")).std() > 5


def test_stored_rows_are_positions_with_nonzero_coefficients(run_command):
    pulse, sound = np.float32([3, 4, 0]) / 5, np.zeros(100, np.int16)
    sound[[20, 21, 70, 71]] = 300, 400, -600, -800
    wavfile.write("sound.wav", 8000, sound)
    summary = sd.encode_file("sound.wav", "codes.h5", sd.Filters([pulse]), alpha=100)
    assert (summary.n_nonzero, summary.screened_share) == (2, None)
    assert sd.load_details("codes.h5")["position"][:, 1].tolist() == [0, 20, 70]
    np.testing.assert_allclose(sd.load_codes("codes.h5").toarray().ravel(), [0, 400, -900], rtol=1e-5)
    np.testing.assert_allclose(sd.pool_codes("codes.h5", "mean"), [[13]], rtol=1e-5)
    run_command("decode codes.h5 -o decoded.wav")
    rate, decoded = wavfile.read("decoded.wav")
    assert (rate, decoded[decoded != 0].tolist()) == (8000, [240, 320, -540, -720])


def test_volume_filters_adapt_to_bit_depth(run_command):
    crop = skimage.data.camera()[100:140, 200:240]
    volume = np.stack([np.roll(crop, z, axis=1) for z in range(12)])
    for name, values in (("8.tif", volume), ("16.tif", volume * np.uint16(257))):
        tifffile.imwrite(name, values, metadata={"axes": "ZYX"})
    assert "(6, 6, 6)" in run_command("learn 8.tif --convolutional --atoms 8 --steps 5 -o f.h5")
    summary_8bit, summary_16bit = (sd.encode_file(f"{bits}.tif", f"{bits}.h5", "f.h5") for bits in (8, 16))
    assert summary_16bit.n_nonzero == pytest.approx(summary_8bit.n_nonzero, rel=0.05)
    assert summary_16bit.psnr == pytest.approx(summary_8bit.psnr, abs=0.2)
    run_command("decode 8.h5 -o decoded.tif")
    assert compute_psnr(tifffile.imread("decoded.tif"), volume) == pytest.approx(summary_8bit.psnr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learn photos --convolutional --nonzero 3", "n_nonzero cannot be used for filters"),
        ("learn photos --convolutional --project 3", "project cannot be used for filters"),
        ("learn photos --convolutional --atoms 3,6", "one level"),
        ("learn photos --convolutional --patch-size 120", "none of the files"),
        ("learn matrix.npy --convolutional", "--axes"),
        ("encode photos -d f.h5 --nonzero 3", "n_nonzero"),
        ("encode photos -d f.h5 --stride 2", "stride"),
        ("encode photos -d f.h5", "--alpha"),
        ("encode small.npy -d f.h5 --alpha 1", "small.npy"),
        ("denoise photos --dictionary f.h5", "filters"),
    ],
)
def test_invalid_arguments_are_reported_without_output(run_command, photos, arguments, message):
    sd.save("f.h5", sd.Filters(np.ones((1, 4, 4))))
    np.save("matrix.npy", np.ones((30, 40)))
    np.save("small.npy", np.ones((3, 40)))
    assert message in run_command(f"{arguments} -o out", fails=True)
    assert not Path("out").exists()


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", -9999), ("f4", np.nan)])
def test_encode_file_with_filters_ignores_and_restores_no_data_values(tmp_path, rng, dtype, nodata):
    image, model = (
        skimage.data.camera()[100:150, 200:260].astype(dtype),
        sd.Filters(rng.standard_normal((6, 4, 4)), alpha=5.0, knot_spacing=(2, 2)),
    )
    observed = np.ones(image.shape, bool)
    observed[10:30, 20:45] = False
    image[~observed] = nodata
    tifffile.imwrite(tmp_path / "gaps.tif", image, extratags=[(42113, "s", 0, str(nodata), True)])
    summary = sd.encode_file(tmp_path / "gaps.tif", tmp_path / "codes.h5", model)
    decoded = tifffile.imread(sd.decode_file(tmp_path / "codes.h5", tmp_path / "decoded.tif")[0])
    expected = model.encode(image, observed=observed)
    assert summary.n_nonzero == pytest.approx(expected.codes.nnz, rel=0.02)
    np.testing.assert_allclose(decoded, np.where(observed, expected.reconstruct(), nodata), atol=1.5)


def test_learn_command_ignores_no_data_values(run_command):
    image = skimage.data.camera()[100:180, 200:280].astype(np.int16)
    for name, sentinel in (("low", -9999), ("high", 30000)):
        image[20:40, 30:70] = sentinel
        tifffile.imwrite(f"{name}.tif", image, extratags=[(42113, "s", 0, str(sentinel), True)])
        run_command(f"learn {name}.tif --convolutional --atoms 4 --steps 6 -o {name}.h5")
    np.testing.assert_equal(dataclasses.asdict(sd.load("low.h5")), dataclasses.asdict(sd.load("high.h5")))
    assert sd.load("low.h5").spread <= 255


@pytest.mark.parametrize("interrupted_step", [1, 7])
def test_resumed_filter_learning_matches_uninterrupted_run(tmp_path, photos, monkeypatch, interrupted_step):
    monkeypatch.setattr(PeriodicSaver, "save_if_due", lambda _, save: save())

    def interrupt_job(step, _):
        if step == interrupted_step:
            raise KeyboardInterrupt

    learn_model = functools.partial(sd.learn_file, photos, n_atoms=4, convolutional=True, max_steps=12)
    with pytest.raises(KeyboardInterrupt):
        learn_model(tmp_path / "resumed.h5", progress=interrupt_job)
    steps = []
    resumed_model = learn_model(tmp_path / "resumed.h5", progress=lambda step, _: steps.append(step))
    assert steps[0] == interrupted_step + 1
    expected_model = learn_model(tmp_path / "expected.h5")
    np.testing.assert_equal(dataclasses.asdict(resumed_model), dataclasses.asdict(expected_model))
    assert not list(tmp_path.glob("*.partial"))
