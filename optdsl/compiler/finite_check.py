"""Rewrites a lowered rule for `check_finite=True`, or for indices that are not provably valid.

The rewritten step tests those indices and, with `check_finite`, every value that it would store. It
stores nothing in any parameter if one test fails. It reports the cause in a scalar output, so that
it needs no Python inside `mx.compile`.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import numpy as np

from optdsl.diagnostics.source import Span
from optdsl.frontend.lowering.request import LoweredRule
from optdsl.ir.labels import is_metric_label
from optdsl.ir.nodes import Node, Output, collect_ancestors, make_constant, make_elementwise
from optdsl.ir.ops import Op
from optdsl.ir.types import DType, Shape, Type
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.passes.step_guard import guard_stores

STATUS_LABEL = "finite-status"
"""A scalar output that is not part of the state. It is 0 if the step was taken, -1 if another
parameter failed, and otherwise `MAX_STATUS` minus an index in `CheckedRule.causes`."""
MAX_STATUS = 1 << 22
# The smallest magnitudes that can round to infinity. bfloat16's is below float32's largest value.
_STORAGE_LIMITS = {DType.FLOAT16: float(np.finfo(np.float16).max), DType.BFLOAT16: 255 * 2.0**120}


@dataclass(frozen=True, eq=False)
class CheckedRule(LoweredRule):
    causes: tuple[str, ...]
    """The possible causes of a failure, most fundamental first, as phrases for a message.

    Those of `index_checks` come first.
    """


def add_step_checks(lowered: LoweredRule, scalar_dtype: DType, check_finite: bool) -> CheckedRule:
    program = eliminate_dead_code(lowered.program)
    stores = [
        output
        for output in program.outputs
        if output.target.op is not Op.COUNT and not is_metric_label(output.target.label)
    ]
    causes = [(_describe_index(check.span), check.has_failed) for check in lowered.index_checks]
    failures = [test for _, test in causes]
    if check_finite:
        store_causes = [(_describe_store(store), _build_store_test(store)) for store in stores]
        failures += [test for _, test in store_causes]
        causes += [*_list_causes(lowered, stores), *store_causes]
    has_failed = _compare_with_zero(_find_first_true(failures))
    any_has_failed = _compare_with_zero(
        Node(Op.GLOBAL_MAX, (make_elementwise(Op.NUMBER, has_failed),), label=STATUS_LABEL)
    )
    status = make_elementwise(
        Op.SELECT,
        has_failed,
        _find_first_true([test for _, test in causes]),
        make_elementwise(Op.NEGATE, make_elementwise(Op.NUMBER, any_has_failed)),
    )
    status_leaf = Node(Op.STATE, label=STATUS_LABEL, storage=scalar_dtype)
    program = replace(
        guard_stores(
            program, make_elementwise(Op.NOT, any_has_failed), [Output(status_leaf, status)]
        ),
        state_nodes=(*program.state_nodes, status_leaf),
        pinned_keys=program.pinned_keys | {status_leaf.key},
    )
    values = {field.name: getattr(lowered, field.name) for field in fields(lowered)}
    values["program"] = program
    return CheckedRule(**values, causes=tuple(text for text, _ in causes))


def _list_causes(lowered: LoweredRule, stores: list[Output]) -> list[tuple[str, Node]]:
    """Return a description and a test for the step's inputs, then for each assignment."""
    live_nodes = collect_ancestors(store.value for store in stores)
    causes = []
    for leaf in (node for node in live_nodes if node.op in (Op.GRAD, Op.INPUT)):
        name = "the gradient" if leaf.op is Op.GRAD else f"the input `{leaf.label}`"
        span = next((n.span for n in live_nodes if leaf in n.operands and n.span), None)
        reader = f", and is read at {describe_line(span)}" if span else ""
        causes.append(
            (f"{name} is not finite{reader}", _negate_test(make_elementwise(Op.ISFINITE, leaf)))
        )
    param = next((node for node in live_nodes if node.op is Op.PARAM), None)
    unvisited = {node for node in live_nodes if node.operands and not node.type.is_boolean}
    nan_causes, infinity_causes = [], []
    for assignment in lowered.assignments:
        if (value := assignment.value) not in unvisited:
            continue
        unvisited.remove(value)
        # A value in a branch that is not taken has no effect, and a masked weight stays infinite.
        conditions = [c for c in assignment.conditions if c.type.shape in (None, value.type.shape)]
        is_unmasked = (
            [make_elementwise(Op.ISFINITE, param)] if param and param.type == value.type else []
        )
        line = describe_line(assignment.span)
        is_nan = make_elementwise(Op.NOT_EQUAL, value, value)
        is_infinite = _negate_test(make_elementwise(Op.ISFINITE, value))
        nan_causes.append((f"a NaN arises at {line}", _conjoin_tests([is_nan, *conditions])))
        infinity_causes.append(
            (
                f"an infinity arises at {line}",
                _conjoin_tests([is_infinite, *conditions, *is_unmasked]),
            )
        )
    # An infinity may be harmless, but a NaN that reaches a store never is.
    return [*causes, *nan_causes, *infinity_causes]


def _build_store_test(store: Output) -> Node:
    """An infinity that does not change, such as a mask or an initial minimum, is not a failure."""
    limit = _STORAGE_LIMITS.get(store.target.storage)  # type: ignore[arg-type]
    fits = (
        make_elementwise(Op.LESS_EQUAL, make_elementwise(Op.ABS, store.value), make_constant(limit))
        if limit
        else make_elementwise(Op.ISFINITE, store.value)
    )
    return _conjoin_tests(
        [_negate_test(fits), make_elementwise(Op.NOT_EQUAL, store.value, store.target)]
    )


def _find_first_true(tests: list[Node]) -> Node:
    """Return `MAX_STATUS` minus the index of the first test that is true anywhere, or else 0."""
    statuses: dict[Shape | None, Node] = {None: make_constant(0)}
    # Tests of one shape share a reduction. Arithmetic avoids a branch for each scalar test.
    for index, test in enumerate(tests):
        status = make_elementwise(
            Op.MULTIPLY, make_elementwise(Op.NUMBER, test), make_constant(MAX_STATUS - index)
        )
        previous = statuses.get(shape := test.type.shape)
        statuses[shape] = make_elementwise(Op.MAXIMUM, previous, status) if previous else status
    maxima = (Node(Op.AMAX, (x,), Type()) if x.is_tensor else x for x in statuses.values())
    return functools.reduce(functools.partial(make_elementwise, Op.MAXIMUM), maxima)


def _describe_store(store: Output) -> str:
    name = store.target.label.rpartition("/")[2] or "param"
    location = f", computed at {describe_line(span)}," if (span := store.value.span) else ""
    return f"the new `{name}`{location} is not finite in {store.target.storage}"


def _describe_index(span: Span) -> str:
    return (
        f"`{' '.join(span.text.split())}` must be an integer from -n to n - 1 on an axis of"
        f" length n, at {describe_line(span)}"
    )


def describe_line(span: Span) -> str:
    line = span.source.text.split("\n")[span.line - 1].strip()
    return f"{span.source.name}:{span.line}: `{line}`"


def _negate_test(test: Node) -> Node:
    return make_elementwise(Op.NOT, test)


def _compare_with_zero(value: Node) -> Node:
    return make_elementwise(Op.GREATER, value, make_constant(0))


def _conjoin_tests(tests: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(make_elementwise, Op.AND), tests)
