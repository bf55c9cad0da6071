"""Generates the source of a `TileKernel`.

Each thread processes four consecutive elements at a time. An aligned tile without a ragged edge
uses vector loads and stores. Other tiles use scalar accesses to the same elements, so that
alignment never changes a result.
"""

import functools
from dataclasses import replace

from optdsl.backends.c_family.codecs import format_codec_call, format_element_load
from optdsl.backends.c_family.operators import emit_block
from optdsl.backends.c_family.tile_emitter import (
    TileEmitter,
    create_pointer_names,
)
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
from optdsl.backends.gpu.tile_kernel import ROW_HEADER, VECTOR_SIZE, WARP_ELEMENTS, TileKernel
from optdsl.backends.gpu.variables import GpuVariableTable
from optdsl.ir.nodes import Node
from optdsl.ir.ops import BindingTime
from optdsl.ir.plan import Buffer, Kernel, Reduction, Store
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import DType

_ELEMENT_COUNT = "od_count_elements(vector_start, first_column + columns)"


@functools.lru_cache(maxsize=1024)
def emit_tile_kernel(kernel: TileKernel, dialect: GpuDialect) -> KernelSource:
    """Arguments are numbered, because MLX adds parameters for certain names found in the body."""
    candidates = {
        f"in{index}": [
            KernelArgument(f"in{index}x{slot}", _get_element_type(buffer))
            for slot in range(1 if buffer.key in kernel.pooled_keys else kernel.slot_count)
        ]
        for index, buffer in enumerate(kernel.operands)
    }
    tables = [
        KernelArgument("layout", "uint"),
        *(KernelArgument(name, "float") for name in kernel.tables),
    ]
    types = [_get_element_type(store.buffer) for store in kernel.stage.stores]
    types += ["float"] * (kernel.output_count - len(types))
    outputs = [
        KernelArgument(f"out{index}", element_type) for index, element_type in enumerate(types)
    ]
    per_slot = {name: arguments for name, arguments in candidates.items() if len(arguments) > 1}
    selected = [name if name in per_slot else slots[0].name for name, slots in candidates.items()]
    pointers = [
        _cast_pointer(name, slots[0], "const ")
        for name, slots, _ in zip(selected, candidates.values(), kernel.loads, strict=False)
    ]
    operand_indices = {buffer.key: index for index, buffer in enumerate(kernel.operands)}
    overwritten = {
        outputs[index]: operand_indices[store.buffer.key]
        for index, store in enumerate(kernel.stage.stores)
        if store.buffer in kernel.in_place_stores
    }
    pointers += [
        selected[overwritten[output]]
        if output in overwritten
        else _cast_pointer(output.name, output, "")
        for output in outputs
    ]
    row_length = len(ROW_HEADER) + kernel.offset_count + kernel.tiling.layout_length
    row = f"layout + {kernel.slot_count}u + slot * {row_length}u"
    arguments = [*pointers, row, *kernel.tables, "warp", "lane"]
    call = f"od_run_tile({format_list([*arguments, 'attempt == 0u'], ' ' * 8)})"
    body = [
        f"if (warp >= layout[{kernel.slot_count - 1}]) return;",
        *_format_slot_search(kernel.slot_count),
        *format_slot_selection("slot", per_slot),
        "#pragma unroll",
        *emit_block("for (uint attempt = 0u; attempt < 2u; attempt++)", [f"if ({call}) return;"]),
    ]
    inputs = [*(argument for arguments in candidates.values() for argument in arguments), *tables]
    source = dialect.assemble_source(
        _WarpTileEmitter(kernel).format_function(),
        body,
        inputs,
        [output for output in outputs if output not in overwritten],
    )
    names = (slot.name for index in overwritten.values() for slot in candidates[f"in{index}"])
    return replace(source, overwritten_inputs=frozenset(names))


