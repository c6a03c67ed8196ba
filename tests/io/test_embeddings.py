"""safetensors, bfloat16, shard directories, torch tensors and (batch, token, feature) arrays."""

import dataclasses

import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import sparsedict as sd
from sparsedict import _checks
from sparsedict.io.arrays import StoredArray
from sparsedict.io.matrices import Matrix
from sparsedict.jobs.inputs import find_inputs, infer_token_layout

SIGNALS = np.random.default_rng(0).standard_normal((60, 16)).astype(ml_dtypes.bfloat16)
ATOMS = np.random.default_rng(1).standard_normal((24, 16), np.float32)


def save_array(path, array):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"activations": array}, path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["activations"] = array
    else:
        (np.save if path.suffix == ".npy" else np.savez)(path, array)
    return path


@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".npz", ".h5"])
def test_bfloat16_file_is_read_as_float32(tmp_path, suffix):
    matrix = Matrix(StoredArray.from_file(save_array(tmp_path / f"x{suffix}", SIGNALS)))
    assert_array_equal(matrix.read_rows(slice(7, 31)), SIGNALS[7:31].astype(np.float32), strict=True)
    assert_array_equal(matrix.transpose().read_rows(slice(3, 5)), SIGNALS.T[3:5].astype(np.float32))


def test_safetensors_with_several_tensors_requires_dataset(tmp_path):
    path = tmp_path / "model.safetensors"
    quantized_atoms = ATOMS.astype(ml_dtypes.float8_e4m3fn)
    save_file({"wte": ATOMS, "quantized": quantized_atoms, "scale": np.ones((), np.float32)}, path)
    with pytest.raises(ValueError, match=r"2 arrays.*wte \(24, 16\)"):
        StoredArray.from_file(path)
    with pytest.raises(ValueError, match="quantized has the unsupported dtype F8_E4M3"):
        StoredArray.from_file(path, "quantized")
    assert_array_equal(Matrix(StoredArray.from_file(path, "wte")).read_rows(), ATOMS)


def test_shard_directory_is_encoded_in_natural_order(tmp_path):
    for name, shard in zip(["p2.npy", "p9.safetensors", "p10.npy"], np.split(SIGNALS, 3), strict=True):
        save_array(tmp_path / "shards" / name, shard)
    (tmp_path / "shards" / "config.json").write_text("{}")
    sd.encode_file(tmp_path / "shards", tmp_path / "codes.h5", ATOMS, n_nonzero=3, n_threads=1)
    expected_codes = sd.omp(SIGNALS, ATOMS, n_nonzero=3).codes
    assert_array_equal(sd.load_codes(tmp_path / "codes.h5").indices, expected_codes.indices)


def test_images_take_precedence_over_shards(tmp_path):
    np.save(tmp_path / "labels.npy", np.zeros((3, 2)))
    sd.write_pages(tmp_path / "image.png", [sd.Page(np.zeros((8, 8), np.uint8))])
    assert [source.name for source in find_inputs(tmp_path).sources] == ["image.png"]


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
@pytest.mark.parametrize("invalid_index", [0, 1])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_invalid_shard_is_named(tmp_path, suffix, invalid_index, is_truncated):
    paths = [save_array(tmp_path / "shards" / f"part{index}{suffix}", SIGNALS) for index in range(2)]
    if is_truncated:
        paths[invalid_index].write_bytes(paths[invalid_index].read_bytes()[:-10])
    else:
        save_array(paths[invalid_index], SIGNALS[:, :11].copy())
    with pytest.raises(ValueError, match=paths[invalid_index].name):
        sd.encode_file(tmp_path / "shards", tmp_path / "codes.h5", ATOMS, n_nonzero=3)
    with pytest.raises(ValueError, match=paths[invalid_index].name):
        sd.learn_file(tmp_path / "shards", tmp_path / "atoms.h5", 8, max_steps=1)


def test_transposed_shard_is_rejected(tmp_path):
    save_array(tmp_path / "shards" / "part0.npy", SIGNALS)
    save_array(tmp_path / "shards" / "part1.npy", SIGNALS[:16, :11])
    with pytest.raises(ValueError, match=r"part1.npy has shape \(16, 11\)"):
        sd.encode_file(tmp_path / "shards", tmp_path / "codes.h5", ATOMS, n_nonzero=3)


@pytest.mark.parametrize("shape", [(5, 12, 16), (3, 4, 5, 16)])
def test_token_layout_reads_every_row_range(tmp_path, shape):
    path = save_array(tmp_path / "x.npy", SIGNALS.reshape(shape))
    (matrix,) = find_inputs(path, layout="tokens").matrices
    assert matrix.shape == SIGNALS.shape
    for start in range(0, 61, 4):
        for stop in range(start, 61, 7):
            assert_array_equal(matrix.read_rows(slice(start, stop)), SIGNALS[start:stop].astype(np.float32))


@pytest.mark.parametrize(
    ("name", "array", "expected_shape"),
    [
        ("activations.npy", SIGNALS.reshape(5, 12, 16), (60, 16)),
        ("activations.safetensors", SIGNALS.reshape(120, 2, 4), (240, 4)),
        ("patches.npy", SIGNALS.reshape(60, 4, 4), (60, 16)),
        ("intensities.npy", abs(SIGNALS).reshape(5, 12, 16), (5, 192)),
    ],
)
def test_infer_token_layout_leaves_images_flattened(tmp_path, name, array, expected_shape):
    (matrix,) = infer_token_layout(find_inputs(save_array(tmp_path / name, array))).matrices
    assert matrix.shape == expected_shape


def test_matrix_preserves_64_bit_integers(tmp_path):
    integers = 2**62 + np.arange(12).reshape(3, 4)
    matrix = Matrix(StoredArray.from_file(save_array(tmp_path / "x.npy", integers.astype(">i8"))))
    assert_array_equal(matrix.read_rows(preserve_integers=True), integers, strict=True)


@dataclasses.dataclass(frozen=True)
class FakeTensor:
    """The subset of `torch.Tensor` that a conversion uses, with the same restrictions."""

    array: np.ndarray
    device: str = "cpu"
    requires_grad: bool = True

    @property
    def dtype(self):
        return f"torch.{self.array.dtype.name}"

    def detach(self):
        return dataclasses.replace(self, requires_grad=False)

    def float(self):
        return dataclasses.replace(self, array=self.array.astype(np.float32))

    def numpy(self):
        assert not self.requires_grad
        assert self.array.dtype.kind != "V"
        return self.array


@pytest.mark.parametrize("signals", [SIGNALS, SIGNALS.view("V2"), FakeTensor(SIGNALS)])
def test_omp_encodes_bfloat16_in_single_precision(signals):
    codes = sd.omp(signals, FakeTensor(ATOMS), n_nonzero=3).codes.toarray()
    expected_codes = sd.omp(SIGNALS.astype(np.float32), ATOMS, n_nonzero=3).codes.toarray()
    assert_array_equal(codes, expected_codes, strict=True)


def test_tensor_on_accelerator_is_rejected():
    with pytest.raises(TypeError, match=r"X is a tensor on the device 'cuda:0'; specify X.cpu\(\)"):
        sd.omp(FakeTensor(ATOMS, "cuda:0"), ATOMS, n_nonzero=3)


def test_check_signal_matrix_returns_one_row_per_token():
    assert_array_equal(_checks.check_signal_matrix(ATOMS.reshape(4, 6, 16), "X"), ATOMS)
