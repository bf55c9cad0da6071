"""Assigns each parameter to the rank that keeps its state and updates it."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optdsl.diagnostics.errors import Error, warn_once
from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.state.tree import unescape_name
from optdsl.runtime.validation import describe_parameter

_MAX_IMBALANCE = 1.1
"""A single tensor that exceeds an even share by this factor causes a warning."""


class RankAssignment(NamedTuple):
    rank: int
    load: int
    """The parameter's bytes of state, or its element count if it has no tensor state."""


def assign_ranks(
    assignments: dict[str, RankAssignment],
    parameters: Sequence[SpecializedParameter],
    rank_count: int,
) -> None:
    """Add new parameters to `assignments`, and warn if one is too large for even shards."""
    for largest in balance_parameters(assignments, parameters, rank_count)[:1]:
        fraction = assignments[largest.key].load / sum(load for _, load in assignments.values())
        if fraction * rank_count > _MAX_IMBALANCE:
            reason = f"{describe_parameter(largest.spec.name)} is {fraction:.0%} of the whole"
            message = f"the state cannot be sharded evenly over {rank_count} ranks: {reason}"
            warn_once(reason, message)


def balance_parameters(
    assignments: dict[str, RankAssignment],
    parameters: Sequence[SpecializedParameter],
    rank_count: int,
) -> list[SpecializedParameter]:
    """Assign each new parameter to the rank with the least load, largest first, and list them."""
    unassigned = {p.key: p for p in parameters if p.key not in assignments}
    loads = {key: _compute_load(parameter) for key, parameter in unassigned.items()}
    keys = sorted(loads, key=lambda key: (-loads[key], key))
    rank_loads = [0] * rank_count
    for rank, load in assignments.values():
        rank_loads[rank] += load
    for key in keys:
        rank = rank_loads.index(min(rank_loads))
        assignments[key] = RankAssignment(rank, loads[key])
        rank_loads[rank] += loads[key]
    return [unassigned[key] for key in keys]


def check_assignments_match(
    assignments: Mapping[str, RankAssignment], communicator: Communicator
) -> None:
    """Raise on every rank if two give a parameter different owners, which may both drop its state.

    A compiled step assigns new parameters while it is traced, before it can compare the ranks.
    """
    message = json.dumps({key: assignment.rank for key, assignment in assignments.items()})
    owners: dict[str, int] = {}
    for rank_message in communicator.all_gather_bytes(message.encode()):
        for key, owner in json.loads(rank_message).items():
            if owners.setdefault(key, owner) != owner:
                raise Error(
                    f"the owner of `{unescape_name(key)}` is both rank {owners[key]} and rank"
                    f" {owner}, because the ranks traced steps with different new parameters;"
                    " create a new optimizer, and load the latest checkpoint"
                )


def _compute_load(parameter: SpecializedParameter) -> int:
    specs = parameter.list_state_specs()
    byte_count = sum(spec.dtype.count_bytes(spec.shape) for spec in specs if spec.shape is not None)
    return byte_count or math.prod(parameter.spec.shape)
