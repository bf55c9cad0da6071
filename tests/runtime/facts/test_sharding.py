"""Sharded ranks agree on facts, groups and omitted states, and match one process."""

import pickle

import numpy as np
import pytest

pytest.importorskip("mlx.core")

from tests.runtime.distributed.launch import launch_ranks
from tests.runtime.facts import sharded_rank


@pytest.mark.exhaustive
def test_two_ranks_match_one_process(tmp_path):
    expected = sharded_rank.run_training()
    first, second = launch_ranks(sharded_rank.__name__, 2, tmp_path)
    for file in (first, second):
        for name, array in pickle.loads(file.read_bytes()).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-6, err_msg=name)
