"""The differences between Metal and CUDA source.

Kernels are generated in Metal's syntax. CUDA's is the same without address spaces.
"""

__lazy_modules__ = [
    "optdsl.backends.c_family.operators",
    "optdsl.backends.c_family.tile_emitter",
    "optdsl.backends.definitions",
]

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from optdsl.arrays.protocol import Device
from optdsl.backends.c_family.operators import emit_block
from optdsl.backends.c_family.tile_emitter import SHARED_PRELUDE
from optdsl.backends.definitions import collect_definitions, read_definitions
from optdsl.ir.types import DType

WARP_SIZE = 32
"""The number of threads in a CUDA warp or a Metal SIMD group."""
THREADGROUP_SIZE = 4 * WARP_SIZE
GRID_WIDTH = 1 << 20
"""The maximum warp count along the grid's first axis. MLX stores its thread count in an int."""
ENTRY_POINT = "optdsl"
PRELUDE_DIRECTORY = Path(__file__).with_name("prelude")

ELEMENT_TYPES: Mapping[DType, str] = {
    DType.FLOAT32: "float",
    DType.FLOAT16: "ushort",
    DType.BFLOAT16: "ushort",
    DType.INT32: "int",
    DType.UINT8: "uchar",
}


class KernelArgument(NamedTuple):
    """One buffer of a kernel."""

    name: str
    element_type: str


@dataclass(frozen=True)
class KernelSource:
    header: str
    """The prelude and the functions that `body` calls."""
    body: str
    inputs: tuple[KernelArgument, ...]
    outputs: tuple[KernelArgument, ...]
    overwritten_inputs: frozenset[str] = frozenset()
    """The names of the inputs that the kernel updates in place."""

    def __hash__(self) -> int:
        # Each launch looks up its source, and a string caches its hash.
        return hash((self.header, self.body))


@dataclass(frozen=True)
class GpuDialect:
    name: str
    title: str
    max_buffers: int
    pack_size: int
    """The maximum parameter count of a pack, which one launch updates if their buffers fit."""
    definitions: str
    thread_position: tuple[str, str]
    """Expressions for the thread's position along the two axes of the grid."""
    # Unused slots cost host time, and tensors outside packs are large enough to amortize a launch.
    unpacked_slots: int = 8
    """The maximum number of parameters in a launch that does not update a pack."""
    writes_in_place: bool = False
    """Whether a kernel stores parameters and states at their old addresses, and not in pools."""

    def assemble_source(
        self,
        function: Sequence[str],
        body: Sequence[str],
        inputs: Sequence[KernelArgument],
        outputs: Sequence[KernelArgument],
    ) -> KernelSource:
        """Return a kernel whose `body` sees `warp` and `lane`, and calls `function`."""
        x, y = self.thread_position
        position = [
            f"const uint warp = {y} * {GRID_WIDTH}u + {x} / {WARP_SIZE}u;",
            f"const uint lane = {x} % {WARP_SIZE}u;",
        ]
        code = "\n".join(function)
        paths = [
            PRELUDE_DIRECTORY / f"{self.name}.h",
            *SHARED_PRELUDE.values(),
            PRELUDE_DIRECTORY / "gpu.h",
        ]
        header = (
            "\n\n".join(
                [self.definitions, *map(_widen_integers, collect_definitions(code, paths)), code]
            )
            + "\n"
        )
        entry = "".join(f"    {line}\n" for line in (*position, *body))
        if self.name == CUDA.name:
            header, entry = (re.sub(r"\b(?:device|thread) ", "", text) for text in (header, entry))
        return KernelSource(header, entry, tuple(inputs), tuple(outputs))

    def format_kernel(self, source: KernelSource, name: str = ENTRY_POINT) -> str:
        """Return a CUDA translation unit, or the arguments of `mx.fast.metal_kernel`."""
        if self.name == CUDA.name:
            parameters = [
                f"{'const ' * (buffer not in source.overwritten_inputs)}"
                f"{element_type}* __restrict__ {buffer}"
                for buffer, element_type in source.inputs
            ]
            parameters += [
                f"{element_type}* __restrict__ {buffer}" for buffer, element_type in source.outputs
            ]
            declaration = f'extern "C" __global__ void __launch_bounds__({THREADGROUP_SIZE}) {name}'
            return (
                f"{source.header}\n{declaration}({format_list(parameters)}) {{\n{source.body}}}\n"
            )
        return (
            f"// input_names: {' '.join(argument.name for argument in source.inputs)}\n"
            f"// output_names: {' '.join(argument.name for argument in source.outputs)}\n"
            f"// header:\n{source.header}\n// source:\n{source.body}"
        )


