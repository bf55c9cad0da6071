"""A small training run, and functions that transfer a state to another optimizer."""

import copy
import pickle

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import optdsl
from optdsl import std
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import NUMPY

RULES = optdsl.loads("""
optimizer descend(lr, beta = 0.9):
    state m = 0
    state travelled = 1
    m = lerp(grad, m, beta)
    travelled += lr
    param -= lr * m / (1 - beta^step) / travelled

optimizer every(inner, k = 2):
    state total = 0
    total += grad
    if step % k == 0:
        grad = total / k
        total = 0
        inner()

optimizer stateless(lr = 0.1):
    param -= lr * grad / step
""")
SPECIAL_NAMES = ["a.w", "0", "step", "a:b", "a@step", "", "β/%2F", "__metadata__", "x\ny", "."]


def make_accumulating_optimizer(backend="auto"):
    return RULES.every(RULES.descend(std.cosine(0.1, 6)), backend=backend)


def make_tree(seed, names, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal((2, 3)).astype(dtype) for name in names}


def make_initial_parameters():
    return make_tree(100, ["w", "frozen", "late"], ml_dtypes.bfloat16)


def run_training(step, params, steps):
    """`frozen` has no gradient in steps 2 to 6, and `late` has its first in step 7."""
    for t in steps:
        names = ["w", "frozen"] if t < 2 else ["w"] if t < 7 else ["w", "frozen", "late"]
        params = step(params, make_tree(t, names, params["w"].dtype))
    return params


def snapshot_arrays(arrays):
    arrays = {name: NUMPY.convert_array(x) for name, x in arrays.items()}
    return {name: (str(x.dtype), x.shape, x.tobytes()) for name, x in arrays.items()}


def transfer_by_state_dict(source, target, directory):
    target.load_state_dict(dict(reversed(source.state_dict().items())))
    return target


def transfer_by_file(source, target, directory):
    source.save_state(directory / "state.safetensors")
    target.load_state(directory / "state.safetensors")
    return target


def transfer_by_mlx(source, target, directory):
    path = str(directory / "mlx.safetensors")
    state = tree_map(load_adapter("mlx").convert_array, source.state)
    mx.save_safetensors(path, dict(tree_flatten(state)))
    target.state = tree_unflatten(list(mx.load(path).items()))
    return target


def transfer_by_deepcopy(source, target, directory):
    return copy.deepcopy(source)


def transfer_by_pickle(source, target, directory):
    return pickle.loads(pickle.dumps(source))


LOADING_TRANSFERS = [transfer_by_state_dict, transfer_by_file, transfer_by_mlx]
ALL_TRANSFERS = [*LOADING_TRANSFERS, transfer_by_deepcopy, transfer_by_pickle]
