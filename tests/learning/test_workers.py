from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from distributed import Client

from sparsedict.learning.workers import DaskWorkerPool, get_dask_client


def test_dask_executor_exposes_its_client():
    """Fails if Dask renames the private attribute, which would resend the signals at every step."""
    client = mock.create_autospec(Client, instance=True)
    assert get_dask_client(Client.get_executor(client, pure=False)) is client


def test_generic_executor_has_no_dask_client():
    with ThreadPoolExecutor(1) as executor:
        assert get_dask_client(executor) is None


def test_worker_pool_retries_scatter_to_lost_worker():
    client, executor = mock.Mock(), mock.Mock()
    client.nthreads.side_effect = [{"lost": 1}, {"running": 1}]
    client.scatter.side_effect = [KeyError("lost"), [mock.sentinel.dictionary_future]]
    executor.submit.return_value.result.return_value = mock.sentinel.task_result
    pool = DaskWorkerPool(client, executor, 1, None, np.arange(256), 256)
    assert pool.run_shard_tasks([(0, max, None)], mock.sentinel.dictionary) == [mock.sentinel.task_result]
    assert client.scatter.call_args.kwargs["workers"] == ["running"]
