"""Emits the C statements that process one tile of a kernel.

The innermost loop covers a vector block of `LANE_COUNT` elements, for the compiler to vectorize.
"""

from collections.abc import Iterator

from optdsl.backends.c_family.codecs import (
    BLOCK_CODECS,
    format_block_pointer,
    format_codec_call,
    format_element_load,
)
from optdsl.backends.c_family.operators import emit_block
from optdsl.backends.c_family.tile_emitter import (
    TileEmitter,
    create_pointer_names,
)
from optdsl.backends.c_family.tiling import AxisMask
from optdsl.backends.native.argument_layout import (
    C_TYPES,
    LANE_COUNT,
    ArgumentLayout,
    format_partial_key,
)
from optdsl.backends.native.strength_reduction import find_specialized_template
from optdsl.ir.nodes import Node
from optdsl.ir.ops import Op
from optdsl.ir.plan import Buffer, Kernel, Plan, Reduction, Store
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import DType

_FOR_ACTIVE_LANES = "for (int lane = 0; lane < width; lane++)"
_FOR_ALL_LANES = f"for (int lane = 0; lane < {LANE_COUNT}; lane++)"
# Each doubles the kernel's source, and so its compile time.
_MAX_UNSWITCHED_CONDITIONS = 3
# Each takes 1 KiB of a thread's stack. Further random samples are generated inside the lane loop.
_MAX_RANDOM_BLOCKS = 8
# About the number of bytes that one core can have in flight. A kernel's tensors share it.
_PREFETCH_BYTES = 8192


def _emit_lane_loop(body: list[str]) -> list[str]:
    column = "const int64_t column = first_column + block_start + lane;"
    return ["OD_INDEPENDENT", *emit_block(_FOR_ACTIVE_LANES, [column, *body])]


def _format_first_lane_offset(offset: str) -> str:
    return offset.replace("column", "first_column + block_start")


