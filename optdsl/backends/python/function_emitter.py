"""Splits a program into three Python functions, by how often their values change.

`compute_constants` runs when a hyperparameter changes. `run_prologue` runs once per step, on
vectors with one scalar per parameter. `update_parameter` runs once per step for each parameter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from optdsl.backends.python.dialects import COMPUTE_DTYPE, PythonDialect
from optdsl.backends.python.expressions import ExpressionPrinter
from optdsl.backends.python.kept_blocks import KeptBlocks
from optdsl.backends.python.statements import FunctionBody, NameTable, format_function, format_tuple
from optdsl.ir.nodes import Node, Output, Program, collect_ancestors
from optdsl.ir.ops import BindingTime, Op, OpKind
from optdsl.ir.predicates import compute_predicates
from optdsl.ir.storage_format import StorageFormat

_INPUT_OPS = (Op.ARGUMENT, Op.LAYER, Op.SCHEDULED, Op.COUNT, Op.INPUT, Op.STATE, Op.PARAM, Op.GRAD)
_SHAPE_DEPENDENT_OPS = (Op.LENGTH, Op.BROADCAST, Op.RESHAPE, Op.SLICE, Op.EYE, Op.POSITION)


@dataclass(frozen=True)
class GeneratedFunction:
    """The source and signature of a generated function.

    It takes `implicit_parameters`, then `inputs`. It returns `exports`, then the new values of
    `outputs`.
    """

    name: str
    text: str
    inputs: tuple[Node, ...]
    exports: tuple[Node, ...] = ()
    outputs: tuple[Output, ...] = ()
    implicit_parameters: tuple[str, ...] = ()
    """`shape`, `random_key` and `shared`, where the function uses them."""


class FunctionEmitter:
    """Emits the functions of one program, with consistent names for the values they exchange."""

    def __init__(self, program: Program, dialect: PythonDialect) -> None:
        self.program, self.dialect = program, dialect
        self.names = NameTable(program)
        self.names.add_shared(program.get_leaves(*_INPUT_OPS))
        self._scalar_dtype = "xp.float64" if dialect.is_eager else COMPUTE_DTYPE

    def emit_constants(self, exports: Sequence[Node]) -> GeneratedFunction:
        nodes = self._sort_nodes(collect_ancestors(exports))
        inputs = [node for node in nodes if node.op in (Op.ARGUMENT, Op.LAYER)]
        computed = [node for node in nodes if node not in inputs]
        printer = ExpressionPrinter(self.dialect, self.program, "xp.float64", ())
        self.names.add_shared(exports)
        body = FunctionBody(printer, self.names, inputs, computed, exports)
        lines = [*_emit_scalar_casts(body, inputs), *body.emit_lines()]
        cast = "" if self.dialect.is_eager else f".astype({COMPUTE_DTYPE})"
        results = [body.get_code(node) + cast * (not node.type.is_boolean) for node in exports]
        lines.append(f"return {format_tuple(results)}")
        if not self.dialect.is_eager:
            lines = ["with xp.stream(xp.cpu):", *(f"    {line}" for line in lines)]
        docstring = "Compute in float64 the values that depend only on hyperparameters and shape."
        return self._build_function("compute_constants", docstring, body, lines, exports, ())

    def emit_scalar_function(
        self, name: str, nodes: Iterable[Node], exports: Sequence[Node], outputs: Sequence[Output]
    ) -> GeneratedFunction:
        """Emit arithmetic on scalars, or on vectors of them. An export may also be an input."""
        printer = ExpressionPrinter(self.dialect, self.program, self._scalar_dtype, ())
        self.names.add_shared(exports)
        body = self._build_body(printer, nodes, exports, outputs)
        uncast = [node for node in body.inputs if node.op in (Op.SCHEDULED, Op.INPUT, Op.STATE)]
        # A schedule's step keeps its integer dtype if the program splits it.
        split = {
            node.operands[0] for node in body.nodes if node.op in (Op.COUNT_HIGH, Op.COUNT_LOW)
        }
        uncast = [node for node in uncast if node not in split]
        lines = [*_emit_scalar_casts(body, uncast), *body.emit_lines()]
        results = [body.get_code(node) for node in exports]
        results += [self._format_output(body, output) for output in outputs]
        lines.append(f"return {format_tuple(results)}")
        docstring = "Compute the scalars of one step."
        return self._build_function(name, docstring, body, lines, exports, outputs)

    def emit_tensor_function(
        self,
        name: str,
        nodes: Iterable[Node],
        outputs: Sequence[Output],
        exports: Sequence[Node] = (),
        is_stacked: bool = False,
    ) -> GeneratedFunction:
        """Emit the tensor operations of one parameter, or of a stack of parameters."""
        program, is_eager, nodes = self.program, self.dialect.is_eager, list(nodes)
        printer = ExpressionPrinter(
            self.dialect,
            program,
            self._scalar_dtype,
            set(nodes),
            has_tensors=True,
            is_stacked=is_stacked,
            shareable_nodes=() if is_eager or is_stacked else _find_shareable_nodes(nodes, outputs),
        )
        kept_blocks = KeptBlocks(outputs, nodes, self.names, is_eager)
        body = self._build_body(
            printer,
            nodes,
            [*exports, *kept_blocks.conditions],
            outputs,
            uses_predicates=is_eager and not is_stacked,
        )
        lines = kept_blocks.emit_aliases(body)
        lines += [
            _emit_decoding(body, node)
            for node in body.inputs
            if node.is_tensor and node.storage not in (None, program.compute_dtype)
        ]
        lines += body.emit_lines()
        output_codes = [
            self._format_output(body, output, outputs[:index])
            for index, output in enumerate(outputs)
        ]
        lines += kept_blocks.emit_selection(body, output_codes)
        if not is_eager:
            _fuse_outputs(outputs, output_codes, program)
        results = [body.get_code(node) for node in exports] + output_codes
        lines.append(f"return {format_tuple(results)}")
        docstring = "Run the tensor operations of one parameter."
        return self._build_function(name, docstring, body, lines, exports, outputs)

    def _sort_nodes(self, nodes: Iterable[Node]) -> list[Node]:
        """Drop constants and duplicates, and use the program's order if it has every node."""
        unique = dict.fromkeys(node for node in nodes if node.op is not Op.CONSTANT)
        ordered = [node for node in self.program.body if node in unique]
        return ordered if len(ordered) == len(unique) else list(unique)

    def _build_body(
        self,
        printer: ExpressionPrinter,
        nodes: Iterable[Node],
        exports: Sequence[Node],
        outputs: Sequence[Output],
        uses_predicates: bool = False,
    ) -> FunctionBody:
        counters = [output.target for output in outputs if output.target.op is Op.COUNT]
        results = [*exports, *(output.value for output in outputs), *counters]
        nodes = self._sort_nodes(nodes)
        computed = set(nodes)
        used = [*(operand for node in nodes for operand in node.operands), *results]
        inputs = self._sort_nodes(node for node in used if node not in computed)
        inputs.sort(key=lambda node: (not node.is_tensor, node.op not in (Op.PARAM, Op.GRAD)))
        predicates = compute_predicates(self.program) if uses_predicates else {}
        return FunctionBody(printer, self.names, inputs, nodes, results, predicates)

    def _format_output(
        self, body: FunctionBody, output: Output, earlier_outputs: Sequence[Output] = ()
    ) -> str:
        """Return the expression of an output's new value, in the dtype that it is stored in."""
        target, value = output.target, output.value
        code = body.get_code(value)
        if target.op is Op.COUNT:
            count = f"{body.get_code(target)} + {'1' if code == 'True' else code}"
            is_python_int = self.dialect.is_eager and body.printer.has_tensors
            return f"xp.int32({count})" if is_python_int else count
        assert target.storage
        has_compute_dtype = target.storage is self.program.compute_dtype
        if not target.is_tensor:
            dtype = self.dialect.format_dtype(target.storage.array_dtype)
            return f"xp.array({code}, {COMPUTE_DTYPE if has_compute_dtype else dtype})"
        if not has_compute_dtype:
            return self.dialect.format_encoding(code, target.storage)
        is_new_array = value.is_pointwise and not value.is_branch and value.op is not Op.BROADCAST
        may_alias = not is_new_array or any(other.value is value for other in earlier_outputs)
        return f"{code}.copy()" if may_alias and self.dialect.is_eager else code

    def _build_function(
        self,
        name: str,
        docstring: str,
        body: FunctionBody,
        lines: list[str],
        exports: Sequence[Node],
        outputs: Sequence[Output],
    ) -> GeneratedFunction:
        is_random = any(node.is_random for node in body.nodes)
        uses_shape = (
            is_random
            or any(isinstance(node.storage, StorageFormat) for node in body.inputs)
            or any(node.op in _SHAPE_DEPENDENT_OPS for node in body.nodes)
        )
        shares_results = bool(body.printer.shareable_nodes)
        implicit_parameters = (
            ("shape",) * uses_shape + ("random_key",) * is_random + ("shared",) * shares_results
        )
        parameters = [*implicit_parameters, *(self.names.shared[node] for node in body.inputs)]
        text = format_function(name, parameters, docstring, lines)
        return GeneratedFunction(
            name, text, tuple(body.inputs), tuple(exports), tuple(outputs), implicit_parameters
        )


