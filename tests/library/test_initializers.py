"""The standard initializers, against SciPy's distributions and the papers' formulas."""

import math

import ml_dtypes
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from scipy import stats

import optdsl
from optdsl import std
from tests.support.backend_configs import ALL_BACKENDS, BACKENDS, parametrize_backends, to_numpy

INF = math.inf
MATRIX_SHAPE = (300, 200)
TRUNCATED_STD = stats.truncnorm(-2, 2).std()


def make_centered_uniform(variance):
    bound = math.sqrt(3 * variance)
    return stats.uniform(-bound, 2 * bound)


def make_centered_normal(variance):
    return stats.norm(0, math.sqrt(variance))


def assert_distribution(values, distribution):
    assert stats.kstest(np.ravel(values).astype(np.float64), distribution.cdf).pvalue > 1e-3


def run_initializer(config, name, shape, dtype=np.float32, **arguments):
    initializer = std[name](seed=3, backend=config.backend, **arguments)
    template = config.copy_arrays(np.zeros(shape, dtype))
    result = initializer(template, "w")
    assert (type(result), result.shape, result.dtype) == (
        type(template),
        template.shape,
        template.dtype,
    )
    return to_numpy(result)


DISTRIBUTIONS = [
    ("random_uniform", {}, stats.uniform()),
    ("random_uniform", {"a": -3, "b": 5}, stats.uniform(-3, 8)),
    ("random_normal", {}, stats.norm()),
    ("random_normal", {"mean": 2, "std": 0.5}, stats.norm(2, 0.5)),
    ("xavier_normal", {"gain": 3}, make_centered_normal(9 * 2 / 500)),
    ("xavier_uniform", {}, make_centered_uniform(2 / 500)),
    ("he_normal", {}, stats.norm(0, 0.1)),
    ("he_normal", {"gain": 1, "mode": "fan_out"}, make_centered_normal(1 / 300)),
    ("he_uniform", {}, make_centered_uniform(2 / 200)),
    ("he_uniform", {"mode": "fan_avg"}, make_centered_uniform(2 / 250)),
    ("lecun_normal", {}, make_centered_normal(1 / 200)),
    ("lecun_uniform", {"gain": 2}, make_centered_uniform(4 / 200)),
    ("variance_scaling", {"scale": 2}, stats.truncnorm(-2, 2, scale=0.1 / TRUNCATED_STD)),
]


@pytest.mark.parametrize(("name", "arguments", "distribution"), DISTRIBUTIONS)
def test_initializer_distribution(name, arguments, distribution):
    assert_distribution(std[name](seed=0, **arguments).sample(MATRIX_SHAPE), distribution)


def test_adjacent_elements_are_independent():
    weights = std.random_normal(seed=0).sample(MATRIX_SHAPE)
    for first, second in [
        (weights[1:], weights[:-1]),
        (weights[:, 1:], weights[:, :-1]),
        (weights[:, 1:] ** 2, weights[:, :-1] ** 2),
    ]:
        assert stats.pearsonr(first.ravel(), second.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("layout", "shape"), [("mlx", (8, 3, 3, 2)), ("torch", (8, 2, 3, 3)), ("jax", (3, 3, 2, 8))]
)
def test_fans_depend_on_layout(layout, shape):
    def sample_weights(mode, scale, shape=shape):
        options = {"seed": 0, "layout": layout, "backend": "numpy"}
        return std.variance_scaling(scale, mode, "uniform", any_rank=True, **options).sample(shape)

    unit = sample_weights("fan_in", 144, (144,)).reshape(shape)
    for mode, fan in {"fan_in": 18, "fan_out": 72, "fan_avg": 45, "fan_geo_avg": 36}.items():
        np.testing.assert_allclose(sample_weights(mode, fan), unit, rtol=1e-6)


def test_fan_avg_is_not_rounded():
    first = std.he_uniform(2.5**0.5, "fan_avg", seed=0).sample((2, 3))
    np.testing.assert_allclose(first, std.he_uniform(3**0.5, seed=0).sample((2, 3)), rtol=1e-6)


def test_any_rank_uses_vector_size_for_both_fans():
    initializer = std.variance_scaling(2, "fan_avg", "normal", any_rank=True, seed=0)
    assert_distribution(initializer.sample(20_000), stats.norm(0, 0.01))
    assert np.isfinite(initializer.sample(()))


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize(("alias", "name"), [("glorot", "xavier"), ("kaiming", "he")])
def test_alias_produces_same_weights(alias, name, kind):
    first, second = (std[f"{prefix}_{kind}"](seed=0).sample((5, 7)) for prefix in (alias, name))
    np.testing.assert_array_equal(first, second)


