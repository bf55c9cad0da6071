"""Edits of `param_groups` during a run, against `torch.optim`."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import optdsl  # noqa: E402
from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402


def swap_groups(optimizer, params, run_steps):
    first, second = optimizer.param_groups
    for groups in ([first], [second], [second, first]):
        optimizer.param_groups = groups
        run_steps()


def replace_last_group(optimizer, params, run_steps):
    optimizer.param_groups.pop()
    optimizer.add_param_group({"params": [params[2]]})


def replace_all_groups(optimizer, params, run_steps):
    optimizer.param_groups.clear()
    optimizer.add_param_group({"params": [params[2], params[0]]})


def replace_parameter_by_larger_one(optimizer, params, run_steps):
    optimizer.param_groups[1]["params"][0] = params[3]


def run_with_edit(create_optimizer, edit_groups):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(size)) for size in (4, 4, 4, 5)]
    optimizer = create_optimizer([{"params": [x]} for x in params[:2]])

    def run_steps():
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param)
            optimizer.step()

    run_steps()
    edit_groups(optimizer, params, run_steps)
    run_steps()
    return params, optimizer


@pytest.mark.parametrize(
    "edit_groups",
    [swap_groups, replace_last_group, replace_all_groups, replace_parameter_by_larger_one],
)
def test_parameter_never_continues_the_state_of_a_removed_one(edit_groups):
    actual, optimizer = run_with_edit(lambda x: Optimizer(x, std.adamw(lr=0.1)), edit_groups)
    expected, _ = run_with_edit(lambda x: torch.optim.AdamW(x, lr=0.1), edit_groups)
    torch.testing.assert_close(actual, expected)
    saved = optimizer.state_dict()
    assert saved["state"].keys() == {0, 1}
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize("name", ["offset", "momentum"])
def test_latest_spelling_of_betas_applies(name):
    source = f"optimizer store(beta1 = 1, beta2 = 1, {name} = 0):\n param = beta1 + beta2 + {name}"
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.zeros(1)
    optimizer = Optimizer([param], optdsl.loads(source).store(backend="numpy"))
    for edit, expected in [({"betas": (0.5, 0)}, 0.5), ({"beta1": 0.25}, 0.25)] * 2:
        optimizer.param_groups[0].update(edit)
        optimizer.step()
        assert param.item() == expected


def test_rule_that_reads_names_warns_about_unnamed_tensors():
    source = 'optimizer store():\n    param = 1 if matches("*bias") else 0\n'
    with pytest.warns(optdsl.OptdslWarning, match="`store` reads each parameter's name"):
        Optimizer(nn.Linear(2, 2).parameters(), optdsl.loads(source).store())


def test_scheduler_warns_about_a_learning_rate_that_it_does_not_change():
    optimizer = Optimizer(nn.Linear(2, 2), std.muon_adamw(adam_lr=0.001))
    torch.optim.lr_scheduler.LinearLR(optimizer)
    with pytest.warns(optdsl.OptdslWarning, match=r"`adam_lr` of `muon_adamw` stays 0\.001"):
        optimizer.step()
