"""`optdsl trace`."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer

from optdsl.api.optimizer import Optimizer
from optdsl.api.trace import trace
from optdsl.cli import output
from optdsl.cli.options import OptionAssignment, RuleArgument, SetOption, parse_assignment
from optdsl.cli.rule_reference import build_optimizer
from optdsl.diagnostics.errors import Error, RuleError
from optdsl.experiments.inputs import find_required_inputs

_PARAM_NAME = "weight"
_DEFAULT_VECTOR, _DEFAULT_MATRIX = [1.0, -2.0], [[1.0, -2.0], [0.5, 3.0]]
_NUMBER_PATTERN = re.compile(r"[^\[\],\s]+")


def run_trace(
    reference: RuleArgument,
    steps: Annotated[int, typer.Option(min=1, max=1000, help="The number of updates.")] = 3,
    param_text: Annotated[
        str | None,
        typer.Option(
            "--param", metavar="VALUES", help="The initial weights: 1.5, 1,-2 or '[[1,2],[3,4]]'."
        ),
    ] = None,
    gradient_texts: Annotated[
        list[str] | None,
        typer.Option(
            "--grad",
            metavar="VALUES",
            help="The gradient; repeat it for later steps. By default that of sum(param^2) / 2.",
        ),
    ] = None,
    input_assignments: Annotated[
        list[OptionAssignment] | None,
        typer.Option(
            "--input",
            parser=parse_assignment,
            metavar="NAME=VALUES",
            help="An `input` of the rule.",
        ),
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Print every value that an optimizer computes, step by step."""
    optimizer = build_optimizer(reference, assignments, seed=0)
    gradients = [_parse_array(text, "--grad") for text in gradient_texts or ()]
    if len(gradients) > steps:
        step_count = output.format_count(steps, "step")
        raise Error(f"there are {len(gradients)} gradients for {step_count}")
    if param_text is None:
        param = _build_default_param(optimizer, gradients)
    else:
        param = _parse_array(param_text, "--param")
    inputs = _build_inputs(optimizer, param, input_assignments or [])
    get_gradient = _make_gradient_function(gradients)
    params = {_PARAM_NAME: param}
    result = trace(optimizer, params, get_gradient, steps, closure=_evaluate_quadratic, **inputs)
    output.print_line(str(result))


def _evaluate_quadratic(params: dict[str, np.ndarray]) -> tuple[float, dict[str, np.ndarray]]:
    """Return sum(param^2) / 2 and its gradient."""
    return float(np.sum(params[_PARAM_NAME].astype(np.float64) ** 2) / 2), params


def _parse_array(text: str, flag: str) -> np.ndarray:
    try:
        # JSON has no `.5`, `nan` or `inf`, so the numbers are quoted and NumPy converts them.
        quoted = _NUMBER_PATTERN.sub(lambda match: json.dumps(match[0]), text)
        items = json.loads(f"[{quoted}]")
        array = np.array(items[0] if len(items) == 1 else items, np.float64)
    except (ValueError, RecursionError):
        array = np.zeros(0)
    if not array.size:
        message = f"{text!r} is not a tensor; write 1.5, 1,-2 or '[[1,2],[3,4]]'"
        raise typer.BadParameter(message, param_hint=flag)
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _build_default_param(optimizer: Optimizer, gradients: list[np.ndarray]) -> np.ndarray:
    """Return ones in the gradient's shape; else a vector, or a matrix if the rule rejects that."""
    if gradients:
        return np.ones_like(gradients[0])
    vector = np.array(_DEFAULT_VECTOR, np.float32)
    try:
        find_required_inputs(optimizer, {_PARAM_NAME: vector})
    except RuleError:
        return np.array(_DEFAULT_MATRIX, np.float32)
    return vector


def _make_gradient_function(gradients: list[np.ndarray]) -> Callable[[Any], Any]:
    """The last of `gradients` repeats. Without any, the loss is sum(param^2) / 2."""
    if not gradients:
        return lambda params: params
    iterator = itertools.chain(gradients, itertools.repeat(gradients[-1]))
    return lambda _: {_PARAM_NAME: next(iterator)}


def _build_inputs(
    optimizer: Optimizer, param: np.ndarray, assignments: list[OptionAssignment]
) -> dict[str, Any]:
    """Parse the `--input` values. `loss` and `hessian` default to those of sum(param^2) / 2."""
    is_tensor = find_required_inputs(optimizer, {_PARAM_NAME: param})
    rule_name, inputs = optimizer.hyperparameters.name, dict[str, Any]()
    if is_tensor.get("loss") is False:
        inputs["loss"] = lambda params: _evaluate_quadratic(params)[0]
    if is_tensor.get("hessian"):
        inputs["hessian"] = {_PARAM_NAME: np.ones_like(param)}
    for assignment in assignments:
        if assignment.name not in is_tensor:
            raise Error(f"`{rule_name}` has no input `{assignment.name}`")
        array = _parse_array(assignment.text, "--input")
        inputs[assignment.name] = {_PARAM_NAME: array} if is_tensor[assignment.name] else array
    for name in is_tensor.keys() - inputs.keys():
        raise Error(f"`{rule_name}` needs the input `{name}`; add --input {name}=...")
    return inputs
