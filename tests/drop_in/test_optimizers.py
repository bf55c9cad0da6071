"""`optdsl.mlx.optimizers` against `mlx.optimizers`: names, exceptions and trajectories."""

import inspect
import warnings

import mlx.core as mx
import mlx.optimizers as mlx_optim
import pytest
from mlx.utils import tree_map

import optdsl
import optdsl.mlx.optimizers as optim
from optdsl.diagnostics import errors
from tests.drop_in.comparison import assert_trees_close, create_tree, run_steps

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01}),
    ("Adagrad", {"eps": 0.01}),
    ("AdaDelta", {"rho": 0.8, "eps": 0.01}),
    ("Adam", {}),
    ("Adam", {"betas": [0.0, 0.9], "eps": 0.01, "bias_correction": True}),
    ("AdamW", {"weight_decay": 0.2}),
    ("Adamax", {"betas": [0.8, 0.9], "eps": 0.01}),
    ("Lion", {"betas": [0.8, 0.9], "weight_decay": 0.2}),
    ("Adafactor", {"beta_1": 0.5, "weight_decay": 0.2, "eps": (0.01, 0.9), "decay_rate": -0.5}),
    ("Adafactor", {"relative_step": False, "scale_parameter": False, "clip_threshold": 0.5}),
    ("Adafactor", {"warmup_init": True}),
    ("Muon", {}),
    ("Muon", {"momentum": 0.8, "weight_decay": 0, "nesterov": False, "ns_steps": 2}),
]
PUBLIC_NAMES = [
    name
    for name, value in vars(mlx_optim).items()
    if getattr(value, "__module__", "").startswith("mlx.optimizers")
]


def create_pair(name, *arguments, **keywords):
    return [getattr(module, name)(*arguments, **keywords) for module in (optim, mlx_optim)]


def list_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_public_name_has_mlx_signature(name):
    actual, expected = getattr(optim, name), getattr(mlx_optim, name)
    assert list_parameters(actual) == list_parameters(expected)
    assert not inspect.isclass(expected) or issubclass(actual, expected)


def test_cases_cover_every_optimizer():
    classes = {name for name in PUBLIC_NAMES if inspect.isclass(getattr(mlx_optim, name))}
    assert {name for name, _ in CASES} == classes - {"Optimizer", "MultiOptimizer"}


@pytest.mark.parametrize(
    ("name", "keywords"),
    [("SGD", {"nesterov": True}), ("RMSprop", {"eps": 0}), ("AdamW", {"betas": [0.9, 1]})],
)
def test_invalid_argument_raises_mlx_error(name, keywords):
    with pytest.raises(ValueError) as expected:
        getattr(mlx_optim, name)(0.1, **keywords)
    with pytest.raises(ValueError) as actual:
        getattr(optim, name)(0.1, **keywords)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(("name", "keywords"), CASES, ids=str)
def test_formula_matches_mlx(name, keywords):
    """`create_optimizer` runs the same rule on NumPy, which compiles no kernel."""
    optimizer, reference = create_pair(name, optim.cosine_decay(0.05, 8), **keywords)
    actual = run_steps(optimizer.create_optimizer(backend="numpy"), range(5))
    assert_trees_close(actual, run_steps(reference, range(5)))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        pytest.param(*case, marks=() if index in (0, 7, 11) else pytest.mark.exhaustive)
        for index, case in enumerate(CASES)
    ],
    ids=str,
)
def test_weights_and_state_match_mlx(name, keywords):
    optimizer, reference = create_pair(name, optim.cosine_decay(0.05, 8), **keywords)
    assert_trees_close(run_steps(optimizer, range(5)), run_steps(reference, range(5)))
    assert_trees_close(optimizer.state, reference.state)
    assert optimizer.last_backend