def _find_shareable_nodes(nodes: Sequence[Node], outputs: Sequence[Output]) -> set[Node]:
    """Return the `nodes` that read a parameter's tensors only through global reductions."""
    shareable: set[Node] = set()
    computed, stored = set(nodes), {output.value for output in outputs}
    for node in nodes:
        has_shared_operands = all(
            operand in shareable or not (operand.is_tensor or operand in computed)
            for operand in node.operands
        )
        # A stored array must be a separate object, because `x += 1` mutates it.
        is_private = node.is_random or node in stored
        if node.op.kind is OpKind.GLOBAL or (has_shared_operands and not is_private):
            shareable.add(node)
    return shareable


def _emit_scalar_casts(body: FunctionBody, inputs: Iterable[Node]) -> list[str]:
    names = map(body.get_code, inputs)
    return [f"{name} = {body.printer.format_scalar(name).code}" for name in names]


def _emit_decoding(body: FunctionBody, leaf: Node) -> str:
    """Return the statement that converts a stored tensor to the compute dtype."""
    name = decoded = body.get_code(leaf)
    if isinstance(leaf.storage, StorageFormat):
        decoded = f"{leaf.storage.decoder}({name}, {body.printer.format_shape(leaf.shape)})"
    return f"{name} = {decoded}.astype({COMPUTE_DTYPE})"


