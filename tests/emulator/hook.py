"""Patches MLX's custom-kernel functions to record and emulate launches."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import mlx.core as mx

from optdsl.backends.gpu import mlx_launcher, nvrtc
from tests.emulator import execute
from tests.emulator.errors import LaunchError
from tests.emulator.launch import LaunchRecord, describe_cuda_launch, describe_metal_launch

HAS_METAL = mx.metal.is_available()
HAS_CUDA = mx.cuda.is_available()
_real_cuda_kernel = mx.fast.precompiled_cuda_kernel
_real_metal_kernel = mx.fast.metal_kernel


@dataclasses.dataclass(eq=False)
class Recorder:
    """The launches made, or traced, while the emulator was installed."""

    launches: list[LaunchRecord] = dataclasses.field(default_factory=list)


# Kernel objects outlive the block that built them, so each call looks up the active recorders.
_recorders: list[Recorder] = []
# MLX's export records omit `init_value`, so traced calls store it here, keyed by kernel source.
traced_init_values: dict[str, float | None] = {}


@contextlib.contextmanager
def install_hooks() -> Iterator[Recorder]:
    """Record custom kernels, and emulate those of a GPU that is absent. Blocks may nest."""
    recorder = Recorder()
    _recorders.append(recorder)
    replacements = [
        (mx.fast, "metal_kernel", _create_metal_kernel),
        (mx.fast, "precompiled_cuda_kernel", _launch_cuda),
    ]
    if not HAS_CUDA:
        # The emulator takes the source in place of machine code.
        replacements.append((mlx_launcher, "get_cuda_architecture", lambda: "emulator"))
        replacements.append((nvrtc, "build_cubin", lambda source, architecture: source.encode()))
    try:
        with contextlib.ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(mock.patch.object(*replacement))
            yield recorder
    finally:
        _recorders.remove(recorder)


def _record_launch(launch: LaunchRecord) -> None:
    for recorder in _recorders:
        recorder.launches.append(launch)


def _create_metal_kernel(*arguments: Any, **keywords: Any) -> Callable[..., list[mx.array]]:
    kernel = _real_metal_kernel(*arguments, **keywords)

    def launch_kernel(*, inputs: Sequence[Any], **options: Any) -> list[mx.array]:
        if not _recorders:
            return kernel(inputs=inputs, **options)
        arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
        launch = describe_metal_launch(kernel, arrays, options)
        is_traced = _is_traced(arrays)
        if not is_traced and not HAS_METAL:
            outputs, measured_launch = execute.execute_launch(
                launch, arrays, options.get("init_value")
            )
            _record_launch(measured_launch)
            return outputs
        try:
            outputs = kernel(inputs=inputs, **options)
        except RuntimeError as error:
            if HAS_METAL:
                raise
            message = "traced inputs have no values to emulate on; use emulator.run_exported"
            raise LaunchError(message) from error
        traced_init_values[launch.source] = options.get("init_value")
        _record_launch(dataclasses.replace(launch, traced=is_traced))
        return outputs

    return launch_kernel


def _launch_cuda(**options: Any) -> list[mx.array]:
    if HAS_CUDA:
        _record_launch(describe_cuda_launch("", options))
        return _real_cuda_kernel(**options)
    if _is_traced(options["inputs"]):
        raise LaunchError("MLX's CPU build cannot trace a CUDA kernel")
    launch = describe_cuda_launch(options["compiled_source"].decode(), options)
    outputs, measured_launch = execute.execute_launch(launch, options["inputs"], None)
    _record_launch(measured_launch)
    return outputs


def _is_traced(arrays: Sequence[mx.array]) -> bool:
    try:
        mx.async_eval(arrays)
    except ValueError:
        return True
    return False
