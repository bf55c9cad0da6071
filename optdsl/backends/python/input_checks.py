"""Emits the code with which a standalone module verifies its program's preconditions."""

from optdsl.backends.python.dialects import OPERATORS
from optdsl.backends.python.emitter import GeneratedModule
from optdsl.backends.python.expressions import ExpressionPrinter
from optdsl.backends.python.statements import FunctionBody, format_function, format_tuple
from optdsl.ir.nodes import (
    Node,
    collect_ancestors,
    make_constant,
    make_elementwise,
    substitute_operands,
)
from optdsl.ir.ops import Op
from optdsl.ir.preconditions import Preconditions
from optdsl.ir.storage_format import StorageFormat

_MAX_EXCERPT_LENGTH = 80


def describe_shape(shape: tuple[int, ...]) -> str:
    """Return the shapes that are equivalent to `shape` in lowering, such as `(d0, 1)`."""
    lengths = [str(length) if length < 2 else f"d{axis}" for axis, length in enumerate(shape)]
    return f"({', '.join(lengths)}{',' * (len(lengths) == 1)})"


class InputCheckEmitter:
    def __init__(self, module: GeneratedModule, preconditions: Preconditions) -> None:
        self._module, self._preconditions = module, preconditions
        self._printer = ExpressionPrinter(module.dialect, module.program, "xp.float64", ())
        self._arguments = module.program.get_leaves(Op.ARGUMENT, Op.SCHEDULED)
        self._guards = self._build_guards()
        self.keywords = ["names"] if preconditions.glob_matches else []
        """The keyword parameters that `apply` needs only for its checks."""

    def format_parameter_check(self, description: str) -> str:
        return f"check_parameter({description}, param, PARAMETER_DTYPE, PARAMETER_SHAPE)"

    def emit_checked_return(self, results: str) -> list[str]:
        """Return the statements of `apply` that run every check, and then return `results`."""
        lines = [f"check_inputs({', '.join(self._list_sequences())})"]
        if not self._guards:
            return [*lines, f"return {results}"]
        arguments = ["params, grads", *map(self._module.names.shared.__getitem__, self._arguments)]
        lines.append(f"is_valid = check_guards(evaluate_guards, {', '.join(arguments)})")
        return [*lines, f"return mask_results(is_valid, {results})"]

    def emit_definitions(self) -> list[str]:
        preconditions = self._preconditions
        shape = preconditions.shape
        lengths = None if shape is None else tuple(n if n < 2 else None for n in shape)
        constants = [
            f"PARAMETER_DTYPE = {self._module.dialect.format_dtype(preconditions.dtype)}",
            f"PARAMETER_SHAPE = {lengths}",
        ]
        guard_functions = [self._emit_guard_function()] if self._guards else []
        return ["\n".join(constants), self._emit_input_function(), *guard_functions]

    def _list_tensor_inputs(self) -> list[str]:
        inputs = self._module.program.get_leaves(Op.INPUT)
        return [self._module.names.shared[node] for node in inputs if node.is_tensor]

    def _list_sequences(self) -> list[str]:
        return ["params", "grads", "states", *self._list_tensor_inputs(), *self.keywords]

    def _emit_input_function(self) -> str:
        program, sequences = self._module.program, self._list_sequences()
        loop = [
            "param = grad if param is None else param",
            self.format_parameter_check("f'params[{index}]'"),
            "shape = getattr(param, 'shape', ())",
        ]
        if program.get_leaves(Op.GRAD):
            dtypes = "PARAMETER_DTYPE" + ", compute_dtype" * (
                self._preconditions.dtype.itemsize < 4
            )
            loop.append(f"check_array(f'grads[{{index}}]', grad, shape, {dtypes})")
        loop += [
            f"check_array(f'{name}[{{index}}]', {name}[index], shape, compute_dtype)"
            for name in self._list_tensor_inputs()
        ]
        if self.keywords:
            # Escaped dots keep `assemble_module` from renaming an `xp.` inside a pattern.
            patterns = repr(dict(self._preconditions.glob_matches)).replace("xp.", r"xp\x2e")
            loop.append(f"check_name(f'names[{{index}}]', names[index], {patterns})")
        loop.append("check_state(f'states[{index}]', states[index], {")
        loop += [f"    {n.label!r}: {self._format_state_type(n)}," for n in program.state_nodes]
        lines = [
            f"check_lengths({', '.join(f'{name}={name}' for name in sequences)})",
            "for index, (param, grad) in enumerate(zip(params, grads)):",
            *(f"    {line}" for line in [*loop, "})"]),
        ]
        docstring = "Raise ValueError unless the arrays are those that the code was generated for."
        return format_function("check_inputs", sequences, docstring, lines)

    def _format_state_type(self, leaf: Node) -> str:
        assert leaf.storage
        shape = self._printer.format_shape(leaf.shape) if leaf.is_tensor else "()"
        dtype = self._module.dialect.format_dtype(leaf.storage.array_dtype)
        if isinstance(storage := leaf.storage, StorageFormat):
            shape = f"(math.ceil(math.prod({shape}) / {storage.block_size}), {storage.block_bytes})"
        elif leaf.op is Op.STATE and not leaf.is_tensor:
            dtype = "compute_dtype"
        return f"({shape}, {dtype})"

    def _build_guards(self) -> dict[Node, str]:
        """Return each condition that a caller can falsify, with its description."""
        preconditions = self._preconditions
        keywords = {node.label: node for node in self._arguments}
        replacements: dict[Node, Node] = {}
        for node in collect_ancestors(preconditions.guards):
            if node.op in (Op.ARGUMENT, Op.SCHEDULED):
                default = make_constant(preconditions.arguments.get(node.label, 0))
                replacements[node] = keywords.get(node.label, default)
            elif node.op is Op.LAYER:
                replacements[node] = make_constant(preconditions.arguments[node.key])
            elif node.op is Op.ATTRIBUTE:
                replacements[node] = make_constant(node.value, node.type.is_boolean)
            else:
                replacements[node] = substitute_operands(node, replacements)
        guards = {}
        for guard, expected in preconditions.guards.items():
            condition = replacements[guard]
            leaves = [node for node in collect_ancestors([guard]) if not node.operands]
            if all(replacements[leaf].op is Op.CONSTANT for leaf in leaves) or any(
                leaf.op is Op.SCHEDULED and leaf.label not in keywords for leaf in leaves
            ):
                continue
            if not guard.type.is_boolean:
                condition = make_elementwise(Op.EQUAL, condition, make_constant(expected))
            elif not expected:
                condition = make_elementwise(Op.NOT, condition)
            value = str(bool(expected)).lower() if guard.type.is_boolean else f"{expected:g}"
            guards[condition] = f"`{_describe_guard(guard)}` to be {value}"
        return guards

    def _emit_guard_function(self) -> str:
        names, arguments = self._module.names, self._arguments
        nodes = [
            node
            for node in collect_ancestors(self._guards)
            if node.op is not Op.CONSTANT and node not in arguments
        ]
        body = FunctionBody(self._printer, names, arguments, nodes, list(self._guards))
        used = {operand for node in nodes for operand in node.operands} | set(self._guards)
        lines = [
            f"{names.shared[node]} = {self._printer.format_scalar(names.shared[node]).code}"
            for node in arguments
            if node in used
        ]
        lines += [*body.emit_lines(), "return ["]
        for condition, description in self._guards.items():
            leaves = set(collect_ancestors([condition]))
            values = [f"{names.shared[n]!r}: {names.shared[n]}" for n in arguments if n in leaves]
            values += ["'shape': shape"] * any(leaf.op is Op.LENGTH for leaf in leaves)
            items = [body.get_code(condition), repr(description), f"{{{', '.join(values)}}}"]
            lines.append(f"    ({format_tuple(items)}),")
        lines.append("]")
        if not self._module.dialect.is_eager:
            lines = ["with xp.stream(xp.cpu):", *(f"    {line}" for line in lines)]
        docstring = "Return each assumption's outcome, its description and the values it reads."
        parameters = ["shape", *map(names.shared.__getitem__, arguments)]
        return format_function("evaluate_guards", parameters, docstring, lines)


def _describe_guard(guard: Node) -> str:
    """Return the guard's source text, or else its operation applied to its operands."""
    if guard.op is Op.LENGTH:
        return guard.extent.format_expression("shape[{}]")
    if guard.span is None and guard.op is Op.CONSTANT:
        return f"{guard.value:.10g}"
    if guard.span is None and guard.op in OPERATORS:
        return f" {OPERATORS[guard.op][0]} ".join(map(_describe_guard, guard.operands))
    text = guard.span.text if guard.span else guard.label or str(guard.op)
    return " ".join(text.split())[:_MAX_EXCERPT_LENGTH]
