"""Group, joint and complex sparsity in models, estimators, files and commands."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import sparsedict as sd
from sparsedict.cli import main
from sparsedict.jobs import encode_context

GROUPS = np.arange(12) % 4
GROUP_WEIGHTS = [1.0, 2.0, 0.5, 1.5]


def draw_values(*shape, is_complex=False):
    rng = np.random.default_rng(shape)
    return (
        rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
        if is_complex
        else rng.standard_normal(shape)
    )


def assert_equal_codes(codes, expected_codes):
    assert expected_codes.nnz
    assert_allclose(codes.toarray(), expected_codes.toarray(), atol=1e-6)


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == exit_code, result.output
    assert "unexpected" not in result.output
    return result.output


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Limit blocks to 64 signals, so that small inputs span several tasks."""
    monkeypatch.setattr(encode_context, "_MAX_BLOCK_VALUES", 1)


@pytest.mark.parametrize("suffix", [".h5", ".npz", ".safetensors"])
def test_saved_dictionary_keeps_its_groups(suffix):
    D, X = draw_values(12, 6), draw_values(6, 6)
    sd.save(f"d{suffix}", sd.Dictionary(D, alpha=0.5, groups=GROUPS, group_weights=GROUP_WEIGHTS, l1=0.1))
    model = sd.load(f"d{suffix}")
    assert_equal_codes(
        model.encode(X).codes, sd.group_lasso(X, D, 0.5, GROUPS, weights=GROUP_WEIGHTS, l1=0.1).codes
    )
    assert_equal_codes(model.encode(X, n_nonzero=2).codes, sd.omp(X, D, n_nonzero=2).codes)
    sd.save(f"d{suffix}", sd.Dictionary(D, alpha=0.5, group_size=3))
    assert_equal_codes(sd.load(f"d{suffix}").encode(X).codes, sd.joint_lasso(X, D, 0.5, 3).codes)


def test_encode_command_reads_groups_from_flags_files_and_the_model():
    D, X = draw_values(12, 6), draw_values(6, 6)
    np.save("x.npy", X)
    np.save("d.npy", D)
    np.savetxt("groups.txt", GROUPS)
    scipy.io.savemat("groups.mat", {"labels": GROUPS.astype(float)})
    sd.save("d.h5", sd.Dictionary(D, alpha=0.5, groups=GROUPS, group_weights=GROUP_WEIGHTS, l1=0.1))
    expected_codes = sd.group_lasso(X, D, 0.5, GROUPS, weights=GROUP_WEIGHTS, l1=0.1).codes
    common_flags = ["-d", "d.npy", "--alpha", 0.5, "--l1", 0.1, "--weights", "1,2,0.5,1.5", "--groups"]
    for labels in (",".join(map(str, GROUPS)), "groups.txt", "groups.mat", None):
        flags = [*common_flags, labels] if labels else ["-d", "d.h5"]
        run_command("encode", "x.npy", "-o", "codes.h5", "--overwrite", *flags)
        assert_equal_codes(sd.load_codes("codes.h5"), expected_codes)
    assert "groups [0, 1, 2, 3 and 8 more]" in run_command("info", "codes.h5")
    assert "each atom (12), but has 2" in run_command(
        "encode", "x.npy", "-o", "c.h5", *common_flags, "0,1", exit_code=1
    )


def test_sequence_option_larger_than_64_kib_is_stored():
    weights = np.linspace(1, 2, 10_000)
    np.save("x.npy", draw_values(1, 3))
    sd.encode_file("x.npy", "codes.h5", draw_values(10_000, 3), 100.0, weights=weights)
    with h5py.File("codes.h5") as file:
        assert_array_equal(file["settings"].attrs["weights"], weights)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("group_size", [7, 70, [5, 100, 35, 1, 60, 9]])
@pytest.mark.parametrize("options", [{"alpha": 2.0}, {"n_nonzero": 2}])
def test_resumed_sharded_job_splits_no_group_of_signals(group_size, options):
    model, X = sd.Dictionary(draw_values(12, 6)), draw_values(210, 6)
    np.save("a.npy", X[:140])
    np.save("b.npy", X[140:])

    def interrupt_job(n_completed, n_total):
        raise KeyboardInterrupt

    arguments, options = (["a.npy", "b.npy"], "codes", model), options | {"group_size": group_size}
    with pytest.raises(KeyboardInterrupt):
        sd.encode_file(*arguments, sharded=True, progress=interrupt_job, **options)
    with pytest.raises(ValueError, match="group_size changed"):
        sd.encode_file(*arguments, sharded=True, **options | {"group_size": [140, 70]})
    with ThreadPoolExecutor(2) as executor:
        sd.encode_file(*arguments, sharded=True, executor=executor, **options)
    assert_equal_codes(sd.load_codes("codes"), model.encode(X, **options).codes)


