"""The states of small MLX parameters share arrays, which changes no result and no checkpoint."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from optdsl import std
from optdsl.runtime.state.layout import parse_pack_key
from tests.runtime.state.scenarios import LOADING_TRANSFERS, SPECIAL_NAMES
from tests.support.assertions import (
    assert_allclose,
    assert_rejected,
    run_reference_adamw,
    snapshot_bytes,
)
from tests.support.backend_configs import to_mlx
from tests.support.training import cpu_device, make_random_tree, make_step_function  # noqa: F401

pytestmark = pytest.mark.usefixtures("cpu_device")

SHAPES = {"a": (3, 50), "b": (50, 3), "c": (2, 2), "d": (4, 4)}


def list_packs(optimizer):
    return [list(parse_pack_key(key)) for key in optimizer.state.get("packs", {})]


@pytest.mark.parametrize("make_optimizer", [std.sgd, std.adamw, std.adafactor])
def test_many_small_parameters_have_few_arrays(make_optimizer):
    optimizer = make_optimizer()
    optimizer.init([mx.zeros(shape) for _ in range(112) for shape in ((1024, 8), (8, 1024))])
    assert len(tree_flatten(optimizer.state)) <= 16
    assert optimizer.state["format"] == 2
    members = [key for pack in list_packs(optimizer) for key in pack]
    assert members == [f"/{index}" for index in range(224)]


def test_packs_contain_only_adjacent_parameters():
    optimizer = std.adamw()
    optimizer.init([{"w": mx.zeros((512, 512)), "b": mx.zeros(512)} for _ in range(30)])
    starts = (0, 10, 20)
    assert list_packs(optimizer) == [[f"/{i}/b" for i in range(s, s + 10)] for s in starts]
    assert list(optimizer.state["parameters"]) == [f"/{index}/w" for index in range(30)]


@pytest.mark.parametrize(("backend", "convert"), [("auto", dict), ("mlx", to_mlx)])
def test_numpy_arrays_and_mlx_backend_keep_format_1(backend, convert):
    optimizer = std.adamw(backend=backend)
    optimizer.update(convert(make_random_tree(SHAPES, 0)), convert(make_random_tree(SHAPES, 1)))
    assert optimizer.state["format"] == 2
    assert list(optimizer.state["parameters"]) == [f"/{name}" for name in SHAPES]


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_layout_converges_when_gradient_sets_alternate(state_dtype):
    subsets = ["abc", "a", "bd", "cb", "abcd"]
    expected, reference = make_random_tree(SHAPES, 0), std.adamw(0.1, state_dtype=state_dtype)
    actual, optimizer = to_mlx(expected), std.adamw(0.1, state_dtype=state_dtype)
    run_step, layouts = make_step_function(optimizer, actual), []
    for seed, names in enumerate(subsets * 3):
        grads = make_random_tree({name: SHAPES[name] for name in names}, seed)
        reference.update(expected, grads)
        run_step(to_mlx(grads))
        layouts.append(list_packs(optimizer))
    assert all(layout == layouts[-1] for layout in layouts[len(subsets) :])
    assert snapshot_bytes([actual, optimizer.state_dict()]) == snapshot_bytes(
        [expected, reference.state_dict()]
    )


@pytest.mark.filterwarnings("ignore:.*saved with other settings")
@pytest.mark.parametrize("transfer", LOADING_TRANSFERS)
@pytest.mark.parametrize(
    ("saved", "loaded"), list(itertools.product(["float32", "int8"], repeat=2))
)
def test_packed_state_resumes_like_unpacked_state(saved, loaded, transfer, tmp_path):
    shapes = dict(zip([*SPECIAL_NAMES, '"]}\\'], itertools.cycle(SHAPES.values())))

    def run_training(convert):
        params, optimizer = convert(make_random_tree(shapes, 0)), std.adamw(0.1, state_dtype=saved)
        optimizer.update(params, convert(make_random_tree(shapes, 1)))
        optimizer = transfer(optimizer, std.adamw(0.1, state_dtype=loaded), tmp_path)
        # Another order of the parameters does not move the members of a pack.
        optimizer.update(params, convert(dict(reversed(make_random_tree(shapes, 2).items()))))
        return snapshot_bytes([params, optimizer.state_dict()])

    assert run_training(to_mlx) == run_training(dict)


@pytest.mark.parametrize("transformation", [mx.grad, mx.vmap])
def test_transformed_step_keeps_the_structure_of_its_state(transformation):
    optimizer, structures = std.adam(), []
    state = optimizer.init_state([mx.zeros(())] * 2)

    def run_step(x):
        params, new_state = optimizer.apply([x, x], [x, x], state)
        structures.extend([name for name, _ in tree_flatten(tree)] for tree in (state, new_state))
        return params[0]

    transformation(run_step)(mx.ones(2 if transformation is mx.vmap else ()))
    assert structures[0] == structures[1]


def test_mlx_backend_keeps_loaded_packs_and_stops_tracing():
    start = make_random_tree(SHAPES, 0)
    first = std.sgd(1, momentum=0.5)
    trace_count = itertools.count()
    first.update(params := to_mlx(start), to_mlx(start))
    second = std.sgd(lambda _: next(trace_count) * 0 + 1, momentum=0.5, backend="mlx")
    second.state = first.state
    run_step = make_step_function(second, params)
    for _ in range(3):
        run_step(to_mlx({"b": start["b"]}))
    # The first trace adds the settings to the state, so one more follows.
    assert (list_packs(second), next(trace_count)) == (list_packs(first), 2)
    assert_allclose(params["b"], start["b"] * (1 - 1 - 1.5 - 1.75 - 1.875))
    assert snapshot_bytes(second.state_dict()["a:momentum/velocity"]) == snapshot_bytes(start["a"])


def test_state_dict_can_be_read_on_another_thread():
    optimizer, start = std.sgd(momentum=0.5), make_random_tree(SHAPES, 0)
    optimizer.update(to_mlx(start), to_mlx(start))
    with ThreadPoolExecutor() as pool:
        assert_allclose(
            pool.submit(np.array, optimizer.state_dict()["b:momentum/velocity"]).result(),
            start["b"],
        )


def test_parameter_groups_split_a_loaded_pack():
    start, first = make_random_tree(SHAPES, 0), std.adamw(0.0)
    first.update(params := to_mlx(start), to_mlx(start))
    second = std.adamw(0.1, param_groups={"b": {"lr": 0.5}})
    second.state = first.state
    second.update(params, to_mlx(start))
    assert list_packs(second) == [["/a", "/c", "/d"], ["/b"]]
    for name, x in start.items():
        assert_allclose(params[name], run_reference_adamw(x, [x], 0.5 if name == "b" else 0.1))


def test_compiled_evaluation_preserves_layout():
    start, trained = make_random_tree(SHAPES, 0), std.ema(std.sgd(1))
    trained.update(start, make_random_tree(SHAPES, 1))
    optimizer = std.ema(std.sgd(1))
    optimizer.load_state_dict(to_mlx(trained.state_dict()))
    evaluate = mx.compile(optimizer.evaluation_parameters, inputs=optimizer.state)
    assert snapshot_bytes(evaluate(to_mlx(start))) == snapshot_bytes(
        trained.evaluation_parameters(start)
    )
    assert snapshot_bytes(optimizer.state_dict()) == snapshot_bytes(trained.state_dict())


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda key, entry: {key[:-1]: entry}, "not a JSON object"),
        (lambda key, entry: {"[1]": entry}, "not a JSON object"),
        (lambda key, entry: {key.replace("[3,50]", "[-3,-50]"): entry}, "not a JSON object"),
        (
            lambda key, entry: {key.replace("[3,50]", "[3,51]"): entry},
            r"\(320,\); expected \(323,\)",
        ),
        (lambda key, entry: {key.replace("[3,50]", "[50,3]"): entry}, "`a` has the state"),
        (lambda key, entry: {key: dict(list(entry.items())[:1])}, "expected 2 states"),
        (lambda key, entry: {key: {n: x > 0 for n, x in entry.items()}}, "dtype bool"),
        (lambda key, entry: {key: entry, key.replace("/a", "/e"): entry}, "2 entries for `b`"),
        (lambda key, entry: {}, "lists 0 parameters"),
        (lambda key, entry: [entry], "dicts of arrays"),
    ],
)
def test_corrupt_pack_is_rejected(corrupt, message):
    optimizer, params = std.adamw(), to_mlx(make_random_tree(SHAPES, 0))
    optimizer.update(params, to_mlx(make_random_tree(SHAPES, 1)))
    ((key, entry),) = optimizer.state["packs"].items()
    with assert_rejected(message, optimizer):
        optimizer.state = {**optimizer.state, "packs": corrupt(key, entry)}


def test_state_array_of_another_size_is_rejected():
    optimizer, params = std.adamw(), to_mlx(make_random_tree(SHAPES, 0))
    for _ in range(3):
        optimizer.update(params, to_mlx(make_random_tree(SHAPES, 1)))
    (entry,) = optimizer.state["packs"].values()
    entry[next(iter(entry))] = mx.array(np.zeros(3, "f"))
    with assert_rejected("another size", None):
        optimizer.update(params, to_mlx(make_random_tree(SHAPES, 1)))
