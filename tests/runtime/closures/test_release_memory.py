"""Counts the bytes that a step of `minimize` allocates beyond the weights and the state."""

import io

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from optdsl import std
from optdsl.backends.gpu.mlx_launcher import MlxLauncher
from tests.runtime.closures.release_problem import (
    WIDTH,
    LayerStack,
    build_step,
    compute_loss,
    create_features,
    measure_extra_bytes,
    shuffle_layers,
)

pytestmark = pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU queues more work")

LAYER_BYTES = 2 * WIDTH**2
EXHAUSTIVE = pytest.mark.exhaustive


def count_extra_layers(model, optimizer, batch_size=1, is_reversed=False, **options):
    """Return the extra bytes of a step, in units of one layer's gradient."""

    def list_arrays():
        arrays = [array for _, array in tree_flatten([model.parameters(), optimizer.state])]
        return arrays[::-1] if is_reversed else arrays

    run_step = build_step(model, optimizer, **options)
    features = create_features(batch_size=batch_size)
    return measure_extra_bytes(run_step, features, list_arrays) / LAYER_BYTES


@pytest.mark.parametrize(
    ("layer_count", "max_bytes"), [(24, 4), pytest.param(160, 3.5, marks=EXHAUSTIVE)]
)
@pytest.mark.parametrize("is_compiled", [pytest.param(False, marks=EXHAUSTIVE), True])
def test_int4_adamw_stays_within_its_bytes_per_weight(layer_count, max_bytes, is_compiled):
    model, optimizer = LayerStack(range(layer_count)), std.adamw(state_dtype="int4")
    extra_bytes = LAYER_BYTES * count_extra_layers(model, optimizer, is_compiled=is_compiled)
    stored_bytes = sum(x.nbytes for _, x in tree_flatten([model.parameters(), optimizer.state]))
    assert (stored_bytes + extra_bytes) / (layer_count * WIDTH**2) <= max_bytes


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "order", [pytest.param(range(12), marks=EXHAUSTIVE), shuffle_layers(12)], ids=str
)
def test_only_one_segment_of_gradients_exists(order, is_reversed, is_compiled):
    """A segment has two layers, so a copy of its weights would exceed the limit too."""
    model, optimizer = LayerStack(order), std.sgd(lr=0.1)
    assert count_extra_layers(model, optimizer, 1, is_reversed, is_compiled=is_compiled) < 3


def test_update_holds_every_gradient():
    assert count_extra_layers(LayerStack(range(12)), std.sgd(lr=0.1), uses_minimize=False) >= 12


def test_lagged_clip_releases_gradients():
    optimizer = std.lagged_clipped(std.sgd(lr=0.1))
    assert count_extra_layers(LayerStack(shuffle_layers(12)), optimizer) < 3


@pytest.mark.parametrize("is_compiled", [False, True])
def test_checkpointed_layers_release_gradients(is_compiled):
    model = LayerStack(shuffle_layers(12), is_checkpointed=True)
    assert count_extra_layers(model, std.sgd(lr=0.1), is_compiled=is_compiled) < 3


def test_penalty_in_the_loss_keeps_no_old_weights():
    def add_penalty(model, features):
        return compute_loss(model, features) + sum(x.weight.sum() for x in model.layers)

    assert count_extra_layers(LayerStack(range(24)), std.sgd(lr=0.1), loss_fn=add_penalty) < 6


def test_plain_tree_donates_its_weights():
    params = [mx.full((WIDTH, WIDTH), 0.01, mx.bfloat16) for _ in range(12)]
    optimizer = std.sgd(lr=0.1)

    def compute_tree_loss(params, x):
        for weight in params:
            x = mx.sin(x @ weight)
        return x.sum()

    def run_step(features):
        return optimizer.minimize(params, compute_tree_loss, features)

    assert measure_extra_bytes(run_step, create_features(), lambda: params) < 3 * LAYER_BYTES


def test_eager_step_evaluates_nothing():
    run_step, features = build_step(LayerStack(range(12)), std.sgd(lr=0.1)), create_features()
    mx.synchronize()
    mx.reset_peak_memory()
    initial_bytes = mx.get_active_memory()
    run_step(features)
    mx.synchronize()
    assert mx.get_peak_memory() - initial_bytes < LAYER_BYTES / 4


@EXHAUSTIVE
def test_mlx_backend_holds_less_than_all_gradients():
    """Its float32 temporaries are those of one segment."""
    optimizer = std.lagged_clipped(std.sgd(lr=0.1, backend="mlx"))
    assert count_extra_layers(LayerStack(shuffle_layers(48)), optimizer) < 40


def test_gradients_are_released_while_compilation_is_disabled():
    mx.disable_compile()
    try:
        assert count_extra_layers(LayerStack(range(12)), std.sgd(lr=0.1), is_compiled=True) < 3
    finally:
        mx.enable_compile()


@pytest.mark.parametrize("is_compiled", [pytest.param(False, marks=EXHAUSTIVE), True])
def test_gpu_launches_run_during_the_backward_pass(monkeypatch, is_compiled):
    """The emulator evaluates a launch at once, so a lazy node that allocates replaces each."""

    def allocate_outputs(self, source, warp_count, inputs, shapes, dtypes):
        zero = mx.depends(mx.array(0), list(inputs))
        return [mx.full(s, zero, getattr(mx, d)) for s, d in zip(shapes, dtypes, strict=True)]

    monkeypatch.setattr(MlxLauncher, "launch_kernel", allocate_outputs)
    model = LayerStack(shuffle_layers(24), has_bias=True)
    optimizer = std.lagged_clipped(std.sgd(lr=0.1, backend="metal"))
    # A segment's two gradients, and its two new weights.
    assert count_extra_layers(model, optimizer, is_compiled=is_compiled) < 5


def test_adapters_of_a_frozen_model_add_no_nodes():
    model = LayerStack(range(8), width=1024)
    model.freeze()
    model.adapters = [nn.Linear(1024, 8, bias=False) for _ in range(12)]
    optimizer = std.sgd(lr=0.1, backend="mlx")
    optimizer.minimize(model, lambda m: sum(layer.weight.sum() for layer in m.adapters))
    mx.export_to_dot(graph := io.StringIO(), model.trainable_parameters())
    assert "Barrier" not in graph.getvalue()
    assert "minimize" not in str(optimizer.explain(model))
