"""Emits the statements of a Python function from IR nodes, keeping the rule's variable names."""

import builtins
import keyword
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from optdsl.backends.definitions import read_definitions
from optdsl.backends.python.dialects import COMPUTE_DTYPE, DIALECTS
from optdsl.backends.python.expressions import ExpressionPrinter, SourceExpression, format_literal
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import RESULT_COUNT, Op, OpKind
from optdsl.ir.predicates import Predicate

_GENERATED_NAMES = (
    f"np mx torch xp math ml_dtypes {COMPUTE_DTYPE} shape random_key shared Array Any Generator "
    "annotations GLOBAL_REDUCERS _ compute_constants run_prologue update_parameter init apply "
    "run_step params grads states state index names is_valid fnmatch check_inputs evaluate_guards "
    "PARAMETER_DTYPE PARAMETER_SHAPE"
)
_MAX_INLINED_NODES = 8


def _collect_reserved_names() -> set[str]:
    paths = {path for dialect in DIALECTS.values() for path in dialect.prelude_paths}
    helper_names = (name for path in paths for name in read_definitions(path))
    return {*_GENERATED_NAMES.split(), *keyword.kwlist, *dir(builtins), *helper_names}


class NameTable:
    """Assigns Python identifiers to a program's nodes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._reserved = _collect_reserved_names()
        self.shared = {node: str(node.op) for node in program.get_leaves(Op.PARAM, Op.GRAD)}
        """The nodes that pass between functions, which have the same name in all of them."""
        self._used = {"param", "grad"}
        self._suffix_counts = Counter[str]()

    def get_hint(self, node: Node) -> str | None:
        """Return the preferred name of `node`, which another node may already have."""
        name = self._program.names.get(node) or ("count" if node.op is Op.COUNT else None)
        if name is None and node.op.kind is OpKind.LEAF and node.label.isidentifier():
            name = node.label
        return f"{name}_" if name in self._reserved else name

    def create_unique_name(self, hint: str | None) -> str:
        stem = hint or "x"
        name = hint
        while name is None or name in self._used:
            self._suffix_counts[stem] += 1
            count = self._suffix_counts[stem]
            name = f"{stem}_{count + 1}" if hint else f"{stem}{count}"
        self._used.add(name)
        return name

    def add_shared(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in self.shared:
                self.shared[node] = self.create_unique_name(self.get_hint(node))


@dataclass
class FunctionBody:
    """The statements that compute `nodes` from `inputs`, and keep `results` live to the end."""

    printer: ExpressionPrinter
    names: NameTable
    inputs: Sequence[Node]
    nodes: Sequence[Node]
    results: Sequence[Node]
    predicates: Mapping[Node, Predicate] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.names.add_shared(self.inputs)
        shared = self.names.shared
        self._expressions = {node: SourceExpression(shared[node]) for node in self.inputs}
        self._nodes_by_name = {shared[node]: node for node in self.inputs}
        self._indices = {node: index for index, node in enumerate(self.nodes)}
        self._inlined = self._select_inlined_nodes()
        self._last_uses = self._compute_last_uses()

    def get_code(self, node: Node) -> str:
        """Return the source of an input or a constant, or of any node after `emit_lines`."""
        return self._get_expression(node).code

    def emit_lines(self) -> list[str]:
        lines = []
        for test, statements in groupby(self._emit_statements(), key=lambda pair: pair[0]):
            lines += [f"if {test}:"] if test else []
            lines += ["    " * bool(test) + statement for _, statement in statements]
        return lines

    def _get_expression(self, node: Node) -> SourceExpression:
        if node.op is Op.CONSTANT:
            return format_literal(node.value, node.type.is_boolean)
        return self._expressions[node]

    def _get_predicate(self, node: Node) -> Predicate:
        """Return the terms of the node's predicate whose conditions are computed before it."""
        index = self._indices[node]
        return tuple(
            (condition, outcome)
            for condition, outcome in self.predicates.get(node, ())
            if self._indices.get(condition, -1) < index
        )

    def _select_inlined_nodes(self) -> set[Node]:
        use_counts = Counter(operand for node in self.nodes for operand in node.operands)
        variables = {*self.results, *self.names.shared, *self.printer.shareable_nodes}
        variables |= {
            condition for node in self.nodes for condition, _ in self._get_predicate(node)
        }
        sizes: dict[Node, int] = {}
        for node in self.nodes:
            size = 1 + sum(sizes.get(operand, 0) for operand in node.operands)
            is_expression = node.op.kind is not OpKind.GLOBAL and node.op not in RESULT_COUNT
            is_unnamed = node not in variables and self.names.get_hint(node) is None
            if (
                is_expression
                and is_unnamed
                and use_counts[node] == 1
                and size <= _MAX_INLINED_NODES
            ):
                sizes[node] = size
        return set(sizes)

    def _compute_last_uses(self) -> dict[Node, int]:
        last_uses = dict.fromkeys(self.results, len(self.nodes))
        for node in reversed(self.nodes):
            index = last_uses[node] if node in self._inlined else self._indices[node]
            for operand in node.operands:
                last_uses[operand] = max(last_uses.get(operand, 0), index)
            for condition, _ in self._get_predicate(node):
                last_uses[condition] = len(self.nodes)
        return last_uses

    def _assign_name(self, node: Node, index: int) -> str:
        """Reuse the rule's variable name if its previous value is dead at statement `index`."""
        hint = self.names.get_hint(node)
        previous = self._nodes_by_name.get(hint or "")
        if node in self.names.shared:
            name = self.names.shared[node]
        elif hint and previous and self._last_uses.get(previous, 0) <= index:
            name = hint
        else:
            name = self.names.create_unique_name(hint)
        self._nodes_by_name[name] = node
        self._expressions[node] = SourceExpression(name)
        return name

    def _emit_statements(self) -> Iterator[tuple[str, str]]:
        """Yield the `if` test of each statement, or an empty string, and the statement."""
        for index, node in enumerate(self.nodes):
            if node in self._expressions:
                continue
            operands = [self._get_expression(operand) for operand in node.operands]
            if node.op.kind is OpKind.GLOBAL:
                code = self._format_global_reduction(node, operands[0])
                yield "", f"{self._assign_name(node, index)} = {code}"
            elif node in self._inlined:
                self._expressions[node] = self.printer.format_expression(node, operands)
            else:
                value = self.printer.format_expression(node, operands)
                yield self._emit_assignment(node, index, value)

    def _format_global_reduction(self, node: Node, contribution: SourceExpression) -> str:
        """The function yields its contribution, and receives the result for all parameters."""
        if node.operands[0].op is Op.CONSTANT:
            contribution = self.printer.format_scalar(contribution.code)
        code = f"yield {node.label!r}, {contribution.code}"
        # Another parameter's contribution may be float64, which MLX would propagate to the results.
        return (
            code
            if self.printer.dialect.is_eager
            else f"share_cast(shared, ({code}), {COMPUTE_DTYPE})"
        )

    def _emit_assignment(self, node: Node, index: int, value: SourceExpression) -> tuple[str, str]:
        siblings = self._find_sibling_results(node)
        first, *others = map(self._get_predicate, siblings.values())
        common_terms = [term for term in first if all(term in other for other in others)]
        tests = [
            ("" if outcome else "not ") + self.get_code(condition)
            for condition, outcome in common_terms
        ]
        result_indices = range(RESULT_COUNT[node.op]) if node.op in RESULT_COUNT else siblings
        targets = [
            self._assign_name(siblings[i], index) if i in siblings else "_" for i in result_indices
        ]
        return " and ".join(tests), f"{', '.join(targets)} = {value.code}"

    def _find_sibling_results(self, node: Node) -> dict[int, Node]:
        """Return the unassigned results of the call that computes `node`, by result index."""
        start = self._indices[node]
        return {
            other.result_index: other
            for other in reversed(self.nodes[start : start + RESULT_COUNT.get(node.op, 1)])
            if (other.op, other.operands) == (node.op, node.operands)
            and other not in self._expressions
        }


def format_function(
    name: str, parameters: Iterable[str], docstring: str, lines: Iterable[str]
) -> str:
    header = [f"def {name}({', '.join(parameters)}):"]
    header += [f'    """{docstring}"""'] if docstring else []
    return "\n".join(header + [f"    {line}" if line else "" for line in lines])


def format_tuple(items: Sequence[str]) -> str:
    return ", ".join(items) if len(items) > 1 else f"({items[0]},)" if items else "()"
