"""A small model, and a training loop that runs it with any optimizer."""

import contextlib
import io
from unittest import mock

import torch
from torch import nn

from optdsl.runtime.engine import Engine


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 4))


def compute_loss(model):
    inputs = torch.linspace(-3, 3, 240).sin().reshape(5, 3, 4, 4).to(model[0].weight.dtype)
    return (model(inputs) - 1).square().mean()


def create_closure(model, optimizer):
    def run_backward_pass():
        optimizer.zero_grad()
        (loss := compute_loss(model)).backward()
        return loss

    return run_backward_pass


def train_model(model, optimizer, step_count, scheduler=None):
    for _ in range(step_count):
        optimizer.step(create_closure(model, optimizer))
        if scheduler:
            scheduler.step()


def assert_same_weights(actual, expected, tolerance=2e-6):
    actual, expected = ([x.detach() for x in m.parameters()] for m in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextlib.contextmanager
def count_engine_steps():
    """Yield a mock whose calls are the steps that have missed the fast path."""
    with mock.patch.object(Engine, "run_step", autospec=True, side_effect=Engine.run_step) as spy:
        yield spy
