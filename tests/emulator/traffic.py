"""Counts the GPU launches of a compiled function, and the bytes that each reads and writes.

These are counts from MLX's graph, not measurements. A launch is assumed to read each input
once and write each output once. Views are free, even where strides would make MLX copy, and a
reduction is one launch, even where Metal would take two passes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tests.emulator import graph

_VIEWS = {
    *("AsStrided", "Broadcast", "BroadcastAxes", "ExpandDims", "Flatten", "Reshape", "Slice"),
    *("Split", "Squeeze", "Transpose", "Unflatten", "View"),
    *("Contiguous", "Copy", "CustomTransforms", "Depends", "StopGradient"),
}


@dataclass(frozen=True)
class LaunchTraffic:
    """One launch. `max_element_count` is the size of the largest buffer that it accesses."""

    name: str
    bytes_read: int
    bytes_written: int
    max_element_count: int


def measure_traffic(function: Callable[..., Any], *arguments: Any) -> list[LaunchTraffic]:
    """Return the launches of `mx.compile(function)`, whose arguments and results may be trees."""
    view_sources: dict[int, graph.GraphValue] = {}
    launches = []
    for node in graph.list_fused_primitives(function, *arguments):
        inputs = [view_sources.get(value.identity, value) for value in node.inputs]
        if node.name in _VIEWS:
            # A broadcast is no larger in memory than its input.
            for output in node.outputs:
                if len(inputs) == 1 and inputs[0].nbytes <= output.nbytes:
                    view_sources[output.identity] = inputs[0]
        elif node.name == "Concatenate":
            # Metal copies each part in a separate launch.
            for source, part in zip(inputs, node.inputs, strict=True):
                launches.append(_create_launch_traffic(node.name, [source], [part]))
        else:
            launches.append(_create_launch_traffic(node.name, inputs, node.outputs))
    return [launch for launch in launches if launch.bytes_written]


def filter_full_size(launches: Iterable[LaunchTraffic], element_count: int) -> list[LaunchTraffic]:
    """Return the launches that access an array of at least `element_count` elements."""
    return [launch for launch in launches if launch.max_element_count >= element_count]


def compute_bytes_per_element(launches: Iterable[LaunchTraffic], element_count: int) -> float:
    """Return the total bytes read and written, divided by `element_count`."""
    return sum(launch.bytes_read + launch.bytes_written for launch in launches) / element_count


def _create_launch_traffic(
    name: str, inputs: list[graph.GraphValue], outputs: list[graph.GraphValue]
) -> LaunchTraffic:
    return LaunchTraffic(
        name=name,
        bytes_read=sum(value.nbytes for value in set(inputs)),
        bytes_written=sum(value.nbytes for value in outputs),
        max_element_count=max(value.size for value in inputs + outputs),
    )
