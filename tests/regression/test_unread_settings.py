"""A setting either changes some result or is rejected."""

import pickle

import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.compiler import ParameterSpec, argument_usage, specialize_rule
from optdsl.ir.ops import Op
from optdsl.ir.printer import format_program
from optdsl.passes.dead_code import eliminate_dead_code
from optdsl.runtime.validation import check_globs
from tests.library.catalog import get_traits, select_rules
from tests.library.property_run import parametrize_sampled_optimizers
from tests.support.assertions import assert_allclose

RULES = optdsl.loads("""
optimizer stored_rate(lr = 0.1):
    state rate = lr
    rate *= 0.5
    param -= rate * grad

optimizer first_step_rate(lr = 0.1):
    state rate = 0
    if step == 1:
        rate = lr
    param -= rate * grad

optimizer only_required(lr = 0.1, limit = 1, _comment = 0):
    require limit > 0
    param -= lr * grad

optimizer dead_state(lr = 0.1, limit = 1):
    state total = 0
    total += limit * grad
    param -= lr * grad

optimizer gated(scale = 1, first = false, second = false, count = 0, mode = "off"):
    factor = scale if first and mode == "on" else 1
    if second:
        repeat count:
            grad *= factor
    param -= grad

optimizer split(matrix_scale = 1, vector_scale = 1):
    param -= (matrix_scale if ndim >= 2 and size > 4 else vector_scale) * grad
""")
# `muon` rejects vectors, and `soap` has too many paths for a matrix to test quickly.
SHAPES = {"muon": [(4, 3)], "soap": [(3,)]}
STRING_VALUES = {"adjust_lr_fn": "match_rms_adamw", "init_step_type": "distance"}
# These have an effect only if `precondition_1d` is true.
DISABLED_ARGUMENTS = {
    ("soap", (3,)): {"shampoo_beta", "precondition_frequency", "max_precond_dim"},
}


def make_model():
    return {"weight": np.ones((3, 2), np.float32), "bias": np.ones(2, np.float32)}


def run_steps(optimizer, model, step_count=1, gradient=1, names=("weight", "bias")):
    for _ in range(step_count):
        optimizer.update(model, {name: np.full_like(model[name], gradient) for name in names})
    return model


def lower_program(hyperparameters, spec):
    resolved = hyperparameters.resolve_group(("*",))
    lowered = specialize_rule(resolved.invocation, resolved.numeric_values, spec)
    return eliminate_dead_code(lowered.program)


def list_other_values(key, value):
    if isinstance(value, str):
        return [STRING_VALUES.get(key, "*")]
    if isinstance(value, tuple):
        return []
    return [not value] if isinstance(value, bool) else [0.375, 2]


@parametrize_sampled_optimizers("name")
def test_library_override_is_rejected_exactly_if_program_ignores_it(name):
    # An argument that another one disables is accepted. `DISABLED_ARGUMENTS` has those of the core
    # rules, so for the other rules the test requires only that an effective override is accepted.
    is_core_rule = name in select_rules(["core.py"])
    inner_rule = RULES.stored_rate if is_core_rule else std.sgd
    inner = [inner_rule()] if "(inner" in std[name].signature else []
    optimizer = std[name](*inner, **get_traits(name).arguments, param_groups={"*": {}})
    defaults = optimizer.hyperparameters
    for shape in SHAPES.get(name, [(4, 3), (3,)]) if is_core_rule else [(4, 3)]:
        spec, model = ParameterSpec("w", shape), {"w": np.ones(shape, np.float32)}
        program = lower_program(defaults, spec)
        live_keys = {node.label for node in program.get_leaves(Op.ARGUMENT)}
        for key in defaults.signature.keys() - live_keys:
            for value in list_other_values(key, defaults.values.get(key)):
                changed = defaults.replace_value(key, value, "*")
                try:
                    listing = format_program(lower_program(changed, spec))
                except optdsl.RuleError:
                    continue
                is_disabled = key in DISABLED_ARGUMENTS.get((name, shape), ())
                if listing != format_program(program) or is_disabled:
                    check_globs(model, changed, optimizer.options)
                elif is_core_rule:
                    with pytest.raises(optdsl.Error, match=f"`{key}` = .* has no effect"):
                        check_globs(model, changed, optimizer.options)
                break


