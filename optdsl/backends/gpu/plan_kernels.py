"""The GPU kernels of one plan, and the number of parameters that fit in one launch."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from optdsl.backends.gpu.dialects import GpuDialect
from optdsl.backends.gpu.scalar_kernel import ScalarKernel, emit_scalar_kernel
from optdsl.backends.gpu.scalar_plan import ScalarPlan
from optdsl.backends.gpu.tile_emitter import emit_tile_kernel
from optdsl.backends.gpu.tile_kernel import TileKernel
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op
from optdsl.ir.plan import Buffer, Kernel, Plan, Reduction, get_read_buffers
from optdsl.ir.types import ONE, DType, Extent, Type

PARTIALS_KEY = "partials"
"""The key of the input of a finishing kernel."""

_MAX_SPAN_BATCHES = 24
_FINISHING_PROGRAM = Program("finish", DType.FLOAT32, (), (), (), {})


class PlanKernels:
    def __init__(self, plan: Plan, dialect: GpuDialect) -> None:
        if plan.program.compute_dtype is not DType.FLOAT32:
            raise UnavailableError(f"the `{dialect.name}` backend has no float64")
        self.plan, self.dialect, self.scalar_plan = plan, dialect, ScalarPlan(plan, dialect)
        buffers = [buffer for stage in plan.stages for buffer in get_read_buffers(stage)]
        self.temporary_keys = {buffer.key for buffer in buffers if buffer.is_temporary}
        self.state_keys = {leaf.key for leaf in plan.program.state_nodes if leaf.is_tensor}
        self._tile_kernels: dict[object, TileKernel] = {}
        self.packed_slots = self._count_slots(dialect.pack_size, self.state_keys)
        self.unpacked_slots = self._count_slots(dialect.unpacked_slots, set())
        kernels = {
            phase: ScalarKernel(
                plan.program, stage, _MAX_SPAN_BATCHES, self.scalar_plan.constant_columns
            )
            for phase, stage in self.scalar_plan.stages.items()
        }
        counts = [kernel.count_batches(dialect.max_buffers) for kernel in kernels.values()]
        self.span_batches = min(counts, default=_MAX_SPAN_BATCHES)
        """The number of batches whose reductions one scalar kernel finishes."""
        if min(self.unpacked_slots, self.span_batches) < 1:
            raise UnavailableError(
                f"one kernel of `{plan.program.name}` needs more than {dialect.title}'s"
                f" {dialect.max_buffers} buffers"
            )
        self.scalar_kernels = {
            phase: replace(kernel, batch_count=self.span_batches)
            for phase, kernel in kernels.items()
        }

    def _count_slots(self, limit: int, pooled_keys: set[str]) -> int:
        keys = frozenset(pooled_keys | self.temporary_keys)
        kernels = (
            TileKernel(self.plan.program, stage, limit, keys, self.dialect.writes_in_place)
            for stage in self.plan.get_kernels()
        )
        return min((k.count_slots(self.dialect.max_buffers) for k in kernels), default=limit)

    def get_tile_kernel(
        self, stage: Kernel, outcomes: Mapping[Node, bool], pooled_keys: set[str], slot_count: int
    ) -> TileKernel:
        """Return the kernel for what remains of `stage` when conditions have these `outcomes`."""
        loaded_keys = frozenset(b.key for b in stage.loads.values() if b.key in pooled_keys)
        key = (stage, frozenset(outcomes.items()), loaded_keys, slot_count)
        if key not in self._tile_kernels:
            self._tile_kernels[key] = TileKernel(
                self.plan.program,
                stage.specialize_branches(outcomes),
                slot_count,
                loaded_keys,
                self.dialect.writes_in_place,
                self.scalar_plan.constant_columns,
                self.scalar_plan.get_columns(stage.phase),
            )
        return self._tile_kernels[key]

    def list_packed_kernels(self) -> Iterator[TileKernel | ScalarKernel]:
        """Yield the kernels that update a pack when no condition is known, in order."""
        pooled_keys = self.state_keys | self.temporary_keys
        for phase in range(self.plan.last_phase + 1):
            if phase in self.scalar_kernels:
                yield self.scalar_kernels[phase]
            for stage in (stage for stage in self.plan.get_kernels() if stage.phase == phase):
                kernel = self.get_tile_kernel(stage, {}, pooled_keys, self.packed_slots)
                if kernel.stage.roots:
                    yield kernel
                pooled_keys |= {store.buffer.key for store in kernel.stage.stores}
                for reduction in kernel.axis_reductions:
                    yield get_finishing_kernel(kernel, reduction, self.dialect)


def get_finishing_kernel(
    kernel: TileKernel, reduction: Reduction, dialect: GpuDialect
) -> TileKernel:
    """Return the kernel that combines the partial results of a reduction over an axis.

    Its axes are those of `TileGrid.get_partials_shape`, without the last if that is always 1.
    """
    rank = 2 if kernel.tiling.get_reduced_axis(reduction) == kernel.tiling.column_axis else 3
    return _create_finishing_kernel(
        reduction.node.op, rank, max(dialect.pack_size, dialect.unpacked_slots)
    )


@functools.cache
def _create_finishing_kernel(op: Op, rank: int, slot_count: int) -> TileKernel:
    shape = tuple(Extent(axes=(axis,)) for axis in range(rank))
    reduced_shape = (shape[0], ONE, *shape[2:])
    partials = Node(Op.INPUT, type=Type(shape))
    result = Node(op, (partials,), Type(reduced_shape), axis=1)
    reduction = Reduction(result, partials, Buffer("result", reduced_shape, DType.FLOAT32, True))
    loads = {partials: Buffer(PARTIALS_KEY, shape, DType.FLOAT32, True)}
    stage = Kernel(0, shape, loads, (), (reduction,))
    return TileKernel(_FINISHING_PROGRAM, stage, slot_count, frozenset({PARTIALS_KEY}))


@functools.lru_cache(maxsize=256)
def get_plan_kernels(plan: Plan, dialect: GpuDialect) -> PlanKernels:
    """Raises `UnavailableError` if the dialect cannot run the plan."""
    return PlanKernels(plan, dialect)


def emit_source(plan: Plan, dialect: GpuDialect) -> str:
    """Return the text of each kernel that updates a pack. Each is compiled separately."""
    parts = []
    for index, kernel in enumerate(
        dict.fromkeys(get_plan_kernels(plan, dialect).list_packed_kernels())
    ):
        if isinstance(kernel, ScalarKernel):
            description, source = "scalars", emit_scalar_kernel(kernel, dialect)
        else:
            is_finishing = kernel.program is _FINISHING_PROGRAM
            description = "partial results" if is_finishing else "tensor elements"
            source = emit_tile_kernel(kernel, dialect)
        parts += [f"// Kernel {index}, over {description}. Generated by optdsl."]
        parts += [dialect.format_kernel(source)]
    return "\n".join(parts) or "// This rule has no tensor work, and so no kernel.\n"
