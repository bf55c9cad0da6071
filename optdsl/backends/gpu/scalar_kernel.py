"""The buffers, the layout table and the source of a scalar kernel.

Each warp processes one parameter. It combines the parameter's partial results in a fixed order,
computes its scalars, and writes its entries of the scalar table and of the state vectors.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optdsl.backends.c_family.operators import emit_block, format_literal
from optdsl.backends.c_family.tile_emitter import emit_reduction_step
from optdsl.backends.gpu.dialects import (
    ELEMENT_TYPES,
    WARP_SIZE,
    GpuDialect,
    KernelArgument,
    KernelSource,
    format_list,
    format_slot_selection,
    format_warp_reduction,
)
from optdsl.backends.gpu.scalar_plan import GpuScalarStage, is_static
from optdsl.backends.gpu.variables import GpuVariableTable
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import REDUCTION_COMBINERS, Op
from optdsl.ir.types import DType

_ROW_HEADER = ("batch", "constants_row", "slot", "copy_start", "copy_end")
"""The first fields of a layout table row. Each reduction's `PartialResults` follows them."""


class PartialResults(NamedTuple):
    """The range of one parameter's partial results in a launch's pool."""

    offset: int = 0
    size: int = 0


@dataclass(frozen=True)
class ScalarTask:
    """One parameter's part of a launch."""

    batch: int
    """The index of the pools that hold its partial results."""
    constants_row: int
    slot: int
    partials: Mapping[Node, PartialResults]
    """A reduction that a branch skipped is absent, and evaluates to its identity."""


