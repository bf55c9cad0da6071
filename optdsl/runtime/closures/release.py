"""Gradient release: updates each segment of the model as soon as the backward pass allows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from optdsl.arrays.protocol import Array
from optdsl.backends.registry import BACKENDS, load_backward_pass
from optdsl.backends.segments import assign_segments
from optdsl.compiler.release import describe_release_blocker
from optdsl.diagnostics.errors import UnavailableError, warn_once
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.state.tree import OptimizerState
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import Tree, flatten_tree

# A segment's gradients have at least this fraction of the model's bytes, frozen weights included.
_SEGMENT_FRACTION = 1 / 32
# A smaller segment would take less time to update than to schedule.
_MIN_SEGMENT_BYTES = 1 << 18
_SEGMENTS = WeakKeyDictionary[Specialization, tuple[int, ...]]()


class GradientRelease(NamedTuple):
    blocker: str | None
    """Why `minimize` holds every gradient, if the rule or an option makes it."""
    total_bytes: int
    live_bytes: int
    """The gradients that `minimize` holds at once: those of two adjacent segments."""


def explain_release(
    engine: Engine, specialization: Specialization, model_bytes: int = 0
) -> GradientRelease:
    """Assume that the backward pass visits the leaves from the last to the first."""
    sizes = _list_gradient_bytes(specialization)[::-1]
    if blocker := _describe_blocker(engine, specialization):
        return GradientRelease(blocker, sum(sizes), sum(sizes))
    totals = Counter[int]()
    for segment, size in zip(_divide_gradients(sizes, model_bytes), sizes, strict=True):
        totals[segment] += size
    live_bytes = max(map(sum, pairwise([0, *totals.values()])), default=0)
    return GradientRelease(None, sum(sizes), live_bytes)


def count_model_bytes(model: Tree) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in flatten_tree(model)[1])


def select_segments(
    engine: Engine,
    flattened: FlattenedTree,
    state: OptimizerState,
    inputs: Mapping[str, Any],
    losses: list[Array],
) -> tuple[int, ...]:
    """Return the segment of each leaf, or nothing if this step can release no gradient."""
    if engine.sharding or not flattened.parameters:
        return ()
    specialization = engine.specialize_tree(flattened, state, inputs)
    # Segments are valid for any graph, so those of the first step serve the later ones.
    if specialization not in _SEGMENTS:
        _SEGMENTS[specialization] = _compute_segments(engine, specialization, flattened, losses)
    return _SEGMENTS[specialization]


def run_with_release(
    engine: Engine,
    flattened: FlattenedTree,
    state: OptimizerState,
    inputs: Mapping[str, Any],
    losses: list[Array],
    segments: tuple[int, ...],
) -> bool:
    """Add the step to MLX's graph, and return whether it is traced."""
    backward_pass = load_backward_pass()(list(flattened.parameters), flattened.gradients, losses)
    donation = Donation(parameters=True, state=True)
    is_traced = engine.run_step(flattened, state, inputs, donation, segments=segments)
    backward_pass.order_updates(segments, [flattened.parameters, state.tree])
    return is_traced


def _compute_segments(
    engine: Engine, specialization: Specialization, flattened: FlattenedTree, losses: list[Array]
) -> tuple[int, ...]:
    sizes, model_bytes = _list_gradient_bytes(specialization), count_model_bytes(flattened.model)
    is_small = sum(sizes) <= _compute_segment_bytes(sizes, model_bytes)
    if is_small or _describe_blocker(engine, specialization):
        return ()
    try:
        backward_pass = load_backward_pass()(flattened.parameters, flattened.gradients, losses)
        depths = backward_pass.measure_depths()
    except UnavailableError as error:
        warn_once("release", f"`minimize` holds every gradient, because {error}")
        return ()
    order = sorted(range(len(sizes)), key=lambda index: (depths[index], -index))
    segments = _divide_gradients([sizes[index] for index in order], model_bytes)
    if not segments[-1]:
        return ()
    return tuple(segment for _, segment in sorted(zip(order, segments, strict=True)))


def _describe_blocker(engine: Engine, specialization: Specialization) -> str | None:
    options = engine.options
    if engine.sharding:
        return "with `shard`, the ranks need their averaged gradients first"
    if options.check_finite:
        return "`check_finite` tests every parameter before the first store"
    if (backend := BACKENDS.get(options.backend)) and "mlx" not in backend.array_libraries:
        return f"the `{backend.name}` backend evaluates the gradients before it runs"
    rules = dict.fromkeys(parameter.lowered for parameter in specialization.parameters)
    return describe_release_blocker(list(rules))


def _list_gradient_bytes(specialization: Specialization) -> list[int]:
    return [math.prod(spec.shape) * spec.grad_dtype.itemsize for spec in specialization.specs]


def _compute_segment_bytes(sizes: Sequence[int], model_bytes: int) -> int:
    return max(_MIN_SEGMENT_BYTES, int(_SEGMENT_FRACTION * max(model_bytes, sum(sizes))))


def _divide_gradients(sizes: Sequence[int], model_bytes: int) -> list[int]:
    """Return the segment of each gradient. `sizes` are in the order of the backward pass."""
    min_size = _compute_segment_bytes(sizes, model_bytes)
    return list(assign_segments(dict(enumerate(sizes)), (), 1, min_size).values())
