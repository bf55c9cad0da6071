"""`import_state` continues PyTorch's runs, and never guesses a pairing or a layout."""

import argparse
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import mlx.nn as nn
import numpy as np
import pytest

import optdsl
from optdsl import std
from tests.runtime.conversion import torch_scenarios as scenarios

pytestmark = pytest.mark.filterwarnings("error::optdsl.OptdslWarning")


def load_run(class_name):
    text = Path(__file__).with_name("torch_runs.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=scenarios.decode_object)[class_name]


def create_state_dict(velocities, **group):
    """Return the state dict of PyTorch's SGD."""
    group = {"params": list(range(len(velocities))), "momentum": 0.5, "dampening": 0, **group}
    state = {index: {"momentum_buffer": x} for index, x in enumerate(velocities)}
    return {"state": state, "param_groups": [group]}


def import_velocities(source, params, layout="mlx", **keywords):
    (optimizer := std.sgd(momentum=0.5, layout=layout)).import_state(source, params, **keywords)
    suffix, flat = ":momentum/velocity", optimizer.state_dict()
    return {key.removesuffix(suffix): np.array(x) for key, x in flat.items() if suffix in key}


def create_array(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("class_name", scenarios.SCENARIOS)
def test_run_continues(class_name):
    run = load_run(class_name)
    optimizer = std[class_name.lower()](**scenarios.SCENARIOS[class_name], backend="numpy")
    # The source is nested in a checkpoint, and has its parameters in another order.
    optimizer.import_state(run["saved"], params := dict(reversed(run["saved"]["params"].items())))
    for step in range(scenarios.SAVED_STEP_COUNT + 1, scenarios.TOTAL_STEP_COUNT + 1):
        optimizer.update(params, scenarios.create_arrays(class_name, step))
    # PyTorch's Muon iterates in bfloat16.
    tolerance = 2e-4 if class_name == "Muon" else 1e-9
    for name, expected in run["final"].items():
        np.testing.assert_allclose(params[name], expected, rtol=0, atol=tolerance)


def test_parameters_of_one_shape_need_names():
    params, velocities = {"a": np.zeros(2), "b": np.zeros(2)}, [np.ones(2), 2 * np.ones(2)]
    with pytest.raises(optdsl.Error, match=r"fits both `a` and `b`; pass `names`"):
        import_velocities(source := create_state_dict(velocities), params)
    expected = {"b": velocities[0], "a": velocities[1]}
    np.testing.assert_equal(import_velocities(source, params, names=["b", "a"]), expected)
    named = create_state_dict(velocities, param_names=["b", "a"])
    np.testing.assert_equal(import_velocities(named, params), expected)
    for names, message in [("ab", "a list of 2"), (["a", "a"], "two states"), (["a", "c"], "`c`")]:
        with pytest.raises(optdsl.Error, match=message):
            import_velocities(source, params, names=names)


@pytest.mark.parametrize(
    ("params", "source_shape", "keywords", "axes"),
    [
        ({"weight": np.zeros((2, 4, 5, 3))}, (2, 3, 4, 5), {}, (0, 2, 3, 1)),
        ({"weight": np.zeros((2, 3, 4))}, (2, 3, 4), {}, (0, 1, 2)),
        ({"weight": np.zeros((4, 5, 3, 2))}, (2, 3, 4, 5), {"layout": "jax"}, (2, 3, 1, 0)),
        ({"weight": np.zeros((2, 2, 2))}, (2, 2, 2), {"layout": "torch"}, (0, 1, 2)),
        ({"weight": np.zeros((2, 2, 2))}, (2, 2, 2), {"axes": {"w*": (0, 2, 1)}}, (0, 2, 1)),
        (nn.Conv2d(3, 3, 3, bias=False), (3, 3, 3, 3), {}, (0, 2, 3, 1)),
        (nn.ConvTranspose2d(3, 3, 3, bias=False), (3, 3, 3, 3), {}, (1, 2, 3, 0)),
    ],
)
def test_axes_are_reordered(params, source_shape, keywords, axes):
    source = create_state_dict([velocity := create_array(*source_shape)])
    actual = import_velocities(source, params, **keywords)
    np.testing.assert_equal(actual["weight"], velocity.transpose(axes))


@pytest.mark.parametrize(
    ("source_shape", "shape", "layout", "message"),
    [
        ((2, 2, 3, 3), (2, 3, 3, 2), "mlx", r"orders \(0, 2, 3, 1\) and \(1, 2, 3, 0\)"),
        ((2, 2), (2, 2), "jax", "axis orders"),
        ((2, 3), (3, 2), "mlx", "fits no parameter"),
    ],
)
def test_unknown_axis_order_is_rejected(source_shape, shape, layout, message):
    with pytest.raises(optdsl.Error, match=message):
        import_velocities(create_state_dict([np.ones(source_shape)]), np.zeros(shape), layout)


def test_schedule_needs_a_step_count():
    source, params = create_state_dict([np.ones(2)]), {"w": np.zeros(2)}
    optimizer = std.skip_nonfinite(std.sgd(lambda step: step, momentum=0.5, backend="numpy"))
    with pytest.raises(optdsl.Error, match="no step count"):
        optimizer.import_state(source, params)
    optimizer.import_state(source, params, step=7)
    optimizer.update(params, {"w": np.ones(2)})
    np.testing.assert_equal(params["w"], -7 * 1.5)


@pytest.mark.parametrize(
    ("class_name", "optimizer", "message"),
    [
        ("RAdam", std.adam(), "PyTorch's RAdam; expected the rule `radam`"),
        ("Adam", std.adam(), r"has the states \[.*'max_exp_avg_sq'\]; expected"),
        ("AdamW", std.adamw(), "`maximize` is False; expected the source's True"),
        ("SGD", std.sgd(momentum=0.9), r"`dampening` is 0\S*; expected the source's 0.5"),
        ("AdamW", std.ema(std.adamw()), "the wrapper `ema` has a state"),
    ],
)
def test_other_rule_is_rejected(class_name, optimizer, message):
    saved = load_run(class_name)["saved"]
    with pytest.raises(optdsl.Error, match=message):
        optimizer.import_state(saved["optimizer"], saved["params"])


def test_checkpoint_with_two_optimizers_is_rejected():
    source = create_state_dict([np.ones(2)])
    with pytest.raises(optdsl.Error, match=r"2 optimizers, at \['all.0', 'all.1'\]"):
        import_velocities({"all": [source, source]}, np.zeros(2))


def test_file_needs_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (path := tmp_path / "state.pt").touch()
    with pytest.raises(optdsl.Error, match="needs PyTorch; install `torch`"):
        import_velocities(path, np.zeros(2))


def test_weights_reveal_a_transposed_square_matrix():
    weights = create_array(2, 2)
    source = SimpleNamespace(
        param_groups=[{"params": [weights]}], state_dict=lambda: create_state_dict([2 * weights])
    )
    np.testing.assert_equal(import_velocities(source, {"w": weights.T.copy()})["w"], 2 * weights.T)


def test_optimizer_object_and_file(tmp_path):
    torch = pytest.importorskip("torch")
    weights = [torch.tensor(create_array(2, 2, 2) + i, dtype=torch.bfloat16) for i in range(2)]
    optimizer = torch.optim.SGD(weights, momentum=0.5)
    for x in weights:
        x.grad = 2 * x
    optimizer.step()
    arrays = [x.float().numpy().transpose(0, 2, 1).copy() for x in weights]
    params = {"b": arrays[1], "a": arrays[0]}
    expected = {n: 2 * (create_array(2, 2, 2) + i).transpose(0, 2, 1) for i, n in enumerate("ab")}
    np.testing.assert_equal(import_velocities(optimizer, params), expected)
    torch.save({"epoch": 1, "optimizer": optimizer.state_dict()}, path := tmp_path / "state.pt")
    actual = import_velocities(path, params, names=["a", "b"], axes={"*": (0, 2, 1)})
    np.testing.assert_equal(actual, expected)
    torch.save({"arguments": argparse.Namespace(), "optimizer": optimizer.state_dict()}, path)
    with pytest.raises(optdsl.Error, match="weights_only=True"):
        import_velocities(path, params)
