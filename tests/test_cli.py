import importlib
import logging
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import tifffile
from matplotlib.figure import Figure
from PIL import Image
from reference import compute_psnr

import sparsedict as sd
from sparsedict.cli import options

DECODED_NAMES = {"camera.PNG": "camera.png", "sub folder/été 1.png": "sub folder/été 1.png"}
SHORT_RUN_FLAGS = "--steps 12 --samples 6000"


@pytest.mark.parametrize(
    ("learn_flags", "encode_flags", "min_psnr"),
    [
        ("", "", 29),
        ("--grey --patch-size 6 --atoms 100", "--stride 4", 29),
        ("--project 100", "--alpha 0.05", 26),
        ("--atoms 16,256", "", 24),
        ("--nonzero 5 --method ksvd", "--nonzero 16", 29),
        ("--solver saddle --steps 3", "--solver saddle", 27),
    ],
)
def test_images_round_trip_through_learn_encode_and_decode(
    run_command, photos, learn_flags, encode_flags, min_psnr
):
    run_command(f"learn photos -o d.h5 {SHORT_RUN_FLAGS} {learn_flags}")
    run_command(f"encode photos --dictionary d.h5 -o c.h5 {encode_flags}")
    Path("d.h5").rename("moved.h5")
    run_command("decode c.h5 -o decoded")
    for name, decoded_name in DECODED_NAMES.items():
        assert (
            compute_psnr(sd.read_image(Path("decoded", decoded_name)), sd.read_image(photos / name))
            > min_psnr
        )
    assert re.search(r"codes: +[\d,]+ signals", run_command("info c.h5"))
    for name in ("moved", "c"):
        run_command(f"plot {name}.h5 -o {name}.png")
        assert np.asarray(Image.open(f"{name}.png")).std() > 10


def test_stored_positions_locate_the_source_patches(run_command, photos, monkeypatch):
    monkeypatch.setattr("sparsedict.jobs.encode_context._MAX_BLOCK_VALUES", 1)  # many tiles per image
    sd.encode_file(photos, "c.h5", np.eye(16, dtype=np.float32), n_nonzero=16, stride=3)
    codes, details = sd.load_codes("c.h5").toarray(), sd.load_details("c.h5")
    images = {name: np.atleast_3d(sd.read_image(photos / name)) for name in DECODED_NAMES}
    for row in range(0, len(codes), 97):
        plane, top, left = details["position"][row]
        patch = images[details["input"][row]][top : top + 4, left : left + 4, plane]
        np.testing.assert_allclose(
            codes[row] * details["norm"][row] + details["mean"][row], patch.ravel(), atol=1e-3
        )


def test_encode_and_denoise_preserve_pages_bit_depth_and_alpha(run_command, rng):
    pages = [
        sd.Page(rng.integers(0, 65535, (12, 9, 3), np.uint16), rng.integers(0, 65535, (12, 9), np.uint16)),
        sd.Page(rng.random((8, 8), np.float32)),
    ]
    sd.write_pages("in/a.tif", pages)
    sd.write_pages("in/b.png", pages[:1])
    sd.write_pages("in/b.bmp", [sd.Page(np.zeros((8, 8), np.uint8))])
    sd.encode_file("in", "c.h5", np.eye(16), n_nonzero=16)
    assert [path.name for path in sd.decode_file("c.h5", "decoded")] == ["a.tif", "b.bmp.png", "b.png"]
    run_command("denoise in -o clean --sigma 0")
    for path, expected in (
        ("decoded/a.tif", pages),
        ("decoded/b.png", pages[:1]),
        ("clean/a.tif", pages),
        ("clean/b.png", pages[:1]),
    ):
        for page, original in zip(sd.read_pages(path), expected, strict=True):
            np.testing.assert_allclose(page.pixels, original.pixels, atol=1e-6, strict=True)
            np.testing.assert_array_equal(page.alpha, original.alpha)


def test_decode_confines_stored_names_to_the_output_directory(run_command, photos):
    sd.encode_file(photos, "c.h5", np.eye(16), n_nonzero=1)
    with h5py.File("c.h5", "r+") as file:
        file["inputs/name"][:] = [b"../up.png", b"/root.png"]
    assert sd.decode_file("c.h5", "decoded") == [Path("decoded/up.png"), Path("decoded/root.png")]


