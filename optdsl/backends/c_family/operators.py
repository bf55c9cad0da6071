"""Expression templates, literals and variable names for C, Metal and CUDA."""

import functools
import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op
from optdsl.ir.storage_format import StorageFormat, get_rounding_family, get_rounding_generator

_ROUNDING_BITS = "od_{generator}(rng_key0, rng_key1, {site}, (uint){1}, (uint)({index}))"
_SAMPLE_ARGUMENTS = "rng_key0 ^ {site}, rng_key1, (uint){0}, (uint)({index})"
# Operands are variables or literals, so they can be repeated and need no parentheses. Booleans are
# ints joined by `&` and `|`, because a short circuit is a branch and prevents vectorization.
_COMMON_TEMPLATES = {
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.MULTIPLY: "{0} * {1}",
    Op.DIVIDE: "{0} / {1}",
    Op.NEGATE: "-{0}",
    Op.LESS: "{0} < {1}",
    Op.LESS_EQUAL: "{0} <= {1}",
    Op.GREATER: "{0} > {1}",
    Op.GREATER_EQUAL: "{0} >= {1}",
    Op.EQUAL: "{0} == {1}",
    Op.NOT_EQUAL: "{0} != {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.NOT: "{0} ^ 1",
    Op.SELECT: "{0} ? {1} : {2}",
    Op.NUMBER: "{0} ? 1.0f : 0.0f",
    Op.BROADCAST: "{0}",
    Op.COUNT_HIGH: "(float)((int){0} & ~127)",
    Op.COUNT_LOW: "(float)((int){0} & 127)",
    Op.SIGN: "{0} > 0.0f ? 1.0f : {0} < 0.0f ? -1.0f : {0}",
    # The sum propagates the second operand's NaN. With both tests in one condition, GCC 12 does not
    # vectorize a clamp to loop-invariant bounds.
    Op.MINIMUM: "({0} >= {1} ? {1} : {0}) + ({1} != {1} ? {1} : -0.0f)",
    Op.MAXIMUM: "({0} <= {1} ? {1} : {0}) + ({1} != {1} ? {1} : -0.0f)",
    Op.POSITION: "(int)({index})",
    Op.UNIFORM: f"od_sample_uniform({_SAMPLE_ARGUMENTS})",
    Op.STOCHASTIC_ROUND: f"od_stochastic_round_{{rounding}}({{0}}, {_ROUNDING_BITS})",
}
_LIBM_OPS = (
    *(Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P),
    *(Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.FLOOR),
)

OP_TEMPLATES = {
    "float": _COMMON_TEMPLATES
    | {op: f"od_{op}({{0}})" for op in (*_LIBM_OPS, Op.ABS, Op.ERFINV)}
    | {
        Op.RSQRT: "1.0f / od_sqrt({0})",
        Op.CEIL: "-od_floor(-{0})",
        Op.ROUND: "od_rint({0})",
        Op.ISFINITE: "od_abs({0}) < INFINITY",
        Op.POWER: "od_pow({0}, {1})",
        Op.ATAN2: "od_atan2({0}, {1})",
        Op.MODULO: "od_fmod_floor({0}, {1})",
        Op.NORMAL: f"od_sample_normal({_SAMPLE_ARGUMENTS})",
    },
    "double": _COMMON_TEMPLATES
    | {op: f"{op}({{0}})" for op in (*_LIBM_OPS, Op.CEIL)}
    | {
        Op.ABS: "fabs({0})",
        Op.ERFINV: "od_erfinv_double({0})",
        Op.RSQRT: "1.0 / sqrt({0})",
        Op.ROUND: "rint({0})",
        Op.ISFINITE: "fabs({0}) < INFINITY",
        Op.POWER: "pow({0}, {1})",
        Op.ATAN2: "atan2({0}, {1})",
        Op.MODULO: "od_fmod_floor_double({0}, {1})",
        Op.NORMAL: f"od_sample_normal_double({_SAMPLE_ARGUMENTS})",
    },
}
"""The `str.format` template of each operation, for each C floating-point type."""


