"""Keeps the blocks of a quantized state when the branches select its old value."""

from collections.abc import Callable, Iterable, Sequence

from optdsl.backends.python.statements import FunctionBody, NameTable
from optdsl.ir.nodes import Node, Output
from optdsl.ir.predicates import format_unchanged_choice
from optdsl.ir.storage_format import StorageFormat


class KeptBlocks:
    """The statements with which a function returns either the old or the new blocks of a state."""

    def __init__(
        self, outputs: Sequence[Output], nodes: Iterable[Node], names: NameTable, is_eager: bool
    ) -> None:
        self._outputs, self._nodes, self._is_eager = outputs, set(nodes), is_eager
        self.conditions: list[Node] = []
        """The conditions that must stay live to the end of the function."""
        self._variables = {
            index: (names.create_unique_name("old_blocks"), names.create_unique_name("new_blocks"))
            for index, output in enumerate(outputs)
            if isinstance(output.target.storage, StorageFormat)
            and self._format_choice(output, self._record_condition, "old", "new") != "new"
        }

    def emit_aliases(self, body: FunctionBody) -> list[str]:
        """Name the old blocks, before their variables are assigned the decoded values."""
        return [
            f"{old} = {body.get_code(self._outputs[index].target)}"
            for index, (old, _) in self._variables.items()
        ]

    def emit_selection(self, body: FunctionBody, output_codes: list[str]) -> list[str]:
        """Name the new blocks, and replace their entries in `output_codes` with the choice."""

        def format_branch(condition: Node, then: str, otherwise: str) -> str:
            if self._is_eager:
                return f"({then} if {body.get_code(condition)} else {otherwise})"
            return f"select_branch({body.get_code(condition)}, {then}, {otherwise})"

        lines = []
        for index, (old, new) in self._variables.items():
            lines.append(f"{new} = {output_codes[index]}")
            kept = f"{old}.copy()" if self._is_eager else old
            output_codes[index] = self._format_choice(
                self._outputs[index], format_branch, kept, new
            )
        return lines

    def _record_condition(self, condition: Node, then: str, otherwise: str) -> str:
        self.conditions.append(condition)
        return f"{id(condition)}({then}, {otherwise})"

    def _format_choice(
        self, output: Output, format_branch: Callable[[Node, str, str], str], old: str, new: str
    ) -> str:
        return format_unchanged_choice(
            output.value, [output.target], self._nodes, format_branch, old, new
        )
