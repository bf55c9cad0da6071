"""Generators of rules of any size, each of which can expose quadratic time in the compiler.

`python -m tests.frontend.large_rules 100 400` prints the CPU seconds that each rule takes.
"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress

from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.compiler.specialize import specialize_rule
from optdsl.diagnostics.errors import RuleError, UnavailableError
from optdsl.frontend.lowering.request import Invocation, ParameterSpec
from optdsl.frontend.semantic.modules import load_text
from tests.frontend.invalid_rules import make_rule_source


def expand_patterns(count: int, *patterns: str) -> list[str]:
    """Repeat `patterns` `count` times, with `{0}` as the index and `{1}` as the index plus one."""
    return [pattern.format(index, index + 1) for index in range(count) for pattern in patterns]


def make_chain_source(count: int, *patterns: str) -> str:
    return make_rule_source("x = grad", *expand_patterns(count, *patterns), "param -= lr * x")


RULE_GENERATORS: dict[str, Callable[[int], str]] = {
    "sum": lambda count: make_rule_source(
        "param -= lr * (grad" + "".join(expand_patterns(count, " + grad * {1}")) + ")"
    ),
    "lines": lambda count: make_chain_source(count, "x = x * lr + {1}"),
    "scalars": lambda count: make_chain_source(count, "x += lr * step + {1}"),
    "hyperparameters": lambda count: make_chain_source(count, "x += lr * {1}"),
    "reductions": lambda count: make_chain_source(count, "x /= norm(x)"),
    "independent reductions": lambda count: make_chain_source(count, "x += sum(grad + {1})"),
    "rows": lambda count: make_chain_source(count, "x -= mean(x, axis = 0)"),
    "globals": lambda count: make_chain_source(count, "x /= global_norm(x)"),
    "products": lambda count: make_chain_source(count, "x = x @ x.T @ x + 1"),
    "decompositions": lambda count: make_chain_source(count, "x, _ = qr(x)"),
    "states": lambda count: make_chain_source(count, "state s{0} = 0", "s{0} += x", "x = s{0}"),
    "delays": lambda count: make_chain_source(
        count, "state s{0} = 0 * grad", "old = s{0}", "s{0} = x", "x = old"
    ),
    "staged states": lambda count: make_chain_source(
        count, "state s{0} = 0", "s{0} += x", "x = s{0} / norm(s{0})"
    ),
    "unknown shapes": lambda count: make_chain_source(
        count, "state s{0} = 0", "old = s{0}", "s{0} = x", "x = old"
    ),
    "branches": lambda count: make_chain_source(count, "if step > {0}: x += 1"),
    "overwrites": lambda count: make_chain_source(count, "if step == {0}: x = grad * {1}"),
    "guarded sums": lambda count: make_chain_source(
        count, "x = x / norm(x) if step > {0} else grad"
    ),
    "locals": lambda count: make_chain_source(count, "y{0} = x + 1", "if step > {0}: x = y{0}"),
    "elifs": lambda count: make_chain_source(
        1, "if step < 0: x = 0", *expand_patterns(count, "elif step == {0}: x *= {1}")
    ),
    "returns": lambda count: make_chain_source(count, "param += 1", "if step == {0}: return"),
    "requires": lambda count: make_chain_source(count, "lr = lr * 1.001", "require lr > 0"),
    "evaluates": lambda count: make_chain_source(count, "lr = lr * 1.001", "evaluate param * lr"),
    "transforms": lambda count: make_chain_source(count, "x = momentum(x) if step > {0} else x"),
}


def time_compilation(text: str) -> dict[str, float]:
    """Return the CPU seconds of lowering, and of the passes and emitter of each target.

    A target that rejects the rule is omitted.
    """
    invocation = Invocation(load_text(text).local_definitions[-1], ())
    parameter = ParameterSpec("weight", (4, 3))
    start = time.process_time()
    specialize_rule(invocation, {}, parameter)
    seconds = {"lowering": time.process_time() - start}
    for target in TARGETS:
        # Metal has too few buffers for many states.
        with suppress(UnavailableError):
            start = time.process_time()
            emit_source(target, invocation, {}, parameter)
            seconds[target] = time.process_time() - start
    return seconds


def main() -> None:
    for name, generate_rule in RULE_GENERATORS.items():
        for count in map(int, sys.argv[1:]):
            try:
                seconds = time_compilation(generate_rule(count))
                result = " ".join(f"{stage} {elapsed:.2f}" for stage, elapsed in seconds.items())
            except RuleError as error:
                result = error.diagnostics[0].message
            print(f"{name:15} {count:5} {result}", flush=True)


if __name__ == "__main__":
    main()
