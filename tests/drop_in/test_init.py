"""`optdsl.mlx.init` against `mlx.nn.init`: names, exceptions, distributions and seeds."""

import inspect
import subprocess
import sys

import mlx.core as mx
import mlx.nn.init as mlx_init
import numpy as np
import pytest
from scipy import stats

import optdsl.mlx.init as init

PUBLIC_NAMES = [
    name for name, x in vars(mlx_init).items() if inspect.isfunction(x) and name[0] != "_"
]
EXHAUSTIVE = pytest.mark.exhaustive


def list_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_has_mlx_signatures(name):
    actual, expected = getattr(init, name), getattr(mlx_init, name)
    assert list_parameters(actual) == list_parameters(expected)
    arguments = [0.5] if name in ("constant", "sparse") else []
    assert list_parameters(actual(*arguments)) == list_parameters(expected(*arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "keywords"),
    [
        ("normal", (1.0, 2.0), (4000,), {}),
        pytest.param("uniform", (-1.0, 3.0, mx.float16), (4000,), {}, marks=EXHAUSTIVE),
        pytest.param("glorot_normal", (), (20, 5, 40), {"gain": 2}, marks=EXHAUSTIVE),
        pytest.param("glorot_uniform", (), (20, 200), {}, marks=EXHAUSTIVE),
        pytest.param("he_normal", (mx.bfloat16,), (20, 200), {}, marks=EXHAUSTIVE),
        ("he_uniform", (), (20, 5, 40), {"mode": "fan_out", "gain": 2}),
        pytest.param("sparse", (0.07, 1.0, 2.0), (40, 100), {}, marks=EXHAUSTIVE),
        pytest.param("orthogonal", (2.0,), (40, 100), {}, marks=EXHAUSTIVE),
    ],
)
def test_distribution_matches_mlx(name, arguments, shape, keywords):
    samples = []
    for module in (init, mlx_init):
        mx.random.seed(0)
        samples.append(getattr(module, name)(*arguments)(mx.zeros(shape), **keywords))
    actual, expected = samples
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert not mx.array_equal(actual, expected), "the rule has not run"
    vectors = [np.array(x.astype(mx.float32)).ravel() for x in samples]
    assert stats.ks_2samp(*vectors).pvalue > 0.001
    if name == "sparse":
        assert mx.array_equal(*((x == 0).sum(axis=1) for x in samples))


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("he_normal", (3,), {}),
        ("he_uniform", (3, 3), {"mode": "fan_avg"}),
        ("orthogonal", (3,), {}),
    ],
)
def test_invalid_call_raises_mlx_error(name, shape, keywords):
    messages = []
    for module in (init, mlx_init):
        with pytest.raises(ValueError) as raised:
            getattr(module, name)()(mx.zeros(shape), **keywords)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def test_samples_follow_global_seed():
    def draw_samples(seed):
        mx.random.seed(seed)
        return [init.normal()(mx.zeros(8)).tolist() for _ in range(2)]

    first, second = draw_samples(1)
    assert [first, second] == draw_samples(1) != draw_samples(2)
    assert first != second


def test_compiled_initializer_draws_new_samples():
    sample = mx.compile(init.uniform(), inputs=mx.random.state, outputs=mx.random.state)
    assert not mx.array_equal(sample(mx.zeros(8)), sample(mx.zeros(8)))


def test_importing_optdsl_does_not_import_replacements():
    code = "import sys; from optdsl import *; print('optdsl.mlx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
