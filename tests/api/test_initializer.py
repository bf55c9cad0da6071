"""Calling an initializer: templates, random keys, copies and traces."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from scipy import stats

import optdsl
from optdsl import std
from tests.support.backend_configs import to_numpy


def test_initializer_works_with_module_apply():
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    model.set_dtype(mx.bfloat16)
    model.apply(std.random_normal(std=0.5, seed=0))
    assert {w.dtype for _, w in tree_flatten(model.parameters())} == {mx.bfloat16}
    first, second = (to_numpy(layer.weight).astype(np.float32) for layer in model.layers)
    assert first.std() == pytest.approx(0.5, rel=0.02)
    assert stats.pearsonr(first.ravel(), second.ravel()).pvalue > 1e-3


def test_lazy_template_is_not_evaluated():
    template = mx.ones((2048, 2048)) + mx.arange(2048)
    before = mx.get_active_memory()
    mx.eval(std.zeros()(template))
    assert mx.get_active_memory() - before < template.nbytes / 2


@pytest.mark.parametrize("library", [np, mx], ids=["numpy", "mlx"])
def test_initializer_can_read_current_value(library):
    shrink = optdsl.loads("initializer shrink(by):\n    return by * param\n").shrink(0.5)
    template = library.array([2.0, 4.0])
    assert shrink(template).tolist() == [1, 2]
    assert template.tolist() == [2, 4]


@pytest.mark.parametrize("backend", ["auto", "numpy", "mlx"])
def test_samples_depend_on_seed_name_and_call_index(backend):
    def make_sampler(seed=1):
        initializer = std.random_uniform(seed=seed, backend=backend)
        return lambda name=None: tuple(initializer.sample(4, name=name).tolist())

    first, second = make_sampler(), make_sampler()
    named = [first("a"), first("b"), make_sampler(2)("a")]
    unnamed = [first(), first(), first()]
    assert len({*named, *unnamed}) == 6
    assert [second(), second("b"), second(), second("a")] == [
        *(unnamed[0], named[1], unnamed[1], named[0])
    ]


def test_unseeded_calls_return_different_samples():
    initializer = std.random_normal()
    assert len({initializer.sample(4, name="w").tobytes() for _ in range(5)}) == 5
    runs = []
    for seed in (7, 7, 8):
        mx.random.seed(seed)
        runs.append([initializer(mx.zeros(4)).tolist() for _ in range(2)])
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_copy_continues_from_same_call_index():
    initializer = std.random_normal(seed=1)
    initializer.sample(3)
    copies = [copy.deepcopy(initializer), pickle.loads(pickle.dumps(initializer))]
    assert len({instance.sample(3).tobytes() for instance in (initializer, *copies)}) == 1


def test_threads_sharing_initializer_produce_same_samples():
    shared, sequential = std.random_normal(seed=1), std.random_normal(seed=1)
    with ThreadPoolExecutor(4) as pool:
        actual = set(pool.map(lambda _: shared.sample(20_000).tobytes(), range(40)))
    assert actual == {sequential.sample(20_000).tobytes() for _ in range(40)}


def test_compiled_initializer_requires_seed(request):
    # After an exception, MLX leaves its tracers in the state that it captured.
    request.addfinalizer(lambda: mx.random.seed(0))
    seeded = std.random_normal(seed=1)
    actual = mx.compile(lambda x: x + seeded(x, "w"))(mx.ones(5))
    np.testing.assert_allclose(actual, 1 + seeded.sample(5, name="w"), atol=1e-6)
    state = [mx.random.state]
    with pytest.raises(optdsl.Error, match="needs a `seed`"):
        mx.compile(lambda x: std.random_normal()(x), inputs=state, outputs=state)(mx.ones(5))


def test_parameters_of_equal_shape_are_sampled_by_name():
    rule = optdsl.loads('initializer f():\n    return uniform() + 5 * matches("b*")\n').f
    names, shared = ["a1", "a2", "b1", "b2", "a1"], rule(seed=1)
    actual = [shared.sample(3, name=name).tolist() for name in names]
    assert actual == [rule(seed=1, backend="numpy").sample(3, name=n).tolist() for n in names]
    assert [values[0] > 5 for values in actual] == [name[0] == "b" for name in names]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: std.truncated_normal(a=2, b=-2), "a < b"),
        (lambda: std.truncated_normal(std=-1), "0 <= std"),
        (lambda: std.random_normal(std=-1), "0 <= std"),
        (lambda: std.random_uniform(1, 0), "a <= b"),
        (lambda: std.random_uniform(0, np.inf), "finite"),
        (lambda: std.sparse(-0.2), "0 <= sparsity"),
        (lambda: std.he_normal(mode="fanin"), "fan_in"),
        (lambda: std.he_normal(gian=1), "gain"),
        (lambda: std.xavier_normal(-1), "gain >= 0"),
        (lambda: std.constant(), "needs `value`"),
        (lambda: std.constant(std.cosine(1, 10)), "cannot be a schedule"),
        (lambda: std.dirac(1.5), "groups"),
        (lambda: std.dirac(2).sample((3, 3, 3)), "must divide"),
        (lambda: std.dirac().sample((3, 3)), "for convolutions"),
        (lambda: std.identity().sample((3, 3, 3)), "for matrices"),
        (lambda: std.he_normal().sample(3, name="bias"), "two axes.*`bias`"),
        (lambda: std.orthogonal().sample(3), "two axes"),
        (lambda: std.zeros()((3, 3)), "`sample` takes a shape"),
        (lambda: std.zeros()(np.zeros(3, np.int32)), "dtype int32"),
        (lambda: std.zeros()(mx.zeros(3), mx.float16), "dtype is that of the template"),
        (lambda: std.zeros().sample((3, -1)), "non-negative"),
        (lambda: std.zeros().sample((2**16, 2**16)), "2\\^31"),
        (lambda: std.zeros().sample(3, "flaot32"), "float32"),
    ],
)
def test_invalid_arguments_are_rejected(action, message):
    with pytest.raises(optdsl.Error, match=message):
        action()
