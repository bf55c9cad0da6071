"""A rule that distinguishes a parameter's axes respects `batch_axes` and `layout`."""

import numpy as np
import pytest

import optdsl
from optdsl import std
from optdsl.compiler.read_facts import list_read_facts
from optdsl.compiler.rule_features import calls_random_builtin
from tests.library import catalog
from tests.library.comparison import build_case_optimizer, make_case_step
from tests.library.problem import ComparisonCase

REPRESENTATIVE_RULES = (
    *("muon", "soap", "shampoo", "adamp", "adafactor", "sm3"),
    *("centralize", "clip_adaptively", "orthogonalize"),
)
ARGUMENTS = {"adamp": {"delta": 1.2, "weight_decay": 0.5}, "soap": {"precondition_frequency": 2}}
RULE_NAMES = [
    pytest.param(name, marks=() if name in REPRESENTATIVE_RULES else pytest.mark.exhaustive)
    for name in std
    if std[name].kind in ("optimizer", "transform")
    and catalog.get_cases(name)
    and "batch_axes" in list_read_facts([std[name].definition])
    # A sample depends on the parameter's name and on each element's index.
    and not calls_random_builtin([std[name].definition])
]
LAYOUT_AXES = {
    "jax": {2: (1, 0), 4: (1, 2, 3, 0)},
    "torch": {2: (0, 1), 4: (0, 3, 1, 2)},
}
"""For each rank, the permutation of the axes of a weight in the "mlx" layout."""


def run_rule(name, shape, convert_array, backend="numpy", **options):
    """Return the weights after three steps. `convert_array` makes a tree of each random array."""
    random = np.random.default_rng(0)

    def draw_tree():
        return {key: x.copy() for key, x in convert_array(random.normal(size=shape)).items()}

    arguments = catalog.get_traits(name).arguments | ARGUMENTS.get(name, {})
    if (first_case := catalog.get_cases(name)[0]).wrappers:
        case = ComparisonCase(first_case.rule, first_case.arguments, wrappers=((name, arguments),))
    else:
        case = ComparisonCase(name, arguments)
    rule, params, state = build_case_optimizer(case, backend=backend, **options), draw_tree(), None
    for t in range(3):
        grads = draw_tree()
        if std[name].kind == "transform":
            updates, state = rule.transform(grads, state, params)
            params = {key: x - updates[key] for key, x in params.items()}
            continue
        inputs = {"loss": 1.0, "hessian": {key: x**2 for key, x in grads.items()}}

        def compute_gradients(point, _, base=params, grads=grads):
            return {key: grads[key] + point[key] - base[key] for key in base}, {"loss": 1.0}

        params = make_case_step(case, rule)(params, grads, inputs, t, compute_gradients)
    return params


def is_exempt(name, property_name):
    return property_name in catalog.get_traits(name).exemptions


@pytest.mark.parametrize("name", RULE_NAMES)
def test_stack_equals_separate_matrices(name):
    (actual,) = run_rule(name, (3, 4, 4), lambda x: {"w": x}, batch_axes=1).values()
    separate = run_rule(name, (3, 4, 4), lambda x: dict(zip("abc", x, strict=True)))
    is_equal = np.allclose(actual, list(separate.values()), rtol=0, atol=1e-7)
    assert is_equal != is_exempt(name, "separate_matrices")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", REPRESENTATIVE_RULES)
def test_native_stack_in_jax_layout_matches_numpy(name):
    actual, expected = (
        run_rule(name, (3, 4, 4), lambda x: {"w": x}, backend, batch_axes=1, layout="jax")["w"]
        for backend in ("native", "numpy")
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", RULE_NAMES)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("jax", (4, 2, 1, 2)),
        pytest.param("jax", (4, 3), marks=pytest.mark.exhaustive),
        pytest.param("torch", (4, 2, 1, 2), marks=pytest.mark.exhaustive),
    ],
)
def test_layout_permutes_result(name, layout, shape):
    axes = LAYOUT_AXES[layout][len(shape)]
    (actual,) = run_rule(name, shape, lambda x: {"w": x.transpose(axes)}, layout=layout).values()
    (expected,) = run_rule(name, shape, lambda x: {"w": x}).values()
    np.testing.assert_allclose(actual, expected.transpose(axes), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", sorted({*REPRESENTATIVE_RULES} - {"adafactor", "sm3"}))
def test_rank_three_weight_needs_batch_axes(name):
    with pytest.raises(optdsl.RuleError, match="`batch_axes`"):
        run_rule(name, (3, 4, 4), lambda x: {"w": x})


@pytest.mark.parametrize("layout", ["mlx", "jax"])
def test_initializers_fill_each_stacked_matrix(layout):
    def sample_matrices(rule, shape, **arguments):
        x = rule(**arguments, batch_axes=1, layout=layout, seed=0, backend="numpy").sample(shape)
        return x.mT if layout == "jax" else x

    shape = (3, 10, 4) if layout == "jax" else (3, 4, 10)
    x = sample_matrices(std.orthogonal, shape)
    np.testing.assert_allclose(x @ x.mT, [np.eye(4)] * 3, atol=1e-5)
    assert not np.allclose(x[0], x[1])
    assert ((sample_matrices(std.sparse, shape, sparsity=0.3) == 0).sum(-1) == 3).all()
    np.testing.assert_array_equal(sample_matrices(std.identity, shape), [np.eye(4, 10)] * 3)


def test_dirac_fills_each_stacked_convolution():
    expected = std.dirac(backend="numpy").sample((4, 3, 2))
    actual = std.dirac(batch_axes=1, backend="numpy").sample((2, 4, 3, 2))
    np.testing.assert_array_equal(actual, [expected] * 2)
