"""The denoise and inpaint commands, on stacks, bands and directories."""

import os
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

import sparsedict as sd
from sparsedict.jobs import restorers


@pytest.fixture
def calls(monkeypatch):
    """Replace `denoise` by a stub that adds 1 to each sample, and record the call arguments."""
    recorded_calls = []

    def add_one(values, **options):
        recorded_calls.append((values.shape, options))
        return values + 1

    monkeypatch.setattr(restorers, "denoise", add_one)
    return recorded_calls


@pytest.fixture
def input_directory(run_command, rng):
    Path("in").mkdir()
    for name in "abc":
        Image.fromarray(rng.integers(0, 200, (12, 12), np.uint8)).save(f"in/{name}.png")


@pytest.mark.parametrize(("axes", "frames"), [("ZCYX", [(5, 9, 10, 2)]), ("TCYX", [(9, 10, 2)] * 5)])
def test_denoise_splits_frames_by_file_axes(run_command, rng, calls, axes, frames):
    stack = rng.integers(0, 999, (5, 2, 9, 10), np.uint16)
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": axes})
    run_command("denoise a.tif -o b.tif --sigma 3,4 --passes 1")
    assert [shape for shape, _ in calls] == frames
    assert (calls[0][1]["sigma"], calls[0][1]["passes"]) == ([3, 4], 1)
    np.testing.assert_array_equal(tifffile.imread("b.tif"), stack + 1)


def test_alpha_is_kept_and_other_bands_are_denoised(run_command, rng, calls):
    bands = rng.integers(0, 200, (9, 10, 5), np.uint8)
    tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=[2, 0])
    run_command("denoise a.tif -o b.tif")
    np.testing.assert_array_equal(
        tifffile.imread("b.tif") - bands, np.broadcast_to([1, 1, 1, 0, 1], bands.shape)
    )


def test_large_volume_is_denoised_in_tiles(run_command, rng, calls, monkeypatch):
    monkeypatch.setattr(restorers, "_MAX_UNTILED_VALUES", 1)
    monkeypatch.setattr(restorers, "_MAX_TILE_VALUES", 1)
    np.save("v.npy", rng.random((130, 70, 9)))
    assert "as a volume" in run_command("denoise v.npy -o w.npy")
    assert len(calls) == 8
    np.testing.assert_array_equal(np.load("w.npy"), np.load("v.npy") + 1)


def test_nodata_is_preserved_and_does_not_affect_neighbors(run_command, rng):
    clean_samples = np.add.outer(np.arange(48), np.arange(48)).astype(np.float32)
    noisy_samples = rng.normal(clean_samples, 5).astype(np.float32)
    noisy_samples[:10, :10] = -9999
    mask = np.zeros(clean_samples.shape, bool)
    mask[:, 9] = True
    tifffile.imwrite("a.tif", noisy_samples, extratags=[(42113, "s", 0, "-9999")])
    np.save("mask.npy", mask)
    run_command("denoise a.tif -o b.tif --passes 0")
    run_command("inpaint a.tif -o c.tif --mask mask.npy")
    for name, changed_mask in (("b.tif", noisy_samples > -9999), ("c.tif", mask & (noisy_samples > -9999))):
        result = tifffile.imread(name)
        np.testing.assert_array_equal(result[~changed_mask], noisy_samples[~changed_mask])
        assert abs(result - clean_samples)[changed_mask].max() < 15
    np.save("mask.npy", noisy_samples == -9999)
    run_command("inpaint a.tif -o filled.tif --mask mask.npy")
    assert tifffile.imread("filled.tif").min() > -100


def test_interrupted_directory_job_resumes(run_command, input_directory, calls, monkeypatch):
    denoise = restorers.denoise

    def interrupt_third_call(values, **options):
        if len(calls) == 2:
            raise KeyboardInterrupt
        return denoise(values, **options)

    with monkeypatch.context() as patch:
        patch.setattr(restorers, "denoise", interrupt_third_call)
        run_command("denoise in -o out", fails=True)
    Image.new("L", (12, 12)).save("in/b.png")
    run_command("denoise in -o out")
    assert len(calls) == 4  # b.png changed, and c.png was unfinished.
    assert sorted(os.listdir("out")) == ["a.png", "b.png", "c.png"]
    assert sorted(os.listdir()) == ["in", "out"]
    assert "--overwrite" in run_command("denoise in -o out", fails=True)


@pytest.mark.skipif(os.name != "posix", reason="uses links and pipes")
def test_invalid_files_are_reported_and_valid_files_processed(run_command, input_directory, calls):
    os.symlink("gone.png", "in/0.png")
    os.symlink("1.png", "in/1.png")
    os.mkfifo("in/2.png")
    Path("in/3\x1b[2J\n.png").write_text("broken")
    for command_line, fails in (
        ("denoise in -o out", True),
        ("learn in -o d.h5 --atoms 4 --steps 1", False),
        ("encode in -d d.h5 -o c.h5", True),
    ):
        output = run_command(command_line, fails=fails)
        assert all(name in output for name in ("0.png", "1.png", "2.png", r"3\x1b[2J\n.png"))
    assert len(calls) == 3


