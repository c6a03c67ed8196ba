"""The sample of a streamed input, stored on a Dask worker so that the client stores no signals."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, cast

import numpy as np

from .._parallel import make_pickled_task
from .signal_source import SignalSource
from .training_set import TrainingSet, Transform
from .workers import get_dask_client


@dataclasses.dataclass(frozen=True, eq=False)
class RemoteSample:
    """The metadata of the `TrainingSet` that `future` computes. `call_with_signals` accesses its signals.

    If the worker is lost, Dask computes the training set again from the input files.
    """

    norms: np.ndarray
    n_features: int
    dtype: np.dtype
    n_threads: int
    transforms: tuple[Transform, ...]
    future: Any = None

    def __len__(self) -> int:
        return len(self.norms)


def load_sample(source: SignalSource, n_threads: int, executor: Executor | None) -> TrainingSet:
    """Return the sample of `source`, or its `RemoteSample` if the Dask workers of `executor` can read it."""
    client = None if executor is None else get_dask_client(executor)
    if client is None or not source.is_read_by_workers:
        return source.load_sample(n_threads)
    future = client.submit(make_pickled_task(source.load_sample, n_threads), pure=False)
    return cast(TrainingSet, _fetch_result(future))


def call_with_signals[Result](function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Return ``function(*arguments, **keywords)``, computed in the process that stores the signals.

    If the leading `arguments` are `RemoteSample` objects, a worker calls `function` with their training
    sets. A `TrainingSet` that is the result, or an element of a tuple result, remains on that worker.
    """
    futures = [argument.future for argument in arguments if isinstance(argument, RemoteSample)]
    if not futures:
        return function(*arguments, **keywords)
    task = make_pickled_task(
        _call_with_training_sets, functools.partial(function, **keywords), arguments[len(futures) :]
    )
    return cast(Result, _fetch_result(futures[0].client.submit(task, *futures, pure=False)))


def _call_with_training_sets(
    function: Callable[..., Any], other_arguments: tuple[Any, ...], *training_sets: TrainingSet
) -> Any:
    return function(*training_sets, *other_arguments)


def _fetch_result(future: Any) -> Any:
    """Return the result of `future`, with a `RemoteSample` in place of each `TrainingSet`."""
    client = future.client
    result = client.submit(make_pickled_task(_remove_signals), future, pure=False).result()
    if isinstance(result, RemoteSample):
        return dataclasses.replace(result, future=future)
    if type(result) is not tuple:
        return result
    return tuple(
        dataclasses.replace(element, future=client.submit(operator.getitem, future, index, pure=False))
        if isinstance(element, RemoteSample)
        else element
        for index, element in enumerate(result)
    )


def _remove_signals(result: Any) -> Any:
    if isinstance(result, TrainingSet):
        return RemoteSample(
            result.norms, result.n_features, result.dtype, result.n_threads, result.transforms
        )
    return tuple(map(_remove_signals, result)) if type(result) is tuple else result
