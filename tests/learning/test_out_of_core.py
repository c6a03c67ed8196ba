"""Learning from shuffled blocks of datasets and memory maps."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

import sparsedict as sd
from sparsedict.learning.batch_stream import BatchStream, concatenate_signals
from sparsedict.learning.row_readers import ArrayReader
from sparsedict.learning.signal_source import open_signal_source

STREAM_OPTIONS = {"buffer_size": 3000, "random_state": 0, "n_threads": 1}


@pytest.fixture
def X(rng):
    return rng.standard_normal((10_000, 16), np.float32)


def make_index_stream(
    row_count, buffer_size, held_out_rows=(), min_norm=0.0, sample_weight=None, group_size=None
):
    """Return a stream whose signals have one feature: their row index plus 1."""
    signals = np.arange(1.0, row_count + 1)[:, None]
    source = open_signal_source(
        signals,
        None,
        sample_weight,
        1,
        method="online",
        buffer_size=buffer_size,
        seed=0,
        group_size=group_size,
    )
    return BatchStream(
        source,
        lambda row_indices: source.loader.load_buffer((), 1, row_indices),
        concatenate_signals,
        held_out_rows=np.array(held_out_rows),
        min_norm=min_norm,
        position=np.zeros(2, np.int64),
    )


def read_row_indices(stream, batch_size):
    return stream.read_batch(batch_size).rows[:, 0].astype(int) - 1


@pytest.mark.parametrize(("row_count", "buffer_size"), [(10_007, 3000), (101, 100), (50, 1)])
def test_each_epoch_is_a_new_permutation_of_the_training_rows(row_count, buffer_size):
    stream = make_index_stream(row_count, buffer_size, held_out_rows=[3, 17])
    epochs = [read_row_indices(stream, row_count - 2) for _ in range(2)]
    for row_indices in epochs:
        np.testing.assert_array_equal(np.sort(row_indices), np.delete(np.arange(row_count), [3, 17]))
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize(
    "group_size", [6, np.tile([1, 2, 9], 250), [2900, 100]], ids=["equal", "mixed", "large"]
)
def test_batches_and_samples_contain_whole_signal_groups(group_size):
    stream = make_index_stream(3000, 700, group_size=group_size)
    group_sizes = np.full(500, group_size) if np.isscalar(group_size) else np.array(group_size)
    row_labels = np.repeat(np.arange(len(group_sizes)), group_sizes)
    batches = [stream.source.load_sample(1)[:]] + [stream.read_batch(250) for _ in range(26)]
    for batch in batches:
        row_indices = batch.rows[:, 0].astype(int) - 1
        for group_rows in np.split(row_indices, np.flatnonzero(np.diff(batch.group_labels)) + 1):
            np.testing.assert_array_equal(group_rows, np.flatnonzero(row_labels == row_labels[group_rows[0]]))
    first_epoch = np.concatenate([batch.rows[:, 0] for batch in batches[1:]])[:3000]
    np.testing.assert_array_equal(np.sort(first_epoch), np.arange(1, 3001))


def test_every_batch_covers_the_whole_input():
    stream = make_index_stream(200_000, 5000)
    for _ in range(8):
        rows_per_decile = np.bincount(read_row_indices(stream, 2000) // 20_000, minlength=10)
        assert rows_per_decile.min() > 150


def test_batch_of_rare_signals_reads_a_bounded_number_of_buffers():
    stream = make_index_stream(100_000, 5000, min_norm=99_000)
    assert read_row_indices(stream, 2000).min() >= 99_000
    assert stream.position[0] == 2


def test_stream_repeats_rows_in_proportion_to_their_weights():
    stream = make_index_stream(9000, 2000, sample_weight=np.repeat([0, 1, 3], 3000))
    rows_per_weight = np.bincount(read_row_indices(stream, 6000) // 3000)
    np.testing.assert_allclose(rows_per_weight, [0, 1500, 4500], rtol=0.02)


@pytest.mark.parametrize("shape", [(600, 8), (20, 30, 8), (600, 1, 8)])
def test_array_reader_returns_the_selected_rows(rng, shape):
    array = rng.standard_normal(shape).astype(ml_dtypes.bfloat16)
    indices = np.r_[0, 5:29, 30:125, 300:360, 599]
    expected = array.reshape(-1, 8)[indices].astype(np.float32)
    np.testing.assert_array_equal(ArrayReader(array).read_rows(indices), expected, strict=True)


def test_rows_that_several_threads_read_are_in_order(rng):
    array = rng.standard_normal((3000, 1024), np.float32)
    indices = np.flatnonzero(rng.random(3000) < 0.95)
    np.testing.assert_array_equal(ArrayReader(array).read_rows(indices, n_threads=3), array[indices])


def test_read_only_arrays_are_pickled_as_references_to_their_files(tmp_path, X):
    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert not ArrayReader(file.create_dataset("x", data=X)).is_picklable
    assert not ArrayReader(np.load(tmp_path / "x.npy", mmap_mode="c")).is_picklable
    indices, mapped_view = np.arange(5, 50), np.load(tmp_path / "x.npy", mmap_mode="r")[:100:-3, 2:]
    with h5py.File(tmp_path / "x.h5") as file:
        for array in (file["x"], mapped_view):
            pickled_reader = pickle.dumps(ArrayReader(array))
            assert len(pickled_reader) < 2000
            np.testing.assert_array_equal(pickle.loads(pickled_reader).read_rows(indices), array[indices])


def test_dataset_memory_map_and_executor_give_the_same_atoms(tmp_path, X):
    options = STREAM_OPTIONS | {"max_steps": 30, "tol": 0}
    expected = sd.learn_dictionary(X, 20, **options).atoms
    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "x.h5", "w") as file, ThreadPoolExecutor(2) as executor:
        for signals in (file.create_dataset("x", data=X), np.load(tmp_path / "x.npy", mmap_mode="r")):
            np.testing.assert_array_equal(sd.learn_dictionary(signals, 20, **options).atoms, expected)
        remote_atoms = sd.learn_dictionary(X, 20, executor=executor, **options).atoms
    np.testing.assert_allclose(remote_atoms, expected, atol=1e-4)


def test_copy_on_write_memory_map_retains_its_modifications(tmp_path, X):
    np.save(tmp_path / "x.npy", X)
    memory_map = np.load(tmp_path / "x.npy", mmap_mode="c")
    memory_map *= 2
    sd.learn_dictionary(memory_map, 8, max_steps=2, **STREAM_OPTIONS)
    np.testing.assert_array_equal(memory_map, 2 * X)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's memory statistics")
def test_streaming_a_memory_map_allocates_and_maps_a_fraction_of_it(tmp_path, rng):
    path = tmp_path / "large.npy"
    np.save(path, np.tile(rng.standard_normal((4000, 64), np.float32), (64, 1)))
    memory_map = np.load(path, mmap_mode="r")
    options = STREAM_OPTIONS | {"n_nonzero": 1, "tol": 0, "buffer_size": 16_000}
    sd.learn_dictionary(memory_map, 4, max_steps=20, **options)  # Loads the kernels.
    tracemalloc.start()
    try:
        sd.learn_dictionary(memory_map, 4, n_epochs=1, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    mapping_statistics = Path("/proc/self/smaps").read_text().split(str(path))[1]
    resident_bytes = 1024 * int(mapping_statistics.split("Rss:")[1].split()[0])
    assert peak_bytes + resident_bytes < memory_map.nbytes / 2


def test_atoms_of_every_class_are_recovered_from_sorted_signals(rng):
    atoms = np.linalg.qr(rng.standard_normal((32, 32)))[0]
    signals = atoms.repeat(2000, axis=0) * rng.choice([-1, 1], (64_000, 1))
    signals += 0.02 * rng.standard_normal(signals.shape)
    D = sd.learn_dictionary(signals, 40, alpha=0.2, **STREAM_OPTIONS)
    assert abs(D.atoms @ atoms.T).max(axis=0).min() > 0.98


@pytest.mark.parametrize(
    "options",
    [
        {"n_nonzero": 3},
        {"n_nonzero": 2, "group_size": 4},
        {"fit_intercept": True, "projection": 8},
        {"observed": np.arange(16) != 3, "sample_weight": np.arange(10_000) % 3},
    ],
    ids=lambda options: "+".join(options),
)
def test_resumed_stream_matches_uninterrupted_run(X, options):
    states, options = [], options | STREAM_OPTIONS | {"max_steps": 24, "batch_size": 500, "tol": 0}
    expected = sd.learn_dictionary(X, 20, callback=states.append, **options)
    resumed = sd.learn_dictionary(X, 20, resume=states[8], **options)
    np.testing.assert_array_equal(resumed.atoms, expected.atoms)
    np.testing.assert_array_equal(resumed.history["n_signals"], np.full(24, 500))


def test_streamed_batches_are_centered_like_the_sample(X):
    options = {"alpha": 0.5, "fit_intercept": True, "max_steps": 20, "tol": 0, "random_state": 0}
    in_memory = sd.learn_dictionary(X + 100, 20, **options)
    streamed = sd.learn_dictionary(X + 100, 20, buffer_size=3000, **options)
    np.testing.assert_allclose(streamed.intercept, 100, atol=0.1)
    assert streamed.history["objective"][-1] == pytest.approx(in_memory.history["objective"][-1], rel=0.1)


def test_sketched_learning_streams_projected_batches(rng):
    signals = rng.laplace(size=(9000, 40)).astype(np.float32) @ rng.standard_normal((40, 1024), np.float32)
    options = STREAM_OPTIONS | {"n_nonzero": 2, "solver": "saddle", "max_steps": 500, "batch_size": 256}
    states = []
    sd.learn_dictionary(
        signals, 512, callback=lambda state: states.append(state) or state.step == 13, tol=0, **options
    )
    assert states[-1].sketched_atoms.shape == (512, 256)
    assert states[-1].stream_position[0] == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"buffer_size": 3000}, {"method": "batch"}, {"method": "batch", "buffer_size": 3000}],
    ids=str,
)
@pytest.mark.parametrize("stop_options", [{"tol": 0}, {"tol": 0.9, "max_steps": 1}], ids=str)
def test_n_epochs_is_the_minimum_number_of_passes(X, options, stop_options):
    D = sd.learn_dictionary(X, 8, n_epochs=3, random_state=0, **options, **stop_options)
    assert 3 * len(X) <= D.history["n_signals"].sum() < 3.5 * len(X)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"positive_atoms": True, "fixed_atoms": np.eye(2, 16)},
        {"observed": np.arange(16) != 3},
        {"is_complex": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_streamed_full_batch_steps_equal_the_steps_in_memory(X, rng, options):
    options = options | {"method": "batch", "alpha": 0.5, "max_steps": 2, "tol": 0, "robust": False}
    X, init = X[:2000].astype(float), rng.standard_normal((12, 16))
    if options.pop("is_complex", False):
        X, init = X + 1j * X[::-1], init + 1j * init[::-1]
    expected = sd.learn_dictionary(X, 12, init=init, **options)
    # A sample of 600 signals is too small for a held-out set, so both runs use all rows.
    streamed = sd.learn_dictionary(X, 12, init=init, buffer_size=600, **options)
    np.testing.assert_allclose(streamed.atoms, expected.atoms, atol=1e-6)


def test_streamed_ksvd_passes_over_all_rows_and_matches_the_error_in_memory(patches):
    options = {"method": "ksvd", "n_nonzero": 3, "tol": 0, "random_state": 0, "n_threads": 1}
    in_memory = sd.learn_dictionary(patches, 32, max_steps=6, **options)
    streamed = sd.learn_dictionary(patches, 32, n_epochs=4, buffer_size=3000, **options)
    assert streamed.history["n_signals"].max() == 1500
    assert streamed.history["n_signals"].sum() >= 4 * len(patches)
    expected = sd.evaluate_dictionary(in_memory, patches).explained_variance
    assert sd.evaluate_dictionary(streamed, patches).explained_variance > expected - 0.01


def test_default_batches_are_limited_to_half_a_buffer(X):
    D = sd.learn_dictionary(X, 200, n_nonzero=1, max_steps=2, buffer_size=1000, random_state=0)
    np.testing.assert_array_equal(D.history["n_signals"], [500, 500])


def test_progress_reports_the_held_out_explained_variance(X):
    states = []
    D = sd.learn_dictionary(X, 20, alpha=1.0, callback=states.append, **STREAM_OPTIONS)
    assert np.isnan(states[0].explained_variance)
    expected = sd.evaluate_dictionary(D, X).explained_variance
    assert states[-1].explained_variance == pytest.approx(expected, abs=0.03)


def test_non_finite_value_is_reported_with_its_row(X):
    X[8765, 3] = np.nan
    with pytest.raises(ValueError, match="first in row 8765"):
        sd.learn_dictionary(X, 8, n_epochs=1, **STREAM_OPTIONS)


@pytest.mark.parametrize(
    "options",
    [{"n_epochs": 0}, {"n_epochs": 10**9}, {"buffer_size": 0}],
    ids=str,
)
def test_invalid_streaming_options_are_rejected(X, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sd.learn_dictionary(X, 8, **options)
