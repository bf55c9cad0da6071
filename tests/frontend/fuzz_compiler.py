"""Mutates rules, then lowers, plans, emits and runs them.

Random text edits rarely pass the checker. These mutations preserve the syntax, so most do.
"""

import random
import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import optdsl
from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.compiler.substeps.split import ProgramVariant, split_programs
from optdsl.compiler.validate import generate_sample_invocations
from optdsl.diagnostics.errors import UnavailableError
from optdsl.diagnostics.render import render_diagnostics
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import ParameterSpec
from optdsl.frontend.semantic.builtins import FUNCTIONS, PARAMETER_ATTRIBUTES
from optdsl.frontend.semantic.modules import Module
from optdsl.ir.types import DType
from optdsl.ir.verify import verify_program
from optdsl.passes.pipeline import PassOptions, select_passes
from tests.support.programs import RULES_DIRECTORY

_FILES = [Path(__file__).with_name("tour.opt"), *sorted(RULES_DIRECTORY.glob("*.opt"))]
_SAMPLES = [path.read_text(encoding="utf-8") for path in _FILES]
_SHAPES = [(), (1,), (5,), (4, 3), (3, 4), (3, 3), (1, 4), (4, 1), (2, 1, 3), (4, 2, 2, 3)]
_NUMBERS = ["0", "1", "2", "-1", "0.5", "inf", "(0 / 0)", "1e-50", "1e300", "true", "false"]
_OPERATORS = ["+", "-", "*", "/", "%", "^", "@", "<", "==", ">=", "and", "or"]
_EXPRESSION_TEMPLATES = [
    *(f"{name}(X)" for name, signature in FUNCTIONS.items() if len(signature.required) == 1),
    *(f"(X {operator} Y)" for operator in _OPERATORS),
    *(f"{name}(X, axis = {axis})" for name in ("sum", "amax", "sort_rank") for axis in (0, -1)),
    *["(X if Y else Z)", "(X if step > 1 else Y)", "(Y if ndim == 2 else X)", "Y"] * 4,
    *["X.T", "(not X)", "(-X)", "atan2(X, Y)", "clamp(X, Y, Z)", "as_param(as_matrix(X).T)"],
    *["(X * uniform())", "eye(rows(X))", "(X * global_sum(Y))", "momentum(X)", "(X in [Y, Z])"],
    *["[X, Y][Z]", "[X, [Y]][1][0]", "([X] + [Y])[-1]", "[X, Y]", "([X] if Y else [Z])[0]"],
    *["X[Y]", "X[Y:Z]", "X[..., :Y]", "len([X, Y][Z:])", "(X in range(Y, Z))"],
]
_VALUE = re.compile(r"(?<=[-+*/=(] )[a-z_]\w*\b(?!\(| =)|(?<=[-+*/] )\d[\d.]*(?![\w.])")
_ASSIGNMENT = re.compile(r"^( +)((\w+) [-+*/]?= .*[^,(\n])$", re.MULTILINE)


def generate_mutated_source(seed: int) -> str:
    generator = random.Random(seed)
    text = generator.choice(_SAMPLES)
    for _ in range(generator.choice([1, 2, 3, 5, 8])):
        text = generator.choice([_edit_value, _edit_value, _wrap_line])(text, generator)
    return text


def _choose_operand(text: str, end: int, generator: random.Random) -> str:
    """Choose a value that is likely to be in scope at offset `end`."""
    declaration = text[:end].rpartition("\n\n")[2].rpartition("\n")[0]
    names = re.findall(r"(\w+) = ", declaration)
    pool = generator.choice(
        [names, names, ["param", "grad", "step"], _NUMBERS, list(PARAMETER_ATTRIBUTES)]
    )
    return generator.choice(pool or _NUMBERS)


