"""Builds optimizers, IR and source code for tests of the compiler's internals."""

import warnings
from pathlib import Path

import optdsl
from optdsl.compiler.emit import emit_source
from optdsl.frontend.lowering.lower import lower_rule
from optdsl.frontend.lowering.request import ParameterSpec

RULES_DIRECTORY = Path(__file__).parent.parent / "conformance" / "rules"


def build_optimizer(body, arguments="lr = 0.5", helpers="", **keywords):
    """Build an optimizer from the lines of its body, ignoring warnings such as unused names."""
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    with warnings.catch_warnings(action="ignore", category=optdsl.OptdslWarning):
        return optdsl.loads(f"{helpers}\noptimizer rule({arguments}):\n{lines}").rule(**keywords)


def load_conformance_rule(name):
    """Return the last rule of a conformance file, with its default arguments."""
    rules = optdsl.load(RULES_DIRECTORY / f"{name}.opt")
    return rules[list(rules)[-1]]()


def lower_optimizer(optimizer, shape=(4, 3), **attributes):
    resolved = optimizer.hyperparameters.resolve_group()
    return lower_rule(
        resolved.invocation, resolved.numeric_values, ParameterSpec("w", shape, **attributes)
    ).program


def emit_optimizer_source(optimizer, target, shape=(4, 3), stochastic=True, **attributes):
    resolved = optimizer.hyperparameters.resolve_group()
    parameter = ParameterSpec("w", shape, **attributes)
    return emit_source(target, resolved.invocation, resolved.numeric_values, parameter, stochastic)
