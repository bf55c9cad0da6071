"""Translates Metal and CUDA kernels to C++. Line numbers are preserved for error messages."""

import functools
import re

from tests.emulator.lint import strip_comments

_ATTRIBUTE = re.compile(r"\[\[(?:kernel|buffer\(\d+\)|host_name\(\S+\)|\w*(?:thread|group)\w*)\]\]")
_PARAMETER = re.compile(r"^  (.+?)(\w+) \[\[(\w+)(?:\((\d+)\))?\]\]", re.MULTILINE)
_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup\s+\w+\s+(\w+)\s*(?:\[[^;]*\])?\s*;")
_PROLOGUE = '#include "metal.h"\n#line 1 "kernel"\n'
_CUDA_ENTRY = re.compile(r'extern "C" __global__ void (?:\w+\(\d+\) )?(\w+)\(([^)]*)\)')
_CUDA_PARAMETER = re.compile(r"((?:const )?\w+\*)(?: __restrict__)? (\w+)")
_PTX_CONVERSION = re.compile(r'asm\("(\S+) %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\);')
_PTX_FUNCTIONS = {"cvt.f32.f16": "widen_half", "cvt.rn.f16.f32": "narrow_to_half"}


def is_cuda(source: str) -> bool:
    return "__global__" in source


@functools.cache
def get_buffer_names(source: str) -> list[str]:
    """Return the names of the kernel's buffer parameters, in binding order."""
    if is_cuda(source):
        return [name for _, name in _CUDA_PARAMETER.findall(_CUDA_ENTRY.search(source)[2])]
    return [name for _, name, attribute, _ in _parse_parameters(source) if attribute == "buffer"]


@functools.cache
def list_mutable_parameters(source: str) -> list[int]:
    """Return the indices of a CUDA kernel's pointers that are not `const`."""
    parameters = _CUDA_PARAMETER.findall(_CUDA_ENTRY.search(source)[2])
    return [index for index, (kind, _) in enumerate(parameters) if not kind.startswith("const")]


@functools.cache
def needs_fibers(source: str) -> bool:
    """Return whether any thread may wait for another."""
    return bool(re.search(r"\b(?:simd_\w+|\w+group_barrier|\w+_sync)\s*\(", strip_comments(source)))


def translate_for_type_check(source: str) -> str:
    """Return C++ for libclang, whose `fp contract` pragma has Metal's placement rules."""
    code = _THREADGROUP_VARIABLE.sub(r"static \g<0>", _strip_attributes(source))
    return _PROLOGUE + code.replace("METAL fp contract", "clang fp contract")


def translate_for_execution(source: str) -> str:
    """Return C++ for g++, with an entry point that runs one thread."""
    if is_cuda(source):
        return _translate_cuda(strip_comments(source))
    code = _THREADGROUP_VARIABLE.sub(
        r"static \g<0> emulator::register_shared(&\1, sizeof \1);", _strip_attributes(source)
    )
    instance = re.search(r"\[\[kernel\]\] decltype\((.+?)\) ", source)
    function = instance or re.search(r"\[\[kernel\]\] void (\w+)", source)
    assert function, "MLX marks every kernel with [[kernel]]"
    arguments = ", ".join(_format_argument(*parameter) for parameter in _parse_parameters(source))
    return f"{_PROLOGUE}{code}\n{_format_entry_point(function[1], arguments)}"


def _translate_cuda(source: str) -> str:
    function, parameters = _CUDA_ENTRY.search(source).groups()
    code = _CUDA_ENTRY.sub(r"void \1(emulator::Thread emulator_thread, \2)", source)
    code = _PTX_CONVERSION.sub(
        lambda m: f"{m[2]} = emulator::{_PTX_FUNCTIONS[m[1]]}({m[3]});", code
    )
    arguments = ", ".join(
        f"static_cast<{declared_type}>(buffers[{index}])"
        for index, (declared_type, _) in enumerate(_CUDA_PARAMETER.findall(parameters))
    )
    entry_point = _format_entry_point(function, f"*t, {arguments}")
    return f'#include "cuda.h"\n#line 1 "kernel"\n{code}\n{entry_point}'


def _format_entry_point(function: str, arguments: str) -> str:
    return (
        'extern "C" __attribute__((no_sanitize_thread, visibility("default")))\n'
        "void emulator_entry(void* const* buffers, const emulator::Thread* t) {\n"
        f"  {function}({arguments});\n"
        "}\n"
    )


def _strip_attributes(source: str) -> str:
    return _ATTRIBUTE.sub("", strip_comments(source))


def _parse_parameters(source: str) -> list[tuple[str, str, str, str]]:
    start = source.index("[[kernel]] void")
    return _PARAMETER.findall(source[start : source.index("{", start)])


def _format_argument(declared_type: str, _name: str, attribute: str, index: str) -> str:
    if attribute == "buffer":
        pointer = f"static_cast<{declared_type.replace('&', '*')}>(buffers[{index}])"
        return f"*{pointer}" if "&" in declared_type else pointer
    if declared_type.strip() == "uint3":
        return f"uint3(t->{attribute}.x, t->{attribute}.y, t->{attribute}.z)"
    return f"t->{attribute}"
