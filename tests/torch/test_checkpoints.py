"""A run continues after a state dict, a copy, or a move between MLX and PyTorch."""

import copy
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import optdsl  # noqa: E402
from optdsl import std  # noqa: E402
from optdsl.torch import Optimizer  # noqa: E402
from tests.torch.support import (  # noqa: E402
    assert_same_weights,
    create_closure,
    create_model,
    save_and_load,
    train_model,
)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "int8", "int4"])
def test_state_dict_resumes_exactly(state_dtype):
    def create_run():
        model = torch.nn.Linear(64, 128, dtype=torch.bfloat16)
        rule = std.adamw(lr=std.cosine(0.01, 10), state_dtype=state_dtype, backend="numpy")
        return model, Optimizer(model, rule)

    def run_steps(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.arange(64).sin().bfloat16()).square().sum().backward()
            optimizer.step()

    (model, optimizer), (resumed, loaded) = create_run(), create_run()
    optimizer.param_groups[0]["betas"] = (0.5, 0.9)
    run_steps(model, optimizer)
    resumed.load_state_dict(model.state_dict())
    loaded.load_state_dict(save_and_load(optimizer.state_dict()))
    expected_dtype = torch.uint8 if "int" in state_dtype else getattr(torch, state_dtype)
    assert loaded.state[resumed.weight]["scale_by_adam/m"].dtype == expected_dtype
    run_steps(model, optimizer)
    run_steps(resumed, loaded)
    assert_same_weights(resumed, model, 0)


@pytest.mark.parametrize("copy_value", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_continues_independently(copy_value):
    model = create_model()
    optimizer = Optimizer(model, std.adamw(lr=0.01))
    train_model(model, optimizer, 3, torch.optim.lr_scheduler.StepLR(optimizer, 2))
    copied_model, copied_optimizer = copy_value((model, optimizer))
    train_model(model, optimizer, 3)
    train_model(copied_model, copied_optimizer, 3)
    assert_same_weights(copied_model, model, 0)


def test_state_dict_of_pytorch_is_imported():
    reference = create_model()
    expected = torch.optim.AdamW(reference.parameters(), lr=0.02, betas=(0.8, 0.9))
    train_model(reference, expected, 3)
    optimizer = Optimizer(model := copy.deepcopy(reference), std.adamw())
    optimizer.load_state_dict(expected.state_dict())
    train_model(model, optimizer, 3)
    train_model(reference, expected, 3)
    assert_same_weights(model, reference)


def replace_entry(saved, label, value):
    return {**saved, "state": {**saved["state"], 0: {**saved["state"][0], label: value}}}


def replace_group_value(saved, name, value):
    return {**saved, "param_groups": [{**saved["param_groups"][0], name: value}]}


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda x: {"state": {}}, "no `param_groups`"),
        (lambda x: replace_group_value(x, "params", [0]), r"sizes \[1\]; expected \[4\]"),
        (lambda x: replace_group_value(x, "optdsl", "{}"), "`optdsl` is corrupt"),
        (lambda x: replace_group_value(x, "amsgrad", True), "has the state"),
        (lambda x: replace_entry(x, "scale_by_adam/m", torch.ones(2)), "`0.weight` has the state"),
        (lambda x: replace_entry(x, "step", 1), "has type int"),
    ],
)
def test_failed_load_changes_nothing(corrupt_state, message):
    model, reference = create_model(), create_model()
    optimizer = Optimizer(model, std.adamw())
    train_model(model, optimizer, 2)
    with pytest.raises(optdsl.Error, match=message):
        optimizer.load_state_dict(corrupt_state(optimizer.state_dict()))
    train_model(model, optimizer, 1)
    train_model(reference, torch.optim.AdamW(reference.parameters()), 3)
    assert_same_weights(model, reference)


def test_edits_of_state_match_pytorch():
    model, reference = create_model(), create_model()
    runs = [
        (model, Optimizer(model, std.adamw()), "scale_by_adam/m"),
        (reference, torch.optim.AdamW(reference.parameters()), "exp_avg"),
    ]
    for trained, optimizer, label in runs:
        train_model(trained, optimizer, 3)
        optimizer.state[trained[0].weight][label] = torch.zeros(8, 3, 3, 3)
        optimizer.state[trained[0].bias][label].mul_(2)
        del optimizer.state[trained[3].bias]
        train_model(trained, optimizer, 3)
        optimizer.state.clear()
        assert not optimizer.state
        train_model(trained, optimizer, 2)
    assert_same_weights(model, reference)


def convert_to_mlx(tensors):
    """Return a tree of MLX arrays, with MLX's layout of a convolution."""
    mx = pytest.importorskip("mlx.core")
    tensors = {name: x.movedim(1, -1) if x.ndim == 4 else x for name, x in tensors}
    return {name: mx.array(x.detach().contiguous().numpy()) for name, x in tensors.items()}


def test_state_moves_to_mlx_and_back(tmp_path):
    model, path = create_model(), tmp_path / "state.safetensors"
    optimizer = Optimizer(model, std.adamw(lr=0.01))
    train_model(model, optimizer, 3)
    optimizer.save_state(path, layout="mlx")
    (mlx_optimizer := std.adamw(lr=0.01, backend="numpy")).load_state(path)
    mlx_optimizer.learning_rate = optimizer.param_groups[0]["lr"] = 0.02
    weights = convert_to_mlx(model.named_parameters())
    create_closure(model, optimizer)()
    mlx_optimizer.update(weights, convert_to_mlx((n, x.grad) for n, x in model.named_parameters()))
    optimizer.step()
    for name, expected in convert_to_mlx(model.named_parameters()).items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-6)

    mlx_optimizer.save_state(path)
    loaded = Optimizer(resumed := copy.deepcopy(model), std.adamw(lr=0.01))
    loaded.load_state(path)
    train_model(resumed, loaded, 2)
    train_model(model, optimizer, 2)
    assert_same_weights(resumed, model)
    with pytest.raises(optdsl.Error, match=r"has a state for `0\.bias`"):
        Optimizer(model.parameters(), std.adamw(lr=0.01)).load_state(path)
    with pytest.raises(optdsl.Error, match=r"`0\.weight` may be a convolution's weight"):
        Optimizer(model.named_parameters(), std.adamw(lr=0.01)).load_state(path)


def test_factored_state_of_a_convolution_cannot_change_layout(tmp_path):
    model = create_model()
    train_model(model, optimizer := Optimizer(model, std.adafactor(backend="numpy")), 1)
    with pytest.raises(optdsl.Error, match=r"of the convolution `0\.weight` has shape"):
        optimizer.save_state(tmp_path / "state.safetensors", layout="mlx")


def test_file_loaded_after_eval_discards_the_previous_training_weights(tmp_path):
    model, path = create_model(), tmp_path / "state.safetensors"
    optimizer = Optimizer(model, std.schedule_free_adamw(lr=0.01, backend="numpy"))
    train_model(model, optimizer, 3)
    expected = copy.deepcopy(model)
    optimizer.eval()
    saved_weights = copy.deepcopy(model.state_dict())
    optimizer.save_state(path)
    optimizer.train()
    train_model(model, optimizer, 3)
    optimizer.eval()
    model.load_state_dict(saved_weights)
    optimizer.load_state(path)
    optimizer.train()
    assert_same_weights(model, expected)