def test_denoise_and_inpaint_reach_the_expected_psnr(run_command, photos, rng):
    clean = sd.read_image(photos / "camera.PNG")
    mask = rng.random(clean.shape) < 0.3
    for name, pixels in {
        "noisy": rng.normal(clean, 20).clip(0, 255),
        "masked": clean * ~mask,
        "mask": 255 * mask,
    }.items():
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}.png")
    run_command("denoise noisy.png -o a.png")
    run_command("inpaint masked.png --mask mask.png -o b.png")
    assert min(compute_psnr(sd.read_image(name), clean) for name in ("a.png", "b.png")) > 27
    Image.new("L", (4, 4)).save(photos / "tiny.png")
    assert re.search(r"tiny\.png.*smaller than a patch", run_command("denoise photos -o clean", fails=True))
    assert all(Path("clean", name).exists() for name in DECODED_NAMES)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("learn nowhere -o new.h5", "does not exist"),
        ("learn photos -o d.h5", "--overwrite"),
        ("learn photos/notes.txt -o new.h5", "notes.txt is not an image"),
        ("learn x.npy -o new.h5 --patch-size 4 --layout rows", "patch_size=4 is for patches"),
        ("learn photos -o new.h5 --patch-size 500", "limit of 65,536"),
        ("learn x.npy -o new.h5 --atoms 10000000 --layout rows", "10,000,000"),
        ("learn x.npy -o new.h5 --axes XX", "a letter for each axis"),
        ("decode c.h5 -o new.h5 --maps", "pixel by pixel"),
        ("learn x.npy photos -o new.h5", "not both"),
        ("learn photos -o new.h5 --project 999", "n_features is 192"),
        ("learn photos -o new.h5 --atoms 0", "--atoms"),
        ("encode x.h5 -d d.h5 -o x.h5 --overwrite", "also an input"),
        ("encode x.npy -d d.h5 -o d.h5 --overwrite", "also an input"),
        ("encode x.npy -d d.h5 -o new.h5 --alpha 1 --nonzero 2", "cannot be combined"),
        ("encode x.npy -d d.h5 -o new.h5 --alpha nan", "alpha must be finite"),
        ("encode photos -d d.h5 -o new.h5 --stride 5", "stride must be at most the patch size"),
        ("decode d.h5 -o new", "not codes"),
        ("decode c.h5 -o x.npy", "--overwrite"),
        ("evaluate d.h5 x.npy -o new.h5", "must end in"),
        ("evaluate d.h5 x.npy --overwrite", "specify --output"),
        ("decode c.h5 -o new.safetensors", "as HDF5"),
        ("learn x.npy -o new.npy", "as HDF5"),
        ("learn photos -o new.png --convolutional", "as HDF5"),
        ("encode x.npy -d d.h5 -o new.npz", "as HDF5"),
        ("learn photos -o new.h5 --atoms 1000000", "524,288"),
        ("screening --atoms 1000000", "524288"),
        ("denoise photos/camera.PNG -o new.png --passes 1000000000", "<=100"),
        ("plot photos/notes.txt -o new.h5", "must end in"),
        ("plot d.h5 -o new.pgf", "must end in"),
        ("info photos/notes.txt", "not an HDF5 file"),
        ("denoise photos/camera.PNG -o photos/camera.PNG --overwrite", "also an input"),
    ],
)
def test_invalid_command_prints_a_message_and_modifies_no_file(
    run_command, photos, tmp_path, command_line, message
):
    np.save("x.npy", np.eye(16))
    with h5py.File("x.h5", "w") as file:
        file["signals"] = np.eye(16)
    sd.save("d.h5", sd.Dictionary(np.eye(16), alpha=0.1))
    sd.encode_file("x.npy", "c.h5", "d.h5")
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert message in run_command(command_line, fails=True)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == modification_times


def test_help_does_not_import_file_or_logging_modules():
    script = "import sys, sparsedict.cli; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"hashlib", "logging", "tempfile", "sparsedict._files"}.isdisjoint(module_names)


def test_encoding_a_matrix_does_not_import_unused_formats_or_coders(tmp_path):
    np.save(tmp_path / "identity.npy", np.eye(4))
    script = (
        "import sys, sparsedict; sparsedict.encode_file('identity.npy', 'codes.h5', 'identity.npy', 0.1); "
        "print(*sys.modules)"
    )
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).split()
    unused_names = {"convolutional", "io.envi", "learning", "solvers.joint_omp", "solvers.omp"}
    assert {"PIL", *(f"sparsedict.{name}" for name in unused_names)}.isdisjoint(module_names)