METAL = GpuDialect(
    name="metal",
    title="Metal",
    max_buffers=31,
    # Each parameter takes two buffers. That leaves room for the tables and three states.
    pack_size=10,
    definitions="""\
#pragma METAL fp contract(off)
#define OD_INLINE inline
template <typename T> struct od_packed;
template <> struct od_packed<float> { typedef packed_float4 type; };
template <> struct od_packed<ushort> { typedef packed_ushort4 type; };
template <> struct od_packed<uchar> { typedef packed_uchar4 type; };
template <typename T> using od_vector = typename od_packed<T>::type;""",
    thread_position=("thread_position_in_grid.x", "thread_position_in_grid.y"),
)
CUDA = GpuDialect(
    name="cuda",
    title="CUDA",
    # Every architecture allows 4,096 bytes of kernel parameters.
    max_buffers=512,
    pack_size=32,
    definitions="""\
#define OD_INLINE __device__ __forceinline__
#define INFINITY __uint_as_float(0x7F800000u)
#define NAN __uint_as_float(0x7FC00000u)
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
// Blocks of 8-bit codes are 130 bytes apart, so their vectors have an alignment of 2.
template <typename T>
struct alignas(sizeof(T) == 1 ? 2 : 4 * sizeof(T)) od_vector { T x, y, z, w; };""",
    thread_position=("(blockIdx.x * blockDim.x + threadIdx.x)", "blockIdx.y"),
)
CUDA_IN_PLACE = replace(CUDA, unpacked_slots=64, writes_in_place=True)
"""The dialect for PyTorch's tensors, which are mutable."""
GPU_DIALECTS: Mapping[Device, GpuDialect] = {"metal": METAL, "cuda": CUDA}


def _widen_integers(definition: str) -> str:
    """Widen the codecs' 16-bit integers, which suit CPU vectors but need masking on a GPU."""
    paths = SHARED_PRELUDE["int8.h"], SHARED_PRELUDE["int4.h"]
    if any(definition in read_definitions(path).values() for path in paths):
        return re.sub(r"\b(u?)short\b", r"\1int", definition)
    return definition


def format_list(items: Sequence[str], indent: str = "    ") -> str:
    """Join parameters or arguments, starting a new line before the 100th column."""
    lines = [indent]
    for item in items:
        if len(lines[-1]) + len(item) >= 100 and lines[-1] != indent:
            lines.append(indent)
        lines[-1] += f"{item}, "
    return "".join(f"\n{line.rstrip()}" for line in lines).removesuffix(",")


def format_slot_selection(slot: str, pointers: Mapping[str, Sequence[KernelArgument]]) -> list[str]:
    """Declare each of `pointers` as the argument at index `slot` among its candidates."""
    lines = [f"auto {name} = {arguments[0].name};" for name, arguments in pointers.items()]
    cases = [
        f"case {index}u: {' '.join(f'{p} = {a[index].name};' for p, a in pointers.items())} break;"
        for index in range(1, max(map(len, pointers.values()), default=0))
    ]
    return lines + emit_block(f"switch ({slot})", cases) if cases else lines


def format_warp_reduction(accumulator: str, combination: str, first: str, end: str) -> list[str]:
    """Combine `accumulator` with `other` from the lanes at distances from `first` up to `end`.

    A tree of shuffles has a fixed order, and keeps the NaN that `simd_max` would drop.
    """
    lines = [f"const float other = simd_shuffle_xor({accumulator}, (ushort)mask);", combination]
    return emit_block(f"for (uint mask = {first}; mask < {end}; mask *= 2u)", lines)
