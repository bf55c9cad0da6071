"""A global state has one value on all ranks."""

import pickle
from collections import Counter

from tests.runtime.distributed import global_state_rank
from tests.runtime.distributed.launch import launch_ranks


def test_every_rank_computes_the_model_wide_values(tmp_path):
    expected, gradient_counts = [], Counter()
    for n, names in enumerate(global_state_rank.SCHEDULE + global_state_rank.RESUMED_SCHEDULE, 1):
        gradient_counts.update(names)
        shared = 10 * (5 + n * (n + 1) / 2) + 2000 * n
        expected.append({name: gradient_counts[name] + shared for name in names})
    files = launch_ranks(global_state_rank.__name__, 2, tmp_path)
    outputs = [pickle.loads(file.read_bytes()) for file in files]
    assert outputs == [[expected] * len(global_state_rank.CONFIGS)] * 2
