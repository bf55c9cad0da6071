"""Lowers `global state` and `global_step`.

Every parameter computes a global state's next value from its own replica. The replicas stay equal
because that computation reads only model-wide values.
"""

from collections.abc import Iterable

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Note
from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.branches import build_conjunction
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.values import LoweringError
from optdsl.ir.labels import GLOBAL_PREFIX, is_global_label
from optdsl.ir.nodes import STEP_LABEL, Node, collect_ancestors
from optdsl.ir.ops import SAMPLE_OPS, Op, OpKind


def get_global_counter(context: LoweringContext, span: Span) -> Node:
    """Return the number of earlier updates in which any parameter has run the current call."""
    frame, state_table = context.frame, context.state_table
    if frame.global_counter is None:
        label = GLOBAL_PREFIX + frame.prefix + STEP_LABEL
        frame.global_counter = state_table.add_counter(label, _get_call_condition(context, span))
        state_table.pinned_keys.add(frame.global_counter.key)
    return frame.global_counter


def lower_global_step(context: LoweringContext, span: Span) -> Node:
    graph = context.graph
    context.reject_tensor_conditions("`global_step`", span)
    step = graph.apply_op(Op.ADD, span, get_global_counter(context, span), graph.add_constant(1))
    graph.names[step] = "global_step"
    return step


def check_global_assignment(context: LoweringContext, name: str, value: Node, span: Span) -> None:
    """Raise unless `value`, and each condition inside the current call, is model-wide."""
    if source := _find_parameter_source(context, [value], span):
        message = f"the global state `{name}` cannot be computed from {_describe_source(source)}"
        raise LoweringError(Code.NOT_GLOBAL, message, span, _suggest_fix(source))
    frame = context.frame
    # A compile-time condition may select the parameters that have the state at all.
    conditions = [c for c in frame.static_conditions if c not in frame.declaration_conditions[name]]
    context.add_cost(span, len(frame.static_conditions) // 16)
    for condition in conditions + context.path_conditions[frame.condition_depth :]:
        if source := _find_parameter_source(context, [condition.node], span):
            message = (
                f"the global state `{name}` cannot be assigned under a condition on"
                f" {_describe_source(source)}"
            )
            note = Note("this condition differs between parameters", condition.span)
            raise LoweringError(Code.NOT_GLOBAL, message, span, _suggest_fix(source), note)


def finish_global_states(context: LoweringContext, span: Span) -> None:
    """Finalize the global states of the current call, which no caller's branch may then restore."""
    graph, state_table = context.graph, context.state_table
    for name, label in context.frame.state_labels.items():
        if is_global_label(label) and (value := state_table.current_values.pop(label, None)):
            if context.frame.condition_depth:
                is_reached = _get_call_condition(context, span)
                value = graph.add_select(is_reached, value, state_table.leaves[label], span)
                graph.names[value] = name
            state_table.final_values[label] = value


def find_shared_call_condition(
    context: LoweringContext, operands: Iterable[Node], span: Span
) -> Node | None:
    """Return a replacement for the callers' conditions, in an operation on a global state.

    It is None unless those conditions differ between parameters and the `operands` do not.
    """
    frame = context.frame
    conditions = (x.node for x in context.path_conditions[: frame.condition_depth])
    is_needed = (
        any(map(is_global_label, frame.state_labels.values()))
        and _find_parameter_source(context, conditions, span)
        and not _find_parameter_source(context, operands, span)
    )
    return _get_call_condition(context, span) if is_needed else None


def _get_call_condition(context: LoweringContext, span: Span) -> Node:
    """Return whether any parameter reaches the current call in this update."""
    frame, graph = context.frame, context.graph
    if frame.global_condition is None:
        conditions = context.path_conditions[: frame.condition_depth]
        context.add_cost(span, len(conditions) // 16)
        is_reached = build_conjunction(graph, conditions, span)
        if _find_parameter_source(context, [is_reached], span):
            flag = graph.convert_to_real(is_reached, span)
            label = GLOBAL_PREFIX + frame.prefix
            maximum = graph.add_node(Node(Op.GLOBAL_MAX, (flag,), label=label, span=span))
            is_reached = graph.convert_to_boolean(maximum, span)
        frame.global_condition = is_reached
    return frame.global_condition


def _find_parameter_source(
    context: LoweringContext, roots: Iterable[Node], span: Span
) -> Node | None:
    """Return an ancestor of `roots` whose value can differ between parameters."""
    verified = context.model_wide_nodes
    nodes = collect_ancestors(roots, stop=lambda n: n in verified or n.op.kind is OpKind.GLOBAL)
    context.add_cost(span, len(nodes) // 8)
    sources = [node for node in nodes if _is_parameter_source(node)]
    if not sources:
        verified.update(nodes)
    # A sample reads the counter, and so does the initial value of a state.
    return min(sources, key=lambda node: node.op is Op.COUNT, default=None)


def _is_parameter_source(node: Node) -> bool:
    if node.op in (Op.STATE, Op.COUNT):
        return not is_global_label(node.label)
    return (
        node.op in (Op.PARAM, Op.GRAD, Op.ATTRIBUTE, Op.LAYER)
        or (node.op.kind is OpKind.INDEXED and node.op is not Op.POSITION)
        or (node.op is Op.INPUT and node.is_tensor)
        or any(extent.axes for extent in (node.extent, *node.shape))
    )


def _describe_source(source: Node) -> str:
    match source.op:
        case Op.PARAM | Op.GRAD:
            return f"`{source.op}`"
        case Op.COUNT:
            return "`step`, which is counted for each parameter"
        case Op.STATE:
            return f"the per-parameter state `{source.label.rpartition('/')[2]}`"
        case Op.INPUT:
            return f"the tensor `{source.label}`"
        case Op.ATTRIBUTE | Op.LAYER:
            return f"the parameter attribute `{source.label}`"
    return "a random sample" if source.op in SAMPLE_OPS else "the parameter's shape"


def _suggest_fix(source: Node) -> str:
    if source.op is Op.COUNT:
        return "use `global_step`, which is counted for the whole model"
    return "reduce it over the model first, as in `global_sum(x)` or `global_max(x)`"
