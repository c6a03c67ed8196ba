"""Smoke tests of the apps, the data set scripts and the documentation snippets."""

import gzip
import json
import re
import runpy
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import sparsedict as sd

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command_line(command_line):
        monkeypatch.setattr(sys, "argv", command_line.split())
        runpy.run_path(str(ROOT / sys.argv[0]), run_name="__main__")
        return capsys.readouterr().out

    return run_command_line


@pytest.mark.parametrize(
    ("command_line", "expected_pattern"),
    [
        ("code_patches.py", r"3\d\.\d dB"),
        ("denoise_photo.py", r"-> 3\d\.\d dB"),
        ("inpaint_photo.py", r"-> (2[5-9]|3\d)\.\d dB"),
        ("recognise_faces.py", r"(9\d|100)\.\d% of 240"),
        ("screening_study.py --signals 16 --repeats 1", r"edpp( +\d+){6} +(9\d|100) "),
        (
            "separate_stains.py",
            r"stain 1: .* = \(0\.6\d, 0\.[67]\d, 0\.[34]\d\)\nstain 2: .* = \(0\.2\d, 0\.[45]\d, 0\.[78]\d\)",
        ),
        ("similar_images.py -n 2", r"'brick/0.png' is similar to 'brick/\d+.png', 'brick/"),
        ("find_waveforms.py", r"(waveform \d: [12]\d\d occurrences\n){3}"),
        (
            "spectral_lines.py",
            r"periodogram.* \d% at -12 dB\nOMP.* [1-6]\d% at -12 dB\njoint OMP.* 9\d% at -12 dB",
        ),
        ("classify_digits.py", r"flat, 256: 9\d"),
        ("saddle_study.py --size 240 --patch-size 16", r"codes, certify"),
    ],
)
def test_app_prints_result_and_saves_image(run_script, command_line, expected_pattern):
    assert re.search(expected_pattern, run_script(f"apps/{command_line} -o output.png"))
    assert np.asarray(Image.open("output.png")).std() > 5


def test_spectral_lines_app_finds_real_sinusoid_in_file_with_gap(run_script, rng):
    records = np.cos(2 * np.pi * 0.125 * np.arange(64) + rng.uniform(0, 2 * np.pi, (6, 1)))
    records[2, 16:24] = np.nan
    np.save("records.npy", records)
    output = run_script("apps/spectral_lines.py records.npy --lines 2")
    assert "joint OMP: cycles per sample = -0.1250 0.1250" in output


def test_batch_encode_app_prints_last_rows(run_script):
    assert "signals.h5, row 64008" in run_script("apps/batch_encode.py")


@pytest.fixture
def local_language_model(tmp_path, rng):
    """Write a model whose embeddings form one cluster per token prefix, followed by rows of padding."""
    prefixes = ["cat", "猫", "\x1b[2J\n", "007"]
    vocabulary = {f"{prefixes[index % 4]}{index}": index for index in range(400)}
    embeddings = 3 + np.tile(np.eye(4, 16), (102, 1)) + 0.02 * rng.standard_normal((408, 16))
    (tmp_path / "model").mkdir()
    save_file({"wte.weight": embeddings.astype(ml_dtypes.bfloat16)}, tmp_path / "model/model.safetensors")
    tokenizer = {"version": "1.0", "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "cat0"}}
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.usefixtures("local_language_model")
@pytest.mark.parametrize("model_path", ["model", "model/model.safetensors"])
def test_embedding_app_prints_one_escaped_token_cluster_per_atom(run_script, model_path):
    *atom_lines, summary = run_script(
        f"apps/embedding_atoms.py {model_path} --atoms 4 --nonzero 1 --tokens 3 -o atoms.safetensors"
    ).splitlines()
    pattern = r"atom \d \(100 tokens\): '(cat|猫|\\x1b\[2J\\n|007)\d+'( '\1\d+'){2}"
    assert len({re.fullmatch(pattern, line)[1] for line in atom_lines}) == 4
    assert re.search(r"16 held-out tokens: 9\d\.\d%", summary)
    assert sd.load("atoms.safetensors").intercept.min() > 2.9


@pytest.mark.usefixtures("local_language_model")
@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("model --tensor wpe", "the most rows are ['wte.weight']"),
        ("model --tokens 0", "--tokens must be at least 1"),
        ("missing.safetensors", "missing.safetensors does not exist"),
    ],
)
def test_embedding_app_rejects_invalid_arguments(run_script, capsys, arguments, expected_message):
    with pytest.raises(SystemExit):
        run_script(f"apps/embedding_atoms.py {arguments}")
    assert expected_message in capsys.readouterr().err


def test_mnist_script_converts_and_validates_idx_files(run_script, rng):
    images = rng.integers(0, 256, (3, 28, 28), np.uint8)
    Path("images.gz").write_bytes(
        gzip.compress(np.array([0x803, 3, 28, 28], ">u4").tobytes() + images.tobytes())
    )
    Path("labels").write_bytes(np.array([0x801, 3], ">u4").tobytes() + bytes([7, 2, 1]))
    run_script("datasets/mnist.py images.gz labels")
    with h5py.File("mnist.h5") as file:
        np.testing.assert_equal((file["X"][:], file["y"][:]), (images, [7, 2, 1]))
    with pytest.raises(SystemExit, match="not an idx file of images"):
        run_script("datasets/mnist.py labels images.gz")


def test_labelled_images_script_derives_labels_from_paths(run_script):
    for name in ("set/ann/1.pgm", "set/ann/x_Ambient.pgm", "set/obj2__0.png", "set/obj2__5.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 12), 51).save(name)
    run_script("datasets/labelled_images.py set --credit nobody --size 4")
    with h5py.File("images.h5") as file:
        assert file["classes"].asstr()[:][file["y"][:]].tolist() == ["ann", "obj2", "obj2"]
        np.testing.assert_allclose(file["X"], np.full((3, 4, 4), 0.2), rtol=1e-6)


def test_bundled_photos_script_writes_requested_shape(run_script):
    run_script("datasets/bundled_photos.py --count 50 --size 5")
    with h5py.File("patches.h5") as file:
        assert file["X"].shape == (50, 5, 5)


DOC_PAGES = [
    path
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda path: path.name)
def test_documentation_snippets_run(page, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})
