"""`help()` is the reference: every public name is fully described, and its examples run."""

import doctest
import inspect
import re

import pytest

import sparsedict as sd

PLOTS = ("plot_model", "plot_codes", "plot_evaluation", "plot_reconstruction", "plot_top_signals", "mosaic")
PUBLIC_OBJECTS = {
    **{name: getattr(sd, name) for name in sd.__all__ if not inspect.ismodule(getattr(sd, name))},
    **{f"saddle.{name}": getattr(sd.saddle, name) for name in sd.saddle.__all__},
    **{f"plots.{name}": getattr(sd.plots, name) for name in PLOTS},
}
pytestmark = pytest.mark.parametrize("name", PUBLIC_OBJECTS)


def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tests = doctest.DocTestFinder().find(PUBLIC_OBJECTS[name], name, globs={})
    assert next(test for test in tests if test.name == name).examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert sum(runner.run(test).failed for test in tests) == 0


def test_every_argument_and_the_result_are_described(name):
    item = PUBLIC_OBJECTS[name]
    text = inspect.getdoc(item)
    if inspect.isclass(item) and issubclass(item, BaseException):
        assert text
        return
    signature = inspect.signature(item)
    headings = re.findall(r"^(\*{0,2}\w+(?:, \*{0,2}\w+)*)(?: : .*)?$", text, re.MULTILINE)
    assert set(signature.parameters) <= set(re.findall(r"\w+", " ".join(headings)))
    assert inspect.isclass(item) or signature.return_annotation is None or "Returns\n-------" in text
    assert "numpy._typing" not in str(signature)