def test_decode_rejects_a_directory_name_with_a_file_extension(run_command):
    np.save("wave.npy", np.arange(16.0))
    sd.encode_file("wave.npy", "codes.h5", np.eye(4), n_nonzero=2)
    assert "would be a directory" in run_command("decode codes.h5 -o out.txt", fails=True)
    assert not Path("out.txt").exists()


def test_demo_writes_its_outputs_and_reports_psnr(run_command):
    output = run_command("demo")
    assert float(re.search(r"PSNR: +([\d.]+)", output)[1]) > 30
    assert sorted(path.name for path in Path("sparsedict-demo").iterdir()) == [
        "codes.h5",
        "demo.png",
        "dictionary.h5",
    ]


def test_help_does_not_import_numpy():
    program = """
import sys
from sparsedict.cli import main

for command in [[], *([name] for name in main.commands)]:
    main([*command, "--help"], standalone_mode=False)
print("numpy" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1] == "False"


def test_screening_reports_each_rule(run_command):
    output = run_command("screening --atoms 3000 --signals 100")
    screened = {
        rule: float(percentage)
        for rule, percentage in re.findall(r"^(\w+) .* ([\d.]+)%", output, re.MULTILINE)
    }
    assert len(screened) == 8
    assert screened["none"] == 0 < screened["st1"] <= screened["st3"]
    assert screened["st3"] > 90


@pytest.mark.parametrize(
    ("command", "name", "module_name"),
    [
        ("learn", "MAX_ATOMS", "learning.limits"),
        ("learn", "MAX_STEPS", "learning.limits"),
        ("learn", "MAX_PATCH_VALUES", "jobs.training_sample"),
        ("learn", "MAX_FILTER_COUNT", "convolutional.validation"),
        ("learn", "MAX_FILTER_SIZE", "convolutional.validation"),
        ("denoise", "MAX_PASSES", "restoration.limits"),
        ("denoise", "MAX_PATCH_VALUES", "restoration.limits"),
    ],
)
def test_help_states_the_enforced_limit(run_command, command, name, module_name):
    limit = getattr(importlib.import_module(f"sparsedict.{module_name}"), name)
    assert getattr(options, name) == limit
    assert f"{limit:,}" in run_command(f"{command} --help")


@pytest.mark.parametrize(
    ("error", "message"),
    [(KeyError("internal"), "unexpected KeyError"), (MemoryError("internal"), "out of memory")],
)
def test_unexpected_exception_is_shown_only_with_the_traceback_flag(run_command, monkeypatch, error, message):
    monkeypatch.setattr("sparsedict.jobs.describe.describe_file", Mock(side_effect=error))
    output = run_command("info .", fails=True)
    assert message in output
    assert "internal" not in output
    with pytest.raises(type(error), match="internal"):
        run_command("--traceback info .")


def test_only_this_package_logs_to_the_terminal(run_command, monkeypatch):
    def log_warnings(*_):
        for name in ("tifffile", "sparsedict"):
            logging.getLogger(name).warning("from %s", name)
        return {}

    monkeypatch.setattr("sparsedict.jobs.describe.describe_file", log_warnings)
    assert run_command("info .") == "from sparsedict\n"


def test_failed_scheduler_connection_names_the_option(run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", Mock(Client=Mock(side_effect=OSError("internal"))))
    output = run_command("learn . -o d.h5 --scheduler address", fails=True)
    assert "cannot connect to --scheduler 'address'" in output
    assert "internal" not in output


@pytest.mark.parametrize(
    ("command_line", "figure_path"),
    [("plot d.h5 -o out/atoms.png", "out/atoms.png"), ("demo -o out", "out/demo.png")],
)
def test_figure_does_not_replace_a_file_that_appears_during_the_command(
    run_command, monkeypatch, command_line, figure_path
):
    sd.save("d.h5", sd.Dictionary(np.eye(16)))
    Path("out").mkdir()
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: Path(figure_path).write_text("concurrent"))
    assert "--overwrite" in run_command(command_line, fails=True)
    assert Path(figure_path).read_text() == "concurrent"


def test_info_reports_axes_and_spacing(run_command):
    metadata = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite(
        "v.tif", np.zeros((2, 8, 8), np.uint8), imagej=True, resolution=(4, 4), metadata=metadata
    )
    assert "axes ZYX, uint8 of shape (2, 8, 8), spacing Z 2 um, Y 0.25 um, X 0.25 um" in run_command(
        "info v.tif"
    )