@pytest.mark.parametrize(
    ("group_size", "message"),
    [(4, "group_size=4 does not divide .*a.npy, 6"), ([4, 4, 4], "group 1 .*a.npy"), ([6, 5], "sums to 11")],
)
def test_group_that_spans_two_files_is_rejected(group_size, message):
    for name in ("a.npy", "b.npy"):
        np.save(name, draw_values(6, 3))
    with pytest.raises(ValueError, match=message):
        sd.encode_file(["a.npy", "b.npy"], "codes.h5", np.eye(3), 0.1, group_size=group_size)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(("stride", "group_size"), [(1, 3), (1, 91), (2, 11)])
def test_overlapping_patches_are_grouped_across_slabs(monkeypatch, stride, group_size, is_complex):
    monkeypatch.setattr("sparsedict.io.series.IN_MEMORY_BYTES", 0)
    image = draw_values(43, 14, is_complex=is_complex)
    preprocessing = sd.Preprocessing(patch_size=2, center=True, normalize=True)
    model = sd.Dictionary(
        draw_values(6, 4, is_complex=is_complex),
        preprocessing=preprocessing,
        alpha=0.5,
        group_size=group_size,
    )
    np.save("image.npy", image)
    summary = sd.encode_file("image.npy", "codes.h5", model, stride=stride, axes="YX")
    encoding = model.encode(sd.extract_patches(image, 2, stride))
    assert_equal_codes(sd.load_codes("codes.h5"), encoding.codes)
    expected_image = sd.assemble_patches(model.decode(encoding), image.shape, 2, stride)
    assert_allclose(np.load(sd.decode_file("codes.h5", "decoded")[0]), expected_image, atol=1e-6)
    assert summary.rmse == pytest.approx(np.sqrt(np.mean(abs(image - expected_image) ** 2)))
    with pytest.raises(ValueError, match=r"image.npy: group_size=5 does not divide"):
        sd.encode_file("image.npy", "other.h5", model, stride=stride, axes="YX", group_size=5)


def write_complex_matrix(name, X):
    if name.endswith(".npy"):
        np.save(name, X)
    elif name == "v5.mat":
        scipy.io.savemat(name, {"X": X})
    elif name == "x.h5":
        with h5py.File(name, "w") as file:
            file["X"] = X
    else:
        sparse_matrix = scipy.sparse.csr_array(X)
        stored_values = sparse_matrix.data if name == "sparse.mat" else X
        records = np.rec.fromarrays([stored_values.real, stored_values.imag], names="real,imag")
        with h5py.File(name, "w", userblock_size=512) as file:
            if name == "sparse.mat":
                file.create_group("X").attrs["MATLAB_sparse"] = X.shape[1]
                file["X/data"], file["X/ir"], file["X/jc"] = (
                    records,
                    sparse_matrix.indices,
                    sparse_matrix.indptr,
                )
            else:
                file["X"] = records
            file["X"].attrs["MATLAB_class"] = np.bytes_("double")


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "v5.mat", "v73.mat", "sparse.mat"])
def test_complex_signals_and_atoms_are_read_from_each_format(name):
    X = draw_values(8, 5, is_complex=True)
    write_complex_matrix(name, X)
    run_command("encode", name, "-d", name, "-o", "codes.h5", "--alpha", 0.5)
    assert_equal_codes(sd.load_codes("codes.h5"), sd.lasso(X, X, 0.5).codes)
    assert "complex128" in run_command("info", name)


