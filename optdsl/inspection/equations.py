"""Renders rules and configured optimizers as LaTeX algorithm boxes."""

from collections.abc import Sequence

from optdsl.frontend.nested_lists import ListArgument
from optdsl.frontend.semantic.modules import Definition, get_rule_arguments
from optdsl.inspection.latex.algorithm import ArgumentValues, render_algorithms
from optdsl.runtime.settings.hyperparameters import Hyperparameters


def render_algorithm_boxes(*rules: Definition | Hyperparameters) -> list[str]:
    roots: list[tuple[Definition, ArgumentValues]] = []
    for rule in rules:
        roots += [(rule, {})] if isinstance(rule, Definition) else _collect_roots(rule)
    return render_algorithms(roots)


def format_display_math(boxes: Sequence[str]) -> str:
    """Stack `boxes` in one display-math block, the format that notebooks render."""
    stacked = " \\\\\n\\\\\n".join(boxes)
    return f"$$\\begin{{array}}{{l}}\n{stacked}\n\\end{{array}}$$"


def _collect_roots(hyperparameters: Hyperparameters) -> list[tuple[Definition, ArgumentValues]]:
    """List the rule, its inner optimizers and its schedules, each with its argument values."""
    roots: list[tuple[Definition, ArgumentValues]] = []
    schedules: list[Hyperparameters] = []
    for prefix, definition in hyperparameters.definitions.items():
        values: dict[str, float | str | ListArgument | Definition] = {}
        for name in (parameter.name.text for parameter in get_rule_arguments(definition)):
            value = hyperparameters.definitions.get(
                f"{prefix}{name}.", hyperparameters.values.get(prefix + name)
            )
            if isinstance(inner := getattr(value, "hyperparameters", None), Hyperparameters):
                values[name] = inner.definitions[""]
                schedules.append(inner)
            elif callable(value):
                values[name] = "a function of the step"
            elif value is not None:
                values[name] = value
        roots.append((definition, values))
    return roots + [root for schedule in schedules for root in _collect_roots(schedule)]
