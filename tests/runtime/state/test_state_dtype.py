"""`state_dtype`: the 8-bit encoding, the states that it applies to, and its effect on training."""

import ml_dtypes
import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.backends.python.prelude.int8_arrays import decode_int8, encode_int8
from tests.support.backend_configs import (
    BACKENDS,
    BackendConfig,
    parametrize_backends,
    parametrize_configs,
    to_numpy,
)
from tests.support.programs import build_optimizer

parametrize_state_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
NATIVE_CONFIG = BackendConfig("native", "numpy")
SUMMING_RULE = "state z = 0\nz += grad\nparam = -0.1 * z"
AVERAGING_RULE = "state a = 0\nx = param * 0.9 - grad\nparam = x\na = 0.9 * a + 0.1 * x\nevaluate a"


def run_training(optimizer, config, params, grads):
    step = config.make_step_function(optimizer)
    for grad in grads:
        params = step({"w": params}, {"w": grad})["w"]
    return params


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_int8_encoding_matches_documentation():
    signed, unsigned = np.zeros((2, 128), np.float32)
    signed[:5] = [1.5, -1.375, 0.75, 2.0**-15, -(2.0**-16)]
    unsigned[:3] = [1.5, 0.75, 1e-30]
    blocks = encode_int8(np.stack([signed, unsigned]))
    # Eight levels per factor of two, counted down from the scale. 0x3FC0 is 1.5 as a bfloat16.
    assert blocks[0, :6].tolist() == [127, 128 + 126, 119, 3, 128, 0]
    assert blocks[1, :4].tolist() == [255, 247, 1, 0]
    assert blocks[:, 128:].tolist() == [[0xC0, 0xBF], [0xC0, 0x3F]]
    signed[4], unsigned[2] = 0, 1.75 * 2.0**-32
    np.testing.assert_array_equal(decode_int8(blocks, (2, 128)), [signed, unsigned])


@parametrize_backends
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("size", [1, 127, 128, 129, 16384 + 130])
def test_backends_write_identical_bytes(config, rounding, size):
    values = sample_normal(0, size) * 10 ** (3 * sample_normal(1, size))
    values[::7] = 0
    values[128:256] = np.abs(values[128:256])
    values[256:300:43] = [np.nan, np.inf][: len(values[256:300:43])]

    def collect_state(config):
        options = {"state_dtype": "int8", "rounding": rounding, "backend": config.backend}
        optimizer = build_optimizer("state s = 0\nparam = 2 * s\ns = grad", **options)
        decoded = run_training(optimizer, config, values, [values] * 2)
        return to_numpy(optimizer.state_dict())["w:s"], decoded

    (blocks, decoded) = collect_state(config)
    (expected_blocks, expected_decoded) = collect_state(BACKENDS[0])
    np.testing.assert_array_equal(blocks, expected_blocks)
    np.testing.assert_array_equal(decoded, expected_decoded)
    if rounding == "nearest":
        np.testing.assert_array_equal(blocks, encode_int8(values))


@parametrize_configs
@parametrize_state_dtypes
@pytest.mark.parametrize("rule", ["adamw", "lamb"])
def test_backends_agree(config, dtype, rule):
    problem = sample_normal(0, 37, 50), sample_normal(1, 5, 37, 50)
    actual, expected = (
        run_training(
            std[rule](lr=0.01, state_dtype=dtype, backend=run_config.backend), run_config, *problem
        )
        for run_config in (config, BACKENDS[0])
    )
    # A difference in the last bit can change a rounding decision, but rarely does.
    assert np.mean(np.abs(actual - expected) > 1e-5) < 0.005


@parametrize_backends
def test_quantized_state_works_with_axis_reductions_and_matmul(config):
    body = """
state m = 0
state n = grad
m = lerp(m, grad - mean(grad, axis = 0), 0.5)
param -= m / (1 + rms(m, axis = 1)) + n @ n.T @ n / 1e5
n = grad
"""
    problem = sample_normal(0, 37, 50), sample_normal(1, 3, 37, 50)
    actual = run_training(
        build_optimizer(body, state_dtype="int8", backend=config.backend), config, *problem
    )
    expected = run_training(
        build_optimizer(body, state_dtype="int8", backend="numpy"), BACKENDS[0], *problem
    )
    assert np.mean(np.abs(actual - expected) > 1e-5) < 0.005
    np.testing.assert_allclose(
        actual, run_training(build_optimizer(body), NATIVE_CONFIG, *problem), atol=0.3
    )


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 4), ("int8", 2 * 130 / 128)])
def test_adamw_state_bytes_per_element(dtype, size):
    optimizer, params = std.adamw(state_dtype=dtype), {"w": sample_normal(0, 256, 100)}
    optimizer.init(params)
    tensors = [x for name, x in optimizer.state_dict().items() if ":" in name]
    assert sum(x.nbytes for x in tensors) == size * 25600
    assert optimizer.explain(params).state_bytes == size * 25600 + 4


def test_bfloat16_parameters_with_int8_state_use_one_pass_of_10_bytes():
    plan = std.adamw(state_dtype="int8").explain({"w": np.zeros((256, 128), ml_dtypes.bfloat16)})
    assert [stage.bytes_per_element for stage in plan.stages] == [6 + 4 * 130 / 128]


