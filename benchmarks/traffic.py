"""Counts the Metal launches and bytes of a compiled step, from MLX's graph. It needs no GPU.

python -m benchmarks.traffic
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.optimizers as baselines
from mlx.utils import tree_flatten

from optdsl import std
from optdsl.arrays.mlx_adapter import MlxAdapter
from optdsl.backends.gpu import runner
from optdsl.experiments.timing.workloads import WORKLOADS, map_leaves
from optdsl.trees.tree_spec import Tree
from tests.emulator import traffic

LARGE_MATRIX = {"w": (1024, 768)}
LAYOUTS = {**WORKLOADS, "100 x 512x512": [(512, 512)] * 100}


@dataclass(frozen=True)
class Recipe:
    """Factories for an optdsl optimizer and for its MLX equivalent, if there is one."""

    make_optimizer: Callable
    make_baseline: Callable | None = None


RECIPES = {
    "SGD": Recipe(std.sgd, partial(baselines.SGD, 1e-3)),
    "SGD, momentum": Recipe(partial(std.sgd, momentum=0.9), partial(baselines.SGD, 1e-3, 0.9)),
    "AdamW": Recipe(std.adamw, partial(baselines.AdamW, 1e-3, bias_correction=True)),
    "Lion": Recipe(std.lion, partial(baselines.Lion, 1e-4)),
    "AdaDelta": Recipe(std.adadelta, partial(baselines.AdaDelta, 1.0)),
    "Adafactor": Recipe(std.adafactor, baselines.Adafactor),
    "LAMB": Recipe(std.lamb),
    "AdamW + average": Recipe(lambda **options: std.ema(std.adamw(), **options)),
}


@contextlib.contextmanager
def simulate_apple_gpu() -> Iterator[None]:
    """Make `auto` and the `mlx` backend build the graphs that they do on an Apple GPU.

    The check of each kernel on first use is not part of a step, and is disabled.
    """
    with (
        mock.patch.object(mx, "default_device", lambda: mx.gpu),
        mock.patch.object(MlxAdapter, "get_device", lambda self: "metal"),
        mock.patch.object(runner, "check_launches", lambda launches, launcher: None),
    ):
        yield


def list_launches(
    optimizer: Any, layout: Tree, dtype: mx.Dtype = mx.float32, clips_gradients: bool = False
) -> list:
    """Return the launches of one update, whose inputs are the parameters, gradients and state."""
    # Broadcasts of one element take no memory, and each is a distinct input of the graph.
    params, grads = (
        {"model": map_leaves(layout, partial(mx.broadcast_to, mx.zeros((), dtype)))}
        for _ in range(2)
    )
    # The trace leaves its own arrays in the state.
    optimizer = copy.deepcopy(optimizer)

    def run_step(grads: Tree, params: Tree, state: Tree) -> tuple[Tree, Tree]:
        optimizer.state.update(state)
        if clips_gradients:
            grads, _ = baselines.clip_grad_norm(grads, 1.0)
        return optimizer.apply_gradients(grads, params), optimizer.state

    with simulate_apple_gpu():
        optimizer.init(params)
        return traffic.measure_traffic(run_step, grads, params, dict(optimizer.state))


def list_launch_pair(
    recipe: Recipe, layout: Tree, dtype: mx.Dtype = mx.float32, clips: bool = False, **options: Any
) -> tuple[list | None, list]:
    """Return the launches of MLX's optimizer, if it has one, and those of optdsl's."""
    make_optimizer = recipe.make_optimizer
    optimizer = std.clipped(make_optimizer(), **options) if clips else make_optimizer(**options)
    baseline = recipe.make_baseline and list_launches(recipe.make_baseline(), layout, dtype, clips)
    return baseline, list_launches(optimizer, layout, dtype)


def count_bytes_per_element(launches: list, layout: Tree) -> float:
    sizes = tree_flatten(map_leaves(layout, lambda shape: mx.zeros(shape).size))
    return traffic.compute_bytes_per_element(launches, sum(size for _, size in sizes))


def main() -> None:
    titles = ["float32, MLX / optdsl", *(f"`{name}`" for name in LAYOUTS), "Bytes per element"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    cases = [(name, False) for name in RECIPES] + [("AdamW", True)]
    for name, clips in cases:
        list_pair = partial(list_launch_pair, RECIPES[name], clips=clips)
        pairs = [
            [launches and len(launches) for launches in list_pair(layout)]
            for layout in LAYOUTS.values()
        ]
        sizes = [
            launches and count_bytes_per_element(launches, LARGE_MATRIX)
            for launches in list_pair(LARGE_MATRIX)
        ]
        cells = [
            " / ".join(f"{count:,.0f}" if count else "-" for count in pair)
            for pair in (*pairs, sizes)
        ]
        print(f"| {' | '.join([name + ' + clipping' * clips, *cells])} |")


if __name__ == "__main__":
    main()
