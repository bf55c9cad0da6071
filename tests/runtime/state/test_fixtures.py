"""Every release loads the states that earlier releases saved.

The files of an existing format are never regenerated. For a new format,
`python -m tests.runtime.state.test_fixtures` writes the changed files to a new directory.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

import optdsl
from optdsl.runtime.state.tree import FORMAT
from tests.support.backend_configs import CONFIGS, BackendConfig, to_mlx

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")
FILES = [
    *(
        f"format1/{name}"
        for name in ("save_state.safetensors", "state_dict.npz", "mlx.safetensors")
    ),
    "format2/mlx.safetensors",
    "format2/save_state.safetensors",
]
INT8_FILES = ["format1/int8.safetensors", "format2/mlx_int8.safetensors"]
RESUME_CONFIGS = [
    *CONFIGS[:3],
    BackendConfig("auto", "mlx"),
    BackendConfig("auto", "mlx", compiled=True),
]
GRADS = {"layer.weight": np.float32([[1, 2], [3, 4]]), "β": np.float32([5])}
STEP_COUNTS = {"layer.weight": 3, "β": 2}
# One signed block and one partial unsigned block, of values that 8 bits represent exactly.
QUANTIZED_VALUES = np.float32([*[1.5, -1.375, 0, 2**-10] * 32, 5, 0, 0.375, 2**-20]).reshape(2, 66)


def make_optimizer(**options):
    return optdsl.loads((FIXTURE_DIRECTORY / "rule.opt").read_text(encoding="utf-8")).saved(
        **options
    )


def load_optimizer(path, backend, **options):
    optimizer = make_optimizer(backend=backend, **options)
    match path.name:
        case "save_state.safetensors" | "int8.safetensors":
            optimizer.load_state(path)
        case "state_dict.npz":
            with np.load(path) as file:
                optimizer.load_state_dict(file)
        case "mlx.safetensors" | "mlx_int8.safetensors":
            optimizer.state = tree_unflatten(list(mx.load(str(path)).items()))
    return optimizer


def compute_average(grad, steps):
    return grad * (1 - 0.5**steps)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("config", RESUME_CONFIGS, ids=str)
@pytest.mark.parametrize("name", FILES)
def test_saved_state_loads_and_resumes(name, config):
    resumed = load_optimizer(FIXTURE_DIRECTORY / name, config.backend)
    state_dict = resumed.state_dict()
    assert int(resumed.step) == 3
    params = config.make_step_function(resumed)(
        {name: 0 * grad for name, grad in GRADS.items()}, GRADS
    )
    for name, grad in GRADS.items():
        t = STEP_COUNTS[name]
        assert (state_dict[f"{name}@step"], state_dict[f"{name}@average#2/step"]) == (t, t // 2)
        assert state_dict[f"{name}@total"] == 1 + t * grad.sum()
        np.testing.assert_array_equal(state_dict[f"{name}:average/m"], compute_average(grad, t))
        np.testing.assert_array_equal(
            state_dict[f"{name}:average#2/m"], compute_average(grad, t // 2)
        )
        t += 1
        change = 0.5 * compute_average(grad, t) / t**2 / (1 + t * grad.sum())
        change += (t % 2 == 0) * compute_average(grad, t // 2) / (t // 2)
        np.testing.assert_allclose(params[name], -change, 1e-6)


@pytest.mark.filterwarnings("ignore:.*saved with other settings")
@pytest.mark.parametrize("state_dtype", ["int8", "float32"])
@pytest.mark.parametrize("config", RESUME_CONFIGS, ids=str)
@pytest.mark.parametrize("name", INT8_FILES)
def test_saved_int8_state_loads_and_resumes(name, config, state_dtype):
    resumed = load_optimizer(FIXTURE_DIRECTORY / name, config.backend, state_dtype=state_dtype)
    assert resumed.state_dict()["w:average/m"].shape == (2, 130)
    zeros = {"w": np.zeros_like(QUANTIZED_VALUES)}
    params = config.make_step_function(resumed)(zeros, zeros)
    np.testing.assert_allclose(
        params["w"], -0.5 * (QUANTIZED_VALUES / 4) / 2**2 / (1 + QUANTIZED_VALUES.sum()), 1e-6
    )


@pytest.mark.parametrize("name", ["save_state.safetensors", "mlx.safetensors"])
def test_saved_assignment_loads(name):
    optimizer = load_optimizer(FIXTURE_DIRECTORY / "format2" / name, "numpy", lr=7)
    assert optimizer.lr == 0.5


def write_fixtures(directory):
    directory.mkdir()
    saved, quantized = make_optimizer(), make_optimizer(state_dtype="int8")
    saved.init(to_mlx(GRADS))
    for t in range(3):
        grads = {name: GRADS[name] for name in GRADS if t < STEP_COUNTS[name]}
        saved.apply_gradients(to_mlx(grads), to_mlx(GRADS))
    saved.lr = 0.5
    saved.save_state(directory / "save_state.safetensors")
    # `w` is the second member of its pack.
    quantized.apply_gradients(
        *[to_mlx({"before": 2 * QUANTIZED_VALUES, "w": QUANTIZED_VALUES})] * 2
    )
    for name, optimizer in {"mlx": saved, "mlx_int8": quantized}.items():
        mx.save_safetensors(directory / f"{name}.safetensors", dict(tree_flatten(optimizer.state)))


if __name__ == "__main__":
    write_fixtures(FIXTURE_DIRECTORY / f"format{FORMAT}")
