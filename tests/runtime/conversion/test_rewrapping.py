"""A run continues with optional wrappers added or removed, as if it always had the new ones."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl import std
from tests.support.backend_configs import BackendConfig

RULES = optdsl.loads("""
optimizer identity(base, gain = 1):
    grad *= gain
    base()

optimizer warm(inner):
    grad *= min(1, step / 100)
    inner()

optimizer twice(inner):
    inner()
    inner()

optimizer smooth(inner):
    grad = momentum(grad)
    inner()

optimizer hidden_only(inner):
    grad = grad if role == "hidden" else 0
    inner()

optimizer descend(lr = 0.1):
    param -= lr * momentum(grad)
""")
FACTORIES = {
    "clipped": lambda inner: std.clipped(inner, np.inf),
    "skip": std.skip_nonfinite,
    "decay": lambda inner: std.layerwise_decay(inner, 1),
    "accumulate": lambda inner: std.accumulate(inner, 2),
    "ema": std.ema,
    **{name: RULES[name] for name in ("identity", "warm", "twice", "smooth")},
    "adam": lambda **options: std.adam(std.linear(0.1, 0.01, 10), **options),
    "rms": lambda **options: std.adam(0.1, beta1=0, **options),
    "sgd": lambda **options: std.sgd(0.1, **options),
    "sgld": std.sgld,
    "prodigy": std.prodigy,
    "descend": RULES.descend,
}
PARAMS = {"b": np.float32([1, -2]), "w": np.float32([3, 1, -1])}
NUMPY = BackendConfig("numpy", "numpy")


def create_optimizer(names, backend="numpy", **options):
    *wrappers, rule = names.split()
    optimizer = FACTORIES[rule](backend=backend, **options)
    for wrapper in reversed(wrappers):
        optimizer = FACTORIES[wrapper](optimizer)
    return optimizer


def run_steps(optimizer, params=PARAMS, count=3, config=NUMPY):
    update = config.make_step_function(optimizer)
    for _ in range(count):
        params = update(params, {name: np.sin(x) for name, x in params.items()})
    return params


def skip_step(optimizer, params):
    NUMPY.make_step_function(optimizer)(params, {name: x * np.nan for name, x in params.items()})


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "rules",
    [
        ("adam", "clipped adam"),
        ("adam", "skip adam"),
        ("sgd", "skip sgd"),
        ("rms", "clipped rms"),
        ("adam", "decay adam"),
        ("prodigy", "skip prodigy"),
        ("descend", "identity descend"),
        ("accumulate adam", "clipped accumulate skip adam"),
        ("ema skip clipped adam", "clipped ema skip adam"),
    ],
    ids=str,
)
def test_state_equals_that_of_an_uninterrupted_run(rules, is_reversed):
    saved, resumed = map(create_optimizer, rules[::-1] if is_reversed else rules)
    expected = create_optimizer(rules[not is_reversed])
    params = run_steps(saved)
    resumed.load_state_dict(saved.state_dict())
    np.testing.assert_equal(run_steps(resumed, params), run_steps(expected, count=6))
    np.testing.assert_equal(resumed.state_dict(), expected.state_dict())


def test_packed_tree_is_assigned_to_a_compiled_optimizer():
    config = BackendConfig("auto", "mlx", compiled=True)
    saved, resumed = (create_optimizer(name, "auto") for name in ("adam", "skip adam"))
    params = run_steps(saved, config=config)
    assert saved.state["packs"]
    resumed.state = tree_unflatten(tree_flatten(saved.state))
    actual, expected = (run_steps(x, params, config=config) for x in (resumed, saved))
    np.testing.assert_allclose(actual["w"], expected["w"], rtol=1e-6)


def test_functional_and_quantized_state_is_converted():
    saved, resumed = (create_optimizer(x, state_dtype="int8") for x in ("skip adam", "adam"))
    params = run_steps(saved)
    actual, _ = resumed.apply(params, params, saved.state)
    np.testing.assert_allclose(actual["w"], saved.apply_gradients(params, params)["w"], rtol=1e-6)


@pytest.mark.parametrize("rule", ["adam", "ema adam", "ema clipped skip adam"])
def test_schedule_and_counters_exclude_skipped_updates(rule):
    saved = create_optimizer("ema skip clipped adam" if "ema" in rule else "skip adam")
    skip_step(saved, params := run_steps(saved))
    (resumed := create_optimizer(rule)).load_state_dict(saved.state_dict())
    assert resumed.step == (4 if "skip" in rule else 3)
    np.testing.assert_equal(run_steps(resumed, params), run_steps(saved, params))


def test_outer_wrapper_that_reads_step_keeps_a_wrapper_that_has_skipped():
    saved, resumed = create_optimizer("warm skip adam"), create_optimizer("warm adam")
    params = run_steps(saved)
    resumed.load_state_dict(saved.state_dict())
    skip_step(saved, params)
    with pytest.raises(optdsl.Error, match="has skipped updates, so `step` of `warm`"):
        resumed.load_state_dict(saved.state_dict())


def test_seed_and_sample_counter_are_kept():
    saved = create_optimizer("sgld")
    params = run_steps(saved)
    expected = create_optimizer("clipped sgld", seed=saved.run_seed)
    run_steps(expected)
    (resumed := create_optimizer("clipped sgld")).load_state_dict(saved.state_dict())
    np.testing.assert_equal(run_steps(resumed, params), run_steps(expected, params))


def test_assigned_arguments_follow_their_rule(tmp_path):
    options = {"param_groups": {"b": {"eps": 0.1}}}
    saved = create_optimizer("clipped adam", **options)
    run_steps(saved)
    saved.max_norm, saved.lr, saved.param_groups["b"]["eps"] = 5, 0.25, 0.5
    saved.save_state(tmp_path / "state")
    resumed = std.skip_nonfinite(std.skip_nonfinite(create_optimizer("adam", **options), 3))
    pattern = r"settings: the rule is skip_nonfinite\S+ \(was clipped\(adam\)\)$"
    with pytest.warns(optdsl.OptdslWarning, match=pattern):
        resumed.load_state(tmp_path / "state")
    assert (resumed.lr, resumed.param_groups["b"]["eps"]) == (0.25, 0.5)


def test_added_wrapper_infers_the_facts_that_it_reads():
    model, saved = nn.Module(), create_optimizer("sgd")
    model.table = nn.Embedding(2, 2)
    saved.update(model, grads := {"table": {"weight": mx.ones((2, 2))}})
    expected = np.array(model.table.weight)
    (resumed := RULES.hidden_only(create_optimizer("sgd"))).load_state_dict(saved.state_dict())
    for _ in range(2):
        resumed.update(model, grads)
    np.testing.assert_equal(np.array(model.table.weight), expected)


def test_wrapper_whose_declaration_is_not_loaded_is_removed():
    saved, resumed = create_optimizer("warm adam"), create_optimizer("adam")
    run_steps(saved)
    resumed.load_state_dict(state := saved.state_dict())
    actual = resumed.state_dict()["w:scale_by_adam/v"]
    np.testing.assert_equal(actual, state["w:inner/scale_by_adam/v"])


@pytest.mark.parametrize(
    ("saved_rule", "rule", "message"),
    [
        ("clipped adam", "sgd", r"rule `clipped\(adam\)`; expected `sgd`$"),
        ("adam", "clipped ema adam", "`ema` cannot be added or removed"),
        ("accumulate adam", "clipped adam", "`accumulate` cannot be added or removed"),
        ("adam", "twice adam", "`twice` cannot be added or removed"),
        ("adam", "smooth adam", "`smooth` cannot be added or removed"),
        ("smooth adam", "adam", "the state `momentum/velocity` would be lost"),
    ],
)
def test_other_rule_is_rejected(saved_rule, rule, message):
    saved, resumed = create_optimizer(saved_rule), create_optimizer(rule)
    run_steps(saved, count=1)
    with pytest.raises(optdsl.Error, match=message):
        resumed.load_state_dict(saved.state_dict())
    assert resumed.step == 0
