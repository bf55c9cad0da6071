"""The `native` backend's runner for PyTorch's CPU tensors, which it writes in place.

A step runs on NumPy views. The fast path creates none: C reads the tensors through DLPack.
"""

import ctypes
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.numpy_adapter import view_torch_tensor
from optdsl.arrays.protocol import Array, is_dtensor
from optdsl.backends.base import OperandPath, Operands, ParameterGroup, RecordedTrees
from optdsl.backends.native.fast_path.tree_guard import ArrayInspector
from optdsl.backends.native.numpy_runner import NativeNumpyRunner
from optdsl.backends.native.toolchain import bind_with_gil, get_python_functions
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.ops import SAMPLE_OPS, Op
from optdsl.ir.storage_format import StorageFormat

type AxisOrder = tuple[int, ...] | None
"""The order in which the kernels go through a parameter's axes, or None for row-major order."""


class NativeTorchRunner(NativeNumpyRunner):
    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        super().__init__(groups)
        self._groups = groups

    def run_update(self, operands: Operands) -> None:
        orders = list(map(_select_axis_orders, self._groups, operands.tensors))
        tensor_views = [
            {key: list(map(_view_tensor, rows, group_orders)) for key, rows in tensors.items()}
            for tensors, group_orders in zip(operands.tensors, orders, strict=True)
        ]
        vector_views = {key: _view_tensor(x, None) for key, x in operands.scalars.items()}
        results = replace(
            operands,
            tensors=[{key: list(rows) for key, rows in views.items()} for views in tensor_views],
            scalars=dict(vector_views),
        )
        super().run_update(results)
        for index, group in enumerate(self._groups):
            tensors, views = operands.tensors[index], tensor_views[index]
            for key in group.output_keys:
                columns = tensors[key], views[key], results.tensors[index][key], orders[index]
                tensors[key] = list(map(_select_result, *columns))
        for key, view in vector_views.items():
            vector = operands.scalars[key]
            operands.scalars[key] = _select_result(vector, view, results.scalars[key], None)

    def create_inspector(self, recorded: RecordedTrees) -> ArrayInspector:
        """The inspector's signature has the strides, so their validity is checked only here."""

        def get_tensor(path: OperandPath) -> Array:
            return functools.reduce(operator.getitem, path, recorded.trees)

        operands: list[tuple[Array, AxisOrder]]
        operands = [(get_tensor(path), None) for path in recorded.scalars.values()]
        for group, paths in zip(self._groups, recorded.tensors, strict=True):
            keys = paths.keys() - (() if group.write_only_nodes else {str(Op.RESULT)})
            tensors = {key: list(map(get_tensor, paths[key])) for key in keys}
            orders = _select_axis_orders(group, tensors)
            operands += [x for rows in tensors.values() for x in zip(rows, orders, strict=True)]
        if not all(_is_viewable(x) and _permute(x, order).is_contiguous() for x, order in operands):
            raise UnavailableError("the kernels need a copy of a tensor")
        library = self._step.runtime
        _register_dlpack(library)
        return ArrayInspector(library, "od_inspect_dlpack", torch.Tensor, torch.nn.Parameter)


@functools.cache
def _register_dlpack(library: ctypes.CDLL) -> None:
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    functions = get_python_functions("PyCapsule_GetName", "PyCapsule_GetPointer", "PyErr_Clear")
    argument_types = ctypes.py_object, *[ctypes.c_void_p] * len(functions)
    register = bind_with_gil(library, "od_register_dlpack", *argument_types)
    if type(capsule).__name__ != "PyCapsule" or not register(capsule, *functions):
        raise UnavailableError("the fast path needs PyTorch's DLPack exchange API, version 1")


def _select_axis_orders(
    group: ParameterGroup, tensors: Mapping[str, list[Array]]
) -> list[AxisOrder]:
    """A rule that ignores axes and indices runs in memory order, such as channels-last."""
    parameters = tensors.get(str(Op.PARAM), ())
    if all(map(torch.Tensor.is_contiguous, parameters)) or _depends_on_order(group):
        return [None] * group.row_count
    return [
        None if x.is_contiguous() else tuple(sorted(range(x.ndim), key=x.stride, reverse=True))
        for x in parameters
    ]


def _depends_on_order(group: ParameterGroup) -> bool:
    program = group.plan.program
    return (
        not program.is_flattened
        or bool(group.write_only_nodes or program.get_leaves(Op.POSITION, *SAMPLE_OPS))
        or any(isinstance(node.storage, StorageFormat) for node in program.state_nodes)
    )


def _permute(tensor: Array, order: AxisOrder) -> Array:
    return tensor if order is None else tensor.detach().permute(order)


def _is_viewable(tensor: Array) -> bool:
    """A state may be on the device that its parameter has left, or come from a sharded run."""
    return tensor.is_cpu and not is_dtensor(tensor)


def _view_tensor(tensor: Array, order: AxisOrder) -> Array:
    return view_torch_tensor(_permute(tensor, order))


def _select_result(tensor: Array, view: Array, result: Array, order: AxisOrder) -> Array:
    """Return `tensor` if the kernels have written its memory, or else the copy that they wrote."""
    if result is view and _is_viewable(tensor):
        return tensor
    inverse_order = order and tuple(map(order.index, range(len(order))))
    return _permute(load_adapter("torch").convert_array(result), inverse_order)
