"""The facts that modules, names and options give."""

import numpy as np
import pytest

pytest.importorskip("mlx.core")

import mlx.core as mx
import mlx.nn as nn

import optdsl
from optdsl import std
from optdsl.compiler import specialize
from tests.runtime.facts.models import (
    RULES,
    Container,
    LoRASwitchLinear,
    MultiLinear,
    SwitchLinear,
    create_model,
    report_facts,
    report_roles,
)


def create_tree(shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def test_batch_axes_come_from_owning_module():
    model = Container(
        experts=SwitchLinear(2, 4, 3, has_bias=True),
        heads=MultiLinear(2, 4, 3),
        adapter=LoRASwitchLinear(),
        router=Container(num_experts=2, weight=mx.zeros((2, 3))),
        convolution=nn.Conv1d(3, 2, 4),
        transposed=nn.ConvTranspose2d(3, 2, 2),
        bilinear=nn.Bilinear(2, 3, 4),
    )
    stacked_names = {name for name, x in report_facts("report_batch_axes", model).items() if x}
    assert stacked_names == {
        *("experts.weight", "experts.bias", "heads.weight"),
        *("adapter.lora_a", "adapter.lora_b", "adapter.linear.weight"),
    }
    del model["adapter"]
    std.centralize(backend="numpy").transform(model.parameters(), params=model)


@pytest.mark.parametrize("wrap", [dict, Container])
def test_unknown_rank_three_weight_raises_only_in_matrix_rules(wrap):
    model = wrap(w=mx.zeros((2, 4, 3)))
    with pytest.raises(optdsl.RuleError, match=r"`batch_axes` is unknown.*`w` of shape \(2, 4, 3"):
        std.muon().update(model, {"w": model["w"]})
    assert report_facts("report_batch_axes", model) == {"w": 0}


def test_option_leaves_plain_matrices_and_group_does_not():
    tree = create_tree({"stack": (2, 4, 3), "matrix": (4, 3), "biases": (2, 4), "vector": (4,)})
    groups = {"[bv]*": {"batch_axes": 1}}
    actual = report_facts("report_batch_axes", tree, batch_axes=1, param_groups=groups)
    assert actual == {"stack": 1, "matrix": 0, "biases": 1, "vector": 0}
    assert not any(report_facts("report_batch_axes", create_model(), batch_axes=0).values())


def test_roles_come_from_modules_and_shapes():
    model = create_model()
    model.layers[0].embed_q = MultiLinear(2, 4, 3)
    model.layers[1].projection = nn.Linear(3, 7)
    special_roles = {n: role for n, role in report_roles(model).items() if role != "hidden"}
    assert special_roles == {
        "table.weight": "embedding",
        "logits.weight": "head",
        "logits.bias": "head",
    }
    layers = nn.Sequential(nn.QuantizedEmbedding(7, 64), nn.Linear(64, 64), nn.Linear(64, 7))
    roles = report_roles(layers)
    assert [roles[f"layers.{index}.weight"] for index in (1, 2)] == ["hidden", "head"]


def test_roles_come_from_names_in_plain_tree():
    expected = {
        **dict.fromkeys(["wte.weight", "wpe.weight", "tok_emb.weight"], "embedding"),
        **dict.fromkeys(["output.weight", "classifier.weight", "embed_out.weight"], "head"),
        **dict.fromkeys(["decoder.output.weight", "model.lm_head.weight"], "head"),
        **dict.fromkeys(["layer.0.output.dense.weight", "overhead.weight"], "hidden"),
    }
    shapes = {name: (index + 2, 3) for index, name in enumerate(expected)}
    assert report_roles(create_tree(shapes)) == expected


def test_position_table_makes_no_head():
    roles = report_roles(create_tree({"wpe": (8, 2), "up": (8, 2), "wte": (5, 2), "out": (5, 2)}))
    assert (roles["up"], roles["out"]) == ("hidden", "head")


def test_role_options_take_precedence():
    roles = report_roles(create_model(), role="head", param_groups={"table*": {"role": "hidden"}})
    assert roles.pop("table.weight") == "hidden"
    assert set(roles.values()) == {"head"}


@pytest.mark.parametrize(
    ("expected_indices", "layer_count"),
    [
        ({"layers.0.fc2": 0, "layers.11.experts.40": 11, "embed": -1, "norm": 12}, 12),
        ({"gpt2.h.0.w": 0, "gpt2.h.1.w": 1, "gpt2.ln_f": 2}, 2),
        ({"layer1.0.w": 1, "layer2.0.w": 2, "Dense_3": 3}, 4),
        ({"w": 0}, 0),
    ],
)
def test_layer_is_first_number_in_name(expected_indices, layer_count):
    actual = report_facts("report_layer", create_tree(dict.fromkeys(expected_indices, (2,))))
    assert actual == {name: 100 * layer_count + index for name, index in expected_indices.items()}


def test_layer_count_includes_parameters_without_gradients():
    params = create_tree({f"layers.{index}": (2,) for index in range(3)})
    RULES.layer_decay(backend="numpy").update(params, {"layers.0": np.ones(2, np.float32)})
    assert params["layers.0"][0] == -(0.5**3)


@pytest.mark.parametrize(
    "backend",
    [
        "numpy",
        "native",
        "mlx",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("metal", "cuda")),
    ],
)
def test_layers_share_one_lowering_and_one_kernel(backend, monkeypatch):
    lowerings, lower_rule = [], specialize.lower_rule
    monkeypatch.setattr(specialize, "lower_rule", lambda *x: lowerings.append(x) or lower_rule(*x))
    params = {f"layers.{index}": mx.zeros(2) for index in range(12)}
    optimizer = RULES.layer_decay(backend=backend)
    for _ in range(4):
        optimizer.update(params, {name: mx.ones(2) for name in params})
    actual = [x[0].item() for x in params.values()]
    np.testing.assert_allclose(actual, -4 * 0.5 ** (12 - np.arange(12)), rtol=1e-6)
    assert len(lowerings) <= 1
    assert [stage.parameters for stage in optimizer.explain(params).stages] == [12]


