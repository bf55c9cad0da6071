"""Emits the C statements for a tile whose short rows are packed, several to a vector block.

One loop handles rows of every length. Per-row and per-column operands are first broadcast to the
lanes of the block, and reductions are gathered from the lanes afterwards.
"""

from optdsl.backends.c_family.operators import emit_block
from optdsl.backends.native.argument_layout import LANE_COUNT
from optdsl.backends.native.tile_emitter import NativeTileEmitter
from optdsl.ir.nodes import Node
from optdsl.ir.plan import Buffer, Kernel, Reduction

_FOR_PACKED_ROWS = "OD_STRIDED for (int64_t row = base_row; row < base_row + packed_rows; row++)"
_FOR_PACKED_ELEMENTS = (
    "for (int i = 0; rows_per_block > 1 && i < (rows < rows_per_block ? rows : rows_per_block);"
    " i++) for (int column = 0; column < columns; column++)"
)
_PACKED_LANE = "i * columns + column"
# A row's value is broadcast in whole vectors, and the next row's value overwrites the excess.
_VECTOR_WIDTH = 16
# The last two entries of an operand's axis mask.
_PER_ROW, _PER_COLUMN = (True, False), (False, True)


class PackedTileEmitter(NativeTileEmitter):
    contiguous_length = "packed_rows * columns"

    def emit_tile_bounds(self) -> list[str]:
        is_short = f"length{self.tiling.column_axis} <= {LANE_COUNT // 2}"
        declaration = f"const int rows_per_block = {is_short} ? {LANE_COUNT} / columns : 1;"
        return [*super().emit_tile_bounds(), declaration]

    def is_varying_in_row(self, node: Node) -> bool:
        return any(self.tiling.get_axis_mask(node)[-2:])

    def format_node_load(self, node: Node, buffer: Buffer) -> str:
        mask = self.tiling.get_axis_mask(node)[-2:]
        if mask == _PER_ROW:
            return f"{self.variables[node]}_broadcast[lane]"
        if mask == _PER_COLUMN:
            return f"{self.variables[node]}_pointer[block_start + lane]"
        return super().format_node_load(node, buffer)

    def emit_row_loop(self, kernel: Kernel, lines: list[str]) -> list[str]:
        remaining = "first_row + rows - base_row"
        prologue: list[str] = []
        body = [
            "const int64_t row = base_row;",
            f"const int packed_rows = {remaining} < rows_per_block ? {remaining} : rows_per_block;",
        ]
        for node, buffer in kernel.loads.items():
            mask = self.tiling.get_axis_mask(node)[-2:]
            if mask == _PER_ROW:
                body += self._emit_row_broadcast(node, buffer)
            elif mask == _PER_COLUMN:
                prologue += self._emit_column_broadcast(node, buffer)
        header = (
            "for (int64_t base_row = first_row; base_row < first_row + rows;"
            " base_row += rows_per_block)"
        )
        return [*prologue, *emit_block(header, [*body, *lines])]

    def _emit_row_broadcast(self, node: Node, buffer: Buffer) -> list[str]:
        """Give each lane the value of its row."""
        array = f"{self.variables[node]}_broadcast"
        for_vectors = (
            f"OD_STRIDED for (int i = 0; i < columns && i < {LANE_COUNT}; i += {_VECTOR_WIDTH})"
        )
        fill = f"for (int lane = 0; lane < {_VECTOR_WIDTH}; lane++) target[i + lane] = value;"
        lines = [
            f"const {self.float_type} value = {super().format_node_load(node, buffer)};",
            f"{self.float_type} *target = {array} + (row - base_row) * columns;",
            *emit_block(for_vectors, [fill]),
        ]
        declaration = f"{self.float_type} {array}[{LANE_COUNT + _VECTOR_WIDTH}];"
        return [declaration, *emit_block(_FOR_PACKED_ROWS, lines)]

    def _emit_column_broadcast(self, node: Node, buffer: Buffer) -> list[str]:
        """Give each lane the value of its column."""
        name, value = self.variables[node], super().format_node_load(node, buffer)
        return [
            f"{self.float_type} {name}_broadcast[{LANE_COUNT}];",
            *emit_block(_FOR_PACKED_ELEMENTS, [f"{name}_broadcast[{_PACKED_LANE}] = {value};"]),
            self._emit_column_pointer(f"{name}_pointer", f"{name}_broadcast", value),
        ]

    def _emit_column_pointer(self, pointer: str, lane_array: str, element: str) -> str:
        """Point to `lane_array` if rows are packed. Long rows access per-column data directly."""
        first_element = element.replace("column]", "first_column]")
        return (
            f"{self.float_type} *{pointer} = rows_per_block > 1 ? {lane_array} : &{first_element};"
        )

    def emit_reduction_start(self, reduction: Reduction) -> list[str]:
        lines = super().emit_reduction_start(reduction)
        if not self.is_column_reduction(reduction):
            return lines
        lanes, partial = self.format_lane_array(reduction), self.format_partial(reduction)
        pointer = self._emit_column_pointer(f"{lanes}_pointer", lanes, partial)
        return [*lines, *self.emit_lane_array(reduction), pointer]

    def format_accumulator(self, reduction: Reduction) -> str:
        if self.is_column_reduction(reduction):
            return f"{self.format_lane_array(reduction)}_pointer[block_start + lane]"
        return super().format_accumulator(reduction)

    def emit_reduction_end(self, reduction: Reduction) -> list[str]:
        if self.is_row_reduction(reduction):
            unpacked = emit_block("if (rows_per_block == 1)", super().emit_reduction_end(reduction))
            return unpacked + emit_block("else", self._emit_packed_row_reduction(reduction))
        if self.is_column_reduction(reduction):
            value = f"{self.format_lane_array(reduction)}[{_PACKED_LANE}]"
            combine = self.emit_combine(reduction, self.format_partial(reduction), value)
            return emit_block(_FOR_PACKED_ELEMENTS, [combine])
        return super().emit_reduction_end(reduction)

    def _emit_packed_row_reduction(self, reduction: Reduction) -> list[str]:
        """Combine adjacent lanes in vectors while the row length is even, then one at a time."""
        lanes, partial = self.format_lane_array(reduction), self.format_partial(reduction)
        for_pairs = f"for (int lane = 0; lane < {LANE_COUNT // 2}; lane++)"
        combine_pair = [
            f"pairs[lane] = {lanes}[2 * lane];",
            self.emit_combine(reduction, "pairs[lane]", f"{lanes}[2 * lane + 1]"),
        ]
        halve_rows = [
            f"{self.float_type} pairs[{LANE_COUNT // 2}];",
            *emit_block(for_pairs, combine_pair),
            f"{for_pairs} {lanes}[lane] = pairs[lane];",
        ]
        row_start = "(row - base_row) * row_length"
        combine = self.emit_combine(reduction, partial, f"{lanes}[{row_start} + i]")
        return [
            "int row_length = columns;",
            *emit_block("for (; row_length % 2 == 0; row_length /= 2)", halve_rows),
            *emit_block(_FOR_PACKED_ROWS, [f"{partial} = {lanes}[{row_start}];"]),
            *emit_block(f"for (int i = 1; i < row_length; i++) {_FOR_PACKED_ROWS}", [combine]),
        ]