@pytest.mark.parametrize(
    ("make_optimizer", "int8_count", "float32_count"),
    [
        (lambda **options: std.adam(weight_decay=0.1, **options), 2, 0),
        (lambda **options: std.sgd(momentum=0.9, weight_decay=0.1, **options), 1, 0),
        (lambda **options: std.lookahead(std.adamw(), **options), 2, 1),
        (lambda **options: std.ema(std.adamw(), **options), 2, 1),
        (std.schedule_free_adamw, 1, 1),
        (std.prodigy, 3, 1),
        (std.asgd, 0, 1),
        (std.madgrad, 0, 3),
        (lambda **options: std.skip_nonfinite(std.madgrad(), **options), 0, 3),
        (lambda **options: build_optimizer(SUMMING_RULE, **options), 0, 1),
        (lambda **options: std.accumulate(std.lookahead(std.adagrad()), **options), 2, 1),
        (std.adafactor, 0, 2),
        (lambda **options: build_optimizer(AVERAGING_RULE, **options), 0, 1),
    ],
)  # fmt: skip
def test_parameter_copies_and_small_states_stay_float32(make_optimizer, int8_count, float32_count):
    states = make_optimizer(state_dtype="int8").explain({"w": sample_normal(0, 8, 16)}).states
    dtypes = [state.dtype for state in states if state.shape]
    assert (dtypes.count("int8"), dtypes.count("float32")) == (int8_count, float32_count)


@parametrize_configs
@parametrize_state_dtypes
def test_element_with_zero_gradient_is_unchanged(config, dtype):
    grads = sample_normal(0, 500 if config == NATIVE_CONFIG else 20, 300)
    grads[:, ::3] = 0
    optimizer = std.adamw(weight_decay=0, state_dtype=dtype, backend=config.backend)
    actual = run_training(optimizer, config, np.ones(300, np.float32), grads)
    assert (actual[::3] == 1).all() and (actual[1::3] != 1).all()


def test_second_moment_never_underflows_to_zero():
    grad = 10 ** np.linspace(-18, 3, 128, dtype=np.float32)
    optimizer = std.adam(eps=0, state_dtype="int8")
    actual = run_training(optimizer, NATIVE_CONFIG, np.zeros(128, np.float32), [grad] * 50)
    assert (decode_int8(optimizer.state_dict()["w:scale_by_adam/v"], (128,)) > 0).all()
    assert np.abs(actual).max() < 3 * 50 * 1e-3


@parametrize_state_dtypes
def test_slow_moving_average_converges(dtype):
    # Without the term `0 * param`, the state would count as latent weights and stay in float32.
    optimizer = build_optimizer(
        "state v = 0\nv = lerp(v, grad, 0.001)\nparam = v + 0 * param", state_dtype=dtype
    )
    one = np.ones(8192, np.float32)
    peak = 1 - 0.999**2000
    assert run_training(optimizer, NATIVE_CONFIG, one, [one] * 2000).mean() == pytest.approx(
        peak, rel=0.01
    )
    decayed = run_training(optimizer, NATIVE_CONFIG, one, [0 * one] * 1000).mean()
    assert decayed == pytest.approx(peak * 0.999**1000, rel=0.02)


@pytest.mark.parametrize("rule", ["adamw", "lion"])
def test_training_tolerates_1000x_scale_range_within_block(rule):
    scales = np.tile(np.float32([1, 1e-3]), 2048)

    def measure_distances(dtype):
        optimizer, params = std[rule](lr=0.01, state_dtype=dtype), {"w": np.ones(4096, np.float32)}
        for step in range(400):
            optimizer.update(
                params, {"w": scales * (params["w"] + 0.3 * sample_normal(step, 4096))}
            )
        return [np.sqrt(np.mean(params["w"][start::2] ** 2)) for start in (0, 1)]

    np.testing.assert_allclose(measure_distances("int8"), measure_distances("float32"), rtol=0.1)


@pytest.mark.parametrize(
    "config", [NATIVE_CONFIG, BackendConfig("auto", "mlx", compiled=True)], ids=str
)
@pytest.mark.parametrize("saved", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("loaded", ["float32", "bfloat16", "int8"])
def test_checkpoint_loads_under_any_state_dtype(config, saved, loaded, tmp_path, recwarn):
    grads = 1 + sample_normal(0, 6, 37, 50) / 4
    first, second = (std.adamw(lr=0.01, state_dtype=dtype) for dtype in (saved, loaded))
    midpoint = run_training(first, config, sample_normal(1, 37, 50), grads[:3])
    first.save_state(tmp_path / "state")
    second.load_state(tmp_path / "state")
    assert len(recwarn) == (saved != loaded)
    actual, expected = (
        run_training(optimizer, config, midpoint, grads[3:]) for optimizer in (second, first)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if saved == loaded else 0.008)
    stored_dtype = to_numpy(second.state_dict())["w:scale_by_adam/m"].dtype
    assert str(stored_dtype) == loaded.replace("int8", "uint8")


@parametrize_state_dtypes
def test_state_dict_round_trips_through_numpy_savez(dtype, tmp_path):
    first, second = (std.adamw(state_dtype=dtype) for _ in range(2))
    midpoint = run_training(
        first, NATIVE_CONFIG, sample_normal(0, 3, 50), sample_normal(1, 2, 3, 50)
    )
    np.savez(tmp_path / "state.npz", **first.state_dict())
    with np.load(tmp_path / "state.npz") as file:
        second.load_state_dict(file)
    actual, expected = (
        run_training(optimizer, NATIVE_CONFIG, midpoint, sample_normal(2, 2, 3, 50))
        for optimizer in (second, first)
    )
    np.testing.assert_array_equal(actual, expected)


def test_quantized_state_of_other_shape_is_rejected():
    first, second = std.adamw(state_dtype="int8"), std.adamw(state_dtype="int8")
    first.init({"w": sample_normal(0, 3, 4)})
    second.load_state_dict(first.state_dict())
    with pytest.raises(optdsl.Error, match=r"`w` has the state .*\(3, 4\)"):
        second.update({"w": sample_normal(0, 4, 3)}, {"w": sample_normal(0, 4, 3)})
