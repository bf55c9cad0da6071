"""Checks that each rank runs. Each compares the ranks with one process that has the whole model."""

import functools
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from optdsl import std
from optdsl.backends.torch import runner
from tests.backends.torch.rules import assert_trees_close, build_rule, make_tree, run_steps
from tests.support.backend_configs import to_numpy, to_torch
from tests.support.programs import build_optimizer

PLACEMENTS = {
    "tall": [Shard(0), Shard(0), Shard(0)],
    "square": [Shard(1), Replicate(), Shard(0)],
    "wide": [None, Shard(1), Shard(0)],
    "row": [Shard(0), Shard(1), Shard(0)],
}
"""For each of `SHAPES`, its placement in each arrangement, or None for a plain tensor."""


@functools.cache
def get_mesh(*shape):
    return init_device_mesh("cpu", shape or (torch.distributed.get_world_size(),))


def distribute_tree(tree, placements=None):
    """Shard the first axis of each array, unless `placements` has an entry for it."""
    tensors = to_torch(tree)
    for name, tensor in tensors.items():
        if placement := (placements or {}).get(name, Shard(0)):
            tensors[name] = distribute_tensor(tensor, get_mesh(), [placement], src_data_rank=None)
    return tensors


def count_collectives(function):
    with mock.patch("torch.distributed.all_gather", wraps=torch.distributed.all_gather) as gather:
        function()
    return gather.call_count


def list_states(optimizer):
    entries = optimizer.state["parameters"].values()
    return [state for entry in entries for state in entry.values() if state.numel()]


def check_operations(name, arrangement):
    expected = run_steps(build_rule(name, backend="torch"), to_torch)
    placements = {key: options[int(arrangement)] for key, options in PLACEMENTS.items()}
    convert_tree = functools.partial(distribute_tree, placements=placements)
    assert_trees_close(run_steps(build_rule(name), convert_tree), expected, 5e-5)


def check_low_precision(state_dtype):
    """Only the blocks of `even` can be sharded. Rounding draws the same bits as on one rank."""
    shapes = {"even": (64, 128), "uneven": (67, 65), "replicated": (64, 128)}
    arguments = (shapes, ml_dtypes.bfloat16)
    expected = run_steps(std.lion(state_dtype=state_dtype, backend="torch"), to_torch, *arguments)
    optimizer = std.lion(state_dtype=state_dtype)
    convert_tree = functools.partial(distribute_tree, placements={"replicated": Replicate()})
    assert_trees_close(run_steps(optimizer, convert_tree, *arguments), expected)
    is_sharded = {
        key: state.placements == (Shard(0),)
        for key, entry in optimizer.state["parameters"].items()
        for state in entry.values()
        if state.numel()
    }
    assert is_sharded == {"/even": True, "/uneven": "int" not in state_dtype, "/replicated": False}


def check_factored_state():
    shapes = {"matrix": (255, 128), "kernel": (130, 3, 2, 2), "bias": (5,)}
    expected = run_steps(std.adafactor(backend="torch"), to_torch, shapes)
    optimizer = std.adafactor()
    assert_trees_close(run_steps(optimizer, distribute_tree, shapes), expected, 1e-5)
    states = optimizer.state["parameters"]["/matrix"].values()
    assert {x.shape: x.placements for x in states} == {
        (255, 1): (Shard(0),),
        (1, 128): (Replicate(),),
    }


def check_state_is_never_whole():
    optimizer, params = std.adamw(), distribute_tree(make_tree(0, {"w": (64, 32)}))
    optimizer.init(params)
    assert [x.untyped_storage().nbytes() for x in list_states(optimizer)] == [4, 4]
    optimizer.update(params, params)
    sizes = [x.to_local().untyped_storage().nbytes() for x in list_states(optimizer)]
    assert sizes == [32 * 32 * 4] * 2


def check_collective_counts():
    shapes = {f"w{index}": (6 + index, 9) for index in range(6)}
    params, grads = (distribute_tree(make_tree(seed, shapes)) for seed in (0, 1))

    def count_step(optimizer):
        return count_collectives(lambda: optimizer.update(params, grads))

    assert count_step(std.adamw()) == 0
    assert count_step(std.clipped(std.adamw())) == 1
    assert count_step(std.lamb()) <= 3
    assert count_step(std.muon(ns_steps=2)) == count_step(std.muon(ns_steps=5)) <= 2
    with mock.patch.object(runner, "MAX_BATCH_SIZE", 1):
        assert count_step(std.clipped(std.adamw())) == len(shapes)