def test_outputs_collide_with_neither_inputs_nor_each_other(run_command, input_directory, calls):
    Path("in/in").mkdir()
    Path("in/in/a.png").write_bytes(Path("in/b.png").read_bytes())
    assert "also an input" in run_command("denoise in -o . --overwrite", fails=True)
    assert not calls
    frames = [Image.new("L", (9, 9), shade) for shade in (10, 90)]
    frames[0].save("in/d.gif", save_all=True, append_images=frames[1:])
    frames[0].save("in/d.gif.tif")
    run_command("denoise in -o out")
    assert [len(sd.read_pages(f"out/{name}")) for name in ("d.gif.tif", "d.gif-2.tif")] == [1, 2]


def test_decode_disambiguates_colliding_and_long_names(run_command):
    long_stem = "n" * 251
    for name in ("a.jpg", "a.png/b.png", f"{long_stem}.jpg", f"{long_stem}.png"):
        sd.write_pages(f"in/{name}", [sd.Page(np.zeros((4, 4), np.uint8))])
    sd.encode_file("in", f"{long_stem}c.h5", np.eye(16), n_nonzero=1)
    output_paths = sd.decode_file(f"{long_stem}c.h5", "decoded")
    assert len({path for path in output_paths if path.is_file()}) == 4


@pytest.mark.skipif(os.name != "posix", reason="uses resource limits and modes")
@pytest.mark.parametrize("suffix", ["jpg", "bmp", "pgm", "tif", "npy"])
def test_overwrite_is_atomic_on_full_disk_and_keeps_permissions(run_command, input_directory, calls, suffix):
    import resource

    target = Path(f"out.{suffix}")
    run_command(f"denoise in/a.png -o {target}")
    target.chmod(0o600)
    original_bytes, limits = target.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original_bytes) - 9, limits[1]))
    try:
        run_command(f"denoise in/a.png -o {target} --overwrite", fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert target.read_bytes() == original_bytes
    run_command(f"denoise in/b.png -o {target} --overwrite")
    assert target.stat().st_mode & 0o777 == 0o600


def test_specified_axes_are_written_to_output(run_command, rng):
    tifffile.imwrite("pages.tif", rng.integers(0, 255, (9, 16, 16), np.uint8), metadata=None)
    run_command("denoise pages.tif --axes ZYX --passes 0 -o clean.tif")
    assert "volume, axes ZYX" in run_command("info clean.tif")


def test_inpaint_aligns_mask_by_axis_names(run_command, rng):
    image = rng.random((20, 24), np.float32)
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), "image.nii")  # A NIfTI slice has axes XY.
    mask = np.zeros(image.shape, bool)
    mask[3, 5:9] = True
    Image.fromarray(mask.T).save("mask.png")
    run_command("inpaint image.nii --mask mask.png -o inpainted.nii")
    np.testing.assert_array_equal(nibabel.load("inpainted.nii").get_fdata() != image, mask)


def test_envi_directory_job_publishes_header_and_data(run_command, rng, calls):
    np.save("cube.npy", cube := rng.integers(0, 200, (9, 10, 3), np.uint8))
    run_command("denoise cube.npy -o in/cube.hdr")
    run_command("denoise in -o out")
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    run_command("denoise out/cube.hdr -o result.tif")
    assert tifffile.imread("result.tif").sum() == (cube + 3).sum()


def test_denoise_reports_estimated_noise_and_unchanged_files(run_command, rng):
    Path("in").mkdir()
    ramp = np.add.outer(np.arange(64), np.arange(64)) + 50
    Image.fromarray(ramp.astype(np.uint8)).save("in/clean.png")
    Image.fromarray(rng.normal(ramp, 10).astype(np.uint8)).save("in/noisy.png")
    output = run_command("denoise in -o out --passes 0")
    assert re.search(r"clean\.png: no noise found.*nothing changed", output)
    assert float(re.search(r"noisy\.png: estimated sigma (\S+) \(white\)\n", output)[1]) == pytest.approx(
        10, 0.1
    )
    assert "nothing changed" in run_command("denoise in/noisy.png -o same.png --sigma 0")


def test_denoise_report_covers_all_tiles(run_command, rng, monkeypatch):
    monkeypatch.setattr(restorers, "_MAX_UNTILED_VALUES", 1)
    monkeypatch.setattr(restorers, "_MAX_TILE_VALUES", 1)
    np.save("v.npy", rng.normal(0, 3, (128, 12, 12)) * (np.arange(128) < 40)[:, None, None])
    output = run_command("denoise v.npy -o w.npy --passes 0")
    assert re.search(r"estimated sigma .*; nothing changed in 1 of 2 frames or tiles", output)


@pytest.mark.parametrize("sigma_option", ["", "--sigma 40"])
def test_time_series_is_denoised_across_time_in_windows(run_command, rng, monkeypatch, sigma_option):
    monkeypatch.setattr(restorers, "_MAX_TIME_WINDOW", 4)
    anatomy = rng.normal(3600, 500, (17, 21, 4, 1))
    nibabel.save(nibabel.Nifti1Image(rng.normal(anatomy, 40, (17, 21, 4, 8)), np.eye(4)), "series.nii")
    run_command(f"denoise series.nii -o denoised.nii --passes 0 {sigma_option}")
    assert (np.std(nibabel.load("denoised.nii").get_fdata() - anatomy, axis=(0, 1, 2)) < 26).all()