TRUNCATIONS = [
    *[(0, 1, a, b) for a, b in [(-2, 2), (-1, 3), (-3, 1), (0, INF), (-INF, -1), (-INF, INF)]],
    *[(0, 1, a, b) for a, b in [(2, 2.02), (2.001, INF), (6, 7), (-7, -6), (30, 31), (1e3, INF)]],
    *[(0, 1, a, b) for a, b in [(-1e-20, 1e-20), (1, 1.009), (30, 30.009), (-INF, -40)]],
    (0, 0.02, -2, 2),
    (5, 2, 0, 1e-6),
    (-50, 0.5, 0, INF),
    (3, 2, -1, 4),
]


@pytest.mark.parametrize(("mean", "scale", "a", "b"), TRUNCATIONS)
def test_truncated_normal_distribution(mean, scale, a, b):
    weights = std.truncated_normal(mean, scale, a, b, seed=0).sample(20_000)
    assert np.isfinite(weights).all()
    assert np.float32(a) <= weights.min() <= weights.max() <= np.float32(b)
    low, high = (a - mean) / scale, (b - mean) / scale
    # SciPy suffers cancellation on an interval so narrow that the density is flat.
    is_flat = high - low < 1e-9
    exact = stats.uniform(a, b - a) if is_flat else stats.truncnorm(low, high, mean, scale)
    if a == 1e3:
        # Float32 has too few values there for a test that assumes no ties.
        assert (weights - a).mean() == pytest.approx(1 / a, rel=0.03)
    else:
        assert_distribution(weights, exact)


@pytest.mark.parametrize(("a", "b"), [(-1, 3), (2.001, INF), (6, 7), (30, 31), (3, 3.009)])
def test_truncated_normal_is_quantile_of_uniform_sample(a, b):
    """Detects errors a thousand times smaller than a distribution test can."""
    untruncated = std.truncated_normal(0, 1, -INF, INF, seed=0).sample(5000, "float64")
    weights = std.truncated_normal(0, 1, a, b, seed=0).sample(5000)
    np.testing.assert_allclose(
        weights, stats.truncnorm(a, b).ppf(stats.norm.cdf(untruncated)), 2e-6, 1e-5
    )


def test_truncated_normal_edge_cases():
    assert std.truncated_normal(seed=0).sample(100_000).std() == pytest.approx(0.88, abs=0.005)
    assert std.truncated_normal(a=6, b=7, seed=0).sample(9999).mean() == pytest.approx(6.16, 1e-3)
    weights = std.truncated_normal(std=0.02, seed=0).sample(100_000, "bfloat16").astype(np.float32)
    assert np.abs(weights).max() < 0.12
    assert weights.std() == pytest.approx(0.02, rel=0.01)
    assert std.truncated_normal(mean=1, std=0).sample(2).tolist() == [1, 1]
    assert std.truncated_normal(0, 1e-45, 1, 2).sample(2).tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4), (1, 5), (5, 1), (4, 3, 3, 2), (9, 2, 2)])
@pytest.mark.parametrize("layout", ["mlx", "jax"])
def test_orthogonal_is_orthonormal(shape, layout):
    weights = std.orthogonal(2, seed=0, layout=layout, backend="numpy").sample(shape)
    matrix = weights.reshape(shape[0], -1) if layout == "mlx" else weights.reshape(-1, shape[-1])
    gram = matrix @ matrix.T if matrix.shape[0] < matrix.shape[1] else matrix.T @ matrix
    np.testing.assert_allclose(gram, 4 * np.eye(min(matrix.shape)), atol=1e-5)


def test_orthogonal_in_bfloat16_and_on_tall_matrix():
    matrix = (
        std.orthogonal(seed=0).sample((4, 3, 3, 2), "bfloat16").astype(np.float32).reshape(4, 18)
    )
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(4), atol=0.01)
    tall = std.orthogonal(seed=0).sample((50_000, 64))
    np.testing.assert_allclose(tall.T @ tall, np.eye(64), atol=1e-5)


def test_orthogonal_is_uniformly_distributed():
    """A coordinate of a uniform point on the sphere in three dimensions is uniform (Archimedes)."""
    initializer = std.orthogonal(seed=0)
    diagonals = np.array([initializer.sample((3, 3)).diagonal() for _ in range(500)])
    for column in diagonals.T:
        assert_distribution(column, stats.uniform(-1, 2))


@pytest.mark.parametrize(
    ("sparsity", "shape", "layout", "axes", "zero_count"),
    [
        (0.07, (30, 100), "mlx", 1, 7),
        (0.071, (30, 100), "torch", 1, 8),
        (0.07, (100, 30), "jax", 0, 7),
        (0.5, (4, 3, 3, 2), "mlx", (1, 2, 3), 9),
        (0.5, (3, 3, 2, 4), "jax", (0, 1, 2), 9),
        (0.25, (40,), "mlx", 0, 10),
        (0, (4, 5), "mlx", 1, 0),
        (1, (4, 5), "mlx", 1, 5),
    ],
)
def test_sparse_has_exact_zero_count_per_output(sparsity, shape, layout, axes, zero_count):
    weights = std.sparse(sparsity, seed=0, layout=layout, backend="numpy").sample(shape)
    assert np.all((weights == 0).sum(axes) == zero_count)


