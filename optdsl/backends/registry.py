"""The backends by name, and the order in which `auto` tries them."""

__lazy_modules__ = [
    "optdsl.backends.gpu.plan_kernels",
    "optdsl.backends.native.emitter",
    "optdsl.backends.native.numpy_runner",
    "optdsl.backends.python.dialects",
    "optdsl.backends.python.numpy_runner",
    "optdsl.backends.python.module",
    "optdsl.backends.python.scalar_function",
    "optdsl.backends.python.standalone",
]

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from optdsl.arrays.protocol import Array, ArrayLibrary, Device, TraceKind
from optdsl.backends.base import Backend, BackendRunner, Codec, ParameterGroup, ScalarFunction
from optdsl.backends.gpu.dialects import GPU_DIALECTS
from optdsl.backends.gpu.plan_kernels import emit_source as emit_gpu_source
from optdsl.backends.native.emitter import emit_c_source
from optdsl.backends.native.numpy_runner import NativeNumpyRunner
from optdsl.backends.python.dialects import DIALECTS
from optdsl.backends.python.module import load_helpers
from optdsl.backends.python.numpy_runner import NumpyRunner
from optdsl.backends.python.scalar_function import PrologueFunction
from optdsl.backends.python.standalone import emit_standalone_module
from optdsl.diagnostics.errors import UnavailableError
from optdsl.ir.plan import Plan
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import DType

if TYPE_CHECKING:
    from optdsl.backends.native.backward_pass import BackwardPass

# The runners that need MLX or PyTorch, which are optional, are imported where they are created.


def _create_mlx_runner(
    groups: Sequence[ParameterGroup], library: ArrayLibrary, trace_kind: TraceKind
) -> BackendRunner:
    from optdsl.backends.python.mlx_runner import MlxRunner

    return MlxRunner(groups, trace_kind)


def _create_torch_runner(
    groups: Sequence[ParameterGroup], library: ArrayLibrary, trace_kind: TraceKind
) -> BackendRunner:
    from optdsl.backends.torch.runner import TorchRunner

    return TorchRunner(groups)


def _create_native_runner(
    groups: Sequence[ParameterGroup], library: ArrayLibrary, trace_kind: TraceKind
) -> BackendRunner:
    if library == "numpy":
        return NativeNumpyRunner(groups)
    if library == "torch":
        from optdsl.backends.native.torch_runner import NativeTorchRunner

        return NativeTorchRunner(groups)
    from optdsl.backends.native.mlx_runner import NativeMlxRunner

    return NativeMlxRunner(groups, trace_kind)


def _define_gpu_backend(name: Device, checks_kernels: bool = False) -> Backend:
    def create_runner(
        groups: Sequence[ParameterGroup], library: ArrayLibrary, trace_kind: TraceKind
    ) -> BackendRunner:
        from optdsl.backends.gpu.mlx_launcher import MlxLauncher
        from optdsl.backends.gpu.runner import GpuRunner

        return GpuRunner(groups, MlxLauncher(GPU_DIALECTS[name]), checks_kernels)

    return Backend(
        name=name,
        target=name,
        devices=(name,),
        array_libraries=("mlx",),
        # MLX can export a Metal kernel, but not a precompiled CUDA one.
        trace_kinds=(TraceKind.EAGER, TraceKind.COMPILE, *[TraceKind.EXPORT] * (name == "metal")),
        scalar_dtype=DType.FLOAT32,
        emit_source=lambda plan, preconditions: emit_gpu_source(plan, GPU_DIALECTS[name]),
        create_runner=create_runner,
        has_fused_kernels=True,
        pack_size=GPU_DIALECTS[name].pack_size,
    )


def _define_torch_cuda_backend(checks_kernels: bool = False) -> Backend:
    def create_runner(
        groups: Sequence[ParameterGroup], library: ArrayLibrary, trace_kind: TraceKind
    ) -> BackendRunner:
        from optdsl.backends.gpu.pytorch.runner import TorchCudaRunner

        return TorchCudaRunner(groups, checks_kernels)

    return replace(
        _define_gpu_backend("cuda"),
        array_libraries=("torch",),
        create_runner=create_runner,
        writes_in_place=True,
    )


