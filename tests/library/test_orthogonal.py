"""Newton-Schulz in each precision, and what the recordings of Muon's variants cannot show."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optdsl
from optdsl import std
from optdsl.backends.native.batches.row_streams import find_row_streams
from optdsl.ir.ops import PRODUCT_OPS, Op
from optdsl.passes.pipeline import PassOptions, run_passes
from optdsl.planner.fusion import plan_programs
from tests.library import catalog
from tests.library.cases.orthogonal import NS_DTYPE
from tests.support.backend_configs import BackendConfig
from tests.support.programs import build_optimizer, lower_optimizer

EXHAUSTIVE = pytest.mark.exhaustive
TABLES = {
    "original": [(3.4445, -4.775, 2.0315)] * 5,
    "polar_express": [
        (8.237312490495555, -23.157747414558198, 16.680568411445915),
        (4.082441999064835, -2.893047735332586, 0.5252849256975648),
        (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
        (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
        (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    ],
}


def mark_exhaustive_except(names, default_names):
    return [pytest.param(x, marks=[] if x in default_names else EXHAUSTIVE) for x in names]


def list_products(optimizer, shape, **options):
    program = run_passes(lower_optimizer(optimizer, shape), PassOptions(**options))
    return [node for node in program.body if node.op in PRODUCT_OPS]


def iterate_in_float64(x, table):
    x = x.astype(np.float64)
    u, s, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for a, b, c in TABLES[table]:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


@pytest.mark.parametrize(
    ("table", "dtype", "backend"),
    [
        ("polar_express", np.float32, "numpy"),
        ("polar_express", np.float16, "mlx"),
        pytest.param("polar_express", bfloat16, "mlx", marks=EXHAUSTIVE),
        pytest.param("original", np.float16, "mlx", marks=EXHAUSTIVE),
        pytest.param("original", bfloat16, "mlx", marks=EXHAUSTIVE),
    ],
)
def test_error_on_ill_conditioned_matrix_is_near_that_of_rounding_it(table, dtype, backend):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=(24, 96)), full_matrices=False)
    body = f'param = orthogonalize(grad, ns_coeffs = "{table}", ns_dtype = "{dtype.__name__}")'
    optimizer = build_optimizer(body, backend=backend)
    step = BackendConfig(backend, backend).make_step_function(optimizer)
    for values in (np.geomspace(1, 1e-5, 24), np.r_[1, np.geomspace(1e-2, 1e-6, 23)]):
        x = u * values @ vt
        expected, grad = iterate_in_float64(x, table), x.astype(np.float32)
        rounding_error = np.linalg.norm(iterate_in_float64(x.astype(dtype), table) - expected, 2)
        actual = step({"w": grad}, {"w": grad})["w"]
        # Products of 16-bit operands are summed in float32, so their sums add no error.
        max_ratio = 8 if dtype is np.float32 else 1.5
        assert np.linalg.norm(actual - expected, 2) < max_ratio * rounding_error
        assert np.linalg.norm(actual, 2) < 1.25


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"ns_steps": 6}, 2),
        ({"ns_steps": 5, "ns_coeffs": "polar_express"}, 2),
        ({"ns_steps": 6, "ns_coeffs": "polar_express"}, 3),
        ({"ns_steps": 6, "ns_dtype": "float16"}, 3),
        ({"ns_steps": 6, "ns_dtype": "bfloat16"}, 6),
    ],
)
def test_only_restarts_need_general_products(arguments, expected):
    products = list_products(std.muon(**arguments), (24, 6))
    general = [x for x in products if x.op is Op.MATMUL and x.shape[0] != x.shape[1]]
    assert len(general) == expected


@pytest.mark.parametrize(
    "name",
    mark_exhaustive_except(
        [
            name
            for name in std
            if std[name].kind == "optimizer"
            and catalog.get_traits(name).unrecorded_arguments == NS_DTYPE
        ],
        ("muon_adamw", "normuon"),
    ),
)
def test_rule_passes_ns_dtype_to_every_product(name):
    products = list_products(std[name](ns_dtype="float16"), (24, 6), mlx_products=True)
    wide_count = sum(str(node.product_dtype) != "float16" for node in products)
    # SPEL's projection onto the tangent space is not part of the iteration.
    assert products and wide_count == (2 if name == "spel" else 0)


@pytest.mark.parametrize(
    "optimizer", [std.normuon(), std.muon(ns_coeffs="polar_express")], ids=["normuon", "muon"]
)
def test_tall_matrix_is_streamable(optimizer):
    shape = (1 << 16, 128)
    (plan,) = plan_programs([run_passes(lower_optimizer(optimizer, shape), PassOptions())])
    assert find_row_streams(plan, shape)


@pytest.mark.parametrize(
    ("ns_coeffs", "message"),
    [
        ("polar", '`ns_coeffs` must be a list or one of "original", .*, not "polar"'),
        ([], "ns_coeffs"),
        ([[1, 2]], r"`ns_coeffs` must be \[a, b, c\]"),
    ],
)
def test_invalid_coefficients_are_rejected(ns_coeffs, message):
    with pytest.raises(optdsl.Error, match=message):
        std.muon(ns_coeffs=ns_coeffs, backend="numpy").update(np.eye(2), np.eye(2))


def test_hyperball_does_not_freeze_a_zero_matrix():
    optimizer, grad = std.hyperballadamw(0.1, backend="numpy"), np.ones((2, 3))
    np.testing.assert_allclose(optimizer.apply_gradients(grad, np.zeros((2, 3))), -0.1 * grad)


def test_orthograd_drops_a_parallel_gradient():
    weights = np.random.default_rng(0).normal(size=7).astype(np.float32)
    optimizer = std.orthograd(std.sgd(1), backend="numpy")
    np.testing.assert_array_equal(optimizer.apply_gradients(0.3 * weights, weights.copy()), weights)
