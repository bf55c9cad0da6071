"""The text and notebook representations of a rule."""

# Only a notebook needs the typesetting code.
__lazy_modules__ = ["optdsl.inspection.equations"]

from typing import Protocol

from optdsl.compiler import Definition
from optdsl.inspection.equations import format_display_math, render_algorithm_boxes
from optdsl.runtime.settings.hyperparameters import Hyperparameters


class _HasHyperparameters(Protocol):
    @property
    def hyperparameters(self) -> Hyperparameters: ...


class ReprMixin:
    """Prints a configured rule as the call that created it, or in a notebook as its equations."""

    def __repr__(self: _HasHyperparameters) -> str:
        return self.hyperparameters.format_call()

    def _repr_latex_(self: _HasHyperparameters) -> str:
        return render_latex(self.hyperparameters)


def render_latex(*rules: Definition | Hyperparameters) -> str:
    return format_display_math(render_algorithm_boxes(*rules))
