"""The `cuda` backend on PyTorch's tensors: on a GPU, or else under the emulated driver."""

import contextlib
import sys

import numpy as np
import pytest

import optdsl
from optdsl import std

torch = pytest.importorskip("torch")

from optdsl.backends.gpu import self_check  # noqa: E402
from optdsl.backends.gpu.pytorch.launcher import TorchLauncher  # noqa: E402
from tests.emulator.cuda_driver import HAS_TORCH_CUDA, install_driver  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA runs only on Linux")

DEVICE = "cuda" if HAS_TORCH_CUDA else "cpu"
SHAPES = {"a.weight": (9, 131), "a.bias": (9,), "b.weight": (9, 131), "c.weight": (40, 12)}
RULES = optdsl.loads("""
optimizer windowed(lr = 0.1):
    state history = full(0, 3, size)
    history[(step - 1) % 3] = reshape(grad, -1)
    param -= lr * as_param(mean(history, axis = 0))

optimizer periodic(lr = 0.1):
    state gram = full(0, rows(param), rows(param))
    if step % 2 == 1:
        gram = grad @ grad.T
    param -= lr * gram @ grad / size
""")
SLOW = pytest.mark.exhaustive
FACTORIES = [
    pytest.param(lambda **x: std.adamw(lr=std.cosine(0.1, 5), **x), id="adamw"),
    pytest.param(lambda **x: std.clipped(std.sgd(lr=0.1, momentum=0.9), 1, **x), id="clipped"),
    pytest.param(lambda **x: RULES.windowed(**x), id="windowed"),
    pytest.param(lambda **x: std.adafactor(lr=0.1, **x), id="adafactor", marks=SLOW),
    pytest.param(lambda **x: std.muon_adamw(lr=0.1, **x), id="muon", marks=SLOW),
    pytest.param(lambda **x: std.lookahead(std.lamb(0.1), k=2, **x), id="lookahead", marks=SLOW),
    pytest.param(lambda **x: std.sgld(lr=0.1, seed=3, **x), id="sgld", marks=SLOW),
    pytest.param(lambda **x: std.adamw(state_dtype="int8", **x), id="int8", marks=SLOW),
    pytest.param(lambda **x: std.adamw(state_dtype="int4", **x), id="int4", marks=SLOW),
    pytest.param(lambda **x: std.adamw(check_finite=True, **x), id="check_finite", marks=SLOW),
]


@pytest.fixture(autouse=True)
def launch_counts(monkeypatch):
    """The warp count of each launch."""
    with contextlib.nullcontext() if HAS_TORCH_CUDA else install_driver():
        counts, launch_kernel = [], TorchLauncher.launch_kernel

        def record_launch(launcher, source, warp_count, *arguments):
            counts.append(warp_count)
            return launch_kernel(launcher, source, warp_count, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(TorchLauncher, "launch_kernel", record_launch)
            yield counts


def sample_tree(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def to_device(tree):
    return {name: torch.tensor(array, device=DEVICE) for name, array in tree.items()}


def assert_matches_numpy(create_optimizer, backend="cuda", shapes=SHAPES, convert=to_device):
    reference, optimizer = create_optimizer(backend="numpy"), create_optimizer(backend=backend)
    expected, params = sample_tree(0, shapes), convert(sample_tree(0, shapes))
    originals = dict(params)
    for step in range(1, 5):
        reference.update(expected, sample_tree(step, shapes))
        optimizer.update(params, convert(sample_tree(step, shapes)))
    for name, tensor in originals.items():
        np.testing.assert_allclose(tensor.cpu(), expected[name], rtol=1e-4, atol=2e-5)
    return optimizer


@pytest.mark.parametrize("create_optimizer", FACTORIES)
def test_update_in_place_matches_numpy(create_optimizer):
    assert assert_matches_numpy(create_optimizer).last_backend == "cuda"


def test_branch_skips_its_matrix_product(monkeypatch):
    product_counts, convert_results = [], TorchLauncher.convert_results

    def record_call(launcher, results, shapes, *arguments):
        product_counts.extend(shape for shape in shapes if shape[-2:] == (9, 9))
        return convert_results(launcher, results, shapes, *arguments)

    monkeypatch.setattr(TorchLauncher, "convert_results", record_call)
    assert_matches_numpy(RULES.periodic, shapes={"a": (9, 131), "b": (9, 131)})
    assert product_counts == [(2, 9, 9)] * 2


def test_strided_parameters_and_gradients_are_updated():
    def convert(tree):
        return {name: x.t().contiguous().t() for name, x in to_device(tree).items()}

    assert_matches_numpy(lambda **x: std.adamw(lr=std.cosine(0.1, 5), **x), convert=convert)


def test_one_launch_updates_many_tensors_and_keeps_their_addresses(launch_counts):
    shapes = {f"w{index}": (5 + index,) for index in range(100)}
    optimizer = std.adamw(lr=std.cosine(0.1, 5), backend="cuda")
    params, grads = (to_device(sample_tree(seed, shapes)) for seed in range(2))

    def list_addresses():
        entries = optimizer.state["parameters"].values()
        return [tensor.data_ptr() for entry in entries for tensor in entry.values()]

    optimizer.update(params, grads)
    addresses = list_addresses()
    launch_counts.clear()
    optimizer.update(params, grads)
    # The scalar kernel has a warp for each tensor, and so has each of the two batches.
    assert launch_counts == [100, 64, 36]
    assert list_addresses() == addresses


@pytest.mark.parametrize("change", ["none", "strided", "absent", "added", "replaced state"])
def test_repeated_step_notices_a_change(change, monkeypatch):
    runs = []
    for backend, convert in (("numpy", dict), ("cuda", to_device)):
        optimizer = std.adamw(lr=std.cosine(0.1, 5), backend=backend)
        params = convert(sample_tree(0))
        for step in range(4):
            grads = convert(sample_tree(step)) | {"a.bias": None}
            if step == 3 and change == "strided" and backend == "cuda":
                grads["a.weight"] = grads["a.weight"].t().contiguous().t()
            elif step == 3 and change in ("absent", "added"):
                grads |= {"b.weight": None} if change == "absent" else convert(sample_tree(9))
            elif step == 3 and change == "replaced state":
                entry = next(iter(optimizer.state["parameters"].values()))
                entry.update({label: tensor * 2 for label, tensor in entry.items()})
            elif step == 3 and change == "none" and backend == "cuda":
                # Only the fast path can run this step.
                monkeypatch.setattr(optimizer._engine, "run_step", None)
            optimizer.update(params, grads)
        runs.append(params)
    for name, expected in runs[0].items():
        np.testing.assert_allclose(runs[1][name].cpu(), expected, rtol=1e-4, atol=2e-5)


def test_auto_checks_the_kernels_and_falls_back(monkeypatch):
    def create_optimizer(**options):
        return std.adamw(lr=std.cosine(0.1, 5), **options)

    monkeypatch.setattr(self_check, "_check_results", {})
    assert assert_matches_numpy(create_optimizer, "auto").last_backend == "cuda"
    monkeypatch.setattr(self_check, "_check_results", {})
    monkeypatch.setattr(self_check, "_is_close", lambda *arguments: False)
    monkeypatch.setattr("optdsl.diagnostics.errors._warned", set())
    with pytest.warns(optdsl.OptdslWarning, match="disagreed with NumPy"):
        assert assert_matches_numpy(create_optimizer, "auto").last_backend == "torch"
