"""Reads the fused graph that `mx.compile` builds for a function.

MLX offers no view with both fusion and sizes: its export callback sees the graph before fusion,
and `export_to_dot` omits sizes. So a small reader, built against the installed MLX's headers,
walks the arrays themselves.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from tests.emulator import launch, preamble, toolchain


class GraphValue(NamedTuple):
    """An array in the graph."""

    identity: int
    size: int
    nbytes: int


class GraphNode(NamedTuple):
    """A primitive. The name of a fused one is `Compiled` followed by the names of its parts."""

    name: str
    inputs: list[GraphValue]
    outputs: list[GraphValue]


def list_fused_primitives(function: Callable[..., Any], *arguments: Any) -> list[GraphNode]:
    """Return the primitives of `mx.compile(function)(*arguments)`, unevaluated, producers first."""
    mx.eval(arguments)
    nodes: list[GraphNode] = []

    # Only inside an export can a custom kernel be built without a GPU. The arguments bypass the
    # export's tracer, which would otherwise inline the compiled function unfused.
    def read_during_export(unused: mx.array) -> mx.array:
        # A new function object, so that no earlier trace is reused.
        results = mx.compile(lambda *traced: function(*traced))(*arguments)
        nodes.extend(_read_graph([x for _, x in tree_flatten(results) if isinstance(x, mx.array)]))
        return unused

    launch.export_records(read_during_export, [mx.array(0)])
    return nodes


def _read_graph(arrays: list[mx.array]) -> list[GraphNode]:
    addresses = (ctypes.c_void_p * len(arrays))(*map(_get_array_address, arrays))
    text = _load_graph_reader().list_graph(addresses, ctypes.c_size_t(len(arrays))).decode()
    rows = (line.split("\t") for line in text.splitlines())
    return [
        GraphNode(name, _parse_values(inputs), _parse_values(outputs))
        for name, inputs, outputs in rows
    ]


def _parse_values(text: str) -> list[GraphValue]:
    return [GraphValue(*map(int, value.split(":"))) for value in text.split()]


def _get_array_address(array: mx.array) -> int:
    # nanobind keeps the offset of the C++ object right after the Python object's header.
    offset = ctypes.c_int32.from_address(id(array) + object.__basicsize__).value
    assert object.__basicsize__ < offset < mx.array.__basicsize__, "nanobind's layout has changed"
    return id(array) + offset


@functools.cache
def _load_graph_reader() -> ctypes.PyDLL:
    flags = ["-std=c++20", "-O1", "-w", f"-I{preamble.MLX_INCLUDE}"]
    reader = ctypes.PyDLL(str(toolchain.build_library('#include "graph.cpp"\n', flags)))
    reader.list_graph.restype = ctypes.c_char_p
    return reader
