"""Measurements that need a new process: the first step, start-up time and peak memory.

Each runs on a copy of the package with precompiled bytecode, as an installed wheel has.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import optdsl
from benchmarks.jobs import LAYOUTS, Job, build_rule
from optdsl.experiments.timing.benchmark_case import select_supported_tensors
from optdsl.experiments.timing.harness import OPTDSL, Timing
from optdsl.experiments.timing.task import Baseline, CallMode, UpdateTask, is_installed
from optdsl.experiments.timing.workloads import Workload, list_leaves
from optdsl.ir.types import DType

# Reference values are recorded as timings of these pseudo-implementations.
IMPORTS, ARRAYS = "imports", "arrays"
_STARTUP_RUN_COUNT, _FIRST_STEP_RUN_COUNT, _MEMORY_STEP_COUNT = 15, 3, 4
_CACHE_VARIABLES = ("OPTDSL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MLX_CPU_CACHE_DIR", "TMPDIR")
_RULE_SOURCE = """\
optimizer custom(lr = 1e-3, beta1 = 0.9, beta2 = 0.999, eps = 1e-8, weight_decay = 0.01):
    state m = 0
    state v = 0
    m = beta1 * m + (1 - beta1) * grad
    v = beta2 * v + (1 - beta2) * grad^2
    direction = m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)
    param -= lr * (direction + weight_decay * param)
"""

# Fragments of the measured Python programs.
_SET_UP_NUMPY = """
import numpy as np
{dtype_import}
def create_array(shape): return np.full(shape, 0.5, "{dtype}")
def evaluate_arrays(*_): pass
"""
_SET_UP_MLX = """
import mlx.core as mx
mx.set_default_device(mx.cpu)
def create_array(shape): return mx.contiguous(mx.full(shape, 0.5, mx.{dtype}))
evaluate_arrays = mx.eval
"""
_SET_UP_TORCH = """
import torch
params = [torch.full(shape, 0.5, requires_grad=True) for shape in {shapes}]
for param in params: param.grad = torch.full(param.shape, 0.5)
optimizer = torch.optim.AdamW(params)
"""
_CREATE_ARRAYS = """
params, grads = ([create_array(shape) for shape in {shapes}] for _ in range(2))
evaluate_arrays(params, grads)
"""
_LOAD_RULE = "optimizer = optdsl.load('custom.opt').custom()\n"
_RUN_STEP = "optimizer.update(params, grads); evaluate_arrays(params, optimizer.state)\n"
_RUN_COMPILED_STEPS = """
optimizer.init(params)
state = [params, optimizer.state]
run_step = mx.compile(lambda grads: optimizer.update(params, grads), inputs=state, outputs=state)
for _ in range({step_count}): run_step(grads); mx.eval(state)
"""
_PRINT_DURATION = "import time; start = time.perf_counter()\n{}print(time.perf_counter() - start)"
# `getrusage` would report the peak of the parent process.
_READ_INITIAL_PEAK = """
def read_peak_bytes():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
initial_peak_bytes = read_peak_bytes()
"""
_PRINT_PEAK_INCREASE = "print(read_peak_bytes() - initial_peak_bytes)"


@contextmanager
def _install_package_copy() -> Iterator[Callable[..., str]]:
    """Yield a function that runs a Python program on the copy, and returns its output."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(Path(optdsl.__file__).parent, Path(directory, "optdsl"))
        compileall.compile_dir(directory, quiet=1)
        Path(directory, "custom.opt").write_text(_RULE_SOURCE)

        def run_program(program: str, cache_name: str | None = "warm") -> str:
            """Each `cache_name` starts with empty caches. None uses those of this process."""
            environment = os.environ | {"PYTHONPATH": directory}
            if cache_name:
                (cache_directory := Path(directory, cache_name)).mkdir(exist_ok=True)
                environment |= dict.fromkeys(_CACHE_VARIABLES, str(cache_directory))
            command = [sys.executable, "-c", program]
            process = subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, text=True
            )
            if process.returncode:
                raise RuntimeError(process.stderr.strip().rpartition("\n")[2])
            return process.stdout

        yield run_program


