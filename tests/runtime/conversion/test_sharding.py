"""Sharded ranks import MLX's state, remove a wrapper, and still match MLX."""

import numpy as np
import pytest

from tests.runtime.conversion import sharded_rank
from tests.runtime.distributed.launch import launch_ranks


@pytest.mark.exhaustive
def test_two_ranks_continue_the_source(tmp_path):
    expected = sharded_rank.run_steps(sharded_rank.create_source(), count=6)
    for path in launch_ranks(sharded_rank.__name__, 2, tmp_path):
        with np.load(path) as actual:
            for name, array in expected.items():
                np.testing.assert_allclose(actual[name], array, atol=1e-5, err_msg=name)
