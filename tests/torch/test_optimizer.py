"""`optdsl.torch.Optimizer` against `torch.optim`: groups, schedulers, hooks and tensors."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402

import optdsl  # noqa: E402
from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402
from tests.torch.support import (  # noqa: E402
    assert_same_weights,
    compute_loss,
    count_engine_steps,
    create_closure,
    create_model,
    train_model,
)

SCHEDULERS = {
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda step: min(step / 3, 1)),
    "step": lambda x: lr_scheduler.StepLR(x, 2),
    "restarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3),
    "one_cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.01, 10),
    "cyclic": lambda x: lr_scheduler.CyclicLR(x, 0.001, 0.01, 2),
    "swa": lambda x: torch.optim.swa_utils.SWALR(x, 0.001, 4),
    "sequential": lambda x: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x), lr_scheduler.CosineAnnealingLR(x, 5)], [3]
    ),
}


def create_pair(list_groups=nn.Module.parameters, **arguments):
    """Return a model with optdsl's AdamW, and an equal one with PyTorch's."""
    model, reference = create_model(), create_model()
    return (
        (model, Optimizer(list_groups(model), std.adamw(**arguments))),
        (reference, torch.optim.AdamW(list_groups(reference), **arguments)),
    )


def list_two_groups(model):
    return [
        {"params": model[0].parameters(), "betas": (0.8, 0.9), "name": "convolution"},
        {"params": model[3].parameters(), "lr": torch.tensor(0.02), "weight_decay": 0.3},
    ]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_matches_pytorch_on_the_fast_path(name):
    pair = create_pair(list_two_groups, lr=0.01)
    with count_engine_steps() as spy:
        for model, optimizer in pair:
            train_model(model, optimizer, 8, SCHEDULERS[name](optimizer))
    assert_same_weights(pair[0][0], pair[1][0])
    assert (spy.call_count, pair[0][1].last_backend) == (2, "native")


def test_cyclic_scheduler_changes_momentum():
    model, reference = create_model(), create_model()
    optimizers = Optimizer(model, std.sgd()), torch.optim.SGD(reference.parameters())
    for trained, optimizer in zip((model, reference), optimizers, strict=True):
        train_model(trained, optimizer, 6, SCHEDULERS["one_cycle"](optimizer))
    assert_same_weights(model, reference)


def test_added_group_and_missing_gradients_match_pytorch():
    pair = create_pair(lambda model: model[0].named_parameters(), lr=0.01)
    for model, optimizer in pair:
        optimizer.step()
        train_model(model, optimizer, 4)
        # Both modules have the names `weight` and `bias`.
        optimizer.add_param_group({"params": model[3].named_parameters(), "lr": 0.1})
        train_model(model, optimizer, 4)
        model[0].bias.requires_grad_(False)
        train_model(model, optimizer, 4)
    assert_same_weights(pair[0][0], pair[1][0], 1e-5)
    model, optimizer = pair[0]
    assert [int(optimizer.state[x]["step"]) for x in model.parameters()] == [12, 8, 8, 8]


def test_rejected_values_change_nothing():
    (model, optimizer), (reference, expected) = create_pair()
    with pytest.raises(optdsl.Error, match=r"`momentum` = 0\.9, but `adamw` has no such"):
        optimizer.add_param_group({"params": [torch.ones(1)], "momentum": 0.9})
    with pytest.raises(optdsl.Error, match="lr"):
        optimizer.add_param_group({"params": [torch.ones(1)], "lr": -1})
    train_model(model, optimizer, 3)
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(optdsl.Error, match="changes which states exist"):
        optimizer.step()
    optimizer.param_groups[0]["amsgrad"] = False
    train_model(model, optimizer, 1)
    train_model(reference, expected, 4)
    assert_same_weights(model, reference)


def test_group_of_the_rule_takes_precedence():
    model = create_model()
    optimizer = Optimizer(model, std.adamw(param_groups={"0.*": {"lr": 0}}))
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.warns(optdsl.OptdslWarning, match=r"does not apply to the rule's own group `0.\*`"):
        train_model(model, optimizer, 1)
    assert_same_weights(model[0], create_model()[0], 0)
    assert (model[3].bias - create_model()[3].bias).abs().min() > 0.09


def test_hooks_run_once_and_can_replace_the_closure():
    (model, optimizer), _ = create_pair()
    events, closure = [], create_closure(model, optimizer)
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": closure}))
    optimizer.register_step_post_hook(lambda *_: events.append("step"))
    optimizer.register_state_dict_pre_hook(lambda _: events.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: events.append("load"))
    assert optimizer.step() == compute_loss(create_model())
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == ["step", "save", "load"]


def test_grad_scaler_skips_a_step_with_infinite_gradients():
    pair = create_pair()
    for model, optimizer in pair:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1, 1, float("inf"), 1):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(compute_loss(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state[model[0].bias]["step"] == 3
    assert_same_weights(pair[0][0], pair[1][0])


def test_step_invalidates_saved_activations():
    (model, optimizer), _ = create_pair()
    train_model(model, optimizer, 3)
    loss = compute_loss(model)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_channels_last_weights_stay_in_place_and_on_the_fast_path():
    pair = create_pair(lr=0.01)
    with count_engine_steps() as spy:
        for model, optimizer in pair:
            train_model(model, optimizer, 3)
            address = model.to(memory_format=torch.channels_last)[0].weight.data_ptr()
            train_model(model, optimizer, 8)
            assert model[0].weight.data_ptr() == address
    assert_same_weights(pair[0][0], pair[1][0])
    assert spy.call_count <= 5
    model, optimizer = pair[0]
    expected = pair[1][1].state[pair[1][0][0].weight]["exp_avg"]
    torch.testing.assert_close(optimizer.state[model[0].weight]["scale_by_adam/m"], expected)


@pytest.mark.parametrize("create_rule", [std.adamw, lambda: std.adafactor()])
@pytest.mark.parametrize(
    "create_view", [lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, :6]]
)
def test_result_does_not_depend_on_strides(create_rule, create_view):
    torch.manual_seed(0)
    expected = nn.Parameter(torch.randn(4, 6))
    actual = nn.Parameter(create_view(expected.detach()))
    optimizers = [Optimizer([x], create_rule()) for x in (actual, expected)]
    for index in range(6):
        expected.grad = torch.randn(4, 6)
        actual.grad = create_view(expected.grad) if index < 4 else expected.grad
        for optimizer in optimizers:
            optimizer.step()
    assert not actual.is_contiguous()
    assert torch.equal(actual, expected)


def test_replaced_data_and_parameters_keep_their_state():
    (model, optimizer), (reference, expected) = create_pair(lr=0.01)
    train_model(model, optimizer, 3)
    model[0].weight.data = model[0].weight.data.clone()
    train_model(model, optimizer, 2)
    model[3].bias = optimizer.param_groups[0]["params"][3] = nn.Parameter(model[3].bias.clone())
    train_model(model, optimizer, 2)
    train_model(model.double(), optimizer, 2)
    train_model(reference, expected, 9)
    assert_same_weights(model.float(), reference)


def test_parameters_may_have_different_dtypes():
    dtypes = (torch.float32, torch.bfloat16)
    params = [nn.Parameter(torch.zeros(4096, dtype=dtype)) for dtype in dtypes]
    optimizer = Optimizer(params, std.adamw(lr=0.01, weight_decay=0))
    for _ in range(4):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
    assert [param.float().mean().item() for param in params] == pytest.approx([-0.04] * 2, 1e-3)


def test_module_gives_roles_layers_and_layout():
    source = """
