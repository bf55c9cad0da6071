"""Assigns each buffer, length and scalar of a plan an index in a parameter's tables."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from optdsl.backends.c_family.operators import format_literal
from optdsl.backends.c_family.tiling import TileGrid, Tiling
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op, OpKind
from optdsl.ir.plan import Kernel, Plan, Stage, get_read_buffers, get_written_buffers
from optdsl.ir.storage_format import INT8, STORAGE_FORMATS, Storage
from optdsl.ir.types import DType

C_TYPES: Mapping[Storage, str] = {
    DType.FLOAT16: "ushort",
    DType.BFLOAT16: "ushort",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.INT32: "int32_t",
    **dict.fromkeys(STORAGE_FORMATS.values(), "uint8_t"),
}
_TILE_ELEMENTS = 1 << 14
_TILE_COLUMNS = 1 << 11
LANE_COUNT = INT8.block_size
"""The length of a vector block. A sum has this many accumulators, whatever the SIMD width."""
# Each takes a vector block of a thread's stack, which may be only 512 KiB.
MAX_BROADCAST_LOADS = 64


@dataclass(frozen=True)
class KernelLayout:
    function_name: str
    tiling: Tiling
    layout_offset: int
    """The index of the kernel's first entry in a parameter's layout row."""
    packs_rows: bool
    """Whether several short rows share a vector block."""
    reduces_columns: bool
    """Whether a reduction has a result for each column, which needs narrow tiles of many rows."""

    @property
    def tile_columns(self) -> int:
        return _TILE_COLUMNS if self.reduces_columns else _TILE_ELEMENTS

    def create_grid(self, parameter_shape: tuple[int, ...]) -> TileGrid:
        width = min(self.tiling.extents[-1].compute_length(parameter_shape), self.tile_columns)
        max_rows = 256 * (max(LANE_COUNT // width, 1) if self.packs_rows else 1)
        min_rows = 64 * _TILE_COLUMNS // max(width, _TILE_COLUMNS)
        # Enough rows that partial results are few, and few enough that a float32 sum is accurate.
        tile_rows = min(max(_TILE_ELEMENTS // width, min_rows), max_rows)
        return self.tiling.create_grid(parameter_shape, tile_rows, self.tile_columns)


def _can_pack_rows(kernel: Kernel, tiling: Tiling, compute_dtype: DType) -> bool:
    """Rows must be consecutive in memory, and so must the indices of their random numbers."""
    indexed_nodes = (node for node in kernel.collect_body() if node.op.kind is OpKind.INDEXED)
    broadcast_buffers = [
        buffer for node, buffer in kernel.loads.items() if not all(tiling.get_axis_mask(node))
    ]
    return (
        tiling.row_axis == tiling.column_axis - 1
        and not kernel.has_aligned_rows
        and all(all(tiling.get_axis_mask(node)) for node in indexed_nodes)
        and all(buffer.dtype is compute_dtype for buffer in broadcast_buffers)
        and len(broadcast_buffers) <= MAX_BROADCAST_LOADS
    )


def format_partial_key(kernel_layout: KernelLayout, reduction_index: int) -> str:
    """Return the key of the buffer that holds a reduction's partial results."""
    return f"partial:{kernel_layout.function_name}:{reduction_index}"


class ArgumentLayout:
    """The indices in the tables of the C struct `Parameter`, for the emitter and the launcher."""

    def __init__(self, plan: Plan) -> None:
        program = plan.program
        self.kernels: dict[Kernel, KernelLayout] = {}
        self.length_nodes = program.get_leaves(Op.LENGTH, Op.LAYER)
        self.rounds_stochastically = any(node.op is Op.STOCHASTIC_ROUND for node in program.body)
        """If so, the lengths are followed by the offset of the indices that select random bits."""
        offset = len(self.length_nodes) + self.rounds_stochastically
        for index, kernel in enumerate(plan.get_kernels()):
            tiling = Tiling(kernel)
            packs_rows = _can_pack_rows(kernel, tiling, program.compute_dtype)
            reduced_axes = set(map(tiling.get_reduced_axis, kernel.reductions))
            reduces_columns = not reduced_axes <= {None, tiling.column_axis}
            self.kernels[kernel] = KernelLayout(
                f"kernel{index}", tiling, offset, packs_rows, reduces_columns
            )
            offset += tiling.layout_length + 3 * len(kernel.reductions)
        self.phases: dict[int, list[Stage]] = defaultdict(list)
        for stage in plan.stages:
            self.phases[stage.phase].append(stage)
        self.buffers = {
            buffer.key: buffer
            for stage in plan.stages
            for buffer in get_read_buffers(stage) + get_written_buffers(stage)
        }
        self.vector_keys = [leaf.key for leaf in program.state_nodes if not leaf.is_tensor]
        """The counters and scalar states, each a vector with one slot for each parameter."""
        partial_keys = [
            format_partial_key(kernel_layout, index)
            for kernel, kernel_layout in self.kernels.items()
            for index in range(len(kernel.reductions))
        ]
        pointer_keys = [*self.buffers, *self.vector_keys, *partial_keys]
        self.pointer_indices = {key: index for index, key in enumerate(pointer_keys)}
        scalars = [
            node for node in program.body if not node.is_tensor and node.op is not Op.CONSTANT
        ]
        self.scalar_indices = {node: index for index, node in enumerate(scalars)}
        arguments = [node for node in scalars if node.op in (Op.ARGUMENT, Op.SCHEDULED, Op.INPUT)]
        self.argument_nodes = sorted(arguments, key=lambda node: node.op is not Op.ARGUMENT)

    def list_arguments(self, values: Mapping[str, float]) -> list[float]:
        """Return a group's `arguments` table, with 0 for each scalar that changes at every step."""
        return [
            values[node.label] if node.op is Op.ARGUMENT else 0.0 for node in self.argument_nodes
        ]

    def list_step_scalars(self) -> list[tuple[int, str]]:
        """Return the index in `arguments`, and the key, of each schedule and scalar input."""
        return [
            (index, node.key)
            for index, node in enumerate(self.argument_nodes)
            if node.op is not Op.ARGUMENT
        ]

    def list_kernels(self, phase: int) -> list[Kernel]:
        return [stage for stage in self.phases[phase] if isinstance(stage, Kernel)]

    def compute_layout_row(self, parameter_shape: tuple[int, ...]) -> list[int]:
        """Return the lengths that the rule reads, then each kernel's grid and partial shapes."""
        row = [node.extent.compute_length(parameter_shape) for node in self.length_nodes]
        row += [0] * self.rounds_stochastically
        for kernel, kernel_layout in self.kernels.items():
            grid = kernel_layout.create_grid(parameter_shape)
            row += grid.get_layout()
            for reduction in kernel.reductions:
                row += grid.get_partials_shape(kernel_layout.tiling.get_reduced_axis(reduction))
        return row

    def format_pointer(self, key: str, dtype: Storage) -> str:
        return f"(({C_TYPES[dtype]} *)parameter->buffers[{self.pointer_indices[key]}])"

    def format_scalar(self, node: Node) -> str:
        if node.op is Op.CONSTANT:
            return format_literal(node.value, "double")
        return f"parameter->scalars[{self.scalar_indices[node]}]"


@functools.lru_cache(maxsize=256)
def get_argument_layout(plan: Plan) -> ArgumentLayout:
    return ArgumentLayout(plan)
