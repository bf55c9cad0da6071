"""An invalid index on one rank skips the update on all ranks."""

import pickle

from tests.runtime.distributed import invalid_index_rank
from tests.runtime.distributed.launch import launch_ranks


def test_rank_without_an_index_stores_nothing(tmp_path):
    files = launch_ranks(invalid_index_rank.__name__, 2, tmp_path)
    expected = [(1, 1, False), (1, 1, True), (2, 2, False)]
    assert [pickle.loads(file.read_bytes()) for file in files] == [expected] * 2
