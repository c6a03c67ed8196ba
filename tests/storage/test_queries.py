import numpy as np
import pytest
from scipy.sparse import coo_array, csc_matrix, csr_array, eye_array

import sparsedict as sd
from sparsedict.storage.input_table import InputEntry
from sparsedict.storage.shards import ShardIndex, make_shard_names, write_shard


def test_queries_keep_the_precision_of_the_widest_shard(tmp_path):
    model, coefficients = sd.Dictionary(np.eye(1)), [np.float32(1), np.float64(1e12 + 1)]
    shards = []
    for name, coefficient in zip(make_shard_names(2), coefficients, strict=True):

        def write_contents(writer, coefficient=coefficient):
            writer.add_codes(csr_array(np.full((1, 1), coefficient)), {"converged": np.ones(1, bool)})
            writer.add_input(InputEntry("x.npy", "float64", 1, (1, 1)), {})

        shards.append(write_shard(tmp_path / name, model, {}, write_contents, persistent=True))
    ShardIndex(shards).write_file(tmp_path, model, {})
    assert sd.pool_codes(tmp_path).ravel().tolist() == [1, 1e12 + 1]
    assert sd.top_signals(tmp_path, 2).weights.ravel().tolist() == [1e12 + 1, 1]


@pytest.mark.parametrize("sparse_type", [coo_array, csc_matrix, csr_array])
def test_queries_accept_sparse_arrays_with_duplicates_and_explicit_zeros(sparse_type):
    # The dense equivalent is [[3, 0], [-5, 0], [0, 4], [1, 0]].
    codes = sparse_type(csr_array(([1, 2, -5, 0, 4, 1], [0, 0, 0, 1, 1, 0], [0, 2, 4, 5, 6])))
    stored_count = codes.nnz
    assert sd.top_signals(codes, 2).rows.tolist() == [[1, 0], [2, -1]]
    assert sd.pool_codes(codes, "count").tolist() == [[3, 1]]
    assert sd.pool_codes(codes, "mean", group_size=2).tolist() == [[4, 0], [0.5, 2]]
    assert sd.pool_codes(codes, "max", group_size=[1, 3]).tolist() == [[3, 0], [5, 4]]
    assert codes.nnz == stored_count


@pytest.mark.parametrize("group_size", [0, 3, [1, 2], [5, -1]])
def test_pool_codes_rejects_groups_that_do_not_partition_the_rows(group_size):
    with pytest.raises(ValueError, match="group_size"):
        sd.pool_codes(eye_array(4), group_size=group_size)
