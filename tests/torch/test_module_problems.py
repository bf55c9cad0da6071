"""PyTorch modules as the models of `race`, `tune` and `train`."""

import pytest

import optdsl
from optdsl import Error, std

torch = pytest.importorskip("torch")


class Regression:
    steps = 3

    def build_model(self, seed):
        return torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout(0.5))

    def compute_loss(self, model, batch):
        return model(torch.ones(8, 2)).square().mean()


class Parabola:
    """The loss is w^2 / 2, from w = 2."""

    def build_model(self, seed):
        return torch.nn.ParameterDict({"w": torch.tensor([2.0])})

    def compute_loss(self, model, batch):
        return model["w"].square().sum() / 2


def test_race_equals_pytorch_training_loop():
    torch.manual_seed(5)
    model = Regression().build_model(5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(Regression.steps):
        optimizer.zero_grad()
        Regression().compute_loss(model, None).backward()
        optimizer.step()
    expected = Regression().compute_loss(model.eval(), None).item()
    report = optdsl.race([std.sgd(0.1, momentum=0.9, backend="torch")] * 2, Regression, seed=5)
    assert [result.loss for result in report] == pytest.approx([expected] * 2, rel=1e-4)


def test_closure_rule_is_tuned():
    """SAM takes the gradient at w + rho."""
    pytest.importorskip("optuna")
    optimizer = std.sam(std.sgd(0.1), rho=0.5, backend="torch")
    report = optdsl.tune(optimizer, Parabola, trials=1, steps=1, seeds=1, storage=None)
    assert report.best.loss == pytest.approx((2 - 0.1 * 2.5) ** 2 / 2)


def test_evaluation_weights_and_metrics_are_read():
    source = "optimizer mine():\n metric norm = norm(grad)\n param -= 0.5\n evaluate param + 2"
    best = optdsl.race(optdsl.loads(source).mine(backend="torch"), Parabola, steps=2).best
    assert best.loss == 3**2 / 2
    assert best.best_trial.runs[0].metrics == {"norm": [2, 1.5]}


def test_tensors_outside_module_are_refused():
    problem = Parabola()
    problem.build_model = lambda seed: {"w": torch.ones(1)}
    with pytest.raises(Error, match="must return an MLX module, a PyTorch module"):
        optdsl.race(std.sgd, problem)