def _fuse_outputs(outputs: Sequence[Output], output_codes: list[str], program: Program) -> None:
    """Make the new parameter depend on independent states, such as Lion's momentum.

    `mx.compile` then computes them in the same kernel. Modifies `output_codes`.
    """
    indices = {
        output: index
        for index, output in enumerate(outputs)
        if output.target.storage is program.compute_dtype
    }
    for root, root_index in indices.items():
        if root.target.op is Op.PARAM:
            independent = _find_independent_values([output.value for output in indices], root.value)
            codes = [
                output_codes[i] for output, i in indices.items() if output.value in independent
            ]
            if codes:
                arguments = ", ".join([output_codes[root_index], *codes])
                output_codes[root_index] = f"fuse_outputs({arguments})"


def _find_independent_values(values: Sequence[Node], root: Node) -> list[Node]:
    """Return the values that could be outputs of `root`'s kernel, but have no consumer in it."""
    fusable = [
        value
        for value in values
        if value.type == root.type and value.is_pointwise and not value.is_branch
    ]
    if root not in fusable:
        return []
    consumed = set(collect_ancestors(operand for value in fusable for operand in value.operands))
    return [value for value in fusable if value not in consumed and value is not root]


def emit_functions(
    program: Program, dialect: PythonDialect
) -> tuple[NameTable, GeneratedFunction, GeneratedFunction, GeneratedFunction]:
    """Return the names, and `compute_constants`, `run_prologue` and `update_parameter`."""

    def is_static(node: Node) -> bool:
        return node.binding_time <= BindingTime.ATTRIBUTE

    emitter = FunctionEmitter(program, dialect)
    # An ordered set of the tensors, the global reductions, and the nodes that depend on either.
    per_parameter: dict[Node, None] = {}
    for node in program.body:
        if (
            node.is_tensor
            or node.op.kind is OpKind.GLOBAL
            or any(operand in per_parameter for operand in node.operands)
        ):
            per_parameter[node] = None
    outputs = sorted(program.outputs, key=lambda output: output.target.op is not Op.PARAM)
    update_nodes = [node for node in per_parameter if node.op.kind is not OpKind.LEAF]
    update_outputs = [output for output in outputs if output.value in per_parameter]
    scalar_inputs = [
        operand
        for node in update_nodes
        for operand in node.operands
        if operand not in per_parameter
    ]
    scalar_inputs += [output.target for output in update_outputs if output.target.op is Op.COUNT]
    emitter.names.add_shared(node for node in scalar_inputs if node.op is not Op.CONSTANT)
    prologue = emitter.emit_scalar_function(
        "run_prologue",
        [
            node
            for node in program.body
            if node not in per_parameter and not is_static(node) and node.operands
        ],
        exports=[node for node in dict.fromkeys(scalar_inputs) if not is_static(node)],
        outputs=[output for output in outputs if output.value not in per_parameter],
    )
    update = emitter.emit_tensor_function("update_parameter", update_nodes, update_outputs)
    static_inputs = dict.fromkeys(filter(is_static, (*prologue.inputs, *update.inputs)))
    return emitter.names, emitter.emit_constants(list(static_inputs)), prologue, update
