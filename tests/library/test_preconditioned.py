"""Properties of the preconditioned rules that their recorded trajectories do not cover."""

import numpy as np
import pytest

from optdsl import std


@pytest.mark.parametrize(("name", "max_rms"), [("kron", 1.1), ("psgdpro", 4)])
def test_step_is_bounded_after_zero_gradients(name, max_rms):
    rate = "precondition_lr" if name == "kron" else "precond_lr"
    optimizer = std[name](lr=1, **{rate: 0.9}, backend="numpy", seed=0)
    params = {"w": np.zeros((4, 3), np.float32)}
    for _ in range(100):
        optimizer.update(params, {"w": np.zeros((4, 3), np.float32)})
    gradient = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    optimizer.update(params, {"w": gradient})
    np.testing.assert_allclose(np.sqrt(np.mean(params["w"] ** 2)), max_rms, rtol=1e-4)


def test_blocks_are_padded_and_batched():
    optimizer = std.scalableshampoo(block_size=4, backend="numpy")
    params = {"w": np.zeros((10, 3), np.float32)}
    optimizer.update(params, {"w": np.ones((10, 3), np.float32)})
    shapes = [x.shape for key, x in optimizer.state_dict().items() if key.endswith("/root")]
    assert sorted(shapes) == [(3, 1, 3, 3), (3, 1, 4, 4)]
