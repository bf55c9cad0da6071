"""An exported class as a `torch.optim.Optimizer`."""

import copy
import io

import pytest

from optdsl import std
from optdsl.diagnostics.errors import UnavailableError
from tests.inspection.torch_export.exported import export_class, export_source, import_export, torch
from tests.support.programs import build_optimizer


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)
    return torch.nn.Sequential(*layers).to(dtype)


def make_closure(model, optimizer, create_graph=False):
    def evaluate_model():
        optimizer.zero_grad(set_to_none=create_graph)
        inputs = torch.linspace(-1, 1, 20).reshape(5, 4).to(model[0].weight)
        loss = (model(inputs) - 1).square().mean()
        loss.backward(create_graph=create_graph)
        return loss

    return evaluate_model


def train_model(model, optimizer, step_count, scheduler=None):
    for _ in range(step_count):
        optimizer.step(make_closure(model, optimizer))
        if scheduler:
            scheduler.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def make_parameter(*shape, dtype=torch.float32):
    tensor = torch.ones(shape, dtype=dtype, requires_grad=True)
    tensor.grad = torch.ones_like(tensor)
    return tensor


@pytest.mark.parametrize(
    "optimizer", [std.adamw(), std.clipped(std.adamw(), 1e6)], ids=["plain", "wrapped"]
)
def test_groups_and_scheduler_match_pytorch(optimizer):
    results = []
    for optimizer_class in (export_class(optimizer), torch.optim.AdamW):
        model = make_model()
        instance = optimizer_class(model[0].parameters(), lr=0.1, amsgrad=True)
        instance.add_param_group({"params": model[2].parameters(), "lr": 0.02, "weight_decay": 0.5})
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(instance, 8)
        results.append(train_model(model, instance, 6, scheduler))
    torch.testing.assert_close(*results)


