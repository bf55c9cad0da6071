"""The IPython extension: the `%%optdsl` cell magic defines rules and displays their equations."""

import sys
from dataclasses import dataclass
from typing import Any

from optdsl.api.display import render_latex
from optdsl.api.rules import Rule
from optdsl.compiler.validate import find_definite_errors
from optdsl.diagnostics.errors import Error, RuleError
from optdsl.diagnostics.render import render_diagnostics
from optdsl.frontend.semantic.modules import Module, load_text


class CellError(RuleError):
    def _render_traceback_(self) -> list[str]:
        """IPython displays this instead of the traceback, which has only optdsl's frames."""
        return render_diagnostics(self.diagnostics, colour=True).split("\n")


@dataclass(frozen=True)
class CellOutput:
    module: Module

    def __repr__(self) -> str:
        return "\n".join(repr(Rule(definition)) for definition in self.module.local_definitions)

    def _repr_latex_(self) -> str:
        return render_latex(*self.module.local_definitions)


def load_ipython_extension(shell: Any) -> None:
    def run_cell_magic(line: str, cell: str) -> CellOutput | None:
        """Define each rule in the cell as a variable. `%%optdsl --quiet` hides the equations."""
        if line.strip() not in ("", "--quiet"):
            raise Error(f"`%%optdsl` accepts only the option `--quiet`; got `{line.strip()}`")
        module = _load_cell(cell, shell.user_ns)
        shell.push({name: Rule(definition) for name, definition in module.definitions.items()})
        if module.warnings:
            print(render_diagnostics(module.warnings, colour=True), file=sys.stderr)
        return CellOutput(module) if module.local_definitions and not line.strip() else None

    shell.register_magic_function(run_cell_magic, magic_kind="cell", magic_name="optdsl")


def _load_cell(cell: str, variables: dict[str, Any]) -> Module:
    inherited_definitions = [
        rule.definition
        for name, rule in variables.items()
        if isinstance(rule, Rule) and rule.name == name
    ]
    try:
        # The notebook counts the `%%optdsl` line as line 1, so the newline keeps line numbers
        # aligned.
        module = load_text("\n" + cell, "<cell>", inherited_definitions)
    except RuleError as error:
        raise CellError(error.diagnostics) from None
    if errors := find_definite_errors(module):
        raise CellError(errors)
    return module