class NativeTileEmitter(TileEmitter):
    """Processes each row of a tile in vector blocks."""

    index_type = "int64_t"
    contiguous_length = "columns"
    """An expression for the number of consecutive elements that are split into vector blocks."""

    def __init__(self, plan: Plan, layout: ArgumentLayout, kernel: Kernel) -> None:
        self._layout, self._kernel_layout = layout, layout.kernels[kernel]
        float_type = C_TYPES[plan.program.compute_dtype]
        super().__init__(plan.program, kernel, float_type, self._kernel_layout.tile_columns)
        buffers = [*kernel.loads.values(), *(store.buffer for store in kernel.stores)]
        self._buffers = {buffer.key: buffer for buffer in buffers}
        names = create_pointer_names(list(self._buffers))
        self._pointers = dict(zip(self._buffers, names, strict=True))
        self._random_blocks: dict[Node, str] = {}
        """The array that holds a vector block of each random sample."""
        self._full_offset = self.format_offset((True,) * self.tiling.rank)

    def emit_function_body(self) -> list[str]:
        layout, kernel = self._layout, self.kernel
        offset = self._kernel_layout.layout_offset
        lines = [f"const int64_t *layout = parameter->layout + {offset};"]
        for key, buffer in self._buffers.items():
            lines.append(self._emit_pointer(C_TYPES[buffer.dtype], self._pointers[key], key))
        for index in range(len(kernel.reductions)):
            key = format_partial_key(self._kernel_layout, index)
            lines.append(self._emit_pointer(self.float_type, f"partial{index}", key))
        if any(node.is_random for node in kernel.collect_body()):
            lines.append(
                "const uint rng_key0 = parameter->rng_key0, rng_key1 = parameter->rng_key1;"
            )
        if any(node.op is Op.STOCHASTIC_ROUND for node in kernel.collect_body()):
            lines.append(
                f"const uint rounding_offset = parameter->layout[{len(layout.length_nodes)}];"
            )
        sources = {node: layout.format_scalar(node) for node in kernel.collect_scalar_inputs()}
        lines += self.emit_scalars(kernel, sources)
        lines += self.emit_tile_bounds()
        return lines + list(self._emit_unswitched_loops(kernel, {}))

    def _emit_pointer(self, c_type: str, name: str, key: str) -> str:
        return f"{c_type} *{name} = parameter->buffers[{self._layout.pointer_indices[key]}];"

    def _emit_unswitched_loops(self, kernel: Kernel, outcomes: dict[Node, bool]) -> Iterator[str]:
        """Branch outside the loop nest, so that the branch not taken causes no memory traffic."""
        if not kernel.roots:
            return
        conditions = [node for node in kernel.collect_conditions() if node not in outcomes]
        if not conditions or len(outcomes) == _MAX_UNSWITCHED_CONDITIONS:
            self._random_blocks = {}
            yield from self.emit_loop_nest(kernel)
            return
        condition = self._layout.format_scalar(conditions[0])
        for outcome, header in ((True, f"if ({condition})"), (False, "else")):
            extended = {**outcomes, conditions[0]: outcome}
            branch = self._emit_unswitched_loops(kernel.specialize_branches(extended), extended)
            yield from emit_block(header, list(branch))

    def format_load(self, buffer: Buffer, offset: str) -> str:
        pointer = self._pointers[buffer.key]
        if isinstance(buffer.dtype, StorageFormat):
            if self.tiling.is_block_aligned and offset == self._full_offset:
                return f"od_from_bfloat16({pointer}_bits[lane])"
            return format_element_load(buffer.dtype, pointer, offset)
        element = f"{pointer}[{offset}]"
        return f"od_from_{buffer.dtype}({element})" if buffer.dtype.itemsize == 2 else element

    def emit_store(self, store: Store, offset: str) -> str:
        pointer, value = self._pointers[store.buffer.key], self.variables[store.value]
        if isinstance(storage := store.buffer.dtype, StorageFormat):
            return f"{pointer}_quantized[lane] = {self.format_quantization(store, storage)};"
        if store.value.rounding_target is DType.BFLOAT16:
            value = f"od_to_bits({value}) >> 16"
        elif store.buffer.dtype.itemsize == 2:
            value = f"od_to_{store.buffer.dtype}({value})"
        return f"{pointer}[{offset}] = {value};"

    def emit_node(self, node: Node) -> str:
        variables, blocks = self.variables, self._random_blocks
        has_block = node.op is Op.UNIFORM or (node.op is Op.NORMAL and self.float_type == "float")
        has_block = has_block and self.tiling.is_contiguous(self.tiling.get_axis_mask(node))
        if has_block and len(blocks) < _MAX_RANDOM_BLOCKS:
            blocks[node] = f"samples{len(blocks)}"
            return variables.emit_declaration(node, f"{blocks[node]}[lane]")
        if self.float_type == "float" and (template := find_specialized_template(node)):
            operands = (variables[operand] for operand in node.operands)
            return variables.emit_declaration(node, template.format(*operands))
        return super().emit_node(node)

    def format_element_index(self, mask: AxisMask) -> str:
        if not self.tiling.is_contiguous(mask):
            return self.format_offset(mask)
        # 32-bit arithmetic, so that a vector of indices is no wider than a vector of floats.
        return f"{self._format_first_index(mask)} + (uint)lane"

    def format_rounding_index(self, mask: AxisMask) -> str:
        return f"rounding_offset + {self.format_element_index(mask)}"

    def _format_first_index(self, mask: AxisMask) -> str:
        return f"(uint)({_format_first_lane_offset(self.format_offset(mask))})"

    def emit_column_loop(self, kernel: Kernel, body: list[str]) -> list[str]:
        length = self.contiguous_length
        remaining = f"{length} - block_start"
        lines = [
            f"const int width = {remaining} < {LANE_COUNT} ? {remaining} : {LANE_COUNT};",
            *self._emit_prefetches(kernel),
            *self._emit_block_decoding(kernel),
            *self._emit_random_blocks(),
            *self.emit_block_prologue(kernel),
        ]
        encoding = []
        for store in kernel.stores:
            if isinstance(storage := store.buffer.dtype, StorageFormat):
                pointer = self._pointers[store.buffer.key]
                block, values = self._format_block_pointer(storage, pointer), f"{pointer}_quantized"
                lines.append(f"{BLOCK_CODECS[storage].quantized_type} {values}[{LANE_COUNT}];")
                call = format_codec_call(storage, "od_encode_{}_block", block, values, "width")
                encoding += self.emit_block_store(kernel, store, call)
        lines += [*_emit_lane_loop(body), *encoding]
        header = (
            f"for (int64_t block_start = 0; block_start < {length}; block_start += {LANE_COUNT})"
        )
        return emit_block(header, lines)

    def emit_block_prologue(self, kernel: Kernel) -> list[str]:
        """Return a subclass's statements that precede the lane loop of each vector block."""
        return []

    def _format_block_pointer(self, storage: StorageFormat, pointer: str) -> str:
        return format_block_pointer(storage, pointer, _format_first_lane_offset(self._full_offset))

    def _list_full_loads(self, kernel: Kernel) -> list[Buffer]:
        """Return the loaded buffers that are not broadcast."""
        return [x for node, x in kernel.loads.items() if all(self.tiling.get_axis_mask(node))]

    def _emit_prefetches(self, kernel: Kernel) -> Iterator[str]:
        """In a loop with much arithmetic, the CPU issues too few loads to saturate memory."""
        buffers = [x for x in self._list_full_loads(kernel) if isinstance(x.dtype, DType)]
        offset = _format_first_lane_offset(self._full_offset)
        for buffer in buffers:
            distance, size = _PREFETCH_BYTES // len(buffers), LANE_COUNT * buffer.dtype.itemsize
            yield f"od_prefetch({self._pointers[buffer.key]} + {offset}, {distance}, {size});"

    def _emit_random_blocks(self) -> Iterator[str]:
        for node, samples in self._random_blocks.items():
            counter = self.variables[node.operands[0]]
            key = f"rng_key0 ^ 0x{node.site_hash:08X}u, rng_key1, (uint){counter}"
            index = self._format_first_index(self.tiling.get_axis_mask(node))
            yield f"_Alignas(64) float {samples}[{2 * LANE_COUNT}];"
            yield f"od_sample_{node.op}_block({key}, {index}, width, {samples});"

    def _emit_block_decoding(self, kernel: Kernel) -> Iterator[str]:
        """In an aligned tiling, each vector block is exactly one quantized block."""
        for buffer in dict.fromkeys(self._list_full_loads(kernel)):
            if isinstance(storage := buffer.dtype, StorageFormat) and self.tiling.is_block_aligned:
                pointer = self._pointers[buffer.key]
                block, bits = self._format_block_pointer(storage, pointer), f"{pointer}_bits"
                yield f"ushort {bits}[{LANE_COUNT}];"
                yield f"{format_codec_call(storage, 'od_decode_{}_block', bits, block)};"

    def format_lane_array(self, reduction: Reduction) -> str:
        """Return the name of the array that has an accumulator for each lane."""
        return f"lanes{self.reduction_indices[reduction.node]}"

    def emit_reduction_start(self, reduction: Reduction) -> list[str]:
        if not self.is_column_reduction(reduction):
            return self.emit_lane_array(reduction)
        header = "for (int64_t column = first_column; column < first_column + columns; column++)"
        partial, identity = self.format_partial(reduction), self.format_identity(reduction)
        return emit_block(header, [f"{partial} = {identity};"])

    def emit_lane_array(self, reduction: Reduction) -> list[str]:
        lanes = self.format_lane_array(reduction)
        return [
            f"{self.float_type} {lanes}[{LANE_COUNT}];",
            f"{_FOR_ALL_LANES} {lanes}[lane] = {self.format_identity(reduction)};",
        ]

    def format_accumulator(self, reduction: Reduction) -> str:
        if self.is_column_reduction(reduction):
            return self.format_partial(reduction)
        return f"{self.format_lane_array(reduction)}[lane]"

    def emit_reduction_end(self, reduction: Reduction) -> list[str]:
        if self.is_column_reduction(reduction):
            return []
        lanes = self.format_lane_array(reduction)
        combine = self.emit_combine(reduction, f"{lanes}[lane]", f"{lanes}[lane + half]")
        tree_level = emit_block("for (int lane = 0; lane < half; lane++)", [combine])
        tree = emit_block(f"for (int half = {LANE_COUNT // 2}; half > 0; half /= 2)", tree_level)
        pragma = ['_Pragma("GCC unroll 7")'] if self.is_row_reduction(reduction) else []
        return [*pragma, *tree, f"{self.format_partial(reduction)} = {lanes}[0];"]