@pytest.mark.parametrize(
    ("rule", "glob", "overrides", "expected_name"),
    [
        (std.muon_adamw, "*bias", {"weight_decay": 0}, "adam_weight_decay"),
        (std.muon_adamw, "*weight", {"adam_weight_decay": 0}, "weight_decay"),
        (std.muon_adamw, "*weight", {"adam_lr": 0}, "lr"),
        (std.mars, "*bias", {"weight_decay": 0}, "weight_decay_1d"),
        (std.mars, "*bias", {"beta1": std.linear(0.5, 0.9, 10)}, "beta1_1d"),
    ],
)
def test_unread_override_names_effective_argument(rule, glob, overrides, expected_name):
    def create_optimizer(group):
        optimizer = rule(0.1, param_groups={glob: group}, backend="numpy")
        return std.clipped(optimizer) if rule.name == "mars" else optimizer

    model, message = make_model(), f"set `{expected_name}` instead"
    with pytest.raises(optdsl.Error, match=message):
        run_steps(create_optimizer(overrides), model)
    assert_allclose(model["bias"], 1)
    run_steps(optimizer := create_optimizer({}), model)
    with pytest.raises(optdsl.Error, match=message):
        optimizer.param_groups[glob].update(overrides)
    assert optimizer.hyperparameters.groups[glob] == {}


