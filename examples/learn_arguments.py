"""Learns Adam's rate and `beta1` by differentiating through a short training run."""

import mlx.core as mx

from optdsl import std

INNER_STEP_COUNT, OUTER_STEP_COUNT = 12, 20
CURVATURES = mx.logaddexp(0, mx.linspace(-3, 3, 16))


def compute_loss(params):
    return (CURVATURES * (params["w"] - 1) ** 2).mean()


def decode_arguments(encoded):
    """Any real numbers decode to a positive rate and a beta below 1."""
    return {"lr": mx.exp(encoded["log_lr"]), "beta1": mx.sigmoid(encoded["logit_beta1"])}


def compute_loss_after_training(encoded):
    optimizer = std.adam(**decode_arguments(encoded))
    params = {"w": mx.zeros(16)}
    state = optimizer.init_state(params)
    for _ in range(INNER_STEP_COUNT):
        params, state = optimizer.apply(mx.grad(compute_loss)(params), params, state)
    return compute_loss(params)


def main():
    encoded = {"log_lr": mx.array(-4.0), "logit_beta1": mx.array(2.0)}
    outer_optimizer = std.adam(lr=0.1, beta1=0.5)
    for step in range(OUTER_STEP_COUNT + 1):
        loss, gradients = mx.value_and_grad(compute_loss_after_training)(encoded)
        if step % 10 == 0:
            lr, beta1 = (value.item() for value in decode_arguments(encoded).values())
            print(f"step {step:2}: lr {lr:.3f}, beta1 {beta1:.3f}, loss {loss.item():.5f}")
        outer_optimizer.update(encoded, gradients)


if __name__ == "__main__":
    main()
