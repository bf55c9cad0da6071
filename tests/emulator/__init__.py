"""A strict emulator of Metal and CUDA, for testing generated kernels without a GPU.

    with emulator.install_hooks() as recorder:
        step()
    assert len(recorder.launches) == 1

The source that MLX passes to Metal is linted and type-checked by libclang, and CUDA source is
compiled by NVRTC. Either is then compiled by g++ and run twice, in opposite thread orders and with
misaligned and aligned inputs, with every memory access checked. The emulator accepts a subset of
each language: passing here is evidence, not proof, that a kernel works on a GPU.

Not modelled: timing, the error of Metal's transcendental functions, the order of a SIMD sum,
pipeline limits below 1024 threads, barrier memory flags, atomics and vector arithmetic.
"""

from tests.emulator.errors import CompileError, EmulatorError, KernelFaultError, LaunchError
from tests.emulator.export_interpreter import run_exported
from tests.emulator.hook import HAS_CUDA, HAS_METAL, Recorder, install_hooks
from tests.emulator.launch import LaunchRecord

__all__ = [
    "HAS_CUDA",
    "HAS_METAL",
    "CompileError",
    "EmulatorError",
    "KernelFaultError",
    "LaunchError",
    "LaunchRecord",
    "Recorder",
    "install_hooks",
    "run_exported",
]
