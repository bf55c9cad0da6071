"""Emits the C statements for a tile of whole quantized blocks, which may span rows.

Per-row and per-column operands are first gathered into the lanes of the vector block, one row at a
time, so that the loop over the lanes needs no division and is vectorized.
"""

from itertools import islice

from optdsl.backends.c_family.operators import emit_block
from optdsl.backends.native.argument_layout import LANE_COUNT, MAX_BROADCAST_LOADS
from optdsl.backends.native.tile_emitter import NativeTileEmitter
from optdsl.ir.nodes import Node
from optdsl.ir.plan import Buffer, Kernel


class LinearTileEmitter(NativeTileEmitter):
    def emit_loop_nest(self, kernel: Kernel) -> list[str]:
        masks = {node: self.tiling.get_axis_mask(node) for node in kernel.loads}
        broadcast_nodes = (node for node, mask in masks.items() if any(mask) and not all(mask))
        self._gathered_nodes = list(islice(broadcast_nodes, MAX_BROADCAST_LOADS))
        return super().emit_loop_nest(kernel)

    def format_node_load(self, node: Node, buffer: Buffer) -> str:
        if node in self._gathered_nodes:
            return f"{self.variables[node]}_broadcast[lane]"
        return super().format_node_load(node, buffer)

    def emit_block_prologue(self, kernel: Kernel) -> list[str]:
        if not self._gathered_nodes:
            return []
        row_length = f"length{self.tiling.column_axis}"
        declarations = []
        body = [
            "const int64_t column = first_column + block_start + lane;",
            f"const int64_t row_remainder = {row_length} - column % {row_length};",
            "count = row_remainder < width - lane ? row_remainder : width - lane;",
        ]
        for node in self._gathered_nodes:
            name, mask = self.variables[node], self.tiling.get_axis_mask(node)
            value = self.format_load(kernel.loads[node], f"{name}_offset{' + i' * mask[-1]}")
            declarations.append(f"{self.float_type} {name}_broadcast[{LANE_COUNT}];")
            body += [
                f"const int64_t {name}_offset = {self.format_offset(mask)};",
                f"for (int i = 0; i < count; i++) {name}_broadcast[lane + i] = {value};",
            ]
        header = "for (int lane = 0, count; lane < width; lane += count)"
        return [*declarations, *emit_block(header, body)]
