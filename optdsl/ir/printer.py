"""Formats programs and plans as text listings."""

from collections.abc import Callable, Iterator

from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import RESULT_COUNT, Op, OpKind
from optdsl.ir.plan import ExternCall, GlobalReduction, Kernel, Plan, ScalarStage, Stage
from optdsl.ir.predicates import Predicate
from optdsl.ir.types import Type, make_symbolic_shape

type NodeFormatter = Callable[[Node], str]
"""Formats a reference to a node, such as `%m.3`, or the literal of a constant."""


def format_program(program: Program) -> str:
    format_node = _make_node_formatter(program)
    parameter_type = Type(make_symbolic_shape(program.example_shape))
    lines = [f"program {program.name}: {parameter_type}, real = {program.compute_dtype}"]
    lines += [f"  aligned {extent.format_expression()}" for extent in program.aligned_extents]
    lines += [
        f"  persistent {leaf.key}: {leaf.type}, initial {leaf.value:.17g}"
        for leaf in program.state_nodes
    ]
    lines += [
        f"  {format_node(node)}: {node.type} = {_format_definition(node, format_node)}"
        for node in program.body
        if node.op is not Op.CONSTANT
    ]
    for output in program.outputs:
        template = "  increment {} if {}" if output.target.op is Op.COUNT else "  store {} = {}"
        target = _format_definition(output.target, format_node)
        lines.append(template.format(target, format_node(output.value)))
    return "\n".join(lines) + "\n"


def format_plan(plan: Plan) -> str:
    format_node = _make_node_formatter(plan.program)
    lines = [line for stage in plan.stages for line in _format_stage(stage, format_node)]
    return "plan\n" + "".join(f"  {line}\n" for line in lines)


def _make_node_formatter(program: Program) -> NodeFormatter:
    non_constants = (node for node in program.body if node.op is not Op.CONSTANT)
    indices = {node: index for index, node in enumerate(non_constants)}

    def format_node(node: Node) -> str:
        if node.op is Op.CONSTANT:
            return str(bool(node.value)).lower() if node.type.is_boolean else repr(node.value)
        name = program.names.get(node)
        return f"%{name}.{indices[node]}" if name else f"%{indices[node]}"

    return format_node


def _format_definition(node: Node, format_node: NodeFormatter) -> str:
    if node.op is Op.LENGTH:
        return node.extent.format_expression()
    if node.op is Op.ATTRIBUTE:
        return f"{node.key} ({node.value})"
    if node.op.kind is OpKind.LEAF:
        return node.key + (f" ({node.storage})" if node.storage else "")
    arguments = [format_node(operand) for operand in node.operands]
    arguments += [f"axis = {node.axis}"] if node.axis is not None else []
    if node.op in (Op.SLICE, Op.UPDATE_SLICE):
        arguments += [f"start = {node.start}", f"stride = {node.stride}"]
    arguments += [f"to = {node.rounding_target}"] if node.rounding_target else []
    arguments += [f"site = {node.label}"] if node.label else []
    subscript = f"[{node.result_index}]" if node.op in RESULT_COUNT else ""
    return f"{node.op}({', '.join(arguments)}){subscript}"


def _format_predicate(predicate: Predicate, format_node: NodeFormatter) -> str:
    terms = [("" if outcome else "not ") + format_node(node) for node, outcome in predicate]
    return f" if {' and '.join(terms)}" if terms else ""


def _format_stage(stage: Stage, format_node: NodeFormatter) -> Iterator[str]:
    prefix = f"phase {stage.phase}:"
    match stage:
        case ScalarStage():
            yield f"{prefix} scalars {' '.join(map(format_node, stage.body))}"
        case GlobalReduction():
            yield f"{prefix} global reduction {' '.join(map(format_node, stage.nodes))}"
        case ExternCall():
            results = " ".join(map(format_node, stage.results))
            yield f"{prefix} extern {results}{_format_predicate(stage.predicate, format_node)}"
        case Kernel():
            yield f"{prefix} kernel over {Type(stage.shape)}"
            yield f"  load {' '.join(buffer.key for buffer in stage.loads.values())}"
            yield f"  compute {' '.join(map(format_node, stage.collect_body()))}"
            for reduction in stage.reductions:
                suffix = _format_predicate(reduction.predicate, format_node)
                yield f"  reduce {format_node(reduction.node)}{suffix}"
            for store in stage.stores:
                suffix = _format_predicate(store.predicate, format_node)
                yield f"  store {store.buffer.key} = {format_node(store.value)}{suffix}"
