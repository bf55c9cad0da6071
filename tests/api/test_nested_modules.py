"""Arrays that a module hides from `parameters()`, where the module is inside another tree."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import optdsl
from optdsl import Parameters, std


def make_module(value):
    module = nn.Module()
    module.weight, module._buffer = mx.full((2,), value), mx.full((2,), value)
    return module


@pytest.mark.parametrize("options", [{}, {"param_groups": {"*_buffer": {"lr": 0.5}}}])
def test_gradient_of_hidden_array_is_applied(options):
    model = {"a": make_module(1.0)}
    std.sgd(0.5, **options).update(model, {"a": make_module(1.0)})
    assert model["a"]._buffer.tolist() == [0.5, 0.5]


def test_selection_omits_hidden_arrays():
    assert Parameters({"a": make_module(1.0)}).names == ["a.weight"]


def test_ties_reject_gradient_outside_parameters():
    model = make_module(1.0)
    model.alias = model.weight
    with pytest.raises(optdsl.Error, match="gradient for `_buffer`"):
        std.sgd(tied=[("weight", "alias")]).update(model, {"_buffer": mx.ones(2)})