@dataclass(frozen=True, eq=False)
class ScalarKernel:
    """The inputs are the pools, `layout`, `tables`, `vectors` and `values`, in that order.

    The outputs are the scalar table, if it has columns, and a vector for each store.
    """

    program: Program
    stage: GpuScalarStage
    batch_count: int
    """The number of pools of each reducing kernel."""
    constant_columns: Sequence[Node]

    @cached_property
    def reductions(self) -> dict[Node, int]:
        """The index of the reducing kernel of each reduction that it finishes."""
        return {
            reduction.node: index
            for index, kernel in enumerate(self.stage.reducing_kernels)
            for reduction in kernel.reductions
            if not reduction.buffer
        }

    @cached_property
    def tables(self) -> list[str]:
        has_constants = any(is_static(n) and n.op is not Op.CONSTANT for n in self.stage.nodes)
        return ["constants"] * has_constants + ["scalars"] * bool(self.stage.carried)

    @cached_property
    def vectors(self) -> dict[str, DType]:
        """The counters and scalar states that it reads or replaces, by key."""
        leaves = [
            *self.stage.list_inputs(Op.COUNT, Op.STATE),
            *(s.target for s in self.stage.stores),
        ]
        return {leaf.key: DType.INT32 if leaf.op is Op.COUNT else DType.FLOAT32 for leaf in leaves}

    @cached_property
    def values(self) -> list[Node]:
        """The inputs with one element, which is the same for every parameter."""
        return self.stage.list_inputs(Op.SCHEDULED, Op.INPUT, Op.GLOBAL_SUM, Op.GLOBAL_MAX)

    def count_batches(self, max_buffers: int) -> int:
        """Return the number of batches whose pools fit in one launch, at most `batch_count`."""
        available = max_buffers - 1 - len(self.tables) - len(self.vectors) - len(self.values)
        available -= bool(self.stage.columns) + len(self.stage.stores)
        if per_batch := len(self.stage.reducing_kernels):
            return min(available // per_batch, self.batch_count)
        return self.batch_count if available >= 0 else 0

    def build_layout(self, tasks: Sequence[ScalarTask], vector_length: int) -> np.ndarray:
        """Each task also copies the other parameters' vector entries up to the next task's slot."""
        slots = sorted(task.slot for task in tasks)
        ends = dict(zip(slots, [*slots[1:], vector_length], strict=True))
        table = [len(tasks)]
        for task in tasks:
            start = 0 if task.slot == slots[0] else task.slot
            table += [task.batch, task.constants_row, task.slot, start, ends[task.slot]]
            for node in self.reductions:
                table += task.partials.get(node, PartialResults())
        return np.array(table, np.uint32)


@functools.lru_cache(maxsize=1024)
def emit_scalar_kernel(kernel: ScalarKernel, dialect: GpuDialect) -> KernelSource:
    stage = kernel.stage
    pools = {
        f"partials{index}": [
            KernelArgument(f"in{index}x{batch}", "float") for batch in range(kernel.batch_count)
        ]
        for index in range(len(stage.reducing_kernels))
    }
    types = [ELEMENT_TYPES[dtype] for dtype in kernel.vectors.values()]
    inputs = [
        KernelArgument("layout", "uint"),
        *(KernelArgument(name, "float") for name in kernel.tables),
        *(
            KernelArgument(f"vector{index}", element_type)
            for index, element_type in enumerate(types)
        ),
        *(KernelArgument(f"value{index}", "float") for index in range(len(kernel.values))),
    ]
    outputs = [KernelArgument("table", "float")] * bool(stage.columns)
    outputs += [
        KernelArgument(f"out{index}", ELEMENT_TYPES[kernel.vectors[store.target.key]])
        for index, store in enumerate(stage.stores)
    ]
    parameters = [
        *(f"const device float* {name}" for name in pools),
        *(f"const device {element_type}* {name}" for name, element_type in inputs),
        *(f"device {element_type}* {name}" for name, element_type in outputs),
        *("uint warp", "uint lane"),
    ]
    row_length = len(_ROW_HEADER) + 2 * len(kernel.reductions)
    statements = _format_statements(kernel)
    text = "\n".join(statements)
    lines = ["const uint parameter_count = layout[0];"] * ("parameter_count" in text)
    lines.append(f"layout += 1u + warp * {row_length}u;")
    lines += [f"const uint {n} = layout[{i}];" for i, n in enumerate(_ROW_HEADER) if n in text]
    function = emit_block(
        f"OD_INLINE void od_run_scalars({format_list(parameters)})", lines + statements
    )
    arguments = [*pools, *(argument.name for argument in inputs + outputs), "warp", "lane"]
    body = [
        "if (warp >= layout[0]) return;",
        *format_slot_selection(f"layout[1u + warp * {row_length}u]", pools),
        f"od_run_scalars({format_list(arguments, ' ' * 8)});",
    ]
    candidates = [argument for arguments in pools.values() for argument in arguments]
    return dialect.assemble_source(function, body, candidates + inputs, outputs)


def _format_statements(kernel: ScalarKernel) -> list[str]:
    stage, variables = kernel.stage, GpuVariableTable(kernel.program, "float")
    lines = []
    for index, (node, pool) in enumerate(kernel.reductions.items()):
        lines += _format_reduction(node, index, pool)
    sources = _list_sources(kernel)
    for node in stage.nodes:
        if node in sources:
            lines.append(
                variables.emit_declaration(node, sources[node] + " != 0.0f" * node.type.is_boolean)
            )
        elif node.op is not Op.CONSTANT:
            lines.append(variables.emit_node(node))
    entries = [
        f"table[{column}u * parameter_count + warp] = (float){variables[node]};"
        for column, node in enumerate(stage.columns)
    ]
    copies = []
    for index, store in enumerate(stage.stores):
        old = f"vector{list(kernel.vectors).index(store.target.key)}[index]"
        value = variables[store.value]
        new = f"{old} + (int){value}" if store.target.op is Op.COUNT else value
        copies.append(f"out{index}[index] = index == slot ? {new} : {old};")
    loop = f"for (uint index = copy_start + lane; index < copy_end; index += {WARP_SIZE}u)"
    lines += emit_block("if (lane == 0u)", entries) if entries else []
    return lines + emit_block(loop, copies) if copies else lines


def _list_sources(kernel: ScalarKernel) -> dict[Node, str]:
    """Return an expression for each node that the kernel does not compute from operands."""
    stage, keys, width = kernel.stage, list(kernel.vectors), len(kernel.constant_columns)
    sources = {
        node: f"constants[constants_row * {width}u + {column}u]"
        for column, node in enumerate(kernel.constant_columns)
    }
    sources |= {
        node: f"scalars[{column}u * parameter_count + warp]"
        for column, node in enumerate(stage.previous_columns)
        if node in stage.carried
    }
    for leaf in stage.list_inputs(Op.COUNT, Op.STATE):
        entry = f"vector{keys.index(leaf.key)}[slot]"
        sources[leaf] = f"od_encode_count({entry})" if leaf.op is Op.COUNT else entry
    sources |= {node: f"value{index}[0]" for index, node in enumerate(kernel.values)}
    return sources | {node: f"accumulator{index}" for index, node in enumerate(kernel.reductions)}


def _format_reduction(node: Node, index: int, pool: int) -> list[str]:
    """Each lane combines chunks of partial results, which keeps a long float32 sum accurate."""
    total, identity = (
        f"accumulator{index}",
        format_literal(REDUCTION_COMBINERS[node.op][1], "float"),
    )
    column = len(_ROW_HEADER) + 2 * index
    offset, size = f"layout[{column}]", f"layout[{column + 1}]"
    element = [
        f"const uint index = chunk_start + k * {WARP_SIZE}u + lane;",
        f"const float part = index < {size} ? partials{pool}[{offset} + index] : {identity};",
        emit_reduction_step(node, "chunk", "part", "float"),
    ]
    chunk = [
        f"float chunk = {identity};",
        "#pragma unroll",
        *emit_block("for (uint k = 0u; k < 16u; k++)", element),
        emit_reduction_step(node, total, "chunk", "float"),
    ]
    return [
        f"float {total} = {identity};",
        *emit_block(
            f"for (uint chunk_start = 0u; chunk_start < {size}; chunk_start += {16 * WARP_SIZE}u)",
            chunk,
        ),
        *format_warp_reduction(
            total, emit_reduction_step(node, total, "other", "float"), "1u", f"{WARP_SIZE}u"
        ),
    ]
