"""Trains a NumPy network on two spirals with a custom rule. It does not need MLX."""

import numpy as np

import optdsl
from optdsl import std

STEP_COUNT = 600
RULES = optdsl.loads("""
optimizer averaged_lion(lr, beta1 = 0.9, beta2 = 0.99, decay = 0.95):
    "Lion, evaluated at a running average of the weights."
    state m = 0
    state average = param
    param -= lr * sign(lerp(grad, m, beta1))
    m = lerp(grad, m, beta2)
    average = lerp(param, average, decay)
    evaluate average
""")


def generate_spirals(rng, point_count):
    labels = np.arange(point_count) % 2
    radius = rng.uniform(0.2, 2.0, point_count)
    angle = 3 * radius + np.pi * labels
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), labels


def run_forward_pass(params, points):
    hidden = np.tanh(points @ params["hidden"]["weight"].T + params["hidden"]["bias"])
    return hidden, hidden @ params["output"]


def compute_loss_and_gradients(params, points, labels):
    hidden, logits = run_forward_pass(params, points)
    loss = np.mean(np.logaddexp(0, logits) - labels * logits)
    logit_grad = ((1 + np.tanh(logits / 2)) / 2 - labels) / len(labels)
    hidden_grad = np.outer(logit_grad, params["output"]) * (1 - hidden**2)
    return loss, {
        "hidden": {"weight": hidden_grad.T @ points, "bias": hidden_grad.sum(0)},
        "output": logit_grad @ hidden,
    }


def main():
    rng = np.random.default_rng(0)
    points, labels = generate_spirals(rng, 256)
    params = {
        "hidden": {
            "weight": std.he_normal(seed=0).sample((64, 2)),
            "bias": np.zeros(64, np.float32),
        },
        "output": np.zeros(64, np.float32),
    }
    optimizer = RULES.averaged_lion(lr=std.cosine(0.03, STEP_COUNT))
    for step in range(STEP_COUNT):
        loss, gradients = compute_loss_and_gradients(params, points, labels)
        optimizer.update(params, gradients)
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss:.4f}  lr {optimizer.learning_rate:.4f}")

    points, labels = generate_spirals(rng, 1000)
    _, logits = run_forward_pass(optimizer.evaluation_parameters(params), points)
    print(f"held-out accuracy {np.mean((logits > 0) == labels):.3f}")


if __name__ == "__main__":
    main()