def _emit_setup(call_mode: str, dtype: str) -> str:
    template = _SET_UP_NUMPY if call_mode == CallMode.NUMPY else _SET_UP_MLX
    dtype_import = "import ml_dtypes" if dtype == "bfloat16" else ""
    return template.format(dtype=dtype, dtype_import=dtype_import) + "import optdsl\n"


def time_first_step(job: Job) -> list[Timing]:
    """Time from loading a rule to the end of its first step. Imports are not counted."""
    shapes, timings = list_leaves(LAYOUTS[job.workload]), []
    with _install_package_copy() as run_program:
        for call_mode in job.call_modes:
            program = _emit_setup(call_mode, job.dtype) + _CREATE_ARRAYS.format(shapes=shapes)
            program += _PRINT_DURATION.format(_LOAD_RULE + _RUN_STEP)
            cache_names = (f"{call_mode}{index}" for index in range(_FIRST_STEP_RUN_COUNT))
            seconds = min(float(run_program(program, name)) for name in cache_names)
            timings.append(Timing(OPTDSL, call_mode, seconds))
        if is_installed(Baseline.TORCH_COMPILE):
            program = _SET_UP_TORCH.format(shapes=shapes)
            program += _PRINT_DURATION.format("torch.compile(optimizer.step)()\n")
            seconds = float(run_program(program, "torch"))
            timings.append(Timing(Baseline.TORCH_COMPILE, "compiled", seconds))
    return timings


def time_startup(job: Job) -> list[Timing]:
    """Time whole processes in alternation. The minimum excludes the run that fills the cache."""
    body = _CREATE_ARRAYS.format(shapes=[(32, 32), (32,)]) + _LOAD_RULE + _RUN_STEP
    programs = {(OPTDSL, mode): _emit_setup(mode, job.dtype) + body for mode in job.call_modes}
    programs[IMPORTS, "NumPy and MLX"] = "import numpy, mlx.core"
    durations = {key: [] for key in programs}
    with _install_package_copy() as run_program:
        for key, program in list(programs.items()) * _STARTUP_RUN_COUNT:
            start = time.perf_counter()
            run_program(program)
            durations[key].append(time.perf_counter() - start)
    return [Timing(*key, min(seconds)) for key, seconds in durations.items()]


def count_resident_bytes(task: UpdateTask) -> Timing:
    """The bytes of the weights, of one set of gradients and of the state."""
    weight_bytes = task.workload.dtype.count_bytes((task.workload.element_count,))
    return Timing(ARRAYS, "", 2 * weight_bytes + task.explain_update().state_bytes)


def measure_peak_memory(job: Job) -> list[Timing]:
    """Peak resident memory over a few steps, minus that after the imports. It requires Linux."""
    optimizer = build_rule(job.rule)
    workload = Workload(job.workload, LAYOUTS[job.workload], DType(job.dtype))
    workload = select_supported_tensors(optimizer, workload)
    rule_call = job.rule if "(" in job.rule else f"{job.rule}()"
    body = "std = optdsl.std" + _READ_INITIAL_PEAK + _CREATE_ARRAYS.format(shapes=workload.shapes)
    body += f"optimizer = std.{rule_call}\n" + "optimizer = std.clipped(optimizer)\n" * job.clip
    timings = []
    with _install_package_copy() as run_program:
        for call_mode in job.call_modes:
            if call_mode == CallMode.COMPILE:
                steps = _RUN_COMPILED_STEPS.format(step_count=_MEMORY_STEP_COUNT)
            else:
                steps = _RUN_STEP * _MEMORY_STEP_COUNT
            program = _emit_setup(call_mode, job.dtype) + body + steps + _PRINT_PEAK_INCREASE
            timings.append(Timing(OPTDSL, call_mode, float(run_program(program, cache_name=None))))
    return [*timings, count_resident_bytes(UpdateTask(optimizer, workload, job.clip))]


MEASUREMENTS = {"first": time_first_step, "start": time_startup, "memory": measure_peak_memory}
