"""The options that `learn_file` passes to its learners."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsedict as sd

OBSERVED_FEATURES = np.arange(16) != 3


@pytest.fixture(autouse=True)
def signals(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    signals = rng.standard_normal((400, 16), np.float32)
    np.save("signals.npy", signals)
    return signals


def raise_interrupt(state):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "options",
    [
        {"init": np.eye(8, 16)},
        {"init": sd.Dictionary(np.eye(8, 16)), "batch_size": np.int64(64), "tol": np.float32(0)},
        {"observed": OBSERVED_FEATURES},
        {"observed": OBSERVED_FEATURES, "patch_size": 4},
        {"projection": 6},
        {"projection": sd.random_projection(16, 6, random_state=0)},
        {"n_nonzero": None, "method": "batch"},
    ],
    ids=lambda options: "+".join(options),
)
def test_resumed_job_with_options_matches_uninterrupted_run(options):
    expected = sd.learn_file("signals.npy", "expected.h5", 8, max_steps=4, **options)
    with pytest.raises(KeyboardInterrupt):
        sd.learn_file("signals.npy", "out.h5", 8, max_steps=4, callback=raise_interrupt, **options)
    states = []
    with ThreadPoolExecutor(1) as executor:
        resumed = sd.learn_file(
            "signals.npy", "out.h5", 8, max_steps=4, callback=states.append, executor=executor, **options
        )
    assert states[0].step == 2
    np.testing.assert_allclose(resumed.atoms, expected.atoms, atol=1e-5)
    assert resumed.n_features == (6 if "projection" in options else 16)


def test_init_sets_atom_count_and_must_match_on_resume(signals):
    with pytest.raises(KeyboardInterrupt):
        sd.learn_file("signals.npy", "out.h5", init=signals[:5], max_steps=2, callback=raise_interrupt)
    with pytest.raises(ValueError, match="init changed"):
        sd.learn_file("signals.npy", "out.h5", init=signals[5:10], max_steps=2)
    assert sd.learn_file("signals.npy", "out.h5", init=signals[:5], max_steps=2).n_atoms == 5


def test_callback_stops_learning_and_resume_continues_it():
    states = []

    def record_and_stop(state):
        states.append(state)
        return state.step == 2

    options = {"max_steps": 4, "tol": 0}
    stopped = sd.learn_file("signals.npy", "stopped.h5", 8, callback=record_and_stop, **options)
    assert len(stopped.history["objective"]) == 2
    sd.learn_file("signals.npy", "resumed.h5", 8, resume=states[-1], callback=record_and_stop, **options)
    assert [state.step for state in states] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "options",
    [{"n_atoms": (2, 4), "n_dims": (4, 6), "alphas": (0.2, 0.1)}, {"convolutional": True, "axes": "YX"}],
    ids=["hierarchy", "filters"],
)
def test_callback_is_called_for_every_kind_of_model(options):
    states, steps = [], []
    sd.learn_file(
        "signals.npy",
        "out.h5",
        max_steps=2,
        callback=states.append,
        progress=lambda step, _: steps.append(step),
        **options,
    )
    assert len(states) == len(steps) >= 2


def test_observed_mask_follows_sampled_rows_across_files(signals, rng):
    observed = rng.random(signals.shape) > 0.2
    atoms = []
    for fill_value in (np.nan, 1e6):
        for name, rows in zip("ab", np.split(np.where(observed, signals, fill_value), [150]), strict=True):
            np.save(f"{name}.npy", rows)
        options = {"observed": observed, "n_samples": 200, "max_steps": 2, "overwrite": True}
        atoms.append(sd.learn_file(["a.npy", "b.npy"], "out.h5", 8, **options).atoms)
    np.testing.assert_array_equal(*atoms)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"n_atoms": 10**6}, ValueError, "n_atoms"),
        ({"n_atoms": 10**5, "convolutional": True}, ValueError, "n_filters"),
        ({"max_steps": 10**9}, ValueError, "max_steps"),
        ({"n_atoms": (2, 4), "init": np.eye(4)}, ValueError, "init cannot be used for a hierarchy"),
        ({"project": 4, "projection": 4}, ValueError, "only one"),
        ({"max_step": 1}, TypeError, "max_step"),
    ],
)
def test_invalid_options_are_rejected_before_reading_input(options, error_type, message):
    with pytest.raises(error_type, match=message):
        sd.learn_file("nonexistent.npy", "out.h5", **options)
