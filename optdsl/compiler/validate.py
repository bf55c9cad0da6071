"""Finds the errors of a module that appear only when its rules are lowered.

Lowering needs arguments and a parameter. So each rule is lowered with its defaults, and with its
Boolean arguments inverted, for a few sample shapes.
"""

from collections.abc import Iterable, Iterator, Sequence

from optdsl.compiler.signature import list_optimizer_arguments
from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.frontend import limits
from optdsl.frontend.lowering.lower import validate_by_lowering
from optdsl.frontend.lowering.request import Invocation, NumericArgument, ParameterSpec
from optdsl.frontend.semantic.modules import (
    Definition,
    Module,
    find_library_definition,
    get_rule_arguments,
)
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax import walk

_SAMPLE_SHAPES = ((4, 3), (5,), (3, 3), (4, 2, 2, 3))
_OTHER_RANK_SHAPES = ((4, 2, 3), (4, 2, 2, 2, 3), ())
"""Tried only for a rule whose `require` statements reject all of `_SAMPLE_SHAPES`."""
_DIVISIBLE_SHAPE = (15 * 1024, 15 * 512)
"""Tried last, for a rule that needs longer axes than the samples have, or multiples of a size."""
_LENGTH_DEPENDENT_CODES = {Code.INDIVISIBLE, Code.OUT_OF_RANGE}
_SHAPE_INDEPENDENT_CODES = {
    Code.SET_ON_ONE_PATH,
    Code.STATE_UNDER_CONDITION,
    Code.REQUIRE_AT_RUN_TIME,
    Code.STATE_UNDER_TENSOR_CONDITION,
    Code.NOT_STATIC,
    Code.EVALUATE_READS,
    Code.INPUT_CONFLICT,
    Code.NOT_GLOBAL,
    Code.NO_RETURN,
    Code.LIMIT,
}
_ARGUMENT_DEPENDENT_CODES = {Code.REQUIRE_FAILED, Code.WRONG_KIND, Code.BAD_COUNT, Code.NOT_SET}
_FIXED_COST_PER_LOWERING = 20
"""In the unit of `limits.MAX_INLINED_SIZE`."""


def find_definite_errors(module: Module) -> list[Diagnostic]:
    """Return the errors that the rules have for every parameter and every argument."""
    return _sort_distinct_diagnostics(
        diagnostic
        for _, diagnostics in _lower_samples(module, _SAMPLE_SHAPES[:2])
        for diagnostic in diagnostics
        if diagnostic.code in _SHAPE_INDEPENDENT_CODES
    )


def find_probable_errors(
    module: Module, shapes: Sequence[tuple[int, ...]] = ()
) -> list[Diagnostic]:
    """Return the definite errors, and those of each rule that fails on all of `shapes`.

    `shapes` defaults to a sample of each common rank.
    """
    results: dict[Invocation, list[list[Diagnostic]]] = {}
    for invocation, diagnostics in _lower_samples(
        remove_helper_transforms(module),
        shapes or _SAMPLE_SHAPES,
        () if shapes else _OTHER_RANK_SHAPES,
    ):
        results.setdefault(invocation, []).append(diagnostics)
    errors = []
    for invocation, samples in results.items():
        errors += [d for sample in samples for d in sample if d.code in _SHAPE_INDEPENDENT_CODES]
        # A sample has no siblings, so it cannot show what the rule does with them.
        if all(samples) and not any(map(_lacks_sibling, samples)):
            # The rule may rightly reject a sample value or an inverted Boolean.
            values = (value for _, value in invocation.arguments)
            has_sample_values = any(isinstance(value, NumericArgument) for value in values)
            ignored_codes = _ARGUMENT_DEPENDENT_CODES if has_sample_values else set()
            if any(isinstance(value, Invocation) for _, value in invocation.arguments):
                # A wrapper may read an argument that the sample optimizer lacks.
                ignored_codes = ignored_codes | {Code.BAD_ARGUMENTS}
            # The errors for a shape that the rule accepts are the ones that its author must fix.
            reported = min(samples, key=_has_failed_requirement)
            if not shapes and any(map(_depends_on_lengths, samples)):
                reported = samples[-1]
                if _depends_on_lengths(reported) or _has_failed_requirement(reported):
                    continue
            errors += [error for error in reported if error.code not in ignored_codes]
    return _sort_distinct_diagnostics(errors)


