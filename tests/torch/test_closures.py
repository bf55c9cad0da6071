"""Rules that need more than gradients: closures, inputs, evaluation weights and metrics."""

import pytest

torch = pytest.importorskip("torch")

import optdsl  # noqa: E402
from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402
from tests.torch.support import (  # noqa: E402
    assert_same_weights,
    create_model,
    save_and_load,
    train_model,
)

RULES = """
optimizer read_gradient():
    param = gradient_at(param + 1)

optimizer read_loss():
    param = loss_at(2 * param)

optimizer read_hessian():
    param = hessian_product(grad)

optimizer read_input():
    input loss
    metric gradient_sum = sum(grad)
    param = loss

optimizer sample_noise():
    param = normal()
"""


def run_step(rule):
    """Take one step from (1, 2) on the sum of cubes."""
    point = torch.tensor([1.0, 2.0], requires_grad=True)

    def run_backward_pass():
        (loss := point.pow(3).sum()).backward()
        return loss

    optimizer = Optimizer([("point", point)], rule)
    assert optimizer.step(run_backward_pass) == 9
    return point.tolist(), optimizer


@pytest.mark.parametrize(
    ("name", "backend", "expected"),
    [
        ("read_gradient", "native", [12, 27]),
        ("read_gradient", "torch", [12, 27]),
        ("read_loss", "numpy", [72, 72]),
        ("read_hessian", "numpy", [6 * 3, 12 * 12]),
        ("read_input", "numpy", [9, 9]),
    ],
)
def test_rule_evaluates_the_closure(name, backend, expected):
    assert run_step(optdsl.loads(RULES)[name](backend=backend))[0] == pytest.approx(expected, 1e-4)


def test_missing_closure_is_reported_and_changes_nothing():
    point = torch.ones(2, requires_grad=True)
    point.grad = torch.ones(2)
    with pytest.raises(optdsl.Error, match=r"call `step\(closure\)`"):
        Optimizer([point], optdsl.loads(RULES).read_gradient()).step()
    assert point.tolist() == point.grad.tolist() == [1, 1]


def test_metrics_are_by_parameter_name():
    _, optimizer = run_step(optdsl.loads(RULES).read_input(backend="numpy", metrics=True))
    assert optimizer.metrics == {"gradient_sum": {"point": 15}}


def test_random_rule_follows_manual_seed():
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(run_step(optdsl.loads(RULES).sample_noise(backend="numpy"))[0])
    assert results[0] == results[1] != results[2]


def test_eval_gives_the_average_and_train_undoes_it():
    model, reference = create_model(), create_model()
    optimizer = Optimizer(model, std.asgd(lr=0.1, t0=0, backend="numpy"))
    expected = torch.optim.ASGD(reference.parameters(), lr=0.1, t0=0)
    train_model(model, optimizer, 5)
    train_model(reference, expected, 5)
    optimizer.eval()
    torch.testing.assert_close(model[0].weight.data, expected.state[reference[0].weight]["ax"])
    with pytest.raises(optdsl.Error, match=r"call `optimizer\.train\(\)`"):
        optimizer.step()
    optimizer.train()
    assert_same_weights(model, reference)


@pytest.mark.parametrize("has_training_weights", [True, False])
def test_run_resumes_from_evaluation_weights(has_training_weights):
    """A distributed checkpoint loads only the entries that a new optimizer has."""
    model, resumed = create_model(), create_model()
    wrapper = std.ema if has_training_weights else std.schedule_free
    rule = wrapper(std.sgd(lr=0.1), backend="numpy")
    optimizers = [Optimizer(x, rule) for x in (model, resumed)]
    train_model(model, optimizers[0], 4)
    optimizers[0].eval()
    resumed.load_state_dict(model.state_dict())
    saved = save_and_load(optimizers[0].state_dict())
    for entry in () if has_training_weights else saved["state"].values():
        del entry["(training-weights)"]
    optimizers[1].load_state_dict(saved)
    for trained, optimizer in zip((model, resumed), optimizers, strict=True):
        optimizer.train()
        train_model(trained, optimizer, 2)
    assert_same_weights(resumed, model)
