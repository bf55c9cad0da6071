"""Every rank evaluates the same points as one process does."""

import pickle

import pytest

from tests.runtime.closures import sharded_rank
from tests.runtime.distributed.launch import launch_ranks
from tests.support.assertions import assert_allclose


@pytest.mark.parametrize(
    ("rank_count", "config_count"), [(2, 1), pytest.param(4, 3, marks=pytest.mark.exhaustive)]
)
def test_ranks_match_single_process(rank_count, config_count, tmp_path):
    expected, call_count = sharded_rank.run_config(sharded_rank.CONFIGS[0])
    files = launch_ranks(sharded_rank.__name__, rank_count, tmp_path, str(config_count))
    assert (len(files), call_count) == (rank_count, 4)
    for rank, file in enumerate(files):
        runs, (message, resumed) = pickle.loads(file.read_bytes())
        for config, (weights, count) in zip(sharded_rank.CONFIGS[:config_count], runs, strict=True):
            assert_allclose(weights, expected, atol=1e-5)
            assert config.compiled or count == call_count
        assert ("rank 0" if rank else "must return a pair") in message
        assert_allclose(resumed, expected, atol=1e-5)
