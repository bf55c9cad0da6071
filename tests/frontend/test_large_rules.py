"""Large rules compile and run, and rules that exceed an inlining limit are rejected quickly."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import optdsl
from optdsl.compiler.emit import TARGETS
from optdsl.diagnostics.codes import Code
from optdsl.frontend import limits
from tests.frontend.fuzz import collect_compile_codes
from tests.frontend.invalid_rules import make_rule_source
from tests.frontend.large_rules import (
    RULE_GENERATORS,
    expand_patterns,
    make_chain_source,
    time_compilation,
)
from tests.support.assertions import assert_call_count_below_limit
from tests.support.backend_configs import BACKENDS, parametrize_backends

pytestmark = pytest.mark.filterwarnings("ignore::optdsl.OptdslWarning")


def make_call_chain(depth, body, last="def f{0}(x): return x"):
    texts = [
        *expand_patterns(depth, body),
        last.format(depth),
        make_rule_source("param -= lr * f0(grad)"),
    ]
    return "\n".join(texts)


def nest_in_repeats(*body):
    return ["repeat 1000:", "    repeat 1000:", *(f"        {line}" for line in body)]


STATE_LINES = expand_patterns(3000, "state s{0} = grad")
LONG_NAME = "n" * (limits.MAX_NAME_LENGTH - 10)
OVER_LIMIT_SOURCES = {
    "doubling": lambda: make_call_chain(60, "def f{0}(x): return f{1}(x) + f{1}(x)"),
    "doubling defaults": lambda: make_call_chain(60, "def f{0}(x, y = f{1}(f{1}(x))): return y"),
    "doubling states": lambda: make_call_chain(
        20,
        f"transform f{{0}}(x): return g{{0}}{LONG_NAME}(g{{0}}{LONG_NAME}(x))\n"
        f"transform g{{0}}{LONG_NAME}(x): return f{{1}}(x)",
        "transform f{0}(x): return momentum(x)",
    ),
    "doubling wrappers": lambda: (
        "optimizer twice(inner):\n    inner()\n    inner()\n"
        + make_rule_source("twice(" * 40 + "sgd(lr)" + ")" * 40)
    ),
    "call chain": lambda: make_call_chain(3000, "def f{0}(x): return f{1}(x)"),
    "conditional calls": lambda: make_call_chain(
        300, "def f{0}(x): return f{1}(x) if x > 0 else x"
    ),
    "elifs": lambda: RULE_GENERATORS["elifs"](3000),
    "repeat count": lambda: make_rule_source("repeat 1e18: param += 1"),
    "repeats": lambda: make_rule_source(*nest_in_repeats("param += 1")),
    "repeated samples": lambda: make_rule_source(*nest_in_repeats("param += normal()")),
    "repeated errors": lambda: make_rule_source(
        *nest_in_repeats(*expand_patterns(90, 'param += "{0}"'))
    ),
    "repeated selects": lambda: make_rule_source(
        *STATE_LINES, *nest_in_repeats("param = 1 if step > 1 else param")
    ),
    "repeated evaluate": lambda: (
        f"optimizer last(): evaluate param if true else {'1 + ' * 20_000}1\n"
        + make_rule_source(*nest_in_repeats("last()"))
    ),
    "returns": lambda: RULE_GENERATORS["returns"](3000),
    "states by returns": lambda: make_rule_source(
        *STATE_LINES,
        *expand_patterns(500, "if step == {0}: return"),
        *expand_patterns(3000, "s{0} += 1"),
    ),
    "shapes": lambda: RULE_GENERATORS["unknown shapes"](3000),
    "eye": lambda: make_rule_source("param += sum(eye(1e300))"),
    "glob": lambda: make_rule_source(f'if matches("{"*a" * 400_000}"): param = 0'),
}


@pytest.mark.parametrize("name", OVER_LIMIT_SOURCES)
def test_inlining_limit_error_is_fast_and_short(name):
    text = OVER_LIMIT_SOURCES[name]()
    with assert_call_count_below_limit(), pytest.raises(optdsl.RuleError) as exc_info:
        optdsl.loads(text)
    assert Code.LIMIT in {diagnostic.code for diagnostic in exc_info.value.diagnostics}
    assert len(str(exc_info.value)) < 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_inlining_limit_error_uses_bounded_memory():
    script = """
import contextlib, sys, optdsl
for text in sys.stdin.read().split("\\0"):
    with contextlib.suppress(optdsl.RuleError):
        optdsl.loads(text)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    names = ["doubling states", "repeated samples", "states by returns", "glob"]
    texts = "\0".join(OVER_LIMIT_SOURCES[name]() for name in names)
    assert int(subprocess.check_output([sys.executable, "-c", script], input=texts.encode())) < 5e5


def test_recursion_limit_becomes_diagnostic():
    text, limit = RULE_GENERATORS["elifs"](100), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    try:
        with pytest.raises(optdsl.RuleError, match="recursion limit"):
            optdsl.loads(text)
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize("name", RULE_GENERATORS)
def test_large_rules_compile_for_every_target(name):
    seconds_by_stage = time_compilation(
        RULE_GENERATORS[name](12 if name == "unknown shapes" else 100)
    )
    assert set(TARGETS) - set(seconds_by_stage) <= {"metal"}


def run_updates(text, config, steps=1):
    step = config.make_step_function(optdsl.loads(text).rule(1.0, backend=config.backend))
    params = {"w": np.zeros(3, np.float32)}
    for _ in range(steps):
        params = step(params, {"w": np.ones(3, np.float32)})
    return params["w"].tolist()


@parametrize_backends
def test_long_sum_runs(config):
    assert run_updates(RULE_GENERATORS["sum"](500), config) == [-(1 + 500 * 501 / 2)] * 3


@parametrize_backends
def test_long_elif_chain_runs(config):
    """The chain exceeds the depth limit of the predicates that skip untaken branches."""
    assert run_updates(RULE_GENERATORS["elifs"](20), config, steps=12) == [-sum(range(2, 14))] * 3


@pytest.mark.parametrize("config", BACKENDS[:3], ids=str)
def test_reductions_beyond_kernel_limit_run(config):
    text = make_chain_source(70, "x += sum(param + {1})")
    assert run_updates(text, config) == [-(1 + 3 * 70 * 71 / 2)] * 3


def test_mutated_rules_compile_or_get_diagnostics():
    codes = {code for seed in range(1, 200, 2) for code in collect_compile_codes(seed)}
    assert {"emitted", "E302", "E303"} <= codes
