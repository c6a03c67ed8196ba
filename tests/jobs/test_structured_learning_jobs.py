"""`learn_file`, `evaluate_dictionary` and their commands, with groups and with complex signals."""

import h5py
import numpy as np
import pytest
import scipy.io

import sparsedict as sd

STREAM_OPTIONS = {"buffer_size": 600, "batch_size": 200, "max_steps": 8, "tol": 0, "n_threads": 1}


@pytest.fixture(autouse=True)
def signals(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    signals = rng.standard_normal((1200, 12))
    np.save("real.npy", signals)
    return signals


@pytest.fixture
def complex_signals(signals):
    complex_signals = signals + 1j * signals[::-1] + (2 - 3j)
    np.save("complex.npy", complex_signals)
    return complex_signals


def interrupt_third_step(state):
    if state.step == 3:
        raise KeyboardInterrupt


def compute_explained_variance(model, X, **options):
    squared_error = np.sum(abs(X - model.decode(model.encode(X, **options))) ** 2)
    return 1 - squared_error / np.sum(abs(X - X.mean(axis=0)) ** 2)


def test_complex_matrices_give_the_same_model_in_every_format(complex_signals):
    scipy.io.savemat("complex.mat", {"X": complex_signals})
    with h5py.File("complex.h5", "w") as file:
        file["X"] = complex_signals
    options = STREAM_OPTIONS | {"n_nonzero": 2, "fit_intercept": True, "overwrite": True}
    expected = sd.learn_file("complex.npy", "expected.h5", 16, **options)
    assert expected.atoms.imag.any()
    np.testing.assert_allclose(expected.intercept, 2 - 3j, atol=0.3)
    for source in ("complex.mat", "complex.h5"):
        sd.learn_file(source, "out.h5", 16, **options)
        np.testing.assert_array_equal(sd.load("out.h5").atoms, expected.atoms)
    for source in ("complex.mat", complex_signals):
        assert sd.evaluate_dictionary("out.h5", source).explained_variance == pytest.approx(
            compute_explained_variance(expected, complex_signals)
        )


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("complex.npy", {"alpha": 1.0, "fit_intercept": True}),
        ("complex.npy", {"n_nonzero": 2, "n_samples": 900}),
        ("real.npy", {"alpha": 1.0, "groups": np.arange(16) // 4}),
        ("real.npy", {"alpha": 2.0, "group_size": np.tile([1, 5], 200)}),
        ("real.npy", {"n_nonzero": 2, "group_size": np.tile([1, 5], 200), "n_samples": 900}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_structured_job_resumes_from_its_checkpoint(complex_signals, source, options):
    options = STREAM_OPTIONS | options
    expected = sd.learn_file(source, "expected.h5", 16, **options)
    with pytest.raises(KeyboardInterrupt):
        sd.learn_file(source, "out.h5", 16, callback=interrupt_third_step, **options)
    states = []
    resumed = sd.learn_file(source, "out.h5", 16, callback=states.append, **options)
    assert states[0].step > 1
    np.testing.assert_array_equal(resumed.atoms, expected.atoms)


@pytest.mark.parametrize("options", [{}, {"n_epochs": 1, "buffer_size": 1500}], ids=["sampled", "streamed"])
def test_atoms_of_a_complex_recording_represent_its_frequencies(options):
    np.save("recording.npy", np.exp(1j * np.repeat([0.9, -2.0], 2000) * np.arange(4000)))
    model = sd.learn_file("recording.npy", "out.h5", 4, patch_size=16, n_nonzero=1, max_steps=10, **options)
    assert sd.evaluate_dictionary(model, "recording.npy").explained_variance > 0.98


@pytest.mark.parametrize("group_size", [4, [700, 1, 499]], ids=str)
def test_evaluation_encodes_whole_signal_groups(signals, group_size):
    model = sd.Dictionary(signals[:20], n_nonzero=2)
    expected = compute_explained_variance(model, signals, group_size=group_size)
    assert expected < compute_explained_variance(model, signals) - 0.05
    for source in (signals, "real.npy"):
        evaluation = sd.evaluate_dictionary(model, source, group_size=group_size)
        assert evaluation.explained_variance == pytest.approx(expected)


def test_commands_learn_and_evaluate_with_groups(run_command):
    run_command("learn real.npy -o groups.h5 --groups 0,0,1,1,2,2 --group-weights 1,1,2 --l1 0.1 --steps 2")
    assert (sd.load("groups.h5").l1, sd.load("groups.h5").group_weights[2]) == (0.1, 2)
    np.testing.assert_array_equal(sd.load("groups.h5").groups, [0, 0, 1, 1, 2, 2])
    run_command("learn real.npy -o joint.h5 --atoms 8 --nonzero 2 --group-size 4 --steps 2")
    assert sd.load("joint.h5").group_size == 4
    assert "non-zeros per signal:  2.0" in run_command("evaluate joint.h5 real.npy")
    for command in ("learn real.npy -o out.h5 --atoms 8", "evaluate joint.h5 real.npy"):
        assert "group_size=7" in run_command(f"{command} --group-size 7", fails=True)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("complex.npy", {"n_atoms": (2, 4)}, "complex"),
        ("real.npy", {"patch_size": 4, "group_size": 2}, "group_size is for the rows of a matrix"),
        ("real.npy", {"n_atoms": (2, 4), "group_size": 2}, "group_size cannot be used for a hierarchy"),
    ],
)
def test_unsupported_structure_is_rejected(complex_signals, source, options, message):
    with pytest.raises(ValueError, match=message):
        sd.learn_file(source, "out.h5", **options)
