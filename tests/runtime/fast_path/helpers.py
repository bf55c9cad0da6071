"""Trees and configurations for the tests of the fast path."""

import numpy as np
import pytest
from mlx.utils import tree_flatten

from tests.support.backend_configs import BackendConfig

parametrize_libraries = pytest.mark.parametrize(
    "config", [BackendConfig("native", "numpy"), BackendConfig("native", "mlx")], ids=str
)


def make_tree(seed=0, dtype=np.float32):
    def sample_array(*shape):
        return np.array(random.uniform(1, 2, shape), dtype)

    random = np.random.default_rng(seed)
    return {
        "a": [{"w": sample_array(3, 4), "b": sample_array(4)}, {}],
        "t": (sample_array(3, 4), None),
        "s": sample_array(),
    }


def flatten_arrays(tree):
    return {name: leaf for name, leaf in tree_flatten(tree) if leaf is not None}
