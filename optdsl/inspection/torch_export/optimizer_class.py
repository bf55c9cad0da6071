"""Prints the `torch.optim.Optimizer` subclass that calls a translated rule."""

import re
from collections.abc import Collection

from optdsl.frontend.semantic import builtins
from optdsl.inspection.torch_export.code import format_call, format_literal, join_items
from optdsl.inspection.torch_export.entry import OptimizerEntry
from optdsl.inspection.torch_export.translation.scope import Line, Program
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options

_ADD_PARAM_GROUP = """
def add_param_group(self, param_group):
    check_arguments(**self.defaults | param_group)
    super().add_param_group(param_group)
"""
_LOAD_STATE_DICT = """
def load_state_dict(self, state_dict):
    with torch.optim.preserve_state_dtype_on_load():
        super().load_state_dict(state_dict)
"""
_STEP_WITHOUT_CONTEXT = """
for group in self.param_groups:
    for tensor in group["params"]:
        if tensor.grad is not None and tensor.numel() > 0:
            state = self.state[tensor]
            param, grad = read_parameter(tensor, state)
            param = {call}
            write_parameter(tensor, state, param)
"""
_EVALUATION_PARAMETERS = '''
@torch.no_grad()
def evaluation_parameters(self):
    """Return the weights to evaluate with, by parameter. The model keeps its own."""
    tensors = [tensor for group in self.param_groups for tensor in group["params"]]
    results = {x: self.state.get(x, {}).get("evaluation/", {"weights": x}) for x in tensors}
    return {x: result["weights"].to(x, copy=True) for x, result in results.items()}
'''
_METRICS = '''
@property
def metrics(self):
    """For each metric, its latest value by parameter. It needs `metrics=True`."""
    metrics = {}
    for group in self.param_groups:
        for tensor in group["params"]:
            for name, value in self.state.get(tensor, {}).get("metrics/", {}).items():
                metrics.setdefault(name, {})[tensor] = value
    return metrics
'''


def format_class_name(program: Program, hyperparameters: Hyperparameters) -> str:
    """Return the name in PascalCase, such as `LookaheadAdamw` for `lookahead(adamw)`."""
    words = re.split(r"[_(), ]+", hyperparameters.name)
    name = "".join(word[:1].upper() + word[1:] for word in words)
    return program.names.create_name(name if name.isidentifier() else f"Optimizer{name}")


def translate_constructor(
    program: Program, entry: OptimizerEntry, options: Options, members: Collection[str]
) -> list[Line]:
    """`members` are the methods of the helper classes that the rule uses."""
    used_options = {
        "layout": "Context.get_channel_axes" in members,
        "batch_axes": "Context.batch_axes" in members,
        "role": "Context.role" in members,
        "seed": "Context.draw_sample" in members,
        "metrics": "metric" in program.features,
    }
    names = [name for name, is_used in used_options.items() if is_used]
    parameters = [f"{name}={default}" for name, default in entry.defaults.items()]
    parameters += ["*"] * bool(names)
    parameters += [f"{name}={format_literal(getattr(options, name))}" for name in names]
    lines = [(0, format_call("def __init__", "self", "params", *parameters) + ":")]
    if "seed" in names:
        lines += [(1, "if seed is None:"), (2, "seed = int(torch.randint(2**62, ()))")]
    items = (f"{format_literal(name)}: {name}" for name in (*entry.defaults, *names))
    reads_module = "ModelStep.named_tensors" in members or "Context.check_batch_axes" in members
    params = "describe_module(params)" if reads_module else "params"
    lines.append((1, f"defaults = {{{join_items(items)}}}"))
    return [*lines, (1, f"super().__init__({params}, defaults)")]


def translate_methods(program: Program, entry: OptimizerEntry) -> list[list[Line]]:
    methods = [_parse_lines(_ADD_PARAM_GROUP)] * bool(program.checked_arguments)
    methods += [_parse_lines(_LOAD_STATE_DICT), _translate_step(program, entry)]
    if program.uses_context:
        methods.append([(0, "def _update(self, context):")])
        methods[-1] += [(1, "group = context.group")] * bool(entry.defaults)
        methods[-1].append((1, f"return {entry.call}"))
    methods += [_parse_lines(_EVALUATION_PARAMETERS)] * ("evaluate" in program.features)
    return methods + [_parse_lines(_METRICS)] * ("metric" in program.features)


def _translate_step(program: Program, entry: OptimizerEntry) -> list[Line]:
    inputs = ["*"] * bool(program.inputs) + [f"{name}=None" for name in program.inputs]
    # The closure supplies the input `loss`, unless that is passed too.
    has_loss = program.inputs.get("loss") is False
    loss = program.names.get_temporary("closure_loss") if "loss" in program.inputs else "loss"
    lines = [
        (0, "@torch.no_grad()"),
        (0, format_call("def step", "self", "closure=None", *inputs) + ":"),
        (1, "with torch.enable_grad():"),
        (2, f"{loss} = None if closure is None else closure()"),
        *[(1, f"loss = {loss} if loss is None else loss")] * has_loss,
    ]
    if program.uses_context:
        lines += _translate_context_loop(program, entry)
    else:
        loop = _parse_lines(_STEP_WITHOUT_CONTEXT)
        lines += [(depth + 1, text.replace("{call}", entry.call)) for depth, text in loop]
    return [*lines, (1, f"return {loss}")]


def _translate_context_loop(program: Program, entry: OptimizerEntry) -> list[Line]:
    model = format_call("ModelStep", "self", "closure", *(f"{x}={x}" for x in program.inputs))
    lines = [(1, f"contexts = iterate_contexts({model})")]
    results = "((context, self._update(context)) for context in contexts)"
    if entry.is_generator:
        results = "run_in_lockstep({context: self._update(context) for context in contexts})"
    if program.features & {"sibling", *builtins.MODEL_EVALUATIONS}:
        lines.append((1, "# The rule reads the old weights of other parameters."))
        results = f"list({results})" if entry.is_generator else f"[{results[1:-1]}]"
    elif not entry.is_generator:
        return [
            *lines,
            (1, "for context in contexts:"),
            (2, "context.commit_step(self._update(context))"),
        ]
    return [*lines, (1, f"for context, param in {results}:"), (2, "context.commit_step(param)")]


def _parse_lines(source: str) -> list[Line]:
    lines = source.strip().split("\n")
    return [((len(line) - len(line.lstrip())) // 4, line.lstrip()) for line in lines]
