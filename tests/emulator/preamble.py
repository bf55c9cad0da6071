"""Lists the global names that are already declared before a custom kernel's header."""

import functools
import re
from pathlib import Path

import mlx.core as mx

from tests.emulator.lint import strip_comments

MLX_INCLUDE = Path(mx.__file__).parent / "include"

# The preamble opens namespace metal, whose headers are Apple's and not in the wheel.
_METAL_LIBRARY = """
    abs absdiff acos acosh all any array asin asinh atan atan2 atanh atomic ceil clamp clz copysign
    cos cosh cospi cross ctz determinant distance divide dot exp exp10 exp2 fabs fast fdim floor fma
    fmax fmin fmod fract frexp isfinite isinf isnan isnormal ldexp length log log10 log2 matrix max
    max3 median3 metal min min3 mix modf mulhi nextafter normalize popcount pow powr precise reflect
    rint rotate round rsqrt sampler saturate select sign signbit sin sincos sinh sinpi smoothstep
    sqrt step tan tanh tanpi transpose trunc vec
"""


@functools.cache
def get_reserved_names() -> frozenset[str]:
    """Return the names of Metal's library, and those that the installed MLX's preamble declares."""
    names = set(_METAL_LIBRARY.split())
    pending, seen = ["mlx/backend/metal/kernels/utils.h"], set()
    while pending:
        header = pending.pop()
        if header not in seen and (MLX_INCLUDE / header).exists():
            seen.add(header)
            text = strip_comments((MLX_INCLUDE / header).read_text(encoding="utf-8"))
            pending += re.findall(r'#include "(.+)"', text)
            names |= _find_declared_names(text)
    return frozenset(names)


def _find_declared_names(text: str) -> set[str]:
    macros = re.findall(r"#define (\w+)", text)
    text = re.sub(r"#(?:\\\n|[^\n])*", "", text)
    # With every bracket collapsed, a declaration's name is the last word before its ending.
    for bracket, ending in ((r"\{[^{}]*\}", ";"), (r"\([^()]*\)", "@"), (r"<[^<>;@]*>", " ")):
        replaced = 1
        while replaced:
            text, replaced = re.subn(bracket, ending, text)
    heads = (re.split("[@=]", declaration)[0] for declaration in text.split(";"))
    words = (re.findall(r"\w+", head) for head in heads if "operator" not in head)
    return {*macros, *(identifiers[-1] for identifiers in words if identifiers)}