def test_sparse_has_uniform_zeros_and_normal_nonzeros():
    weights = std.sparse(0.3, seed=0).sample(MATRIX_SHAPE)
    assert_distribution(weights[weights != 0], stats.norm(0, 0.01))
    assert stats.chisquare((weights == 0).sum(0)).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(3, 3), (2, 5), (5, 2), (1, 4), (1, 1)])
def test_identity_matches_numpy_eye(shape):
    np.testing.assert_array_equal(std.identity(3).sample(shape), 3 * np.eye(*shape))


@pytest.mark.parametrize("layout", ["mlx", "torch", "jax"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 3, 3), 1), ((6, 2, 3, 4), 2), ((2, 5, 1, 3), 1), ((4, 1, 2, 3, 5), 4), ((1, 1, 1), 1)],
)
def test_dirac_matches_pytorch_definition(shape, groups, layout):
    # PyTorch's definition, in its order of axes.
    expected, per_group = np.zeros(shape), shape[0] // groups
    for group in range(groups):
        for channel in range(min(per_group, shape[1])):
            expected[group * per_group + channel, channel, *(n // 2 for n in shape[2:])] = 1
    axes = {"mlx": (0, -1), "torch": (0, 1), "jax": (-1, -2)}[layout]
    expected = np.moveaxis(expected, (0, 1), axes)
    initializer = std.dirac(groups, layout=layout, backend="numpy")
    np.testing.assert_array_equal(initializer.sample(expected.shape), expected)


@parametrize_backends
def test_length_and_position_builtins(config):
    rules = optdsl.loads(
        "initializer encode_index():\n"
        "    index = 0\n"
        "    axis = 0\n"
        "    repeat ndim:\n"
        "        index = index * length(param, axis) + position(param, axis)\n"
        "        axis += 1\n"
        "    row = position(as_matrix(param, -1), 0) + 0 * as_matrix(param, -1)\n"
        "    return index + 100 * as_param(row)\n"
    )
    for shape in [(2, 3, 4), (3, 1, 5)]:
        index = np.arange(math.prod(shape)).reshape(shape)
        actual = rules.encode_index(backend=config.backend).sample(shape)
        np.testing.assert_array_equal(actual, index + 100 * (index // shape[-1]))


def test_dirac_convolution_is_identity():
    layer, x = nn.Conv2d(3, 3, 3, padding=1, bias=False), mx.random.normal((1, 5, 5, 3))
    np.testing.assert_allclose(layer.apply(std.dirac())(x), x, atol=1e-6)


@parametrize_backends
def test_constant_initializers_fill_tensor(config):
    for name, arguments, value in [
        ("zeros", {}, 0),
        ("ones", {}, 1),
        ("constant", {"value": 3}, 3),
    ]:
        assert np.all(run_initializer(config, name, (2, 3), **arguments) == value)


@pytest.mark.parametrize("config", ALL_BACKENDS[1:], ids=str)
@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("he_normal", (33, 17), {}),
        ("xavier_uniform", (5, 3, 7), {}),
        ("variance_scaling", (33, 17), {}),
        ("truncated_normal", (500,), {"a": -31, "b": -30}),
        ("truncated_normal", (500,), {"mean": -1000, "a": 0, "b": 0.005}),
        ("orthogonal", (4, 3, 3, 2), {}),
        ("sparse", (9, 100), {"sparsity": 0.07, "std": 1}),
        ("identity", (3, 5), {}),
        ("dirac", (6, 3, 4, 2), {"groups": 2}),
    ],
)
def test_same_seed_gives_same_weights_on_all_backends(config, name, shape, arguments):
    expected, actual = (
        run_initializer(run_config, name, shape, **arguments)
        for run_config in (BACKENDS[0], config)
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    np.testing.assert_array_equal(actual == 0, expected == 0)


@parametrize_backends
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_sampled_in_float32_and_rounded_once(config, dtype):
    single, half = (
        run_initializer(config, "random_normal", (999,), sample_dtype)
        for sample_dtype in (np.float32, dtype)
    )
    np.testing.assert_array_equal(half.astype(np.float32), single.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("config", BACKENDS[:2], ids=str)
def test_float64_is_computed_in_float64(config):
    weights = run_initializer(config, "orthogonal", (5, 5), np.float64)
    np.testing.assert_allclose(weights @ weights.T, np.eye(5), atol=1e-14)


@parametrize_backends
@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_scalar_and_empty_shapes(config, shape):
    assert np.isfinite(run_initializer(config, "random_normal", shape)).all()
    run_initializer(config, "sparse", shape, sparsity=0.5)