def test_exported_schedule_matches_scheduled_argument():
    schedule = std.warmup_cosine(0.1, steps=8, warmup=2)
    model, reference = make_model(), make_model()
    actual = train_model(model, export_class(std.sgd(schedule))(model.parameters()), 6)
    optimizer = torch.optim.SGD(reference.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, import_export(schedule).schedule)
    torch.testing.assert_close(actual, train_model(reference, optimizer, 6, scheduler))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(schedule(6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_steps_accumulate_in_16_bits(dtype):
    tensor = make_parameter(3, dtype=dtype)
    optimizer = export_class(std.sgd(1e-4))([tensor])
    for _ in range(100):
        optimizer.step()
    assert torch.equal(tensor, torch.full((3,), 0.99).to(dtype))
    with torch.no_grad():
        tensor[0] = 4
    optimizer.step()
    assert tensor[0] == 4


@pytest.mark.parametrize(
    "optimizer",
    [std.adamw(0.01), std.lookahead(std.noisy_sgd(std.linear(0.1, 0, 9)), k=2), std.prodigy()],
    ids=["adamw", "lookahead", "prodigy"],
)
def test_16_bit_run_resumes_exactly(optimizer):
    optimizer_class, model, file = export_class(optimizer), make_model(torch.bfloat16), io.BytesIO()
    instance = optimizer_class(model.parameters())
    train_model(model, instance, 3)
    torch.save(instance.state_dict(), file)
    resumed_model = copy.deepcopy(model)
    resumed = optimizer_class(resumed_model.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(train_model(model, instance, 3), train_model(resumed_model, resumed, 3))
    states = (x.state_dict()["state"] for x in (resumed, instance))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert resumed.state[resumed_model[0].bias]["master_param"].dtype == torch.float32


def test_invalid_arguments_raise_at_construction():
    adamw, tensor = export_class(std.adamw()), make_parameter(2)
    with pytest.raises(ValueError, match=r"`0 <= beta2 < 1` does not hold \(beta2=1\)"):
        adamw([tensor], beta2=1)
    with pytest.raises(ValueError, match="lr=-1"):
        adamw([tensor]).add_param_group({"params": [make_parameter(2)], "lr": -1})


@pytest.mark.parametrize(
    ("optimizer", "shape", "message"),
    [
        (std.muon(), (3,), "Muon is for matrices"),
        (std.muon(), (3, 3, 3), "needs `batch_axes`"),
        (std.muon_adamw(), (3, 3), "named_parameters"),
        (std.sam(std.sgd()), (3,), "needs a closure"),
        (std.reduce_on_plateau(std.sgd()), (3,), "keyword argument `loss`"),
    ],
    ids=["require", "batch_axes", "names", "closure", "input"],
)
def test_invalid_step_changes_nothing(optimizer, shape, message):
    instance = export_class(optimizer)([tensor := make_parameter(*shape)])
    with pytest.raises(ValueError, match=message):
        instance.step()
    assert tensor.eq(1).all() and not any(instance.state.values())


def test_sparse_and_complex_gradients_are_refused():
    sparse, sgd = make_parameter(2), export_class(std.sgd())
    sparse.grad = sparse.grad.to_sparse()
    for tensor in (sparse, make_parameter(2, dtype=torch.complex64)):
        with pytest.raises(ValueError, match="expected a dense real gradient"):
            sgd([tensor]).step()


def test_groups_must_agree_on_global_state():
    optimizer = build_optimizer("global state total = 0\ntotal += lr\nparam -= total * grad")
    groups = [{"params": [make_parameter(2)], "lr": lr} for lr in (1, 2)]
    with pytest.raises(ValueError, match="the global state `total`"):
        export_class(optimizer)(groups).step()


def test_failing_closure_restores_weights_and_gradients():
    tensor, results = make_parameter(2), iter([1.0])
    optimizer = export_class(std.sam(std.sgd()))([tensor])
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / next(results, 0))
    assert tensor.eq(1).all() and tensor.grad.eq(1).all()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_hessian_product_differentiates_gradients_with_a_graph():
    optimizer_class, results = export_class(build_optimizer("param -= hessian_product(grad)")), []
    for create_graph in (False, True):
        model = make_model(torch.float64)
        optimizer = optimizer_class(model.parameters())
        closure = make_closure(model, optimizer, create_graph)
        if create_graph:
            closure()
        optimizer.step(None if create_graph else closure)
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


def test_module_gives_roles_and_convolution_axes():
    body = 'param = (role == "embedding") + 2 * (role == "head")'
    body += "\nif is_matrix:\n    param += 10 * length(as_matrices(grad), -1)"
    nn = torch.nn
    model = nn.Sequential(nn.Embedding(7, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 7))
    for tensor in model.parameters():
        tensor.grad = torch.zeros_like(tensor)
    export_class(build_optimizer(body, layout="torch"))(model).step()
    assert [x.max().item() for x in model.parameters()] == [41, 120, 0, 42, 2]


def test_samples_depend_on_seed_parameter_and_step():
    optimizer_class = export_class(build_optimizer("param = normal() + 0 * uniform()"))

    def draw_samples(seed):
        tensors = [make_parameter(10_000), make_parameter(10_000)]
        optimizer = optimizer_class(tensors, seed=seed)
        return torch.cat([optimizer.step() or torch.stack(tensors).detach() for _ in range(2)])

    samples = torch.cat([draw_samples(0), draw_samples(1), draw_samples(None)])
    assert torch.equal(samples[:4], draw_samples(0))
    torch.testing.assert_close(torch.cov(samples), torch.eye(12), rtol=0, atol=0.06)


def test_metrics_and_tensor_inputs():
    body = "input h like param\nmetric total = sum(h)\nparam -= h"
    optimizer_class, tensor = export_class(build_optimizer(body)), make_parameter(2)
    for has_metrics in (False, True):
        optimizer = optimizer_class([tensor], metrics=has_metrics)
        optimizer.step(h=[torch.tensor([1.0, 2.0])])
        assert optimizer.metrics == ({"total": {tensor: 3}} if has_metrics else {})
    assert tensor.tolist() == [-1, -3]


@pytest.mark.parametrize(
    ("instance", "message"),
    [
        (std.he_normal(), "not the initializer `he_normal`"),
        (std.scale_by_adam(), "export an optimizer that calls it"),
        (std.adamw(lambda step: 0.1), "cannot export `lr`"),
        (std.adamw(state_dtype="int8"), "`state_dtype` cannot be exported"),
        (std.adamw(param_groups={"*": {"lr": 1}}), "PyTorch's parameter groups"),
    ],
    ids=["initializer", "transform", "function", "option", "groups"],
)
def test_unsupported_configuration_is_refused(instance, message):
    with pytest.raises(UnavailableError, match=message):
        export_source(instance)


def test_stored_loss_has_no_graph():
    body = "state previous = 0\nparam -= previous * grad\nprevious = loss_at(param)"
    weight = torch.ones(2, requires_grad=True)
    optimizer = export_class(build_optimizer(body))([weight])

    def compute_loss():
        (loss := weight.square().sum()).backward()
        return loss

    optimizer.step(compute_loss)
    assert optimizer.state[weight]["previous"] == 2
    assert not optimizer.state[weight]["previous"].requires_grad
