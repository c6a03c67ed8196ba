"""`learn_file` on directories of shards that exceed the shuffle buffer."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import sparsedict as sd

OPTIONS = {"buffer_size": 2500, "batch_size": 500, "max_steps": 24, "tol": 0, "n_threads": 1}


@pytest.fixture(autouse=True)
def signals(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    signals = rng.standard_normal((9000, 16), np.float32)
    Path("shards").mkdir()
    for index, rows in enumerate(np.split(signals, [1001, 5000])):
        np.save(f"shards/{index}.npy", rows)
    return signals


def test_shards_and_token_tensors_give_the_atoms_of_one_file(signals):
    np.save("all.npy", signals)
    safetensors.numpy.save_file({"tokens": signals.reshape(90, 100, 16)}, "all.safetensors")
    expected = sd.learn_file("all.npy", "expected.h5", 20, **OPTIONS)
    for source in ("shards", "all.safetensors"):
        model = sd.learn_file(source, "out.h5", 20, overwrite=True, **OPTIONS)
        np.testing.assert_array_equal(model.atoms, expected.atoms)


@pytest.mark.parametrize("damage", ["truncation", "feature count", "nan"])
def test_damaged_shard_is_named_and_the_job_resumes_after_its_repair(damage):
    expected = sd.learn_file("shards", "expected.h5", 20, **OPTIONS)
    path = Path("shards/1.npy")
    content, completed_steps = path.read_bytes(), []

    def damage_shard(state):
        completed_steps.append(state.step)
        if state.step == 7 and damage == "truncation":
            path.write_bytes(content[:5000])
        elif state.step == 7:
            np.save(path, np.full((3999, 16), np.nan) if damage == "nan" else np.ones((3999, 8)))

    for _ in range(2):  # The second run fails before its first step.
        with pytest.raises(ValueError, match=r"1\.npy"):
            sd.learn_file("shards", "out.h5", 20, callback=damage_shard, **OPTIONS)
    path.write_bytes(content)
    assert 7 <= len(completed_steps) < 24
    resumed = sd.learn_file(
        "shards", "out.h5", 20, callback=lambda state: completed_steps.append(state.step), **OPTIONS
    )
    assert completed_steps == list(range(1, 25))
    np.testing.assert_array_equal(resumed.atoms, expected.atoms)


def test_learn_command_prints_the_number_of_rows(run_command):
    command = "learn shards -o out.h5 --overwrite --atoms 8 --buffer-size 2500 --batch-size 500 --tol 0"
    assert "learned from 2,000 signals, drawn from 9,000 rows" in run_command(f"{command} --steps 4")
    assert "learned from 18,000 signals" in run_command(f"{command} --epochs 2")
    assert "sampled 700 of 9,000 rows" in run_command(f"{command} --steps 1 --samples 700")
