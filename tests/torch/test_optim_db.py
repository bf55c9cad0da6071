"""Runs every input configuration of PyTorch's `optim_db`, and compares the weights."""

import itertools

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch.utils._pytree import tree_map_only  # noqa: E402

import optdsl.torch  # noqa: E402
from optdsl import std  # noqa: E402

STEP_COUNT = 8
TUPLE_ARGUMENTS = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("step_size_min", "step_size_max"),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
}
CLASS_NAMES = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
]


def list_configurations(info):
    """Those for CUDA add `capturable`, which does not change the algorithm, to other values."""
    inputs = [*info.optim_inputs_func("cpu"), *info.optim_inputs_func("cuda")]
    configurations = [{k: v for k, v in x.kwargs.items() if k != "capturable"} for x in inputs]
    # With a float32 tensor as `lr`, PyTorch rounds 1 - lr * weight_decay to float32.
    configurations = tree_map_only(torch.Tensor, torch.Tensor.double, configurations)
    return list({repr(x): x for x in configurations}.values())


def create_rule(name, keywords, **options):
    arguments = {}
    for key, value in keywords.items():
        is_tuple = key in TUPLE_ARGUMENTS
        arguments |= zip(TUPLE_ARGUMENTS[key], value, strict=True) if is_tuple else {key: value}
    return std[name.lower()](**arguments, **options)


def compute_updates(create_optimizer, shapes, is_sparse=False):
    generator = torch.Generator().manual_seed(0)
    initial = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    params = [weight.clone().requires_grad_() for weight in initial]
    optimizer = create_optimizer(params)
    for _ in range(STEP_COUNT):
        for param in params:
            gradient = torch.randn(param.shape, generator=generator, dtype=torch.float64)
            param.grad = gradient.to_sparse() if is_sparse else gradient
        optimizer.step()
    return [param.detach() - weight for param, weight in zip(params, initial, strict=True)]


def list_cases():
    for name, backend in itertools.product(CLASS_NAMES, ("numpy", "native", "torch")):
        is_default = name in ("AdamW", "SGD") and backend == "numpy"
        yield pytest.param(name, backend, marks=() if is_default else pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def optimizer_infos():
    """Importing the database takes seconds, which collection should not."""
    from torch.testing._internal.common_optimizers import optim_db

    return {info.optim_cls.__name__: info for info in optim_db}


def test_every_optimizer_has_a_test(optimizer_infos):
    assert optimizer_infos.keys() == {*CLASS_NAMES, "LBFGS"}


@pytest.mark.parametrize(("name", "backend"), list(list_cases()))
def test_every_configuration_matches_pytorch(name, backend, optimizer_infos):
    info = optimizer_infos[name]
    shapes = [(6, 10), (10, 6)] if name == "Muon" else [(6, 10), (5,), (2, 3, 4)]
    # PyTorch's Muon iterates in bfloat16. The others keep some scalars in float32.
    tolerance = 0.02 if name == "Muon" else 2e-7
    for keywords in list_configurations(info):
        actual = compute_updates(
            lambda params, k=keywords: optdsl.torch.Optimizer(
                params, create_rule(name, k, backend=backend)
            ),
            shapes,
        )
        expected = compute_updates(
            lambda params, k=keywords: info.optim_cls(params, **k), shapes, name == "SparseAdam"
        )
        for update, expected_update in zip(actual, expected, strict=True):
            assert (update - expected_update).norm() < tolerance * expected_update.norm(), keywords


def test_lbfgs_reaches_the_minimum_that_pytorch_finds():
    """PyTorch's runs up to 20 iterations in a step, with another line search."""

    def minimize_function(create_optimizer, step_count):
        point = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
        optimizer = create_optimizer([point])

        def run_backward_pass():
            optimizer.zero_grad()
            (loss := (1 - point[0]) ** 2 + 5 * (point[1] - point[0] ** 2) ** 2).backward()
            return loss

        for _ in range(step_count):
            optimizer.step(run_backward_pass)
        return point.detach()

    torch.testing.assert_close(
        minimize_function(lambda x: optdsl.torch.Optimizer(x, std.lbfgs(backend="numpy")), 25),
        minimize_function(lambda x: torch.optim.LBFGS(x, line_search_fn="strong_wolfe"), 3),
        atol=1e-4,
        rtol=0,
    )
