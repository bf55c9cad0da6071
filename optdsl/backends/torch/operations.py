"""Compiles the part of a program that runs on the device to one PyTorch function per node."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from optdsl.arrays.protocol import Array, is_dtensor
from optdsl.backends.python.dialects import TORCH
from optdsl.backends.python.emitter import GeneratedModule
from optdsl.backends.python.expressions import ExpressionPrinter
from optdsl.backends.python.interpreter import compile_nodes
from optdsl.backends.python.module import load_helpers
from optdsl.backends.torch.placement import Placement, place_tensors
from optdsl.backends.torch.sharding import Sharding
from optdsl.ir.nodes import Node, collect_ancestors
from optdsl.ir.ops import LAPACK_OPS, Op, OpKind
from optdsl.ir.predicates import Predicate, compute_predicates
from optdsl.ir.types import Shape

# Other operations either reject a Python number, or round differently with one.
_OPS_ON_NUMBERS = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY)


class Operation(NamedTuple):
    node: Node
    function: Callable[..., Array] | None
    """Takes the result's shape, its elements' indices, the random key and then the operands. A
    global reduction has none."""
    is_elementwise: bool
    """Whether `function` needs only the operands, which are in the result's sharding."""
    operands: tuple[tuple[Node, bool], ...]
    """Each operand, and whether it is passed as a Python number."""
    predicate: Predicate
    dead_nodes: tuple[Node, ...]
    """The nodes that no later operation reads."""


@dataclass(frozen=True)
class CompiledUpdate:
    module: GeneratedModule
    """The NumPy module of the same program, whose `update_parameter` this replaces."""
    operations: tuple[Operation, ...]
    constants: Mapping[Node, float]
    host_conditions: frozenset[Node]
    """The conditions that are read from the device, because they can skip a decomposition."""
    get_placements: Callable[[Sharding], Mapping[Node, Placement]]
    """Takes a parameter's sharding. A global cache would outlive the mesh's process groups."""


class _NodePrinter(ExpressionPrinter):
    def format_shape(self, shape: Shape) -> str:
        """The caller passes each node's own shape, which may be that of a shard."""
        return "shape"


def call_codec(name: str, array: Array, *arguments: Any) -> Array:
    """Call the prelude's encoder or decoder `name` on the device of `array`, which is gathered."""
    with array.device:
        function = load_helpers(TORCH, name)[name]
        return function(array.full_tensor() if is_dtensor(array) else array, *arguments)


def compile_update(module: GeneratedModule) -> CompiledUpdate:
    program, inputs = module.program, set(module.update.inputs)
    results = [output.value for output in module.update.outputs]
    roots = results + [node for node in program.body if node.op.kind is OpKind.GLOBAL]
    used = set(collect_ancestors(roots, stop=inputs.__contains__))
    nodes = [node for node in program.body if node in used and node.op.kind is not OpKind.LEAF]
    nodes = [node for node in nodes if node not in inputs]
    functions = compile_nodes(
        _NodePrinter(TORCH, program, "compute_dtype", ()),
        [node for node in nodes if node.op.kind is not OpKind.GLOBAL],
        ["shape", "indices", "random_key"],
    )
    predicates = compute_predicates(program)
    last_readers = {operand: node for node in nodes for operand in node.operands}
    dead_nodes: dict[Node, list[Node]] = {node: [] for node in nodes}
    for operand, reader in last_readers.items():
        if operand.is_tensor and operand not in results:
            dead_nodes[reader].append(operand)
    constants = {node: node.value for node in used if node.op is Op.CONSTANT}
    host_scalars = {node for node in inputs if not node.is_tensor} | constants.keys()

    def build_operation(node: Node) -> Operation:
        is_elementwise = node.op.kind is OpKind.ELEMENTWISE and node.op is not Op.BROADCAST
        operands = (
            (operand, operand in host_scalars and (type_code == "c" or node.op in _OPS_ON_NUMBERS))
            for operand, type_code in zip(node.operands, node.operand_types, strict=True)
        )
        return Operation(
            node,
            functions.get(node),
            is_elementwise and node.is_tensor and not node.is_branch,
            tuple(operands),
            predicates[node],
            tuple(dead_nodes[node]),
        )

    return CompiledUpdate(
        module,
        tuple(map(build_operation, nodes)),
        constants,
        frozenset(
            condition
            for node in nodes
            if node.op in LAPACK_OPS
            for condition, _ in predicates[node]
        ),
        functools.cache(functools.partial(place_tensors, program)),
    )
