"""Translates calls of built-in functions, and parameter attributes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from optdsl.diagnostics.source import Span
from optdsl.frontend.semantic import builtins
from optdsl.frontend.syntax import ast as syntax
from optdsl.inspection.torch_export import intervals
from optdsl.inspection.torch_export.code import (
    Code,
    Precedence,
    format_call,
    format_literal,
    join_items,
    unpack_list,
)
from optdsl.inspection.torch_export.translation import conversions
from optdsl.inspection.torch_export.translation.arithmetic import translate_elementwise
from optdsl.inspection.torch_export.translation.scope import (
    MODEL_WIDE_FUNCTIONS,
    PARAMETER,
    Need,
    Scope,
)
from optdsl.inspection.torch_export.values import (
    BOOLEAN,
    INTEGER,
    STRING,
    Kind,
    Shape,
    Value,
    make_list,
    make_tensor,
)

_COUNT = replace(INTEGER, bounds=intervals.COUNT)
_LENGTH = replace(INTEGER, bounds=intervals.POSITIVE_COUNT)
_AXES = make_list([_COUNT], has_length=False)
_SCALAR, _TENSOR = make_tensor(Shape.SCALAR), make_tensor(Shape.OTHER)


class Template(NamedTuple):
    """The source of a built-in.

    A field is an argument's index, with the conversion that it needs: to a `tensor`, to one that is
    `expanded` to its shape, to an `integer`, to a list of `sizes`, or to an `optional` integer with
    its comma. `like` is a tensor like the parameter.
    """

    source: str
    result: Value | None = _TENSOR
    """None stands for the shape of the first argument."""


_ATTRIBUTES: Mapping[str, Template] = {
    "pi": Template("math.pi", Value(Kind.FLOAT, bounds=intervals.Interval(math.pi, math.pi))),
    "inf": Template("math.inf", Value(Kind.FLOAT, bounds=intervals.Interval(math.inf))),
    "ndim": Template("{like}.ndim", _COUNT),
    "size": Template("{like}.numel()", _LENGTH),
    **{
        name: Template(f"{{context}}.{name}", result)
        for names, result in (
            ("fan_in fan_out", _LENGTH),
            ("in_axis out_axis batch_axes layer_count", _COUNT),
            ("matrix_axes fan_in_axes fan_out_axes", _AXES),
            ("is_matrix", BOOLEAN),
            ("role", STRING),
            ("layer_index", INTEGER),
        )
        for name in names.split()
    },
}
_TEMPLATES: Mapping[str, Template] = {
    "len": Template("len({0})", _COUNT),
    "shape": Template("{0:expanded}.shape", make_list([_LENGTH], has_length=False)),
    "length": Template("{0:expanded}.shape[{1:integer}]", _LENGTH),
    "rows": Template("{context}.as_matrix({0:expanded}).shape[-2]", _LENGTH),
    "cols": Template("{context}.as_matrix({0:expanded}).shape[-1]", _LENGTH),
    "matches": Template("{context}.match_name({0})", BOOLEAN),
    "has_sibling": Template("{context}.has_sibling({0})", BOOLEAN),
    "sibling": Template("{context}.get_sibling({0})"),
    "as_matrix": Template("{context}.as_matrix({0:expanded})"),
    "as_matrices": Template("{context}.as_matrices({0:expanded}{1:optional})"),
    "from_matrices": Template("{context}.from_matrices({0:tensor})", PARAMETER),
    "as_param": Template("reshape_tensor({0:tensor}, {like}.shape)", PARAMETER),
    "reshape": Template("reshape_tensor({0:expanded}, {1:sizes})"),
    "swap_axes": Template("{0:expanded}.transpose({1:integer}, {2:integer})"),
    "full": Template("{0:tensor}.expand({1:sizes})"),
    "eye": Template("create_identity({like}, {0:integer}{1:optional})"),
    "position": Template("create_positions({0:expanded}, {1:integer})"),
    "concatenate": Template("concatenate_parts({0}, {1:integer}, {like})"),
    "pad": Template("pad_axis({0:expanded}, {1:integer}, {2:integer})"),
    "sort": Template("{0:expanded}.sort({1:integer}).values", None),
    "argsort": Template("compute_argsort({0:expanded}, {1:integer})", None),
    "sort_rank": Template(
        "compute_argsort(compute_argsort({0:expanded}, {1:integer}), {1:integer})", None
    ),
    "take": Template("take_indices({0:expanded}, {1:expanded}, {2:integer})"),
    "quantile": Template("compute_quantile({0:expanded}, {1}{2:optional})"),
    "matmul": Template("multiply_matrices({0:expanded}, {1:expanded}, {2})"),
    "cholesky": Template("compute_cholesky({0:expanded})"),
    "solve_triangular": Template("solve_triangular_system({0:expanded}, {1:expanded}, {2})"),
    **{
        name: Template(
            f"compute_{name}({{0:expanded}})",
            make_list([_TENSOR] * len(builtins.FUNCTIONS[name].results)),
        )
        for name in ("qr", "eigh", "svd")
    },
}
_REDUCTIONS = {
    **{name: f"torch.{name}" for name in ("sum", "mean", "amax", "amin")},
    "norm": "torch.linalg.vector_norm",
    "rms": "compute_rms",
    "variance": "compute_variance",
}


def translate_attribute(scope: Scope, name: str, span: Span) -> Code:
    """Translate a constant or a parameter attribute."""
    return _fill_template(scope, _ATTRIBUTES[name], [], span)


def translate_builtin_call(scope: Scope, call: syntax.Call) -> Code:
    name, span = call.function.text, call.span
    signature = builtins.FUNCTIONS[name]
    parameters = signature.required + signature.optional
    by_name = {
        x.keyword.text if x.keyword else (*parameters[index:], index)[0]: scope.translate(x.value)
        for index, x in enumerate(call.arguments)
    }
    key = by_name.pop("key", None)
    arguments = [by_name.pop(x) for x in parameters if x in by_name] + list(by_name.values())
    scope.program.features.add(name)
    if name in builtins.ELEMENTWISE:
        return translate_elementwise(scope, name, arguments)
    if name in builtins.REDUCTIONS:
        return _translate_reduction(scope, name, arguments, span)
    if name in MODEL_WIDE_FUNCTIONS:
        return _translate_model_wide(scope, name, arguments[0], span)
    if name in ("uniform", "normal"):
        return _translate_sample(scope, call, arguments, key)
    if name == "range":
        bounds = map(conversions.convert_to_integer, arguments)
        is_increasing = len(arguments) < 3 or arguments[2].value.bounds.low > 0
        start = arguments[0].value.bounds.low if arguments[1:] else 0
        item = replace(_COUNT, bounds=intervals.Interval(start, _COUNT.bounds.high))
        return Code(
            format_call(name, *bounds), make_list([item if is_increasing else INTEGER], False)
        )
    if name == "concatenate" and arguments[0].value.item.is_unexpanded:
        conversions.refuse_unexpanded(scope, span)
    if name == "as_param" and arguments[0].value.shapes <= {Shape.SCALAR, Shape.PARAMETER}:
        return conversions.expand_to_parameter(scope, arguments[0])
    return _fill_template(scope, _select_template(name, arguments), arguments, span)


def _select_template(name: str, arguments: Sequence[Code]) -> Template:
    """Return the template of `name`, or a variant for these arguments."""
    template, first = _TEMPLATES[name], arguments[0].value
    match name, len(arguments):
        case "as_matrix", 2:
            return Template("merge_axes({0:expanded}, 0, {1:integer})")
        case "matmul", 2:
            return Template("torch.matmul({0:expanded}, {1:expanded})")
        case "quantile", count:
            return template._replace(result=_reduce_value(first) if count == 3 else _SCALAR)
        case "full", _ if first.is_always(Kind.NUMBER):
            return Template("{like}.new_full({1:sizes}, {0})")
        case "reshape", _ if Shape.SCALAR not in first.shapes:
            return Template("{0:expanded}.reshape({1:sizes})")
    return template


class _Field(NamedTuple):
    """An argument of a template, which formatting converts."""

    scope: Scope
    arguments: Sequence[Code]
    """This argument, if it is given, and the later ones."""
    span: Span
    is_receiver: bool
    """Whether an attribute follows it."""

    def __format__(self, conversion: str) -> str:
        if conversion == "optional":
            return f", {self:integer}" if self.arguments else ""
        code = self.arguments[0]
        match conversion:
            case "tensor":
                code = conversions.convert_to_tensor(self.scope, code)
            case "expanded":
                code = conversions.expand_to_shape(self.scope, code, self.span)
            case "integer":
                code = conversions.convert_to_integer(code)
            case "sizes":
                return _format_sizes(self.arguments)
        return code.format_operand() if self.is_receiver else str(code)


def _fill_template(scope: Scope, template: Template, arguments: Sequence[Code], span: Span) -> Code:
    starts_with = template.source.startswith
    text = template.source.format(
        *(_Field(scope, arguments[i:], span, starts_with(f"{{{i}")) for i in range(3)),
        context="{context}" in template.source and scope.use_context(),
        like="{like}" in template.source and scope.use_template(),
    )
    return Code(text, template.result or make_tensor(*arguments[0].value.shapes))


def _format_sizes(arguments: Sequence[Code]) -> str:
    sizes = [conversions.convert_to_integer(argument) for argument in arguments]
    if len(sizes) == 1 and sizes[0].value.kind is Kind.LIST:
        return str(sizes[0])
    items = (unpack_list(x) if x.value.can_be(Kind.LIST) else str(x) for x in sizes)
    return f"[{join_items(filter(None, items))}]"


def _reduce_value(operand: Value) -> Value:
    """Describe a reduction along an axis."""
    return make_tensor(*(Shape.REDUCED if x is Shape.PARAMETER else x for x in operand.shapes))


def _translate_reduction(scope: Scope, name: str, arguments: Sequence[Code], span: Span) -> Code:
    operand, function = arguments[0], _REDUCTIONS[name]
    if name in ("sum", "norm") or operand.value.shapes == PARAMETER.shapes:
        operand = conversions.expand_to_shape(scope, operand, span)
    # The other reductions do not depend on how often the elements are repeated.
    operand = conversions.convert_to_tensor(scope, operand)
    if not arguments[1:]:
        return Code(
            format_call(function, operand), replace(_SCALAR, is_runtime=operand.value.is_runtime)
        )
    axis, result = conversions.convert_to_integer(arguments[1]), _reduce_value(operand.value)
    result = replace(result, is_unexpanded=operand.value.is_unexpanded)
    is_explicit = not axis.value.can_be(Kind.LIST) or (axis.value.has_length and axis.value.items)
    if is_explicit and Shape.SCALAR not in result.shapes and not result.is_unexpanded:
        return Code(format_call(function, operand, f"dim={axis}", "keepdim=True"), result)
    if not is_explicit:
        result = replace(result, shapes=result.shapes | {Shape.SCALAR})
    return Code(format_call("reduce_axes", function, operand, axis), result)


def _translate_model_wide(scope: Scope, name: str, operand: Code, span: Span) -> Code:
    if name in builtins.MODEL_EVALUATIONS:
        operand = conversions.expand_to_parameter(scope, operand)
    elif name in ("global_max", "global_min"):
        operand = conversions.convert_to_tensor(scope, operand)
    else:
        operand = conversions.expand_to_shape(scope, operand, span)
    call = format_call(f"{scope.use_context(Need.YIELD)}.{name}", operand, scope.format_site())
    result = PARAMETER if name in ("gradient_at", "hessian_product") else _SCALAR
    return Code(f"yield from {call}", result, Precedence.YIELD)


def _translate_sample(
    scope: Scope, call: syntax.Call, sizes: Sequence[Code], key: Code | None
) -> Code:
    label = scope.format_label(scope.function.call_labels[id(call)])
    arguments = [format_literal(call.function.text), label]
    arguments += [_format_sizes(sizes)] if sizes else []
    arguments += [f"key={key}"] if key else []
    text = format_call(f"{scope.use_context(Need.LABEL)}.draw_sample", *arguments)
    return Code(text, _TENSOR if sizes else PARAMETER)