def generate_sample_invocations(
    definition: Definition,
) -> Iterator[tuple[Invocation, dict[str, float]]]:
    """Yield the rule with its defaults, then with its Boolean arguments inverted.

    A required argument is 1, or `sgd()` if it is an optimizer.
    """
    if definition.declaration.kind == "def":
        return
    sgd, optimizer_names = find_library_definition("sgd"), list_optimizer_arguments(definition)
    assert sgd
    required_names = [p.name.text for p in get_rule_arguments(definition) if p.default is None]
    arguments = tuple(
        (name, Invocation(sgd, ()) if name in optimizer_names else NumericArgument(name))
        for name in required_names
    )
    values = dict.fromkeys(required_names, 1.0)
    yield Invocation(definition, arguments), values
    inverted_values = {
        parameter.name.text: float(not parameter.default.value)
        for parameter in definition.declaration.parameters
        if isinstance(parameter.default, syntax.Constant)
        and isinstance(parameter.default.value, bool)
    }
    if inverted_values:
        inverted = tuple((name, NumericArgument(name)) for name in inverted_values)
        yield Invocation(definition, arguments + inverted), values | inverted_values


def remove_helper_transforms(module: Module) -> Module:
    """A transform with required arguments is checked through its callers, since sample values
    are only scalars."""
    called_names = {
        call.function.text
        for definition in module.local_definitions
        for call in walk.find_calls(definition.declaration)
    }
    declarations = [
        definition.declaration
        for definition in module.local_definitions
        if definition.declaration.kind != "transform"
        or definition.declaration.name.text not in called_names
        or all(argument.default for argument in get_rule_arguments(definition))
    ]
    return Module(module.source, declarations, module.definitions.values())


def _has_failed_requirement(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.code is Code.REQUIRE_FAILED for diagnostic in diagnostics)


def _lacks_sibling(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.code is Code.MISSING_SIBLING for diagnostic in diagnostics)


def _depends_on_lengths(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.code in _LENGTH_DEPENDENT_CODES for diagnostic in diagnostics)


def _sort_distinct_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    first_by_key = {(d.code, d.span): d for d in reversed(list(diagnostics))}
    return sorted(first_by_key.values(), key=lambda d: (d.span.source.name, d.span.start))


def _lower_samples(
    module: Module,
    shapes: Sequence[tuple[int, ...]],
    fallback_shapes: Sequence[tuple[int, ...]] = (),
) -> Iterator[tuple[Invocation, list[Diagnostic]]]:
    """Stops at the size limit of one rule. Remaining errors are reported when a rule is used."""
    budget = limits.MAX_INLINED_SIZE
    for definition in module.local_definitions:
        for invocation, values in generate_sample_invocations(definition):
            samples: list[list[Diagnostic]] = []
            for shape in _select_shapes(shapes, fallback_shapes, samples):
                parameter = ParameterSpec("weight", shape)
                diagnostics, size = validate_by_lowering(invocation, values, parameter)
                if shape is _DIVISIBLE_SHAPE and any(d.code is Code.LIMIT for d in diagnostics):
                    diagnostics = []
                samples.append(diagnostics)
                yield invocation, diagnostics
                if (budget := budget - size - _FIXED_COST_PER_LOWERING) < 0:
                    return


def _select_shapes(
    shapes: Sequence[tuple[int, ...]],
    fallback_shapes: Sequence[tuple[int, ...]],
    samples: Sequence[Sequence[Diagnostic]],
) -> Iterator[tuple[int, ...]]:
    """Yield the shapes to try. The caller appends each one's diagnostics to `samples`."""
    yield from shapes
    for shape in fallback_shapes:
        if all(map(_has_failed_requirement, samples)):
            yield shape
    needs_lengths = any(map(_depends_on_lengths, samples))
    if fallback_shapes and (needs_lengths or all(map(_has_failed_requirement, samples))):
        yield _DIVISIBLE_SHAPE
