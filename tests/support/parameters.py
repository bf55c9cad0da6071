"""Small trees for the tests of `Parameters`."""

import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from tests.support.backend_configs import BackendConfig, make_config_mark, to_numpy

NUMPY_CONFIG, MLX_CONFIG = BackendConfig("auto", "numpy"), BackendConfig("auto", "mlx")
parametrize_libraries = make_config_mark([NUMPY_CONFIG, MLX_CONFIG])
PARAMETER_NAMES = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "scale"]


def make_tree(seed, config=NUMPY_CONFIG):
    rng = np.random.default_rng(seed)

    def sample_array(*shape):
        return rng.standard_normal(shape, np.float32)

    layers = [{"weight": sample_array(2, 3), "bias": sample_array(2)} for _ in range(2)]
    return config.copy_arrays({"layers": layers, "scale": sample_array()})


def make_module():
    return nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Conv2d(3, 2, 1))


def concatenate_leaves(tree):
    return np.concatenate([np.ravel(x) for _, x in tree_flatten(to_numpy(tree))])


def make_vector(config, *values, dtype=np.float32):
    return config.copy_arrays(np.array(values, dtype))
