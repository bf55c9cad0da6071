"""Builds, tests and calls the MLX primitive of prelude/mlx_primitive.cpp."""

import copy
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import mlx.core as mx
import numpy as np

from optdsl.backends.native.buffer_resolver import create_size_error
from optdsl.backends.native.launch_tables import OperandUse
from optdsl.backends.native.step import build_libraries
from optdsl.backends.native.thread_pool import (
    TaskBatch,
    TaskBatchSequence,
    get_function_address,
    get_thread_count,
)
from optdsl.backends.native.toolchain import (
    bind_with_gil,
    compile_extension,
    get_python_functions,
    read_prelude,
)
from optdsl.diagnostics.errors import UnavailableError

_PYTHON_API = (
    *("PyList_GetItem", "PyObject_CallNoArgs", "Py_IncRef", "Py_DecRef"),
    *("PyGILState_Ensure", "PyGILState_Release"),
    "PyThreadState_GetUnchecked" if sys.version_info >= (3, 13) else "_PyThreadState_UncheckedGet",
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_GetRaisedException", "PyList_Append"),
    *("PyObject_Repr", "PyUnicode_AsUTF8"),
)
_SOURCES = (
    "operands.h",
    "mlx_program.cpp",
    "mlx_primitive.cpp",
    "mlx_shapes.cpp",
    "mlx_call_counter.cpp",
    "mlx_errors.cpp",
    "mlx_conditional.cpp",
    "mlx_release.cpp",
)
# The statuses of `od_compute_outputs`.
_COMPLETED, _SHARED_INPUT, _SIZE_MISMATCH = range(3)
_ADDRESS, _OBJECT, _INTEGER = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64


class EvaluationMode(IntEnum):
    LAZY = 0
    """Adds nodes to MLX's graph."""
    COPYING = 1
    """Runs immediately on evaluated inputs, and leaves them unchanged."""
    DONATING = 2
    """Runs immediately on evaluated inputs. `results` are the objects of the updated inputs."""


@dataclass(frozen=True)
class PrimitiveSpec:
    """The tables of mlx_program.cpp, and the work that they describe."""

    operands: Sequence[tuple[OperandUse, int]]
    """The use and the size in bytes of each input, then of each OUTPUT output."""
    pointers: Sequence[tuple[int, int, int]]
    """The fields of each `PointerBinding`."""
    scalars: Sequence[tuple[int, int, int, int]]
    """The fields of each `ScalarBinding`."""
    work: Callable[[], None]
    """Must keep the bound tables alive. A `TaskBatchSequence` runs without Python."""
    runs_on_caller: bool = False
    input_keys: Sequence[str] = ()
    """The buffer keys of the inputs before the SCALARS ones, for error messages."""


class PrimitiveProgram:
    """The work of a `PrimitiveSpec` as a function of MLX arrays. MLX's graphs may outlive it."""

    def __init__(
        self,
        library: ctypes.CDLL,
        spec: PrimitiveSpec,
        examples: list[mx.array],
        owner: object,
    ) -> None:
        """`examples` have each operand's shape and dtype. `owner` owns the bound tables."""
        work = spec.work
        self._library, self._errors = library, list[BaseException]()
        self._operands, self._input_keys = spec.operands, spec.input_keys
        has_callback = not isinstance(work, TaskBatchSequence)
        batches = work.table if isinstance(work, TaskBatchSequence) else ()
        rows = (spec.operands, spec.pointers, spec.scalars, batches)
        tables = [np.array(table, np.int64) for table in rows]
        owned_objects = (tables, work, self._errors, owner)
        fields = [value for table in tables for value in (table.ctypes.data, len(table))]
        (runtime,) = build_libraries(())
        fields += [get_function_address(runtime.od_run_batches), get_thread_count()]
        fields += [spec.runs_on_caller, id(work) if has_callback else 0]
        fields += [id(self._errors), id(owned_objects)]
        create_program = bind_with_gil(library, "od_create_program", _ADDRESS, _OBJECT)
        self._handle = create_program((_INTEGER * len(fields))(*fields), examples)
        release_program = bind_with_gil(library, "od_release_program", _ADDRESS)
        weakref.finalize(self, release_program, self._handle).atexit = False
        self._compute_outputs = bind_with_gil(
            library, "od_compute_outputs", _ADDRESS, _OBJECT, _OBJECT, _INTEGER, _INTEGER, _OBJECT
        )

    def compute_outputs(
        self,
        inputs: list[mx.array],
        results: list[mx.array],
        mode: EvaluationMode,
        reference_count: int = 0,
        commit: Callable[[], object] = tuple,
    ) -> bool:
        """Assign the outputs to the objects in `results`, then call `commit`, which must not raise.

        Returns False, having changed nothing, if `reference_count` is given and the object of an
        updated input has more references than that.
        """
        status = self._compute_outputs(self._handle, inputs, results, mode, reference_count, commit)
        if status in (_COMPLETED, _SHARED_INPUT):
            return bool(status == _COMPLETED)
        if status == _SIZE_MISMATCH:
            for key, array, (_, size) in zip(
                self._input_keys, inputs, self._operands, strict=False
            ):
                if array.nbytes != size:
                    raise create_size_error(key, array.nbytes, size)
        if self._errors:
            raise self._errors.pop()
        message = ctypes.string_at(bind_with_gil(self._library, "od_get_error")())
        raise RuntimeError(message.decode(errors="replace"))