def check_small_batches():
    expected = run_steps(build_rule("reductions", backend="torch"), to_torch)
    with mock.patch.object(runner, "MAX_BATCH_SIZE", 16):
        assert_trees_close(run_steps(build_rule("reductions"), distribute_tree), expected, 5e-5)


def check_closure(rule):
    def train(convert_tree):
        optimizer = std.sam(std.adam()) if rule == "sam" else std[rule](seed=0)
        params = convert_tree(make_tree(0))

        def compute_loss_and_gradients():
            return 0.0, {name: x * x * x for name, x in params.items()}

        for _ in range(2):
            grads = compute_loss_and_gradients()[1]
            optimizer.update(params, grads, closure=compute_loss_and_gradients)
        return to_numpy(params)

    assert_trees_close(train(distribute_tree), train(to_torch), 1e-5)


def check_rule(name):
    """The weights to evaluate with come from the state for some rules."""

    def train(convert_tree):
        optimizer = std[name](seed=0)
        params = convert_tree(make_tree(0, shapes))
        for step in range(1, 4):
            optimizer.update(params, convert_tree(make_tree(step, shapes)))
        return to_numpy(optimizer.evaluation_parameters(params))

    shapes = {"tall": (9, 8), "square": (5, 5), "kernel": (4, 3, 2, 2), "bias": (3,)}
    assert_trees_close(train(distribute_tree), train(to_torch), 1e-4)


def check_two_dimensional_mesh(name):
    """Replicas of shards, two sharded axes, and one axis that is sharded twice in either order."""

    def distribute_on_mesh(placements, tree):
        return {
            key: distribute_tensor(x, get_mesh(2, 2), placements, src_data_rank=None)
            for key, x in to_torch(tree).items()
        }

    expected = run_steps(build_rule(name, backend="torch"), to_torch)
    for first in (Replicate(), Shard(1), Shard(0), _StridedShard(0, split_factor=2)):
        convert_tree = functools.partial(distribute_on_mesh, [first, Shard(0)])
        assert_trees_close(run_steps(build_rule(name), convert_tree), expected, 5e-5)


def check_converted_state():
    """A sharded state is loaded into an optimizer with another `state_dtype`."""

    def resume(convert_tree):
        shapes = {"w": (64, 128)}
        first, second = (std.lion(state_dtype=x, backend="torch") for x in ("int8", "bfloat16"))
        run_steps(first, convert_tree, shapes, step_count=1)
        second.load_state_dict(first.state_dict())
        return run_steps(second, convert_tree, shapes, step_count=1)

    assert_trees_close(resume(distribute_tree), resume(to_torch))


def check_siblings():
    """A sibling has its own placement."""
    body = 'param -= lr * grad * sum(sibling("a") @ sibling("b"))'
    shapes = {"a": (5, 3), "b": (3, 5)}
    expected = run_steps(build_optimizer(body, "lr = 0.01", backend="numpy"), dict, shapes)
    convert_tree = functools.partial(distribute_tree, placements={"b": Shard(1)})
    actual = run_steps(build_optimizer(body, "lr = 0.01"), convert_tree, shapes)
    assert_trees_close(actual, expected, 1e-5)


def check_partial_gradient():
    params = distribute_tree({"w": np.zeros(4, np.float32)}, {"w": Replicate()})
    term = torch.full((4,), 1.0 + torch.distributed.get_rank())
    std.sgd(lr=1).update(params, {"w": DTensor.from_local(term, get_mesh(), [Partial()])})
    assert params["w"].to_local().tolist() == [-3] * 4


def check_non_finite_shard():
    """A NaN on one rank skips the step on all."""
    optimizer = build_optimizer("param -= lr * grad", check_finite=True)
    params = distribute_tree({"w": np.zeros(4, np.float32)})
    grads = distribute_tree({"w": np.array([1, 1, 1, np.nan], np.float32)})
    with np.testing.assert_raises_regex(Exception, "update 1 was skipped.*gradient is not finite"):
        optimizer.update(params, grads)
    assert not params["w"].to_local().any()