_NUMPY = Backend(
    name="numpy",
    target="numpy",
    devices=("cpu",),
    array_libraries=("numpy",),
    trace_kinds=(TraceKind.EAGER,),
    scalar_dtype=DType.FLOAT64,
    emit_source=lambda plan, preconditions: emit_standalone_module(
        plan.program, DIALECTS["numpy"], preconditions
    ),
    create_runner=lambda groups, library, trace_kind: NumpyRunner(groups),
)
_MLX = Backend(
    name="mlx",
    target="mlx",
    devices=("cpu", "metal", "cuda"),
    array_libraries=("mlx",),
    trace_kinds=tuple(TraceKind),
    scalar_dtype=DType.FLOAT32,
    emit_source=lambda plan, preconditions: emit_standalone_module(
        plan.program, DIALECTS["mlx"], preconditions
    ),
    create_runner=_create_mlx_runner,
)
# It has no source of its own: it runs the prologue of NumPy's, and the rest node by node.
_TORCH = replace(
    _NUMPY,
    name="torch",
    devices=("cpu", "cuda", "other"),
    array_libraries=("torch",),
    create_runner=_create_torch_runner,
    writes_in_place=True,
)
_NATIVE = Backend(
    name="native",
    target="c",
    devices=("cpu",),
    array_libraries=("numpy", "mlx", "torch"),
    trace_kinds=(TraceKind.EAGER, TraceKind.COMPILE, TraceKind.SHAPELESS),
    scalar_dtype=DType.FLOAT64,
    emit_source=lambda plan, preconditions: emit_c_source(plan),
    create_runner=_create_native_runner,
    writes_in_place=True,
    has_fused_kernels=True,
    pack_size=64,
)
_GPU_BACKENDS = list(map(_define_gpu_backend, GPU_DIALECTS))

BACKENDS = {backend.name: backend for backend in (_NUMPY, _MLX, _NATIVE, *_GPU_BACKENDS, _TORCH)}
TARGETS = {backend.target: backend for backend in BACKENDS.values() if backend is not _TORCH}
"""The backend that runs each language of `emit`."""
_CHECKED_GPU_BACKENDS = [_define_gpu_backend(name, checks_kernels=True) for name in GPU_DIALECTS]
_CHECKED_GPU_BACKENDS.append(_define_torch_cuda_backend(checks_kernels=True))
_TORCH_CUDA = _define_torch_cuda_backend()
_AUTO_ORDER = (*_CHECKED_GPU_BACKENDS, _NATIVE, _MLX, _NUMPY, _TORCH)


def list_candidates(
    choice: str, library: ArrayLibrary, device: Device, trace_kind: TraceKind
) -> list[Backend]:
    """Return the backends to try for the option `backend=choice`, fastest first."""
    if choice == "auto":
        return [
            backend
            for backend in _AUTO_ORDER
            if device in backend.devices
            and library in backend.array_libraries
            and trace_kind in backend.trace_kinds
        ]
    if trace_kind not in BACKENDS[choice].trace_kinds:
        raise UnavailableError(
            f"the `{choice}` backend cannot run inside {trace_kind.value};"
            ' use backend="auto" or "mlx"'
        )
    return [_TORCH_CUDA if (choice, library) == ("cuda", "torch") else BACKENDS[choice]]


def load_shape_pinner() -> Callable[[list[Array], list[Array]], None] | None:
    """Return the function that admits an update's graph to a shapeless trace, if it builds."""
    from optdsl.backends.native.primitive import pin_shapes

    return pin_shapes if _can_load_primitive() else None


def load_error_raiser() -> Callable[[Array, list[Array], Sequence[Sequence[str]]], Array] | None:
    """Return the function that adds a conditional error to MLX's graph, if it builds."""
    from optdsl.backends.native.primitive import add_raise_node

    return add_raise_node if _can_load_primitive() else None


def load_call_counter() -> Callable[[Sequence[Array]], Array] | None:
    """Return the function that adds a counter of evaluations to MLX's graph, if it builds."""
    from optdsl.backends.native.primitive import add_call_counter

    return add_call_counter if _can_load_primitive() else None


def load_backward_pass() -> "type[BackwardPass]":
    """Return the class that orders a training step in MLX's graph."""
    from optdsl.backends.native.backward_pass import BackwardPass

    return BackwardPass


def _can_load_primitive() -> bool:
    from optdsl.backends.native.primitive import load_primitive

    try:
        load_primitive()
    except UnavailableError:
        return False
    return True


def make_conditional(node: Array, condition: Array) -> Array:
    """Return the lazy MLX `node` as one that gives zeros without running, unless `condition`."""
    from optdsl.backends.native.primitive import wrap_in_conditional

    return wrap_in_conditional(node, condition)


@functools.cache
def load_codec(storage_format: StorageFormat, library: ArrayLibrary) -> Codec:
    """Return the format's encoder and decoder for arrays of `library`."""
    names = storage_format.encoder, storage_format.decoder
    if library == "torch":
        from optdsl.backends.torch.operations import call_codec

        return Codec(*(functools.partial(call_codec, name) for name in names))
    namespace = load_helpers(DIALECTS[library], *names)
    return Codec(*(namespace[name] for name in names))


def create_scalar_function(
    plan: Plan, arguments: Mapping[str, float], library: ArrayLibrary
) -> ScalarFunction:
    """Return the function of the step that a plan without tensors computes."""
    return PrologueFunction(plan.program, DIALECTS[library], arguments)