def test_condition_on_layer_is_static():
    rules = optdsl.loads("""
optimizer late_momentum(first = 1):
    require layer_count > 1
    param -= momentum(grad) if layer_index >= first else grad
""")
    optimizer, params = rules.late_momentum(backend="numpy"), create_tree(dict.fromkeys("012", 2))
    optimizer.update(params, params)
    assert [name[0] for name in optimizer.state_dict() if ":" in name] == ["1", "2"]
    with pytest.raises(optdsl.Error, match="changes which states exist"):
        optimizer.first = 2


def test_initializers_use_fans_of_each_stacked_matrix():
    model = Container(experts=SwitchLinear(8, 128, 64), mixer=nn.Conv1d(64, 8, 128, bias=False))
    optdsl.Parameters(model).initialize(std.he_normal(seed=0, backend="numpy"))
    assert np.std(model.experts.weight.tolist()) == pytest.approx(np.sqrt(2 / 64), rel=0.02)
    assert np.std(model.mixer.weight.tolist()) == pytest.approx(np.sqrt(2 / 8192), rel=0.02)


def test_argument_read_for_one_role_is_accepted_only_for_that_role():
    rules = optdsl.loads("""
optimizer by_role(lr = 1, head_lr = 1):
    param -= (head_lr if role == "head" else lr) * grad
""")
    model = create_model()
    rules.by_role(head_lr=2, param_groups={"logits*": {"head_lr": 3}}).explain(model)
    with pytest.raises(optdsl.Error, match="has no effect"):
        rules.by_role(param_groups={"table*": {"head_lr": 3}}).explain(model)


def test_rule_argument_hides_option_and_attribute():
    rules = optdsl.loads("optimizer own(role = 1, batch_axes = 1):\n    param += role * batch_axes")
    params = create_tree({"a": (2,), "b": (2,)})
    optimizer = rules.own(role=2, batch_axes=3, param_groups={"b": {"role": 5}}, backend="numpy")
    optimizer.update(params, params)
    assert (params["a"][0], params["b"][0]) == (6, 15)


@pytest.mark.parametrize("options", [{"batch_axes": -1}, {"batch_axes": True}, {"role": "haed"}])
def test_invalid_option_is_named(options):
    for keywords in (options, {"param_groups": {"*": options}}):
        with pytest.raises(optdsl.Error, match=f"`{next(iter(options))}`"):
            std.muon(**keywords)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ('role == "embeding"', "`role` is never 'embeding'"),
        ("from_matrices(as_matrices(grad).T)", r"needs shape \(4, 3\), but this has shape \(3, 4"),
        ("from_matrices(as_matrices(grad, 3))", "`blocks` is 3; expected a divisor of the 4"),
        ("as_matrices(grad.T)", r"`as_matrices` has shape \(4, 3\)"),
    ],
)
def test_misuse_has_diagnostic(expression, message):
    params = create_tree({"w": (4, 3)})
    with pytest.raises(optdsl.RuleError, match=message):
        optdsl.loads(f"optimizer r():\n    param += {expression}").r().update(params, params)


def test_layers_reach_initializers_trace_and_schedule_checks():
    rules = optdsl.loads("""
initializer depth():
    return layer_index / layer_count

optimizer bounded(lr):
    require lr * layer_index < 1
    param -= lr * layer_index
""")
    params = create_tree(dict.fromkeys("0123", 2))
    optdsl.Parameters(params).initialize(rules.depth(backend="numpy"))
    assert [x[0] for x in params.values()] == [0, 0.25, 0.5, 0.75]
    rows = optdsl.trace(rules.bounded(0.25), params, params, steps=1).rows
    assert [cells[-1].steps[0].mean for cells in rows.values()] == [0] * 4
    with pytest.raises(optdsl.RuleError, match="for parameter `3`"):
        rules.bounded(lambda step: 0.4, backend="numpy").update(params, params)