def _format_slot_search(slot_count: int) -> list[str]:
    """Find the first `slot` whose tiles end after `warp`, by binary search in the layout table."""
    lines = ["uint slot = 0u;"]
    while slot_count > 1:
        half = slot_count // 2
        lines.append(f"slot += warp >= layout[slot + {half - 1}u] ? {half}u : 0u;")
        slot_count -= half
    return lines


def _get_element_type(buffer: Buffer) -> str:
    return ELEMENT_TYPES[buffer.dtype.array_dtype]


def _cast_pointer(name: str, argument: KernelArgument, qualifier: str) -> str:
    """MLX declares 16-bit floats with Metal's own types, and kernels read their bits."""
    is_16_bit = argument.element_type == "ushort"
    return f"reinterpret_cast<{qualifier}device ushort*>({name})" if is_16_bit else name


def _format_vector_loop(lines: list[str], count: str = "count") -> list[str]:
    guarded = emit_block(f"if (k < {count})", ["const uint column = vector_start + k;", *lines])
    return ["#pragma unroll", *emit_block(f"for (uint k = 0u; k < {VECTOR_SIZE}u; k++)", guarded)]


class _WarpTileEmitter(TileEmitter):
    variable_table_type = GpuVariableTable
    index_type = "uint"

    def __init__(self, kernel: TileKernel) -> None:
        super().__init__(kernel.program, kernel.stage, "float", WARP_ELEMENTS)
        self.tile_kernel, self.column_span = kernel, "column_span"
        buffers = [*kernel.loads, *(store.buffer for store in kernel.stage.stores)]
        self.pointers = dict(
            zip(buffers, create_pointer_names([b.key for b in buffers]), strict=True)
        )
        self.vector_loads: dict[Buffer, str] = {}
        """The index of the first of the four elements that a thread loads from each buffer."""

    def format_function(self) -> list[str]:
        kernel, stage = self.tile_kernel, self.kernel
        stores = [store.buffer for store in stage.stores]
        partials = [
            f"partial{self.reduction_indices[reduction.node]}"
            for reduction in kernel.axis_reductions
        ]
        partials += ["partials"] * bool(kernel.scalar_reductions)
        parameters = [
            *(f"const device {_get_element_type(b)}* {self.pointers[b]}" for b in kernel.loads),
            *(f"device {_get_element_type(b)}* {self.pointers[b]}" for b in stores),
            *(f"device float* {name}" for name in partials),
            "const device uint* layout",
            *(f"const device float* {name}" for name in kernel.tables),
            *("uint warp", "uint lane", "bool is_full"),
        ]
        scalars = self.emit_scalars(
            stage, {node: self._format_scalar_load(node) for node in stage.collect_scalar_inputs()}
        )
        loop = self.emit_loop_nest(stage)
        statements = [*self._format_position(), *scalars, *loop, *self._format_padding()]
        text = "\n".join(["first_tile", *statements])
        lines = [
            f"const uint {name} = layout[{index}];"
            for index, name in enumerate(ROW_HEADER)
            if name in text
        ]
        pooled = [*(self.pointers[buffer] for buffer in kernel.pooled_loads + stores), *partials]
        lines += [f"{name} += layout[{i}];" for i, name in enumerate(pooled, len(ROW_HEADER))]
        lines += [f"layout += {len(ROW_HEADER) + len(pooled)};", *statements, "return true;"]
        return [
            "// Returns false, with no effect, if `is_full` is set but the tile is not full.",
            *emit_block(f"OD_INLINE bool od_run_tile({format_list(parameters)})", lines),
        ]

    def _format_position(self) -> list[str]:
        tiling, stage = self.tiling, self.kernel
        lines = ["const uint tile_index = warp - first_tile;", *self.emit_tile_bounds()]
        if tiling.row_axis is None:
            conditions = [f"columns % {WARP_ELEMENTS}u == 0u"]
        else:
            lines += [
                "const uint row_lanes = 1u << lane_shift, row_lane = lane & (row_lanes - 1u);",
                f"const uint warp_rows = {WARP_SIZE}u >> lane_shift;",
                f"const uint vector_start = first_column + row_lane * {VECTOR_SIZE}u;",
                f"const uint vector_count = {_ELEMENT_COUNT};",
            ]
            conditions = [
                f"columns == row_lanes * {VECTOR_SIZE}u",
                "(rows & (warp_rows - 1u)) == 0u",
                f"length{tiling.column_axis} % {VECTOR_SIZE}u == 0u",
            ]
        vectors = [*self.vector_loads, *(store.buffer for store in stage.stores)]
        conditions += [f"od_is_aligned({self.pointers[buffer]})" for buffer in vectors]
        return [*lines, f"if (is_full && !({' && '.join(conditions)})) return false;"]

    def _format_padding(self) -> list[str]:
        if (buffer := self.tile_kernel.parameter_store) is None:
            return []
        size = " * ".join(f"length{axis}" for axis in range(self.tiling.rank))
        loop = (
            f"for (uint index = lane; tile_index == 0u && index < padding; index += {WARP_SIZE}u)"
        )
        return emit_block(loop, [f"{self.pointers[buffer]}[{size} + index] = 0;"])

    def _format_scalar_load(self, node: Node) -> str:
        if node.binding_time <= BindingTime.ATTRIBUTE:
            columns = self.tile_kernel.constant_columns
            value = f"constants[constants_row * {len(columns)}u + {columns.index(node)}u]"
        else:
            column = self.tile_kernel.scalar_columns.index(node)
            value = f"scalars[{column}u * scalars_stride + scalars_row]"
        return f"{value} != 0.0f" if node.type.is_boolean else value

    def format_load(self, buffer: Buffer, offset: str) -> str:
        pointer = self.pointers[buffer]
        is_vector = offset.endswith("column")
        # Only in an aligned tiling do four elements always lie in one block.
        is_block_load = is_vector and self.tiling.is_block_aligned
        if isinstance(buffer.dtype, StorageFormat) and not is_block_load:
            return format_element_load(buffer.dtype, pointer, offset)
        if is_vector:
            self.vector_loads[buffer] = offset.replace("column", "vector_start")
        element = f"{pointer}_values[k]" if is_vector else f"{pointer}[{offset}]"
        is_float = buffer.dtype is DType.FLOAT32 or isinstance(buffer.dtype, StorageFormat)
        return element if is_float else f"od_from_{buffer.dtype}({element})"

    def emit_store(self, store: Store, offset: str) -> str:
        value, dtype = self.variables[store.value], store.buffer.dtype
        if isinstance(dtype, StorageFormat):
            value = self.format_quantization(store, dtype)
        elif dtype is DType.BFLOAT16 and store.value.rounding_target is dtype:
            value = f"(ushort)(od_to_bits({value}) >> 16)"
        elif dtype is not DType.FLOAT32:
            value = f"od_to_{dtype}({value})"
        return f"{self.pointers[store.buffer]}_values[k] = {value};"

    def emit_column_loop(self, kernel: Kernel, body: list[str]) -> list[str]:
        before, after = [], []
        for buffer, start in self.vector_loads.items():
            pointer = self.pointers[buffer]
            if isinstance(buffer.dtype, StorageFormat):
                arguments = f"{pointer}_values", pointer, start, "is_full"
                before.append(f"float {pointer}_values[{VECTOR_SIZE}];")
                before.append(f"{format_codec_call(buffer.dtype, 'od_load_{}', *arguments)};")
            else:
                before.append(f"{_get_element_type(buffer)} {pointer}_values[{VECTOR_SIZE}];")
                before.append(f"od_load({pointer}_values, {pointer} + ({start}), count, is_full);")
        start = self.format_offset((True,) * self.tiling.rank).replace("column", "vector_start")
        for store in kernel.stores:
            pointer = self.pointers[buffer := store.buffer]
            values = f"{pointer}_values"
            if isinstance(buffer.dtype, StorageFormat):
                before.append(f"uint {values}[{VECTOR_SIZE}] = {{0}};")
                after += self._emit_quantized_store(store, buffer.dtype, start)
            else:
                before.append(f"{_get_element_type(buffer)} {values}[{VECTOR_SIZE}] = {{0}};")
                after.append(f"od_store({values}, {pointer} + ({start}), count, is_full);")
        lines = [*before, *_format_vector_loop(body), *after]
        if self.tiling.row_axis is not None:
            count = f"is_full ? {VECTOR_SIZE}u : is_active ? vector_count : 0u"
            return [f"const uint count = {count};", *lines]
        position = [
            f"const uint vector_start = first_column + processed + lane * {VECTOR_SIZE}u;",
            f"const uint count = is_full ? {VECTOR_SIZE}u : {_ELEMENT_COUNT};",
        ]
        loop = f"for (uint processed = 0u; processed < columns; processed += {WARP_ELEMENTS}u)"
        return emit_block(loop, [*position, *lines])

    def _emit_quantized_store(self, store: Store, storage: StorageFormat, start: str) -> list[str]:
        pointer, key = self.pointers[store.buffer], store.buffer.key
        arguments = f"{pointer}_values", pointer, start, "is_full"
        source = next((self.pointers[x] for x in self.tile_kernel.loads if x.key == key), pointer)
        encoding = format_codec_call(storage, "od_store_{}", *arguments)
        copy = f"od_copy_block({source}, {pointer}, {start}, {storage.block_bytes}u)"
        return self.emit_block_store(self.kernel, store, encoding, copy)

    def emit_row_loop(self, kernel: Kernel, lines: list[str]) -> list[str]:
        position = [
            "const bool is_active = is_full || processed + (lane >> lane_shift) < rows;",
            "const uint row = first_row + processed + (is_active ? lane >> lane_shift : 0u);",
        ]
        return emit_block(
            "for (uint processed = 0u; processed < rows; processed += warp_rows)",
            [*position, *lines],
        )

    def emit_reduction_start(self, reduction: Reduction) -> list[str]:
        identities = ", ".join([self.format_identity(reduction)] * VECTOR_SIZE)
        index = self.reduction_indices[reduction.node]
        return [f"float accumulator{index}[{VECTOR_SIZE}] = {{{identities}}};"]

    def format_accumulator(self, reduction: Reduction) -> str:
        return f"accumulator{self.reduction_indices[reduction.node]}[k]"

    def emit_reduction_end(self, reduction: Reduction) -> list[str]:
        def reduce_lanes(accumulator: str, first: str, end: str) -> list[str]:
            combination = self.emit_combine(reduction, accumulator, "other")
            return format_warp_reduction(accumulator, combination, first, end)

        if self.is_column_reduction(reduction):
            accumulator = self.format_accumulator(reduction)
            tree = reduce_lanes(accumulator, "row_lanes", f"{WARP_SIZE}u")
            store = f"if (lane < row_lanes) {self.format_partial(reduction)} = {accumulator};"
            return [
                "#pragma unroll",
                *emit_block(f"for (uint k = 0u; k < {VECTOR_SIZE}u; k++)", tree),
                *_format_vector_loop([store], "vector_count"),
            ]
        parts = [
            f"accumulator{self.reduction_indices[reduction.node]}[{k}]" for k in range(VECTOR_SIZE)
        ]
        lines = [
            self.emit_combine(reduction, parts[a], parts[b]) for a, b in ((0, 1), (2, 3), (0, 2))
        ]
        end, writer, target = f"{WARP_SIZE}u", "lane == 0u", self.format_partial(reduction)
        if not reduction.buffer:
            rank = self.tiling.rank
            tile_count = " * ".join(f"layout[{1 + rank + axis}]" for axis in range(rank))
            index = self.tile_kernel.scalar_reductions.index(reduction)
            target = f"partials[{index}u * {tile_count} + tile_index]"
        elif self.tiling.row_axis is not None:
            end, writer = "row_lanes", "is_active && row_lane == 0u"
        return [*lines, *reduce_lanes(parts[0], "1u", end), f"if ({writer}) {target} = {parts[0]};"]
