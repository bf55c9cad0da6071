"""Traces a function as `mx.compile` does, then interprets the exported graph on actual values."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from tests.emulator import execute, hook, launch
from tests.emulator.errors import EmulatorError

# The index in each list is the value of MLX's C++ enumeration.
_REDUCTIONS = [mx.all, mx.any, mx.sum, mx.prod, mx.min, mx.max]
_BITWISE = [mx.bitwise_and, mx.bitwise_or, mx.bitwise_xor, mx.left_shift, mx.right_shift]
_LOGARITHMS = [mx.log2, mx.log10, mx.log]
_UPDATES = ["maximum", "minimum", "add", "multiply", None]

_RESHAPES = {"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}

# Each takes a primitive's input arrays, then its recorded arguments.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "AddMM": lambda x, alpha, beta: mx.addmm(x[2], x[0], x[1], alpha, beta),
    "ArgReduce": lambda x, kind, axis: (mx.argmin, mx.argmax)[kind](*x, axis, keepdims=True),
    "AsStrided": lambda x, shape, strides, offset: mx.as_strided(x[0], shape, strides, offset),
    "AsType": lambda x, dtype: x[0].astype(dtype),
    "BitwiseBinary": lambda x, kind: _BITWISE[kind](*x),
    "Broadcast": lambda x, shape: mx.broadcast_to(x[0], shape),
    "Concatenate": mx.concatenate,
    "Depends": lambda x: x,
    "Eigh": lambda x, triangle, _: mx.linalg.eigh(x[0], triangle, stream=mx.cpu),
    "Equal": lambda x, _: mx.equal(*x),
    "Full": lambda x: x[0],
    "Gather": lambda x, axes, sizes: x[0][_build_window_index(x[1:], axes, sizes)],
    "GatherAxis": lambda x, axis: mx.take_along_axis(*x, axis),
    "Log": lambda x, base: _LOGARITHMS[base](*x),
    "QRF": lambda x: mx.linalg.qr(*x, stream=mx.cpu),
    "Reduce": lambda x, kind, axes: _REDUCTIONS[kind](*x, axes, keepdims=True),
    "Scatter": lambda x, kind, axes: _apply_update(
        x[0], _build_window_index(x[1:-1], axes, x[-1].shape[-x[0].ndim :]), x[-1], kind
    ),
    "Select": lambda x: mx.where(*x),
    "Slice": lambda x, *bounds: x[0][tuple(map(slice, *bounds))],
    "SliceUpdate": lambda x, kind, *bounds: _apply_update(
        x[0], tuple(map(slice, *bounds)), x[1], kind
    ),
    "Split": lambda x, indices, axis: mx.split(*x, list(indices), axis),
    "Sqrt": lambda x, reciprocal: (mx.rsqrt if reciprocal else mx.sqrt)(*x),
    "Transpose": lambda x, axes: x[0].transpose(axes),
    "View": lambda x, dtype: x[0].view(dtype),
}


def run_exported(function: Callable[..., Any], *arguments: Any) -> Any:
    """Run `function(*arguments)` on traced arrays. Arguments and results may be trees.

    Arrays that the function captures are constants, as under `mx.compile`. Ordinary operations
    run unfused. Launches are recorded as they are traced. With a real GPU this is just
    `mx.compile`.
    """
    with hook.install_hooks():
        if hook.HAS_METAL:
            return mx.compile(function)(*arguments)
        traced_results = []

        def run_flattened(*arrays: mx.array) -> list[mx.array]:
            traced_results.append(function(*_replace_arrays(arguments, arrays)))
            return _list_arrays(traced_results)

        records = launch.export_records(run_flattened, _list_arrays(arguments))
        return _replace_arrays(
            traced_results[0], _interpret_records(records, _list_arrays(arguments))
        )


def _list_arrays(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def _replace_arrays(tree: Any, arrays: Sequence[mx.array]) -> Any:
    remaining = iter(arrays)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, mx.array) else leaf, tree)


def _interpret_records(
    records: list[launch.ExportRecord], inputs: list[mx.array]
) -> list[mx.array]:
    records_by_type = {record["type"]: record for record in records}
    values = dict(records_by_type["constants"]["constants"])
    values.update(
        zip((name for name, *_ in records_by_type["inputs"]["inputs"]), inputs, strict=True)
    )
    for record in records:
        if record["type"] == "primitive":
            results = _apply_primitive(record, [values[name] for name, *_ in record["inputs"]])
            results = [results] if isinstance(results, mx.array) else results
            for index, (name, shape, dtype) in enumerate(record["outputs"]):
                values[name] = results[index]
                if (values[name].shape, values[name].dtype) != (shape, dtype):
                    raise EmulatorError(
                        f"run_exported computed a wrong shape or dtype for {record}"
                    )
    return [values[name] for name, *_ in records_by_type["outputs"]["outputs"]]


def _apply_primitive(record: launch.ExportRecord, inputs: list[mx.array]) -> Any:
    name, arguments = record["name"], record["arguments"]
    _, shape, dtype = record["outputs"][0]
    if name == "CustomKernel":
        kernel = launch.parse_kernel_record(record)
        return execute.execute_launch(kernel, inputs, hook.traced_init_values.get(kernel.source))[0]
    if name in _RESHAPES:
        return inputs[0].reshape(shape)
    if name == "Arange":
        return mx.arange(*arguments, dtype=dtype)
    if name in _PRIMITIVES:
        return _PRIMITIVES[name](inputs, *arguments)
    # A primitive without arguments, such as LogicalAnd or ArcTan2, has a similarly named function.
    for function_name in (name.lower(), re.sub(r"\B(?=[A-Z])", "_", name).lower()):
        if not arguments and hasattr(mx, function_name):
            return getattr(mx, function_name)(*inputs)
    raise EmulatorError(f"run_exported cannot interpret {name}; add it to _PRIMITIVES")


def _build_window_index(
    starts: list[mx.array], axes: list[int], sizes: Sequence[int]
) -> tuple[mx.array, ...]:
    """Return the index of a window of `sizes` at each start, as Gather and Scatter define it."""
    index = list(mx.meshgrid(*map(mx.arange, sizes), indexing="ij", sparse=True))
    for axis, start in zip(axes, starts, strict=True):
        index[axis] = index[axis] + start.reshape(start.shape + (1,) * len(sizes))
    return tuple(index)


def _apply_update(array: mx.array, index: tuple[Any, ...], update: mx.array, kind: int) -> mx.array:
    if method := _UPDATES[kind]:
        return getattr(array.at[index], method)(update)
    result = mx.array(array)
    result[index] = update
    return result
