"""The `state` tree of `optdsl.mlx.optimizers`: exchange with MLX, `mx.compile` and 16 bits."""

import copy
import pickle

import mlx.core as mx
import mlx.optimizers as mlx_optim
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import optdsl.mlx.optimizers as optim
from optdsl.mlx.optimizers import rule_runner
from optdsl.runtime.settings.options import Options
from tests.drop_in.comparison import assert_trees_close, create_tree, describe_layout, run_steps
from tests.support.backend_configs import GPU_BACKENDS

KEYWORDS = {
    "Adam": {"betas": [0.5, 0.9], "bias_correction": True},
    "Adafactor": {"beta_1": 0.5, "weight_decay": 0.2},
}


def create_optimizer(module, name="Adam"):
    return getattr(module, name)(0.05, **KEYWORDS.get(name, {}))


@pytest.mark.parametrize("name", KEYWORDS)
@pytest.mark.parametrize("modules", [(optim, mlx_optim), (mlx_optim, optim)], ids=["save", "load"])
def test_run_continues_in_other_library(name, modules, tmp_path):
    source, target = (create_optimizer(module, name) for module in modules)
    parameters, path = run_steps(source, range(3)), tmp_path / "state.safetensors"
    mx.save_safetensors(path, dict(tree_flatten(source.state)))
    target.state = tree_unflatten(mx.load(path))
    expected = run_steps(create_optimizer(mlx_optim, name), range(6))
    assert_trees_close(run_steps(target, range(3, 6), parameters), expected)


def test_edit_of_state_array_takes_effect():
    results = []
    for optimizer in map(create_optimizer, (optim, mlx_optim)):
        parameters = run_steps(optimizer, range(3))
        optimizer.state["layers"][0]["weight"]["m"][1] = 0
        results.append(run_steps(optimizer, range(3, 5), parameters))
    assert_trees_close(*results)


@pytest.mark.parametrize("copy_optimizer", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_continues_independently(copy_optimizer):
    parameters = run_steps(optimizer := create_optimizer(optim), range(2))
    copied = copy_optimizer(optimizer)
    assert_trees_close(*(run_steps(x, range(2, 4), parameters) for x in (optimizer, copied)))


@pytest.mark.parametrize("calls_init", [False, True])
def test_captured_state_matches_mlx(calls_init):
    optimizer, reference, model = (
        create_optimizer(optim),
        create_optimizer(mlx_optim),
        create_tree(0),
    )
    if calls_init:
        optimizer.init(model)
    state, traces = [model, optimizer.state], []

    def update_model(gradients):
        traces.append(optimizer.update(model, gradients))

    compiled = mx.compile(update_model, inputs=state, outputs=state)
    expected = None
    for step in range(5):
        optimizer.learning_rate = reference.learning_rate = 0.1 / (step + 1)
        compiled(create_tree(step + 1))
        expected = run_steps(reference, [step], expected)
    assert_trees_close(state, [expected, reference.state])
    assert len(traces) == (1 if calls_init else 2)
    assert optimizer.last_backend not in (None, "mlx", "numpy")


def test_state_as_argument_of_compiled_function_matches_mlx():
    optimizer, reference = create_optimizer(optim), create_optimizer(mlx_optim)

    @mx.compile
    def run_step(parameters, state, gradients):
        optimizer.state = state
        return optimizer.apply_gradients(gradients, parameters), optimizer.state

    parameters, state = create_tree(0), optimizer.state
    for step in range(4):
        parameters, state = run_step(parameters, state, create_tree(step + 1))
    assert_trees_close([parameters, state], [run_steps(reference, range(4)), reference.state])


@pytest.mark.parametrize("name", ["Adam", pytest.param("Adafactor", marks=pytest.mark.exhaustive)])
def test_bfloat16_state_has_mlx_layout(name):
    optimizers = [create_optimizer(module, name) for module in (optim, mlx_optim)]
    layouts = [
        describe_layout([run_steps(x, range(2), dtype=mx.bfloat16), x.state]) for x in optimizers
    ]
    assert layouts[0] == layouts[1]


def test_second_moment_of_float16_weights_does_not_underflow():
    """`(1 - beta2) * gradient^2` is 1e-11, and float16's smallest positive number is 6e-8."""
    optimizer = optim.Adam(0.01, betas=[0.5, 0.999], bias_correction=True)
    gradients = {"w": mx.full(64, 1e-4, mx.float16)}
    result = optimizer.apply_gradients(gradients, {"w": mx.zeros(64, mx.float16)})["w"]
    assert result.dtype == mx.float16 and mx.allclose(result, mx.array(-0.01), rtol=0.01)
    second_moment = optimizer.state["w"]["v"]
    assert second_moment.nbytes == result.nbytes
    assert mx.allclose(second_moment, mx.array(1e-11), rtol=0.01, atol=0)


def test_stochastic_rounding_accumulates_small_updates():
    """Each update is 1/20 of a bfloat16 spacing, which rounding to nearest would discard."""
    optimizer, model = optim.SGD(2**-8 / 20), {"w": mx.ones(4096, mx.bfloat16)}
    for _ in range(40):
        optimizer.update(model, {"w": mx.ones(4096, mx.bfloat16)})
    spacings = (1 - model["w"].astype(mx.float32)) * 2**8
    assert spacings.mean().item() == pytest.approx(2, abs=0.1)
    # Independent draws give a binomial variance. One draw for all steps would give 76.
    assert spacings.var().item() == pytest.approx(1.9, abs=0.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*KEYWORDS, "Muon"])
@pytest.mark.parametrize("backend", ["mlx", *(config.backend for config in GPU_BACKENDS)])
def test_backend_matches_mlx(name, backend, monkeypatch):
    monkeypatch.setattr(rule_runner, "Options", lambda: Options(backend=backend))
    optimizer, reference = create_optimizer(optim, name), create_optimizer(mlx_optim, name)
    results = [[run_steps(x, range(3)), x.state] for x in (optimizer, reference)]
    assert_trees_close(*results)
    assert optimizer.last_backend == backend
