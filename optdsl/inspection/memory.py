"""Calculates the memory of training a model under each `state_dtype`, release and sharding."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from optdsl.runtime.closures.release import explain_release
from optdsl.runtime.distributed.assignment import RankAssignment, balance_parameters
from optdsl.runtime.engine import Engine
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import OPTION_CHOICES, Options
from optdsl.trees.flattened_tree import flatten_parameters
from optdsl.trees.tree_spec import Tree


@dataclass(frozen=True)
class ShardedMemory:
    """The bytes of the rank that needs the most."""

    ranks: int
    state_bytes: int
    total_bytes: int
    """With the weights, all gradients, and the buffers that gather the new weights."""


@dataclass(frozen=True)
class MemoryChoice:
    state_dtype: str
    state_bytes: int
    update_bytes: int
    """The weights, the state and all gradients."""
    minimize_bytes: int
    """The same with only the gradients that `minimize` holds at once."""
    sharded: tuple[ShardedMemory, ...]


@dataclass(frozen=True)
class MemoryEstimate:
    """It excludes activations and the rule's temporaries. The field names are JSON keys."""

    elements: int
    weight_bytes: int
    """Frozen tensors included."""
    gradient_bytes: int
    live_gradient_bytes: int
    choices: tuple[MemoryChoice, ...]


def estimate_memory(
    hyperparameters: Hyperparameters,
    options: Options,
    model: Tree,
    frozen_bytes: int,
    rank_counts: Sequence[int],
) -> MemoryEstimate:
    """Only the shapes and dtypes of `model` are read. It has at least one element."""
    flattened, ties = flatten_parameters(model), options.canonical_names
    flattened = flattened.select_leaves(
        [index for index, name in enumerate(flattened.spec.names) if ties.get(name, name) == name]
    )
    weight_bytes = frozen_bytes + sum(array.nbytes for array in flattened.parameters)
    choices = []
    for state_dtype in OPTION_CHOICES["state_dtype"]:
        engine = Engine(hyperparameters, options.replace_values(state_dtype=state_dtype))
        specialization = engine.specialize_tree(flattened, None)
        parameters = specialization.parameters
        release = explain_release(engine, specialization, weight_bytes)
        state_bytes = sum(map(_count_state_bytes, parameters))
        replicated_bytes = weight_bytes + release.total_bytes
        choices.append(
            MemoryChoice(
                state_dtype,
                state_bytes,
                state_bytes + replicated_bytes,
                state_bytes + weight_bytes + release.live_bytes,
                tuple(_estimate_shards(parameters, x, replicated_bytes) for x in rank_counts),
            )
        )
    return MemoryEstimate(
        sum(math.prod(parameter.spec.shape) for parameter in parameters),
        weight_bytes,
        release.total_bytes,
        release.live_bytes,
        tuple(choices),
    )


def _estimate_shards(
    parameters: Sequence[SpecializedParameter], rank_count: int, replicated_bytes: int
) -> ShardedMemory:
    assignments: dict[str, RankAssignment] = {}
    balance_parameters(assignments, parameters, rank_count)
    state_bytes, weight_bytes = Counter[int](), Counter[int]()
    for parameter in parameters:
        rank = assignments[parameter.key].rank
        state_bytes[rank] += _count_state_bytes(parameter)
        weight_bytes[rank] += parameter.spec.dtype.count_bytes(parameter.spec.shape)
    # Each rank's message is padded to the longest. A rank holds all of them, and its own new
    # weights before and after their concatenation.
    gather_bytes = (rank_count + 2) * max(weight_bytes.values())
    shard_bytes = max(state_bytes.values())
    return ShardedMemory(rank_count, shard_bytes, shard_bytes + replicated_bytes + gather_bytes)


def _count_state_bytes(parameter: SpecializedParameter) -> int:
    return sum(spec.dtype.count_bytes(spec.shape or ()) for spec in parameter.list_state_specs())