def format_literal(value: float, float_type: str) -> str:
    """Return a literal that parses to exactly the `float_type` value nearest to `value`."""
    is_float32 = float_type == "float"
    with np.errstate(over="ignore"):
        nearest = float(np.float32(value)) if is_float32 else value
    if math.isnan(nearest):
        return "NAN"
    magnitude = abs(nearest)
    if math.isinf(magnitude):
        text = "INFINITY"
    elif is_float32:
        text = f"{magnitude:.9g}"
        text += "f" if "." in text or "e" in text else ".0f"
    else:
        text = repr(magnitude)
    return f"(-{text})" if math.copysign(1, nearest) < 0 else text


@functools.lru_cache(maxsize=8)
def _index_names_by_span(program: Program) -> dict[object, str]:
    """A kernel specialized for a branch has copies of the nodes, which keep their source spans."""
    return {(node.op, node.span): name for node, name in program.names.items() if node.span}


class VariableTable:
    """Maps nodes to variable names. Names are ASCII and numbered, so none is a keyword."""

    def __init__(self, program: Program, float_type: str) -> None:
        self.float_type = float_type
        self._hints = program.names
        self._hints_by_span = _index_names_by_span(program)
        self._names: dict[Node, str] = {}

    def __getitem__(self, node: Node) -> str:
        """Return the node's variable name, or its literal if it is a constant."""
        if node.op is Op.CONSTANT:
            if node.type.is_boolean:
                return str(int(node.value))
            return format_literal(node.value, self.float_type)
        if node not in self._names:
            hint = self._hints.get(node) or self._hints_by_span.get((node.op, node.span), "x")
            self._names[node] = f"{sanitize_identifier(hint)}_{len(self._names)}"
        return self._names[node]

    def format_operand(self, operand: Node, type_code: str) -> str:
        """`type_code` is the operand's letter in `OpInfo.signature`."""
        return self[operand]

    def emit_declaration(self, node: Node, value: str) -> str:
        c_type = "int" if node.type.is_boolean else self.float_type
        return f"const {c_type} {self[node]} = {value};"

    def format_quantization(
        self, node: Node, storage: StorageFormat, index: str, is_loaded: bool
    ) -> str:
        """Return the call that quantizes a value, whose element index is `index`.

        Stochastic rounding is folded in, which avoids its separate check for subnormals and NaN.
        """
        function = f"od_quantize_{storage.family}"
        if is_loaded or node.rounding_target != storage:
            return f"{function}_nearest({self[node]})"
        return self._fill_template(f"{function}({{0}}, {_ROUNDING_BITS})", node, index)

    def emit_node(self, node: Node, index: str = "") -> str:
        """Return the statement that computes `node`. Random operations need the element `index`."""
        template = OP_TEMPLATES[self.float_type][node.op]
        return self.emit_declaration(node, self._fill_template(template, node, index))

    def _fill_template(self, template: str, node: Node, index: str) -> str:
        target = node.rounding_target
        return template.format(
            *map(self.format_operand, node.operands, node.op.operand_types),
            site=f"0x{node.site_hash:08X}u",
            index=index,
            rounding=target and get_rounding_family(target),
            generator=target and get_rounding_generator(target),
        )


def sanitize_identifier(name: str) -> str:
    """Return an ASCII identifier, in lower case so that it differs from the macros of C headers."""
    letters = (
        letter if letter.isascii() else unicodedata.name(letter, "x").rpartition(" ")[2]
        for letter in name[:32]
    )
    text = "".join(char if char.isalnum() else "_" for char in "".join(letters).lower()).strip("_")
    return text if text[:1].isalpha() else f"x{text}"


def emit_block(header: str, lines: Sequence[str]) -> list[str]:
    """Return `header`, followed by `lines` indented in braces."""
    return [f"{header} {{".lstrip(), *(f"    {line}" for line in lines), "}"]