@pytest.mark.parametrize(
    ("are_signals_complex", "are_atoms_complex"), [(True, True), (True, False), (False, True)]
)
def test_complex_codes_are_merged_decoded_queried_and_plotted(are_signals_complex, are_atoms_complex):
    X, D = draw_values(9, 4, is_complex=are_signals_complex), draw_values(7, 4, is_complex=are_atoms_complex)
    preprocessing = sd.Preprocessing(center=True, normalize=True)
    model = sd.Dictionary(D, preprocessing=preprocessing, intercept=D[0], alpha=0.1)
    shifted_signals = X - D[0]
    means = shifted_signals.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(shifted_signals - means, axis=1, keepdims=True)
    expected_codes = sd.lasso((shifted_signals - means) / norms, D, 0.1).codes
    expected_signals = expected_codes @ D * norms + means + D[0]
    np.save("x.npy", X)
    summary = sd.encode_file("x.npy", "shards", model, sharded=True)
    assert summary.relative_error == pytest.approx(np.linalg.norm(X - expected_signals) / np.linalg.norm(X))
    assert sd.merge_codes("shards", "codes.h5") == summary
    with h5py.File("codes.h5") as file:
        assert file["codes/data"].id.get_type().get_class() == h5py.h5t.COMPOUND
        assert_allclose(file["codes/data"], expected_codes.data, atol=1e-6)
        assert_array_equal(file["dictionary/atoms"], D)
    for name in ("out.npy", "out.h5", "out.mat"):
        sd.decode_file("codes.h5", name)
    with h5py.File("out.h5") as file:
        for signals in (np.load("out.npy"), file["signals"], scipy.io.loadmat("out.mat")["signals"]):
            assert_allclose(signals, expected_signals, atol=1e-5)
    magnitudes = abs(expected_codes.toarray())
    assert_allclose(sd.pool_codes("codes.h5"), [magnitudes.max(axis=0)], atol=1e-6)
    top_coefficients = expected_codes.toarray()[magnitudes.argmax(axis=0), np.arange(7)]
    assert_allclose(sd.top_signals("codes.h5", 1).weights[:, 0], top_coefficients, atol=1e-6)
    assert "9 signals" in run_command("info", "codes.h5")
    assert len(sd.plots.plot_input("codes.h5", "x.npy").axes[2].lines) == 8
    assert sd.plots.plot_top_signals("codes.h5", 1, 2, source="x.npy").axes
    assert sd.plots.plot_codes("codes.h5").axes
    assert sd.plots.plot_model(model).axes


def test_real_projection_applies_to_both_parts_of_complex_signals():
    projection, X = sd.random_projection(6, 3, random_state=0), draw_values(4, 6, is_complex=True)
    assert_allclose(projection.apply(X), X @ projection.matrix.T, atol=1e-6)


def test_real_only_features_reject_complex_values():
    image, D = draw_values(8, 8, is_complex=True), draw_values(5, 4, is_complex=True)
    np.save("complex.npy", image)
    np.save("real.npy", image.real)
    with pytest.raises(ValueError, match=r"real.npy has real samples"):
        sd.encode_file("real.npy", "codes.h5", D, 0.1, axes="YX")
    with pytest.raises(ValueError, match="input is complex"):
        sd.encode_file("complex.npy", "codes.h5", sd.Filters(np.ones((1, 2, 2)), alpha=0.1))
    sd.encode_file("complex.npy", "codes.h5", D, 0.1, axes="YX")
    for name in ("out.tif", "out.png", "out.nii", "out.nc"):
        with pytest.raises(ValueError, match=r"complex values; use \.h5"):
            sd.decode_file("codes.h5", name)
    assert "real numbers" in run_command("denoise", "complex.npy", "-o", "out.npy", exit_code=1)
    with pytest.raises(ValueError, match="complex128 atoms"):
        sd.save("d.safetensors", sd.Dictionary(D))
    with pytest.raises(TypeError, match="intercept"):
        sd.Dictionary(D.real, intercept=D[0])
    with pytest.raises(ValueError, match="real signals and atoms"):
        sd.Dictionary(D).encode(D, alpha=0.1, refine="none")
    with pytest.raises(ValueError, match="real signals only"):
        sd.Hierarchy([sd.Dictionary(D.real, alpha=0.1)], D.real).encode(D)


def test_sparse_coder_uses_the_structured_coders():
    D, X = draw_values(12, 6), draw_values(6, 6)
    coder = sd.SparseCoder(D, transform_alpha=0.5, sparse_output=True)
    coder.set_params(groups=GROUPS, group_weights=GROUP_WEIGHTS, l1=0.1)
    assert_equal_codes(
        coder.fit_transform(X), sd.group_lasso(X, D, 0.5, GROUPS, weights=GROUP_WEIGHTS, l1=0.1).codes
    )
    coder.set_params(groups=None, group_weights=None, l1=None, group_size=3)
    assert_equal_codes(coder.transform(scipy.sparse.csr_array(X)), sd.joint_lasso(X, D, 0.5, 3).codes)
    coder.set_params(transform_alpha=None, transform_n_nonzero_coefs=2, group_size=[2, 4])
    assert_equal_codes(coder.transform(X), sd.joint_omp(X, D, [2, 4], n_nonzero=2).codes)


