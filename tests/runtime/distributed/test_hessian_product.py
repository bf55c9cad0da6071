"""The documented data-parallel closure gives the Hessian product of all ranks' batches."""

import numpy as np

from tests.runtime.distributed import hessian_rank
from tests.runtime.distributed.launch import launch_ranks


def test_product_covers_all_ranks_with_and_without_sharding(tmp_path):
    x = hessian_rank.INPUTS
    expected = 2 * x.T @ x / len(x) @ [1, -2]
    actual = [np.load(file) for file in launch_ranks(hessian_rank.__name__, 2, tmp_path)]
    np.testing.assert_allclose(actual, np.broadcast_to(expected, (2, 2, 2)), rtol=1e-6)
