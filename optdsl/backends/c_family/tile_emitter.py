"""The base class that emits the statements for one tile of a kernel.

C and the GPU dialects distribute the columns of a row differently: over the lanes of a vector, or
over the threads of a warp. A subclass defines that, and how low-precision values are loaded and
stored. `emit_*` functions return statements, and `format_*` functions return expressions.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

from optdsl.backends.c_family.operators import (
    OP_TEMPLATES,
    VariableTable,
    emit_block,
    format_literal,
    sanitize_identifier,
)
from optdsl.backends.c_family.tiling import AxisMask, Tiling
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import REDUCTION_COMBINERS, Op, OpKind
from optdsl.ir.plan import Buffer, Kernel, Reduction, Store
from optdsl.ir.predicates import format_unchanged_choice
from optdsl.ir.storage_format import StorageFormat

SHARED_PRELUDE = {
    name: Path(__file__).with_name("prelude") / name
    for name in ("bfloat16.h", "portable.h", "random.h", "int8.h", "int4.h")
}


def create_pointer_names(keys: list[str]) -> list[str]:
    """Return a distinct variable name for each buffer key."""
    names = (key.rpartition(":")[2].rpartition("/")[2] for key in keys)
    return [f"{sanitize_identifier(name)}_{index}p" for index, name in enumerate(names)]


class TileEmitter(ABC):
    """Emits the loop nest of one tile.

    The subclass declares `layout`, `tile_index`, the buffer pointers, and `partial<n>` for the
    n-th reduction.
    """

    index_type: str
    """The integer type of offsets."""
    variable_table_type = VariableTable

    def __init__(
        self, program: Program, kernel: Kernel, float_type: str, column_count: int
    ) -> None:
        self.program, self.kernel, self.float_type = program, kernel, float_type
        self.column_span = str(column_count)
        """An expression for the number of columns in a full tile."""
        self.tiling = Tiling(kernel)
        self.variables = self.variable_table_type(program, float_type)
        self.reduction_indices = {
            reduction.node: index for index, reduction in enumerate(kernel.reductions)
        }

    @abstractmethod
    def format_load(self, buffer: Buffer, offset: str) -> str: ...

    @abstractmethod
    def emit_store(self, store: Store, offset: str) -> str: ...

    @abstractmethod
    def emit_column_loop(self, kernel: Kernel, body: list[str]) -> list[str]:
        """Run `body` with `column` set to each column, and encode each quantized block."""

    @abstractmethod
    def emit_reduction_start(self, reduction: Reduction) -> list[str]:
        """Set the accumulators of a reduction to its identity."""

    @abstractmethod
    def format_accumulator(self, reduction: Reduction) -> str: ...

    @abstractmethod
    def emit_reduction_end(self, reduction: Reduction) -> list[str]:
        """Combine the accumulators, and store them as the tile's partial result."""

    def emit_tile_bounds(self) -> list[str]:
        """Declare the axis lengths, the tile's coordinates, and its range of rows and columns."""
        tiling, const = self.tiling, f"const {self.index_type}"
        lines = [f"{const} length{axis} = layout[{1 + axis}];" for axis in range(tiling.rank)]
        quotient = "tile_index"
        for axis in reversed(range(tiling.rank)):
            tile_count = f"layout[{1 + tiling.rank + axis}]"
            lines.append(f"{const} tile{axis} = {quotient}{f' % {tile_count}' if axis else ''};")
            quotient = f"{quotient} / {tile_count}"
        for name, tiled_axis, span in (
            ("column", tiling.column_axis, self.column_span),
            ("row", tiling.row_axis, "layout[0]"),
        ):
            if tiled_axis is not None:
                axes = range(tiling.rank) if tiling.is_linear else [tiled_axis]
                remaining = f"{_format_length_product(axes)} - first_{name}"
                lines.append(f"{const} first_{name} = tile{tiled_axis} * {span};")
                lines.append(f"{const} {name}s = {remaining} < {span} ? {remaining} : {span};")
        return lines

    def emit_scalars(self, kernel: Kernel, sources: Mapping[Node, str]) -> list[str]:
        """Declare each scalar input of `kernel` with its expression from `sources`."""
        scalars = kernel.collect_scalar_inputs()
        return [self.variables.emit_declaration(node, sources[node]) for node in scalars]

    def emit_loop_nest(self, kernel: Kernel) -> list[str]:
        """`kernel` is `self.kernel`, or its specialization for some branch outcomes."""
        tiling, variables = self.tiling, self.variables
        row_body, body = list[str](), list[str]()
        for node, buffer in kernel.loads.items():
            line = variables.emit_declaration(node, self.format_node_load(node, buffer))
            (body if self.is_varying_in_row(node) else row_body).append(line)
        body += [self.emit_node(node) for node in kernel.collect_body()]
        offset = self.format_offset((True,) * tiling.rank)
        body += [self.emit_store(store, offset) for store in kernel.stores]
        for reduction in kernel.reductions:
            accumulator = self.format_accumulator(reduction)
            body.append(self.emit_combine(reduction, accumulator, variables[reduction.value]))
        row_reductions = list(filter(self.is_row_reduction, kernel.reductions))
        tile_reductions = [
            reduction for reduction in kernel.reductions if not self.is_row_reduction(reduction)
        ]
        row_body += self._wrap_reductions(row_reductions, self.emit_column_loop(kernel, body))
        lines = row_body if tiling.row_axis is None else self.emit_row_loop(kernel, row_body)
        return self._wrap_reductions(tile_reductions, lines)

    def _wrap_reductions(self, reductions: list[Reduction], loop: list[str]) -> list[str]:
        return [
            *(line for reduction in reductions for line in self.emit_reduction_start(reduction)),
            *loop,
            *(line for reduction in reductions for line in self.emit_reduction_end(reduction)),
        ]

    def format_node_load(self, node: Node, buffer: Buffer) -> str:
        return self.format_load(buffer, self.format_offset(self.tiling.get_axis_mask(node)))

    def is_varying_in_row(self, node: Node) -> bool:
        mask = self.tiling.get_axis_mask(node)
        return any(mask) if self.tiling.is_linear else mask[-1]

    def emit_node(self, node: Node) -> str:
        if node.op.kind is not OpKind.INDEXED:
            return self.variables.emit_node(node)
        is_rounding = node.op is Op.STOCHASTIC_ROUND
        format_index = self.format_rounding_index if is_rounding else self.format_element_index
        return self.variables.emit_node(node, format_index(self.tiling.get_axis_mask(node)))

    def emit_row_loop(self, kernel: Kernel, lines: list[str]) -> list[str]:
        header = f"for ({self.index_type} row = first_row; row < first_row + rows; row++)"
        return emit_block(header, lines)

    def format_element_index(self, mask: AxisMask) -> str:
        """Return the index that selects an element's random bits."""
        return self.format_offset(mask)

    def format_rounding_index(self, mask: AxisMask) -> str:
        """Return the element's index in the whole parameter, of which a kernel may see a part."""
        return self.format_element_index(mask)

    def format_quantization(self, store: Store, storage: StorageFormat) -> str:
        index = self.format_rounding_index((True,) * self.tiling.rank)
        is_loaded = store.value in self.kernel.loads
        return self.variables.format_quantization(store.value, storage, index, is_loaded)

    def emit_block_store(
        self, kernel: Kernel, store: Store, encoding: str, copy: str = ""
    ) -> list[str]:
        """Run `encoding`, or else `copy` if the branches select the state's old value."""
        is_changed = format_unchanged_choice(
            store.value,
            [node for node, buffer in kernel.loads.items() if buffer.key == store.buffer.key],
            set(kernel.collect_body()),
            lambda condition, *sides: f"({self.variables[condition]} ? {' : '.join(sides)})",
            unchanged="0",
            changed="1",
        )
        if is_changed == "1":
            return [f"{encoding};"]
        return [f"if ({is_changed} != 0) {encoding};", *([f"else {copy};"] if copy else [])]

    def is_row_reduction(self, reduction: Reduction) -> bool:
        """Whether `reduction` has one result for each row."""
        return self.tiling.get_reduced_axis(reduction) == self.tiling.column_axis

    def is_column_reduction(self, reduction: Reduction) -> bool:
        """Whether `reduction` has one result for each column."""
        return self.tiling.get_reduced_axis(reduction) not in (None, self.tiling.column_axis)

    def format_offset(self, mask: AxisMask, tiled_axis: int | None = None) -> str:
        """Return the current element's row-major offset in a tensor that has the axes of `mask`.

        Along `tiled_axis`, the tensor has one entry for each tile, as partial results do.
        """
        tiling, offset = self.tiling, ""
        index_names = {tiling.row_axis: "row", tiling.column_axis: "column"}
        if tiling.is_linear and tiled_axis is None:
            if all(mask):
                return "column"
            index_names = {axis: self._format_linear_index(axis) for axis in range(tiling.rank)}
        for axis in (axis for axis in range(tiling.rank) if mask[axis]):
            index, length = index_names.get(axis, f"tile{axis}"), f"length{axis}"
            if axis == tiled_axis:
                index, length = f"tile{axis}", f"layout[{1 + tiling.rank + axis}]"
            outer = f"({offset})" if " " in offset else offset
            offset = f"{outer} * {length} + {index}" if offset else index
        return offset or "0"

    def _format_linear_index(self, axis: int) -> str:
        """Return the index along `axis` of the element whose offset is `column`."""
        divisions = "".join(f" / length{inner}" for inner in range(axis + 1, self.tiling.rank))
        return f"(column{divisions}{f' % length{axis}' if axis else ''})"

    def format_partial(self, reduction: Reduction) -> str:
        """Return the entry of the partial results that the current element contributes to."""
        axis, mask = self.tiling.get_reduced_axis(reduction), (True,) * self.tiling.rank
        offset = "tile_index" if axis is None else self.format_offset(mask, axis)
        return f"partial{self.reduction_indices[reduction.node]}[{offset}]"

    def emit_combine(self, reduction: Reduction, accumulator: str, value: str) -> str:
        return emit_reduction_step(reduction.node, accumulator, value, self.float_type)

    def format_identity(self, reduction: Reduction) -> str:
        return format_literal(REDUCTION_COMBINERS[reduction.node.op][1], self.float_type)


def _format_length_product(axes: Iterable[int]) -> str:
    return " * ".join(f"length{axis}" for axis in axes)


def emit_reduction_step(node: Node, accumulator: str, value: str, float_type: str) -> str:
    """Return the statement that combines `value` into `accumulator` for the reduction `node`."""
    template = OP_TEMPLATES[float_type][REDUCTION_COMBINERS[node.op][0]]
    return f"{accumulator} = {template.format(accumulator, value)};"