@pytest.mark.parametrize(
    ("are_signals_complex", "are_atoms_complex"), [(True, True), (True, False), (False, True)]
)
def test_sparse_coder_keeps_imaginary_parts(are_signals_complex, are_atoms_complex):
    X, D = draw_values(20, 6, is_complex=are_signals_complex), draw_values(9, 6, is_complex=are_atoms_complex)
    coder = sd.SparseCoder(D, sparse_output=True).fit(X)
    expected_codes = sd.lasso(X, D, coder.dictionary_.alpha).codes
    assert_equal_codes(coder.transform(X), expected_codes)
    assert_allclose(coder.inverse_transform(expected_codes), expected_codes @ D)
    assert coder.score(X) == pytest.approx(-(np.linalg.norm(X - expected_codes @ D) ** 2) / len(X))


def test_zero_l1_overrides_the_model_default():
    D, X = draw_values(12, 6), draw_values(6, 6)
    model = sd.Dictionary(D, alpha=0.5, groups=GROUPS, l1=0.3)
    expected_codes = sd.group_lasso(X, D, 0.5, GROUPS).codes
    assert model.encode(X).codes.nnz < expected_codes.nnz
    assert_equal_codes(model.encode(X, l1=0).codes, expected_codes)
    assert_equal_codes(sd.SparseCoder(model, l1=0, sparse_output=True).transform(X), expected_codes)
    assert_equal_codes(model.encode(X, l1=0, n_nonzero=2).codes, sd.omp(X, D, n_nonzero=2).codes)
    np.save("x.npy", X)
    sd.save("d.h5", model)
    run_command("encode", "x.npy", "-d", "d.h5", "--l1", 0, "-o", "codes.h5")
    assert_equal_codes(sd.load_codes("codes.h5"), expected_codes)


def test_signed_codes_enable_joint_omp_for_a_positive_model():
    D, X = draw_values(12, 6), draw_values(6, 6)
    model = sd.Dictionary(D, n_nonzero=2, positive=True)
    with pytest.raises(ValueError, match="joint OMP; specify positive=False"):
        model.encode(X, group_size=3)
    assert_equal_codes(
        model.encode(X, group_size=3, positive=False).codes, sd.joint_omp(X, D, 3, n_nonzero=2).codes
    )


def test_l1_without_groups_reports_the_required_option():
    with pytest.raises(ValueError, match=r"l1=0\.1 requires groups"):
        sd.Dictionary(np.eye(2), alpha=0.5).encode(np.eye(2), l1=0.1)


@pytest.mark.parametrize("flags", ["--nnls", "--max-l1 1", "--max-error 1 --constrained"])
@pytest.mark.parametrize("command", ["encode x.npy -d d.npy -o codes.h5", "evaluate d.npy x.npy"])
def test_command_rejects_a_real_coder_for_complex_signals(command, flags):
    np.save("x.npy", draw_values(8, 6, is_complex=True))
    np.save("d.npy", draw_values(12, 6))
    assert "requires real signals" in run_command(*command.split(), *flags.split(), exit_code=1)


@pytest.mark.parametrize("command", ["encode shards -d d.npy -o codes.h5", "evaluate d.npy shards"])
def test_command_reports_the_feature_count_of_a_mismatched_token_shard(command, tmp_path):
    (tmp_path / "shards").mkdir()
    safetensors.numpy.save_file({"tokens": draw_values(2, 8, 6)}, "shards/0.safetensors")
    safetensors.numpy.save_file({"tokens": draw_values(2, 8, 5)}, "shards/1.safetensors")
    np.save("d.npy", draw_values(12, 6))
    output = run_command(*command.split(), "--nonzero", 2, exit_code=1)
    assert "1.safetensors:tokens has shape (2, 8, 5), but the dictionary is for signals of 6" in output


@pytest.mark.parametrize("flag", ["--fixed-atoms", "--sample-weight"])
def test_learn_command_rejects_a_complex_option_file_for_real_signals(flag):
    np.save("x.npy", draw_values(12, 6))
    np.save("complex.npy", draw_values(2, 6, is_complex=True))
    output = run_command("learn", "x.npy", "--atoms", 4, flag, "complex.npy", "-o", "d.h5", exit_code=1)
    assert "is complex" in output


def test_nested_group_size_error_names_the_parameter():
    D, X, row_indices = draw_values(12, 6), draw_values(3, 6), [[0], [1, 2]]
    np.save("x.npy", X)
    with pytest.raises(ValueError, match="group_size is not a rectangular array"):
        sd.joint_lasso(X, D, 0.5, row_indices)
    with pytest.raises(ValueError, match="group_size is not a rectangular array"):
        sd.encode_file("x.npy", "codes.h5", D, 0.5, group_size=row_indices)