def _edit_value(text: str, generator: random.Random) -> str:
    if not (match := generator.choice(list(_VALUE.finditer(text)) or [None])):
        return text
    parts = {
        "X": match[0],
        **{key: _choose_operand(text, match.start(), generator) for key in "YZ"},
    }
    replacement = re.sub(
        "[XYZ]", lambda placeholder: parts[placeholder[0]], generator.choice(_EXPRESSION_TEMPLATES)
    )
    return text[: match.start()] + replacement + text[match.end() :]


def _wrap_line(text: str, generator: random.Random) -> str:
    if not (match := generator.choice(list(_ASSIGNMENT.finditer(text)) or [None])):
        return text
    indent, line, name = match.groups()
    condition, other = (_choose_operand(text, match.start(), generator) for _ in range(2))
    lines = generator.choice(
        [
            [f"if {condition} > 0.5:", f"    {line}", "else:", f"    {name} = {other}"],
            [f"if {condition} > 0.5:", f"    {line}"],
            ["repeat 2:", f"    {line}"],
            [f"for item in [{condition}, {other}]:", f"    {line}", f"    {name} += item"],
            [line, f"{name}, _ = {other}, {name}"],
            [line, f"{name}[{condition}] += {other}"],
            [line, f"if {condition} > 1: return"],
            [line, f"{name} = {other}"],
            [line, f"{name}, _ = {generator.choice(['qr', 'eigh'])}(as_matrix({name}))"],
        ]
    )
    replacement = "\n".join(indent + new_line for new_line in lines)
    return text[: match.start()] + replacement + text[match.end() :]


def compile_module(module: Module, seed: int) -> Iterator[str]:
    """For each rule in `module`, yield its diagnostic codes, or "emitted" on success."""
    generator = random.Random(seed)
    for definition in module.local_definitions:
        for invocation, arguments in generate_sample_invocations(definition):
            dtype = generator.choice([DType.FLOAT32, DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16])
            parameter = ParameterSpec("weight", generator.choice(_SHAPES), dtype, dtype)
            try:
                lowered = lower_rule(invocation, arguments, parameter)
            except optdsl.RuleError as error:
                assert render_diagnostics(error.diagnostics).replace("\n", "").isprintable()
                yield from (diagnostic.code.value for diagnostic in error.diagnostics)
                continue
            substeps = split_programs((ProgramVariant(lowered.program, dtype, DType.FLOAT32),))
            programs = [program for substep in substeps for program in substep.programs]
            for program in filter(None, (*programs, lowered.evaluation_program)):
                for run_pass in select_passes(
                    PassOptions(float32_scalars=True, stochastic_rounding=True)
                ):
                    verify_program(program := run_pass(program))
            for target in TARGETS:
                try:
                    text = emit_source(target, invocation, arguments, parameter)
                except UnavailableError:
                    continue
                if target in ("numpy", "mlx"):
                    compile(text, target, "exec")
            yield "emitted"


def run_optimizers(text: str, seed: int) -> None:
    """Run two updates with each optimizer in `text`. Only `optdsl.Error` may be raised."""
    shape = random.Random(seed).choice(_SHAPES)
    sample_normal = np.random.default_rng(seed).standard_normal
    with warnings.catch_warnings(action="ignore", category=optdsl.OptdslWarning):
        try:
            rules = optdsl.loads(text)
        except optdsl.RuleError:
            return
    for rule in (rules[name] for name in rules if rules[name].kind == "optimizer"):
        params = {"weight": sample_normal(shape, np.float32)}
        available_inputs = {"loss": 0.5, "hessian": {"weight": sample_normal(shape, np.float32)}}
        inputs = {
            name: value for name, value in available_inputs.items() if f"input {name}" in text
        }
        try:
            optimizer = rule(backend="numpy")
            for _ in range(2):
                grads = {"weight": sample_normal(shape, np.float32)}
                optimizer.update(params, grads, closure=partial(tuple, (0.5, grads)), **inputs)
            optimizer.evaluation_parameters(params)
        except optdsl.Error:
            continue
