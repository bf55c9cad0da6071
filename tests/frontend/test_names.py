"""Names and strings in rules and parameter trees cannot affect generated C, Metal or Python."""

import ast
import builtins
import keyword
import re
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest

import optdsl
from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.frontend.lowering.request import Invocation, ParameterSpec
from tests.support.backend_configs import BACKENDS, parametrize_backends
from tests.support.programs import build_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::optdsl.OptdslWarning")

_NAMES = """
    lambda np xp mx math real shape stream float int double kernel device constant half thread
    M_PI NAN INFINITY errno linux β1 beta1 one index x x1 x2 x_1 x_2 m1 m_1 m_1p lambda_ real_
    params grads states count update prologue constants stage init apply SITES Any Array
    __debug__ self member piece layout lane lanes0 column row slot in0 out0 partial0 stream0
    od_sqrt od_piece choose fuse together thread_position_in_grid in0_shape first_step a·xp x̂
    x̂xp 名 __ ℌ range map list gradients parameters model inputs learning_rate
    tile_index rng_key0 parameter od_to_bits compute_dtype random_key run_step generators
    compute_constants run_prologue update_parameter GLOBAL_REDUCERS run_in_lockstep select_branch
"""
NAMES = _NAMES.split()

# Each placeholder is a role. Roles that are given the same name are in different namespaces.
RULE_TEMPLATE = """
transform {function}(g, {argument} = 2):
    state {state} = 1
    {state} += g
    return {state} * {argument}

optimizer {rule}({hyperparameter} = 3):
    input {input}
    {local} = {function}(grad) / global_sum(grad)
    if step > 1:
        {local} = {local} + {input} * {hyperparameter} + floor(uniform())
    param -= {local}
"""
DEFAULT_NAMES = {role: f"a_{role}" for role in re.findall(r"{(\w+)}", RULE_TEMPLATE)}


def check_rule_with_names(names, config):
    try:
        rules = optdsl.loads(RULE_TEMPLATE.format(**names))
    except optdsl.RuleError as error:
        # A reserved word must be rejected with E103 and no other code.
        assert {diagnostic.code for diagnostic in error.diagnostics} <= {"E103"}, str(error)
        return
    optimizer = rules[normalize("NFKC", names["rule"])](
        backend=config.backend, **{names["hyperparameter"]: 5}
    )
    params, grads = (config.copy_arrays({"w": np.full(2, value, np.float32)}) for value in (0, 1))
    for _ in range(2):
        params = optimizer.apply_gradients(grads, params, **{names["input"]: 7})
    assert params["w"].tolist() == [-(2 + 3 + 7 * 5)] * 2, names


@pytest.mark.parametrize("name", NAMES)
def test_name_works_in_each_role(name):
    for roles in (
        ("function", "argument", "hyperparameter"),
        ("rule", "state", "local"),
        ("input",),
    ):
        for config in BACKENDS[::2]:
            check_rule_with_names(DEFAULT_NAMES | dict.fromkeys(roles, name), config)


def collect_identifiers():
    """Collect valid names from `NAMES`, Python, the preludes and generated source."""
    rule = optdsl.loads(RULE_TEMPLATE.format(**DEFAULT_NAMES)).a_rule
    texts = [
        path.read_text(encoding="utf-8")
        for path in sorted(Path(optdsl.__file__).parent.glob("backends/*/prelude/*.[hp]*"))
    ]
    invocation = Invocation(rule.definition, ())
    texts += [emit_source(target, invocation, {}, ParameterSpec("w", (2, 3))) for target in TARGETS]
    source_identifiers = re.findall(r"\b[A-Za-z_]\w+(?=[(\[.]| =)", "\n".join(texts))
    candidates = dict.fromkeys([*NAMES, *keyword.kwlist, *dir(builtins), *source_identifiers])
    return [word for word in candidates if try_load_rules(f"def f({word}): return {word}")]


def try_load_rules(text):
    try:
        return optdsl.loads(text)
    except optdsl.RuleError:
        return None


@parametrize_backends
def test_target_identifiers_work_as_locals_and_states(config):
    names = collect_identifiers()
    states = ["m", "m1", "m_1", "m_1p", "float", "NAN", "β1", "xp"]
    body = [f"state {name} = 0" for name in states]
    body += [f"{name} += grad + {index}" for index, name in enumerate(states)]
    names = [name for name in names if name not in states]
    body += [f"{name} = grad * {index}" for index, name in enumerate(names)]
    body += [f"param = sqrt(grad) * ({' + '.join(names + states)}) + floor(uniform())"]
    optimizer = build_optimizer("\n".join(body), "", backend=config.backend)
    ones = {"w": np.ones(3, np.float32)}
    expected = sum(range(len(names))) + sum(range(len(states) + 1))
    assert config.make_step_function(optimizer)(ones, ones)["w"].tolist() == [expected] * 3


def test_strings_and_parameter_names_do_not_affect_generated_source():
    def emit_sources(string):
        """A saved module contains the pattern of `matches`, as a string literal."""
        rule = optdsl.loads(
            f"optimizer rule(mode = '{string}'):\n    '{string}'\n"
            f"    require mode != '', '{string}'\n"
            f"    if mode == '{string}' and not matches('{string}!'): param -= grad * uniform()\n"
        ).rule
        parameter = ParameterSpec(f"{string}\n", (2, 3))
        invocation = Invocation(rule.definition, ())
        texts = {target: emit_source(target, invocation, {}, parameter) for target in TARGETS}
        for target in ("numpy", "mlx"):
            normalized = ast.unparse(ast.parse(texts[target]))
            texts[target] = normalized.replace(repr(f"{string}!"), "PATTERN")
        return texts

    assert emit_sources('""" */ xp.x #define {0} ??/ %s') == emit_sources("plain")