@pytest.mark.parametrize(
    ("groups", "expected_bias"),
    [
        ({"*bias": {"adam_weight_decay": 0}}, 1),
        ({"*bias": {"weight_decay": 0, "adam_weight_decay": 0}}, 1),
        ({"*bias": {"weight_decay": 0.01, "momentum": 0.95}}, 0.999),
        ({"*bias": {"lr": 0.2}}, 0.998),
        ({"*": {"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}}, 0.999),
    ],
)
@pytest.mark.parametrize("names", [("weight", "bias"), ("bias",)], ids=["trained", "frozen"])
def test_redundant_or_partly_read_override_is_accepted(groups, expected_bias, names):
    optimizer = std.muon_adamw(0.1, param_groups=groups, backend="numpy")
    assert_allclose(run_steps(optimizer, make_model(), 1, 0, names)["bias"], expected_bias, 1e-6)


def test_assignment_for_frozen_or_absent_parameter_is_accepted():
    optimizer = std.muon_adamw(0.1, param_groups={"*t": {}}, backend="numpy")
    model = run_steps(optimizer, make_model() | {"offset": np.ones(2)}, 1, 0, ["offset"])
    optimizer.momentum = 0.5
    optimizer.param_groups["*t"]["weight_decay"] = 2
    assert_allclose(run_steps(optimizer, model, 1, 0)["weight"], 0.8)


def test_override_depends_on_name_and_size_of_parameter():
    optimizer = std.muon_adamw(param_groups={"embed": {"weight_decay": 0}}, backend="numpy")
    with pytest.raises(optdsl.Error, match="`adam_weight_decay`"):
        run_steps(optimizer, {"embed": np.ones((3, 2))}, names=["embed"])
    options = {"param_groups": {"weight": {"matrix_scale": 2}}, "backend": "numpy"}
    assert_allclose(run_steps(RULES.split(**options), make_model())["weight"], -1)
    with pytest.raises(optdsl.Error, match=r"`matrix_scale` = 2\.0 in the group `weight`"):
        run_steps(RULES.split(**options), {"weight": np.ones((2, 2))}, names=["weight"])


def test_argument_disabled_by_other_arguments_is_accepted():
    optimizer = RULES.gated(scale=2, param_groups={"bias": {"scale": 3}}, backend="numpy")
    model = run_steps(optimizer, make_model())
    optimizer.hyper.update(scale=4, first=True, mode="on", count=1, second=True)
    run_steps(optimizer, model)
    assert_allclose(model["weight"], -4)
    assert_allclose(model["bias"], -3)


@pytest.mark.parametrize("rule", [RULES.only_required, RULES.dead_state])
def test_argument_that_is_never_read_is_rejected(rule):
    message = "`limit` = 2.0 has no effect"
    with pytest.raises(optdsl.Error, match=message):
        rule(limit=2)
    with pytest.raises(optdsl.Error, match=message):
        rule(limit=1).limit = 2


def test_argument_for_validation_or_declared_unused_is_accepted():
    std.variance_scaling(any_rank=True)
    RULES.only_required(_comment=1).hyper["_comment"] = 2


@pytest.mark.parametrize("rule", [RULES.stored_rate, RULES.first_step_rate])
@pytest.mark.parametrize("glob", [None, "bias"])
def test_initial_value_is_settable_until_first_update(rule, glob):
    optimizer, model = rule(param_groups={"bias": {}}, backend="numpy"), make_model()
    optimizer.init(model)
    optimizer.set_hyperparameter("lr", 2, glob)
    assert_allclose(run_steps(optimizer, model)["bias"], 0 if rule.name == "stored_rate" else -1)
    optimizer.set_hyperparameter("lr", 2, glob)
    for started in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        with pytest.raises(optdsl.Error, match=r"`lr` = 3\.0 .*first update"):
            started.set_hyperparameter("lr", 3, glob)
    optimizer.state = {}
    optimizer.set_hyperparameter("lr", 3, glob)


def test_initial_value_is_settable_while_a_state_is_uninitialized():
    optimizer, model = RULES.stored_rate(2, backend="numpy"), make_model()
    run_steps(optimizer, model, names=["weight"])
    optimizer.lr = 4
    assert_allclose(run_steps(optimizer, model)["bias"], -1)
    optimizer = std.accumulate(inner := RULES.stored_rate(2, backend="numpy"), k=2)
    model = run_steps(optimizer, make_model())
    inner.lr = 4
    assert_allclose(run_steps(optimizer, model)["bias"], -1)
    with pytest.raises(optdsl.Error, match="first update"):
        inner.lr = 8


def test_shadowed_setting_is_rejected():
    def create_optimizer(groups):
        return std.sgd(param_groups=groups, backend="numpy")

    with pytest.raises(optdsl.Error, match=r"the later group `\*` overrides it"):
        run_steps(create_optimizer({"*bias": {"lr": 1}, "*": {"lr": 2}}), make_model())
    optimizer = create_optimizer({"*": {"lr": 2}, "*bias": {"lr": 1}})
    assert_allclose(run_steps(optimizer, {"bias": np.ones(2)}, names=["bias"])["bias"], 0)
    with pytest.raises(optdsl.Error, match=r'set param_groups\["\*"\]\["lr"\] instead'):
        optimizer.learning_rate = 3
    with pytest.raises(optdsl.Error, match="sets `lr` twice"):
        create_optimizer({"*": {"lr": 1, "learning_rate": 2}})


def test_override_is_rejected_once_it_differs_or_is_shadowed():
    optimizer = std.mars(param_groups={"bias": {}, "*": {}}, backend="numpy")
    run_steps(optimizer, make_model())
    group = optimizer.param_groups["bias"]
    group.update(weight_decay=0.1, lr=1)
    optimizer.param_groups["*"]["lr"] = 2
    for name in ("weight_decay", "lr"):
        with pytest.raises(optdsl.Error, match=f"`{name}` = 3"):
            group[name] = 3


def test_repeated_assignment_does_not_lower_again(monkeypatch):
    optimizer = RULES.gated(param_groups={"bias": {}}, backend="numpy")
    run_steps(optimizer, make_model())
    for value in range(2, 5):
        optimizer.scale = optimizer.param_groups["bias"]["scale"] = value
        monkeypatch.setattr(argument_usage, "lower_path", None)
