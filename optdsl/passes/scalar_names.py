"""Names the scalars that are hoisted out of kernels, so that generated source is readable.

For example, `1 - beta1` is computed outside the kernel, which refers to it as `one_minus_beta1`.
"""

from dataclasses import replace

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op

_INFIX_NAMES = {
    Op.ADD: "plus",
    Op.SUBTRACT: "minus",
    Op.MULTIPLY: "times",
    Op.DIVIDE: "over",
    Op.MODULO: "mod",
    Op.POWER: "pow",
    Op.EQUAL: "is",
    Op.NOT_EQUAL: "is_not",
    Op.LESS: "below",
    Op.GREATER: "above",
}
_CONSTANT_NAMES = {0.0: "zero", 1.0: "one", 2.0: "two"}
_MAX_NAME_LENGTH = 36


def name_hoisted_scalars(program: Program) -> Program:
    candidate_names: dict[Node, str] = {}
    names = dict(program.names)
    for node in program.body:
        # Equal constants are merged into one node, so a constant's variable name is arbitrary.
        variable_name = None if node.op is Op.CONSTANT else names.get(node)
        name = variable_name or _derive_name(node, list(map(candidate_names.get, node.operands)))
        if name and len(name) <= _MAX_NAME_LENGTH and not node.is_tensor:
            candidate_names[node] = name
        for operand in node.operands:
            is_hoisted = node.is_tensor or operand.binding_time < node.binding_time
            if is_hoisted and operand in candidate_names and operand.op is not Op.CONSTANT:
                names.setdefault(operand, candidate_names[operand])
    return replace(program, names=names)


def _derive_name(node: Node, operand_names: list[str | None]) -> str | None:
    match node.op, operand_names:
        case Op.CONSTANT, _:
            return _CONSTANT_NAMES.get(node.value)
        case Op.LENGTH, _:
            return "length"
        case Op.COUNT, _:
            return "count"
        case Op.DIVIDE, ["one", str(divisor)]:
            return f"inverse_{divisor}"
        case op, [str(left), str(right)] if op in _INFIX_NAMES:
            return f"{left}_{_INFIX_NAMES[op]}_{right}"
        case op, [str(operand)]:
            return f"{op}_{operand}"
    return None