optimizer facts():
    param = layer_index + (10 if role == "embedding" else 20 if role == "head" else 0)
    if is_matrix:
        param += 100 * fan_in
"""
    layers = nn.ModuleList([nn.Linear(4, 4, bias=False), nn.Conv1d(4, 2, 3, bias=False)])
    modules = {"table": nn.Embedding(9, 4), "layers": layers, "out": nn.Linear(4, 9, bias=False)}
    model = nn.ModuleDict(modules)
    rule = optdsl.loads(source).facts(backend="numpy")
    optimizer = Optimizer([{"params": [x]} for x in model.parameters()], rule, module=model)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert [param.max().item() for param in model.parameters()] == [409, 400, 1201, 422]
    with pytest.warns(optdsl.OptdslWarning, match="reads each parameter's role"):
        Optimizer(model.parameters(), rule)


def test_tied_weight_is_updated_once():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    expected = model[0].weight.detach() - 0.5
    model[0].weight.grad = torch.ones(5, 3)
    Optimizer(model, std.sgd(lr=0.5, backend="numpy")).step()
    torch.testing.assert_close(model[1].weight.detach(), expected)


def test_parameters_that_share_memory_are_rejected():
    params = [nn.Parameter(weight := torch.ones(3)), nn.Parameter(weight)]
    for param in params:
        param.grad = torch.ones(3)
    with pytest.raises(optdsl.Error, match="`0` and `1` share memory"):
        Optimizer(params, std.adamw()).step()


def test_sparse_gradient_is_rejected_also_after_dense_ones():
    model = nn.Embedding(5, 3)
    optimizer = Optimizer(model, std.adamw())
    model(torch.tensor([1])).sum().backward()
    for _ in range(3):
        optimizer.step()
    model.weight.grad = model.weight.grad.to_sparse()
    with pytest.raises(optdsl.Error, match=r"gradient of parameter `weight` has the layout \S+coo"):
        optimizer.step()
    assert optimizer.state[model.weight]["step"] == 3


def test_complex_gradient_is_rejected():
    param = nn.Parameter(torch.ones(3, dtype=torch.complex64))
    param.grad = torch.ones_like(param)
    with pytest.raises(optdsl.Error, match=r"has dtype complex64; .* pair of real numbers"):
        Optimizer([param], std.adamw()).step()


def test_calls_in_the_style_of_pytorch_get_advice():
    model = create_model()
    with pytest.raises(optdsl.Error, match=r"optdsl\.torch\.Optimizer\(params, adamw\(\.\.\.\)\)"):
        std.adamw(model.parameters(), lr=0.1)
    with pytest.raises(optdsl.Error, match="`rule` is the rule `adamw`; call it"):
        Optimizer(model, std.adamw)
    with pytest.raises(optdsl.Error, match="`rule` has type float"):
        Optimizer(model, 0.1)


def test_lazy_module_is_rejected():
    model = nn.LazyLinear(3)
    for params in (model, model.named_parameters()):
        with pytest.raises(optdsl.Error, match="`weight` of a lazy module has no shape"):
            Optimizer(params, std.adamw())