def create_handles(count: int) -> list[mx.array]:
    """Return distinct Python objects for `PrimitiveProgram.compute_outputs` to assign."""
    copy_placeholder = _get_placeholder().__copy__
    return [copy_placeholder() for _ in range(count)]


@functools.cache
def _get_placeholder() -> mx.array:
    return mx.array(0)


def pin_shapes(inputs: list[mx.array], outputs: list[mx.array]) -> None:
    """Give each operation from `inputs` to `outputs` the shape inference that it may lack."""
    function = bind_with_gil(load_primitive(), "od_pin_shapes", _OBJECT, _INTEGER, _INTEGER)
    function(inputs + outputs, len(inputs), len(inputs) + len(outputs))


def add_raise_node(
    value: mx.array, scalars: list[mx.array], phrases: Sequence[Sequence[str]]
) -> mx.array:
    """Return `value` as the output of a `RaiseIf`, which mlx_errors.cpp defines."""
    texts = [text for part in phrases for text in (*map(str.encode, part), None)]
    function = bind_with_gil(load_primitive(), "od_raise_if", _OBJECT, _ADDRESS, _INTEGER)
    arrays = [copy.copy(value), *scalars]
    function(arrays, (ctypes.c_char_p * len(texts))(*texts), len(phrases))
    return arrays[0]


def add_call_counter(inputs: Sequence[mx.array]) -> mx.array:
    """Return a uint32 scalar that depends on `inputs`, and is 1 larger at each evaluation."""
    arrays = [*create_handles(1), *inputs]
    bind_with_gil(load_primitive(), "od_count_calls", _OBJECT, _INTEGER)(arrays, len(inputs))
    return arrays[0]


def wrap_in_conditional(node: mx.array, condition: mx.array) -> mx.array:
    arrays = [copy.copy(node), condition]
    bind_with_gil(load_primitive(), "od_make_conditional", _OBJECT)(arrays)
    return arrays[0]


def load_primitive() -> ctypes.CDLL:
    """Return the primitive's library, or raise `UnavailableError` with the reason."""
    library = _try_load_primitive()
    if isinstance(library, str):
        raise UnavailableError(f"optdsl's MLX primitive is unavailable: {library}")
    return library


@functools.cache
def _try_load_primitive() -> ctypes.CDLL | str:
    directory = Path(mx.__file__).parent
    shared_library = next(directory.glob("lib/libmlx.*"), None)
    if not shared_library or not (directory / "include").is_dir():
        return f"MLX in `{directory}` lacks its headers or its shared library"
    if not (definitions := _describe_array_layout()):
        return f"the array objects of MLX in `{directory}` have an unknown layout"
    source = definitions + read_prelude(*_SOURCES)
    try:
        library = compile_extension(source, directory / "include", shared_library)
        functions = get_python_functions(*_PYTHON_API)
        library.od_initialize((_INTEGER * len(functions))(*functions))
        return library if _passes_self_test(library) else "it failed its self-test"
    except UnavailableError as error:
        return f"it needs a C++20 compiler and the C++ API of MLX 0.32, but {error}"


def _describe_array_layout() -> str:
    """Return C macros for the offsets in an `mx.array` object, or "" if its layout is unexpected.

    After Python's object header, nanobind has an 8-byte field that starts with the offset of the
    C++ array. That array follows, and starts with a pointer that its copies share.
    """
    header_size = object.__basicsize__
    offset = header_size + 8
    arrays = [first := mx.array([1.0]), copy.copy(first), mx.array([2.0])]
    offsets = {ctypes.c_int32.from_address(id(array) + header_size).value for array in arrays}
    original, copied, other = (_INTEGER.from_address(id(array) + offset).value for array in arrays)
    weak_list_offset = mx.array.__weakrefoffset__
    if offsets != {offset} or original != copied or original == other or weak_list_offset <= 0:
        return ""
    return f"#define OD_ARRAY_OFFSET {offset}\n#define OD_WEAK_LIST_OFFSET {weak_list_offset}\n"


def _passes_self_test(library: ctypes.CDLL) -> bool:
    """Run `target += source * factor` in each mode, with each kind of alias of `target`."""
    arguments = np.zeros(3, np.int64)
    base = arguments.ctypes.data
    tasks = np.array(
        [(get_function_address(library.od_add_scaled), base, index) for index in range(2)]
    )
    spec = PrimitiveSpec(
        operands=[(OperandUse.UPDATED, 8), (OperandUse.READ, 8), (OperandUse.SCALARS, 0)],
        pointers=[(0, 0, base), (1, 0, base + 8)],
        scalars=[(2, 0, 1, base + 16)],
        work=TaskBatchSequence([TaskBatch(tasks, 2)], build_libraries(())[0]),
    )
    with mx.stream(mx.cpu):
        source, factor = mx.array([20.0, 10.0])[::-1], mx.array(2.0)
        mx.eval(source)
    program = PrimitiveProgram(library, spec, [source, source, factor], arguments)
    alias_factories: list[Callable[[mx.array], object]] = [lambda _: None, copy.copy, memoryview]
    for mode in EvaluationMode:
        for create_alias in alias_factories:
            inputs = [mx.array([1.0, 2.0]), source, factor]
            alias, results = create_alias(inputs[0]), inputs[:1]
            if not program.compute_outputs(inputs, results, mode, reference_count=2):
                program.compute_outputs(
                    inputs, results := create_handles(1), EvaluationMode.COPYING
                )
            if results[0].tolist() != [21, 42]:
                return False
            if alias is not None and np.asarray(alias).tolist() != [1, 2]:
                return False
    return True
