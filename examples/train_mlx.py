"""Trains an MLX network on two spirals, with the whole step inside `mx.compile`."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn

from optdsl import std

STEP_COUNT = 400


def generate_spirals(point_count):
    labels = mx.arange(point_count) % 2
    radius = mx.random.uniform(0.2, 2.0, (point_count,))
    angle = 3 * radius + mx.pi * labels
    return mx.stack([radius * mx.cos(angle), radius * mx.sin(angle)], axis=1), labels


def main():
    mx.random.seed(0)
    points, labels = generate_spirals(128)
    model = nn.Sequential(
        nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    )
    adamw = std.adamw(
        lr=std.warmup_cosine(0.02, STEP_COUNT, warmup=20),
        param_groups={"*bias": {"weight_decay": 0}},
    )
    optimizer = std.clipped(adamw, max_norm=1.0)

    def compute_loss(points, labels):
        return nn.losses.cross_entropy(model(points), labels, reduction="mean")

    state = [model.state, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def train_step(points, labels):
        loss, gradients = nn.value_and_grad(model, compute_loss)(points, labels)
        optimizer.update(model, gradients)
        return loss

    for step in range(STEP_COUNT):
        if step == STEP_COUNT // 2:
            # The compiled step sees the new value without being traced again.
            optimizer.hyper["max_norm"] = 0.5
        loss = train_step(points, labels)
        mx.eval(state)
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}  lr {optimizer.learning_rate:.4f}")

    points, labels = generate_spirals(1000)
    print(f"held-out accuracy {mx.mean(model(points).argmax(axis=1) == labels):.3f}")


if __name__ == "__main__":
    main()
