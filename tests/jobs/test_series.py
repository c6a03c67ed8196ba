"""Encoding and decoding files of signals, volumes and cubes."""

import itertools
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile
from reference import compute_psnr, normalize_rows
from scipy.io import wavfile
from scipy.ndimage import gaussian_filter

import sparsedict as sd
from sparsedict.jobs import tasks


def make_complete_dictionary(size, channels=1):
    """Return a dictionary that represents every patch exactly."""
    n_features = int(np.prod(size)) * channels
    preprocessing = sd.Preprocessing(size, channels, center=True, normalize=True)
    return sd.Dictionary(np.eye(n_features), preprocessing=preprocessing, n_nonzero=n_features)


@pytest.fixture
def small_thresholds(monkeypatch):
    """Lower the size thresholds, so that small files are processed in slabs."""
    for module in ("lazy", "series"):
        monkeypatch.setattr(f"sparsedict.io.{module}.IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("sparsedict.io.lazy._WINDOW_BYTES", 700)
    monkeypatch.setattr("sparsedict.jobs.encode_context._MAX_BLOCK_VALUES", 1)


def read_h5(path):
    with h5py.File(path) as file:
        return file["signals"][:]


def write_h5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


VOLUME_FORMATS = {
    "v.npy": (lambda path, v: np.save(path, np.asfortranarray(v)), np.load),
    "v.npz": (lambda path, v: np.savez(path, v=v, step=2), lambda path: np.load(path)["v"]),
    "v.mat": (lambda path, v: scipy.io.savemat(path, {"v": v}), lambda path: scipy.io.loadmat(path)["v"]),
    "v.h5": (write_h5, read_h5),
    "v.tif": (
        lambda path, v: tifffile.imwrite(path, v, imagej=True, byteorder=">", metadata={"axes": "ZYX"}),
        tifffile.imread,
    ),
    "v.ome.tif": (
        lambda path, v: tifffile.imwrite(path, v, compression="zlib", metadata={"axes": "ZYX"}),
        tifffile.imread,
    ),
    "v.nii": (
        lambda path, v: nibabel.Nifti1Image(v, np.eye(4)).to_filename(path),
        lambda path: np.asarray(nibabel.load(path).dataobj),
    ),
}
VOLUME_FORMATS["v.nii.gz"] = VOLUME_FORMATS["v.nii"]


@pytest.mark.parametrize("name", VOLUME_FORMATS)
def test_volume_round_trips_through_slabwise_coding(run_command, rng, small_thresholds, name):
    write, read = VOLUME_FORMATS[name]
    volume, D = rng.integers(0, 4000, (20, 11, 13), np.uint16), make_complete_dictionary((3, 2, 4))
    write(name, volume)
    sd.encode_file(name, "c.h5", D, stride=(2, 2, 3))
    expected = D.encode(sd.extract_patches(volume, (3, 2, 4), (2, 2, 3))).codes
    np.testing.assert_allclose(sd.load_codes("c.h5").toarray(), expected.toarray(), atol=1e-12)
    assert sd.load_details("c.h5")["position"][-1].tolist() == [0, 17, 9, 9]
    assert sd.decode_file("c.h5", "decoded") == [Path("decoded", name)]
    np.testing.assert_array_equal(read(f"decoded/{name}"), volume, strict=True)


@pytest.mark.parametrize(("stride", "channels"), [(1, 1), (3, 2), (4, 1)])
def test_reported_error_is_that_of_the_decoded_file(run_command, rng, small_thresholds, stride, channels):
    stack = rng.integers(0, 256, (2, 2, 38, 21), np.uint8)
    tifffile.imwrite("s.tif", stack, imagej=True, metadata={"axes": "TCYX"})
    summary = sd.encode_file(
        "s.tif", "c.h5", make_complete_dictionary((4, 4), channels), n_nonzero=3, stride=stride
    )
    decoded_samples = tifffile.imread(sd.decode_file("c.h5", "decoded")[0]).astype(float)
    assert summary.psnr == pytest.approx(compute_psnr(decoded_samples, stack), abs=1e-3)
    assert summary.relative_error == pytest.approx(
        np.linalg.norm(decoded_samples - stack) / np.linalg.norm(stack), 1e-4
    )
    assert f"PSNR {summary.psnr:.2f} dB" in run_command("info c.h5")


def test_matrix_summary_matches_in_memory_coding(run_command, patches):
    X, D = patches[:200] * 50, patches[200:500]
    np.save("x.npy", X)
    summary, expected = (
        sd.encode_file("x.npy", "c.h5", D, 30, screening="st3"),
        sd.lasso(X, D, 30, screening="st3"),
    )
    assert 0 < summary.screened_share == pytest.approx(expected.n_screened.mean() / len(D))
    assert summary.rmse == pytest.approx(np.sqrt(np.mean((X - expected.codes @ D) ** 2)), 1e-4)
    assert summary.psnr is None
    np.save("D.npy", D)
    assert str(summary) in run_command("encode x.npy -d D.npy -o other.h5 --alpha 30 --screening st3")


def test_interrupted_large_file_resumes(run_command, rng, small_thresholds, monkeypatch):
    np.save("v.npy", rng.random((24, 16, 16)))
    call_counter, write = itertools.count(1), tasks.SeriesTask.write_codes

    def write_or_interrupt(task, *args):
        if next(call_counter) == 5:
            raise KeyboardInterrupt
        write(task, *args)

    monkeypatch.setattr(tasks.SeriesTask, "write_codes", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sd.encode_file("v.npy", "c.h5", make_complete_dictionary((2, 2, 2)))
    Path("c.h5.partial/.DS_Store").touch()
    n_completed_shards, n_calls_before = len(list(Path("c.h5.partial").glob("*.piece"))), next(call_counter)
    sd.encode_file("v.npy", "c.h5", make_complete_dictionary((2, 2, 2)))
    assert n_completed_shards >= 2
    assert next(call_counter) - n_calls_before - 1 == 6 - n_completed_shards
    assert not Path("c.h5.partial").exists()
    np.testing.assert_allclose(np.load(sd.decode_file("c.h5", "decoded.npy")[0]), np.load("v.npy"))


def test_stereo_audio_is_learned_coded_and_plotted(run_command):
    audio = (9000 * np.sin(np.outer(np.arange(3000), [0.05, 0.11]))).astype(np.int16)
    wavfile.write("s.wav", 8000, audio)
    run_command("learn s.wav -o d.h5 --atoms 12 --steps 8")
    assert sd.load("d.h5").preprocessing == sd.Preprocessing((64,), 2, center=True, normalize=True)
    run_command("encode s.wav -d d.h5 -o c.h5 --nonzero 8")
    rate, decoded_samples = wavfile.read(sd.decode_file("c.h5", "decoded")[0])
    assert (rate, decoded_samples.dtype) == (8000, np.int16)
    np.testing.assert_allclose(decoded_samples, audio, atol=200)
    atom_axes = sd.plots.plot_model(sd.load("d.h5")).axes[0]
    assert (len(atom_axes.lines), len(atom_axes.images)) == (24, 0)
    np.testing.assert_array_equal(
        sd.plots.plot_input("c.h5", "s.wav").axes[2].lines[1].get_ydata(), decoded_samples[:2000, 1]
    )


def test_atoms_without_patch_shape_are_plotted_as_curves_or_images(rng, patches):
    waves = gaussian_filter(rng.standard_normal((30, 64)), (0, 2))
    image_counts = [
        len(sd.plots.plot_model(sd.Dictionary(atoms)).axes[0].images) for atoms in (waves, patches[:200])
    ]
    assert image_counts == [0, 1]


def test_volume_uses_3d_patches_for_learning_and_plotting(run_command, rng, small_thresholds):
    volume = gaussian_filter(rng.random((5, 20, 24), np.float32), 1)
    tifffile.imwrite("v.tif", volume, imagej=True, metadata={"axes": "ZYX"})
    run_command("learn v.tif -o d.h5 --atoms 8 --steps 2")
    assert sd.load("d.h5").preprocessing.patch_size == (5, 6, 6)
    run_command("encode v.tif -d d.h5 -o c.h5")
    assert "v.tif ZYX (5, 20, 24)" in run_command("info c.h5")
    assert "volume, axes ZYX" in run_command("info v.tif")
    middle_slice = tifffile.imread(sd.decode_file("c.h5", "decoded")[0])[2]
    atoms, _, reconstruction_axes = sd.plots.plot_input("c.h5", "v.tif").axes
    assert "slices" in atoms.get_title()
    assert np.corrcoef(reconstruction_axes.images[0].get_array().ravel(), middle_slice.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("axes", ["YXC", "CYX"])
def test_cube_gives_abundance_maps(run_command, rng, axes):
    spectra, abundances = rng.random((3, 40)), rng.dirichlet(np.ones(3), (9, 7))
    np.save("cube.npy", (abundances @ spectra).transpose(["YXC".index(letter) for letter in axes]))
    np.save("spectra.npy", spectra)
    assert "--patch-size" in run_command("learn cube.npy -o d.h5 --atoms 3", fails=True)
    run_command(f"learn cube.npy -o d.h5 --atoms 3 --steps 3 --axes {axes} --positive --positive-atoms")
    assert sd.load("d.h5").atoms.shape == (3, 40)
    assert sd.load("d.h5").atoms.min() >= 0
    run_command("encode cube.npy -d spectra.npy -o c.h5 --nonzero 3")
    run_command("decode c.h5 -o maps.npy --maps")
    np.testing.assert_allclose(np.load("maps.npy"), abundances, atol=1e-7)
    np.testing.assert_allclose(np.load(sd.decode_file("c.h5", "decoded")[0]), np.load("cube.npy"), atol=1e-7)


def test_ambiguous_axes_require_the_axes_option(run_command, rng):
    np.save("stack.npy", rng.random((6, 12, 10)))
    assert "NYX for separate items, or YXC" in run_command(
        "learn stack.npy -o d.h5 --patch-size 4", fails=True
    )
    assert "4 atoms of 16" in run_command(
        "learn stack.npy -o d.h5 --patch-size 4 --axes NYX --atoms 4 --steps 2"
    )
    run_command("encode stack.npy -d d.h5 -o c.h5 --axes NYX")
    assert sd.load_details("c.h5")["page"].tolist() == np.repeat(range(6), 9).tolist()


@pytest.mark.parametrize("sentinel", [-9999, np.nan])
def test_nodata_is_excluded_from_coding_and_restored_on_decode(run_command, rng, sentinel):
    terrain = gaussian_filter(rng.random((40, 44), np.float32), 2)
    missing_mask = rng.random(terrain.shape) < 0.1
    missing_mask[:11, :9] = True
    tifffile.imwrite(
        "g.tif", np.where(missing_mask, sentinel, terrain), extratags=[(42113, "s", 0, str(sentinel))]
    )
    run_command("learn g.tif -o d.h5 --atoms 32 --steps 8 --patch-size 4")
    summary = sd.encode_file("g.tif", "c.h5", "d.h5", alpha=0.02, stride=2)
    decoded_samples = tifffile.imread(sd.decode_file("c.h5", "decoded")[0])
    np.testing.assert_array_equal(decoded_samples[missing_mask], sentinel)
    assert np.sqrt(np.mean((decoded_samples - terrain)[~missing_mask] ** 2)) == pytest.approx(
        summary.rmse, 1e-3
    )
    assert summary.rmse < 0.05 * terrain.std()
    assert np.isfinite(sd.sample_patches("g.tif", 3, 100, random_state=0)).all()


def test_half_precision_decodes_to_finite_values(run_command, rng):
    sd.write_pages("h.tif", [sd.Page((rng.integers(0, 2, (16, 16)) * 65000.0).astype(np.float16))])
    sd.encode_file("h.tif", "c.h5", rng.standard_normal((30, 16)), 0.1)
    assert np.isfinite(sd.read_image(sd.decode_file("c.h5", "decoded")[0])).all()


def test_range_finder_beats_a_random_projection(run_command, photos):
    psnr_values = []
    for kind in ("orthogonal", "range"):
        run_command(
            f"learn photos -o {kind}.h5 --grey --atoms 32 --steps 6 --samples 2000 --project 12",
            "--projection-kind",
            kind,
        )
        psnr_values.append(sd.encode_file(photos, "c.h5", f"{kind}.h5", overwrite=True).psnr)
    assert psnr_values[1] > psnr_values[0] + 1


def test_nnls_flags_unmix_a_cube(run_command, rng):
    spectra, abundances = rng.random((3, 20)), rng.dirichlet(np.ones(3), (6, 7))
    np.save("cube.npy", 1.1 * abundances @ spectra)
    sd.save("d.h5", sd.Dictionary(spectra, alpha=0.1, positive=True))
    run_command("encode cube.npy -d d.h5 -o free.h5 --nnls")
    run_command("encode cube.npy -d d.h5 -o one.h5 --nnls --sum-to-one")
    np.testing.assert_allclose(sd.load_codes("free.h5").toarray(), 1.1 * abundances.reshape(-1, 3), atol=1e-5)
    np.testing.assert_allclose(sd.load_codes("one.h5").sum(axis=1), 1)


def test_summary_reports_the_sketch_size(run_command, rng):
    spectrum = 1 / np.arange(1, 3073, dtype=np.float32) ** 0.7
    X, D = (normalize_rows(rng.standard_normal((count, 3072), np.float32) * spectrum) for count in (8, 6200))
    np.save("x.npy", X)
    size = sd.encode_file("x.npy", "c.h5", D, 0.05, solver="saddle").sketch_size
    assert 0 < size < 3072
    assert f"sketch of {size} dimensions" in run_command("info c.h5")
