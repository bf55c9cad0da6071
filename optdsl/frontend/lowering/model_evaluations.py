"""Lowers `gradient_at`, `loss_at` and `hessian_product`, which call the update's closure."""

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.source import Span
from optdsl.frontend import limits
from optdsl.frontend.lowering.branches import build_conjunction
from optdsl.frontend.lowering.context import LoweringContext
from optdsl.frontend.lowering.values import LoweringError, Value
from optdsl.ir.nodes import Node
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op
from optdsl.ir.types import Type


def lower_model_evaluation(
    context: LoweringContext, name: str, argument: Value, site: str, span: Span
) -> Node:
    graph, op = context.graph, Op[name.upper()]
    if context.kind == "initializer" or context.is_in_evaluate:
        scope = "`evaluate`" if context.is_in_evaluate else "an initializer"
        message = f"`{name}` calls the closure of an update, but {scope} runs outside an update"
        raise LoweringError(Code.WRONG_KIND, message, span)
    if sum(node.op in MODEL_EVALUATION_OPS for node in graph.nodes) >= limits.MAX_MODEL_EVALUATIONS:
        message = f"the rule evaluates the model more than {limits.MAX_MODEL_EVALUATIONS} times"
        context.raise_fatal_error(Code.LIMIT, message, span)
    point = graph.broadcast_to_parameter(argument, f"the argument of `{name}`", span)
    # Like a reduction, an evaluation under a tensor condition covers all elements.
    conditions = [
        condition for condition in context.path_conditions if not condition.node.is_tensor
    ]
    operands = (point, build_conjunction(graph, conditions, span))
    if op is Op.LOSS_AT:
        result_type, storage = Type(), graph.parameter_spec.compute_dtype
    else:
        result_type, storage = Type(graph.shape), graph.parameter_spec.grad_dtype
    return graph.add_node(Node(op, operands, result_type, label=site, storage=storage, span=span))