def test_muon_matches_mlx_for_gradient_norm_near_epsilon():
    optimizer, reference = create_pair("Muon", 0.1, weight_decay=0, ns_steps=1)
    gradients = tree_map(lambda x: 1e-6 * x, create_tree(1))
    actual = optimizer.create_optimizer(backend="numpy").apply_gradients(gradients, create_tree(0))
    assert_trees_close(actual, reference.apply_gradients(gradients, create_tree(0)))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("AdamW", {"learning_rate": 0.2, "betas": (0.5, 0.6), "weight_decay": 0}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_assigned_attributes_take_effect(name, changes):
    results = []
    for optimizer in create_pair(name, 0.05):
        parameters = run_steps(optimizer, range(2))
        for attribute, value in changes.items():
            setattr(optimizer, attribute, value)
            parameters = run_steps(optimizer, range(2), parameters)
        results.append([parameters, optimizer.state])
    assert_trees_close(*results)


def test_apply_gradients_keeps_inputs_and_earlier_state():
    """The arrays are large enough for an eager step to donate buffers."""
    optimizer = optim.Adam(0.1)
    parameters, gradients = {"w": mx.ones((512, 512))}, {"w": mx.full((512, 512), 2.0)}
    optimizer.apply_gradients(gradients, parameters)
    first_moment = optimizer.state["w"]["m"]
    for _ in range(3):
        mx.eval(optimizer.apply_gradients(gradients, parameters))
    assert mx.all(parameters["w"] == 1) and mx.all(gradients["w"] == 2)
    assert mx.allclose(first_moment, mx.array(0.2))
    assert mx.allclose(optimizer.state["w"]["m"], mx.array(2 * (1 - 0.9**4)))


def test_update_reuses_buffers_unless_caller_holds_them():
    optimizer, model = optim.Adam(0.1), {"w": mx.ones((512, 512))}
    gradients, initial_weight = {"w": mx.ones((512, 512))}, model["w"]
    for _ in range(2):
        optimizer.update(model, gradients)
        mx.eval(model, optimizer.state)
    active_bytes = mx.get_active_memory()
    mx.reset_peak_memory()
    optimizer.update(model, gradients)
    mx.eval(model, optimizer.state)
    # A GPU kernel always allocates its results.
    if optimizer.last_backend == "native":
        assert mx.get_peak_memory() - active_bytes < initial_weight.nbytes / 2
    assert mx.all(initial_weight == 1)
    reference, expected = mlx_optim.Adam(0.1), {"w": initial_weight}
    for _ in range(3):
        reference.update(expected, gradients)
    assert_trees_close(model, expected)


def test_update_calls_overridden_apply_gradients():
    class AscendingSGD(optim.SGD):
        def apply_gradients(self, gradients, parameters):
            return super().apply_gradients(tree_map(mx.negative, gradients), parameters)

    AscendingSGD(0.5).update(model := {"w": mx.zeros(2)}, {"w": mx.ones(2)})
    assert model["w"].tolist() == [0.5, 0.5]


def test_subclass_overrides_per_parameter_methods():
    def create_optimizer(module):
        class CountingAdam(module.Adam):
            def init_single(self, parameter, state):
                super().init_single(parameter, state)
                state["count"] = mx.array(0.0)

            def apply_single(self, gradient, parameter, state):
                state["count"] += 1
                return super().apply_single(gradient, parameter, state) / state["count"]

        return CountingAdam(0.05)

    optimizer, reference = create_optimizer(optim), create_optimizer(mlx_optim)
    assert_trees_close(run_steps(optimizer, range(3)), run_steps(reference, range(3)))
    with pytest.raises(optdsl.Error, match="`CountingAdam` overrides `init_single`"):
        optimizer.create_optimizer()


def test_subclass_overrides_helper_of_formula():
    class UnorthogonalizedMuon(optim.Muon):
        def _zeropower_via_newtonschulz5(self, matrix, steps):
            return matrix

    optimizer = UnorthogonalizedMuon(0.5, momentum=0, weight_decay=0)
    assert_trees_close(
        optimizer.apply_gradients({"w": mx.ones((2, 2))}, {"w": mx.zeros((2, 2))}),
        {"w": mx.full((2, 2), -0.5)},
    )


def test_subclass_without_override_is_fused():
    class DefaultAdam(optim.Adam):
        def __init__(self):
            super().__init__(0.05)

    run_steps(optimizer := DefaultAdam(), range(1))
    assert optimizer.last_backend


def test_unsupported_dtype_runs_mlx_update_with_warning(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    optimizer, reference = create_pair("SGD", 0.1, momentum=0.9)
    tree = {"w": mx.array([1 + 2j])}
    with pytest.warns(optdsl.OptdslWarning, match="`SGD` runs MLX's unfused update.*complex64"):
        actual = optimizer.apply_gradients(tree, tree)
    assert mx.array_equal(actual["w"], reference.apply_gradients(tree, tree)["w"])
    assert optimizer.step == 1


@pytest.mark.parametrize(
    ("gradients", "exception"), [({"other": mx.ones(2)}, KeyError), ({"w": mx.ones(3)}, ValueError)]
)
def test_mismatched_gradients_raise_mlx_exception(gradients, exception):
    for optimizer in create_pair("Adam", 0.1):
        with pytest.raises(exception):
            optimizer.apply_gradients(gradients, {"w": mx.ones(2)})


def test_tree_with_empty_array_and_tuple_matches_mlx():
    tree = {"pair": (mx.ones(3), mx.zeros((0, 2))), "activation": {}}
    with warnings.catch_warnings(action="error"):
        results = [x.apply_gradients(tree, tree) for x in create_pair("Adam", 0.1)]
    assert_trees_close(*results)
    assert isinstance(results[0]["pair"], tuple) and results[0]["activation"] == {}


def test_derivative_with_respect_to_state_matches_mlx():
    def compute_derivative(optimizer):
        def compute_weight(velocity):
            optimizer.state["w"] = {"v": velocity}
            return optimizer.apply_gradients({"w": mx.ones(2)}, {"w": mx.ones(2)})["w"].sum()

        return mx.grad(compute_weight)(mx.ones(2))

    assert_trees_close(*map(compute_derivative, create_pair("SGD", 0.1, momentum=0.9)))


def test_multi_optimizer_matches_mlx():
    results = []
    for module in (optim, mlx_optim):
        optimizers = [module.Adam(0.05), module.SGD(0.1)]
        optimizer = module.MultiOptimizer(optimizers, [lambda _, x: x.ndim > 1])
        results.append([run_steps(optimizer, range(3)), optimizer.state])
    assert_trees_close(*results)


@pytest.mark.parametrize("max_norm", [0.5, 100])
@pytest.mark.parametrize(
    "gradients", [create_tree(1), {"w": mx.array([3, 4])}, {}], ids=["float", "int", "empty"]
)
def test_clip_grad_norm_matches_mlx(gradients, max_norm):
    assert_trees_close(*(x.clip_grad_norm(gradients, max_norm) for x in (optim, mlx_optim)))


def test_clip_grad_norm_sums_bfloat16_in_float32():
    clipped, norm = optim.clip_grad_norm({"w": mx.ones(90000, mx.bfloat16)}, 150)
    assert norm == 300 and clipped["w"].dtype == mx.bfloat16 and mx.all(clipped["w"] == 0.5)


def test_clip_grad_norm_rejects_negative_max_norm():
    with pytest.raises(ValueError, match="max_norm should be >=0"):
        optim.clip_grad_norm(create_tree(1), -1)
