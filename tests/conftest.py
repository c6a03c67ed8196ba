import signal
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from click.testing import CliRunner
from hypothesis import settings
from PIL import Image
from reference import normalize_rows

import sparsedict as sd
from sparsedict._kernels import jit
from sparsedict.cli import main

jit.CHECK_TYPES = True

# A background process inherits an ignored SIGINT, which its children would inherit too.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def patches():
    """Centered 8×8 patches of unit norm, in random order."""
    X = np.random.default_rng(0).permutation(sd.extract_patches(skimage.data.camera(), 8, 5))
    X = normalize_rows(X - X.mean(axis=1, keepdims=True)).astype(np.float32)
    X.setflags(write=False)
    return X


@pytest.fixture
def photos(tmp_path):
    """A directory of images of mixed sizes and color modes, with some files that are not images."""
    directory = tmp_path / "photos"
    (directory / "sub folder").mkdir(parents=True)
    Image.fromarray(skimage.data.camera()[100:197, 200:310]).save(directory / "camera.PNG")
    Image.fromarray(skimage.data.astronaut()[50:130, 180:271]).save(directory / "sub folder" / "été 1.png")
    (directory / "notes.txt").write_text("not an image")
    (directory / "._camera.PNG").write_bytes(b"resource fork")
    return directory


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """A function that runs a command in the test's directory and returns its output."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(line, *arguments, fails=False):
        result = CliRunner().invoke(main, [*line.split(), *map(str, arguments)], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.output

    return invoke_command


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]
