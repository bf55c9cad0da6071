"""Two local processes that average their gradients."""

import numpy as np

from tests.runtime.distributed.launch import launch_ranks
from tests.support.assertions import assert_allclose, run_reference_adamw


def test_ranks_step_on_mean_gradient(tmp_path):
    files = launch_ranks("tests.runtime.distributed.data_parallel_rank", 2, tmp_path)
    first, second = map(np.load, files)
    assert first.tobytes() == second.tobytes()
    assert_allclose(first[:, 0], run_reference_adamw(1, [1.5, 0.5, -0.5], 0.1))
    assert_allclose(first[:, 1], run_reference_adamw(1, [1, -1, -3], 0.1))
