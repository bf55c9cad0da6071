"""Compares each kernel with NumPy on generated inputs, once in a process, before `auto` uses it.

A kernel's source and signature do not depend on the model, so this runs the same kernel as the
update. The inputs fill every slot, and include whole threadgroups of full tiles, ragged and
misaligned tiles, a NaN and an infinity.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from optdsl.arrays.protocol import Array
from optdsl.backends.gpu.dialects import KernelSource
from optdsl.backends.gpu.host_values import evaluate_nodes
from optdsl.backends.gpu.launcher import Launcher
from optdsl.backends.gpu.scalar_kernel import PartialResults, ScalarKernel, ScalarTask
from optdsl.backends.gpu.steps import Launch
from optdsl.backends.gpu.tile_kernel import TileKernel, TileLayout, TileTask
from optdsl.backends.python.dialects import NUMPY
from optdsl.backends.python.module import load_helpers
from optdsl.backends.python.prelude.any_arrays import make_indices, sample_normal, sample_uniform
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.nodes import Node
from optdsl.ir.ops import REDUCTION_COMBINERS, SAMPLE_OPS, Op
from optdsl.ir.storage_format import (
    INT8,
    STORAGE_FORMATS,
    Storage,
    StorageFormat,
    get_rounding_generator,
)
from optdsl.ir.types import DType

# A float32 difference of one ulp can change a low-precision result by one of its own ulps.
_TOLERANCES: dict[Storage, float] = {
    DType.FLOAT16: 4e-3,
    DType.BFLOAT16: 2e-2,
    **dict.fromkeys(STORAGE_FORMATS.values(), 0.15),
}
_FLOAT32_TOLERANCE = 1e-3
_NON_FINITE = {1: math.nan, 2: math.inf}
"""The value that each of these slots has as the last element of its inputs."""

_check_results: dict[KernelSource, bool] = {}


class _CheckCase(NamedTuple):
    warp_count: int
    inputs: list[np.ndarray]
    outputs: list[tuple[int, DType]]
    """The size and the dtype of each."""
    compare_outputs: Callable[[list[np.ndarray]], Iterator[bool]]


def check_launches(launches: Sequence[Launch], launcher: Launcher) -> None:
    """Raise `UnavailableError` unless the kernel of every launch compiles and is correct."""
    pending = {launch.source: launch for launch in launches if launch.source not in _check_results}
    with np.errstate(all="ignore"):
        started = [(launch, *_launch_check(launch, launcher)) for launch in pending.values()]
        for launch, case, outputs in started:
            _check_results[launch.source] = all(
                case.compare_outputs(_read_outputs(launch, outputs, launcher))
            )
    for launch in launches:
        if not _check_results[launch.source]:
            raise UnavailableError(f"{_describe_kernel(launch, launcher)} disagreed with NumPy")


def _describe_kernel(launch: Launch, launcher: Launcher) -> str:
    return f"a {launcher.dialect.title} kernel of `{launch.kernel.program.name}`"


def _launch_check(launch: Launch, launcher: Launcher) -> tuple[_CheckCase, list[Array]]:
    """Return the case, and the outputs followed by the inputs that the kernel overwrites."""
    kernel, random = launch.kernel, np.random.default_rng(0)
    if isinstance(kernel, TileKernel):
        case = _create_tile_case(kernel, random)
    else:
        case = _create_scalar_case(kernel, random)
    shapes = [(size,) for size, _ in case.outputs]
    dtypes = [dtype for _, dtype in case.outputs]
    source, inputs = launch.source, list(map(launcher.upload_array, case.inputs))
    outputs = launcher.launch_kernel(source, case.warp_count, inputs, shapes, dtypes)
    arguments = zip(source.inputs, inputs, strict=True)
    return case, outputs + [x for (name, _), x in arguments if name in source.overwritten_inputs]


def _read_outputs(launch: Launch, outputs: list[Array], launcher: Launcher) -> list[np.ndarray]:
    try:
        return list(map(launcher.download_array, outputs))
    except (RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"{_describe_kernel(launch, launcher)} did not compile or run: {error}"
        ) from error


def _create_tile_case(kernel: TileKernel, random: np.random.Generator) -> _CheckCase:
    stage, tiling, count = kernel.stage, kernel.tiling, kernel.slot_count
    lengths = [_choose_lengths(kernel, slot) for slot in range(count)]
    constants = _sample_scalars(kernel.constant_columns, count, random)
    scalars = _sample_scalars(kernel.scalar_columns, count, random)
    columns = [*kernel.constant_columns, *kernel.scalar_columns]
    values = [
        dict(zip(columns, row, strict=True)) for row in np.concatenate([constants, scalars]).T
    ]

    def get_shape(node: Node, slot: int) -> tuple[int, ...]:
        return tuple(
            n if has_axis else 1
            for n, has_axis in zip(lengths[slot], tiling.get_axis_mask(node), strict=True)
        )

    inputs: list[np.ndarray] = []
    offsets = {}
    for buffer in kernel.operands:
        nodes, parts = [node for node in stage.loads if stage.loads[node] is buffer], []
        for slot in range(count):
            tensor = random.uniform(0.5, 1.5, get_shape(nodes[0], slot) if nodes else lengths[slot])
            tensor.flat[-1] = _NON_FINITE.get(slot, 1.0)
            parts.append(_encode_tensor(tensor, buffer.dtype))
            values[slot] |= dict.fromkeys(
                nodes, _decode_tensor(parts[-1], buffer.dtype, tensor.shape)
            )
        offsets[buffer.key] = np.cumsum([0, *map(len, parts)]).tolist()
        inputs += [np.concatenate(parts)] if buffer.key in kernel.pooled_keys else parts
    tasks = [
        TileTask(lengths[slot], {k: o[slot] for k, o in offsets.items()}, slot, slot, (slot, 7))
        for slot in range(count)
    ]
    nodes = stage.collect_nodes()
    for slot, slot_values in enumerate(values):
        random_key = np.array([[slot], [7]], np.uint32)
        for node in (node for node in stage.collect_body() if node.op in SAMPLE_OPS):
            evaluate_nodes(node.operands, slot_values)
            step = slot_values[node.operands[0]]
            arguments = (random_key, node.site_hash, step, get_shape(node, slot))
            is_normal = node.op is Op.NORMAL
            slot_values[node] = (
                sample_normal(*arguments, np.float32) if is_normal else sample_uniform(*arguments)
            )
        for node in (node for node in stage.collect_body() if node.op is Op.POSITION):
            slot_values[node] = make_indices(get_shape(node, slot))
        for node in nodes:
            evaluate_nodes([node], slot_values)
            if (
                isinstance(storage := node.rounding_target, StorageFormat)
                and node not in stage.loads
            ):
                value = np.broadcast_to(slot_values[node], get_shape(node, slot))
                step = slot_values[node.operands[1]]
                slot_values[node] = _round_tensor(value, storage, random_key, node.site_hash, step)
    layout = kernel.build_layout(tasks, count)
    tables = {"constants": constants.T.ravel(), "scalars": scalars.ravel()}
    return _CheckCase(
        layout.warp_count,
        [*inputs, layout.table, *map(tables.__getitem__, kernel.tables)],
        [(pool.size, pool.dtype) for pool in layout.outputs],
        lambda outputs: _compare_tiles(kernel, layout, values, outputs),
    )


def _choose_lengths(kernel: TileKernel, slot: int) -> tuple[int, ...]:
    tiling = kernel.tiling
    rows, columns = (35, 260) if slot == 0 else (3, 131) if slot == 1 else (8 + slot % 2, 4 + slot)
    if tiling.rank == 1:
        return (4 * 1024 + 131 if slot == 0 else columns,)
    if kernel.stage.has_aligned_rows:
        columns += -columns % INT8.block_size
    row_axis = tiling.rank - 2 if tiling.is_linear else tiling.row_axis
    spans = {row_axis: rows, tiling.column_axis: columns}
    return tuple(spans.get(axis, 2 if axis < 4 else 1) for axis in range(tiling.rank))


def _compare_tiles(
    kernel: TileKernel,
    layout: TileLayout,
    values: list[dict[Node, np.ndarray]],
    outputs: list[np.ndarray],
) -> Iterator[bool]:
    stored_keys = {buffer.key for buffer in kernel.in_place_stores}
    overwritten_keys = [buffer.key for buffer in kernel.operands if buffer.key in stored_keys]
    for slot, grid in enumerate(layout.grids):
        pools = zip(outputs, layout.outputs, strict=False)
        parts = [output[pool.offsets[slot] :] for output, pool in pools]
        slot_inputs = outputs[len(layout.outputs) + slot :: kernel.slot_count]
        overwritten = dict(zip(overwritten_keys, slot_inputs, strict=True))
        for store in kernel.stage.stores:
            storage, key = store.buffer.dtype, store.buffer.key
            expected = _encode_tensor(
                np.broadcast_to(values[slot][store.value], grid.lengths), storage
            )
            actual = overwritten[key] if key in overwritten else parts.pop(0)[: expected.size]
            actual, expected = (
                _decode_tensor(x, storage, grid.lengths) for x in (actual, expected)
            )
            tolerance = _TOLERANCES.get(store.value.rounding_target or storage, _FLOAT32_TOLERANCE)
            yield _is_close(actual, expected, tolerance)
        for reduction in (*kernel.axis_reductions, *kernel.scalar_reductions):
            axis = kernel.tiling.get_reduced_axis(reduction)
            shape = grid.get_partials_shape(axis)
            partials, remaining = np.split(parts.pop(0), [math.prod(shape)])
            parts += [remaining] if axis is None else []
            terms = np.broadcast_to(values[slot][reduction.value], grid.lengths)
            actual = _reduce_values(reduction.node, partials.reshape(shape), 1)
            yield _is_close(actual.ravel(), _reduce_values(reduction.node, terms, axis).ravel())


def _create_scalar_case(kernel: ScalarKernel, random: np.random.Generator) -> _CheckCase:
    stage, count = kernel.stage, max(kernel.batch_count, 5)
    slots, vector_length = 2 * np.arange(count)[::-1] + 1, 2 * count + 40
    constants = _sample_scalars(kernel.constant_columns, count, random)
    previous = _sample_scalars(stage.previous_columns, count, random)
    values = dict(zip(kernel.constant_columns, constants, strict=True))
    values |= {
        n: v for n, v in zip(stage.previous_columns, previous, strict=True) if n in stage.carried
    }
    vectors = {
        key: random.uniform(1, 6, vector_length).astype(dtype)
        for key, dtype in kernel.vectors.items()
    }
    values |= {leaf: vectors[leaf.key][slots] for leaf in stage.list_inputs(Op.COUNT, Op.STATE)}
    shared_values = _sample_scalars(kernel.values, 1, random)
    values |= zip(kernel.values, shared_values, strict=True)
    size = 600 + len(kernel.reductions)
    pools = random.uniform(0.5, 1.5, (len(stage.reducing_kernels), kernel.batch_count, size))
    tasks = []
    for row in range(count):
        ranges = {n: PartialResults(i, 1 if row else 600) for i, n in enumerate(kernel.reductions)}
        tasks.append(ScalarTask(row % kernel.batch_count, row, int(slots[row]), ranges))
        if row < kernel.batch_count:
            pools[:, row, 0] = _NON_FINITE.get(row, 1.0)
    for node, pool in kernel.reductions.items():
        terms = (
            pools[pool, t.batch, t.partials[node].offset :][: t.partials[node].size] for t in tasks
        )
        values[node] = np.array([_reduce_values(node, part, None) for part in terms])
    evaluate_nodes(stage.nodes, values)
    columns = [np.broadcast_to(values[node], count) for node in stage.columns]
    expected = [np.array(columns, np.float32).ravel()] if columns else []
    for store in stage.stores:
        expected.append(vector := vectors[store.target.key].copy())
        vector[slots] = values[store.value] + (vector[slots] if store.target.op is Op.COUNT else 0)
    tables = {"constants": constants.T.ravel(), "scalars": previous.ravel()}
    inputs = [
        *pools.astype(np.float32).reshape(-1, size),
        kernel.build_layout(tasks, vector_length),
    ]
    inputs += [*map(tables.__getitem__, kernel.tables), *vectors.values(), *shared_values]
    return _CheckCase(
        count,
        inputs,
        [(x.size, DType.INT32 if x.dtype == np.int32 else DType.FLOAT32) for x in expected],
        lambda outputs: map(_is_close, outputs, expected),
    )


def _sample_scalars(nodes: Sequence[Node], count: int, random: np.random.Generator) -> np.ndarray:
    """Return `count` values for each node, on which most rules are finite and smooth."""
    values = random.uniform(0.25, 0.75, (len(nodes), count))
    is_counter = np.array([node.op is Op.COUNT for node in nodes], bool)[:, None]
    values = np.where(is_counter, np.floor(8 * values), values)
    is_boolean = np.array([node.type.is_boolean for node in nodes], bool)[:, None]
    return np.where(is_boolean, values > 0.5, values).astype(np.float32)


def _reduce_values(node: Node, values: np.ndarray, axis: int | None) -> np.ndarray:
    ufunc = REDUCTION_COMBINERS[node.op][0].info.fold
    assert isinstance(ufunc, np.ufunc)
    return np.asarray(ufunc.reduce(values.astype(np.float64), axis))


def _call_helper(name: str, *arguments: object) -> np.ndarray:
    """Call a function of the NumPy prelude."""
    return np.asarray(load_helpers(NUMPY, name)[name](*arguments))


def _round_tensor(
    tensor: np.ndarray, storage: StorageFormat, random_key: np.ndarray, site: int, step: np.ndarray
) -> np.ndarray:
    """Round with the kernel's random bits, because a 4-bit level is too coarse for a tolerance."""
    generator, indices = get_rounding_generator(storage), make_indices(tensor.shape)
    bits = _call_helper(generator, random_key, site, np.atleast_1d(step), indices)
    return _call_helper(f"stochastic_round_{storage.family}", tensor, bits)


def _encode_tensor(tensor: np.ndarray, storage: Storage) -> np.ndarray:
    if isinstance(storage, StorageFormat):
        return _call_helper(storage.encoder, tensor).ravel()
    return np.ravel(tensor.astype(ml_dtypes.bfloat16 if storage is DType.BFLOAT16 else storage))


def _decode_tensor(array: np.ndarray, storage: Storage, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(storage, StorageFormat):
        array = _call_helper(storage.decoder, array.reshape(-1, storage.block_bytes), shape)
    return array.astype(np.float32).reshape(shape)


def _is_close(
    actual: np.ndarray, expected: np.ndarray, tolerance: float = _FLOAT32_TOLERANCE
) -> bool:
    """One element in 1,000 may differ: an ulp in `exp` can change a comparison or a `floor`."""
    close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return bool(np.count_nonzero(~close) <= close.size // 1000)
